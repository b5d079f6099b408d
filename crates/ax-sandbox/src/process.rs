//! The server's hold on one command in a sandbox.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::sync::OnceCell;

use crate::error::{Context, Error};
use crate::oci::link::Receiver;
use crate::oci::tunnel::{End, Order, Remote};
use crate::spec::Stdio;
use crate::stream::{Input, Output};
use crate::wire::{self, Channel, Signal};

/// A started command. Dropping it closes its streams and leaves it running.
#[derive(Debug)]
pub struct Process {
    pub stdin: Option<Input>,
    pub stdout: Output,
    pub stderr: Option<Output>,
    pub handle: Handle,
}

/// Stdin, stdout and stderr.
type Streams = (Option<OwnedFd>, OwnedFd, Option<OwnedFd>);

/// Copies of the descriptors of a [`Process`], which belong to no event loop.
pub(crate) struct Parts {
    pid: i32,
    channel: OwnedFd,
    terminal: Option<OwnedFd>,
    streams: Streams,
}

/// Waits for a command and signals it.
#[derive(Clone, Debug)]
pub struct Handle(Arc<Running>);

#[derive(Debug)]
struct Running {
    pid: i32,
    way: Way,
    end: OnceCell<Result<End, Error>>,
}

#[derive(Debug)]
enum Way {
    Near { channel: Channel, terminal: Option<OwnedFd> },
    Far(Remote),
}

impl Process {
    /// Reads PID 1's answer to a spawn request.
    pub(crate) async fn started(channel: Channel, stdio: Stdio) -> Result<Self, Error> {
        const ACTION: &str = "take over the command's streams";
        let (mut pid, fds) = channel.answer().await?;
        let mut fds = fds.into_iter();
        let mut next = || fds.next().ok_or(Errno::BADMSG).context(ACTION);
        let report = Channel::new(next()?)?;
        loop {
            match report.answer().await {
                Ok((seen_inside, _)) => pid = seen_inside,
                Err(Error::Stopped) => break,
                Err(error) => return Err(error),
            }
        }
        let stdout = next()?;
        let (stdin, stderr, terminal) = match stdio {
            Stdio::Pipes { stdin, merge_stderr } => {
                (stdin.then(&mut next).transpose()?, (!merge_stderr).then(&mut next).transpose()?, None)
            }
            Stdio::Terminal { .. } => (Some(next()?), None, Some(stdout.try_clone().context(ACTION)?)),
        };
        Self::assemble(pid, channel, terminal, (stdin, stdout, stderr)).context(ACTION)
    }

    fn assemble(
        pid: i32,
        channel: Channel,
        terminal: Option<OwnedFd>,
        (stdin, stdout, stderr): Streams,
    ) -> io::Result<Self> {
        Ok(Self {
            stdin: stdin.map(Input::new).transpose()?,
            stdout: Output::new(stdout)?,
            stderr: stderr.map(Output::new).transpose()?,
            handle: Handle::new(pid, Way::Near { channel, terminal }),
        })
    }

    /// For a command of our own PID 1 that has not been seen to exit.
    pub(crate) fn parts(&self) -> io::Result<Parts> {
        let Way::Near { channel, terminal } = &self.handle.0.way else { return Err(io::ErrorKind::Unsupported.into()) };
        let copy = |fd: Option<BorrowedFd<'_>>| fd.map(|fd| fd.try_clone_to_owned()).transpose();
        let stdout = copy(self.stdout.fd())?.ok_or(io::ErrorKind::Unsupported)?;
        Ok(Parts {
            pid: self.handle.pid(),
            channel: channel.as_fd().try_clone_to_owned()?,
            terminal: copy(terminal.as_ref().map(AsFd::as_fd))?,
            streams: (
                copy(self.stdin.as_ref().and_then(Input::fd))?,
                stdout,
                copy(self.stderr.as_ref().and_then(Output::fd))?,
            ),
        })
    }

    pub(crate) fn from_parts(Parts { pid, channel, terminal, streams }: Parts) -> Result<Self, Error> {
        Self::assemble(pid, Channel::new(channel)?, terminal, streams).context("take over the command's streams")
    }

    pub(crate) fn remote(
        pid: i32,
        remote: Remote,
        stdin: Option<Input>,
        stdout: Receiver,
        stderr: Option<Receiver>,
    ) -> Self {
        Self {
            stdin,
            stdout: Output::far(stdout),
            stderr: stderr.map(Output::far),
            handle: Handle::new(pid, Way::Far(remote)),
        }
    }
}

impl Handle {
    fn new(pid: i32, way: Way) -> Self {
        Self(Arc::new(Running { pid, way, end: OnceCell::new() }))
    }

    /// The pid inside the sandbox.
    pub fn pid(&self) -> i32 {
        self.0.pid
    }

    /// The exit code, or 128 plus the signal; an error if the sandbox ended first. Cancel-safe and repeatable.
    pub async fn wait(&self) -> Result<i32, Error> {
        match self.end().await? {
            End::Exited(code) => Ok(code),
            End::Detached => Err(Error::Stopped),
        }
    }

    async fn end(&self) -> Result<End, Error> {
        let learn = async || match &self.0.way {
            Way::Near { channel, .. } => Ok(End::Exited(channel.answer().await?.0)),
            Way::Far(remote) => remote.end().await,
        };
        self.0.end.get_or_init(learn).await.clone()
    }

    pub(crate) async fn detach(&self) -> Result<(), Error> {
        let Way::Far(remote) = &self.0.way else { return Err(Error::NoCheckpoints) };
        remote.orders.tell(&Order::Detach);
        match self.end().await? {
            End::Detached => Ok(()),
            End::Exited(_) => {
                Err(Error::System { action: "keep its memory".into(), cause: "the command has ended".into() })
            }
        }
    }

    /// Signals the command's process group, also after the command itself has exited.
    pub fn signal(&self, signal: i32) {
        match &self.0.way {
            // Fails only where the sandbox has ended, and then nothing is left to signal.
            Way::Near { channel, .. } => drop(wire::send(channel, &Signal::ToGroup(signal), &[])),
            Way::Far(remote) => remote.orders.tell(&Order::Signal(signal)),
        }
    }

    /// Kills the command and all that it has started, in whatever session, and nothing of other commands.
    /// [`wait`](Self::wait) then returns only once they are gone, unless the command had exited before.
    pub fn kill_all(&self) {
        match &self.0.way {
            Way::Near { channel, .. } => drop(wire::send(channel, &Signal::KillAll, &[])),
            Way::Far(remote) => remote.orders.tell(&Order::KillAll),
        }
    }

    pub(crate) fn signal_foreground(&self, signal: i32) {
        if let Way::Near { channel, terminal: Some(_) } = &self.0.way {
            let _ = wire::send(channel, &Signal::ToForeground(signal), &[]);
        }
    }

    pub(crate) fn terminal(&self) -> Option<&OwnedFd> {
        if let Way::Near { terminal, .. } = &self.0.way { terminal.as_ref() } else { None }
    }

    /// Resizes the command's terminal, if it has one.
    pub fn resize(&self, rows: u16, cols: u16) {
        if let Way::Far(remote) = &self.0.way {
            remote.orders.tell(&Order::Resize { rows, cols });
        } else if let Some(terminal) = self.terminal() {
            // Fails only on a terminal that has been hung up.
            let _ = set_size(terminal, rows, cols);
        }
    }
}

pub(crate) fn set_size(terminal: &OwnedFd, rows: u16, cols: u16) -> rustix::io::Result<()> {
    tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: cols, ws_xpixel: 0, ws_ypixel: 0 })
}
