//! Reads, replaces and removes one path of a folder that is being merged into.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use ax_core::id::ObjectId;
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::journal::{Journal, Replacement};
use super::merge::{Emit, Incoming};
use super::{Change, Version};
use crate::disk::{self, Opened, Stat};
use crate::error::{At, Error, Result};
use crate::extract::{Place, Staged};
use crate::object::{Kind, Sink, id_of};
use crate::{content, folder};

/// The entry that the folder has at a path.
pub(super) struct Local {
    pub(super) stat: Stat,
    /// `None` for a folder, a pipe and the like.
    pub(super) version: Option<Version>,
    pub(super) file: Option<File>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Attributes {
    mode: u32,
    uid: u32,
    gid: u32,
}

pub(super) struct Target<'a> {
    pub(super) root: &'a OwnedFd,
    pub(super) journal: Option<&'a Journal>,
    pub(super) incoming: &'a Incoming,
    /// The relative path, made of plain names.
    pub(super) path: PathBuf,
    /// The entry that was there when the decision to write was made.
    pub(super) seen: Option<(Stat, Option<Version>)>,
    /// The mode of the user's file, if this is the copy that shows a conflict in it.
    pub(super) original_mode: Option<u32>,
}

struct Hasher;

impl Sink for Hasher {
    fn add(&mut self, kind: Kind, body: &[u8]) -> Result<ObjectId> {
        Ok(id_of(kind, body))
    }
}

pub(super) fn describe(executable: bool, bytes: &[u8], path: &Path) -> Result<Version> {
    let content = content::store(&mut Hasher, bytes, bytes.len() as u64, path)?;
    Ok(Version::file(if executable { 0o100 } else { 0 }, &content))
}

impl Local {
    pub(super) fn find(root: &OwnedFd, path: &Path) -> Result<Option<Self>> {
        let names = folder::names_in(path)?;
        let Some((name, parents)) = names.split_last() else { return Ok(None) };
        let dir = match disk::descend(root, parents) {
            // Whatever stands in a folder's place is reported once something is to be written there.
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)) => {
                return Ok(None);
            }
            dir => dir.at(path)?,
        };
        let Some(seen) = disk::stat(&dir, name).at(path)? else { return Ok(None) };
        let Some((stat, opened)) = disk::open(&dir, name, seen).at(path)? else { return Ok(None) };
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

impl Attributes {
    fn of(dir: &OwnedFd, name: &OsStr) -> Option<Self> {
        let stat = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        Some(Self { mode: Stat::from(stat).mode & 0o777, uid: stat.st_uid, gid: stat.st_gid })
    }

    /// Sets the owner and the group. Only root can give a file away, so for anybody else it sets only the group.
    fn give_owner(self, dir: &OwnedFd, name: &OsStr) {
        let give = |uid| fs::chownat(dir, name, uid, Some(Gid::from_raw(self.gid)), AtFlags::SYMLINK_NOFOLLOW);
        let _ = give(Some(Uid::from_raw(self.uid))).or_else(|_| give(None));
    }

    /// Gives a file that root made to the owner of its folder.
    fn inherit_owner(dir: &OwnedFd, name: &OsStr) {
        if let Some(folder) = rustix::process::geteuid().is_root().then(|| Self::of(dir, ".".as_ref())).flatten() {
            folder.give_owner(dir, name);
        }
    }
}

