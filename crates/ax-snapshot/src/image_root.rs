//! Reads the root of a sandbox without mounting it: an image's layers on disk, with a snapshot of changes on top.

mod excerpt;

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Component, Path, PathBuf};

use ax_core::id::SnapshotId;
use rustix::fs::CWD;

use crate::disk::{self, Opened, Stat};
use crate::error::{At, Error, Result};
use crate::folder::{self, Entry, Folder, Node};
use crate::overlay::{Merged, OPAQUE_MARKER, marks_removal};
use crate::tree::{FIXED_MTIME_NS, ROOT_MODE};
use crate::{Item, Space, content, load};

/// As many links as Linux follows in one path.
const MOST_LINKS: usize = 40;

/// Paths in it start at its root, with or without a slash.
#[derive(Clone)]
pub struct ImageRoot {
    pub space: Space,
    /// The lower folders of an overlay that shows the image, topmost first.
    pub layers: Vec<PathBuf>,
    pub changes: SnapshotId,
}

/// One folder, in the changes and in each layer that shows through.
struct Stack {
    mode: u32,
    mtime_ns: i64,
    changes: Folder,
    image: Merged,
}

enum Shown {
    Folder(Stack),
    /// A file or a link in the changes.
    Changed(Entry),
    /// A file of the image, and its path on disk.
    File(std::fs::File, Stat, PathBuf),
    Link(PathBuf, i64),
}

fn is_removal(entry: &Entry) -> bool {
    matches!(&entry.node, Node::Link(target) if marks_removal(target, entry.mtime_ns))
}

fn hides_image(changes: &Folder) -> bool {
    changes.get(OsStr::new(OPAQUE_MARKER)).is_some_and(is_removal)
}

fn names_of(path: &Path) -> Result<Vec<&OsStr>> {
    folder::names_in(path.strip_prefix("/").unwrap_or(path))
}

impl Stack {
    fn names(&self) -> Result<BTreeSet<OsString>> {
        Ok(self.image.names()?.into_iter().chain(self.changes.keys().cloned()).collect())
    }

    /// Returns what an overlay shows at `name`, unless that is a pipe, a socket or a device.
    fn get(&self, space: &Space, name: &OsStr) -> Result<Option<Shown>> {
        match self.changes.get(name) {
            Some(entry @ &Entry { mode, mtime_ns, node: Node::Folder(_), .. }) => {
                let changes = load::below(space, Some(entry))?;
                let below = if hides_image(&changes) { None } else { self.image.find(name)? };
                let image = below.map(|below| below.inner).unwrap_or_default();
                Ok(Some(Shown::Folder(Self { mode, mtime_ns, changes, image })))
            }
            Some(entry) => Ok((!is_removal(entry) && entry.node != Node::Pipe).then(|| Shown::Changed(entry.clone()))),
            None => {
                let Some(found) = self.image.find(name)? else { return Ok(None) };
                let Stat { mode, mtime_ns, .. } = found.stat;
                Ok(match disk::open(CWD, found.path.as_os_str(), found.stat).at(&found.path)? {
                    Some((_, Opened::Folder(_))) => {
                        Some(Shown::Folder(Self { mode, mtime_ns, changes: Folder::new(), image: found.inner }))
                    }
                    Some((stat, Opened::File(file))) => Some(Shown::File(file, stat, found.path)),
                    Some((_, Opened::Link(target))) => Some(Shown::Link(target, mtime_ns)),
                    Some((_, Opened::Special)) | None => None,
                })
            }
        }
    }
}

impl Shown {
    fn item(&self, path: PathBuf) -> Item {
        match self {
            Self::Folder(Stack { mode, mtime_ns, .. }) => Item::Folder { path, mode: *mode, mtime_ns: *mtime_ns },
            Self::Changed(Entry { mode, mtime_ns, node: Node::File(content), .. }) => {
                Item::File { path, mode: *mode, mtime_ns: *mtime_ns, size: content.size() }
            }
            Self::File(_, stat, _) => Item::File { path, mode: stat.mode, mtime_ns: stat.mtime_ns, size: stat.size },
            Self::Changed(Entry { mtime_ns, .. }) | Self::Link(_, mtime_ns) => {
                Item::Link { path, target: self.target().cloned().unwrap_or_default(), mtime_ns: *mtime_ns }
            }
        }
    }

