//! Folders as they are stored: their entries, and the limits that make an uploaded one safe to write out.

mod builder;
mod encoding;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use ax_core::id::ObjectId;
use ax_core::owner::Ids;

pub(crate) use self::builder::{Builder, SMALL_FOLDER, store};
pub(crate) use self::encoding::{Part, Row, decode_page_list};
use crate::content::Content;
use crate::error::{Error, Result};
use crate::object::empty;
use crate::xattr::Xattrs;

/// Bounds the stack and the descriptors of everything that recurses over a tree.
const MAX_DEPTH: u32 = 256;
pub(crate) const LIMITS: Totals =
    Totals { entries: 10_000_000, bytes: 1 << 40, linked: 10_000_000, listing: 1 << 30, depth: MAX_DEPTH };
pub(crate) const MAX_NAME: usize = 255;
/// The name of the entry that holds the mode and details of a snapshot's root, where those are not the usual ones.
pub(crate) const ITSELF: &str = ".";

/// What a tree amounts to when it is written out.
///
/// Each reference to a folder declares its totals and reading checks them, so a few objects that repeat one another
/// cannot unfold into more than their root shows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Totals {
    /// Files, folders, links and pipes.
    pub entries: u64,
    /// File contents, without holes. A file counts once for each of its names.
    pub bytes: u64,
    /// The entries that are hard links.
    pub linked: u64,
    /// The bytes of names, link targets, extended attributes and ids of extent lists.
    listing: u64,
    depth: u32,
}

impl Totals {
    pub(crate) fn add(&mut self, name: &OsStr, entry: &Entry) {
        let none = Self::default();
        let below = match &entry.node {
            Node::Folder(folder) => folder.totals,
            Node::File(Content::Whole { size, .. }) => Self { bytes: *size, ..none },
            Node::File(Content::Listed { data, lists, .. }) => {
                Self { bytes: *data, listing: 32 * lists.len() as u64, ..none }
            }
            Node::Link(target) => Self { listing: target.as_os_str().len() as u64, ..none },
            Node::Pipe => none,
        };
        let (linked, listing) = (entry.details.inode.is_some().into(), name.len() + entry.details.xattrs.size());
        self.join(&below);
        self.join(&Self {
            entries: 1,
            bytes: 0,
            linked,
            listing: listing as u64,
            depth: below.depth.saturating_add(1),
        });
    }

    /// Adds the totals of another part of the same folder.
    pub(crate) fn join(&mut self, other: &Self) {
        self.entries = self.entries.saturating_add(other.entries);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.linked = self.linked.saturating_add(other.linked);
        self.listing = self.listing.saturating_add(other.listing);
        self.depth = self.depth.max(other.depth);
    }

    pub(crate) fn within(&self, most: &Self) -> bool {
        self.entries <= most.entries
            && self.bytes <= most.bytes
            && self.linked <= most.linked
            && self.listing <= most.listing
            && self.depth <= most.depth
    }

    pub(crate) fn of<'a>(entries: impl IntoIterator<Item = (&'a OsString, &'a Entry)>) -> Result<Self> {
        let mut totals = Self::default();
        entries.into_iter().for_each(|(name, entry)| totals.add(name, entry));
        totals.checked()
    }

    pub(crate) fn checked(self) -> Result<Self> {
        if self.within(&LIMITS) {
            return Ok(self);
        }
        Err(Error::Limit(format!(
            "the tree is too large: a snapshot holds at most 10 million entries, 1 TiB of data, \
             1 GiB of names and attributes, and {MAX_DEPTH} levels"
        )))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct FolderRef {
    pub(crate) id: ObjectId,
    pub(crate) totals: Totals,
}

impl FolderRef {
    pub(crate) fn empty() -> Self {
        Self { id: empty(), totals: Totals::default() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Node {
    Folder(FolderRef),
    File(Content),
    Link(PathBuf),
    Pipe,
}

/// What version 2 of the format adds to an entry.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Details {
    /// The ids inside the sandbox. None stands for the volume's default owner.
    pub(crate) owner: Option<Ids>,
    /// Entries that have this number and are equal in all else are hard links to one file.
    pub(crate) inode: Option<u64>,
    pub(crate) xattrs: Xattrs,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Entry {
    pub(crate) mode: u32,
    pub(crate) mtime_ns: i64,
    pub(crate) node: Node,
    pub(crate) details: Details,
}

impl Entry {
    pub(crate) fn new(mode: u32, mtime_ns: i64, node: Node) -> Self {
        Self { mode, mtime_ns, node, details: Details::default() }
    }

    /// Returns whether it is a hard link, or a folder with one anywhere below it.
    pub(crate) fn has_hard_links(&self) -> bool {
        self.details.inode.is_some() || self.folder().is_some_and(|folder| folder.totals.linked > 0)
    }

    pub(crate) fn folder(&self) -> Option<&FolderRef> {
        if let Node::Folder(folder) = &self.node { Some(folder) } else { None }
    }
}

pub(crate) type Folder = BTreeMap<OsString, Entry>;

pub(crate) fn is_name(name: &OsStr) -> bool {
    let bytes = name.as_bytes();
    !matches!(bytes, b"" | b"." | b"..") && bytes.len() <= MAX_NAME && !bytes.contains(&b'/') && !bytes.contains(&0)
}

/// Refuses an entry at `path` that lies `depth` levels below the root, if that is too many.
pub(crate) fn check_depth(depth: usize, path: &Path) -> Result<()> {
    if depth <= MAX_DEPTH as usize {
        return Ok(());
    }
    let start: PathBuf = path.iter().take(12).collect();
    Err(Error::Limit(format!("folders below {start:?} are nested more than {MAX_DEPTH} deep; flatten or remove them")))
}

/// Returns the names in a path that stays inside its tree.
pub(crate) fn names_in(path: &Path) -> Result<Vec<&OsStr>> {
    let names = path.components().filter(|part| *part != Component::CurDir).map(|part| match part {
        Component::Normal(name) if is_name(name) => Ok(name),
        _ => Err(Error::Invalid(format!(
            "{path:?} is not a valid path: it must be relative, without \"..\" and with names of at most 255 bytes"
        ))),
    });
    let names = names.collect::<Result<Vec<_>>>()?;
    check_depth(names.len(), path)?;
    Ok(names)
}
