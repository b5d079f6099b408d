//! Merges untrusted changes into a folder in which somebody else works too.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io::{Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags};

use super::journal::Journal;
use super::lines::combine_once;
use super::target::{Attributes, Local, Target, describe};
use super::{Change, LARGEST_MERGED, Version, gather, is_git};
use crate::error::{At, Error, Result};
use crate::{content, disk, folder};

const CONFLICT_SUFFIX: &str = ".ax-conflict";

/// A function that takes a file's data piece by piece, each with its offset.
pub(super) type Emit<'a> = &'a mut dyn FnMut(u64, &[u8]) -> Result<()>;

/// Writes only below its folder, and never through a link. Each file is replaced at once.
pub struct Merger {
    pub(super) root: OwnedFd,
    protected: Vec<PathBuf>,
    uncertain: HashSet<PathBuf>,
    pub(super) destination: Destination,
    pub(super) journal: Option<Journal>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Destination {
    /// Nothing is written in a `.git`. What conflicts is written beside the file, under a name that is not taken.
    User,
    /// A change that conflicts is skipped.
    Sandbox,
}

/// The result of merging one change.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Merged {
    /// The folder had it already.
    Present,
    Taken,
    /// Both sides changed the file, and it now has the changes of both.
    Combined,
    /// The folder's version is untouched. What came is at this path, if it was written.
    Conflict(Option<PathBuf>),
}

/// A change with all that is needed to merge it, but for its new data.
pub(super) struct Incoming {
    pub(super) change: Change,
    /// The old contents, if the file can be merged line by line.
    pub(super) base: Option<Vec<u8>>,
    /// The permission bits to withhold from each folder that has to be made, and last from the file.
    pub(super) withheld_modes: Vec<u32>,
    /// The mode and the owner to restore, if an undo is putting the file back.
    pub(super) attributes: Option<Attributes>,
    pub(super) reverts_edit: bool,
    /// All parts of the database that the file belongs to, with the main file first.
    pub(super) database: Vec<Change>,
}

/// Returns whether a merge wrote this file to show a conflict.
pub fn is_conflict_file(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().contains(CONFLICT_SUFFIX))
}

impl Merger {
    /// Creates a merger that writes nothing at or below the paths in `protected`, which are relative to `root`.
    pub fn new(root: OwnedFd, protected: &[PathBuf], destination: Destination) -> Self {
        Self {
            root,
            protected: protected.iter().map(|path| folded(path)).collect(),
            uncertain: HashSet::new(),
            destination,
            journal: None,
        }
    }

    /// Records each merge in `journal`, and saves there whatever is replaced.
    pub fn with_journal(self, journal: Journal) -> Self {
        Self { journal: Some(journal), ..self }
    }

    /// Names the paths at which the user may have received the changes and then taken them back. Whatever would be written
    /// there is a conflict.
    pub fn with_uncertain(self, uncertain: HashSet<PathBuf>) -> Self {
        Self { uncertain, ..self }
    }

    /// Merges one change, whose new contents `data` gives. After an error the path is as it was.
    pub(super) fn merge(&self, incoming: &Incoming, data: impl FnOnce(Emit<'_>) -> Result<()>) -> Result<Merged> {
        let Change { path, old, new } = &incoming.change;
        let (target, local) = self.inspect(incoming, path)?;
        let version = local.as_ref().and_then(|local| local.version.clone());
        if version == *new {
            return self.keep_contents(&target, local, is_executable(new.as_ref()));
        }
        self.check_writable(path)?;
        let is_certain = !self.uncertain.contains(path);
        let Some(new) = new else {
            let is_free = version == *old && !incoming.reverts_edit && is_certain;
            return if is_free { target.remove().map(|()| Merged::Taken) } else { Ok(Merged::Conflict(None)) };
        };
        // An empty folder holds no work, so a file may replace it.
        let vacated = || target.folder().is_ok_and(|dir| fs::unlinkat(dir, target.name(), AtFlags::REMOVEDIR).is_ok());
        if version == *old && (version.is_some() || local.is_none()) && !incoming.reverts_edit && is_certain {
            return target.write(new, data).map(|()| Merged::Taken);
        } else if old.is_none() && version.is_none() && local.is_some() && vacated() {
            return self.inspect(incoming, path)?.0.write(new, data).map(|()| Merged::Taken);
        }
        let (
            Some(Version::File { executable: was, size: old_size, digest: old_digest }),
            Some(Version::File { executable: mine, size: own_size, digest: own_digest }),
            Version::File { executable: theirs, size, digest },
            false,
        ) = (old.clone(), version, new.clone(), incoming.reverts_edit)
        else {
            return self.conflict(incoming, new, data);
        };
        let executable = if theirs == was { mine } else { theirs };
        let (old_id, own_id, new_id) = ((old_size, old_digest), (own_size, own_digest), (size, digest));
        if own_id == old_id && is_certain {
            return target.write(&Version::File { executable, size, digest }, data).map(|()| Merged::Combined);
        } else if new_id == old_id || new_id == own_id {
            return self.keep_contents(&target, local, executable);
        }
        let base = incoming.base.as_ref().filter(|_| old_size.max(own_size).max(size) <= LARGEST_MERGED);
        let Some((base, mut file)) = base.zip(local.as_ref().and_then(|local| local.file.as_ref())) else {
            return self.conflict(incoming, new, data);
        };
        let mut own = Vec::new();
        file.rewind().and_then(|()| file.take(own_size).read_to_end(&mut own)).at(path)?;
        let (bytes, clean) = combine_once(base, &own, gather(size, data)?).at(path)?;
        let version = describe(executable, &bytes, path)?;
        if !clean || (!is_certain && bytes != own) {
            self.conflict(incoming, &version, |emit| emit(0, &bytes))
        } else if bytes == own {
            self.keep_contents(&target, local, executable)
        } else {
            target.write(&version, |emit| emit(0, &bytes)).map(|()| Merged::Combined)
        }
    }

    /// Returns a target through which `path` can be replaced, and what the folder has there.
    pub(super) fn inspect<'a>(&'a self, incoming: &'a Incoming, path: &Path) -> Result<(Target<'a>, Option<Local>)> {
        let names = folder::names_in(path)?;
        if names.is_empty() || (self.destination == Destination::User && names.iter().any(|name| is_git(name))) {
            return Err(Error::Invalid(format!("{path:?} is not a path that may be written")));
        }
        let path: PathBuf = names.iter().collect();
        let local = Local::find(&self.root, &path)?;
        let seen = local.as_ref().map(|local| (local.stat, local.version.clone()));
        Ok((
            Target { root: &self.root, journal: self.journal.as_ref(), incoming, path, seen, original_mode: None },
            local,
        ))
    }

