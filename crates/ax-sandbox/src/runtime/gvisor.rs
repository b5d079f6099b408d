//! The gVisor runtime. No descriptor can leave gVisor, so everything goes over a link to a relay in the guest.
//!
//! What the guest sends to the network is dialled again in the outer sandbox's network, where the gateway listens as it
//! does for any sandbox. So the guest reaches nothing that a native sandbox would not.

mod connection;

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::sync::RwLock;
use tokio::time::timeout;

use self::connection::Connection;
use super::checkpoint::Dependencies;
use super::oci::{self, Container};
use super::program::Program;
use super::{Afterwards, Backend, Checkpoint, Pause, Started};
use crate::bundle::{BUNDLE, GVISOR_GUEST, MEMORY, TMP};
use crate::cgroup::Membership;
use crate::control::Control;

use crate::error::{Context, Error};
use crate::link::messages::ServerRequest;
use crate::link::{Link, Substream, splice};
use crate::load::{Load, Waits};
use crate::process::Process;
use crate::spec::{Command, Runtime, Spec};
use crate::sys::blocking;

/// The tree is shared because the server changes and reads it. The relay needs a raw socket to set its rules.
const FLAGS: [&str; 5] = ["--network=none", "--ignore-cgroups", "--file-access=shared", "--overlay2=none", "--net-raw"];
const CAPABILITIES: &[&str] =
    &["CAP_SYS_ADMIN", "CAP_SETUID", "CAP_SETFCAP", "CAP_KILL", "CAP_NET_ADMIN", "CAP_NET_RAW", "CAP_NET_BIND_SERVICE"];
/// What root gets, and what PID 1 needs to look after the commands of other users.
const FOR_USERS: &[&str] = &[
    "CAP_AUDIT_WRITE",
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_MKNOD",
    "CAP_SETGID",
    "CAP_SETPCAP",
    "CAP_SYS_CHROOT",
    "CAP_SYS_PTRACE",
    "CAP_SYS_RESOURCE",
];
/// How long a stop waits for what commands have sent to leave the guest.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the processes get to stop before a checkpoint after which they run on.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
struct Gvisor {
    outer: Arc<Control>,
    runtime: Runtime,
    connection: Connection,
    /// What the guest is told whenever the link begins to run.
    guest_spec: Spec,
    /// The ports that the guest forwards. A checkpoint locks this for writing, since it would cut a request off, and
    /// every request locks it for reading.
    ports: RwLock<Vec<u16>>,
    can_run_on: bool,
    dependencies: Option<Arc<Dependencies>>,
}

/// Lets the processes go on when it is dropped.
#[derive(Debug)]
struct Detachment(Arc<Link>);

impl Drop for Detachment {
    fn drop(&mut self) {
        let [_unanswered] = self.0.open(&ServerRequest::Resume);
    }
}

