//! The edits that a user has pushed into a run, and whether a later change takes one back.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use ax_core::id::SnapshotId;

use super::lines::combine;
use super::{LARGEST_MERGED, StoredChange, Version};
use crate::error::Result;
use crate::folder::{Entry, Node};
use crate::{Space, content};

#[derive(Default)]
pub struct UserEdits(BTreeMap<PathBuf, Vec<StoredChange>>);

impl UserEdits {
    /// Collects the edits of `pushes`, each of which is the snapshot before a push and the one after it.
    pub fn of(space: &Space, pushes: &[(SnapshotId, SnapshotId)]) -> Result<Self> {
        let mut edits = Self::default();
        for (before, after) in pushes {
            for edit in space.changes(*before, *after)?.into_iter().filter(StoredChange::alters_contents) {
                edits.0.entry(edit.path.clone()).or_default().push(edit);
            }
        }
        Ok(edits)
    }

    /// Returns whether the user pushed anything at or below `path`.
    pub fn touch(&self, path: &Path) -> bool {
        self.0.range(path.to_owned()..).next().is_some_and(|(next, _)| next.starts_with(path))
    }

    /// Marks the changes that would remove what the user made, so that they are merged as conflicts.
    pub fn protect(&self, space: &Space, changes: &mut [StoredChange]) -> Result<()> {
        for change in changes.iter_mut().filter(|change| change.alters_contents()) {
            for edit in self.0.get(&change.path).into_iter().flatten() {
                change.reverts_edit = change.reverts_edit
                    || (change.is_deletion() && !edit.is_deletion())
                    || (lacks(space, change.new.as_ref(), edit)? && !lacks(space, change.old.as_ref(), edit)?);
            }
        }
        // A database's logs come and go as it is used.
        changes.iter_mut().filter(|change| change.is_side_file()).for_each(|change| change.reverts_edit = false);
        Ok(())
    }
}

/// Returns whether a version of a file lacks an edit. A version that rewrote the edited lines does not lack it.
fn lacks(space: &Space, version: Option<&Entry>, edit: &StoredChange) -> Result<bool> {
    if Version::of(version) == Version::of(edit.old.as_ref()) {
        return Ok(true);
    }
    let Some([before, after, text]) = space.texts([edit.old.as_ref(), edit.new.as_ref(), version])? else {
        return Ok(false);
    };
    let mut counts = HashMap::<_, [usize; 3]>::new();
    for (index, side) in [&before, &after, &text].into_iter().enumerate() {
        side.split(|byte| *byte == b'\n').for_each(|line| counts.entry(line).or_default()[index] += 1);
    }
    // Among repeated lines a merge cannot tell which one is meant, so they are counted as well.
    let shows_edit = |[before, after, now]: &[usize; 3]| before != after && now.cmp(before) == after.cmp(before);
    Ok(!counts.values().any(shows_edit)
        && combine(&before, &text, after.clone()).is_ok_and(|(both, clean)| clean && both != text))
}

impl Space {
    /// Stores `base` with the edits that lead from `before` to `after`. Where they conflict, the edit wins.
    pub fn with_edits(&self, base: SnapshotId, before: SnapshotId, after: SnapshotId) -> Result<SnapshotId> {
        if base == before {
            return Ok(after);
        }
        let (mut edits, mut batch) = (self.changes(before, after)?, self.batch());
        for edit in &mut edits {
            let own = self.entry(base, &edit.path)?;
            if Version::of(own.as_ref()) != Version::of(edit.old.as_ref())
                && let Some([old, own, new]) = self.texts([edit.old.as_ref(), own.as_ref(), edit.new.as_ref()])?
                && let Ok((both, true)) = combine(&old, &own, new)
                && let Some(entry) = &mut edit.new
            {
                entry.node = Node::File(content::store(&mut batch, &both[..], both.len() as u64, &edit.path)?);
            }
        }
        batch.commit()?;
        self.with_changes(base, &edits)
    }

    /// Returns the contents of three files, if all are small enough to merge.
    fn texts(&self, entries: [Option<&Entry>; 3]) -> Result<Option<[Vec<u8>; 3]>> {
        let [a, b, c] = entries.map(|entry| self.small_entry(entry, LARGEST_MERGED));
        Ok(a?.zip(b?).zip(c?).map(|((a, b), c)| [a, b, c]))
    }
}
