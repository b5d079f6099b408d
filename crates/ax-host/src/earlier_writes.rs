//! What a run wrote before its host started. That lies in shared lower folders, and still counts towards its disk limit.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use ax_core::id::SnapshotId;
use ax_snapshot::{Space, Stack};

pub(crate) struct EarlierWrites {
    space: Space,
    volumes: Vec<Volume>,
    /// What an upper folder has once hidden stays hidden, so the true number never grows.
    at_most: AtomicU64,
}

struct Volume {
    first: SnapshotId,
    base: SnapshotId,
    upper: PathBuf,
}

impl EarlierWrites {
    pub(crate) fn new(space: Space) -> Self {
        Self { space, volumes: Vec::new(), at_most: AtomicU64::new(0) }
    }

    /// Adds a volume that held `first` when the run began.
    pub(crate) fn add(&mut self, first: SnapshotId, below: &Stack, upper: PathBuf) {
        if below.snapshot() != first && below.bytes() > 0 {
            *self.at_most.get_mut() += below.bytes();
            self.volumes.push(Volume { first, base: below.snapshot(), upper });
        }
    }

    pub(crate) fn at_most(&self) -> u64 {
        self.at_most.load(Ordering::Relaxed)
    }

    /// Returns the bytes that are still there, or a larger number that fits into `room`. It blocks.
    pub(crate) fn bytes(&self, room: u64) -> u64 {
        if self.at_most() > room {
            let count = |volume: &Volume| self.space.unhidden_bytes(volume.first, volume.base, &volume.upper);
            // A store that cannot be read just now is no reason to end a sandbox.
            let Ok(bytes) = self.volumes.iter().map(count).sum() else { return 0 };
            self.at_most.fetch_min(bytes, Ordering::Relaxed);
        }
        self.at_most()
    }
}
