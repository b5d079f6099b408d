//! The server's handle on one command in a sandbox.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use tokio::sync::{Mutex, OnceCell};

use crate::error::{Context, Error};
use crate::link::messages::CommandRequest;
use crate::link::{Receiver, Sender, Substream};
use crate::spec::Stdio;
use crate::stream::{Input, Output};
use crate::sys::set_terminal_size;
use crate::wire::{self, Channel, Signal};

const ACTION: &str = "take over the command's streams";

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
    transport: Transport,
    exit: OnceCell<Result<i32, Error>>,
}

#[derive(Debug)]
enum Transport {
    /// A socket to the PID 1 that forked the command.
    Direct { channel: Channel, terminal: Option<OwnedFd> },
    /// A substream to the relay in gVisor, which reports the end after all that the command wrote.
    Relayed { requests: Sender, reports: Mutex<Receiver> },
}

impl Process {
    /// Reads PID 1's answer to a spawn request.
    pub(crate) async fn started(channel: Channel, stdio: Stdio) -> Result<Self, Error> {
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
            handle: Handle::new(pid, Transport::Direct { channel, terminal }),
        })
    }

    /// Copies the descriptors of a command that has a direct transport .
    pub(crate) fn parts(&self) -> io::Result<Parts> {
        let Transport::Direct { channel, terminal } = &self.handle.0.transport else {
            return Err(io::ErrorKind::Unsupported.into());
        };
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
        Self::assemble(pid, Channel::new(channel)?, terminal, streams).context(ACTION)
    }

    /// Reads the relay's answer to a request that spawns a command or reattaches to one.
    pub(crate) async fn relayed(substreams: [Substream; 3]) -> Result<Self, Error> {
        let [(requests, mut reports), (input, stdout), (_, stderr)] = substreams;
        let (pid, stdio) = reports.answer().await?;
        let (has_stdin, has_stderr) = match stdio {
            Stdio::Pipes { stdin, merge_stderr } => (stdin, !merge_stderr),
            Stdio::Terminal { .. } => (true, false),
        };
        let open_stdin = || {
            let (read, write) = io::pipe()?;
            let mut read = Output::new(read.into())?;
            tokio::spawn(async move { input.send_from(&mut read).await });
            Input::new(write.into())
        };
        Ok(Self {
            stdin: has_stdin.then(open_stdin).transpose().context(ACTION)?,
            stdout: Output::relayed(stdout),
            stderr: has_stderr.then(|| Output::relayed(stderr)),
            handle: Handle::new(pid, Transport::Relayed { requests, reports: Mutex::new(reports) }),
        })
    }
}

impl Handle {
    fn new(pid: i32, transport: Transport) -> Self {
        Self(Arc::new(Running { pid, transport, exit: OnceCell::new() }))
    }

    /// The pid inside the sandbox.
    pub fn pid(&self) -> i32 {
        self.0.pid
    }

    /// The exit code, or 128 plus the signal; an error if the sandbox ended first. Cancel-safe and repeatable.
    pub async fn wait(&self) -> Result<i32, Error> {
        let read_exit = async || match &self.0.transport {
            Transport::Direct { channel, .. } => Ok(channel.answer().await?.0),
            Transport::Relayed { reports, .. } => reports.lock().await.answer().await,
        };
        self.0.exit.get_or_init(read_exit).await.clone()
    }

    /// Names the command, so that a sandbox that is restored from a later checkpoint can
    /// [`reattach`](crate::Sandbox::reattach) to it.
    pub fn keep_as(&self, name: &str) {
        if let Transport::Relayed { requests, .. } = &self.0.transport {
            requests.send_message(&CommandRequest::KeepAs(name.into()));
        }
    }

    /// Signals the command's process group, also after the command itself has exited.
    pub fn signal(&self, signal: i32) {
        match &self.0.transport {
            // This fails only if the sandbox has ended, and then nothing is left to signal.
            Transport::Direct { channel, .. } => drop(wire::send(channel, &Signal::ToGroup(signal), &[])),
            Transport::Relayed { requests, .. } => requests.send_message(&CommandRequest::Signal(signal)),
        }
    }

    /// Kills the command and all that it has started, in whatever session, and nothing of other commands.
    /// [`wait`](Self::wait) then returns only once they are gone, unless the command had exited before.
    pub fn kill_all(&self) {
        match &self.0.transport {
            Transport::Direct { channel, .. } => drop(wire::send(channel, &Signal::KillAll, &[])),
            Transport::Relayed { requests, .. } => requests.send_message(&CommandRequest::KillAll),
        }
    }

    pub(crate) fn signal_foreground(&self, signal: i32) {
        if let Transport::Direct { channel, terminal: Some(_) } = &self.0.transport {
            let _ = wire::send(channel, &Signal::ToForeground(signal), &[]);
        }
    }

    pub(crate) fn terminal(&self) -> Option<&OwnedFd> {
        if let Transport::Direct { terminal, .. } = &self.0.transport { terminal.as_ref() } else { None }
    }

    /// Resizes the command's terminal, if it has one.
    pub fn resize(&self, rows: u16, cols: u16) {
        if let Transport::Relayed { requests, .. } = &self.0.transport {
            requests.send_message(&CommandRequest::Resize { rows, cols });
        } else if let Some(terminal) = self.terminal() {
            // This fails only on a terminal that has been hung up.
            let _ = set_terminal_size(terminal, rows, cols);
        }
    }
}
