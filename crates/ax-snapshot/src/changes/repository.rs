//! Reads the little that is needed of a snapshot's `.git`. An agent wrote it, so git itself is never run on it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ax_core::id::SnapshotId;

use super::StoredChange;
use crate::error::Result;
use crate::folder::Entry;
use crate::{Space, empty};

const LONGEST_PATH: usize = 4096;
pub(super) const LARGEST_INDEX: u64 = 256 << 20;

impl Space {
    /// Returns the files in `folder` that `new` has and `old` has not, as additions relative to that folder.
    pub fn new_files(&self, folder: &Path, old: SnapshotId, new: SnapshotId) -> Result<Vec<StoredChange>> {
        let below = |id| -> Result<SnapshotId> {
            Ok(self.entry(id, folder)?.as_ref().and_then(Entry::folder).map_or_else(empty, |folder| folder.id))
        };
        let added = self.changes(below(old)?, below(new)?)?.into_iter().filter(|change| change.old.is_none());
        Ok(added.map(|change| StoredChange::new(change.path, None, change.new)).collect())
    }
}

/// Returns the paths in an index with the ids of their contents, as gitformat-index(5) describes it. One that cannot be
/// read has none.
pub(super) fn tracked(index: &[u8]) -> Vec<(PathBuf, &[u8])> {
    // Only the configuration says whether ids are SHA-1 or SHA-256, but the wrong length soon fails a check.
    [20, 32].into_iter().find_map(|id_length| paths(index, id_length)).unwrap_or_default()
}

fn paths(mut rest: &[u8], id_length: usize) -> Option<Vec<(PathBuf, &[u8])>> {
    let number = |bytes: &[u8]| bytes.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte));
    let header = rest.split_off(..12)?.strip_prefix(b"DIRC")?;
    let (version, count) = (number(&header[..4]), number(&header[4..]));
    let (mut paths, mut name) = (Vec::new(), Vec::new());
    // Entries of version 4 repeat the name before them, so a small index could unfold into any size.
    let mut room = rest.len().saturating_mul(8);
    for _ in 0..count {
        let before = rest.len();
        let (id, flags) = rest.split_off(..42 + id_length)?[40..].split_at(id_length);
        let flags = number(flags);
        if flags & 0x4000 != 0 {
            rest.split_off(..2)?;
        }
        let dropped = if version == 4 { offset(&mut rest)? } else { name.len() };
        name.truncate(name.len().checked_sub(dropped)?);
        name.extend(rest.split_off(..rest.iter().position(|byte| *byte == 0)?)?);
        rest.split_off(..if version == 4 { 1 } else { 8 - (before - rest.len()) % 8 })?;
        room = room.checked_sub(name.len())?;
        if name.is_empty() || name.len().min(0xfff) != flags & 0xfff {
            return None;
        }
        paths.push((OsStr::from_bytes(&name).into(), id));
    }
    Some(paths)
}

fn offset(rest: &mut &[u8]) -> Option<usize> {
    let mut value = 0;
    loop {
        let byte = *rest.split_off_first()?;
        value += usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = (value + 1).checked_mul(0x80).filter(|value| *value <= LONGEST_PATH)?;
    }
}
