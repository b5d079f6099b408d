//! The socket on which a PID 1 takes requests.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::net::TcpSocket;

use crate::error::Error;
use crate::wire::{BuildRequest, Channel, Request};

/// A pause needs a timeout, because a process can keep waking itself with a timer that sends SIGCONT.
pub(crate) const PAUSE_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) fn not_paused(timeout: Duration) -> Error {
    Error::System { action: "pause the sandbox".into(), cause: format!("a process did not stop within {timeout:?}") }
}

#[derive(Debug)]
pub(crate) struct Control(pub(crate) Channel);

impl Control {
    /// Has PID 1 build its sandbox, which must be the first request. Returns the gateway's sockets, if there are any.
    pub(crate) async fn build(&self, request: &BuildRequest, cgroup_files: &[OwnedFd]) -> Result<Vec<OwnedFd>, Error> {
        self.0.send(request, &cgroup_files.iter().map(AsFd::as_fd).collect::<Vec<_>>()).await?;
        Ok(self.0.answer::<()>().await?.1)
    }

    /// Stops every process until the returned channel is closed. Also returns whether there is none.
    pub(crate) async fn pause_processes(&self, timeout: Duration) -> Result<(Channel, bool), Error> {
        let channel = self.request(Request::Pause, &[]).await?;
        let answer = tokio::time::timeout(timeout, channel.answer()).await;
        let (is_empty, _) = answer.unwrap_or_else(|_| Err(not_paused(timeout)))?;
        Ok((channel, is_empty))
    }

    /// Opens a TCP socket in PID 1's network.
    pub(crate) async fn socket(&self, ipv6: bool) -> Result<TcpSocket, Error> {
        Ok(TcpSocket::from_std_stream(self.descriptor(Request::OpenSocket { ipv6 }).await?.into()))
    }

    /// Sends a request, and returns the descriptor that answers it.
    pub(crate) async fn descriptor(&self, request: Request) -> Result<OwnedFd, Error> {
        self.request(request, &[]).await?.descriptor().await
    }

    /// Sends a request, and returns the value that answers it.
    pub(crate) async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        Ok(self.request(request, &[]).await?.answer().await?.0)
    }

    /// Sends a request, and returns the channel on which it will be answered.
    pub(crate) async fn request(&self, request: Request, fds: &[BorrowedFd<'_>]) -> Result<Channel, Error> {
        let (ours, theirs) = Channel::open()?;
        self.0.send(&request, &[fds, &[theirs.as_fd()]].concat()).await?;
        Ok(ours)
    }
}
