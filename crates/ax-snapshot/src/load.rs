//! Reads folders and file contents from a space, and checks them against what their entries declare.

use std::ffi::{OsStr, OsString};

use ax_core::id::{ObjectId, SnapshotId};

use crate::content::{Content, DISK_BLOCK, decode_extents};
use crate::error::{Error, Result, malformed};
use crate::folder::{Entry, Folder, FolderRef, ITSELF, Part, Row, decode_page_list};
use crate::object::{Kind, Object};
use crate::space::Space;

/// Returns the entries of a snapshot's root.
pub(crate) fn root(space: &Space, id: SnapshotId) -> Result<Folder> {
    root_to_edit(space, id).map(without_itself)
}

/// Returns the entries of a snapshot's root with [`ITSELF`], for a caller that stores them again.
pub(crate) fn root_to_edit(space: &Space, id: SnapshotId) -> Result<Folder> {
    // The caller may build on this snapshot, so a collection under way has to keep it.
    space.liveness.reserve(id);
    let top = part(space, id)?;
    top.totals().checked()?;
    entries(space, top)
}

pub(crate) fn folder(space: &Space, reference: &FolderRef) -> Result<Folder> {
    let top = part(space, reference.id)?;
    if top.totals() != reference.totals {
        return Err(malformed("a folder does not hold what it declares"));
    }
    entries(space, top).map(without_itself)
}

/// Returns the contents of `entry` if it is a folder, and otherwise nothing.
pub(crate) fn below(space: &Space, entry: Option<&Entry>) -> Result<Folder> {
    entry.and_then(Entry::folder).map_or_else(|| Ok(Folder::new()), |reference| folder(space, reference))
}

fn without_itself(mut folder: Folder) -> Folder {
    folder.remove(OsStr::new(ITSELF));
    folder
}

/// Reads one object of a folder. A list of pages from version 1 is read whole, and returned as an index.
pub(crate) fn part(space: &Space, id: ObjectId) -> Result<Part> {
    let (object, _) = space.read(id)?;
    match object.kind {
        Kind::Page | Kind::DetailedPage | Kind::Index => Part::decode(&object),
        Kind::Pages => {
            let mut rows = Vec::<Row>::new();
            for id in decode_page_list(&object.body)? {
                let row = Part::decode(&Object { kind: Kind::Page, body: space.body(id, Kind::Page)? })?.row(id);
                if rows.last().is_some_and(|before| before.last >= row.last) {
                    return Err(out_of_order());
                }
                rows.push(row);
            }
            Ok(Part::Index { height: 1, rows })
        }
        Kind::Chunk | Kind::Extents => Err(Error::Invalid(format!("snapshot object {id} is not a folder"))),
    }
}

/// Reads the part that `row` names in an index of `height`.
pub(crate) fn part_of(space: &Space, height: u8, row: &Row) -> Result<Part> {
    part(space, row.id).and_then(|part| part.check(height, row).map(|()| part))
}

fn out_of_order() -> Error {
    malformed("its names repeat or are out of order")
}

fn entries(space: &Space, top: Part) -> Result<Folder> {
    fn gather(space: &Space, part: Part, entries: &mut Vec<(OsString, Entry)>) -> Result<()> {
        match part {
            Part::Page(page) if entries.last().zip(page.first()).is_some_and(|(last, first)| last.0 >= first.0) => {
                Err(out_of_order())
            }
            Part::Page(mut page) => {
                entries.append(&mut page);
                Ok(())
            }
            Part::Index { height, rows } => {
                rows.iter().try_for_each(|row| gather(space, part_of(space, height, row)?, entries))
            }
        }
    }
    let mut entries = Vec::new();
    gather(space, top, &mut entries)?;
    Ok(entries.into_iter().collect())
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
