//! Finds the uncommitted work that a run started with and then threw away, as `git checkout .` and `git clean` do.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ax_core::id::SnapshotId;
use sha1::Sha1;
use sha2::Sha256;

use super::repository::{self, LARGEST_INDEX};
use super::{LARGEST_IN_PATCH, StoredChange, contents};
use crate::content::Content;
use crate::error::Result;
use crate::folder::{Entry, Node};
use crate::git::STAGED;
use crate::patterns::GIT;
use crate::{Space, empty};

/// The ids, in hex, of the staged and the committed contents of each committed file.
type Committed = HashMap<PathBuf, Vec<String>>;

/// Returns whether a change alters more than permissions.
fn alters_data(change: &StoredChange) -> bool {
    change.alters_contents()
        && contents(change.old.as_ref()).is_none_or(|old| Some(old) != contents(change.new.as_ref()))
}

impl Space {
    /// Marks such changes, so that they are merged as conflicts. Their paths start from the folder `below`.
    pub fn protect_uncommitted(
        &self,
        first: SnapshotId,
        now: SnapshotId,
        below: &Path,
        changes: &mut [StoredChange],
    ) -> Result<()> {
        if changes.iter().all(|change| change.old.is_none()) {
            return Ok(());
        }
        let mut discarded = HashSet::new();
        let all = self.changes(first, now)?;
        let new_contents: Vec<_> = all.iter().filter_map(|change| contents(change.new.as_ref())).cloned().collect();
        for (top, changes) in self.by_repository(first, all, |change| change.old.is_some())? {
            discarded.extend(self.discarded(first, &top, &changes, &new_contents)?);
        }
        for change in changes.iter_mut().filter(|change| change.alters_contents()) {
            change.reverts_edit |= discarded.contains(&below.join(&change.path));
        }
        Ok(())
    }

    /// Groups the `wanted` changes by the top of their repository in `first`. Those in none are dropped.
    fn by_repository(
        &self,
        first: SnapshotId,
        changes: Vec<StoredChange>,
        wanted: impl Fn(&StoredChange) -> bool,
    ) -> Result<BTreeMap<PathBuf, Vec<StoredChange>>> {
        let (mut groups, mut is_top) = (BTreeMap::<_, Vec<_>>::new(), HashMap::new());
        for change in changes.into_iter().filter(|change| wanted(change) && !change.is_side_file()) {
            for folder in change.path.ancestors().skip(1) {
                if !is_top.contains_key(folder) {
                    is_top.insert(folder.to_owned(), self.has(first, &folder.join(GIT))?);
                }
                if is_top[folder] {
                    groups.entry(folder.to_owned()).or_default().push(change.clone());
                    break;
                }
            }
        }
        Ok(groups)
    }

    /// Returns the paths in one repository whose uncommitted contents the run threw away.
    fn discarded(
        &self,
        first: SnapshotId,
        top: &Path,
        changes: &[StoredChange],
        new_contents: &[Content],
    ) -> Result<Vec<PathBuf>> {
        let (committed, uses_lfs) = (self.committed(first, top)?, self.has(first, &top.join(GIT).join("lfs"))?);
        let (mut reverted, mut removed, mut renamed) = (Vec::new(), Vec::new(), 0);
        for change in changes.iter().filter(|change| alters_data(change)) {
            match (committed.get(&change.path), &change.new) {
                // A file that was renamed is not lost.
                (None, None)
                    if contents(change.old.as_ref())
                        .is_some_and(|old| old.size() > 0 && new_contents.contains(old)) =>
                {
                    renamed += 1
                }
                (None, None) => removed.push(change.path.clone()),
                (Some(ids), Some(new)) if self.is_one_of(new, ids, uses_lfs)? => {
                    reverted.push(change.path.clone());
                }
                _ => {}
            }
        }
        let is_clean = || -> Result<bool> {
            let all = self.changes(empty(), first)?;
            let untracked = self.by_repository(first, all, |file| !committed.contains_key(&file.path))?;
            Ok(untracked.get(top).is_none_or(|files| files.len() <= removed.len() + renamed))
        };
        // The files do not tell `rm` of the only untracked file from `git clean`, so that file is protected too.
        if !reverted.is_empty() || (!removed.is_empty() && is_clean()?) {
            reverted.append(&mut removed);
        }
        Ok(reverted)
    }

    fn committed(&self, first: SnapshotId, top: &Path) -> Result<Committed> {
        let read = |name: &str| -> Result<Vec<u8>> {
            let entry = self.entry(first, &top.join(GIT).join(name))?;
            Ok(self.small_entry(entry.as_ref(), LARGEST_INDEX)?.unwrap_or_default())
        };
        let (index, staged) = (read("index")?, read(STAGED)?);
        let mut committed: Committed =
            repository::tracked(&index).into_iter().map(|(path, id)| (top.join(path), vec![hex::encode(id)])).collect();
        let mut fields = staged.split(|byte| *byte == 0);
        while let Some((line, path)) = fields.next().zip(fields.next()) {
            let (line, path) = (String::from_utf8_lossy(line), top.join(OsStr::from_bytes(path)));
            match line.split(' ').collect::<Vec<_>>()[..] {
                [.., "A"] => drop(committed.remove(&path)),
                [_, _, id, ..] => committed.entry(path).or_default().push(id.into()),
                _ => {}
            }
        }
        Ok(committed)
    }

    /// Returns whether git would store the file under one of `ids`: as it is, with other line ends, or as an LFS
    /// pointer.
    fn is_one_of(&self, file: &Entry, ids: &[String], uses_lfs: bool) -> Result<bool> {
        let bytes = match &file.node {
            Node::Link(target) => Some(target.as_os_str().as_bytes().to_vec()),
            _ => self.small_entry(Some(file), LARGEST_IN_PATCH)?,
        };
        let Some(bytes) = bytes else { return Ok(false) };
        let sha256 = |bytes: &[u8]| hex::encode(<Sha256 as sha2::Digest>::digest(bytes));
        let is_known = |bytes: &[u8]| {
            let blob = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
            let is_long = ids.iter().any(|id| id.len() == 64);
            ids.contains(&if is_long { sha256(&blob) } else { hex::encode(<Sha1 as sha1::Digest>::digest(&blob)) })
        };
        let with_lf =
            || str::from_utf8(&bytes).ok().filter(|text| text.contains('\r')).map(|text| text.replace("\r\n", "\n"));
        let pointer = || {
            format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize {}\n", sha256(&bytes), bytes.len())
        };
        Ok(is_known(&bytes)
            || with_lf().is_some_and(|text| is_known(text.as_bytes()))
            || (uses_lfs && is_known(pointer().as_bytes())))
    }
}
