//! A comparison that leaves out only `.git`, for a reader who wants to know whether anything at all has changed.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::path::PathBuf;

use ax_core::id::SnapshotId;

use super::{Comparison, StoredChange, Version, contents, is_git};
use crate::error::Result;
use crate::folder::{Entry, Folder};
use crate::{Space, load};

impl Space {
    /// Like [`Self::compare`], and then adds the ignored files that differ and the files that differ only in their
    /// permissions. Those nearest the top come first, so that a large cache cannot bury them.
    pub fn compare_everything(&self, first: SnapshotId, old: SnapshotId, new: SnapshotId) -> Result<Comparison> {
        let mut found = self.compare(first, old, new)?;
        found.changes.retain(StoredChange::alters_contents);
        let listed: HashSet<_> = found.changes.iter().map(|change| change.path.clone()).collect();
        let mut folders = VecDeque::from([(PathBuf::new(), [load::root(self, old)?, load::root(self, new)?])]);
        while let Some((at, sides)) = folders.pop_front() {
            for name in sides.iter().flat_map(Folder::keys).filter(|name| !is_git(name)).collect::<BTreeSet<_>>() {
                let (path, [old, new]) = (at.join(name), sides.each_ref().map(|side| side.get(name)));
                if old.and_then(Entry::folder) != new.and_then(Entry::folder) {
                    folders.push_back((path.clone(), [load::below(self, old)?, load::below(self, new)?]));
                }
                let [old, new] = [old, new].map(|entry| entry.filter(|_| Version::of(entry).is_some()).cloned());
                let change = StoredChange::new(path, old, new);
                let (is_ignored, [old_mode, new_mode]) = (change.alters_contents(), change.modes());
                if (is_ignored || old_mode != new_mode) && !listed.contains(&change.path) {
                    found.changes.push(StoredChange { is_ignored, ..change });
                }
            }
        }
        Ok(found)
    }
}

impl StoredChange {
    /// The permission bits of the old file and of the new one. A side that has no file has zero.
    pub fn modes(&self) -> [u32; 2] {
        [&self.old, &self.new].map(|side| {
            side.as_ref().filter(|entry| contents(Some(*entry)).is_some()).map_or(0, |file| file.mode & 0o7777)
        })
    }
}
