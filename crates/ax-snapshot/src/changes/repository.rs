//! Reads the little that is needed of a snapshot's `.git`. An agent wrote it, so git itself is never run on it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ax_core::id::SnapshotId;

use super::StoredChange;
use crate::error::Result;
use crate::folder::{self, Entry};
use crate::{Space, empty};

const LARGEST_REFS: u64 = 64 << 20;
const LONGEST_PATH: usize = 4096;

impl Space {
    /// The commit that is checked out at the top of a snapshot, in hex.
    pub fn git_head(&self, id: SnapshotId) -> Result<Option<String>> {
        let text = |path: &str| -> Result<String> {
            let bytes = self.small_entry(self.entry(id, &Path::new(".git").join(path))?.as_ref(), LARGEST_REFS)?;
            Ok(String::from_utf8_lossy(&bytes.unwrap_or_default()).trim().into())
        };
        let mut head = text("HEAD")?;
        if let Some(name) = head.strip_prefix("ref: ").map(str::to_owned) {
            head = text(&name)?;
            if head.is_empty() {
                let packed = text("packed-refs")?;
                let found = packed.lines().filter_map(|line| line.split_once(' ')).find(|(_, own)| *own == name);
                head = found.map(|(commit, _)| commit.into()).unwrap_or_default();
            }
        }
        Ok(Some(head).filter(|head| matches!(head.len(), 40 | 64) && head.bytes().all(|byte| byte.is_ascii_hexdigit())))
    }

    /// The files in `.git/objects` that `new` has and `old` has not, as additions relative to that folder.
    pub fn git_objects(&self, old: SnapshotId, new: SnapshotId) -> Result<Vec<StoredChange>> {
        let objects = |id| -> Result<SnapshotId> {
            let entry = self.entry(id, Path::new(".git/objects"))?;
            Ok(entry.as_ref().and_then(Entry::folder).map_or_else(empty, |folder| folder.id))
        };
        let changes = self.changes(objects(old)?, objects(new)?)?.into_iter();
        Ok(changes.filter(|change| !change.is_deletion()).map(|change| StoredChange { old: None, ..change }).collect())
    }

    fn entry(&self, id: SnapshotId, path: &Path) -> Result<Option<Entry>> {
        let mut names = path.iter();
        let mut entry = folder::load_root(self, id)?.remove(names.next().unwrap_or_default());
        for name in names.take(LONGEST_PATH) {
            entry = folder::load_below(self, entry.as_ref())?.remove(name);
        }
        Ok(entry)
    }
}

/// The paths in an index, as gitformat-index(5) describes it. One that cannot be read has none.
pub(super) fn tracked(index: &[u8]) -> Vec<PathBuf> {
    // Only the configuration says whether ids are SHA-1 or SHA-256, but the wrong length soon fails a check.
    [20, 32].into_iter().find_map(|id_length| paths(index, id_length)).unwrap_or_default()
}

fn paths(mut rest: &[u8], id_length: usize) -> Option<Vec<PathBuf>> {
    let number = |bytes: &[u8]| bytes.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte));
    let header = rest.split_off(..12)?.strip_prefix(b"DIRC")?;
    let (version, count) = (number(&header[..4]), number(&header[4..]));
    let (mut paths, mut name) = (Vec::new(), Vec::new());
    // Entries of version 4 repeat the name before them, so a small index could unfold into any size.
    let mut room = rest.len().saturating_mul(8);
    for _ in 0..count {
        let before = rest.len();
        let flags = number(&rest.split_off(..42 + id_length)?[40 + id_length..]);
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
        paths.push(OsStr::from_bytes(&name).into());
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