pub(super) async fn start(
    outer: &Arc<Control>,
    cgroups: &Membership,
    runtime: &Runtime,
    spec: &Spec,
) -> Result<Started, Error> {
    let owned = (runtime.clone(), spec.clone());
    let (program, dependencies) = blocking(move || examine_host(&owned.0, &owned.1)).await?;
    let sockets = outer.build(&oci::outer_sandbox(spec, program, container(spec), cgroups), &cgroups.files).await?;
    let (verb, arguments) =
        if spec.restores { ("restore", &["restore", "--image-path", MEMORY][..]) } else { ("start", &["run"][..]) };
    let process = outer.spawn(command(runtime, arguments, true), false).await;
    let Process { stdin, stdout, stderr, .. } = process.map_err(|error| oci::explain_spawn(runtime, error))?;
    let connection = Connection::open(outer.clone(), stdin.ok_or(Error::Stopped)?, stdout);
    let Spec { network, limits, replaceable_init, .. } = *spec;
    let guest_spec = Spec {
        network,
        limits,
        replaceable_init,
        hostname: spec.hostname.clone(),
        users: spec.users.clone(),
        ..Spec::default()
    };
    let answer = call(&connection.link, ServerRequest::Start(Box::new(guest_spec.clone()))).await;
    let can_run_on = matches!(answer, Ok(true));
    oci::check_start(runtime, verb, answer.map(drop), stderr).await?;
    let (outer, runtime, ports) = (outer.clone(), runtime.clone(), RwLock::default());
    Ok((Arc::new(Gvisor { outer, runtime, connection, guest_spec, ports, can_run_on, dependencies }), sockets))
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

fn container(spec: &Spec) -> Container {
    let shm_options = ["mode=1777", "size=1073741824"];
    let mounts = vec![
        // Without this, gVisor puts a /tmp of its own there.
        json!({"destination": "/tmp", "type": "bind", "source": Path::new(BUNDLE).join(TMP), "options": ["rbind"]}),
        json!({"destination": "/dev/shm", "type": "tmpfs", "source": "tmpfs", "options": shm_options}),
    ];
    let capabilities = [CAPABILITIES, if spec.users.is_some() { FOR_USERS } else { &[] }].concat();
    Container { guest_flag: GVISOR_GUEST, capabilities, mounts }
}

fn command(runtime: &Runtime, arguments: &[&str], stdin: bool) -> Command {
    oci::command(runtime, &[&FLAGS, arguments].concat(), stdin)
}

async fn call<T: DeserializeOwned>(link: &Arc<Link>, request: ServerRequest) -> Result<T, Error> {
    Ok(link.request(&request).await?.0)
}

impl Gvisor {
    async fn request<T: DeserializeOwned>(&self, request: ServerRequest) -> Result<(T, Substream), Error> {
        let _no_checkpoint = self.ports.read().await;
        self.connection.link.request(&request).await
    }

    async fn call<T: DeserializeOwned>(&self, request: ServerRequest) -> Result<T, Error> {
        Ok(self.request(request).await?.0)
    }

    /// Has `runsc` save the guest, whose link is closed.
    async fn save(&self, afterwards: Afterwards) -> Result<(), Error> {
        let mut arguments = vec!["checkpoint", "--image-path", MEMORY];
        // The snapshot store compresses it, and a restore is a quarter faster so. Older releases lack the flag.
        arguments.extend(self.can_run_on.then_some("--compression=none"));
        arguments.extend((afterwards == Afterwards::RunOn).then_some("--leave-running"));
        let command = command(&self.runtime, &arguments, false);
        let Process { stdout: _open, stderr, handle, .. } = self.outer.spawn(command, false).await?;
        let mut cause = oci::error_summary(stderr.ok_or(Error::Stopped)?, Duration::MAX).await;
        if handle.wait().await? == 0 {
            return Ok(());
        }
        if cause.contains("deleted and invalidated dentries") {
            cause = format!("a process holds a deleted file open; close it, or keep it in /dev/shm ({cause})");
        }
        Err(oci::failed(&self.runtime, "checkpoint", cause))
    }
}

#[async_trait]
impl Backend for Gvisor {
    async fn spawn(&self, command: Command, as_init: bool) -> Result<Process, Error> {
        Process::relayed(self.connection.link.open(&ServerRequest::Spawn { command, as_init })).await
    }

    async fn connect(&self, port: u16) -> Result<TcpStream, Error> {
        let ((), substream) = self.request(ServerRequest::Connect(port)).await?;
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
        let mut ports = self.ports.write().await;
        call::<()>(&self.connection.link, ServerRequest::Listen(port)).await?;
        ports.push(port);
        Ok(())
    }

    /// gVisor makes links on behalf of its guest, so the outer PID 1 counts them.
    async fn link_calls(&self) -> Option<u64> {
        self.outer.link_calls().await
    }

    async fn load(&self) -> Result<Load, Error> {
        self.call(ServerRequest::Measure).await
    }

    async fn waits(&self) -> Result<Waits, Error> {
        self.call(ServerRequest::ListWaits).await
    }

    async fn pause(&self, timeout: Duration) -> Result<Pause, Error> {
        let ((), substream) = self.request(ServerRequest::Pause(timeout)).await?;
        Ok(Pause { _guard: Box::new(substream), is_empty: false })
    }

    fn can_run_on(&self) -> bool {
        self.can_run_on
    }

    async fn checkpoint(&self, afterwards: Afterwards) -> Result<Checkpoint, Error> {
        let no_folder = || oci::failed(&self.runtime, "checkpoint", "it has no folder for its memory");
        let dependencies = self.dependencies.clone().ok_or_else(no_folder)?;
        let _pause = match afterwards {
            Afterwards::RunOn if !self.can_run_on => return Err(Error::CannotRunOn),
            Afterwards::RunOn => Some(self.pause(STOP_TIMEOUT).await?),
            Afterwards::End => None,
        };
        let (link, ports) = (&self.connection.link, self.ports.write().await);
        let commands = call(link, ServerRequest::Detach).await?;
        let detachment = Detachment(link.clone());
        let mapped = call(link, ServerRequest::ListMappedFiles).await;
        let closed = self.connection.close().await?;
        let saved = self.save(afterwards).await;
        if afterwards == Afterwards::RunOn {
            closed.reopen();
            call::<bool>(link, ServerRequest::Start(Box::new(self.guest_spec.clone()))).await?;
            for port in ports.iter() {
                call::<()>(link, ServerRequest::Listen(*port)).await?;
            }
        }
        let mapped = saved.and(mapped)?;
        blocking(move || dependencies.record(mapped)).await?;
        Ok(Checkpoint { commands, _pause: Pause { _guard: Box::new(detachment), is_empty: false } })
    }

    async fn reattach(&self, name: &str) -> Result<Process, Error> {
        Process::relayed(self.connection.link.open(&ServerRequest::Reattach(name.into()))).await
    }

    async fn resume(&self) -> Result<(), Error> {
        self.call(ServerRequest::Resume).await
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
