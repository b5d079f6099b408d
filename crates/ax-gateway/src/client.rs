//! A connection from the sandbox, whose first bytes can be inspected without being consumed.

use std::io;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use rustix::net::sockopt::{set_socket_keepalive, set_tcp_keepidle};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use crate::activity::{ConnectionGuard, Direction};

const MAX_BUFFERED: usize = 64 << 10;
const PROBE_AFTER: Duration = Duration::from_secs(10);

pub(crate) struct Client {
    pub(crate) stream: TcpStream,
    /// Bytes that were read from the socket and not yet consumed.
    pub(crate) buffered: BytesMut,
    pub(crate) activity: ConnectionGuard,
}

impl Client {
    pub(crate) fn new(stream: TcpStream, activity: ConnectionGuard) -> Self {
        Self { stream, buffered: BytesMut::new(), activity }
    }

    /// Returns a future that ends once the client has closed its socket entirely. A client that has only stopped
    /// sending may still wait for a response, and keepalive probes tell the two cases apart.
    pub(crate) fn gone(&self) -> io::Result<impl Future<Output = io::Result<()>> + use<>> {
        set_socket_keepalive(&self.stream, true)?;
        set_tcp_keepidle(&self.stream, PROBE_AFTER)?;
        let socket = TcpStream::from_std(self.stream.as_fd().try_clone_to_owned()?.into())?;
        Ok(async move { socket.ready(Interest::ERROR).await.map(drop) })
    }

    /// Buffers input until `parse` recognises it. Returns `None` if the client stops sending first. This is
    /// cancel-safe.
    pub(crate) async fn peek<T>(&mut self, parse: impl Fn(&[u8]) -> Option<T>) -> io::Result<Option<T>> {
        loop {
            if let Some(parsed) = parse(&self.buffered) {
                return Ok(Some(parsed));
            }
            if self.buffered.len() >= MAX_BUFFERED {
                return Err(io::Error::other("the client's opening is too long"));
            }
            self.buffered.reserve(4096);
            if self.stream.read_buf(&mut self.buffered).await? == 0 {
                return Ok(None);
            }
            self.activity.note_traffic(Direction::Out);
        }
    }
}

impl AsyncRead for Client {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.buffered.is_empty() {
            ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        } else {
            let length = self.buffered.len().min(buf.remaining());
            buf.put_slice(&self.buffered[..length]);
            self.buffered.advance(length);
        }
        self.activity.note_traffic(Direction::Out);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Client {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.activity.note_traffic(Direction::In);
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
