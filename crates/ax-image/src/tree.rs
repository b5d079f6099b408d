//! The file tree that an image's layers add up to. It is built in memory, where no path or link can lead to the host.

use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use crate::budget::Budget;
use crate::error::Cause;

const MAX_DEPTH: usize = 256;
const MAX_NAME_BYTES: usize = 255;
/// This is Linux's limit too.
const MAX_SYMLINKS: usize = 40;

#[derive(Clone, Copy)]
pub(crate) struct Attributes {
    pub(crate) mode: u32,
    pub(crate) mtime: i64,
}

impl Default for Attributes {
    /// Returns the attributes of a folder that no layer lists.
    fn default() -> Self {
        Self { mode: 0o755, mtime: 0 }
    }
}

#[derive(Default)]
pub(crate) struct Folder {
    pub(crate) attributes: Attributes,
    pub(crate) children: BTreeMap<OsString, Node>,
}

pub(crate) enum Node {
    Folder(Folder),
    Leaf(Leaf),
}

#[derive(Clone)]
pub(crate) enum Leaf {
    /// The number of a staged file. Hard links share one.
    File(u64),
    Symlink {
        target: Rc<Path>,
        mtime: i64,
    },
    /// A device or a pipe. It hides what lower layers had at its path, but is not created.
    Omitted,
}

/// The changes that one layer makes. Their paths are normalized.
#[derive(Default)]
pub(crate) struct Changes {
    pub(crate) whiteouts: Vec<Whiteout>,
    pub(crate) entries: Vec<(PathBuf, Change)>,
}

pub(crate) struct Whiteout {
    pub(crate) folder: PathBuf,
    /// The entry to hide, or `None` to hide everything in the folder.
    pub(crate) name: Option<OsString>,
}

pub(crate) enum Change {
    Folder(Attributes),
    Leaf(Leaf),
    HardLink(PathBuf),
}

impl Folder {
    pub(crate) fn apply(&mut self, changes: Changes, budget: &mut Budget) -> Result<(), Cause> {
        // Whiteouts apply only to lower layers, wherever they stand in their own, so they are applied before the
        // layer's entries.
        let Changes { mut whiteouts, entries } = changes;
        whiteouts.sort_by_key(|whiteout| whiteout.folder.iter().count());
        let listed: HashSet<&Path> = entries.iter().map(|(path, _)| path.as_path()).collect();
        for Whiteout { folder, name } in whiteouts {
            // If the layer replaces a link with a folder, a whiteout in that folder must not touch the link's target.
            let is_new = |path: &Path| listed.contains(path) && matches!(self.find(path), Some(Node::Leaf(_)));
            if folder.ancestors().any(is_new) {
                continue;
            }
            match (self.resolve(&folder).ok().and_then(|place| self.folder_mut(&place)), name) {
                (Some(folder), Some(name)) => _ = folder.children.remove(&name),
                (Some(folder), None) => folder.children.clear(),
                (None, _) => {}
            }
        }
        entries.into_iter().try_for_each(|(path, change)| self.put(&path, change, budget))
    }

    fn put(&mut self, path: &Path, change: Change, budget: &mut Budget) -> Result<(), Cause> {
        let bad = |why: &str| Cause::Damaged(format!("a layer's entry {path:?} {why}"));
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            // The root keeps its own attributes, so that it can always be entered and moved.
            return if matches!(change, Change::Folder(_)) { Ok(()) } else { Err(bad("would replace the root")) };
        };
        let node = match change {
            Change::Folder(attributes) => Node::Folder(Self { attributes, children: BTreeMap::new() }),
            Change::Leaf(leaf) => Node::Leaf(leaf),
            Change::HardLink(target) => match self.find(&target) {
                Some(Node::Leaf(leaf)) => Node::Leaf(leaf.clone()),
                _ => return Err(bad(&format!("is a hard link to {target:?}, which is not a file of the image"))),
            },
        };
        let place = self.resolve(parent).map_err(bad)?;
        if place.iter().map(OsString::as_os_str).chain([name]).any(|name| name.len() > MAX_NAME_BYTES) {
            return Err(bad("has a name that is too long"));
        }
        let mut folder = self;
        for component in place {
            if !folder.children.contains_key(&component) {
                budget.spend_entry(component.len())?;
            }
            folder = match folder.children.entry(component).or_insert_with(|| Node::Folder(Self::default())) {
                Node::Folder(inner) => inner,
                Node::Leaf(_) => return Err(bad("lies below a file")),
            };
        }
        match (folder.children.get_mut(name), node) {
            (Some(Node::Folder(old)), Node::Folder(new)) => old.attributes = new.attributes,
            (_, node) => _ = folder.children.insert(name.to_owned(), node),
        }
        Ok(())
    }

    /// Resolves every link in `path` as if this folder were `/`. The result need not exist.
    fn resolve(&self, path: &Path) -> Result<Vec<OsString>, &'static str> {
        let mut ahead: Vec<Component> = path.components().rev().collect();
        let mut trail: Vec<(&OsStr, Option<&Self>)> = Vec::new();
        let mut links = 0;
        while let Some(component) = ahead.pop() {
            match component {
                Component::RootDir => trail.clear(),
                Component::ParentDir => _ = trail.pop(),
                Component::Normal(name) => {
                    let here = trail.last().map_or(Some(self), |(_, folder)| *folder);
                    match here.and_then(|folder| folder.children.get(name)) {
                        Some(Node::Leaf(Leaf::Symlink { target, .. })) => {
                            links += 1;
                            ahead.extend(target.components().rev());
                        }
                        Some(Node::Folder(folder)) => trail.push((name, Some(folder))),
                        _ => trail.push((name, None)),
                    }
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
            if links > MAX_SYMLINKS {
                return Err("lies behind a loop of symbolic links");
            }
            if trail.len() > MAX_DEPTH {
                return Err("lies too many folders deep");
            }
        }
        Ok(trail.into_iter().map(|(name, _)| name.to_owned()).collect())
    }

    /// Returns the node at `path`. Links are followed, except in the last component.
    fn find(&self, path: &Path) -> Option<&Node> {
        let place = self.resolve(path.parent()?).ok()?;
        let folder = place.iter().try_fold(self, |folder, name| match folder.children.get(name)? {
            Node::Folder(inner) => Some(inner),
            Node::Leaf(_) => None,
        })?;
        folder.children.get(path.file_name()?)
    }

    fn folder_mut(&mut self, place: &[OsString]) -> Option<&mut Self> {
        place.iter().try_fold(self, |folder, name| match folder.children.get_mut(name)? {
            Node::Folder(inner) => Some(inner),
            Node::Leaf(_) => None,
        })
    }
}
