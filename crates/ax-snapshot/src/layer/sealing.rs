//! Turns an upper folder that nothing writes to any more into a lower one, which shows its latest snapshot and no more.

use std::path::{Path, PathBuf};

use ax_core::id::SnapshotId;
use rustix::fs::{AtFlags, CWD, FileType, unlinkat};

use super::Layer;
use super::seen::{Seen, SeenFolder};
use crate::error::{At, Result};
use crate::overlay::Merged;
use crate::tree::ROOT_MODE;
use crate::{Overlay, disk};

impl Layer {
    pub(crate) fn overlay(&self) -> &Overlay {
        &self.settings.overlay
    }

    pub(crate) fn latest(&self) -> SnapshotId {
        self.latest
    }

    /// Renames the upper folder to `dest`, without its sockets. `lowers` are the folders between it and any image.
    /// Returns false, and may have changed the folder, if as a lower one it would not show the latest snapshot.
    pub(crate) fn move_upper_to(&self, dest: &Path, mut lowers: Vec<PathBuf>) -> Result<bool> {
        let Some(root) = self.root.as_ref().filter(|_| !self.has_foreign_marks) else { return Ok(false) };
        lowers.extend(self.overlay().image_root().0);
        let dir = disk::open_root(&self.upper).at(&self.upper)?;
        let mut unkept = Vec::new();
        self.find_unkept(root, Path::new(""), &mut unkept);
        for (folder, name) in unkept.iter().filter_map(|path| path.parent().zip(path.file_name())) {
            let inner = disk::descend(&dir, &Vec::from_iter(folder)).at(folder)?;
            let kind = disk::stat(&inner, name).at(folder)?.map(|stat| stat.kind);
            // In an overlay only the kernel makes devices, and they are whiteouts.
            if kind == Some(FileType::CharacterDevice) && !lowers.is_empty() {
                continue;
            } else if Merged(lowers.clone()).descend(folder)?.find(name)?.is_some() {
                return Ok(false);
            }
            let before = disk::stat_of(&inner).at(folder)?;
            unlinkat(&inner, name, AtFlags::empty()).at(folder)?;
            disk::set_time(&inner, before.mtime_ns).at(folder)?;
        }
        disk::set_mode(&dir, ROOT_MODE).at(&self.upper)?;
        rustix::fs::renameat(CWD, &self.upper, CWD, dest).at(dest).map(|()| true)
    }

    /// Adds the paths of the sockets and devices below a folder.
    fn find_unkept(&self, folder: &SeenFolder, path: &Path, found: &mut Vec<PathBuf>) {
        for (name, seen) in &folder.names {
            match seen {
                Seen::Folder(inner) => self.find_unkept(inner, &path.join(name), found),
                Seen::Leaf(leaf) if self.inodes.entry(leaf.identity).is_none() => found.push(path.join(name)),
                Seen::Leaf(_) => {}
            }
        }
    }
}
