//! The events of a run that waits for room on its server's disk.

use super::State;
use crate::Timestamp;
use crate::event::{Event, Reason};
use crate::sandbox::Sandbox;
use crate::summary::{Need, Phase};

impl State {
    /// The event that shows the wait: none if it shows already, or if the run is not at work.
    pub fn disk_full(&self) -> Vec<Event> {
        let status = &self.summary.status;
        let is_at_work = status.phase == Phase::Running || self.summary.need == Need::Admission;
        let is_new = !matches!(status.reason, Some(Reason::DiskFull | Reason::Paused));
        Vec::from_iter((is_at_work && is_new).then_some(Event::DiskFull))
    }

    pub fn disk_freed(&self) -> Vec<Event> {
        Vec::from_iter((self.summary.status.reason == Some(Reason::DiskFull)).then_some(Event::DiskFreed))
    }

    /// Whether what the run could not write is no longer wanted.
    pub fn stops_waiting_for_disk(&self, now: Timestamp) -> bool {
        let summary = &self.summary;
        let is_late = summary.status.phase == Phase::Pending && summary.deadline().is_some_and(|end| end <= now);
        let need_not_start = is_late || (summary.status.phase != Phase::Running && summary.spec.suspend);
        // There is nothing to cancel in a run that has ended, or that is cancelled already.
        need_not_start
            || self.cancel().is_empty()
            || self.is_terminating()
            || self.sandbox().is_some_and(Sandbox::is_rewinding)
    }
}
