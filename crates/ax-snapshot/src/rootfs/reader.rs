//! Copies files out of a root, as items.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use ax_core::id::SnapshotId;

use super::Root;
use super::shown::{EntryKind, Shown};
use crate::error::{At, Error, Result};
use crate::folder::{self, Entry, Node};
use crate::{Item, Space, content, load};

/// A [`Root`] with the space that holds its changes.
#[derive(Clone)]
pub struct ImageRoot {
    pub space: Space,
    /// Topmost first, as an overlay takes them.
    pub layers: Vec<PathBuf>,
    pub changes: SnapshotId,
}

/// Returns None for a pipe.
fn item(shown: &Shown, path: PathBuf) -> Option<Item> {
    let Entry { mode, mtime_ns, .. } = shown.entry;
    match &shown.entry.node {
        Node::Folder(_) => Some(Item::Folder { path, mode, mtime_ns }),
        Node::File(content) => {
            let size = shown.on_disk.as_ref().map_or(content.size(), |(_, stat)| stat.size);
            Some(Item::File { path, mode, mtime_ns, size })
        }
        Node::Link(target) => Some(Item::Link { path, target: target.clone(), mtime_ns }),
        Node::Pipe => None,
    }
}

impl ImageRoot {
    fn root(&self) -> Root {
        Root { layers: self.layers.clone(), changes: self.changes }
    }

    pub(super) fn find(&self, path: &Path) -> Result<Option<Shown>> {
        self.root().find(&self.space, path)
    }

    /// Returns whether `path` is a file or a link that the changes hold, so that it can be read without the image.
    pub fn has_own_file(&self, path: &Path) -> Result<bool> {
        Ok(self.find(path)?.is_some_and(|shown| shown.on_disk.is_none() && shown.kind() != EntryKind::Folder))
    }

    /// Returns `path` without links, as the sandbox would resolve it. It follows no link at or below one of `mounts`, nor
    /// one at the end unless `follows_last` is set.
    pub fn resolve(&self, path: &Path, follows_last: bool, mounts: &[PathBuf]) -> Result<PathBuf> {
        let follows =
            |link: &Path, is_last: bool| (follows_last || !is_last) && !mounts.iter().any(|it| link.starts_with(it));
        self.root().resolve(&self.space, path, follows)
    }

    /// As [`Space::walk`]. It leaves out `mounts`.
    pub fn walk(&self, path: &Path, mounts: &[PathBuf], mut visit: impl FnMut(Item) -> io::Result<()>) -> Result<()> {
        let found = self.find(path)?.ok_or_else(|| Error::NotFound(path.into()))?;
        if found.kind() == EntryKind::Pipe {
            return Err(Error::Invalid(format!("{path:?} is not a file, folder or link")));
        }
        let mounts: Vec<_> = mounts.iter().filter_map(|mount| mount.strip_prefix(path).ok()).collect();
        self.visit(&found, Path::new(""), &mounts, &mut |item| visit(item).map_err(Error::Visit))
    }

    /// As [`Space::list`].
    pub fn list(&self, path: &Path) -> Result<Vec<Item>> {
        let folder = self.find(path)?.filter(|shown| shown.kind() == EntryKind::Folder);
        let folder = folder.ok_or_else(|| Error::NotFound(path.into()))?;
        let item = |name: OsString| Ok(folder.child(&self.space, &name)?.and_then(|shown| item(&shown, name.into())));
        folder.names()?.into_iter().map(item).filter_map(Result::transpose).collect()
    }

    fn visit(
        &self,
        shown: &Shown,
        path: &Path,
        mounts: &[&Path],
        visit: &mut dyn FnMut(Item) -> Result<()>,
    ) -> Result<()> {
        folder::check_depth(path.iter().count(), path)?;
        item(shown, path.into()).map_or(Ok(()), &mut *visit)?;
        match (&shown.entry.node, &shown.on_disk) {
            (Node::File(_), Some((path, stat))) => {
                let emit = |offset, bytes: &[u8]| visit(Item::Data { offset, bytes: bytes.into() });
                content::split(File::open(path).at(path)?, stat.size, path, emit).map(drop)
            }
            (Node::File(content), None) => {
                load::content(&self.space, content, |offset, bytes| visit(Item::Data { offset, bytes }))
            }
            _ => shown.names()?.into_iter().try_for_each(|name| {
                let path = path.join(&name);
                let child = shown.child(&self.space, &name)?.filter(|_| !mounts.contains(&path.as_path()));
                child.map_or(Ok(()), |child| self.visit(&child, &path, mounts, visit))
            }),
        }
    }
}
