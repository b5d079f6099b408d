//! What the folders of one overlay have in common, and lookups in the folders that lie below its upper one.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType};
use rustix::io::Errno;

use crate::disk::{self, Stat};
use crate::error::{At, Result};
use crate::folder::{Entry, Node};
use crate::{Owners, Space};

/// Marks a folder of an overlay's layer that hides the lower ones of its name.
pub(crate) const OPAQUE: &str = "user.overlay.opaque";

/// In a snapshot of changes, a link to this whose time is zero stands for a whiteout.
pub const REMOVED: &str = "/dev/null/removed";
/// Such a link with this name makes its folder opaque.
pub(crate) const OPAQUE_MARKER: &str = ".wh..wh..opq";

/// Returns whether a link in a snapshot of changes stands for a whiteout, and not for itself.
pub(crate) fn marks_removal(target: &Path, mtime_ns: i64) -> bool {
    mtime_ns == 0 && target == Path::new(REMOVED)
}

#[derive(Clone)]
pub struct Overlay {
    pub space: Space,
    pub owners: Owners,
    /// The layers of an image at the bottom, topmost first. An image is not in the store, so with one the overlay's
    /// snapshots hold only what differs from it, with [`REMOVED`] links.
    pub image: Option<Vec<PathBuf>>,
}

impl Overlay {
    /// An overlay whose snapshots hold all that it shows.
    pub fn without_image(space: &Space, owners: Owners) -> Self {
        Self { space: space.clone(), owners, image: None }
    }

    pub(crate) fn is_removal(&self, entry: &Entry) -> bool {
        self.image.is_some() && matches!(&entry.node, Node::Link(target) if marks_removal(target, entry.mtime_ns))
    }

    pub(crate) fn image_root(&self) -> Merged {
        Merged(self.image.clone().unwrap_or_default())
    }
}

/// The folders on disk that an overlay merges into one, topmost first. Nothing changes them, and no path in here leads
/// through a link.
#[derive(Default)]
pub(crate) struct Merged(pub(crate) Vec<PathBuf>);

/// An entry of a [`Merged`] folder.
pub(crate) struct Shown {
    pub(crate) path: PathBuf,
    pub(crate) stat: Stat,
    /// Empty unless the entry is a folder.
    pub(crate) inner: Merged,
}

impl Merged {
    pub(crate) fn is_absent(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn find(&self, name: &OsStr) -> Result<Option<Shown>> {
        let mut shown = None::<Shown>;
        for path in self.0.iter().map(|folder| folder.join(name)) {
            let Some(stat) = disk::stat(CWD, path.as_os_str()).at(&path)? else { continue };
            if stat.kind != FileType::Directory {
                let is_whiteout = stat.kind == FileType::CharacterDevice;
                return Ok(shown.or_else(|| (!is_whiteout).then(|| Shown { path, stat, inner: Self::default() })));
            }
            let top = shown.get_or_insert_with(|| Shown { path: path.clone(), stat, inner: Self::default() });
            top.inner.0.push(path.clone());
            if says_opaque(|value| rustix::fs::lgetxattr(&path, OPAQUE, value)).at(&path)? {
                break;
            }
        }
        Ok(shown)
    }

    /// Returns the folder at a relative path, which is absent if there is none.
    pub(crate) fn descend(self, path: &Path) -> Result<Self> {
        path.iter().try_fold(self, |folder, name| Ok(folder.find(name)?.map(|shown| shown.inner).unwrap_or_default()))
    }

    /// Returns the names in all the folders, with those that a whiteout hides.
    pub(crate) fn names(&self) -> Result<BTreeSet<OsString>> {
        let mut names = BTreeSet::new();
        for folder in &self.0 {
            names.extend(disk::open_root(folder).and_then(|dir| disk::list(&dir)).at(folder)?);
        }
        Ok(names)
    }
}

pub(crate) fn is_opaque(dir: &OwnedFd) -> rustix::io::Result<bool> {
    says_opaque(|value| rustix::fs::fgetxattr(dir, OPAQUE, value))
}

fn says_opaque(read: impl FnOnce(&mut [u8]) -> rustix::io::Result<usize>) -> rustix::io::Result<bool> {
    let mut value = [0; 1];
    match read(&mut value) {
        Err(Errno::NODATA | Errno::NOTSUP | Errno::RANGE) => Ok(false),
        result => result.map(|_| value == *b"y"),
    }
}
