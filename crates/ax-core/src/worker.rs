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

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Worker {
    pub name: String,
    pub role: Role,
    pub draining: bool,
    pub version: String,
    pub started_at: Timestamp,
    pub capacity: Room,
    /// What its Tasks have reserved.
    pub load: Room,
    /// The Tasks and conversations that it drives.
    pub runs: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Room {
    pub tasks: u64,
    pub cpu_millis: u64,
    pub memory_bytes: u64,
}

impl Worker {
    pub fn takes_runs(&self) -> bool {
        self.role != Role::Api && !self.draining
    }

    /// Lowest is the best place for one more run.
    pub fn busyness(&self) -> (bool, u64) {
        (self.load.tasks >= self.capacity.tasks, self.runs * 1_000_000 / self.capacity.tasks.max(1))
    }
}
