//! Closes the connections of callers who lose a token or a role in an edit of the policy. Closing the whole connection
//! also ends streams that nobody reads and streams that have switched protocols.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use ax_core::access::Principal;
use futures::FutureExt;
use futures::future::{BoxFuture, FusedFuture};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::policy::{Gatekeeper, Policy, Proof};

/// The identity and roles with which a request was admitted.
#[derive(PartialEq)]
pub(super) enum Standing {
    /// There was no authentication.
    Anybody,
    Known(Proof, Principal),
}

impl Standing {
    fn holds(&self, policy: &Policy) -> bool {
        match self {
            Self::Anybody => policy.auth.is_none(),
            Self::Known(proof, then) => policy.principal(proof).is_some_and(|now| now.has_all_of(then)),
        }
    }
}

/// The standings of all callers on one connection.
#[derive(Clone, Default)]
pub(crate) struct Standings(Arc<Mutex<Vec<Standing>>>);

impl Standings {
    /// Records a standing, and returns whether it still holds. The policy may have changed during authentication.
    pub(super) fn record(&self, standing: Standing, gatekeeper: &Gatekeeper) -> bool {
        let mut all = self.0.lock();
        let holds = standing.holds(&gatekeeper.policy());
        if holds && !all.contains(&standing) {
            all.push(standing);
        }
        holds
    }

    /// Wraps `stream` so that it fails once any recorded standing no longer holds.
    pub(crate) fn watch<S>(&self, stream: S, gatekeeper: Arc<Gatekeeper>) -> Watched<S> {
        let (all, mut edits) = (self.0.clone(), gatekeeper.edits());
        let lost = async move {
            while edits.changed().await.is_ok() && all.lock().iter().all(|one| one.holds(&gatekeeper.policy())) {}
            tracing::info!("closing a connection whose caller has lost a token or a role");
        };
        Watched { stream, lost: lost.boxed().fuse() }
    }
}

pub(crate) struct Watched<S> {
    stream: S,
    lost: futures::future::Fuse<BoxFuture<'static, ()>>,
}

impl<S: Unpin> Watched<S> {
    fn stream(&mut self, cx: &mut Context<'_>) -> io::Result<Pin<&mut S>> {
        if self.lost.is_terminated() || self.lost.poll_unpin(cx).is_ready() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        Ok(Pin::new(&mut self.stream))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Watched<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_read(cx, buf)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Watched<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.stream(cx)?.poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.stream(cx)?.poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_shutdown(cx)
    }
}
