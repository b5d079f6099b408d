//! The bytes of a folder's objects.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use ax_core::id::ObjectId;

use super::{Details, Entry, FolderRef, ITSELF, Node, Totals, is_name};
use crate::content::Content;
use crate::error::{Result, malformed};
use crate::object::{Fields, Kind, Object, empty, length_bytes};
use crate::xattr::Xattrs;

const MAX_TARGET: usize = 4095;
const MAX_HEIGHT: u8 = 16;

const FOLDER: u8 = 0;
const WHOLE_FILE: u8 = 1;
const LISTED_FILE: u8 = 2;
const LINK: u8 = 3;
const PIPE: u8 = 4;
/// The upper bits of an entry's type say which fields follow those of the type.
const TYPE: u8 = 0x0f;
const HAS_OWNER: u8 = 0x10;
const HAS_INODE: u8 = 0x20;
const HAS_XATTRS: u8 = 0x40;
const HAS_LINKED: u8 = 0x80;

/// One object of a folder.
pub(crate) enum Part {
    Page(Vec<(OsString, Entry)>),
    /// The rows name pages if `height` is 1, and otherwise indexes of one less.
    Index {
        height: u8,
        rows: Vec<Row>,
    },
}

/// What an index says of one of its parts.
#[derive(Clone, PartialEq)]
pub(crate) struct Row {
    pub(crate) last: OsString,
    pub(crate) id: ObjectId,
    /// The number of the folder's own entries in the part.
    pub(crate) count: u64,
    pub(crate) totals: Totals,
}

impl Part {
    pub(crate) fn decode(object: &Object) -> Result<Self> {
        let mut fields = Fields(&object.body);
        let (part, is_sorted) = if object.kind == Kind::Index {
            let (height, rows) = (fields.u8()?, fields.all(decode_row)?);
            if !(1..=MAX_HEIGHT).contains(&height) || rows.is_empty() {
                return Err(malformed("an index is empty or has an impossible height"));
            }
            let is_sorted = rows.is_sorted_by(|a, b| a.last < b.last);
            (Self::Index { height, rows }, is_sorted)
        } else {
            let entries = fields.all(|fields| decode_entry(fields, object.kind == Kind::DetailedPage))?;
            let is_sorted = entries.is_sorted_by(|a, b| a.0 < b.0);
            (Self::Page(entries), is_sorted)
        };
        if is_sorted { Ok(part) } else { Err(malformed("its names repeat or are out of order")) }
    }

    pub(crate) fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        match self {
            Self::Page(entries) => entries.iter().for_each(|(name, entry)| totals.add(name, entry)),
            Self::Index { rows, .. } => rows.iter().for_each(|row| totals.join(&row.totals)),
        }
        totals
    }

    /// Returns the row that names this part, which is stored as `id`.
    pub(crate) fn row(&self, id: ObjectId) -> Row {
        let (last, count) = match self {
            Self::Page(entries) => (entries.last().map(|(name, _)| name), entries.len() as u64),
            Self::Index { rows, .. } => {
                (rows.last().map(|row| &row.last), rows.iter().map(|row| row.count).fold(0, u64::saturating_add))
            }
        };
        Row { last: last.cloned().unwrap_or_default(), id, count, totals: self.totals() }
    }

    /// Fails unless this is the part that `row` describes in an index of `height`.
    pub(crate) fn check(&self, height: u8, row: &Row) -> Result<()> {
        let own_height = if let Self::Index { height, .. } = self { *height } else { 0 };
        if own_height + 1 == height && self.row(row.id) == *row {
            return Ok(());
        }
        Err(malformed("a part of a folder is not what its index declares"))
    }

    /// Checks the part's totals, and returns the objects that it refers to.
    pub(crate) fn references(self) -> Result<Vec<ObjectId>> {
        self.totals().checked()?;
        let entries = match self {
            Self::Page(entries) => entries,
            Self::Index { rows, .. } => return Ok(rows.iter().map(|row| row.id).collect()),
        };
        let mut ids = Vec::new();
        for (_, entry) in entries {
            match entry.node {
                Node::Folder(FolderRef { id, .. }) | Node::File(Content::Whole { chunk: id, .. }) => ids.push(id),
                Node::File(Content::Listed { lists, .. }) => ids.extend(lists),
                Node::Link(_) | Node::Pipe => {}
            }
        }
        Ok(ids)
    }
}

fn encode_counted(body: &mut Vec<u8>, bytes: &[u8]) {
    body.extend(length_bytes(bytes.len()));
    body.extend(bytes);
}

/// Encodes all but `linked`, which version 1 lacks.
fn encode_totals(body: &mut Vec<u8>, totals: &Totals) {
    body.extend([totals.entries, totals.bytes, totals.listing].map(u64::to_le_bytes).as_flattened());
    body.extend(totals.depth.to_le_bytes());
}

