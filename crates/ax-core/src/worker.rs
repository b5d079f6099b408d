//! What a server says of itself: its role, its capacity and its load.

use serde::{Deserialize, Serialize};

use crate::Timestamp;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Answers clients, and runs nothing.
    Api,
    /// Runs Tasks and turns, and answers only other servers and its own socket.
    Worker,
    #[default]
    Both,
}

impl Role {
    pub const ALL: [(&str, Self); 3] = [("api", Self::Api), ("worker", Self::Worker), ("both", Self::Both)];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].0
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Worker {
    pub name: String,
    /// The address at which the other servers of a cluster reach this one.
    pub address: String,
    pub role: Role,
    pub draining: bool,
    /// Why it cannot make a sandbox, if it cannot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox_fault: Option<String>,
    pub version: String,
    pub started_at: Timestamp,
    pub capacity: Allocation,
    /// What its Tasks have reserved.
    pub load: Allocation,
    /// The Tasks and conversations that it drives.
    pub runs: u64,
    /// The names of the keys in its `cluster.key_file`, in that order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub keys: Vec<String>,
    /// The one of those that it signs and encrypts with.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub key_in_use: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Allocation {
    pub tasks: u64,
    pub cpu_millis: u64,
    pub memory_bytes: u64,
}

impl Worker {
    pub fn takes_runs(&self) -> bool {
        self.role != Role::Api && !self.draining && self.sandbox_fault.is_none()
    }

    pub fn is_full(&self) -> bool {
        self.load.tasks >= self.capacity.tasks
    }

    /// Whether it would have room for `wanted` if it were idle.
    pub fn could_fit(&self, wanted: Allocation) -> bool {
        wanted.cpu_millis <= self.capacity.cpu_millis && wanted.memory_bytes <= self.capacity.memory_bytes
    }

    /// A sort key by load. The worker with the lowest key is the best place for one more run.
    pub fn load_rank(&self) -> (bool, u64) {
        (self.is_full(), self.runs * 1_000_000 / self.capacity.tasks.max(1))
    }
}
