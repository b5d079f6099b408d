//! The file tree that layers add up to. It is built in memory, where no path or link can lead to the host.

use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use ax_core::owner::{Ids, ROOT_IDS};

use crate::budget::Budget;
use crate::error::Cause;

pub(crate) const MAX_DEPTH: usize = 256;
pub(crate) const MAX_NAME_BYTES: usize = 255;
/// This is Linux's limit too.
const MAX_SYMLINKS: usize = 40;

#[derive(Clone, PartialEq)]
pub(crate) struct Attributes {
    pub(crate) mode: u32,
    pub(crate) mtime: i64,
    /// The ids inside the image.
    pub(crate) owner: Ids,
    pub(crate) xattrs: Vec<(OsString, Vec<u8>)>,
}

impl Default for Attributes {
    /// Returns the attributes of a folder that no layer lists.
    fn default() -> Self {
        Self { mode: 0o755, mtime: 0, owner: ROOT_IDS, xattrs: Vec::new() }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Folder {
    pub(crate) attributes: Attributes,
    pub(crate) children: BTreeMap<OsString, Node>,
    /// In one layer of an overlay: the folder hides what lower layers have in it.
    pub(crate) is_opaque: bool,
    /// In what an overlay shows: the folder has whiteouts and lies in one layer only, so Linux would list them.
    pub(crate) lists_whiteouts: bool,
}

#[derive(Clone)]
pub(crate) enum Node {
    Folder(Box<Folder>),
    Leaf(Leaf),
}

/// Names a file, a symbolic link or a pipe. Hard links share one id.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct FileId {
    /// Which of the image's distinct layers has it.
    pub(crate) layer: usize,
    pub(crate) number: u64,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Leaf {
    /// A regular file or a pipe.
    File(FileId),
    Symlink(FileId, Rc<Path>),
    /// Hides what lower layers have at its path. A device becomes one too, since no sandbox may have it.
    Whiteout,
}

impl Leaf {
    pub(crate) fn id(&self) -> Option<FileId> {
        match self {
            Self::File(id) | Self::Symlink(id, _) => Some(*id),
            Self::Whiteout => None,
        }
    }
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
    /// Applies a layer as if its archive were extracted into this tree.
    pub(crate) fn apply(&mut self, Changes { whiteouts, entries }: &Changes, budget: &Budget) -> Result<(), Cause> {
        // Whiteouts apply only to lower layers, wherever they stand in their own, so they are applied before the
        // layer's entries.
        let mut whiteouts = Vec::from_iter(whiteouts);
        whiteouts.sort_by_key(|whiteout| whiteout.folder.iter().count());
        let listed = entries.iter().filter(|_| !whiteouts.is_empty()).map(|(path, _)| path.as_path());
        let listed: HashSet<&Path> = listed.collect();
        for Whiteout { folder, name } in whiteouts {
            // If the layer replaces a link with a folder, a whiteout in that folder must not touch the link's target.
            let is_new = |path: &Path| listed.contains(path) && matches!(self.find(path), Some(Node::Leaf(_)));
            if folder.ancestors().any(is_new) {
                continue;
            }
            match (self.resolve(folder).ok().and_then(|place| self.folder_mut(&place)), name) {
                (Some(folder), Some(name)) => _ = folder.children.remove(name),
                (Some(folder), None) => folder.children.clear(),
                (None, _) => {}
            }
        }
        entries.iter().try_for_each(|(path, change)| self.put(path, change, budget))
    }

    pub(crate) fn put(&mut self, path: &Path, change: &Change, budget: &Budget) -> Result<(), Cause> {
        let bad = |why: &str| Cause::Damaged(format!("a layer's entry {path:?} {why}"));
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            // The root keeps its own attributes, so that it can always be entered and moved.
            return if matches!(change, Change::Folder(_)) { Ok(()) } else { Err(bad("would replace the root")) };
        };
        let node = match change {
            Change::Folder(attributes) => {
                Node::Folder(Box::new(Self { attributes: attributes.clone(), ..Self::default() }))
            }
            Change::Leaf(leaf) => Node::Leaf(leaf.clone()),
            Change::HardLink(target) => match self.find(target) {
                Some(Node::Leaf(leaf)) => Node::Leaf(leaf.clone()),
                _ => return Err(bad(&format!("is a hard link to {target:?}, which is not a file of the image"))),
            },
        };
        let place = self.resolve(parent).map_err(bad)?;
        if place.iter().map(OsString::as_os_str).chain([name]).any(|name| name.len() > MAX_NAME_BYTES) {
            return Err(bad("has a name that is too long"));
        }
        let folder = self.make_folders(place, budget)?.ok_or_else(|| bad("lies below a file"))?;
        match (folder.children.get_mut(name), node) {
            (Some(Node::Folder(old)), Node::Folder(new)) => old.attributes = new.attributes,
            (_, node) => _ = folder.children.insert(name.to_owned(), node),
        }
        Ok(())
    }

    /// Returns the folder at `place`, and adds those that are missing. Returns `None` if something else is in the way.
    pub(crate) fn make_folders(&mut self, place: Vec<OsString>, budget: &Budget) -> Result<Option<&mut Self>, Cause> {
        let mut folder = self;
        for name in place {
            if !folder.children.contains_key(&name) {
                budget.spend_entry(name.len())?;
            }
            folder = match folder.children.entry(name).or_insert_with(|| Node::Folder(Box::default())) {
                Node::Folder(inner) => inner,
                Node::Leaf(_) => return Ok(None),
            };
        }
        Ok(Some(folder))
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
                        Some(Node::Leaf(Leaf::Symlink(_, target))) => {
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
            Node::Folder(inner) => Some(&**inner),
            Node::Leaf(_) => None,
        })?;
        folder.children.get(path.file_name()?)
    }

    fn folder_mut(&mut self, place: &[OsString]) -> Option<&mut Self> {
        place.iter().try_fold(self, |folder, name| match folder.children.get_mut(name)? {
            Node::Folder(inner) => Some(&mut **inner),
            Node::Leaf(_) => None,
        })
    }
}
