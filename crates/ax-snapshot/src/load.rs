//! Reads folders and file contents from a space, and checks them against what their entries declare.

use std::ffi::OsString;

use ax_core::id::{ObjectId, SnapshotId};

use crate::content::{Content, DISK_BLOCK, decode_extents};
use crate::error::{Error, Result, malformed};
use crate::folder::{Entry, Folder, FolderRef, LIMITS, Totals, decode_page, decode_pages};
use crate::object::{Kind, Object};
use crate::space::Space;

pub(crate) fn root(space: &Space, id: SnapshotId) -> Result<Folder> {
    // The caller may build on this snapshot, so a collection under way has to keep it.
    space.liveness.reserve(id);
    load_within(space, id, &LIMITS).map(|(folder, _)| folder)
}

pub(crate) fn folder(space: &Space, reference: &FolderRef) -> Result<Folder> {
    let (folder, totals) = load_within(space, reference.id, &reference.totals)?;
    if totals == reference.totals { Ok(folder) } else { Err(malformed("a folder holds less than it declares")) }
}

/// Returns the contents of `entry` if it is a folder, and otherwise nothing.
pub(crate) fn below(space: &Space, entry: Option<&Entry>) -> Result<Folder> {
    entry.and_then(Entry::folder).map_or_else(|| Ok(Folder::new()), |reference| folder(space, reference))
}

fn load_within(space: &Space, id: ObjectId, most: &Totals) -> Result<(Folder, Totals)> {
    let (mut entries, mut totals) = (Vec::<(OsString, Entry)>::new(), Totals::default());
    let mut append = |body: &[u8]| {
        let page = decode_page(body)?;
        if entries.last().zip(page.first()).is_some_and(|(last, first)| last.0 >= first.0) {
            return Err(malformed("its names repeat or are out of order"));
        }
        page.iter().for_each(|(name, entry)| totals.add(name, entry));
        entries.extend(page);
        if totals.within(most) { Ok(()) } else { Err(malformed("a folder holds more than it declares or may")) }
    };
    match space.read(id)?.0 {
        Object { kind: Kind::Page, body } => append(&body)?,
        Object { kind: Kind::Pages, body } => {
            decode_pages(&body)?.into_iter().try_for_each(|page| append(&space.body(page, Kind::Page)?))?;
        }
        _ => return Err(Error::Invalid(format!("snapshot object {id} is not a folder"))),
    }
    Ok((entries.into_iter().collect(), totals))
}

/// Passes each chunk to `emit` with its offset, in order, holding the file to what its entry declares.
pub(crate) fn content(
    space: &Space,
    content: &Content,
    mut emit: impl FnMut(u64, Vec<u8>) -> Result<()>,
) -> Result<()> {
    let chunk = |id, length: u64| match space.body(id, Kind::Chunk)? {
        bytes if bytes.len() as u64 == length => Ok(bytes),
        _ => Err(malformed("a chunk does not have its declared length")),
    };
    let (size, data, lists) = match content {
        Content::Whole { size, chunk: id } => return emit(0, chunk(*id, *size)?),
        Content::Listed { size, data, lists } => (*size, *data, lists),
    };
    let (mut end, mut seen, mut count) = (0, 0, 0);
    for list in lists {
        for extent in decode_extents(&space.body(*list, Kind::Extents)?)? {
            let (overlaps, length) = (extent.offset < end, extent.length as u64);
            end = extent.offset.saturating_add(length);
            seen += length;
            count += 1;
            // Scattered tiny extents would take far more disk than `data` admits to.
            if overlaps || end > size || seen > data || count > data / DISK_BLOCK as u64 + 2 {
                return Err(malformed("the extents of a file overlap or exceed what it declares"));
            }
            emit(extent.offset, chunk(extent.chunk, length)?)?;
        }
    }
    if seen == data { Ok(()) } else { Err(malformed("a file has less data than it declares")) }
}
