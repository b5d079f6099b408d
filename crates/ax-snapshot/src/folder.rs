//! Folders as objects: their encoding, and the checks that make an uploaded one safe to write out.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use ax_core::id::ObjectId;

use crate::content::Content;
use crate::error::{Error, Result, malformed};
use crate::object::{Fields, Kind, Sink, empty, length_bytes};

/// Bounds the stack and the descriptors of everything that recurses over a tree.
const MAX_DEPTH: u32 = 256;
pub(crate) const LIMITS: Totals = Totals { entries: 10_000_000, bytes: 1 << 40, listing: 1 << 30, depth: MAX_DEPTH };
pub(crate) const MAX_NAME: usize = 255;
const MAX_TARGET: usize = 4095;
/// A folder with more entries is cut into pages, so that changing one entry stores one page.
const SMALL_FOLDER: usize = 1024;
const FULL_PAGE: usize = 1 << 20;

const FOLDER: u8 = 0;
const WHOLE_FILE: u8 = 1;
const LISTED_FILE: u8 = 2;
const LINK: u8 = 3;

/// What a tree amounts to when it is written out.
///
/// Each reference to a folder declares its totals and reading checks them, so a few objects that repeat one another
/// cannot unfold into more than their root shows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    /// Files, folders and links.
    pub entries: u64,
    /// File contents, without holes.
    pub bytes: u64,
    /// The bytes of names, link targets and ids of extent lists.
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
        };
        self.entries = self.entries.saturating_add(below.entries).saturating_add(1);
        self.bytes = self.bytes.saturating_add(below.bytes);
        self.listing = self.listing.saturating_add(below.listing).saturating_add(name.len() as u64);
        self.depth = self.depth.max(below.depth.saturating_add(1));
    }

    pub(crate) fn within(&self, most: &Self) -> bool {
        self.entries <= most.entries
            && self.bytes <= most.bytes
            && self.listing <= most.listing
            && self.depth <= most.depth
    }

    pub(crate) fn of<'a>(entries: impl IntoIterator<Item = (&'a OsString, &'a Entry)>) -> Result<Self> {
        let mut totals = Self::default();
        entries.into_iter().for_each(|(name, entry)| totals.add(name, entry));
        if totals.within(&LIMITS) {
            return Ok(totals);
        }
        Err(Error::Limit(format!(
            "the tree is too large: a snapshot holds at most 10 million entries, 1 TiB of data, \
             1 GiB of names and {MAX_DEPTH} levels"
        )))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FolderRef {
    pub(crate) id: ObjectId,
    pub(crate) totals: Totals,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Node {
    Folder(FolderRef),
    File(Content),
    Link(PathBuf),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) mode: u32,
    pub(crate) mtime_ns: i64,
    pub(crate) node: Node,
}

