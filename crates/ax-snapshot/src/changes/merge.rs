//! Merges untrusted changes into a folder in which somebody else works too.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ax_core::id::ObjectId;
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;
use similar::TextMerge;

use super::{Change, LARGEST_MERGED, Version, gather, is_git};
use crate::disk::{self, Opened, Stat};
use crate::error::{At, Error, Result};
use crate::extract::{Place, Staged};
use crate::object::{Kind, Sink, id_of};
use crate::{content, folder};

const CONFLICT_SUFFIX: &str = ".ax-conflict";

/// Takes a file's data, piece by piece, each with its offset.
pub(super) type Emit<'a> = &'a mut dyn FnMut(u64, &[u8]) -> Result<()>;

/// Writes only below its folder, never through a link, and never in a `.git`. Each file is replaced at once.
pub struct Merger {
    root: OwnedFd,
    closed: Vec<PathBuf>,
    on_conflict: OnConflict,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnConflict {
    /// What came is written beside the file, under a name that is not taken.
    WriteBeside,
    Skip,
}

/// What became of a change.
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

/// What the folder has at a path.
struct Local {
    stat: Stat,
    /// `None` for a folder, a pipe and the like.
    version: Option<Version>,
    file: Option<File>,
}

struct Hasher;

impl Sink for Hasher {
    fn add(&mut self, kind: Kind, body: &[u8]) -> Result<ObjectId> {
        Ok(id_of(kind, body))
    }
}

impl Merger {
    /// Nothing is written at or below the paths in `closed`, which are relative to `root`.
    pub fn new(root: OwnedFd, closed: &[PathBuf], on_conflict: OnConflict) -> Self {
        Self { root, closed: closed.iter().map(|path| folded(path)).collect(), on_conflict }
    }

    /// `base` is the old contents, and `data` gives the new. After an error the path is as it was.
    pub(super) fn merge(
        &self,
        change: &Change,
        base: &[u8],
        data: impl FnOnce(Emit<'_>) -> Result<()>,
    ) -> Result<Merged> {
        let Change { path, old, new } = change;
        let names = folder::names_in(path)?;
        let Some((name, parents)) = names.split_last().filter(|_| !names.iter().any(|name| is_git(name))) else {
            return Err(Error::Invalid(format!("{path:?} is not a path that may be written")));
        };
        let local = match disk::descend(&self.root, parents) {
            Ok(dir) => Local::read(&dir, name, path)?,
            // Whatever stands in a folder's place is reported once something is to be written there.
            Err(error) if is_no_folder(&error) => None,
            Err(error) => return Err(error).at(path),
        };
        let version = local.as_ref().and_then(|local| local.version.clone());
        if version == *new {
            return Ok(Merged::Present);
        }
        let named = folded(&names.iter().collect::<PathBuf>());
        if self.closed.iter().any(|closed| named.starts_with(closed) || closed.starts_with(&named)) {
            return Err(Error::Invalid(format!("{path:?}: git or ax keeps its own files there")));
        }
        let Some(new) = new else {
            return if version == *old { self.remove(&names, path) } else { Ok(Merged::Conflict(None)) };
        };
        let target = Target { root: &self.root, parents, name, path, seen: local.as_ref().map(|local| local.stat) };
        // An empty folder is no work of anybody's.
        let vacated =
            || disk::descend(&self.root, parents).is_ok_and(|dir| fs::unlinkat(dir, *name, AtFlags::REMOVEDIR).is_ok());
        if version == *old && (version.is_some() || local.is_none()) {
            return target.write(new, data).map(|()| Merged::Taken);
        } else if old.is_none() && version.is_none() && vacated() {
            return Target { seen: None, ..target }.write(new, data).map(|()| Merged::Taken);
        }
        let (
            Some(Version::File { executable: was, size: old_size, digest: old_digest }),
            Some(Version::File { executable: mine, size: own_size, digest: own_digest }),
            Version::File { executable: theirs, size, digest },
            Some(mut file),
        ) = (old.clone(), version, new.clone(), local.and_then(|local| local.file))
        else {
            return self.conflict(target, new, data);
        };
        let executable = if theirs == was { mine } else { theirs };
        let (old_id, own_id, new_id) = ((old_size, old_digest), (own_size, own_digest), (size, digest));
        if own_id == old_id {
            return target.write(&Version::File { executable, size, digest }, data).map(|()| Merged::Combined);
        } else if new_id == old_id || new_id == own_id {
            let mode = with_execution(disk::stat_of(&file).at(path)?.mode, executable);
            return if executable == mine {
                Ok(Merged::Present)
            } else {
                disk::set_mode(&file, mode).at(path).map(|()| Merged::Combined)
            };
        } else if old_size.max(own_size).max(size) > LARGEST_MERGED {
            return self.conflict(target, new, data);
        }
        let mut own = Vec::new();
        file.rewind().and_then(|()| file.take(own_size).read_to_end(&mut own)).at(path)?;
        let (bytes, clean) = combine(base, &own, gather(size, data)?).at(path)?;
        let version = describe(executable, &bytes, path)?;
        if !clean {
            self.conflict(target, &version, |emit| emit(0, &bytes))
        } else if bytes == own && executable == mine {
            Ok(Merged::Present)
        } else {
            target.write(&version, |emit| emit(0, &bytes)).map(|()| Merged::Combined)
        }
    }

    fn conflict(&self, target: Target<'_>, new: &Version, data: impl FnOnce(Emit<'_>) -> Result<()>) -> Result<Merged> {
        if self.on_conflict == OnConflict::Skip {
            return Ok(Merged::Conflict(None));
        }
        let dir = target.make_folders()?;
        for number in 1.. {
            let mut name = OsString::from(target.name);
            name.push(if number == 1 { CONFLICT_SUFFIX.into() } else { format!("{CONFLICT_SUFFIX}-{number}") });
            let path = target.path.with_file_name(&name);
            match Local::read(&dir, &name, &path)? {
                None => Target { name: &name, path: &path, seen: None, ..target }.write(new, data)?,
                // From a merge that was cut off.
                Some(taken) if taken.version.as_ref() == Some(new) => {}
                Some(_) => continue,
            }
            return Ok(Merged::Conflict(Some(path)));
        }
        Ok(Merged::Conflict(None))
    }

