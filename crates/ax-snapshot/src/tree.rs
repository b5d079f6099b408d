//! Reads and extends stored trees without a file system.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use ax_core::id::SnapshotId;

use crate::error::{Error, Result};
use crate::folder::{self, Entry, Folder, FolderRef, Node};
use crate::{Batch, Item, Space, Totals, content, load};

/// The mode of a root whose snapshot records none.
pub(crate) const ROOT_MODE: u32 = 0o755;
/// 2000-01-01. Zip archives, and so Python's wheels, cannot hold a time before 1980.
pub(crate) const FIXED_MTIME_NS: i64 = 946_684_800 * 1_000_000_000;

/// Returns an entry for the folder `contents`, with the attributes of `old` if that is a folder too.
pub(crate) fn folder_like(old: Option<&Entry>, contents: FolderRef) -> Entry {
    let node = Node::Folder(contents);
    match old.filter(|old| old.folder().is_some()) {
        Some(old) => Entry { node, ..old.clone() },
        None => Entry::new(ROOT_MODE, FIXED_MTIME_NS, node),
    }
}

/// A file to add: the names left of its path, its whole path and its contents.
type NewFile<'a> = (&'a [&'a OsStr], &'a Path, &'a [u8]);

impl Space {
    /// Returns the size of a snapshot, from its root alone.
    pub fn totals(&self, id: SnapshotId) -> Result<Totals> {
        Totals::of(&load::root(self, id)?)
    }

    /// Visits what lies at the relative `path`, or the whole tree if that is empty. Links are not followed.
    pub fn walk(&self, id: SnapshotId, path: &Path, mut visit: impl FnMut(Item) -> io::Result<()>) -> Result<()> {
        let mut visit = |item| visit(item).map_err(Error::Visit);
        let mut folder = load::root(self, id)?;
        let names = folder::names_in(path)?;
        let Some((last, parents)) = names.split_last() else {
            let mtime_ns = folder.values().map(|entry| entry.mtime_ns).max().unwrap_or(FIXED_MTIME_NS);
            visit(Item::Folder { path: PathBuf::new(), mode: ROOT_MODE, mtime_ns })?;
            return folder.iter().try_for_each(|(name, entry)| self.visit_entry(entry, name.as_ref(), &mut visit));
        };
        for name in parents {
            folder = load::below(self, folder.get(*name))?;
        }
        let entry = folder.get(*last).ok_or_else(|| Error::NotFound(path.into()))?;
        if entry.node == Node::Pipe {
            return Err(Error::Invalid(format!("{path:?} is not a file, folder or link")));
        }
        self.visit_entry(entry, Path::new(""), &mut visit)
    }

    /// Returns the entries of the folder at the relative `path`, without their data and without what lies below them.
    pub fn list(&self, id: SnapshotId, path: &Path) -> Result<Vec<Item>> {
        let mut folder = load::root(self, id)?;
        for name in folder::names_in(path)? {
            let entry = folder.get(name).and_then(Entry::folder).ok_or_else(|| Error::NotFound(path.into()))?;
            folder = load::folder(self, entry)?;
        }
        let item = |(name, Entry { mode, mtime_ns, node, .. }): (std::ffi::OsString, Entry)| match node {
            Node::Folder(_) => Some(Item::Folder { path: name.into(), mode, mtime_ns }),
            Node::File(content) => Some(Item::File { path: name.into(), mode, mtime_ns, size: content.size() }),
            Node::Link(target) => Some(Item::Link { path: name.into(), target, mtime_ns }),
            Node::Pipe => None,
        };
        Ok(folder.into_iter().filter_map(item).collect())
    }

    pub(crate) fn visit_entry(
        &self,
        entry: &Entry,
        path: &Path,
        visit: &mut dyn FnMut(Item) -> Result<()>,
    ) -> Result<()> {
        let Entry { mode, mtime_ns, .. } = *entry;
        match &entry.node {
            Node::Folder(reference) => {
                visit(Item::Folder { path: path.into(), mode, mtime_ns })?;
                let folder = load::folder(self, reference)?;
                folder.iter().try_for_each(|(name, entry)| self.visit_entry(entry, &path.join(name), visit))
            }
            Node::File(content) => {
                visit(Item::File { path: path.into(), mode, mtime_ns, size: content.size() })?;
                load::content(self, content, |offset, bytes| visit(Item::Data { offset, bytes }))
            }
            Node::Link(target) => visit(Item::Link { path: path.into(), target: target.clone(), mtime_ns }),
            Node::Pipe => Ok(()),
        }
    }

    /// Stores `base` plus `files`, which get mode 0644 and a fixed time and replace files and links of their names.
    pub fn from_files(&self, base: SnapshotId, files: &[(PathBuf, Vec<u8>)]) -> Result<SnapshotId> {
        let names = files.iter().map(|(path, _)| folder::names_in(path)).collect::<Result<Vec<_>>>()?;
        let files = names.iter().zip(files).map(|(names, (path, bytes))| (&names[..], path.as_path(), &bytes[..]));
        let mut batch = self.batch();
        let root = self.add_files(&mut batch, load::root_to_edit(self, base)?, files.collect())?;
        batch.commit()?;
        Ok(root.id)
    }

    fn add_files(&self, batch: &mut Batch, mut folder: Folder, files: Vec<NewFile>) -> Result<FolderRef> {
        let mut deeper = BTreeMap::<&OsStr, Vec<NewFile>>::new();
        for (names, path, bytes) in files {
            match names {
                [name] if folder.get(*name).and_then(Entry::folder).is_none() => {
                    let node = Node::File(content::store(batch, bytes, bytes.len() as u64, path)?);
                    folder.insert(name.into(), Entry::new(0o644, FIXED_MTIME_NS, node));
                }
                [] | [_] => return Err(Error::Invalid(format!("cannot add the file {path:?}: it is a folder"))),
                [name, rest @ ..] => deeper.entry(name).or_default().push((rest, path, bytes)),
            }
        }
        for (name, files) in deeper {
            let old = folder.get(name);
            if old.is_some_and(|entry| entry.folder().is_none()) {
                return Err(Error::Invalid(format!("cannot add the file {:?}: {name:?} is not a folder", files[0].1)));
            }
            let entry = folder_like(old, self.add_files(batch, load::below(self, old)?, files)?);
            folder.insert(name.into(), entry);
        }
        folder::store(batch, &folder)
    }
}
