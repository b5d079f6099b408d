//! This server as a process: its name, its role, and whether it can take runs.

use ax_core::Timestamp;
use ax_core::worker::{Allocation, Role, Worker};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub struct Node {
    pub name: String,
    pub role: Role,
    pub started_at: Timestamp,
    /// The drivers of runs, and other work that a stopping server waits for.
    pub drivers: TaskTracker,
    /// No new work starts, and commands are asked to end.
    pub draining: CancellationToken,
    /// Turns take no further step here. Only a tool call that is under way goes on to its end.
    pub handing_on: CancellationToken,
    /// Whatever still runs is cut off.
    pub stopping: CancellationToken,
    /// Whether other servers could take its runs.
    pub is_in_cluster: bool,
    /// Why the latest trial of a sandbox failed, if it did.
    pub sandbox_fault: watch::Sender<Option<String>>,
    /// A run's sandbox did not start, which calls for a trial.
    pub sandbox_failed: Notify,
}

impl Node {
    pub fn new(name: String, role: Role) -> Self {
        let (drivers, draining, handing_on, stopping) = Default::default();
        let (is_in_cluster, sandbox_fault, sandbox_failed) = Default::default();
        let started_at = crate::clock::now();
        Self {
            name,
            role,
            started_at,
            drivers,
            draining,
            handing_on,
            stopping,
            is_in_cluster,
            sandbox_fault,
            sandbox_failed,
        }
    }

    /// Whether it starts no sandbox, and calls no model or agent.
    pub fn is_api_only(&self) -> bool {
        self.role == Role::Api
    }

    /// Whether it leaves work to the other servers until it can make sandboxes. A server that is alone does not, so
    /// that its runs fail with the cause.
    pub fn is_unfit(&self) -> bool {
        self.is_in_cluster && self.sandbox_fault.borrow().is_some()
    }

    pub fn takes_runs(&self) -> bool {
        !self.is_api_only() && !self.draining.is_cancelled() && !self.is_unfit()
    }

    /// Returns true as soon as it takes runs, and false if it never will again.
    pub async fn wait_to_take_runs(&self) -> bool {
        let mut faults = self.sandbox_fault.subscribe();
        while self.is_unfit() && self.draining.run_until_cancelled(faults.changed()).await.is_some() {}
        !self.is_api_only() && !self.draining.is_cancelled()
    }

    /// What `ax get workers` shows of it, apart from its address.
    pub fn describe(&self, capacity_and_load: (Allocation, Allocation)) -> Worker {
        let (capacity, load) = if self.is_api_only() { Default::default() } else { capacity_and_load };
        Worker {
            name: self.name.clone(),
            address: String::new(),
            role: self.role,
            draining: self.draining.is_cancelled(),
            sandbox_fault: self.sandbox_fault.borrow().clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            started_at: self.started_at,
            capacity,
            load,
            runs: self.drivers.len() as u64,
            ..Worker::default()
        }
    }
}
