//! The server's hold on one command in a sandbox.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::sync::OnceCell;

use crate::error::{Context, Error};
use crate::spec::Stdio;
use crate::stream::{Input, Output};
use crate::wire::{self, Channel};

/// A started command. Dropping it closes its streams and leaves it running.
#[derive(Debug)]
pub struct Process {
    pub stdin: Option<Input>,
    pub stdout: Output,
    pub stderr: Option<Output>,
    pub handle: Handle,
}

/// Waits for a command and signals it.
#[derive(Clone, Debug)]
pub struct Handle(Arc<Running>);

#[derive(Debug)]
struct Running {
    pid: i32,
    channel: Channel,
    terminal: Option<OwnedFd>,
    exit: OnceCell<Result<i32, Error>>,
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
        Ok(Self {
            stdin: stdin.map(Input::new).transpose().context(ACTION)?,
            stdout: Output::new(stdout).context(ACTION)?,
            stderr: stderr.map(Output::new).transpose().context(ACTION)?,
            handle: Handle(Arc::new(Running { pid, channel, terminal, exit: OnceCell::new() })),
        })
    }
}

impl Handle {
    /// The pid inside the sandbox.
    pub fn pid(&self) -> i32 {
        self.0.pid
    }

    /// The exit code, or 128 plus the signal; an error if the sandbox ended first. Cancel-safe and repeatable.
    pub async fn wait(&self) -> Result<i32, Error> {
        self.0.exit.get_or_init(|| async { Ok(self.0.channel.answer().await?.0) }).await.clone()
    }

    /// Signals the command's process group, also after the command itself has exited.
    pub fn signal(&self, signal: i32) {
        // Fails only where the sandbox has ended, and then nothing is left to signal.
        let _ = wire::send(&self.0.channel, &signal, &[]);
    }

    /// Resizes the command's terminal, if it has one.
    pub fn resize(&self, rows: u16, cols: u16) {
        if let Some(terminal) = &self.0.terminal {
            // Fails only on a terminal that has been hung up.
            let _ = set_size(terminal, rows, cols);
        }
    }
}

pub(crate) fn set_size(terminal: &OwnedFd, rows: u16, cols: u16) -> rustix::io::Result<()> {
    tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: cols, ws_xpixel: 0, ws_ypixel: 0 })
}
