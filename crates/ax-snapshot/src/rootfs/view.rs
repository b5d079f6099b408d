//! What a root shows, by the rules of an overlay.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{CWD, FileType};

use super::{Root, RootEditor, Tree, is_removal};
use crate::content::{self, Content};
use crate::disk::{self, Opened, Stat};
use crate::error::{At, Error, Result};
use crate::folder::{self, Entry, Folder, FolderRef, Node};
use crate::overlay::{self, Merged, OPAQUE_MARKER};
use crate::tree::{FIXED_MTIME_NS, ROOT_MODE};
use crate::{Exclusions, Space, load};

const MOST_LINKS: usize = 40;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EntryKind {
    Folder,
    File,
    Link(PathBuf),
    Pipe,
}

/// An entry that a root shows.
pub(super) struct Shown {
    /// For one from a layer, a file's content and a folder's are left empty.
    pub(super) entry: Entry,
    /// Where it is on disk, if it is from a layer.
    on_disk: Option<(PathBuf, Stat)>,
    /// For a folder, its stored entries, and the folders of layers that show through.
    pub(super) stored: Folder,
    lowers: Merged,
}

impl Shown {
    pub(super) fn kind(&self) -> EntryKind {
        match &self.entry.node {
            Node::Folder(_) => EntryKind::Folder,
            Node::File(_) => EntryKind::File,
            Node::Link(target) => EntryKind::Link(target.clone()),
            Node::Pipe => EntryKind::Pipe,
        }
    }

    /// The names that it may have. Some may have been removed.
    fn names(&self) -> Result<BTreeSet<OsString>> {
        let mut names = self.lowers.names()?;
        names.extend(self.stored.keys().cloned());
        Ok(names)
    }
}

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
        let parts = |path: &Path| Vec::from_iter(path.components().rev().map(|part| part.as_os_str().to_owned()));
        let (mut left, mut resolved, mut links) = (parts(path), PathBuf::from("/"), 0);
        let mut way = vec![Some(self.top(root)?)];
        while let Some(part) = left.pop() {
            match Path::new(&part).components().next() {
                Some(Component::RootDir) => {
                    way.truncate(1);
                    resolved = "/".into();
                }
                Some(Component::ParentDir) if resolved.pop() => drop(way.pop()),
                Some(Component::Normal(name)) => {
                    let parent = way.last().and_then(Option::as_ref);
                    let shown = parent.map(|parent| self.child(parent, name)).transpose()?.flatten();
                    match shown.as_ref().map(Shown::kind) {
                        Some(EntryKind::Link(_)) if links == MOST_LINKS => {
                            return Err(Error::Invalid(format!("the links in {} lead in a circle", path.display())));
                        }
                        Some(EntryKind::Link(target)) => {
                            links += 1;
                            left.extend(parts(&target));
                        }
                        _ => {
                            resolved.push(name);
                            way.push(shown);
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(resolved)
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

    pub(super) fn top(&self, root: &Root) -> Result<Shown> {
        let entry = Entry::new(ROOT_MODE, FIXED_MTIME_NS, Node::Folder(FolderRef::empty()));
        Ok(Shown {
            entry,
            on_disk: None,
            stored: load::root(&self.space, root.changes)?,
            lowers: Merged(root.layers.clone()),
        })
    }

    fn find(&self, root: &Root, path: &Path) -> Result<Option<Shown>> {
        let mut shown = Some(self.top(root)?);
        for name in folder::names_in(path.strip_prefix("/").unwrap_or(path))? {
            shown = shown.map(|parent| self.child(&parent, name)).transpose()?.flatten();
        }
        Ok(shown)
    }

    pub(super) fn child(&self, parent: &Shown, name: &OsStr) -> Result<Option<Shown>> {
        let stored = parent.stored.get(name);
        if stored.is_some_and(is_removal) || !folder::is_name(name) {
            return Ok(None);
        }
        let is_covered = stored.is_some_and(|entry| entry.folder().is_none());
        let below = if is_covered { None } else { parent.lowers.find(name)? };
        let (entry, on_disk) = match (stored, &below) {
            (Some(entry), _) => (entry.clone(), None),
            (None, None) => return Ok(None),
            (None, Some(overlay::Shown { path, stat, .. })) => {
                let node = match stat.kind {
                    FileType::Directory => Node::Folder(FolderRef::empty()),
                    FileType::RegularFile => Node::File(Content::Listed { size: 0, data: 0, lists: Vec::new() }),
                    FileType::Symlink => Node::Link(path.read_link().at(path)?),
                    FileType::Fifo => Node::Pipe,
                    _ => return Ok(None),
                };
                let mut entry = Entry::new(stat.mode, stat.mtime_ns, node);
                entry.details.owner = self.owners.stored(stat);
                (entry, Some((path.clone(), *stat)))
            }
        };
        let stored = load::below(&self.space, stored)?;
        let is_opaque = stored.contains_key(OsStr::new(OPAQUE_MARKER));
        let lowers = below.filter(|_| !is_opaque).map(|below| below.inner).unwrap_or_default();
        Ok(Some(Shown { entry, on_disk, stored, lowers }))
    }
}
