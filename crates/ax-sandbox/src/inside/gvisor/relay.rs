//! Serves the link. After a checkpoint, the same link runs again, or that of the server which has restored it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::BufReader;
use tokio::sync::{Mutex, watch};

use super::forward::{Attachment, Detached, forward};
use super::network::Network;
use crate::control::{Control, PAUSE_TIMEOUT};
use crate::error::{Context, Error};
use crate::link::messages::ServerRequest;
use crate::link::{Link, NEW_LINK, Side, Substream};
use crate::process::Process;
use crate::runtime::Backend;
use crate::spec::{Command, DEFAULT_PIDS, Spec};
use crate::wire::{BuildRequest, Channel, Request};

/// The threads that read and write the link. gVisor counts them among the sandbox's processes.
const PIPE_THREADS: u8 = 2;

/// The relay's state that lasts through checkpoints.
#[derive(Default)]
struct Persistent {
    is_built: AtomicBool,
    detached: Mutex<Vec<Detached>>,
    /// This keeps every process stopped while the commands are detached.
    pause: Mutex<Option<OwnedFd>>,
}

struct Relay {
    init: Control,
    pid: Pid,
    is_early_release: bool,
    persistent: Arc<Persistent>,
    /// Each command that is being forwarded holds a receiver.
    is_detaching: watch::Sender<bool>,
}

/// Serves links until the pipes close. Each run of a link has an event loop of its own, because a restored epoll can report
/// descriptors that were taken out of it.
pub(super) fn serve(
    control: &OwnedFd,
    pid: Pid,
    is_early_release: bool,
    [input, mut output]: [File; 2],
) -> io::Result<()> {
    let persistent = Arc::new(Persistent::default());
    // The server speaks first. Until then, this is one thread in one read.
    let mut first = [0];
    let (mut link, mut frames) = Link::new(Side::Guest);
    while Read::read(&mut &input, &mut first)? > 0 {
        if first == [NEW_LINK] {
            persistent.detached.blocking_lock().iter_mut().for_each(Detached::leave_link);
            link.end();
            (link, frames) = Link::new(Side::Guest);
        }
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().max_blocking_threads(PIPE_THREADS.into()).thread_keep_alive(Duration::from_secs(1 << 30));
        let runtime = runtime.build()?;
        let served = runtime.block_on(async {
            let init = Control(Channel::new(control.try_clone()?).map_err(io::Error::other)?);
            let (persistent, is_detaching) = (persistent.clone(), watch::Sender::new(false));
            let relay = Arc::new(Relay { init, pid, is_early_release, persistent, is_detaching });
            let [reader, mut writer] = [input.try_clone()?, output.try_clone()?].map(tokio::fs::File::from_std);
            let mut reader = BufReader::with_capacity(64 << 10, reader);
            let network = Network::new(link.clone());
            let accept =
                |request, substreams| drop(tokio::spawn(relay.clone().handle(network.clone(), request, substreams)));
            link.run(&mut frames, &mut reader, &mut writer, accept).await
        });
        if served.is_err() {
            runtime.shutdown_background();
            return served;
        }
        drop(runtime);
        // The server waits for this before it takes a checkpoint.
        output.write_all(&[0])?;
    }
    Ok(())
}

impl Relay {
    async fn handle(self: Arc<Self>, network: Arc<Network>, request: ServerRequest, substreams: Vec<Substream>) {
        match (request, <[Substream; 3]>::try_from(substreams)) {
            (ServerRequest::Spawn { command, as_init }, Ok(substreams)) => {
                self.spawn(command, as_init, substreams).await
            }
            (ServerRequest::Reattach(name), Ok(substreams)) => self.reattach(&name, substreams).await,
            (request, Err(mut substreams)) => self.answer(&network, request, substreams.remove(0)).await,
            (_, Ok(_)) => {}
        }
    }

