//! Stops every gateway of this process from sending once the server's lease has ended, even if the process was paused
//! for a long time.

use std::io;
use std::pin::Pin;
use std::sync::OnceLock;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

static HOLDS: OnceLock<Box<dyn Fn() -> bool + Send + Sync>> = OnceLock::new();

/// Installs `holds`, which says whether the server's lease is still valid. It is called right before each outbound
/// connect and write. Only the first call has an effect, because a process has one lease.
pub fn set_fence(holds: impl Fn() -> bool + Send + Sync + 'static) {
    HOLDS.get_or_init(|| Box::new(holds));
}

pub(crate) fn check() -> io::Result<()> {
    match HOLDS.get() {
        Some(holds) if !holds() => Err(io::Error::other("the server has lost its lease")),
        _ => Ok(()),
    }
}

/// An outbound stream whose writes fail once the lease has ended.
pub(crate) struct Fenced<S>(pub(crate) S);

impl<S: AsyncRead + Unpin> AsyncRead for Fenced<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Fenced<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        check()?;
        Pin::new(&mut self.0).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        check()?;
        Pin::new(&mut self.0).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        check()?;
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        check()?;
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
