//! The native runtime: a PID 1 of ours on the host's kernel, which passes descriptors straight to the server.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::net::TcpStream;

use super::{Afterwards, Backend, Checkpoint, Pause, Started};
use crate::cgroup::Membership;
use crate::control::Control;
use crate::error::{Context, Error};
use crate::load::{Load, Waits};
use crate::process::Process;
use crate::spec::{Command, Spec};
use crate::wire::{BuildRequest, Request};

/// Moving the entries of one folder takes far less than this.
const END_RENAMES_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn start(init: &Arc<Control>, cgroups: &Membership, spec: &Spec) -> Result<Started, Error> {
    let sockets = init
        .build(&BuildRequest { spec: spec.clone(), bundle: None, cgroups: cgroups.shown.clone() }, &cgroups.files)
        .await?;
    Ok((init.clone(), sockets))
}

#[async_trait]
impl Backend for Control {
    async fn spawn(&self, command: Command, as_init: bool) -> Result<Process, Error> {
        let stdio = command.stdio;
        Process::started(self.request(Request::Spawn { command, as_init }, &[]).await?, stdio).await
    }

    async fn connect(&self, port: u16) -> Result<TcpStream, Error> {
        match self.socket(false).await?.connect((Ipv4Addr::LOCALHOST, port).into()).await {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {}
            other => return other.context(format_args!("connect to port {port} in the sandbox")),
        }
        // A program that binds "localhost" may have taken only ::1.
        let ipv6 = async { self.socket(true).await.ok()?.connect((Ipv6Addr::LOCALHOST, port).into()).await.ok() };
        ipv6.await.ok_or(Error::NotListening { port })
    }

    /// Commands are in that network already.
    async fn expose_port(&self, _: u16) -> Result<(), Error> {
        Ok(())
    }

    async fn load(&self) -> Result<Load, Error> {
        self.call(Request::Measure).await
    }

    async fn waits(&self) -> Result<Waits, Error> {
        self.call(Request::ListWaits).await
    }

    async fn link_calls(&self) -> Option<u64> {
        self.call(Request::CountLinkCalls).await.ok().flatten()
    }

    async fn pause(&self, timeout: Duration) -> Result<Pause, Error> {
        let (channel, is_empty) = self.pause_processes(timeout).await?;
        Ok(Pause { _guard: Box::new(channel), is_empty })
    }

    fn can_run_on(&self) -> bool {
        false
    }

    async fn checkpoint(&self, _: Afterwards) -> Result<Checkpoint, Error> {
        Err(Error::NoCheckpoints)
    }

    async fn reattach(&self, _: &str) -> Result<Process, Error> {
        Err(Error::NoCheckpoints)
    }

    async fn resume(&self) -> Result<(), Error> {
        Err(Error::NoCheckpoints)
    }

    async fn exit_if_empty(&self) -> bool {
        self.call::<()>(Request::ExitIfEmpty).await.is_ok()
    }

    async fn prepare_to_stop(&self) {
        // This fails if PID 1 has ended already.
        let _ = tokio::time::timeout(END_RENAMES_TIMEOUT, self.call::<()>(Request::EndRenames)).await;
    }
}
