//! Keeps the entries of the cache that are in use from being removed.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fmt, io};

use parking_lot::Mutex;
use tokio::sync::Notify;

/// How many leases each entry has. An entry stays listed with none until the next [`Leases::begin_removal`], because
/// what a removal has read about it may be out of date.
#[derive(Default)]
pub(crate) struct Leases {
    counts: Mutex<HashMap<PathBuf, usize>>,
    /// Wakes all who wait when a lease ends.
    pub(crate) ended: Notify,
    /// Wakes one, also if it begins to wait only later.
    pub(crate) has_ended: Notify,
}

impl Leases {
    pub(crate) fn new_lease(self: &Arc<Self>) -> Lease {
        let (paths, record, stored) = Default::default();
        Lease(Arc::new(Held { leases: self.clone(), paths, record, stored }))
    }

    pub(crate) fn is_held(&self, path: &Path) -> bool {
        self.counts.lock().get(path).is_some_and(|count| *count > 0)
    }

    /// Must come before the cache is read to decide what goes, and while no other removal is under way.
    pub(crate) fn begin_removal(&self) {
        self.counts.lock().retain(|_, count| *count > 0);
    }

    /// Calls `remove` unless `path` has been leased since the removal began. Returns whether it did.
    pub(crate) fn remove(&self, path: &Path, remove: impl FnOnce() -> io::Result<()>) -> io::Result<bool> {
        let counts = self.counts.lock();
        if counts.contains_key(path) { Ok(false) } else { remove().map(|()| true) }
    }
}

/// Keeps an image in the cache until its last clone is dropped.
#[derive(Clone)]
pub struct Lease(Arc<Held>);

struct Held {
    leases: Arc<Leases>,
    paths: Mutex<Vec<PathBuf>>,
    /// The image's record, whose mtime says when the image was last used.
    record: Mutex<Option<PathBuf>>,
    stored: Mutex<Vec<ax_snapshot::Lease>>,
}

impl Lease {
    /// Keeps the snapshot of a built image for as long as its layers.
    pub fn keep(&self, stored: ax_snapshot::Lease) {
        self.0.stored.lock().push(stored);
    }

    /// Adds an entry, and then returns whether it exists.
    pub(crate) fn hold(&self, path: &Path) -> bool {
        *self.0.leases.counts.lock().entry(path.into()).or_default() += 1;
        self.0.paths.lock().push(path.into());
        path.exists()
    }

    pub(crate) fn note_use_in(&self, record: &Path) {
        *self.0.record.lock() = Some(record.into());
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // A time that cannot be set only makes the image look older than it is.
        let _ = self.record.get_mut().as_ref().map(|record| File::open(record)?.set_modified(SystemTime::now()));
        let mut counts = self.leases.counts.lock();
        for path in self.paths.get_mut().drain(..) {
            counts.entry(path).and_modify(|count| *count -= 1);
        }
        self.leases.ended.notify_waiters();
        self.leases.has_ended.notify_one();
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Lease")
    }
}
