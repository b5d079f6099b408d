//! Serves one link after another: the first server's, and then that of each server that restores a checkpoint.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncReadExt, BufReader};
use tokio::sync::Mutex;

use super::forward::{Attached, forward};
use super::network::Network;
use crate::control::Control;
use crate::error::Error;
use crate::link::messages::ServerRequest;
use crate::link::{Link, Side, Substream};
use crate::process::{Parts, Process};
use crate::runtime::Backend;
use crate::spec::{DEFAULT_PIDS, Spec, Stdio};
use crate::wire::{BuildRequest, Channel, Request};

/// How long the commands that lose their terminals get to receive SIGHUP.
const HANGUP_DELAY: Duration = Duration::from_millis(10);

/// The threads that read and write the link. Early releases count them among the sandbox's processes.
const PIPE_THREADS: u8 = 2;

/// The relay's state that lasts through checkpoints.
#[derive(Default)]
pub(super) struct Persistent {
    is_built: AtomicBool,
    pub(super) detached: Mutex<Option<Detached>>,
}

/// The command that was detached.
pub(super) struct Detached {
    pub(super) process: Parts,
    pub(super) stdio: Stdio,
    /// This keeps every process stopped until the command is resumed.
    pub(super) _pause: Option<OwnedFd>,
}

pub(super) struct Relay {
    pub(super) init: Control,
    pid: Pid,
    pub(super) is_early_release: bool,
    pub(super) persistent: Arc<Persistent>,
}

/// Serves links until the pipes close. Each has an event loop of its own, because a restored epoll can report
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
    while Read::read(&mut &input, &mut first)? > 0 {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().max_blocking_threads(PIPE_THREADS.into()).thread_keep_alive(Duration::from_secs(1 << 30));
        let runtime = runtime.build()?;
        let served = runtime.block_on(async {
            let init = Control(Channel::new(control.try_clone()?).map_err(io::Error::other)?);
            let relay = Arc::new(Relay { init, pid, is_early_release, persistent: persistent.clone() });
            let [reader, mut writer] = [input.try_clone()?, output.try_clone()?].map(tokio::fs::File::from_std);
            let mut reader = BufReader::with_capacity(64 << 10, AsyncReadExt::chain(&first[..], reader));
            let (link, frames) = Link::new(Side::Guest);
            let network = Network::new(link.clone());
            let accept =
                |request, substreams| drop(tokio::spawn(relay.clone().handle(network.clone(), request, substreams)));
            link.run(frames, &mut reader, &mut writer, accept).await?;
            tokio::time::sleep(HANGUP_DELAY).await;
            io::Result::Ok(())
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
    async fn handle(self: Arc<Self>, network: Arc<Network>, request: ServerRequest, mut substreams: Vec<Substream>) {
        let (sender, mut receiver) = substreams.remove(0);
        let attached =
            match request {
                ServerRequest::Start(spec) => return sender.send_message(&self.start(&network, *spec).await),
                ServerRequest::Measure => return sender.send_message(&self.init.load().await),
                ServerRequest::Listen(port) => return sender.send_message(&network.listen(port).await),
                ServerRequest::ListWaits => return sender.send_message(&self.init.waits().await),
                ServerRequest::ListMappedFiles => {
                    return sender.send_message(&self.init.call::<Vec<String>>(Request::ListMappedFiles).await);
                }
                ServerRequest::Pause(timeout) => {
                    let pause = self.init.pause_processes(timeout).await;
                    sender.send_message(&pause.as_ref().map(drop));
                    return drop(receiver.item().await);
                }
                ServerRequest::Connect(port) => {
                    let connected = network.connect(port).await;
                    sender.send_message(&connected.as_ref().map(drop));
                    if let Ok(stream) = connected {
                        network.join(stream, (sender, receiver)).await;
                    }
                    return;
                }
                ServerRequest::Finish => {
                    // PID 1 may have ended already.
                    let _ = kill_process(self.pid, Signal::KILL);
                    network.all_sent().await;
                    return sender.send_message(&Ok::<_, Error>(()));
                }
                ServerRequest::Spawn { mut command, as_init } => {
                    if self.is_early_release {
                        command.env.insert(0, ("LD_PRELOAD".into(), super::PRELOAD.into()));
                    }
                    let stdio = command.stdio;
                    self.init.spawn(command, as_init).await.map(|process| Attached { process, stdio })
                }
                ServerRequest::Resume => {
                    self.persistent.detached.lock().await.take().ok_or(Error::Stopped).and_then(|kept| {
                        Ok(Attached { process: Process::from_parts(kept.process)?, stdio: kept.stdio })
                    })
                }
            };
        sender.send_message(&attached.as_ref().map(|attached| (attached.process.handle.pid(), attached.stdio)));
        if let (Ok(attached), Ok(streams)) = (attached, substreams.try_into()) {
            forward(&self, &network, attached, (sender, receiver), streams).await;
        }
    }

    /// Sets up the guest's network and, unless the guest was restored, has its PID 1 build the sandbox.
    async fn start(&self, network: &Arc<Network>, mut spec: Spec) -> Result<(), Error> {
        if self.is_early_release {
            spec.limits.pids = Some(spec.limits.pids.unwrap_or(DEFAULT_PIDS).saturating_add(PIPE_THREADS.into()));
        }
        if spec.network {
            network.capture().await?;
        }
        if !self.persistent.is_built.swap(true, Ordering::Relaxed) {
            self.init.build(&BuildRequest { spec, bundle: None }, &[]).await?;
        }
        Ok(())
    }
}
