//! The socket on which a PID 1 takes requests.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use tokio::net::{TcpSocket, TcpStream};

use crate::error::{Context, Error};
use crate::load::{Load, Waits};
use crate::process::Process;
use crate::spec::Command;
use crate::wire::{Channel, Plan, Request};

/// A process can put off a pause for ever, with a timer that sends it SIGCONT.
pub(crate) const LONGEST_TO_PAUSE: Duration = Duration::from_secs(2);
/// Moving the entries of one folder takes far less.
const LONGEST_TO_END_RENAMES: Duration = Duration::from_secs(10);

pub(crate) fn not_paused(patience: Duration) -> Error {
    Error::System { action: "pause the sandbox".into(), cause: format!("a process did not stop within {patience:?}") }
}

#[derive(Debug)]
pub(crate) struct Control(pub(crate) Channel);

impl Control {
    /// The first request. Returns the sockets for a gateway, if there are any.
    pub(crate) async fn build(&self, plan: &Plan, cgroup_entrances: &[OwnedFd]) -> Result<Vec<OwnedFd>, Error> {
        self.0.send(plan, &cgroup_entrances.iter().map(AsFd::as_fd).collect::<Vec<_>>()).await?;
        Ok(self.0.answer::<()>().await?.1)
    }

    pub(crate) async fn spawn(&self, command: Command, as_init: bool) -> Result<Process, Error> {
        let stdio = command.stdio;
        let request = if as_init { Request::ReplaceInit(command) } else { Request::Spawn(command) };
        Process::started(self.ask(request, &[]).await?, stdio).await
    }

    pub(crate) async fn spawn_with_input(&self, command: Command, stdin: OwnedFd) -> Result<Process, Error> {
        let stdio = command.stdio;
        Process::started(self.ask(Request::Spawn(command), &[stdin.as_fd()]).await?, stdio).await
    }

    pub(crate) async fn load(&self) -> Result<Load, Error> {
        Ok(self.ask(Request::Measure, &[]).await?.answer().await?.0)
    }

    pub(crate) async fn waits(&self) -> Result<Waits, Error> {
        Ok(self.ask(Request::ListWaits, &[]).await?.answer().await?.0)
    }

    pub(crate) async fn end_renames(&self) {
        let ending = async { self.ask(Request::EndRenames, &[]).await?.answer::<()>().await };
        // It fails where PID 1 has ended already.
        let _ = tokio::time::timeout(LONGEST_TO_END_RENAMES, ending).await;
    }

    /// Whether PID 1 was the only process, and so is ending.
    pub(crate) async fn leave(&self) -> bool {
        async { self.ask(Request::Leave, &[]).await?.answer::<()>().await }.await.is_ok()
    }

    /// The pause lasts until the channel is dropped.
    pub(crate) async fn pause(&self, patience: Duration) -> Result<Channel, Error> {
        let holder = self.ask(Request::Pause, &[]).await?;
        tokio::time::timeout(patience, holder.answer::<()>()).await.map_err(|_| not_paused(patience))??;
        Ok(holder)
    }

    pub(crate) async fn descriptor(&self, request: Request) -> Result<OwnedFd, Error> {
        self.ask(request, &[]).await?.descriptor().await
    }

    pub(crate) async fn socket(&self, ipv6: bool) -> Result<TcpSocket, Error> {
        Ok(TcpSocket::from_std_stream(self.descriptor(Request::OpenSocket { ipv6 }).await?.into()))
    }

    /// Connects to a port on the loopback of PID 1's network.
    pub(crate) async fn connect(&self, port: u16) -> Result<TcpStream, Error> {
        match self.socket(false).await?.connect((Ipv4Addr::LOCALHOST, port).into()).await {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {}
            other => return other.context(format_args!("connect to port {port} in the sandbox")),
        }
        // A program that binds "localhost" may have taken only ::1.
        let ipv6 = async { self.socket(true).await.ok()?.connect((Ipv6Addr::LOCALHOST, port).into()).await.ok() };
        ipv6.await.ok_or(Error::NotListening { port })
    }

    pub(crate) async fn ask(&self, request: Request, fds: &[BorrowedFd<'_>]) -> Result<Channel, Error> {
        let (ours, theirs) = Channel::open()?;
        self.0.send(&request, &[fds, &[theirs.as_fd()]].concat()).await?;
        Ok(ours)
    }
}
