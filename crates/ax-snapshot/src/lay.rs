//! Lays one stored tree over another.

use std::path::Path;

use ax_core::id::SnapshotId;
use ax_core::owner::Ids;

use crate::error::Result;
use crate::folder::{self, Entry, Folder, FolderRef, ITSELF, Node};
use crate::tree::{FIXED_MTIME_NS, ROOT_MODE};
use crate::{Batch, Space, load};

impl Space {
    /// Stores a snapshot with no files, whose top folder has this mode and, if one is given, this owner.
    pub fn empty_folder(&self, mode: u32, owner: Option<Ids>) -> Result<SnapshotId> {
        let (mut batch, mut itself) = (self.batch(), Entry::new(mode, 0, Node::Folder(FolderRef::empty())));
        itself.details.owner = owner;
        let root = folder::store(&mut batch, &Folder::from([(ITSELF.into(), itself)]))?;
        batch.commit().map(|()| root.id)
    }

    /// Stores `base` with `top` laid over it at the relative path `at`. Folders are merged, and anything else of
    /// `top`'s replaces what has its name. No link is followed.
    pub fn lay(&self, base: SnapshotId, at: &Path, top: SnapshotId) -> Result<SnapshotId> {
        let (mut batch, mut top) = (self.batch(), load::root(self, top)?);
        for name in folder::names_in(at)?.into_iter().rev() {
            let node = Node::Folder(folder::store(&mut batch, &top)?);
            top = Folder::from([(name.into(), Entry::new(ROOT_MODE, FIXED_MTIME_NS, node))]);
        }
        // The merge may have to read the folders above.
        batch.commit()?;
        let mut batch = self.batch();
        let root = self.merge_trees(&mut batch, load::root_to_edit(self, base)?, top)?;
        batch.commit()?;
        Ok(root.id)
    }

    fn merge_trees(&self, batch: &mut Batch, mut base: Folder, top: Folder) -> Result<FolderRef> {
        for (name, mut entry) in top {
            if let (Some(below), Some(above)) = (base.get(&name).and_then(Entry::folder), entry.folder()) {
                let (below, above) = (load::folder(self, below)?, load::folder(self, above)?);
                entry.node = Node::Folder(self.merge_trees(batch, below, above)?);
            }
            base.insert(name, entry);
        }
        folder::store(batch, &base)
    }
}
