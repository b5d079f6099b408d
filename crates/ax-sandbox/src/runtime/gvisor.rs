//! The gVisor runtime. No descriptor can leave gVisor, so everything goes over a link to a relay in the guest.
//!
//! What the guest sends to the network is dialled again in the outer sandbox's network, where the gateway listens as it
//! does for any sandbox. So the guest reaches nothing that a native sandbox would not.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::io::{AsyncReadExt, BufReader};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::{Mutex, Semaphore};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::checkpoint::Dependencies;
use super::oci::{self, Container};
use super::program::Program;
use super::{Backend, Pause, Started};
use crate::bundle::{BUNDLE, GVISOR_GUEST, MEMORY, TMP};
use crate::control::Control;
use crate::egress::DNS;
use crate::error::{Context, Error};
use crate::link::messages::{GuestRequest, MAX_CONNECTIONS, ServerRequest};
use crate::link::{Link, Side, Substream, splice};
use crate::load::{Load, Waits};
use crate::process::{Handle, Process};
use crate::spec::{Command, Runtime, Spec};
use crate::stream::{Input, Output};
use crate::sys::blocking;
use crate::wire::Request;

/// The tree is shared because the server changes and reads it. The relay needs a raw socket to set its rules.
const FLAGS: [&str; 5] = ["--network=none", "--ignore-cgroups", "--file-access=shared", "--overlay2=none", "--net-raw"];
const CAPABILITIES: &[&str] =
    &["CAP_SYS_ADMIN", "CAP_SETUID", "CAP_SETFCAP", "CAP_KILL", "CAP_NET_ADMIN", "CAP_NET_RAW", "CAP_NET_BIND_SERVICE"];
/// How long a stop waits for what commands have sent to leave the guest.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
struct Gvisor {
    outer: Arc<Control>,
    runtime: Runtime,
    link: Arc<Link>,
    pipes: Mutex<Pipes>,
    dependencies: Option<Arc<Dependencies>>,
}

/// The standard input and output of `runsc`. They stay open after the link, because the relay would end without them.
#[derive(Debug)]
enum Pipes {
    InUse(JoinHandle<(Input, BufReader<Output>)>),
    Idle { _open: (Input, BufReader<Output>) },
}

pub(super) async fn start(
    outer: &Arc<Control>,
    cgroup_files: &[OwnedFd],
    runtime: &Runtime,
    spec: &Spec,
) -> Result<Started, Error> {
    let owned = (runtime.clone(), spec.clone());
    let (program, dependencies) = blocking(move || examine_host(&owned.0, &owned.1)).await?;
    let sockets = outer.build(&oci::outer_sandbox(spec, program, container()), cgroup_files).await?;
    let (verb, arguments) =
        if spec.restores { ("restore", &["restore", "--image-path", MEMORY][..]) } else { ("start", &["run"][..]) };
    let process = outer.spawn(command(runtime, arguments, true), false).await;
    let Process { stdin, stdout, stderr, .. } = process.map_err(|error| oci::explain_spawn(runtime, error))?;
    let (link, pipes) = open_link(outer.clone(), stdin.ok_or(Error::Stopped)?, stdout);
    let gvisor = Gvisor { outer: outer.clone(), runtime: runtime.clone(), link, pipes: pipes.into(), dependencies };
    let Spec { network, limits, replaceable_init, .. } = *spec;
    let request = ServerRequest::Start(Box::new(Spec { network, limits, replaceable_init, ..Spec::default() }));
    oci::check_start(runtime, verb, gvisor.call(request).await, stderr).await?;
    Ok((Arc::new(gvisor), sockets))
}

/// Finds ax's program, and refuses to restore a checkpoint whose files have changed. This blocks.
fn examine_host(runtime: &Runtime, spec: &Spec) -> Result<(Program, Option<Arc<Dependencies>>), Error> {
    let program = Program::own()?;
    let dependencies = Dependencies::find(runtime, spec, &program);
    match dependencies.as_ref().filter(|_| spec.restores).and_then(Dependencies::find_change) {
        Some(cause) => Err(oci::failed(runtime, "restore", cause)),
        None => Ok((program, dependencies.map(Arc::new))),
    }
}

fn container() -> Container {
    let shm_options = ["mode=1777", "size=1073741824"];
    let mounts = vec![
        // Without this, gVisor puts a /tmp of its own there.
        json!({"destination": "/tmp", "type": "bind", "source": Path::new(BUNDLE).join(TMP), "options": ["rbind"]}),
        json!({"destination": "/dev/shm", "type": "tmpfs", "source": "tmpfs", "options": shm_options}),
    ];
    Container { guest_flag: GVISOR_GUEST, capabilities: CAPABILITIES, mounts }
}

fn command(runtime: &Runtime, arguments: &[&str], stdin: bool) -> Command {
    oci::command(runtime, &[&FLAGS, arguments].concat(), stdin)
}

