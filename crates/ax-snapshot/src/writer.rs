//! Writes stored entries into a new folder on disk, with their owners, attributes and hard links.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode};

use crate::content::{self, Content};
use crate::disk::{self, Owner, Stat};
use crate::error::{At, Result};
use crate::folder::{Entry, FolderRef, Node};
use crate::tree::ROOT_MODE;
use crate::{Owners, Space, load};

/// Paths are relative to the root. Nobody else may use the folder before [`Self::finish_root`].
pub(crate) struct EntryWriter<'a> {
    space: &'a Space,
    root: &'a OwnedFd,
    owners: Owners,
    current: Owner,
    /// Hears of each entry that is not a folder. It hears of a file again for each further name.
    written: &'a mut dyn FnMut(&Stat, &Entry),
    first_names: HashMap<Entry, PathBuf>,
    /// Folders with hard links, innermost first. They are finished last, since their modes may bar the way to a link.
    unfinished: Vec<(PathBuf, Entry)>,
}

impl<'a> EntryWriter<'a> {
    pub(crate) fn new(
        space: &'a Space,
        root: &'a OwnedFd,
        owners: Owners,
        written: &'a mut dyn FnMut(&Stat, &Entry),
    ) -> Self {
        let (first_names, unfinished) = Default::default();
        Self { space, root, owners, current: Owner::current(), written, first_names, unfinished }
    }

    /// Writes a file, a symbolic link or a pipe as `name` in `dir`.
    pub(crate) fn write(&mut self, dir: &OwnedFd, name: &OsStr, path: &Path, entry: &Entry) -> Result<()> {
        let first = entry.details.inode.and_then(|_| self.first_names.get(entry));
        match (first.and_then(|first| first.parent().zip(first.file_name())), &entry.node) {
            (Some((folder, first)), _) => {
                fs::linkat(self.open(folder).at(path)?, first, dir, name, AtFlags::empty()).at(path)?;
            }
            (_, Node::File(content)) => self.write_file(dir, name, path, entry, content)?,
            (_, Node::Link(to)) => disk::create_link(dir, name, to, entry.mtime_ns, self.owner(entry)).at(path)?,
            (_, Node::Pipe) => self.write_pipe(dir, name, entry).at(path)?,
            (_, Node::Folder(_)) => return Err(rustix::io::Errno::ISDIR).at(path),
        }
        if entry.details.inode.is_some() && first.is_none() {
            self.first_names.insert(entry.clone(), path.into());
        }
        if let Some(stat) = disk::stat(dir, name).at(path)? {
            (self.written)(&stat, entry);
        }
        Ok(())
    }

    /// Gives a folder its attributes, once all that it holds is written.
    pub(crate) fn finish_folder(&mut self, dir: &OwnedFd, path: &Path, entry: &Entry) -> Result<()> {
        if !entry.has_hard_links() {
            return self.finish(dir.as_fd(), entry).at(path);
        }
        self.unfinished.push((path.into(), entry.clone()));
        Ok(())
    }

    /// Completes the tree. `itself` is the root's own entry, if it has one.
    pub(crate) fn finish_root(self, itself: Option<&Entry>) -> Result<()> {
        for (path, entry) in &self.unfinished {
            self.open(path).and_then(|dir| self.finish(dir.as_fd(), entry)).at(path)?;
        }
        let usual = Entry::new(ROOT_MODE, 0, Node::Folder(FolderRef::empty()));
        let finish = |now: Stat| {
            self.finish(self.root.as_fd(), &Entry { mtime_ns: now.mtime_ns, ..itself.cloned().unwrap_or(usual) })
        };
        disk::stat_of(self.root).and_then(finish).at(Path::new("."))
    }

    fn open(&self, folder: &Path) -> io::Result<OwnedFd> {
        disk::descend(self.root, &Vec::from_iter(folder))
    }

    /// Returns the entry's owner on disk, if giving it to that owner takes a `chown`.
    fn owner(&self, entry: &Entry) -> Option<Owner> {
        Some(self.owners.on_disk(entry.details.owner)).filter(|owner| *owner != self.current)
    }

    fn write_file(&self, dir: &OwnedFd, name: &OsStr, path: &Path, entry: &Entry, content: &Content) -> Result<()> {
        let file = disk::create_file(dir, name).at(path)?;
        file.set_len(content.size()).at(path)?;
        load::content(self.space, content, |offset, bytes| content::write_sparse(&file, offset, &bytes).at(path))?;
        self.finish(file.as_fd(), entry).at(path)
    }

    fn write_pipe(&self, dir: &OwnedFd, name: &OsStr, entry: &Entry) -> io::Result<()> {
        fs::mknodat(dir, name, FileType::Fifo, Mode::empty(), 0)?;
        disk::finish_unopened(dir, name, entry.mtime_ns, self.owner(entry))?;
        Ok(fs::chmodat(dir, name, Mode::from_raw_mode(entry.mode), AtFlags::empty())?)
    }

    pub(crate) fn finish(&self, opened: BorrowedFd, entry: &Entry) -> io::Result<()> {
        // The owner comes first, because changing it clears the setuid bit and a file capability.
        if let Some(Owner { uid, gid }) = self.owner(entry) {
            std::os::unix::fs::fchown(opened, Some(uid), Some(gid))?;
        }
        self.owners.write_xattrs(opened, &entry.details.xattrs)?;
        disk::finish(opened, entry.mode, entry.mtime_ns, None)
    }
}
