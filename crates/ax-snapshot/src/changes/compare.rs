//! Walks two snapshots side by side, and lists what differs.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::PathBuf;

use ax_core::id::SnapshotId;

use super::ignored::Ignored;
use super::{StoredChange, Version, contents, is_git};
use crate::content::Content;
use crate::error::{Error, Result};
use crate::folder::{Entry, Folder};
use crate::patterns::GIT;
use crate::{Space, database, load};

#[derive(Default)]
pub struct Comparison {
    /// The changes, in the order of their paths. Some change only permissions, and some are the unchanged parts of a
    /// database.
    pub changes: Vec<StoredChange>,
    /// New files and folders that the first rules would have kept. A folder ends with a slash.
    pub newly_ignored: Vec<PathBuf>,
    /// The folders whose `.git` differs.
    pub repositories: Vec<PathBuf>,
}

/// One folder of each snapshot.
struct Level {
    at: PathBuf,
    first: Folder,
    sides: [Folder; 2],
    /// `None` where the rules leave out the whole folder.
    first_rules: Option<Ignored>,
    rules: Option<Ignored>,
    /// The permissions that the new side withholds from each folder on the way here.
    withheld_modes: Vec<u32>,
}

impl Space {
    /// Returns the changes in the order of their paths. Folders that are the same on both sides are not read.
    pub fn changes(&self, old: SnapshotId, new: SnapshotId) -> Result<Vec<StoredChange>> {
        Ok(self.compare(old, old, new)?.changes)
    }

    /// Compares `old`, which descends from `first`, with `new`. A file that `old` has is compared even if `new` ignores
    /// it, unless it is in `first` and was ignored there too.
    pub fn compare(&self, first: SnapshotId, old: SnapshotId, new: SnapshotId) -> Result<Comparison> {
        let mut found = Comparison::default();
        if old != new {
            let level = Level {
                at: PathBuf::new(),
                first: load::root(self, first)?,
                sides: [load::root(self, old)?, load::root(self, new)?],
                first_rules: Some(Ignored::default()),
                rules: Some(Ignored::default()),
                withheld_modes: Vec::new(),
            };
            level.compare(self, &mut found)?;
        }
        Ok(found)
    }
}

impl Level {
    fn compare(mut self, space: &Space, found: &mut Comparison) -> Result<()> {
        let [old, new] = &self.sides;
        self.rules = self.rules.map(|rules| rules.within(space, &self.at, [old, new])).transpose()?;
        self.first_rules = self.first_rules.map(|rules| rules.within(space, &self.at, [&self.first; 2])).transpose()?;
        for name in self.sides.iter().flat_map(Folder::keys).collect::<BTreeSet<_>>() {
            let [old, new] = self.entries(name);
            if name == GIT && old != new && new.and_then(Entry::folder).is_some() {
                found.repositories.push(self.at.clone());
            }
            if is_git(name) {
                continue;
            }
            if old.and_then(Entry::folder) != new.and_then(Entry::folder) {
                self.compare_folder(space, name, found)?;
            }
            if !self.is_side_file(space, name)? {
                self.compare_file(space, name, found)?;
            }
        }
        Ok(())
    }

    fn entries(&self, name: &OsStr) -> [Option<&Entry>; 2] {
        self.sides.each_ref().map(|side| side.get(name))
    }

