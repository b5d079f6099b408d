//! Cuts a folder into pages, and builds a tree of indexes over them.
//!
//! The hash of a name decides whether a page ends after it, and how many indexes end with that page. So equal folders
//! get equal ids however they came about, and a change to one entry stores one page and the indexes above it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use super::encoding::{Part, Row, encode_entry, encode_index};
use super::{Entry, Folder, FolderRef, ITSELF, MAX_NAME, Totals, is_name};
use crate::error::{Error, Result};
use crate::object::{Kind, Sink};

/// A folder with no more entries than this is not cut by its names.
pub(crate) const SMALL_FOLDER: usize = 128;
/// A page has 2 to this power entries on average, and an index as many rows.
const FAN_OUT_BITS: u32 = 5;
/// These bound the parts of a folder whose names were chosen to end none.
const FULL_PAGE: usize = 1 << 20;
const FULL_INDEX: usize = 2048;

pub(crate) fn store(sink: &mut impl Sink, folder: &Folder) -> Result<FolderRef> {
    Totals::of(folder)?;
    let mut builder = Builder { is_small: folder.len() <= SMALL_FOLDER, ..Builder::default() };
    folder.iter().try_for_each(|(name, entry)| builder.push(sink, name, entry))?;
    builder.finish(sink)
}

/// Returns how many parts end after this name: its page, then the index above that, and so on.
fn parts_ended_by(name: &OsStr) -> usize {
    let [a, b, c, d, ..] = *blake3::hash(name.as_bytes()).as_bytes();
    (u32::from_le_bytes([a, b, c, d]).trailing_zeros() / FAN_OUT_BITS) as usize
}

/// Takes a folder's entries in the order of their names. The default builds a folder that is not small.
#[derive(Default)]
pub(crate) struct Builder {
    is_small: bool,
    page: Page,
    /// For each height, the finished parts that are in no index yet. A page has the height 0.
    parts: Vec<Vec<Row>>,
    /// How many parts end if anything more follows.
    ending: usize,
}

#[derive(Default)]
struct Page {
    body: Vec<u8>,
    is_detailed: bool,
    last: OsString,
    count: u64,
    totals: Totals,
}

impl Builder {
    pub(crate) fn push(&mut self, sink: &mut impl Sink, name: &OsStr, entry: &Entry) -> Result<()> {
        if !is_name(name) && name != ITSELF {
            return Err(Error::Limit(format!("the name {name:?} is longer than {MAX_NAME} bytes; rename it")));
        }
        self.end_parts(sink)?;
        let page = &mut self.page;
        page.is_detailed |= encode_entry(&mut page.body, name, entry);
        name.clone_into(&mut page.last);
        page.count += 1;
        page.totals.add(name, entry);
        let by_name = if self.is_small { 0 } else { parts_ended_by(name) };
        self.ending = by_name.max((page.body.len() >= FULL_PAGE).into());
        Ok(())
    }

    /// Adds a stored part of `height` as it is, if such a part would begin here. Returns whether it did.
    pub(crate) fn reuse(&mut self, sink: &mut impl Sink, height: usize, row: &Row) -> Result<bool> {
        self.end_parts(sink)?;
        if self.page.count > 0 || self.parts.iter().take(height).any(|rows| !rows.is_empty()) {
            return Ok(false);
        }
        self.add_part(sink, height, row.clone())?;
        self.ending = parts_ended_by(&row.last);
        Ok(true)
    }

    pub(crate) fn finish(mut self, sink: &mut impl Sink) -> Result<FolderRef> {
        let mut height = 0;
        loop {
            self.end_part(sink, height)?;
            let mut left = self.parts.iter().flatten();
            match (left.next(), left.next()) {
                (None, _) => return Ok(FolderRef::empty()),
                (Some(top), None) => return Ok(FolderRef { id: top.id, totals: top.totals.checked()? }),
                _ => height += 1,
            }
        }
    }

    fn end_parts(&mut self, sink: &mut impl Sink) -> Result<()> {
        (0..std::mem::take(&mut self.ending)).try_for_each(|height| self.end_part(sink, height))
    }

    /// Stores the unfinished part of `height`, unless it is empty.
    fn end_part(&mut self, sink: &mut impl Sink, height: usize) -> Result<()> {
        let row = if height == 0 {
            let Page { body, is_detailed, last, count, totals } = std::mem::take(&mut self.page);
            if count == 0 {
                return Ok(());
            }
            Row { last, id: sink.add(if is_detailed { Kind::DetailedPage } else { Kind::Page }, &body)?, count, totals }
        } else {
            let rows = self.parts.get_mut(height - 1).map(std::mem::take).unwrap_or_default();
            if rows.is_empty() {
                return Ok(());
            }
            let height = u8::try_from(height).unwrap_or(u8::MAX);
            let id = sink.add(Kind::Index, &encode_index(height, &rows))?;
            Part::Index { height, rows }.row(id)
        };
        self.add_part(sink, height, row)
    }

    fn add_part(&mut self, sink: &mut impl Sink, height: usize, row: Row) -> Result<()> {
        self.parts.resize_with(self.parts.len().max(height + 1), Vec::new);
        if self.parts[height].len() == FULL_INDEX {
            self.end_part(sink, height + 1)?;
        }
        self.parts[height].push(row);
        Ok(())
    }
}