fn decode_totals(f: &mut Fields, has_linked: bool) -> Result<Totals> {
    let (entries, bytes, listing, depth) = (f.u64()?, f.u64()?, f.u64()?, f.u32()?);
    Ok(Totals { entries, bytes, listing, depth, linked: if has_linked { f.u64()? } else { 0 } })
}

pub(super) fn encode_index(height: u8, rows: &[Row]) -> Vec<u8> {
    let mut body = vec![height];
    for row in rows {
        encode_counted(&mut body, row.last.as_bytes());
        body.extend(row.id.0);
        body.extend(row.count.to_le_bytes());
        encode_totals(&mut body, &row.totals);
        body.extend(row.totals.linked.to_le_bytes());
    }
    body
}

fn decode_row(f: &mut Fields) -> Result<Row> {
    let last = OsStr::from_bytes(f.counted()?).to_owned();
    let row = Row { last, id: f.id()?, count: f.u64()?, totals: decode_totals(f, true)? };
    if row.count == 0 { Err(malformed("an index names an empty part")) } else { Ok(row) }
}

/// Returns whether the entry needs a [`Kind::DetailedPage`].
pub(super) fn encode_entry(body: &mut Vec<u8>, name: &OsStr, entry: &Entry) -> bool {
    encode_counted(body, name.as_bytes());
    body.extend(entry.mode.to_le_bytes());
    body.extend(entry.mtime_ns.to_le_bytes());
    let type_at = body.len();
    match &entry.node {
        Node::Folder(FolderRef { id, totals }) => {
            body.push(FOLDER);
            body.extend(id.0);
            encode_totals(body, totals);
            if totals.linked > 0 {
                body[type_at] |= HAS_LINKED;
                body.extend(totals.linked.to_le_bytes());
            }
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
            encode_counted(body, target.as_os_str().as_bytes());
        }
        Node::Pipe => body.push(PIPE),
    }
    let Details { owner, inode, xattrs } = &entry.details;
    if let Some((uid, gid)) = owner {
        body[type_at] |= HAS_OWNER;
        body.extend([uid.to_le_bytes(), gid.to_le_bytes()].as_flattened());
    }
    if let Some(inode) = inode {
        body[type_at] |= HAS_INODE;
        body.extend(inode.to_le_bytes());
    }
    if xattrs.size() > 0 {
        body[type_at] |= HAS_XATTRS;
        encode_counted(body, xattrs.as_bytes());
    }
    body[type_at] > LINK || name == ITSELF
}

fn decode_entry(f: &mut Fields, is_detailed: bool) -> Result<(OsString, Entry)> {
    let name = OsStr::from_bytes(f.counted()?);
    let (mode, mtime_ns, flags) = (f.u32()?, f.u64()?.cast_signed(), f.u8()?);
    if !(is_name(name) || (is_detailed && name == ITSELF)) || mode > 0o7777 {
        return Err(malformed("an entry has a forbidden name or mode"));
    }
    let allowed = match flags & TYPE {
        _ if !is_detailed => LINK,
        FOLDER => HAS_OWNER | HAS_XATTRS | HAS_LINKED,
        WHOLE_FILE | LISTED_FILE => TYPE | HAS_OWNER | HAS_INODE | HAS_XATTRS,
        _ => TYPE | HAS_OWNER | HAS_INODE,
    };
    if flags & !allowed != 0 {
        return Err(malformed("an entry's type is unknown"));
    }
    let (node, has) = (decode_node(f, flags)?, |flag| flags & flag != 0);
    if name == ITSELF && node != Node::Folder(FolderRef::empty()) {
        return Err(malformed("the entry for a root itself is not an empty folder"));
    }
    let owner = if has(HAS_OWNER) { Some((f.u32()?, f.u32()?)) } else { None };
    let inode = has(HAS_INODE).then(|| f.u64()).transpose()?;
    let xattrs = if has(HAS_XATTRS) { Xattrs::decode(f.counted()?)? } else { Xattrs::default() };
    Ok((name.into(), Entry { mode, mtime_ns, node, details: Details { owner, inode, xattrs } }))
}

fn decode_node(f: &mut Fields, flags: u8) -> Result<Node> {
    Ok(match flags & TYPE {
        FOLDER => Node::Folder(FolderRef { id: f.id()?, totals: decode_totals(f, flags & HAS_LINKED != 0)? }),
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
        PIPE => Node::Pipe,
        _ => return Err(malformed("an entry's type is unknown")),
    })
}

/// Decodes a [`Kind::Pages`].
pub(crate) fn decode_page_list(body: &[u8]) -> Result<Vec<ObjectId>> {
    let pages = Fields(body).all(Fields::id)?;
    if pages.len() < 2 || pages.contains(&empty()) {
        return Err(malformed("a large folder has too few pages or an empty one"));
    }
    Ok(pages)
}