impl Entry {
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

fn encode_entry(body: &mut Vec<u8>, name: &OsStr, entry: &Entry) {
    body.extend(length_bytes(name.len()));
    body.extend(name.as_bytes());
    body.extend(entry.mode.to_le_bytes());
    body.extend(entry.mtime_ns.to_le_bytes());
    match &entry.node {
        Node::Folder(FolderRef { id, totals }) => {
            body.push(FOLDER);
            body.extend(id.0);
            body.extend([totals.entries, totals.bytes, totals.listing].map(u64::to_le_bytes).as_flattened());
            body.extend(totals.depth.to_le_bytes());
        }
        Node::File(Content::Whole { size, chunk }) => {
            body.push(WHOLE_FILE);
            body.extend(size.to_le_bytes());
            body.extend(chunk.0);
        }
        Node::File(Content::Listed { size, data, lists }) => {
            body.push(LISTED_FILE);
            body.extend(size.to_le_bytes());
            body.extend(data.to_le_bytes());
            body.extend(length_bytes(32 * lists.len()));
            body.extend(lists.iter().flat_map(|id| id.0));
        }
        Node::Link(target) => {
            body.push(LINK);
            body.extend(length_bytes(target.as_os_str().len()));
            body.extend(target.as_os_str().as_bytes());
        }
    }
}

fn decode_entry(f: &mut Fields) -> Result<(OsString, Entry)> {
    let name = OsStr::from_bytes(f.counted()?);
    let (mode, mtime_ns) = (f.u32()?, f.u64()?.cast_signed());
    if !is_name(name) || mode > 0o7777 {
        return Err(malformed("an entry has a forbidden name or mode"));
    }
    let node = match f.u8()? {
        FOLDER => Node::Folder(FolderRef {
            id: f.id()?,
            totals: Totals { entries: f.u64()?, bytes: f.u64()?, listing: f.u64()?, depth: f.u32()? },
        }),
        WHOLE_FILE => Node::File(Content::Whole { size: f.u64()?, chunk: f.id()? }),
        LISTED_FILE => {
            let (size, data, lists) = (f.u64()?, f.u64()?, Fields(f.counted()?).all(Fields::id)?);
            if data > size || i64::try_from(size).is_err() {
                return Err(malformed("a file has an impossible size"));
            }
            Node::File(Content::Listed { size, data, lists })
        }
        LINK => {
            let target = f.counted()?;
            if !(1..=MAX_TARGET).contains(&target.len()) || target.contains(&0) {
                return Err(malformed("a link has an impossible target"));
            }
            Node::Link(OsStr::from_bytes(target).into())
        }
        _ => return Err(malformed("an entry's type is unknown")),
    };
    Ok((name.into(), Entry { mode, mtime_ns, node }))
}

pub(crate) fn decode_page(body: &[u8]) -> Result<Vec<(OsString, Entry)>> {
    let entries = Fields(body).all(decode_entry)?;
    if !entries.is_sorted_by(|a, b| a.0 < b.0) {
        return Err(malformed("its names repeat or are out of order"));
    }
    Ok(entries)
}

pub(crate) fn decode_pages(body: &[u8]) -> Result<Vec<ObjectId>> {
    let pages = Fields(body).all(Fields::id)?;
    if pages.len() < 2 || pages.contains(&empty()) {
        return Err(malformed("a large folder has too few pages or an empty one"));
    }
    Ok(pages)
}

pub(crate) fn page_references(body: &[u8]) -> Result<Vec<ObjectId>> {
    let entries = decode_page(body)?;
    Totals::of(entries.iter().map(|(name, entry)| (name, entry)))?;
    let mut ids = Vec::new();
    for (_, entry) in entries {
        match entry.node {
            Node::Folder(FolderRef { id, .. }) | Node::File(Content::Whole { chunk: id, .. }) => ids.push(id),
            Node::File(Content::Listed { lists, .. }) => ids.extend(lists),
            Node::Link(_) => {}
        }
    }
    Ok(ids)
}

pub(crate) fn store(sink: &mut impl Sink, folder: &Folder) -> Result<FolderRef> {
    let totals = Totals::of(folder)?;
    let (mut pages, mut body) = (Vec::new(), Vec::new());
    for (name, entry) in folder {
        if !is_name(name) {
            return Err(Error::Limit(format!("the name {name:?} is longer than {MAX_NAME} bytes; rename it")));
        }
        encode_entry(&mut body, name, entry);
        // Names decide where pages end, so an insertion leaves the other pages as they were.
        let boundary = folder.len() > SMALL_FOLDER && blake3::hash(name.as_bytes()).as_bytes()[0] == 0;
        if boundary || body.len() >= FULL_PAGE {
            pages.push(sink.add(Kind::Page, &body)?);
            body.clear();
        }
    }
    if !body.is_empty() {
        pages.push(sink.add(Kind::Page, &body)?);
    }
    let id = match pages[..] {
        [] => empty(),
        [only] => only,
        _ => sink.add(Kind::Pages, &pages.iter().flat_map(|id| id.0).collect::<Vec<_>>())?,
    };
    Ok(FolderRef { id, totals })
}
