//! The runtimes that can run a sandbox's commands, behind the trait [`Backend`].
//!
//! Every sandbox begins with an *outer* PID 1 of ours, which makes the namespaces, the file tree and the gateway's
//! sockets. In a native sandbox it runs the commands too. Otherwise it puts the tree into an OCI bundle and runs the
//! runtime there, without privileges, so that the runtime ends with it. The container's process is this program again,
//! the *guest*, which forks commands as any PID 1 of ours does.

mod checkpoint;
mod gvisor;
mod native;
mod oci;
mod program;
mod runc;

use std::fmt::Debug;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::net::TcpStream;

use crate::cgroup::Membership;
use crate::control::Control;
use crate::error::Error;
use crate::load::{Load, Waits};
use crate::process::Process;
use crate::spec::{Command, Limits, Spec};

/// The processes of a sandbox stay stopped until every one of these is dropped.
#[derive(Debug)]
pub struct Pause {
    _guard: Box<dyn Debug + Send + Sync>,
    /// Whether it is known that there was no process to stop.
    pub(crate) is_empty: bool,
}

/// What becomes of a sandbox after its checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Afterwards {
    /// Nothing runs any more, whether the checkpoint works or not.
    End,
    /// The processes go on, whether the checkpoint works or not, and every command keeps its streams and its handle.
    RunOn,
}

/// A checkpoint that has been written. Until this is dropped, the processes stay stopped, and all that their commands
/// had printed can be read without waiting.
#[derive(Debug)]
pub struct Checkpoint {
    /// The names of the commands that were running.
    pub commands: Vec<String>,
    _pause: Pause,
}

/// What runs a started sandbox's commands. The methods of the same names on [`Sandbox`](crate::Sandbox) say more.
#[async_trait]
pub(crate) trait Backend: Debug + Send + Sync {
    async fn spawn(&self, command: Command, as_init: bool) -> Result<Process, Error>;

    async fn connect(&self, port: u16) -> Result<TcpStream, Error>;

    /// Lets commands reach a port on the loopback of the outer PID 1's network.
    async fn expose_port(&self, port: u16) -> Result<(), Error>;

    async fn load(&self) -> Result<Load, Error>;

    async fn waits(&self) -> Result<Waits, Error>;

    async fn link_calls(&self) -> Option<u64>;

    async fn pause(&self, timeout: Duration) -> Result<Pause, Error>;

    fn can_run_on(&self) -> bool;

    async fn checkpoint(&self, afterwards: Afterwards) -> Result<Checkpoint, Error>;

    async fn reattach(&self, name: &str) -> Result<Process, Error>;

    async fn resume(&self) -> Result<(), Error>;

    /// Begins to end the sandbox if it is known that no command is left, and returns whether it did.
    async fn exit_if_empty(&self) -> bool;

    /// Finishes what must not be cut short when the outer PID 1 is killed.
    async fn prepare_to_stop(&self);
}

/// A backend, and the sockets for the sandbox's gateway.
type Started = (Arc<dyn Backend>, Vec<OwnedFd>);

/// Has the `outer` PID 1 build the sandbox, and starts the runtime that `spec` names.
pub(crate) async fn start(outer: &Arc<Control>, cgroups: &Membership, spec: &Spec) -> Result<Started, Error> {
    match &spec.runtime {
        None => native::start(outer, cgroups, spec).await,
        Some(runtime) if runtime.is_gvisor => gvisor::start(outer, cgroups, runtime, spec).await,
        Some(runtime) => runc::start(outer, cgroups, runtime, spec).await,
    }
}

/// The limits of `spec` that cgroups enforce. gVisor counts processes itself, and its own threads must not count.
pub(crate) fn cgroup_limits(spec: &Spec) -> Limits {
    Limits { pids: spec.limits.pids.filter(|_| !spec.uses_gvisor()), file_bytes: None, ..spec.limits }
}
