//! Adds files to a root.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use ax_core::id::SnapshotId;
use ax_core::owner::ROOT_IDS;

use super::shown::{EntryKind, Shown};
use super::{Root, RootEditor, Tree};
use crate::content;
use crate::error::{Error, Result};
use crate::folder::{self, Entry, Folder, Node};
use crate::overlay::{OPAQUE_MARKER, REMOVED};
use crate::tree::FIXED_MTIME_NS;

/// The folders whose places have links, with those places.
type Detours = Vec<(PathBuf, Tree)>;

impl RootEditor {
    pub fn file(&mut self, bytes: &[u8], mode: u32) -> Result<Tree> {
        let content = content::store(&mut self.batch, bytes, bytes.len() as u64, Path::new("a text"))?;
        Ok(Tree::of(Entry::new(mode, FIXED_MTIME_NS, Node::File(content))))
    }

    /// Merges the folder `tree` into `/`, and returns the root's changes afterwards. A folder that meets a link goes
    /// where that leads, and anything else replaces a link.
    pub fn put(&mut self, root: &Root, mut tree: Tree) -> Result<SnapshotId> {
        tree.renumber(&root.changes);
        let (mut root, mut pending) = (root.clone(), vec![(PathBuf::from("/"), tree)]);
        while let Some((place, tree)) = pending.pop() {
            let mut whole = Tree::folder(ROOT_IDS);
            whole.add(&self.resolve(&root, &place)?, tree, ROOT_IDS)?;
            let merged = self.merge(root.top(&self.space)?, Path::new("/"), whole.children, &mut pending)?;
            root.changes = self.commit(&merged)?;
        }
        Ok(root.changes)
    }

    fn merge(
        &mut self,
        into: Shown,
        at: &Path,
        new: BTreeMap<OsString, Tree>,
        detours: &mut Detours,
    ) -> Result<Folder> {
        let mut merged = into.stored.clone();
        for (name, tree) in new {
            let (old, path) = (self.child(&into, &name)?, at.join(&name));
            let refuse = |why| Err(Error::Invalid(format!("{} {why}", path.display())));
            let entry = match (old.as_ref().map(Shown::kind), old, tree.is_folder()) {
                (Some(EntryKind::Folder), Some(old), true) => {
                    let entry = if tree.is_implied { self.whole_entry(&old)? } else { tree.entry };
                    let folder = self.merge(old, &path, tree.children, detours)?;
                    Entry { node: Node::Folder(folder::store(&mut self.batch, &folder)?), ..entry }
                }
                (Some(EntryKind::Folder), ..) => return refuse("is a folder, which a file cannot replace"),
                (Some(EntryKind::Link(_)), _, true) => {
                    detours.push((path, Tree { is_implied: true, ..tree }));
                    continue;
                }
                (Some(_), _, true) => return refuse("is not a folder"),
                // A new folder must not show what one that was removed had in the layers.
                _ => self.store(tree, merged.contains_key(&name))?,
            };
            merged.insert(name, entry);
        }
        Ok(merged)
    }

    fn store(&mut self, tree: Tree, is_opaque: bool) -> Result<Entry> {
        if !tree.is_folder() {
            return Ok(tree.entry);
        }
        let children = tree.children.into_iter().map(|(name, child)| Ok((name, self.store(child, false)?)));
        let mut folder = children.collect::<Result<Folder>>()?;
        folder.extend(is_opaque.then(|| (OPAQUE_MARKER.into(), Entry::new(0o777, 0, Node::Link(REMOVED.into())))));
        Ok(Entry { node: Node::Folder(folder::store(&mut self.batch, &folder)?), ..tree.entry })
    }
}
