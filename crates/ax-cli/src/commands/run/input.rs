//! What an attached client sends: its standard input and its terminal's size.

use std::io::{self, IsTerminal, Read};

use anyhow::Result;
use ax_proto::v1::AttachRequest;
use ax_proto::v1::attach_request::Request;
use rustix::fs::FileType;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;

use crate::terminal;

const READ_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Nothing,
    Pipe,
    Terminal,
}

impl Source {
    pub(crate) fn detect() -> Self {
        if io::stdin().is_terminal() {
            return if io::stdout().is_terminal() { Self::Terminal } else { Self::Nothing };
        }
        let (Ok(stdin), Ok(null)) = (rustix::fs::fstat(io::stdin()), rustix::fs::stat("/dev/null")) else {
            return Self::Pipe;
        };
        let is_device = FileType::from_raw_mode(stdin.st_mode) == FileType::CharacterDevice;
        if is_device && stdin.st_rdev == null.st_rdev { Self::Nothing } else { Self::Pipe }
    }
}

/// The user's input. It outlives a connection, so that what was not sent on one goes to the next.
pub(crate) struct Input {
    chunks: Option<mpsc::Receiver<Vec<u8>>>,
    resizes: Option<Signal>,
}

impl Input {
    pub(crate) fn open(source: Source) -> Result<Self> {
        let resizes = (source == Source::Terminal).then(|| signal(SignalKind::window_change())).transpose()?;
        Ok(Self { chunks: (source != Source::Nothing).then(read_stdin), resizes })
    }

    /// Sends all input to one connection. It never returns, and loses nothing when it is dropped.
    pub(crate) async fn feed<T>(&mut self, requests: &mpsc::Sender<AttachRequest>) -> T {
        let mut chunks = self.chunks.as_mut();
        while let Ok(permit) = requests.reserve().await {
            let request = tokio::select! {
                Some(chunk) = async { Some(chunks.as_mut()?.recv().await) } => {
                    chunk.map_or(Request::CloseStdin(true), Request::Stdin)
                }
                Some(()) = async { self.resizes.as_mut()?.recv().await } => Request::Resize(terminal::size()),
                else => break,
            };
            chunks.take_if(|_| matches!(request, Request::CloseStdin(_)));
            permit.send(AttachRequest { request: Some(request) });
        }
        std::future::pending().await
    }
}

/// Reads standard input on a thread, because making it non-blocking would affect every process that shares it.
fn read_stdin() -> mpsc::Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut buffer = vec![0; READ_BYTES];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer)
            && sender.blocking_send(buffer[..length].to_vec()).is_ok()
        {}
    });
    receiver
}