/// Starts the task that runs the link and serves the guest's requests.
fn open_link(outer: Arc<Control>, mut input: Input, output: Output) -> (Arc<Link>, Pipes) {
    let ((link, frames), permits) = (Link::new(Side::Server), Arc::new(Semaphore::new(2 * MAX_CONNECTIONS)));
    let accept = move |request, mut substreams: Vec<Substream>| {
        if let (Some(substream), Ok(permit)) = (substreams.pop(), permits.clone().try_acquire_owned()) {
            let outer = outer.clone();
            tokio::spawn(async move {
                match request {
                    GuestRequest::Dial(address) => dial(&outer, address, substream).await,
                    GuestRequest::LookUp => drop(timeout(LOOKUP_TIMEOUT, look_up(&outer, substream)).await),
                }
                drop(permit);
            });
        }
    };
    let running = link.clone();
    let task = tokio::spawn(async move {
        let mut output = BufReader::new(output);
        // However the link ends, the sandbox is then seen as stopped.
        let _ = running.run(frames, &mut output, &mut input, accept).await;
        (input, output)
    });
    (link, Pipes::InUse(task))
}

async fn dial(outer: &Control, address: SocketAddr, substream: Substream) {
    let dialled = async { outer.socket(address.is_ipv6()).await?.connect(address).await.context("connect") }.await;
    substream.0.send_message(&dialled.as_ref().map(drop));
    if let Ok(mut stream) = dialled {
        splice(&mut stream, substream, ()).await;
    }
}

async fn look_up(outer: &Control, (sender, mut receiver): Substream) -> Option<()> {
    let socket = UdpSocket::from_std(outer.descriptor(Request::OpenDatagramSocket).await.ok()?.into()).ok()?;
    socket.send_to(&receiver.item().await?, DNS).await.ok()?;
    let mut answer = vec![0; 4096];
    let length = socket.recv(&mut answer).await.ok()?;
    sender.send(&answer[..length]);
    Some(())
}

impl Gvisor {
    async fn call<T: DeserializeOwned>(&self, request: ServerRequest) -> Result<T, Error> {
        Ok(self.link.request(&request).await?.0)
    }

    /// Closes the link. That leaves the pipes empty, and the relay waiting for another link.
    async fn close_link(&self) -> Result<(), Error> {
        self.link.close();
        let mut pipes = self.pipes.lock().await;
        let Pipes::InUse(task) = &mut *pipes else { return Err(Error::Stopped) };
        let (input, mut output) = task.await.map_err(|_| Error::Stopped)?;
        let acknowledged = output.read_u8().await;
        *pipes = Pipes::Idle { _open: (input, output) };
        acknowledged.map(drop).map_err(|_| Error::Stopped)
    }
}

#[async_trait]
impl Backend for Gvisor {
    async fn spawn(&self, command: Command, as_init: bool) -> Result<Process, Error> {
        Process::relayed(self.link.open(&ServerRequest::Spawn { command, as_init })).await
    }

    async fn connect(&self, port: u16) -> Result<TcpStream, Error> {
        let ((), substream) = self.link.request(&ServerRequest::Connect(port)).await?;
        // The caller needs a real socket, so it gets one end of a connection whose other end is joined to the link.
        let (client, server) = (self.outer.socket(false).await?, self.outer.socket(false).await?);
        let pair = async {
            server.bind((Ipv4Addr::LOCALHOST, 0).into())?;
            let listener = server.listen(1)?;
            let client = client.connect(listener.local_addr()?).await?;
            std::io::Result::Ok((client, listener.accept().await?.0))
        };
        let (client, mut server) = pair.await.context(format_args!("connect to port {port} in the sandbox"))?;
        tokio::spawn(async move { splice(&mut server, substream, ()).await });
        Ok(client)
    }

    async fn expose_port(&self, port: u16) -> Result<(), Error> {
        self.call(ServerRequest::Listen(port)).await
    }

    async fn load(&self) -> Result<Load, Error> {
        self.call(ServerRequest::Measure).await
    }

    async fn waits(&self) -> Result<Waits, Error> {
        self.call(ServerRequest::ListWaits).await
    }

    async fn pause(&self, timeout: Duration) -> Result<Pause, Error> {
        let ((), substream) = self.link.request(&ServerRequest::Pause(timeout)).await?;
        Ok(Pause { _guard: Box::new(substream) })
    }

    async fn checkpoint(&self, kept: &Handle) -> Result<(), Error> {
        let failed = |cause: &str| oci::failed(&self.runtime, "checkpoint", cause);
        kept.detach().await?;
        let mapped = self.call(ServerRequest::ListMappedFiles).await?;
        self.close_link().await?;
        let dependencies = self.dependencies.clone().ok_or_else(|| failed("it has no folder for its memory"))?;
        let command = command(&self.runtime, &["checkpoint", "--image-path", MEMORY], false);
        let Process { stdout: _open, stderr, handle, .. } = self.outer.spawn(command, false).await?;
        let cause = oci::error_summary(stderr.ok_or(Error::Stopped)?, Duration::MAX).await;
        if handle.wait().await? != 0 {
            return Err(failed(&cause));
        }
        blocking(move || dependencies.record(mapped)).await
    }

    async fn resume(&self) -> Result<Process, Error> {
        Process::relayed(self.link.open(&ServerRequest::Resume)).await
    }

    /// gVisor itself always has to be killed.
    async fn exit_if_empty(&self) -> bool {
        false
    }

    async fn prepare_to_stop(&self) {
        // gVisor renames on its guest's behalf, so the outer PID 1 is the one that holds renames.
        self.outer.prepare_to_stop().await;
        // The sandbox is killed whether this works or not.
        let _ = timeout(FLUSH_TIMEOUT, self.call::<()>(ServerRequest::Finish)).await;
    }
}