impl Target<'_> {
    pub(super) fn name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }

    fn parents(&self) -> Vec<&OsStr> {
        self.path.parent().into_iter().flatten().collect()
    }

    pub(super) fn folder(&self) -> io::Result<OwnedFd> {
        disk::descend(self.root, &self.parents())
    }

    fn seen_file(&self) -> Option<&Stat> {
        self.seen.as_ref().map(|(stat, _)| stat).filter(|stat| stat.kind == FileType::RegularFile)
    }

    /// Returns the mode for the new file. One that was private, on either side, stays private.
    pub(super) fn mode(&self, executable: bool) -> u32 {
        let mode = self.seen_file().map(|seen| seen.mode).or(self.original_mode).unwrap_or(0o666);
        let mode = match (mode & 0o100 != 0, executable) {
            (false, true) => mode | (mode & 0o444) >> 2 | 0o100,
            (true, false) => mode & 0o666,
            _ => mode,
        };
        let withheld = self.incoming.withheld_modes.last().map_or(0, |bits| bits & 0o277);
        self.incoming.attributes.map_or(mode & 0o777 & !withheld, |attributes| attributes.mode)
    }

    fn make_folders(&self) -> Result<OwnedFd> {
        let withheld = self.incoming.withheld_modes.iter().map(|bits| bits & 0o077).chain(std::iter::repeat(0));
        self.parents().into_iter().zip(withheld).try_fold(
            self.root.try_clone().at(&self.path)?,
            |dir, (name, withheld)| {
                match fs::mkdirat(&dir, name, raw_mode(0o777 & !withheld)) {
                    Ok(()) => Attributes::inherit_owner(&dir, name),
                    Err(Errno::EXIST) => {}
                    error => error.at(&self.path)?,
                }
                match disk::open_folder(&dir, name) {
                    Err(Errno::NOTDIR | Errno::LOOP) => {
                        Err(Error::Invalid(format!("{:?}: {name:?} is a link or a file here, not a folder", self.path)))
                    }
                    opened => opened.at(&self.path),
                }
            },
        )
    }

    pub(super) fn write(&self, version: &Version, data: impl FnOnce(Emit<'_>) -> Result<()>) -> Result<()> {
        let path = &self.path;
        let mut staged =
            Staged::beside(Place { dir: self.make_folders()?, name: self.name().into(), path: path.clone() });
        if let Some(journal) = self.journal {
            staged.name = journal.staging_name();
        }
        let dir = &staged.place.dir;
        let kept = self.incoming.attributes.or_else(|| Attributes::of(dir, self.name()));
        match version {
            Version::Link(target) => fs::symlinkat(target, dir, &staged.name).at(path)?,
            Version::File { executable, size, .. } => {
                let (flags, mode) =
                    (OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC, self.mode(*executable));
                let file = File::from(fs::openat(dir, &staged.name, flags, raw_mode(mode)).at(path)?);
                // The umask is only for new files.
                if self.seen_file().is_some() || self.incoming.attributes.is_some() {
                    disk::set_mode(&file, mode).at(path)?;
                }
                data(&mut |offset, bytes| content::write_sparse(&file, offset, bytes).at(path))?;
                file.set_len(*size).at(path)?;
            }
        }
        match kept {
            Some(kept) => kept.give_owner(dir, &staged.name),
            None => Attributes::inherit_owner(dir, &staged.name),
        }
        self.prepare_to_replace(dir, Some(version))?;
        staged.install()
    }

    /// Removes the file and, as git does, the folders that this empties.
    pub(super) fn remove(&self) -> Result<()> {
        let (dir, parents) = (self.folder().at(&self.path)?, self.parents());
        self.prepare_to_replace(&dir, None)?;
        fs::unlinkat(&dir, self.name(), AtFlags::empty()).at(&self.path)?;
        let _ = (0..parents.len()).rev().try_for_each(|depth| -> io::Result<()> {
            Ok(fs::unlinkat(disk::descend(self.root, &parents[..depth])?, parents[depth], AtFlags::REMOVEDIR)?)
        });
        Ok(())
    }

    /// Checks that the path is still as it was seen, and saves what is there.
    fn prepare_to_replace(&self, dir: &OwnedFd, new: Option<&Version>) -> Result<()> {
        let (seen, old) = self.seen.clone().unzip();
        let check = |time: fn(&Stat) -> i64| {
            let mark = |stat: Option<Stat>| stat.map(|stat| (stat.identity, stat.size, time(&stat)));
            let is_same = mark(disk::stat(dir, self.name()).at(&self.path)?) == mark(seen);
            if is_same { Ok(()) } else { Err(Error::Changed(self.path.clone())) }
        };
        check(|stat| stat.ctime_ns)?;
        let Some(journal) = self.journal else { return Ok(()) };
        let parents = self.parents();
        let withheld =
            |depth: usize| Some(!disk::stat_of(disk::descend(self.root, &parents[..depth]).ok()?).ok()?.mode & 0o777);
        let replacement = Replacement {
            change: Change { path: self.path.clone(), old: old.flatten(), new: new.cloned() },
            attributes: Attributes::of(dir, self.name()),
            withheld_modes: (1..=parents.len()).map(|depth| withheld(depth).unwrap_or(0)).collect(),
            database: self.incoming.database.clone(),
        };
        journal.save(dir, self.name(), replacement)?;
        // Saving may take a while, and a hard link changes the other time.
        check(|stat| stat.mtime_ns)
    }
}

#[allow(clippy::unnecessary_cast, reason = "the type of a mode differs between platforms")]
fn raw_mode(mode: u32) -> Mode {
    Mode::from_raw_mode(mode as fs::RawMode)
}
