//! Reads and verifies one layer. File contents go to numbered files, so no name from a layer touches the disk here.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use tar::{Entry, EntryType};

use crate::archive::{Part, decompress, normalize};
use crate::digest::{Digest, Hashing};
use crate::error::Cause;
use crate::tree::{Attributes, Change, Changes, Leaf, Whiteout};
use crate::unpack::Staging;

/// The limit on an entry's long names and extended headers, which the tar reader holds in memory.
const LARGEST_HEADER: u64 = 1 << 20;
const LONGEST_PATH: usize = 4095;

pub(crate) struct Layer {
    pub(crate) content: Part,
    /// The digest of the content as it is stored, if the source gives one.
    pub(crate) digest: Option<Digest>,
    /// The digest of the decompressed content.
    pub(crate) diff_id: Digest,
}

/// How much more an image may unpack. The limits on entries and names bound the memory that its tree needs.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    pub(crate) bytes: u64,
    pub(crate) entries: u64,
    pub(crate) name_bytes: u64,
}

impl Budget {
    pub(crate) fn spend_bytes(&mut self, bytes: u64) -> Result<(), Cause> {
        let too_large = "it is larger than an image may be (64 GiB, or nine tenths of the free space); \
                         free some space or use a smaller image";
        self.bytes = self.bytes.checked_sub(bytes).ok_or_else(|| Cause::Refused(too_large.into()))?;
        Ok(())
    }

    pub(crate) fn spend_entry(&mut self, name_bytes: usize) -> Result<(), Cause> {
        let too_many = "it has more files than an image may (2 million, with 512 MiB of names); use a smaller image";
        let left = self.entries.checked_sub(1).zip(self.name_bytes.checked_sub(name_bytes as u64));
        (self.entries, self.name_bytes) = left.ok_or_else(|| Cause::Refused(too_many.into()))?;
        Ok(())
    }
}

/// A reader that fails once more than `allowance` bytes have been read.
struct Rationed<'a, R> {
    inner: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("it has over 1 MiB of headers or padding in a row"))?);
        Ok(count)
    }
}

pub(crate) fn unreadable(error: io::Error) -> Cause {
    Cause::Damaged(format!("a layer cannot be read: {error}"))
}

impl Layer {
    pub(crate) fn read(self, staging: &mut Staging, budget: &mut Budget) -> Result<Changes, Cause> {
        let mut stored = Hashing::new(self.content);
        let mut plain = Hashing::new(decompress(&mut stored).map_err(unreadable)?);
        let changes = read_tar(&mut plain, staging, budget)?;
        let diff_id = plain.finish();
        if let Some(digest) = self.digest {
            digest.verify(stored.finish(), "a layer")?;
        }
        self.diff_id.verify(diff_id, "a layer's content")?;
        Ok(changes)
    }
}

fn read_tar(source: impl Read, staging: &mut Staging, budget: &mut Budget) -> Result<Changes, Cause> {
    let allowance = Cell::new(LARGEST_HEADER);
    let mut archive = tar::Archive::new(Rationed { inner: source, allowance: &allowance });
    let mut changes = Changes::default();
    for entry in archive.entries().map_err(unreadable)? {
        let mut entry = entry.map_err(unreadable)?;
        // Headers count too, or a layer of nothing but headers could keep the server busy for hours.
        budget.spend_bytes(entry.size().saturating_add(LARGEST_HEADER - allowance.get()))?;
        allowance.set(entry.size());
        read_entry(&mut entry, &mut changes, staging, budget)?;
        io::copy(&mut entry, &mut io::sink()).map_err(unreadable)?;
        allowance.set(LARGEST_HEADER);
    }
    // The digests cover the padding after the last entry.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(unreadable)?;
    Ok(changes)
}

fn read_entry(
    entry: &mut Entry<impl Read>,
    changes: &mut Changes,
    staging: &mut Staging,
    budget: &mut Budget,
) -> Result<(), Cause> {
    let name = entry.path_bytes().into_owned();
    let link = entry.link_name_bytes().unwrap_or_default().into_owned();
    budget.spend_entry(name.len() + link.len())?;
    if [&name, &link].iter().any(|path| path.len() > LONGEST_PATH || path.contains(&0)) {
        return Err(Cause::Damaged(format!("a layer has a name with a NUL or over {LONGEST_PATH} bytes")));
    }
    let kind = entry.header().entry_type();
    if kind == EntryType::XGlobalHeader {
        return Ok(());
    }
    let (path, link) = (normalize(OsStr::from_bytes(&name).as_ref()), PathBuf::from(OsStr::from_bytes(&link)));
    let folder = path.parent().map(PathBuf::from).unwrap_or_default();
    // AUFS kept its own files in folders with such names.
    if folder.iter().any(|name| name.as_bytes().starts_with(b".wh.")) {
        return Ok(());
    }
    if let Some(hidden) = path.file_name().and_then(|name| name.as_bytes().strip_prefix(b".wh.")) {
        let name = (hidden != b".wh..opq").then(|| OsStr::from_bytes(hidden).to_owned());
        changes.whiteouts.push(Whiteout { folder, name });
        return Ok(());
    }
    let mut extensions = entry.pax_extensions().map_err(unreadable)?.into_iter().flatten().flatten();
    if extensions.any(|extension| extension.key_bytes().starts_with(b"GNU.sparse.")) {
        return Err(Cause::Refused(format!("{path:?} is a PAX sparse file; build the layer without --sparse")));
    }
    let header = entry.header();
    let attributes = Attributes {
        // The setuid and setgid bits are dropped.
        mode: header.mode().map_err(unreadable)? & 0o1777,
        mtime: header.mtime().ok().and_then(|seconds| seconds.try_into().ok()).unwrap_or(0),
    };
    let change = match kind {
        EntryType::Directory => Change::Folder(attributes),
        EntryType::Regular if name.ends_with(b"/") => Change::Folder(attributes),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            Change::Leaf(Leaf::File(staging.add(entry, attributes)?))
        }
        EntryType::Symlink if !link.as_os_str().is_empty() => {
            Change::Leaf(Leaf::Symlink { target: link.into(), mtime: attributes.mtime })
        }
        EntryType::Link => Change::HardLink(normalize(&link)),
        EntryType::Char | EntryType::Block | EntryType::Fifo => Change::Leaf(Leaf::Omitted),
        _ => return Err(Cause::Damaged(format!("{path:?} in a layer is no kind of file that can be made"))),
    };
    changes.entries.push((path, change));
    Ok(())
}
