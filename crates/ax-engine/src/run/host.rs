//! The host of a run, together with its permit.

use std::ops::Deref;
use std::sync::Arc;

use ax_host::{Host, Use, UseGuard};
use parking_lot::Mutex;

use super::Run;
use super::commands::Commands;
use crate::capacity::{Lent, Permit};

pub struct RunHost {
    host: Arc<Host>,
    /// The ports of its Gateway's listeners, as they were when it started.
    pub(crate) listeners: Vec<u16>,
    pub(crate) commands: Commands,
    room: Mutex<Room>,
    /// Held from a snapshot until it is logged, so that snapshots are logged in their order.
    pub(crate) saving: tokio::sync::Mutex<()>,
    /// What has to last as long as the host does, such as its timer for snapshots.
    _companions: Box<dyn Send + Sync>,
}

struct Room {
    /// None once the host is discarded, so that a client which still refers to the host uses no capacity.
    permit: Option<Permit>,
    /// How many [`Working`] guards there are.
    working: usize,
}

/// A guard for work in a host. Once the last guard is dropped, the host lends its CPU and its slot to others.
pub struct Working(Arc<RunHost>);

impl RunHost {
    pub(crate) fn new(
        host: Arc<Host>,
        permit: Permit,
        listeners: Vec<u16>,
        companions: impl Send + Sync + 'static,
    ) -> Self {
        let room = Mutex::new(Room { permit: Some(permit), working: 0 });
        Self {
            host,
            listeners,
            commands: Commands::default(),
            room,
            saving: Default::default(),
            _companions: Box::new(companions),
        }
    }

    /// Ends every process, and waits until the output of the commands among them is logged.
    pub(crate) async fn end_commands(&self) {
        self.commands.stopping.cancel();
        self.host.kill().await;
        self.commands.calls.close();
        self.commands.calls.wait().await;
    }

    pub(crate) fn lend(&self, lent: Lent) {
        self.room.lock().permit.iter().for_each(|permit| permit.lend(lent));
    }

    pub(crate) fn work(self: &Arc<Self>) -> Working {
        let mut room = self.room.lock();
        room.working += 1;
        room.permit.iter().for_each(|permit| permit.lend(Lent::Nothing));
        Working(self.clone())
    }

    /// Takes the room of a host that has ended, for the host that follows it.
    pub(crate) fn take_permit(&self) -> Option<Permit> {
        self.room.lock().permit.take()
    }

    /// Ends every process, removes the folders, and gives up the room.
    pub(crate) async fn discard(&self) {
        self.commands.stopping.cancel();
        self.host.discard().await;
        self.room.lock().permit = None;
    }
}

impl Deref for RunHost {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Drop for Working {
    fn drop(&mut self) {
        let mut room = self.0.room.lock();
        room.working -= 1;
        room.permit.iter().filter(|_| room.working == 0).for_each(|permit| permit.lend(Lent::CpuAndSlot));
    }
}

impl Run {
    pub fn host(&self) -> Option<Arc<RunHost>> {
        self.host.lock().clone()
    }

    /// Sets the host and kicks the run, because requests may be waiting for the host, and only a driver stops one.
    pub(crate) fn set_host(self: &Arc<Self>, host: Arc<RunHost>) {
        *self.host.lock() = Some(host);
        self.kick();
    }

    pub(crate) fn has_host(&self, host: &Arc<RunHost>) -> bool {
        self.host.lock().as_ref().is_some_and(|own| Arc::ptr_eq(own, host))
    }

    pub(crate) fn take_host(&self) -> Option<Arc<RunHost>> {
        self.host.lock().take()
    }

    /// Discards the host, and with it all changes since the last logged snapshot.
    pub(crate) async fn discard_host(&self) {
        if let Some(host) = self.take_host() {
            host.discard().await;
        }
    }

    /// Marks the host as waiting for an answer, until the guard is dropped.
    pub fn awaits_answer(&self) -> Option<UseGuard> {
        self.host()?.usage.enter(Use::Wait)
    }
}