    /// Removes a file and, as git does, the folders that this empties.
    fn remove(&self, names: &[&OsStr], path: &Path) -> Result<Merged> {
        let unlink = |depth: usize, flags| -> io::Result<()> {
            Ok(fs::unlinkat(disk::descend(&self.root, &names[..depth])?, names[depth], flags)?)
        };
        unlink(names.len() - 1, AtFlags::empty()).at(path)?;
        let _ = (0..names.len() - 1).rev().try_for_each(|depth| unlink(depth, AtFlags::REMOVEDIR));
        Ok(Merged::Taken)
    }
}

struct Target<'a> {
    root: &'a OwnedFd,
    parents: &'a [&'a OsStr],
    name: &'a OsStr,
    path: &'a Path,
    /// What was there when the decision to write was made.
    seen: Option<Stat>,
}

impl Target<'_> {
    fn make_folders(&self) -> Result<OwnedFd> {
        self.parents.iter().try_fold(self.root.try_clone().at(self.path)?, |dir, name| {
            match fs::mkdirat(&dir, *name, Mode::from_raw_mode(0o777)) {
                Ok(()) | Err(Errno::EXIST) => {}
                error => error.at(self.path)?,
            }
            match disk::open_folder(&dir, name) {
                Err(Errno::NOTDIR | Errno::LOOP) => {
                    Err(Error::Invalid(format!("{:?}: {name:?} is a link or a file here, not a folder", self.path)))
                }
                opened => opened.at(self.path),
            }
        })
    }

    fn write(&self, version: &Version, data: impl FnOnce(Emit<'_>) -> Result<()>) -> Result<()> {
        let path = self.path;
        let staged = Staged::beside(Place { dir: self.make_folders()?, name: self.name.into(), path: path.into() });
        let dir = &staged.place.dir;
        match version {
            Version::Link(target) => fs::symlinkat(target, dir, &staged.name).at(path)?,
            Version::File { executable, size, .. } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mode = Mode::from_raw_mode(if *executable { 0o777 } else { 0o666 });
                let file = File::from(fs::openat(dir, &staged.name, flags, mode).at(path)?);
                // A private file stays private.
                if let Some(seen) = self.seen.filter(|seen| seen.kind == fs::FileType::RegularFile) {
                    disk::set_mode(&file, with_execution(seen.mode, *executable)).at(path)?;
                }
                data(&mut |offset, bytes| content::write_sparse(&file, offset, bytes).at(path))?;
                file.set_len(*size).at(path)?;
            }
        }
        let mark = |stat: Option<Stat>| stat.map(|stat| (stat.identity, stat.size, stat.ctime_ns));
        if mark(disk::stat(dir, self.name).at(path)?) != mark(self.seen) {
            return Err(Error::Changed(path.into()));
        }
        staged.install()
    }
}

impl Local {
    fn read(dir: &OwnedFd, name: &OsStr, path: &Path) -> Result<Option<Self>> {
        let Some(seen) = disk::stat(dir, name).at(path)? else { return Ok(None) };
        let Some((stat, opened)) = disk::open(dir, name, seen).at(path)? else { return Ok(None) };
        let (version, file) = match opened {
            Opened::File(file) => {
                let content = content::store(&mut Hasher, file.try_clone().at(path)?, stat.size, path)?;
                (Some(Version::file(stat.mode, &content)), Some(file))
            }
            Opened::Link(target) => (Some(Version::Link(target)), None),
            Opened::Folder(_) | Opened::Special => (None, None),
        };
        Ok(Some(Self { stat, version, file }))
    }
}

/// The merged text, and whether it is free of conflicts. What is not text does not merge.
fn combine(base: &[u8], own: &[u8], new: Vec<u8>) -> io::Result<(Vec<u8>, bool)> {
    if [base, own, &new].iter().any(|bytes| bytes.contains(&0)) {
        return Ok((new, false));
    }
    let (mut merge, mut bytes) = (TextMerge::from_lines(base, own, &new[..]), Vec::new());
    merge.labels("before", "yours", "agent").to_writer(&mut bytes)?;
    Ok((bytes, !merge.is_conflicted()))
}

fn describe(executable: bool, bytes: &[u8], path: &Path) -> Result<Version> {
    let content = content::store(&mut Hasher, bytes, bytes.len() as u64, path)?;
    Ok(Version::file(if executable { 0o100 } else { 0 }, &content))
}

/// `mode`, executable by whoever may read, or by nobody.
fn with_execution(mode: u32, executable: bool) -> u32 {
    match (mode & 0o100 != 0, executable) {
        (false, true) => mode & 0o777 | (mode & 0o444) >> 2 | 0o100,
        (true, false) => mode & 0o666,
        _ => mode & 0o777,
    }
}

fn is_no_folder(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP))
}

/// Some file systems ignore case.
fn folded(path: &Path) -> PathBuf {
    OsStr::from_bytes(&path.as_os_str().as_bytes().to_ascii_lowercase()).into()
}
