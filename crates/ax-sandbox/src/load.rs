//! What the processes of a sandbox are doing, for whoever decides that it is idle.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// PID 1 does not count.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Load {
    pub processes: usize,
    /// CPU time, in hundredths of a second.
    pub(crate) ticks: u64,
    /// A thread runs, or waits for a core or the disk.
    pub(crate) runnable: bool,
    pub(crate) last_pid: u32,
    /// No thread has gone on since a pause.
    pub(crate) is_stopped: bool,
}

/// What would make the processes of a quiet sandbox go on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Waits {
    /// The TCP ports on which they listen.
    pub ports: Vec<u16>,
    /// A thread sleeps or waits with a timeout, or it cannot be told that none does.
    pub has_timer: bool,
}

impl Load {
    /// Whether nothing began or ended since `earlier`, and at most 1% of a core was used: servers wake now and then
    /// with nothing to do.
    pub fn is_quiet_since(&self, earlier: &Self, elapsed: Duration) -> bool {
        !self.runnable
            && (self.processes, self.last_pid) == (earlier.processes, earlier.last_pid)
            && self.ticks.saturating_sub(earlier.ticks) <= 1 + elapsed.as_secs()
    }
}
