//! This server as a process: its name, its role, and whether it is shutting down.

use ax_core::Timestamp;
use ax_core::worker::{Allocation, Role, Worker};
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
}

impl Node {
    pub fn new(name: String, role: Role) -> Self {
        let (drivers, draining, handing_on, stopping) = Default::default();
        Self { name, role, started_at: crate::clock::now(), drivers, draining, handing_on, stopping }
    }

    /// Whether it starts no sandbox, and calls no model or agent.
    pub fn is_api_only(&self) -> bool {
        self.role == Role::Api
    }

    pub fn takes_runs(&self) -> bool {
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
            version: env!("CARGO_PKG_VERSION").into(),
            started_at: self.started_at,
            capacity,
            load,
            runs: self.drivers.len() as u64,
            ..Worker::default()
        }
    }
}
