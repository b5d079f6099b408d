//! Merges the files of a database as one: all of them are taken, or none.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::process::{FlockType, fcntl_getlk};

use super::merge::{Emit, Incoming};
use super::target::Local;
use super::{Change, Merged, Merger, Version};
use crate::database::{self, LOGS};
use crate::error::{Error, Result};

/// The decision for each database so far, by the path of its main file.
#[derive(Default)]
pub(super) struct Decisions(HashMap<PathBuf, Decision>);

#[derive(Clone)]
enum Decision {
    Take,
    /// The main file's copy goes to this path, and the side files go beside that.
    Conflict(Option<PathBuf>),
    Refused(String),
}

impl Merger {
    /// Merges any change, whether it is to a database or not.
    pub(super) fn merge_one(
        &self,
        mut incoming: Incoming,
        decisions: &mut Decisions,
        data: impl FnOnce(Emit<'_>) -> Result<()>,
    ) -> Result<Merged> {
        if incoming.database.is_empty() {
            incoming.database = self.local_database(&incoming.change);
        }
        let Some(main) = incoming.database.first().map(|main| main.path.clone()) else {
            return self.merge(&incoming, data);
        };
        let decision = decisions.0.entry(main.clone()).or_insert_with(|| {
            self.decide(&incoming, &main).unwrap_or_else(|error| Decision::Refused(error.to_string()))
        });
        let Change { path, new, .. } = &incoming.change;
        let merged = match (decision.clone(), new) {
            (Decision::Take, _) => self.take(&incoming, &main, data),
            (Decision::Conflict(beside), Some(new)) => {
                let beside = beside.map(|beside| with_suffix(&beside, suffix(path, &main)));
                self.write_beside(&incoming, beside, new, data)
            }
            (Decision::Conflict(_), None) => Ok(Merged::Conflict(None)),
            (Decision::Refused(why), _) => return Err(Error::Invalid(why)),
        };
        merged.inspect_err(|_| {
            *decision = Decision::Refused(format!("{main:?}: another part of this database was not written"))
        })
    }

    /// Returns the database that the file belongs to in the folder, though the sender knows of no other part of it.
    fn local_database(&self, change: &Change) -> Vec<Change> {
        let Some((dir, name)) = self.folder_of(&change.path).zip(change.path.file_name()) else { return Vec::new() };
        if let Some(main) = database::owner_in(&dir, name) {
            return vec![Change { path: change.path.with_file_name(main), old: None, new: None }, change.clone()];
        }
        let has_log = LOGS.iter().map(|suffix| database::side_name(name, suffix)).any(|side| {
            crate::disk::stat(&dir, &side).is_ok_and(|found| found.is_some())
                && database::owner_in(&dir, &side).is_some()
        });
        has_log.then(|| change.clone()).into_iter().collect()
    }

    fn decide(&self, incoming: &Incoming, main: &Path) -> Result<Decision> {
        let part = |path: &Path| incoming.database.iter().find(|part| part.path == path);
        let (mut is_free, mut is_current, mut is_open) = (!incoming.reverts_edit, true, false);
        let mut copies = Vec::new();
        for suffix in [""].into_iter().chain(LOGS).map(OsStr::new) {
            let path = with_suffix(main, suffix);
            self.check_writable(&path)?;
            let (old, new) = part(&path).map_or((None, None), |part| (part.old.as_ref(), part.new.as_ref()));
            let local = self.inspect(incoming, &path)?.1;
            let own = local.as_ref().and_then(|local| local.version.as_ref());
            // A log that is missing or empty holds no rows.
            let is_blank = !suffix.is_empty() && matches!(own, None | Some(Version::File { size: 0, .. }));
            is_free &= own == old || own == new || is_blank;
            is_current &= own == new;
            is_open |= local.as_ref().is_some_and(is_locked);
            copies.push((suffix, new));
        }
        Ok(match (is_current, is_free, is_open) {
            (true, ..) | (_, true, false) => Decision::Take,
            (_, true, true) => Decision::Refused(format!("{main:?}: a program has this database open; close it first")),
            (_, false, _) => Decision::Conflict(self.conflict_path(main, &copies)?),
        })
    }

    fn take(&self, incoming: &Incoming, main: &Path, data: impl FnOnce(Emit<'_>) -> Result<()>) -> Result<Merged> {
        let Change { path, new, .. } = &incoming.change;
        let (target, local) = self.inspect(incoming, path)?;
        if local.and_then(|local| local.version) == *new {
            return Ok(Merged::Present);
        }
        // An old log must never lie beside a new main file, not even after a crash.
        for log in LOGS.iter().filter(|_| path == main).map(|suffix| with_suffix(main, suffix.as_ref())) {
            let wanted = incoming.database.iter().find(|part| part.path == log).and_then(|part| part.new.as_ref());
            if let (stale, Some(local)) = self.inspect(incoming, &log)?
                && local.version.as_ref() != wanted
            {
                stale.remove()?;
            }
        }
        new.as_ref().map_or_else(|| target.remove(), |new| target.write(new, data)).map(|()| Merged::Taken)
    }
}

fn is_locked(local: &Local) -> bool {
    local
        .file
        .as_ref()
        .is_some_and(|file| fcntl_getlk(file, &FlockType::WriteLock.into()).is_ok_and(|lock| lock.is_some()))
}

fn with_suffix(path: &Path, suffix: &OsStr) -> PathBuf {
    [path.as_os_str(), suffix].into_iter().collect::<std::ffi::OsString>().into()
}

fn suffix<'a>(path: &'a Path, main: &Path) -> &'a OsStr {
    OsStr::from_bytes(path.as_os_str().as_bytes().strip_prefix(main.as_os_str().as_bytes()).unwrap_or_default())
}
