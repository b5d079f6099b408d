//! Reads and verifies layers. File contents go to numbered files, so no name from a layer touches the disk here.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tar::{Entry, EntryType};

use crate::archive::{FileRange, decompress, normalize};
use crate::budget::Budget;
use crate::digest::{Digest, Hashing};
use crate::error::{Cause, unreadable};
use crate::staging::Staging;
use crate::tree::{Attributes, Change, Changes, Folder, Leaf, Whiteout};

/// The limit on an entry's long names and extended headers, which the tar reader holds in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_PATH_BYTES: usize = 4095;

pub(crate) struct Layer {
    pub(crate) content: FileRange,
    /// The digest of the content as it is stored, if the source gives one.
    pub(crate) digest: Option<Digest>,
    /// The digest of the decompressed content.
    pub(crate) diff_id: Digest,
}

/// A reader that fails once more than `allowance` bytes have been read.
struct LimitedReader<'a, R> {
    inner: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("it has over 1 MiB of headers or padding in a row"))?);
        Ok(count)
    }
}

/// Unpacks `layers` inside the empty folder `scratch`, and returns the path of the flattened tree.
pub(crate) fn unpack(
    layers: Vec<Layer>,
    scratch: &Path,
    owner: (u32, u32),
    mut budget: Budget,
    report: impl Fn(&str),
) -> Result<PathBuf, Cause> {
    let mut staging = Staging::new(scratch, owner);
    let (mut tree, count) = (Folder::default(), layers.len());
    for (index, layer) in layers.into_iter().enumerate() {
        report(&format!("unpacking layer {} of {count}", index + 1));
        let changes = layer.read(&mut staging, &mut budget)?;
        tree.apply(changes, &mut budget)?;
    }
    report("saving to disk");
    let root = scratch.join("root");
    fs::create_dir(&root)?;
    staging.write(&tree, &File::open(&root)?)?;
    Ok(root)
}

impl Layer {
    fn read(self, staging: &mut Staging, budget: &mut Budget) -> Result<Changes, Cause> {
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
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = tar::Archive::new(LimitedReader { inner: source, allowance: &allowance });
    let mut changes = Changes::default();
    for entry in archive.entries().map_err(unreadable)? {
        let mut entry = entry.map_err(unreadable)?;
        // Headers count too, or a layer of nothing but headers could keep the server busy for hours.
        budget.spend_bytes(entry.size().saturating_add(MAX_HEADER_BYTES - allowance.get()))?;
        allowance.set(entry.size());
        read_entry(&mut entry, &mut changes, staging, budget)?;
        io::copy(&mut entry, &mut io::sink()).map_err(unreadable)?;
        allowance.set(MAX_HEADER_BYTES);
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
    if [&name, &link].iter().any(|path| path.len() > MAX_PATH_BYTES || path.contains(&0)) {
        return Err(Cause::Damaged(format!("a layer has a name with a NUL or over {MAX_PATH_BYTES} bytes")));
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
