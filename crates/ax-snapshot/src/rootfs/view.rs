//! Reads the entries of a root for an editor.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType};

use super::shown::{EntryKind, Shown};
use super::{Root, RootEditor, Tree};
use crate::content::{self, Content};
use crate::disk::{self, Opened};
use crate::error::{At, Error, Result};
use crate::folder::{self, Entry, Node};
use crate::{Exclusions, Space, load};

/// Writes a stored file, with zeros for its holes.
pub(super) fn write_content(space: &Space, content: &Content, out: &mut dyn Write) -> Result<()> {
    let mut written = 0;
    let mut write = |offset: u64, bytes: &[u8]| {
        io::copy(&mut io::repeat(0).take(offset - written), out)?;
        written = offset + bytes.len() as u64;
        out.write_all(bytes)
    };
    load::content(space, content, |offset, bytes| write(offset, &bytes).map_err(Error::Visit))?;
    write(content.size(), &[]).map_err(Error::Visit)
}

impl RootEditor {
    /// Follows every link in `path`. What does not exist stays as it is written.
    pub fn resolve(&self, root: &Root, path: &Path) -> Result<PathBuf> {
        root.resolve(&self.space, path, |_, _| true)
    }

    /// Like the methods below, this follows no link.
    pub fn kind(&self, root: &Root, path: &Path) -> Result<Option<EntryKind>> {
        Ok(self.find(root, path)?.map(|shown| shown.kind()))
    }

    /// Lists a folder. Anything else has no entries.
    pub fn list(&self, root: &Root, path: &Path) -> Result<Vec<(OsString, EntryKind)>> {
        let (Some(folder), mut entries) = (self.find(root, path)?, Vec::new()) else { return Ok(Vec::new()) };
        for name in folder.names()? {
            entries.extend(self.child(&folder, &name)?.map(|shown| (name, shown.kind())));
        }
        Ok(entries)
    }

    /// Gives `read` a regular file's bytes. Returns None if there is no such file.
    pub fn open<T>(
        &mut self,
        root: &Root,
        path: &Path,
        read: impl FnOnce(&mut Self, &mut dyn Read) -> Result<T>,
    ) -> Result<Option<T>> {
        match self.find(root, path)?.filter(|shown| shown.kind() == EntryKind::File) {
            Some(Shown { on_disk: Some((path, _)), .. }) => {
                read(self, &mut std::fs::File::open(&path).at(&path)?).map(Some)
            }
            Some(Shown { entry: Entry { node: Node::File(content), .. }, .. }) => std::thread::scope(|scope| {
                let ((mut reader, mut writer), space) = (io::pipe().at(path)?, self.space.clone());
                let writing = scope.spawn(move || write_content(&space, &content, &mut writer));
                let result = read(self, &mut reader);
                drop(reader);
                match writing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
                    // `read` need not read all of it.
                    Ok(()) | Err(Error::Visit(_)) => result.map(Some),
                    Err(error) => Err(error),
                }
            }),
            _ => Ok(None),
        }
    }

    /// Reads an entry with all that is below it, but for what `exclusions` name from there.
    pub fn read(&mut self, root: &Root, path: &Path, exclusions: &Exclusions) -> Result<Option<Tree>> {
        let shown = self.find(root, path)?;
        shown.map(|shown| self.gather(shown, Path::new(""), exclusions, &mut HashMap::new())).transpose()
    }

    /// `linked` has the files from layers that have several names, by their identity on disk.
    fn gather(
        &mut self,
        shown: Shown,
        path: &Path,
        exclusions: &Exclusions,
        linked: &mut HashMap<(u64, u64), Entry>,
    ) -> Result<Tree> {
        folder::check_depth(path.iter().count(), path)?;
        let mut children = BTreeMap::new();
        for name in shown.names()? {
            let (Some(child), path) = (self.child(&shown, &name)?, path.join(&name)) else { continue };
            let is_excluded = exclusions.excludes(&path);
            if !is_excluded || (child.kind() == EntryKind::Folder && exclusions.may_bring_back_below(&path)) {
                let tree = self.gather(child, &path, exclusions, linked)?;
                children.extend((!is_excluded || !tree.children.is_empty()).then_some((name, tree)));
            }
        }
        let entry = match &shown.on_disk {
            Some((_, stat)) if let Some(entry) = linked.get(&stat.identity) => entry.clone(),
            Some((_, stat)) if stat.links > 1 && stat.kind == FileType::RegularFile => {
                let mut entry = self.whole_entry(&shown)?;
                entry.details.inode = Some(linked.len() as u64);
                linked.entry(stat.identity).or_insert(entry).clone()
            }
            _ => self.whole_entry(&shown)?,
        };
        Ok(Tree { entry, children, is_implied: false })
    }

    /// Returns an entry with its attributes, and stores a file's content.
    pub(super) fn whole_entry(&mut self, shown: &Shown) -> Result<Entry> {
        let mut entry = shown.entry.clone();
        let Some((path, stat)) = &shown.on_disk else { return Ok(entry) };
        match disk::open(CWD, path.as_os_str(), *stat).at(path)? {
            Some((_, Opened::Folder(dir))) => entry.details.xattrs = self.owners.read_xattrs(dir.as_fd(), path)?.kept,
            Some((_, Opened::File(file))) => {
                self.spend(stat.allocated)?;
                entry.details.xattrs = self.owners.read_xattrs(file.as_fd(), path)?.kept;
                entry.node = Node::File(content::store(&mut self.batch, file, stat.size, path)?);
            }
            _ => {}
        }
        Ok(entry)
    }

    fn find(&self, root: &Root, path: &Path) -> Result<Option<Shown>> {
        Ok(root.find(&self.space, path)?.map(|shown| self.with_owner(shown)))
    }

    pub(super) fn child(&self, parent: &Shown, name: &OsStr) -> Result<Option<Shown>> {
        Ok(parent.child(&self.space, name)?.map(|shown| self.with_owner(shown)))
    }

    fn with_owner(&self, mut shown: Shown) -> Shown {
        if let Some((_, stat)) = &shown.on_disk {
            shown.entry.details.owner = self.owners.stored(stat);
        }
        shown
    }
}
