//! The server's hold on one running sandbox.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{io, thread};

use rustix::process::{Signal, pidfd_send_signal};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

use crate::error::{Context, Error};
use crate::identity::act_as_owner;
use crate::process::Process;
use crate::spec::{Command, Spec};
use crate::stream::watch;
use crate::wire::{Channel, Request};

/// A running sandbox. It ends when this value is dropped or the server dies.
#[derive(Debug)]
pub struct Sandbox {
    control: Channel,
    /// The pidfd of PID 1, which the kernel lets end only after every other process of the sandbox.
    init: AsyncFd<OwnedFd>,
}

impl Sandbox {
    pub(crate) async fn build(control: Channel, pidfd: OwnedFd, spec: &Spec) -> Result<Self, Error> {
        let init = watch(pidfd, Interest::READABLE).context("watch the sandbox")?;
        let sandbox = Self { control, init };
        let built = async {
            sandbox.control.send(spec, &[]).await?;
            sandbox.control.answer::<()>().await
        };
        if let Err(error) = built.await {
            sandbox.stop().await;
            return Err(error);
        }
        Ok(sandbox)
    }

    /// Returns once the command's program has been executed. Any number of commands may run at once.
    pub async fn spawn(&self, command: Command) -> Result<Process, Error> {
        let stdio = command.stdio;
        Process::started(self.ask(Request::Spawn(command)).await?, stdio).await
    }

    /// The number of live processes other than PID 1.
    pub async fn process_count(&self) -> Result<usize, Error> {
        Ok(self.ask(Request::CountProcesses).await?.answer().await?.0)
    }

    /// Runs `f` on a thread of its own that acts as [`host_owner`](crate::host_owner), with a descriptor of the
    /// sandbox's `/`. The tree is the agent's, so `f` must resolve paths with `RESOLVE_IN_ROOT`.
    pub async fn in_root<T: Send + 'static>(
        &self,
        f: impl FnOnce(BorrowedFd<'_>) -> T + Send + 'static,
    ) -> Result<T, Error> {
        const ACTION: &str = "work on the sandbox's files";
        let root = self.ask(Request::OpenRoot).await?.descriptor().await?;
        let (sender, result) = oneshot::channel();
        let work = move || {
            let result = act_as_owner().map(|()| f(root.as_fd()));
            drop(root);
            let _ = sender.send(result);
        };
        thread::Builder::new().name("sandbox-files".into()).spawn(work).context(ACTION)?;
        result.await.unwrap_or_else(|_| Err(io::Error::other("the thread panicked"))).context(ACTION)
    }

    /// Kills every process, and returns once none is left.
    pub async fn stop(&self) {
        self.kill();
        // Fails only while the runtime shuts down.
        let _ = self.init.readable().await;
    }

    fn kill(&self) {
        // Fails only if PID 1 has ended already.
        let _ = pidfd_send_signal(&self.init, Signal::KILL);
    }

    async fn ask(&self, request: Request) -> Result<Channel, Error> {
        let (ours, theirs) = Channel::open()?;
        self.control.send(&request, &[theirs.as_fd()]).await?;
        Ok(ours)
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.kill();
    }
}
