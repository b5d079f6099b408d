//! Makes a folder that holds one snapshot hold another, by changing only what differs.
//!
//! Reading the store and writing the folder are apart, since different users may do them.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use ax_core::id::SnapshotId;

use crate::error::{At, Error, Result};
use crate::folder::{self, Folder, Node};
use crate::{Extractor, Item, Space, cleanup, disk, load};

const OPEN: u32 = 0o700;

/// Paths are relative to the folder.
#[derive(Debug)]
pub enum Alteration {
    Remove(PathBuf),
    /// The items that follow are written at this path.
    Put(PathBuf),
    Item(Item),
    FolderMode(PathBuf, u32),
}

impl Space {
    /// Visits all that turns `old` into `new`, but for what items do not carry and the times of folders that both have.
    pub fn alterations(
        &self,
        old: SnapshotId,
        new: SnapshotId,
        mut visit: impl FnMut(Alteration) -> io::Result<()>,
    ) -> Result<()> {
        let (old, new) = (load::root(self, old)?, load::root(self, new)?);
        self.alter(&old, &new, Path::new(""), &mut |alteration| visit(alteration).map_err(Error::Visit))
    }

    fn alter(
        &self,
        old: &Folder,
        new: &Folder,
        at: &Path,
        visit: &mut dyn FnMut(Alteration) -> Result<()>,
    ) -> Result<()> {
        let mut gone = old.keys().filter(|name| !new.contains_key(*name));
        gone.try_for_each(|name| visit(Alteration::Remove(at.join(name))))?;
        for (name, entry) in new.iter().filter(|(name, entry)| old.get(*name) != Some(entry)) {
            let (path, before) = (at.join(name), old.get(name));
            if let Some(((before, old), new)) = before.zip(before.and_then(|old| old.folder())).zip(entry.folder()) {
                if before.mode & OPEN != OPEN {
                    visit(Alteration::FolderMode(path.clone(), before.mode | OPEN))?;
                }
                if old != new {
                    self.alter(&load::folder(self, old)?, &load::folder(self, new)?, &path, visit)?;
                }
                if entry.mode != before.mode | OPEN {
                    visit(Alteration::FolderMode(path, entry.mode))?;
                }
                continue;
            }
            let is_pipe = entry.node == Node::Pipe;
            if before.is_some_and(|before| before.folder().or(entry.folder()).is_some() || is_pipe) {
                visit(Alteration::Remove(path.clone()))?;
            }
            if !is_pipe {
                visit(Alteration::Put(path))?;
                self.visit_entry(entry, Path::new(""), &mut |item| visit(Alteration::Item(item)))?;
            }
        }
        Ok(())
    }
}

/// Makes the alterations below `root`, never outside it and never through a link.
pub fn alter(root: &OwnedFd, alterations: impl IntoIterator<Item = Alteration>) -> Result<()> {
    fn place<'a>(root: &OwnedFd, path: &'a Path) -> Result<(OwnedFd, &'a OsStr)> {
        let mut names = folder::names_in(path)?;
        let name = names.pop().ok_or_else(|| Error::Invalid("an alteration has no path".into()))?;
        Ok((disk::descend(root, &names).at(path)?, name))
    }

    let mut extractor = None::<Extractor>;
    for alteration in alterations {
        if !matches!(alteration, Alteration::Item(_)) {
            extractor.take().map_or(Ok(()), Extractor::finish)?;
        }
        match alteration {
            Alteration::Item(item) => extractor.as_mut().map_or(Ok(()), |extractor| extractor.push(item))?,
            Alteration::Put(path) => {
                extractor = Some(place(root, &path).map(|(dir, name)| Extractor::new(dir, name, None))?)
            }
            Alteration::Remove(path) => {
                let (dir, name) = place(root, &path)?;
                cleanup::remove_at(dir.as_fd(), name).at(&path)?;
            }
            Alteration::FolderMode(path, mode) => {
                let dir = disk::descend(root, &folder::names_in(&path)?).at(&path)?;
                disk::set_mode(dir, mode).at(&path)?;
            }
        }
    }
    extractor.map_or(Ok(()), Extractor::finish)
}
