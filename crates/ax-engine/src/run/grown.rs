//! The runs whose history has grown since it was last thinned.

use std::collections::HashMap;

use ax_core::event::{Entry, Event};
use ax_core::id::RunId;
use ax_store::Record;
use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct Grown {
    /// Each with whether it may have something to give up even if the server has no rule.
    runs: Mutex<HashMap<RunId, bool>>,
    pub(crate) added: Notify,
}

impl Grown {
    pub(super) fn note(&self, record: &Record, entries: &[Entry]) {
        let has = |is: fn(&Event) -> bool| entries.iter().any(|entry| is(&entry.event));
        // An update may have brought a new rule.
        if has(|event| event.is_step() || matches!(event, Event::Updated { .. })) {
            let by_timer = has(|event| matches!(event, Event::FilesChanged { timer: true, .. }));
            self.add(record.id, by_timer || record.summary.spec.profile.keep_history.is_some());
        }
    }

    pub(crate) fn add(&self, run: RunId, has_own_reason: bool) {
        *self.runs.lock().entry(run).or_default() |= has_own_reason;
        self.added.notify_one();
    }

    pub(crate) fn take(&self) -> HashMap<RunId, bool> {
        std::mem::take(&mut self.runs.lock())
    }
}
