//! What a root shows, by the rules of an overlay.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};

use rustix::fs::FileType;

use super::{Root, is_removal};
use crate::content::Content;
use crate::disk::Stat;
use crate::error::{At, Error, Result};
use crate::folder::{self, Entry, Folder, FolderRef, Node};
use crate::overlay::{self, Merged, OPAQUE_MARKER};
use crate::tree::{FIXED_MTIME_NS, ROOT_MODE};
use crate::{Space, load};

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
    /// For one from a layer, a file's content and a folder's are left empty, and it has no details.
    pub(super) entry: Entry,
    /// Where it is on disk, if it is from a layer.
    pub(super) on_disk: Option<(PathBuf, Stat)>,
    /// For a folder, its stored entries, and the folders of layers that show through.
    pub(super) stored: Folder,
    pub(super) lowers: Merged,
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
    pub(super) fn names(&self) -> Result<BTreeSet<OsString>> {
        let mut names = self.lowers.names()?;
        names.extend(self.stored.keys().cloned());
        Ok(names)
    }

    pub(super) fn child(&self, space: &Space, name: &OsStr) -> Result<Option<Self>> {
        let stored = self.stored.get(name);
        if stored.is_some_and(is_removal) || !folder::is_name(name) {
            return Ok(None);
        }
        let is_covered = stored.is_some_and(|entry| entry.folder().is_none());
        let below = if is_covered { None } else { self.lowers.find(name)? };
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
                (Entry::new(stat.mode, stat.mtime_ns, node), Some((path.clone(), *stat)))
            }
        };
        let stored = load::below(space, stored)?;
        let is_opaque = stored.contains_key(OsStr::new(OPAQUE_MARKER));
        let lowers = below.filter(|_| !is_opaque).map(|below| below.inner).unwrap_or_default();
        Ok(Some(Self { entry, on_disk, stored, lowers }))
    }
}

impl Root {
    pub(super) fn top(&self, space: &Space) -> Result<Shown> {
        let entry = Entry::new(ROOT_MODE, FIXED_MTIME_NS, Node::Folder(FolderRef::empty()));
        Ok(Shown {
            entry,
            on_disk: None,
            stored: load::root(space, self.changes)?,
            lowers: Merged(self.layers.clone()),
        })
    }

    /// It follows no link.
    pub(super) fn find(&self, space: &Space, path: &Path) -> Result<Option<Shown>> {
        let mut shown = Some(self.top(space)?);
        for name in folder::names_in(path.strip_prefix("/").unwrap_or(path))? {
            shown = shown.map(|parent| parent.child(space, name)).transpose()?.flatten();
        }
        Ok(shown)
    }

    /// Follows each link in `path` for which `follows` holds. That gets the link's path, and whether nothing comes after it.
    pub(super) fn resolve(&self, space: &Space, path: &Path, follows: impl Fn(&Path, bool) -> bool) -> Result<PathBuf> {
        let parts = |path: &Path| Vec::from_iter(path.components().rev().map(|part| part.as_os_str().to_owned()));
        let (mut left, mut resolved, mut links) = (parts(path), PathBuf::from("/"), 0);
        let mut way = vec![Some(self.top(space)?)];
        while let Some(part) = left.pop() {
            match Path::new(&part).components().next() {
                Some(Component::RootDir) => {
                    way.truncate(1);
                    resolved = "/".into();
                }
                Some(Component::ParentDir) if resolved.pop() => drop(way.pop()),
                Some(Component::Normal(name)) => {
                    let parent = way.last().and_then(Option::as_ref);
                    let shown = parent.map(|parent| parent.child(space, name)).transpose()?.flatten();
                    match shown.as_ref().map(Shown::kind).filter(|_| follows(&resolved.join(name), left.is_empty())) {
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
}
