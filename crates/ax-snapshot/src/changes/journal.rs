//! The record of one pull: each change that it made in the user's folder, and each file that it replaced or deleted.
//!
//! A change is recorded before it is made, so a pull that was killed can be told apart from one that was not run.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD};
use serde::{Deserialize, Serialize};

use super::databases::Decisions;
use super::merge::{Emit, Incoming};
use super::target::{Attributes, Local};
use super::{Change, Fate, Merged, Merger, Version, any_path};
use crate::content;
use crate::disk::{self, Opened};
use crate::error::{At, Error, Result};

const RECORDS: &str = "steps";

/// A folder that holds the records as lines of JSON, and each saved file under the number of its replacement.
pub struct Journal {
    folder: PathBuf,
    records: File,
    replacements: Cell<usize>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Record {
    Begun(#[serde(with = "any_path")] PathBuf),
    Replacing(Box<Replacement>),
    /// Whether the folder now has the change that was begun.
    Ended(bool),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Replacement {
    /// The change from what the folder had to what was written.
    pub(super) change: Change,
    pub(super) attributes: Option<Attributes>,
    /// The permission bits that each folder on the path lacks.
    pub(super) withheld_modes: Vec<u32>,
    pub(super) database: Vec<Change>,
}

impl Journal {
    /// Opens the journal in `folder`, which exists and has a name that no other journal has.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(RECORDS);
        let records = File::options().create(true).append(true).open(&path).at(&path)?;
        Ok(Self { folder: folder.into(), records, replacements: Cell::new(0) })
    }

    /// Returns the name of a file while it is being written.
    pub(super) fn staging_name(&self) -> OsString {
        [OsStr::new(".ax-"), self.folder.file_name().unwrap_or_default()].into_iter().collect()
    }

    pub(super) fn begin(&self, path: &Path) -> Result<()> {
        self.append(&Record::Begun(path.into()))
    }

    pub(super) fn end(&self, is_merged: bool) -> Result<()> {
        self.append(&Record::Ended(is_merged))
    }

    /// Keeps the file `name` of `dir`, which is about to be replaced.
    pub(super) fn save(&self, dir: &OwnedFd, name: &OsStr, replacement: Replacement) -> Result<()> {
        let saved = self.saved(self.replacements.get());
        if let Some(Version::File { .. }) = replacement.change.old {
            keep(dir, name, &saved).at(&saved)?;
        }
        self.append(&Record::Replacing(replacement.into()))?;
        self.replacements.set(self.replacements.get() + 1);
        Ok(())
    }

    fn saved(&self, number: usize) -> PathBuf {
        self.folder.join(number.to_string())
    }

    /// Appends an entry. The line break comes first, so that a line which a full disk cut short spoils no other.
    fn append(&self, record: &Record) -> Result<()> {
        let line = serde_json::to_string(record).map_err(io::Error::other).at(&self.folder)?;
        (&self.records).write_all(format!("\n{line}").as_bytes()).at(&self.folder)
    }

    fn read(&self) -> Result<Vec<Record>> {
        let path = self.folder.join(RECORDS);
        Ok(fs::read_to_string(&path).at(&path)?.lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
    }

    fn replacements(&self) -> Result<Vec<Replacement>> {
        let replacement = |record| if let Record::Replacing(replacement) = record { Some(*replacement) } else { None };
        Ok(self.read()?.into_iter().filter_map(replacement).collect())
    }

    /// Returns whether the pull changed anything in the folder.
    pub fn has_replacements(&self) -> Result<bool> {
        Ok(!self.replacements()?.is_empty())
    }

    /// Compares another folder with what the pull wrote. Returns the paths that are exactly as the pull left them, and the
    /// other paths. Both lists are empty unless the folder has one of the written files.
    pub fn compare_with(&self, root: &Path) -> Result<[Vec<PathBuf>; 2]> {
        let written = self.replacements()?.into_iter().map(|replaced| (replaced.change.path, replaced.change.new));
        let (top, mut same, mut other) = (disk::open_root(root).at(root)?, Vec::new(), Vec::new());
        let mut has_file = false;
        for (path, new) in written.collect::<BTreeMap<_, _>>() {
            let is_same = Local::find(&top, &path).is_ok_and(|local| local.and_then(|local| local.version) == new);
            has_file |= is_same && new.is_some();
            if is_same { &mut same } else { &mut other }.push(path);
        }
        Ok(if has_file { [same, other] } else { Default::default() })
    }

    /// Finds out how far a pull into `root` got that was cut off, and returns the paths whose changes are there.
    pub fn recover(&self, root: &Path) -> Result<Vec<PathBuf>> {
        let (mut merged, mut open) = (Vec::new(), None);
        for record in self.read()? {
            match record {
                Record::Begun(path) => open = Some((path, None)),
                Record::Replacing(replacement) => open = open.map(|(path, _)| (path, Some(replacement.change))),
                Record::Ended(is_merged) => merged.extend(open.take().filter(|_| is_merged).map(|(path, _)| path)),
            }
        }
        let Some((path, replacement)) = open else { return Ok(merged) };
        let (top, staged) = (disk::open_root(root).at(root)?, path.with_file_name(self.staging_name()));
        // Renaming the staged file is what makes the change, and this holds even if the user has edited the file since.
        let is_staged = Local::find(&top, &staged)?.is_some();
        let now = Local::find(&top, &path)?.and_then(|local| local.version);
        let is_merged = !is_staged && replacement.is_some_and(|change| change.path == path && change.old != now);
        self.end(is_merged)?;
        if is_staged {
            fs::remove_file(root.join(&staged)).at(&staged)?;
        }
        merged.extend(is_merged.then_some(path));
        Ok(merged)
    }

    /// Puts back each file that is still as the pull left it, last first. It can be run again if it is cut off.
    pub fn undo(&self, merger: &Merger) -> Result<Vec<Fate>> {
        let (mut fates, mut decisions) = (Vec::new(), Decisions::default());
        for (number, Replacement { change, attributes, mut withheld_modes, database }) in
            self.replacements()?.into_iter().enumerate().rev()
        {
            withheld_modes.push(0);
            let (change, database) = (change.reversed(), database.into_iter().map(Change::reversed).collect());
            let mut incoming = Incoming {
                change: change.clone(),
                base: None,
                withheld_modes,
                attributes,
                reverts_edit: false,
                database,
            };
            let saved = self.saved(number);
            let data = |emit: Emit<'_>| {
                let file = File::open(&saved).at(&saved)?;
                let size = disk::stat_of(&file).at(&saved)?.size;
                content::split(file, size, &saved, emit).map(drop)
            };
            // A program that had the file open may have gone on writing to it.
            if let (Some(Version::File { size, .. }), Ok(found)) = (&mut incoming.change.new, saved.metadata()) {
                *size = found.len();
            }
            fates.push((change, merger.merge_one(incoming, &mut decisions, data)));
        }
        Ok(fates)
    }
}

impl Merger {
    /// Runs one merge and records it in the journal, if there is one. It fails only if the journal does.
    pub(super) fn journaled(&self, change: Change, merge: impl FnOnce() -> Result<Merged>) -> Result<Fate> {
        self.journal.iter().try_for_each(|journal| journal.begin(&change.path))?;
        let merged = merge();
        // The user has not been told of a conflict until the pull has ended.
        let is_merged = matches!(merged, Ok(Merged::Present | Merged::Taken | Merged::Combined));
        self.journal.iter().try_for_each(|journal| journal.end(is_merged))?;
        Ok((change, merged))
    }
}

/// Saves a file as a hard link, or as a copy if it has another name through which it could still change.
fn keep(dir: &OwnedFd, name: &OsStr, saved: &Path) -> io::Result<()> {
    let gone = || io::Error::other(Error::Changed(name.into()));
    let Some((stat, Opened::File(mut file))) = disk::open(dir, name, disk::stat(dir, name)?.ok_or_else(gone)?)? else {
        return Err(gone());
    };
    // An attempt that failed may have left a file under this number.
    let _ = fs::remove_file(saved);
    if stat.links == 1 && rustix::fs::linkat(dir, name, CWD, saved, AtFlags::empty()).is_ok() {
        return Ok(());
    }
    let mut copy = disk::create_file(CWD, saved.as_os_str())?;
    io::copy(&mut file, &mut copy).and_then(|_| copy.sync_all())
}
