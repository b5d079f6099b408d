//! Reads and changes a root file system with no sandbox: an image's unpacked layers, and stored changes on top of them.
//! Paths are absolute, and links resolve within the root.

mod archive;
mod excerpt;
mod put;
mod reader;
mod shown;
mod tree;
mod undo;
mod view;

use std::path::PathBuf;

use ax_core::id::SnapshotId;
use ax_core::owner::{IdMap, ROOT_IDS};

pub use self::archive::write_layer;
pub use self::reader::ImageRoot;
pub use self::shown::EntryKind;
pub use self::tree::Tree;
use crate::error::{Error, Result};
use crate::folder::{self, Entry, Folder, Node};
use crate::overlay::marks_removal;
use crate::{Batch, Lease, Owners, Space};

#[derive(Debug, Clone)]
pub struct Root {
    /// Topmost first, as an overlay takes them.
    pub layers: Vec<PathBuf>,
    pub changes: SnapshotId,
}

impl Root {
    /// A snapshot on its own.
    pub fn of_files(files: SnapshotId) -> Self {
        Self { layers: Vec::new(), changes: files }
    }

    #[must_use]
    pub fn with(&self, changes: SnapshotId) -> Self {
        Self { layers: self.layers.clone(), changes }
    }
}

/// A [`Tree`] that it has read must be given back to the same editor, which holds what is not stored yet.
pub struct RootEditor {
    space: Space,
    lease: Lease,
    batch: Batch,
    owners: Owners,
    /// How many more bytes of new files it may store.
    room: u64,
}

impl RootEditor {
    /// All that it stores joins `lease`. `ids` are those of the layers on disk.
    pub fn new(space: Space, lease: &Lease, ids: IdMap, room: u64) -> Self {
        let owners = Owners { map: ids, default: ROOT_IDS };
        Self { batch: space.leased_batch(lease), space, lease: lease.clone(), owners, room }
    }

    fn spend(&mut self, bytes: u64) -> Result<()> {
        self.room = self.room.checked_sub(bytes).ok_or(Error::OutOfBounds)?;
        Ok(())
    }

    fn commit(&mut self, root: &Folder) -> Result<SnapshotId> {
        let id = folder::store(&mut self.batch, root)?.id;
        std::mem::replace(&mut self.batch, self.space.leased_batch(&self.lease)).commit()?;
        Ok(id)
    }
}

fn is_removal(entry: &Entry) -> bool {
    matches!(&entry.node, Node::Link(target) if marks_removal(target, entry.mtime_ns))
}
