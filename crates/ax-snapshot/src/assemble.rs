//! Stores trees whose parts are at hand, for work that may take any time. A lease keeps each result.

use std::fs::File;

use ax_core::id::SnapshotId;

use crate::error::Result;
use crate::folder::{self, Entry, Folder, Node};
use crate::tree::{FIXED_MTIME_NS, ROOT_MODE};
use crate::{Lease, Space, content, load};

impl Space {
    /// Stores a tree that has only the file `name`, with the first `size` bytes of `file`.
    pub fn from_file(&self, lease: &Lease, name: &str, file: &File, size: u64) -> Result<SnapshotId> {
        let mut batch = self.leased_batch(lease);
        let entry = plain(content::store(&mut batch, file, size, name.as_ref())?);
        let root = folder::store(&mut batch, &Folder::from([(name.into(), entry)]))?;
        batch.commit().map(|()| root.id)
    }

    /// Stores a tree of small files, and of snapshots as its folders. Each name is one component of a path.
    pub fn from_parts(
        &self,
        lease: &Lease,
        files: &[(&str, &[u8])],
        folders: &[(String, SnapshotId)],
    ) -> Result<SnapshotId> {
        let (mut batch, mut root) = (self.leased_batch(lease), Folder::new());
        for &(name, bytes) in files {
            root.insert(name.into(), plain(content::store(&mut batch, bytes, bytes.len() as u64, name.as_ref())?));
        }
        for (name, snapshot) in folders {
            let node = Node::Folder(folder::store(&mut batch, &load::root(self, *snapshot)?)?);
            root.insert(name.into(), Entry::new(ROOT_MODE, FIXED_MTIME_NS, node));
        }
        let root = folder::store(&mut batch, &root)?;
        batch.commit().map(|()| root.id)
    }
}

fn plain(content: content::Content) -> Entry {
    Entry::new(0o644, FIXED_MTIME_NS, Node::File(content))
}
