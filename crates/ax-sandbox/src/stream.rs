//! A command's standard streams, which are pipes or a terminal, for tokio.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rustix::io::{Errno, read, write};
use rustix::pipe::fcntl_getpipe_size;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

use crate::link::Receiver;
use crate::sys::watch;

/// This is more than the kernel buffers for a terminal.
const TERMINAL_CAPACITY: usize = 128 * 1024;

/// A command's input. On a pipe, dropping it or shutting it down is the end of file.
#[derive(Debug)]
pub struct Input(Option<AsyncFd<OwnedFd>>);

/// A command's output. It ends when the last process that holds the other side has closed it.
#[derive(Debug)]
pub struct Output(Source);

#[derive(Debug)]
enum Source {
    Direct(AsyncFd<OwnedFd>),
    Relayed(Receiver),
}

impl Input {
    pub(crate) fn new(fd: OwnedFd) -> io::Result<Self> {
        Ok(Self(Some(watch(fd, Interest::WRITABLE)?)))
    }

    pub(crate) fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.as_ref().map(AsFd::as_fd)
    }
}

impl Output {
    pub(crate) fn new(fd: OwnedFd) -> io::Result<Self> {
        watch(fd, Interest::READABLE).map(Source::Direct).map(Self)
    }

    pub(crate) fn relayed(receiver: Receiver) -> Self {
        Self(Source::Relayed(receiver))
    }

    /// Returns an output that is at its end already.
    pub(crate) fn ended() -> io::Result<Self> {
        io::pipe().and_then(|(read, _)| Self::new(read.into()))
    }

    pub(crate) fn fd(&self) -> Option<BorrowedFd<'_>> {
        if let Source::Direct(fd) = &self.0 { Some(fd.as_fd()) } else { None }
    }

    /// Takes what is buffered right now, without blocking. It is for after a command's exit, when background
    /// processes may keep the stream open, or keep writing: it returns no more than the buffer can hold.
    pub fn drain(&mut self) -> Vec<u8> {
        let fd = match &mut self.0 {
            Source::Direct(fd) => &*fd,
            Source::Relayed(receiver) => return receiver.drain(),
        };
        let capacity = fcntl_getpipe_size(fd).unwrap_or(TERMINAL_CAPACITY);
        let mut drained = Vec::new();
        let mut chunk = [0; 16 * 1024];
        loop {
            let room = chunk.len().min(capacity - drained.len());
            match read(fd, &mut chunk[..room]) {
                Ok(0) | Err(_) => return drained,
                Ok(count) => drained.extend_from_slice(&chunk[..count]),
            }
        }
    }
}

impl AsyncRead for Output {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let fd = match &mut self.get_mut().0 {
            Source::Direct(fd) => &*fd,
            Source::Relayed(receiver) => return Pin::new(receiver).poll_read(cx, buf),
        };
        loop {
            let mut guard = ready!(fd.poll_read_ready(cx))?;
            match read(fd, buf.initialize_unfilled()) {
                Ok(count) => buf.advance(count),
                // Tokio never forgets a hang-up, so waiting after one would spin.
                Err(Errno::AGAIN) if !guard.ready().is_read_closed() => {
                    guard.clear_ready();
                    continue;
                }
                // EIO is a terminal's end of file.
                Err(Errno::AGAIN | Errno::IO) => {}
                Err(error) => return Poll::Ready(Err(error.into())),
            }
            return Poll::Ready(Ok(()));
        }
    }
}

impl AsyncWrite for Input {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let fd = self.0.as_ref().ok_or(io::ErrorKind::BrokenPipe)?;
        loop {
            let mut guard = ready!(fd.poll_write_ready(cx))?;
            match write(fd, buf) {
                Err(Errno::AGAIN) if !guard.ready().is_write_closed() => guard.clear_ready(),
                Err(Errno::AGAIN | Errno::IO) => return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
                other => return Poll::Ready(other.map_err(Into::into)),
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0 = None;
        Poll::Ready(Ok(()))
    }
}