    fn compare_folder(&self, space: &Space, name: &OsStr, found: &mut Comparison) -> Result<()> {
        let (at, [old, new], first) = (self.at.join(name), self.entries(name), self.first.get(name));
        let enter = |rules: &Option<Ignored>| rules.as_ref().map_or(Ok(None), |rules| rules.enter(space, &at));
        let (rules, first_rules, old_folder) =
            (enter(&self.rules)?, enter(&self.first_rules)?, old.and_then(Entry::folder));
        let is_shared = old_folder.is_some() && (first_rules.is_some() || old_folder != first.and_then(Entry::folder));
        if rules.is_none() && !is_shared {
            found.newly_ignored.extend(first_rules.map(|_| at.join("")));
            return Ok(());
        }
        let (changes, ignored) = (found.changes.len(), found.newly_ignored.len());
        let withheld = new.map_or(0, |new| lost_permissions(0o555, new.mode));
        let below = Self {
            at: at.clone(),
            first: load::below(space, first)?,
            sides: [load::below(space, old)?, load::below(space, new)?],
            first_rules,
            rules,
            withheld_modes: [&self.withheld_modes[..], &[withheld]].concat(),
        };
        below.compare(space, found)?;
        // A new folder with only ignored files, such as a cache with its own `.gitignore`, is named as a whole.
        if old_folder.is_none() && found.changes.len() == changes && found.newly_ignored.len() > ignored {
            found.newly_ignored.truncate(ignored);
            found.newly_ignored.push(at.join(""));
        }
        Ok(())
    }

    /// Compares a file together with its side files, if it is a database.
    fn compare_file(&self, space: &Space, name: &OsStr, found: &mut Comparison) -> Result<()> {
        let mut names = vec![name.to_owned()];
        for side in database::LOGS.map(|suffix| database::side_name(name, suffix)) {
            if self.is_side_file(space, &side)? {
                names.push(side);
            }
        }
        if names.iter().map(|name| self.entries(name)).all(|[old, new]| old == new) {
            return Ok(());
        }
        let mut parts: Vec<_> = names.iter().map(|name| self.change(name)).collect();
        if !parts.iter().any(|part| part.alters_contents() || part.narrows_permissions()) {
            return Ok(());
        }
        let keeps =
            |rules: &Option<Ignored>| rules.as_ref().map_or(Ok(false), |rules| rules.keeps_file(space, &parts[0].path));
        if !keeps(&self.rules)? {
            match (parts[0].old.is_some(), keeps(&self.first_rules)?) {
                (true, kept) if kept || !self.first.contains_key(name) => {}
                (_, kept) => {
                    found.newly_ignored.extend(kept.then(|| self.at.join(name)));
                    return Ok(());
                }
            }
        }
        if parts.len() > 1 {
            let database: Vec<_> = parts.iter().map(StoredChange::change).collect();
            parts.iter_mut().for_each(|part| part.database.clone_from(&database));
        }
        found.changes.append(&mut parts);
        Ok(())
    }

    fn change(&self, name: &OsStr) -> StoredChange {
        let [old, new] = self.entries(name).map(|entry| entry.filter(|_| Version::of(entry).is_some()).cloned());
        let had = old.as_ref().map_or(0o644, |old| old.mode);
        let withheld = new.as_ref().map_or(0, |new| lost_permissions(had, new.mode));
        let withheld_modes = [&self.withheld_modes[..], &[withheld]].concat();
        StoredChange { withheld_modes, ..StoredChange::new(self.at.join(name), old, new) }
    }

    /// Returns whether either side has a file of this name that belongs to a database beside it.
    fn is_side_file(&self, space: &Space, name: &OsStr) -> Result<bool> {
        let exists =
            || self.entries(name).into_iter().any(|entry| matches!(Version::of(entry), Some(Version::File { .. })));
        let Some((main, suffix)) = database::main_name(name).filter(|_| exists()) else { return Ok(false) };
        for main in self.entries(main).into_iter().filter_map(contents) {
            if database::owns(&header(space, main)?, suffix) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Returns the first piece of a file's data.
fn header(space: &Space, file: &Content) -> Result<Vec<u8>> {
    let mut header = Vec::new();
    let read = load::content(space, file, |_, bytes| {
        header = bytes;
        Err(Error::OutOfBounds)
    });
    match read {
        Ok(()) | Err(Error::OutOfBounds) => Ok(header),
        Err(error) => Err(error),
    }
}

/// Returns the permission bits to clear where the group or others can no longer read, or the owner can no longer write.
fn lost_permissions(old: u32, new: u32) -> u32 {
    let lost = [(0o040, 0o070), (0o004, 0o007), (0o200, 0o222)].into_iter().filter(|(bit, _)| old & !new & bit != 0);
    lost.fold(0, |all, (_, bits)| all | bits)
}
