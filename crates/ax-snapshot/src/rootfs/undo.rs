//! Takes some of the changes to a root back.

use std::ffi::OsStr;
use std::path::Path;

use ax_core::id::SnapshotId;

use super::RootEditor;
use crate::error::Result;
use crate::folder::{self, Entry, Folder, Node};
use crate::load;

impl RootEditor {
    /// Returns the last of three snapshots without what changed between the first two, except where that changed again.
    pub fn undo(&mut self, snapshots: [SnapshotId; 3]) -> Result<SnapshotId> {
        let [first, second, last] = snapshots.map(|id| load::root(&self.space, id));
        let undone = self.undo_in(&first?, &second?, last?)?;
        self.commit(&undone)
    }

    fn undo_in(&mut self, first: &Folder, second: &Folder, mut last: Folder) -> Result<Folder> {
        for name in first.keys().chain(second.keys().filter(|name| !first.contains_key(*name))) {
            let (before, between, after) = (first.get(name), second.get(name), last.get(name));
            let entry = match after {
                _ if before == between => continue,
                _ if between == after => before.cloned(),
                Some(after) if after.folder().is_some() => {
                    let [before, between, inside] =
                        [before, between, Some(after)].map(|it| load::below(&self.space, it));
                    let undone = self.undo_in(&before?, &between?, inside?)?;
                    Some(Entry { node: Node::Folder(folder::store(&mut self.batch, &undone)?), ..after.clone() })
                }
                _ => continue,
            };
            set(&mut last, name, entry);
        }
        Ok(last)
    }

    /// Returns `now` with what `earlier` has at each of `paths`. Folders that only such a path needed go too.
    pub fn restore(&mut self, earlier: SnapshotId, now: SnapshotId, paths: &[&Path]) -> Result<SnapshotId> {
        let paths = paths.iter().map(|path| folder::names_in(path.strip_prefix("/").unwrap_or(path)));
        let paths = paths.collect::<Result<Vec<_>>>()?;
        let (earlier, now) = (load::root(&self.space, earlier)?, load::root(&self.space, now)?);
        let restored = self.restore_in(&earlier, now, paths.iter().map(Vec::as_slice).collect())?;
        self.commit(&restored)
    }

    fn restore_in(&mut self, earlier: &Folder, mut now: Folder, mut paths: Vec<&[&OsStr]>) -> Result<Folder> {
        paths.retain(|names| !names.is_empty());
        paths.sort_unstable();
        for group in paths.chunk_by(|one, other| one[0] == other[0]) {
            let name = group[0][0];
            let entry = match (earlier.get(name), now.get(name)) {
                (before, _) if group[0].len() == 1 => before.cloned(),
                (before, Some(after)) if before != Some(after) && after.folder().is_some() => {
                    let [was, is] = [before, Some(after)].map(|it| load::below(&self.space, it));
                    let (is, below) = (is?, group.iter().map(|names| &names[1..]).collect());
                    let was_empty = is.is_empty();
                    let restored = self.restore_in(&was?, is, below)?;
                    let node = Node::Folder(folder::store(&mut self.batch, &restored)?);
                    (before.is_some() || was_empty || !restored.is_empty()).then(|| Entry { node, ..after.clone() })
                }
                _ => continue,
            };
            set(&mut now, name, entry);
        }
        Ok(now)
    }
}

fn set(folder: &mut Folder, name: &OsStr, entry: Option<Entry>) {
    match entry {
        Some(entry) => folder.insert(name.into(), entry),
        None => folder.remove(name),
    };
}