    pub(super) fn check_writable(&self, path: &Path) -> Result<()> {
        let named = folded(&folder::names_in(path)?.iter().collect::<PathBuf>());
        if self.protected.iter().any(|protected| named.starts_with(protected) || protected.starts_with(&named)) {
            return Err(Error::Invalid(format!("{path:?}: git or ax keeps its own files there")));
        }
        Ok(())
    }

    /// Updates only the permissions of a file whose contents are already right.
    fn keep_contents(&self, target: &Target<'_>, local: Option<Local>, executable: bool) -> Result<Merged> {
        let Some(Local { stat, version: Some(Version::File { size, digest, .. }), file: Some(mut file) }) = local
        else {
            return Ok(Merged::Present);
        };
        if target.mode(executable) == stat.mode & 0o777 {
            return Ok(Merged::Present);
        }
        self.check_writable(&target.path)?;
        file.rewind().at(&target.path)?;
        let copy = |emit: Emit<'_>| content::split(file, size, &target.path, emit).map(drop);
        target.write(&Version::File { executable, size, digest }, copy).map(|()| Merged::Taken)
    }

    fn conflict(
        &self,
        incoming: &Incoming,
        new: &Version,
        data: impl FnOnce(Emit<'_>) -> Result<()>,
    ) -> Result<Merged> {
        let path = &incoming.change.path;
        let beside = self.conflict_path(path, &[("".as_ref(), Some(new))])?;
        self.write_beside(incoming, beside, new, data)
    }

    /// Returns a path beside `path` for which each of the files in `parts`, named by its suffix, is missing or already
    /// written.
    pub(super) fn conflict_path(&self, path: &Path, parts: &[(&OsStr, Option<&Version>)]) -> Result<Option<PathBuf>> {
        for number in (1..).take_while(|_| self.destination == Destination::User) {
            let mark = if number == 1 { CONFLICT_SUFFIX.into() } else { format!("{CONFLICT_SUFFIX}-{number}") };
            let longest = parts.iter().map(|(suffix, _)| suffix.len()).max().unwrap_or(0);
            let name = shortened(path.file_name().unwrap_or_default(), folder::MAX_NAME - mark.len() - longest);
            let beside = OsString::from(path.with_file_name(OsString::from_iter([name, OsStr::new(&mark)])));
            let mut is_free = true;
            for (suffix, version) in parts {
                let taken = Local::find(&self.root, OsString::from_iter([&*beside, *suffix]).as_ref())?;
                is_free &= taken.is_none_or(|taken| version.is_some() && taken.version.as_ref() == *version);
            }
            if is_free {
                return Ok(Some(beside.into()));
            }
        }
        Ok(None)
    }

    pub(super) fn write_beside(
        &self,
        incoming: &Incoming,
        beside: Option<PathBuf>,
        new: &Version,
        data: impl FnOnce(Emit<'_>) -> Result<()>,
    ) -> Result<Merged> {
        if let Some(path) = &beside
            && let (target, None) = self.inspect(incoming, path)?
        {
            let own = Local::find(&self.root, &incoming.change.path)?.filter(|own| own.file.is_some());
            Target { original_mode: own.map(|own| own.stat.mode), ..target }.write(new, data)?;
        }
        Ok(Merged::Conflict(beside))
    }

    /// Opens the folder that holds `path`.
    pub(super) fn folder_of(&self, path: &Path) -> Option<OwnedFd> {
        disk::descend(&self.root, &folder::names_in(path.parent()?).ok()?).ok()
    }
}

/// Returns at most `most` bytes of `name`, not cut within a character.
fn shortened(name: &OsStr, most: usize) -> &OsStr {
    let end = (0..=most.min(name.len())).rfind(|end| name.to_str().is_none_or(|text| text.is_char_boundary(*end)));
    OsStr::from_bytes(&name.as_bytes()[..end.unwrap_or(0)])
}

fn is_executable(version: Option<&Version>) -> bool {
    matches!(version, Some(Version::File { executable: true, .. }))
}

/// Converts a path to lower case, since some file systems ignore case.
fn folded(path: &Path) -> PathBuf {
    OsStr::from_bytes(&path.as_os_str().as_bytes().to_ascii_lowercase()).into()
}
