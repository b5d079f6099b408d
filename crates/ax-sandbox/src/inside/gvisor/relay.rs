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

use super::attend::{Attached, attend};
use super::network::Network;
use crate::control::Control;
use crate::error::Error;
use crate::oci::link::{Lane, Link, Side};
use crate::oci::tunnel::Inward;
use crate::process::{Parts, Process};
use crate::spec::{DEFAULT_PIDS, Spec, Stdio};
use crate::wire::{Channel, Plan};

/// For the commands that lose their terminals to be told so.
const LAST_SIGNALS: Duration = Duration::from_millis(10);

/// They read and write the link. Early releases count them among the sandbox's processes.
const PIPE_THREADS: u8 = 2;

/// What lasts through checkpoints.
#[derive(Default)]
pub(super) struct Lasting {
    is_built: AtomicBool,
    pub(super) kept: Mutex<Option<Kept>>,
}

/// The command that was detached.
pub(super) struct Kept {
    pub(super) process: Parts,
    pub(super) stdio: Stdio,
    /// Holds every process until the command is resumed.
    pub(super) _pause: Option<OwnedFd>,
}

pub(super) struct Relay {
    pub(super) init: Control,
    pid: Pid,
    pub(super) is_early_release: bool,
    pub(super) lasting: Arc<Lasting>,
}

/// Each link has an event loop of its own, because a restored epoll can report descriptors that were taken out of it.
pub(super) fn serve(
    control: &OwnedFd,
    pid: Pid,
    is_early_release: bool,
    [input, mut output]: [File; 2],
) -> io::Result<()> {
    let lasting = Arc::new(Lasting::default());
    // The server speaks first. Until then, this is one thread in one read.
    let mut first = [0];
    while Read::read(&mut &input, &mut first)? > 0 {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().max_blocking_threads(PIPE_THREADS.into()).thread_keep_alive(Duration::from_secs(1 << 30));
        let runtime = runtime.build()?;
        let served = runtime.block_on(async {
            let init = Control(Channel::new(control.try_clone()?).map_err(io::Error::other)?);
            let relay = Arc::new(Relay { init, pid, is_early_release, lasting: lasting.clone() });
            let [reader, mut writer] = [input.try_clone()?, output.try_clone()?].map(tokio::fs::File::from_std);
            let mut reader = BufReader::with_capacity(64 << 10, AsyncReadExt::chain(&first[..], reader));
            let (link, frames) = Link::new(Side::Guest);
            let network = Network::new(link.clone());
            let accept = |purpose, lanes| drop(tokio::spawn(relay.clone().handle(network.clone(), purpose, lanes)));
            link.run(frames, &mut reader, &mut writer, accept).await?;
            tokio::time::sleep(LAST_SIGNALS).await;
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
    async fn handle(self: Arc<Self>, network: Arc<Network>, purpose: Inward, mut lanes: Vec<Lane>) {
        let (sender, mut receiver) = lanes.remove(0);
        let attached =
            match purpose {
                Inward::Start(spec) => return sender.tell(&self.start(&network, *spec).await),
                Inward::Measure => return sender.tell(&self.init.load().await),
                Inward::Listen(port) => return sender.tell(&network.listen(port).await),
                Inward::ListWaits => return sender.tell(&self.init.waits().await),
                Inward::Pause(patience) => {
                    let pause = self.init.pause(patience).await;
                    sender.tell(&pause.as_ref().map(drop));
                    return drop(receiver.item().await);
                }
                Inward::Connect(port) => {
                    let connected = network.connect(port).await;
                    sender.tell(&connected.as_ref().map(drop));
                    if let Ok(stream) = connected {
                        network.carry(stream, (sender, receiver)).await;
                    }
                    return;
                }
                Inward::Finish => {
                    // It may have ended already.
                    let _ = kill_process(self.pid, Signal::KILL);
                    network.all_sent().await;
                    return sender.tell(&Ok::<_, Error>(()));
                }
                Inward::Spawn { mut command, as_init } => {
                    if self.is_early_release {
                        command.env.insert(0, ("LD_PRELOAD".into(), super::PRELOAD.into()));
                    }
                    let stdio = command.stdio;
                    self.init.spawn(command, as_init).await.map(|process| Attached { process, stdio })
                }
                Inward::Resume => {
                    self.lasting.kept.lock().await.take().ok_or(Error::Stopped).and_then(|kept| {
                        Ok(Attached { process: Process::from_parts(kept.process)?, stdio: kept.stdio })
                    })
                }
            };
        sender.tell(&attached.as_ref().map(|attached| (attached.process.handle.pid(), attached.stdio)));
        if let (Ok(attached), Ok(streams)) = (attached, lanes.try_into()) {
            attend(&self, &network, attached, (sender, receiver), streams).await;
        }
    }

    /// A restored guest has its processes, and a new network.
    async fn start(&self, network: &Arc<Network>, mut spec: Spec) -> Result<(), Error> {
        if self.is_early_release {
            spec.limits.pids = Some(spec.limits.pids.unwrap_or(DEFAULT_PIDS).saturating_add(PIPE_THREADS.into()));
        }
        if spec.network {
            network.capture().await?;
        }
        if !self.lasting.is_built.swap(true, Ordering::Relaxed) {
            self.init.build(&Plan { spec, stage: None }, &[]).await?;
        }
        Ok(())
    }
}
