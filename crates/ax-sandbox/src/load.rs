//! What the processes of a sandbox are doing, so that the server can decide whether it is idle.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A measurement of a sandbox's processes, without PID 1.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Load {
    pub processes: usize,
    /// Whether there are files in `/dev/shm`, which no snapshot holds.
    pub has_shared_memory: bool,
    /// CPU time, in hundredths of a second.
    pub(crate) ticks: u64,
    /// The CPU time of the processes that have ended, in the same unit.
    #[serde(default)]
    pub(crate) reaped_ticks: u64,
    /// The sum of the processes' resident memory.
    #[serde(default)]
    pub resident_bytes: u64,
    /// Whether a thread runs, or waits for a core or the disk.
    pub(crate) runnable: bool,
    pub(crate) last_pid: u32,
    /// Whether every thread is still stopped by a pause.
    pub(crate) is_stopped: bool,
}

/// What could wake the processes of a quiet sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Waits {
    /// The TCP ports on which they listen.
    pub ports: Vec<u16>,
    /// Whether a process sleeps, waits with a timeout or has a timer running. It is also true if that is not known.
    pub has_timer: bool,
}

impl Load {
    /// The CPU time that the sandbox's commands have used so far.
    pub fn cpu_time(&self) -> Duration {
        Duration::from_millis(self.ticks.saturating_add(self.reaped_ticks).saturating_mul(10))
    }

    /// Whether nothing began or ended since `earlier`, and at most 1% of a core was used: servers wake now and then
    /// with nothing to do.
    pub fn is_quiet_since(&self, earlier: &Self, elapsed: Duration) -> bool {
        !self.runnable
            && (self.processes, self.last_pid) == (earlier.processes, earlier.last_pid)
            && self.ticks.saturating_sub(earlier.ticks) <= 1 + elapsed.as_secs()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_count_that_a_guest_reports_gives_a_time() {
        let load = Load { ticks: u64::MAX, reaped_ticks: 1, ..Load::default() };
        assert_eq!(load.cpu_time(), Duration::from_millis(u64::MAX));
    }
}