    fn target(&self) -> Option<&PathBuf> {
        match self {
            Self::Changed(Entry { node: Node::Link(target), .. }) | Self::Link(target, _) => Some(target),
            _ => None,
        }
    }
}

impl ImageRoot {
    /// Returns whether `path` is a file or a link that the changes hold, so that it can be read without the image.
    pub fn has_own_file(&self, path: &Path) -> Result<bool> {
        Ok(matches!(self.find(path)?, Some(Shown::Changed(_))))
    }

    /// Returns the absolute `path` without links, as the sandbox would resolve it. It follows no link at or below one
    /// of `mounts`, nor one at the end unless `follows_last` is set.
    pub fn resolve(&self, path: &Path, follows_last: bool, mounts: &[PathBuf]) -> Result<PathBuf> {
        let (mut resolved, mut rest, mut links) = (PathBuf::from("/"), path.to_owned(), 0);
        loop {
            let mut parts = rest.components();
            match parts.next() {
                None => return Ok(resolved),
                Some(Component::ParentDir) => drop(resolved.pop()),
                Some(Component::CurDir) => {}
                Some(part) => resolved.push(part),
            }
            rest = parts.as_path().into();
            let stays = mounts.iter().any(|it| resolved.starts_with(it)) || (rest == Path::new("") && !follows_last);
            if !stays && let Some(target) = self.find(&resolved)?.as_ref().and_then(Shown::target) {
                links += 1;
                if links > MOST_LINKS {
                    return Err(Error::Invalid(format!("{path:?} leads through too many links")));
                }
                resolved.pop();
                rest = target.components().chain(rest.components()).collect();
            }
        }
    }

    /// As [`Space::walk`]. It leaves out what lies below the absolute paths `mounts`.
    pub fn walk(&self, path: &Path, mounts: &[PathBuf], mut visit: impl FnMut(Item) -> io::Result<()>) -> Result<()> {
        let found = self.find(path)?.ok_or_else(|| Error::NotFound(path.into()))?;
        let mounts: Vec<_> = mounts.iter().filter_map(|mount| mount.strip_prefix(path).ok()).collect();
        self.visit(found, Path::new(""), &mounts, &mut |item| visit(item).map_err(Error::Visit))
    }

    /// As [`Space::list`].
    pub fn list(&self, path: &Path) -> Result<Vec<Item>> {
        let Some(Shown::Folder(folder)) = self.find(path)? else { return Err(Error::NotFound(path.into())) };
        let item = |name: OsString| Ok(folder.get(&self.space, &name)?.map(|shown| shown.item(name.into())));
        folder.names()?.into_iter().map(item).filter_map(Result::transpose).collect()
    }

    fn find(&self, path: &Path) -> Result<Option<Shown>> {
        let (image, changes) = (Merged(self.layers.clone()), load::root(&self.space, self.changes)?);
        let mut found = Some(Shown::Folder(Stack { mode: ROOT_MODE, mtime_ns: FIXED_MTIME_NS, changes, image }));
        for name in names_of(path)? {
            found = if let Some(Shown::Folder(folder)) = found { folder.get(&self.space, name)? } else { None };
        }
        Ok(found)
    }

    fn visit(
        &self,
        shown: Shown,
        path: &Path,
        mounts: &[&Path],
        visit: &mut dyn FnMut(Item) -> Result<()>,
    ) -> Result<()> {
        folder::check_depth(path.iter().count(), path)?;
        visit(shown.item(path.into()))?;
        match shown {
            Shown::Folder(folder) => {
                for name in folder.names()? {
                    let path = path.join(&name);
                    if !mounts.contains(&path.as_path())
                        && let Some(shown) = folder.get(&self.space, &name)?
                    {
                        self.visit(shown, &path, mounts, visit)?;
                    }
                }
                Ok(())
            }
            Shown::Changed(Entry { node: Node::File(content), .. }) => {
                load::content(&self.space, &content, |offset, bytes| visit(Item::Data { offset, bytes }))
            }
            Shown::File(file, stat, path) => content::split(file, stat.size, &path, |offset, bytes| {
                visit(Item::Data { offset, bytes: bytes.into() })
            })
            .map(drop),
            Shown::Changed(_) | Shown::Link(..) => Ok(()),
        }
    }
}
