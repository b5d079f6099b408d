//! Takes stored trees apart and puts them together, without touching the contents of their files.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use ax_core::id::SnapshotId;

use crate::error::{Error, Result};
use crate::folder::{self, Entry, Folder, Node};
use crate::tree::folder_like;
use crate::{Batch, Import, Space, load};

impl Space {
    fn folder_at(&self, id: SnapshotId, names: &[&OsStr]) -> Result<Folder> {
        names.iter().try_fold(load::root(self, id)?, |above, name| load::below(self, above.get(*name)))
    }

    /// Returns the folders in the one at `path`, each as a snapshot. There are none if that is not a folder.
    pub fn subfolders(&self, id: SnapshotId, path: &Path) -> Result<Vec<(OsString, SnapshotId)>> {
        let entries = self.folder_at(id, &folder::names_in(path)?)?;
        Ok(entries.iter().filter_map(|(name, entry)| Some((name.clone(), entry.folder()?.id))).collect())
    }

    /// Returns the contents of the file at `path`, unless no regular file is there.
    pub fn small_file(&self, id: SnapshotId, path: &Path, limit: usize) -> Result<Option<Vec<u8>>> {
        let mut names = folder::names_in(path)?;
        let Some(name) = names.pop() else { return Ok(None) };
        let Some(Entry { node: Node::File(file), .. }) = self.folder_at(id, &names)?.remove(name) else {
            return Ok(None);
        };
        let size = usize::try_from(file.size()).ok().filter(|size| *size <= limit);
        let mut bytes = vec![0; size.ok_or_else(|| Error::Limit(format!("{path:?} is over {} KiB", limit >> 10)))?];
        load::content(self, &file, |offset, piece| {
            let place = bytes.iter_mut().skip(usize::try_from(offset).unwrap_or(usize::MAX));
            place.zip(piece).for_each(|(place, byte)| *place = byte);
            Ok(())
        })?;
        Ok(Some(bytes))
    }

    /// Stores `base` with other snapshots as folders in it, in the place of whatever is at their paths.
    pub fn with_folders(&self, base: SnapshotId, folders: &[(PathBuf, SnapshotId)]) -> Result<SnapshotId> {
        let mut id = base;
        for (path, tree) in folders {
            let mut batch = self.batch();
            id = self.graft(&mut batch, load::root_to_edit(self, id)?, &folder::names_in(path)?, *tree)?.id;
            batch.commit()?;
        }
        Ok(id)
    }

    fn graft(
        &self,
        batch: &mut Batch,
        mut here: Folder,
        names: &[&OsStr],
        tree: SnapshotId,
    ) -> Result<folder::FolderRef> {
        let Some((name, rest)) = names.split_first() else {
            return folder::store(batch, &load::root(self, tree)?);
        };
        let old = here.get(*name);
        let entry = folder_like(old, self.graft(batch, load::below(self, old)?, rest, tree)?);
        here.insert(name.into(), entry);
        folder::store(batch, &here)
    }

    /// Stores a folder of this machine.
    pub fn store_import(&self, import: &Import) -> Result<SnapshotId> {
        let mut batch = self.batch();
        if !batch.missing(&[import.root()])?.is_empty() {
            batch.missing(import.objects())?.into_iter().try_for_each(|id| batch.put(&import.read(id)?).map(drop))?;
            batch.commit()?;
        }
        Ok(import.root())
    }
}
