//! Files on their way into a root.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::hash::{Hash, Hasher};
use std::path::Path;

use ax_core::owner::{Ids, ROOT_IDS};

use crate::error::{Error, Result};
use crate::folder::{self, Entry, FolderRef, Node};
use crate::tree::{FIXED_MTIME_NS, ROOT_MODE};

/// A file, a link, a pipe, or a folder with all that it holds.
#[derive(Debug, Clone)]
pub struct Tree {
    pub(super) entry: Entry,
    pub(super) children: BTreeMap<OsString, Tree>,
    /// A folder that is only the way to other entries. If it exists already, it keeps its mode and its owner.
    pub(super) is_implied: bool,
}

struct Digest(blake3::Hasher);

impl Hasher for Digest {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        let hash = self.0.finalize();
        u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
    }
}

impl Tree {
    pub(super) fn of(entry: Entry) -> Self {
        Self { entry, children: BTreeMap::new(), is_implied: false }
    }

    /// An empty folder that changes nothing where there is one already.
    pub fn folder(owner: Ids) -> Self {
        let mut folder = Self::of(Entry::new(ROOT_MODE, FIXED_MTIME_NS, Node::Folder(FolderRef::empty())));
        folder.set_owner(owner);
        Self { is_implied: true, ..folder }
    }

    pub fn is_folder(&self) -> bool {
        self.entry.folder().is_some()
    }

    /// Returns what this folder holds, in a [`Self::folder`].
    #[must_use]
    pub fn contents(self, owner: Ids) -> Self {
        Self { children: self.children, ..Self::folder(owner) }
    }

    /// Adds `tree` at `path`, which may be empty. Folders are merged, and those on the way belong to `owner`.
    pub fn add(&mut self, path: &Path, tree: Self, owner: Ids) -> Result<()> {
        let mut place = self;
        for name in folder::names_in(path.strip_prefix("/").unwrap_or(path))? {
            if !place.is_folder() {
                return Err(Error::Invalid(format!("{} lies below something that is not a folder", path.display())));
            }
            place = place.children.entry(name.into()).or_insert_with(|| Self::folder(owner));
        }
        place.merge(tree);
        Ok(())
    }

    fn merge(&mut self, other: Self) {
        if !self.is_folder() || !other.is_folder() {
            return *self = other;
        }
        if !other.is_implied {
            (self.entry, self.is_implied) = (other.entry, false);
        }
        for (name, tree) in other.children {
            match self.children.get_mut(&name) {
                Some(own) => own.merge(tree),
                None => drop(self.children.insert(name, tree)),
            }
        }
    }

    pub fn set_owner(&mut self, owner: Ids) {
        self.each(&mut |entry| entry.details.owner = Some(owner).filter(|owner| *owner != ROOT_IDS));
    }

    /// Gives each entry but links the mode that `change` makes of its own, and of whether it is a folder.
    pub fn change_modes(&mut self, change: impl Fn(u32, bool) -> u32) {
        self.each(&mut |entry| {
            if !matches!(entry.node, Node::Link(_)) {
                entry.mode = change(entry.mode, entry.folder().is_some()) & 0o7777;
            }
        });
    }

    /// Returns a hash of all but the times.
    pub fn digest(&self) -> String {
        let mut digest = Digest(blake3::Hasher::new());
        self.hash_into(&mut digest, &mut HashMap::new());
        digest.0.finalize().to_string()
    }

    fn hash_into<'a>(&'a self, digest: &mut Digest, groups: &mut HashMap<&'a Entry, usize>) {
        let Entry { mode, node, details, .. } = &self.entry;
        let count = groups.len();
        let group = details.inode.map(|_| *groups.entry(&self.entry).or_insert(count));
        let node = Some(node).filter(|_| !self.is_folder());
        (mode, node, details.owner, &details.xattrs, group, self.is_implied, self.children.len()).hash(digest);
        for (name, child) in &self.children {
            name.hash(digest);
            child.hash_into(digest, groups);
        }
    }

    /// Numbers the groups of hard links anew, so that a copy is not linked to its original or to another copy.
    pub(super) fn renumber(&mut self, salt: &impl Hash) {
        let mut groups = HashMap::new();
        self.each(&mut |entry| {
            if entry.details.inode.is_some() {
                let (count, mut digest) = (groups.len(), Digest(blake3::Hasher::new()));
                (salt, *groups.entry(entry.clone()).or_insert(count)).hash(&mut digest);
                entry.details.inode = Some(digest.finish());
            }
        });
    }

    pub(super) fn get_mut(&mut self, path: &Path) -> Option<&mut Self> {
        path.iter().try_fold(self, |tree, name| tree.children.get_mut(name))
    }

    fn each(&mut self, change: &mut impl FnMut(&mut Entry)) {
        change(&mut self.entry);
        self.children.values_mut().for_each(|child| child.each(change));
    }
}
