//! Hands notices from the log's writer to the part that posts them.

use ax_core::id::RunId;
use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct Outbox {
    /// Notified when a notice was stored, or added to `unlogged`.
    pub(crate) added: Notify,
    /// The runs that wait for room on a disk so full that their logs cannot say so.
    unlogged: Mutex<Vec<RunId>>,
}

impl Outbox {
    pub(super) fn add_unlogged(&self, run: RunId) {
        self.unlogged.lock().push(run);
        self.added.notify_one();
    }

    pub(crate) fn take_unlogged(&self) -> Vec<RunId> {
        std::mem::take(&mut self.unlogged.lock())
    }
}