    async fn answer(
        self: Arc<Self>,
        network: &Arc<Network>,
        request: ServerRequest,
        (sender, mut receiver): Substream,
    ) {
        match request {
            ServerRequest::Start(spec) => {
                sender.send_message(&self.start(network, *spec).await.map(|()| !self.is_early_release));
            }
            ServerRequest::Measure => sender.send_message(&self.init.load().await),
            ServerRequest::Listen(port) => sender.send_message(&network.listen(port).await),
            ServerRequest::ListWaits => sender.send_message(&self.init.waits().await),
            ServerRequest::ListMappedFiles => {
                sender.send_message(&self.init.call::<Vec<String>>(Request::ListMappedFiles).await);
            }
            ServerRequest::Pause(timeout) => {
                let pause = self.init.pause_processes(timeout).await;
                sender.send_message(&pause.as_ref().map(drop));
                drop(receiver.item().await);
            }
            ServerRequest::Connect(port) => {
                let connected = network.connect(port).await;
                sender.send_message(&connected.as_ref().map(drop));
                if let Ok(stream) = connected {
                    network.join(stream, (sender, receiver)).await;
                }
            }
            ServerRequest::Detach => sender.send_message(&Ok::<_, Error>(self.detach(network).await)),
            ServerRequest::Resume => sender.send_message(&self.resume().await),
            ServerRequest::Finish => {
                // PID 1 may have ended already.
                let _ = kill_process(self.pid, Signal::KILL);
                network.all_sent().await;
                sender.send_message(&Ok::<_, Error>(()));
            }
            ServerRequest::Spawn { .. } | ServerRequest::Reattach(_) => {}
        }
    }

    async fn spawn(self: Arc<Self>, mut command: Command, as_init: bool, substreams: [Substream; 3]) {
        if self.is_early_release {
            command.env.insert(0, ("LD_PRELOAD".into(), super::PRELOAD.into()));
        }
        let stdio = command.stdio;
        match self.init.spawn(command, as_init).await {
            Ok(process) => {
                let attachment = Attachment::new(process.handle.pid(), stdio, substreams);
                self.start_forwarding(process, attachment);
            }
            Err(error) => substreams[0].0.send_message(&Err::<(), _>(error)),
        }
    }

    fn start_forwarding(self: &Arc<Self>, process: Process, attachment: Attachment) {
        let (relay, mut detaching) = (self.clone(), self.is_detaching.subscribe());
        tokio::spawn(async move {
            let detached = forward(process, attachment, relay.is_early_release, &mut detaching).await;
            relay.persistent.detached.lock().await.extend(detached);
            drop(detaching);
        });
    }

    /// Returns the names of the commands that have not exited.
    async fn detach(&self, network: &Network) -> Vec<String> {
        // A process that does not stop is checkpointed anyway, and may see its connections break.
        let pause = self.init.pause_processes(PAUSE_TIMEOUT).await.ok();
        *self.persistent.pause.lock().await = pause.and_then(|(pause, _)| pause.as_fd().try_clone_to_owned().ok());
        network.disconnect().await;
        self.is_detaching.send_replace(true);
        self.is_detaching.closed().await;
        self.persistent.detached.lock().await.iter().filter_map(Detached::name).map(String::from).collect()
    }

    async fn reattach(&self, name: &str, substreams: [Substream; 3]) {
        match self.persistent.detached.lock().await.iter_mut().find(|command| command.name() == Some(name)) {
            Some(command) => command.reattach(substreams),
            None => substreams[0].0.send_message(&Err::<(), _>(Error::NotKept { name: name.into() })),
        }
    }

    /// A command that was left on a link that has ended finds its streams closed.
    async fn resume(self: &Arc<Self>) -> Result<(), Error> {
        let _pause = self.persistent.pause.lock().await.take();
        let detached = std::mem::take(&mut *self.persistent.detached.lock().await);
        for command in detached {
            let (process, attachment) = command.resume()?;
            self.start_forwarding(process, attachment);
        }
        Ok(())
    }

    /// Sets up the guest's network and, unless the guest was restored, has its PID 1 build the sandbox.
    async fn start(&self, network: &Arc<Network>, mut spec: Spec) -> Result<(), Error> {
        spec.limits.pids = Some(spec.limits.pids.unwrap_or(DEFAULT_PIDS).saturating_add(PIPE_THREADS.into()));
        if spec.network {
            network.capture().await?;
        }
        if self.persistent.is_built.swap(true, Ordering::Relaxed) {
            // A sandbox that is restored from another's checkpoint has a name of its own.
            return rustix::system::sethostname(spec.hostname.as_bytes()).context("set the host name");
        }
        self.init.build(&BuildRequest { spec, bundle: None, cgroups: Vec::new() }, &[]).await.map(drop)
    }
}
