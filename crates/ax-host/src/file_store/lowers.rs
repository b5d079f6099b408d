//! Snapshots written out as the lower folders of overlays. Sandboxes that start from the same snapshot share one.

use std::path::Path;
use std::sync::Arc;

use ax_core::id::{Atespace, SnapshotId};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::{FileStore, Scratch};
use crate::error::{Result, blocking};

/// How many unused lower folders stay cached.
const SPARE: usize = 8;

/// Most recently used last.
#[derive(Default)]
pub(super) struct Lowers(Mutex<Vec<Arc<Lower>>>);

pub(crate) struct Lower {
    atespace: Atespace,
    snapshot: SnapshotId,
    folder: Scratch,
    written: OnceCell<Result<()>>,
}

impl Lower {
    pub(crate) fn path(&self) -> &Path {
        self.folder.path()
    }
}

impl Lowers {
    pub(super) fn retain(&self, atespace: &Atespace, named: &[SnapshotId]) {
        self.0.lock().retain(|lower| lower.atespace != *atespace || named.contains(&lower.snapshot));
    }

    fn find(&self, files: &FileStore, atespace: &Atespace, snapshot: SnapshotId) -> Arc<Lower> {
        let mut lowers = self.0.lock();
        lowers.retain(|lower| !matches!(lower.written.get(), Some(Err(_))));
        let lower = match lowers.iter().position(|lower| (&lower.atespace, lower.snapshot) == (atespace, snapshot)) {
            Some(index) => lowers.remove(index),
            None => Arc::new(Lower {
                atespace: atespace.clone(),
                snapshot,
                folder: files.scratch(),
                written: OnceCell::new(),
            }),
        };
        let unused = |lower: &Arc<Lower>| Arc::strong_count(lower) == 1;
        if lowers.iter().filter(|lower| unused(lower)).count() > SPARE
            && let Some(oldest) = lowers.iter().position(unused)
        {
            lowers.remove(oldest);
        }
        lowers.push(lower.clone());
        lower
    }
}

impl FileStore {
    pub(crate) async fn lower(&self, atespace: &Atespace, snapshot: SnapshotId) -> Result<Arc<Lower>> {
        let lower = self.lowers.find(self, atespace, snapshot);
        if !lower.written.initialized() {
            let (lower, space, owner) = (lower.clone(), self.space(atespace), self.owner);
            // This runs in its own task, so that a cancelled start leaves no half-written folder for other hosts.
            tokio::spawn(async move {
                let path = lower.path().to_owned();
                lower.written.get_or_init(|| blocking(move || space.materialize(snapshot, &path, owner))).await;
            })
            .await?;
        }
        lower.written.get().cloned().unwrap_or(Ok(())).map(|()| lower)
    }
}
