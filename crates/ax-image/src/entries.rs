//! Reads a layer's tar archive into the changes that it makes. No name from a layer touches the disk here.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tar::{Entry, EntryType, Header};

use crate::archive::normalize;
use crate::budget::Budget;
use crate::error::{Cause, unreadable};
use crate::skeleton;
use crate::staging::Staging;
use crate::tree::{Attributes, Change, Changes, FileId, Leaf, Whiteout};

/// The limit on an entry's long names and extended headers, which are held in memory.
const MAX_HEADER_BYTES: usize = 1 << 20;
const MAX_PATH_BYTES: usize = 4095;
const BLOCK: usize = 512;

/// Where a layer is unpacked to.
pub(crate) struct Destination<'a> {
    pub(crate) staging: &'a mut Staging,
    pub(crate) skeleton: &'a mut skeleton::Writer,
}

/// What the tar reader is reading now.
#[derive(Clone, Copy)]
enum Reading {
    /// Headers and padding.
    Headers,
    /// Content that the skeleton has to keep.
    Kept,
    /// Content that can be read back from its file.
    Unpacked,
}

/// Sees the bytes of the archive as the tar reader takes them.
struct Tap<'a> {
    reading: Reading,
    /// The bytes since the end of the last entry's content.
    headers: Vec<u8>,
    skeleton: Option<&'a mut skeleton::Writer>,
}

struct Tapped<'a, 'b, R>(R, &'a RefCell<Tap<'b>>);

impl<R: Read> Read for Tapped<'_, '_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let tap = &mut *self.1.borrow_mut();
        match (tap.reading, &mut tap.skeleton) {
            (Reading::Headers, _) if tap.headers.len() + count > MAX_HEADER_BYTES => {
                return Err(io::Error::other("it has over 1 MiB of headers or padding in a row"));
            }
            (Reading::Headers, _) => tap.headers.extend_from_slice(&buffer[..count]),
            (Reading::Kept, Some(skeleton)) => skeleton.literal(&buffer[..count])?,
            _ => {}
        }
        Ok(count)
    }
}

impl Tap<'_> {
    fn take_headers(&mut self) -> io::Result<Vec<u8>> {
        self.skeleton.iter_mut().try_for_each(|skeleton| skeleton.literal(&self.headers))?;
        self.reading = Reading::Kept;
        Ok(std::mem::take(&mut self.headers))
    }
}

/// Reads `source` to its end. Its files get ids of `layer`, and are written to `destination` if there is one.
pub(crate) fn read(
    source: impl Read,
    layer: usize,
    destination: Option<Destination>,
    budget: &Budget,
) -> Result<Changes, Cause> {
    let (staging, skeleton) = destination.map(|to| (to.staging, to.skeleton)).unzip();
    let tap = RefCell::new(Tap { reading: Reading::Headers, headers: Vec::new(), skeleton });
    let mut archive = tar::Archive::new(Tapped(source, &tap));
    let mut reader = LayerReader { tap: &tap, staging, budget, changes: Changes::default(), layer, files: 0 };
    for entry in archive.entries().map_err(unreadable)? {
        let mut entry = entry.map_err(unreadable)?;
        let headers = tap.borrow_mut().take_headers()?;
        // Headers count too, or a layer of nothing but headers could keep the server busy for hours.
        budget.spend_bytes(entry.size().saturating_add(headers.len() as u64))?;
        reader.add(&mut entry, &pax_records(&headers))?;
        io::copy(&mut entry, &mut io::sink()).map_err(unreadable)?;
        tap.borrow_mut().reading = Reading::Headers;
    }
    // The digests cover the padding after the last entry.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(unreadable)?;
    tap.borrow_mut().take_headers()?;
    Ok(reader.changes)
}

/// Returns the keys and values of the PAX header among an entry's headers. The tar crate's own parser splits records at
/// line breaks, which the value of an extended attribute may hold.
fn pax_records(headers: &[u8]) -> Vec<(&[u8], &[u8])> {
    let mut rest = &headers[headers.len() % BLOCK..];
    let mut text = loop {
        let Some((header, after)) = rest.split_at_checked(BLOCK) else { return Vec::new() };
        let header = Header::from_byte_slice(header);
        let size = header.entry_size().ok().and_then(|size| usize::try_from(size).ok());
        let Some(body) = size.and_then(|size| after.get(..size)) else { return Vec::new() };
        if header.entry_type().is_pax_local_extensions() {
            break body;
        }
        rest = after.get(body.len().next_multiple_of(BLOCK)..).unwrap_or_default();
    };
    let next = || {
        let digits = text.iter().position(|byte| *byte == b' ')?;
        let (record, after) = text.split_at_checked(number(&text[..digits])?)?;
        let record = record.get(digits + 1..)?.strip_suffix(b"\n")?;
        let equals = record.iter().position(|byte| *byte == b'=')?;
        text = after;
        Some((&record[..equals], &record[equals + 1..]))
    };
    std::iter::from_fn(next).collect()
}

