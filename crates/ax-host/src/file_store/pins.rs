//! Snapshots that are in use, and so are not collected although no event may name them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ax_core::id::{Atespace, SnapshotId};
use parking_lot::Mutex;

use super::FileStore;
use crate::error::Result;

#[derive(Default)]
pub(super) struct Pins(Mutex<HashMap<(Atespace, SnapshotId), Use>>);

#[derive(Default)]
struct Use {
    count: usize,
    /// A collection left it for its pins alone, so another is due when they go.
    was_spared: bool,
}

/// Keeps a snapshot from being collected.
pub struct Pin(Arc<FileStore>, (Atespace, SnapshotId));

impl Drop for Pin {
    fn drop(&mut self) {
        let mut pins = self.0.pins.0.lock();
        let Some(used) = pins.get_mut(&self.1) else { return };
        used.count -= 1;
        if used.count == 0 && pins.remove(&self.1).is_some_and(|used| used.was_spared) {
            drop(pins);
            if let Err(error) = self.0.mark_garbage(&self.1.0) {
                tracing::warn!("an unused snapshot stays until the next collection: {error}");
            }
        }
    }
}

impl FileStore {
    pub fn pin(self: &Arc<Self>, atespace: &Atespace, snapshot: SnapshotId) -> Pin {
        self.pins.0.lock().entry((atespace.clone(), snapshot)).or_default().count += 1;
        Pin(self.clone(), (atespace.clone(), snapshot))
    }

    pub fn pinned(&self, atespace: &Atespace) -> Vec<SnapshotId> {
        self.pins.0.lock().keys().filter(|pin| pin.0 == *atespace).map(|pin| pin.1).collect()
    }

    /// Has what a collection keeps as `pinned`, and not as `named`, collected once it is let go of.
    pub(super) fn spare(&self, atespace: &Atespace, pinned: &[SnapshotId], named: &[SnapshotId]) -> Result<()> {
        let mut spared: HashSet<_> = pinned.iter().collect();
        for snapshot in named.iter().chain([&ax_snapshot::empty()]) {
            spared.remove(snapshot);
        }
        let (mut pins, mut is_due) = (self.pins.0.lock(), false);
        for snapshot in spared {
            match pins.get_mut(&(atespace.clone(), *snapshot)) {
                Some(used) => used.was_spared = true,
                None => is_due = true,
            }
        }
        drop(pins);
        if is_due { self.mark_garbage(atespace) } else { Ok(()) }
    }
}