fn number<T: std::str::FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

struct LayerReader<'a, 'b> {
    tap: &'a RefCell<Tap<'b>>,
    staging: Option<&'b mut Staging>,
    budget: &'a Budget,
    changes: Changes,
    layer: usize,
    files: u64,
}

impl LayerReader<'_, '_> {
    fn add(&mut self, entry: &mut Entry<impl Read>, pax: &[(&[u8], &[u8])]) -> Result<(), Cause> {
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            return self.budget.spend_entry(0);
        }
        let record = |key: &str| pax.iter().find(|(name, _)| *name == key.as_bytes()).map(|(_, value)| *value);
        let name = record("path").map_or_else(|| entry.path_bytes(), Into::into).into_owned();
        let link = record("linkpath").map_or_else(|| entry.link_name_bytes().unwrap_or_default(), Into::into);
        let link = link.into_owned();
        let xattrs = pax.iter().filter_map(|(key, value)| Some((key.strip_prefix(b"SCHILY.xattr.")?, *value)));
        let xattrs: Vec<_> = xattrs.map(|(name, value)| (OsStr::from_bytes(name).to_owned(), value.to_vec())).collect();
        let xattr_bytes: usize = xattrs.iter().map(|(name, value)| name.len() + value.len()).sum();
        self.budget.spend_entry(name.len() + link.len() + xattr_bytes)?;
        if [&name, &link].iter().any(|path| path.len() > MAX_PATH_BYTES || path.contains(&0)) {
            return Err(Cause::Damaged(format!("a layer has a name with a NUL or over {MAX_PATH_BYTES} bytes")));
        }
        let (path, link) = (normalize(OsStr::from_bytes(&name).as_ref()), Path::new(OsStr::from_bytes(&link)));
        let folder = path.parent().map(PathBuf::from).unwrap_or_default();
        // AUFS kept its own files in folders with such names.
        if folder.iter().any(|name| name.as_bytes().starts_with(b".wh.")) {
            return Ok(());
        }
        if let Some(hidden) = path.file_name().and_then(|name| name.as_bytes().strip_prefix(b".wh.")) {
            let name = (hidden != b".wh..opq").then(|| OsStr::from_bytes(hidden).to_owned());
            self.changes.whiteouts.push(Whiteout { folder, name });
            return Ok(());
        }
        if pax.iter().any(|(key, _)| key.starts_with(b"GNU.sparse.")) {
            return Err(Cause::Refused(format!("{path:?} is a PAX sparse file; build the layer without --sparse")));
        }
        let header = entry.header();
        // Some tools leave the owner's fields blank.
        let id = |key, field: io::Result<u64>| {
            record(key).and_then(number).or(field.ok()).map_or(0, |id| id.try_into().unwrap_or(u32::MAX))
        };
        let attributes = Attributes {
            mode: header.mode().map_err(unreadable)? & 0o7777,
            mtime: header.mtime().ok().and_then(|seconds| seconds.try_into().ok()).unwrap_or(0),
            owner: (id("uid", header.uid()), id("gid", header.gid())),
            xattrs,
        };
        self.files += 1;
        let id = FileId { layer: self.layer, number: self.files };
        let change = match kind {
            EntryType::Directory => Change::Folder(attributes),
            EntryType::Regular if name.ends_with(b"/") => Change::Folder(attributes),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                self.add_file(id.number, entry, &attributes)?;
                Change::Leaf(Leaf::File(id))
            }
            EntryType::Fifo => {
                self.staging.iter().try_for_each(|staging| staging.add_pipe(id.number, &attributes))?;
                Change::Leaf(Leaf::File(id))
            }
            EntryType::Symlink if !link.as_os_str().is_empty() => {
                self.staging.iter().try_for_each(|staging| staging.add_symlink(id.number, link, &attributes))?;
                Change::Leaf(Leaf::Symlink(id, link.into()))
            }
            EntryType::Link => Change::HardLink(normalize(link)),
            EntryType::Char | EntryType::Block => Change::Leaf(Leaf::Whiteout),
            _ => return Err(Cause::Damaged(format!("{path:?} in a layer is no kind of file that can be made"))),
        };
        self.changes.entries.push((path, change));
        Ok(())
    }

    fn add_file(&mut self, number: u64, entry: &mut Entry<impl Read>, attributes: &Attributes) -> Result<(), Cause> {
        let Some(staging) = &mut self.staging else { return Ok(()) };
        // A sparse file differs from its bytes in the archive, and a server that is not root could not read back a file
        // that is closed to its owner.
        if entry.header().entry_type() != EntryType::GNUSparse && attributes.mode & 0o400 != 0 {
            let tap = &mut *self.tap.borrow_mut();
            tap.skeleton.iter_mut().try_for_each(|skeleton| skeleton.file(number, entry.size()))?;
            tap.reading = Reading::Unpacked;
        }
        staging.add_file(number, entry, attributes)
    }
}
