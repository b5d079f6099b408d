//! The contents of files, as chunks and holes.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;

use ax_core::id::ObjectId;
use fastcdc::v2020::FastCDC;
use rustix::fs::SeekFrom;
use rustix::io::Errno;

use crate::error::{At, Result, malformed};
use crate::object::{Fields, Kind, Sink, length_bytes};

const MIN_CHUNK: usize = 32 << 10;
const AVERAGE_CHUNK: usize = 128 << 10;
const MAX_CHUNK: usize = 512 << 10;
/// An aligned block of zeros of this size is a hole, whatever the file system says, so that equal bytes get equal ids.
const HOLE: u64 = 64 << 10;
pub(crate) const DISK_BLOCK: usize = 4096;
const EXTENTS_PER_LIST: usize = 1024;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Content {
    /// One chunk is the whole file.
    Whole { size: u64, chunk: ObjectId },
    /// `data` counts the bytes that are not holes.
    Listed { size: u64, data: u64, lists: Vec<ObjectId> },
}

impl Content {
    pub(crate) fn size(&self) -> u64 {
        let (Self::Whole { size, .. } | Self::Listed { size, .. }) = self;
        *size
    }
}

pub(crate) struct Extent {
    pub(crate) offset: u64,
    pub(crate) length: usize,
    pub(crate) chunk: ObjectId,
}

pub(crate) fn decode_extents(body: &[u8]) -> Result<Vec<Extent>> {
    let extents = Fields(body).all(|f| Ok(Extent { offset: f.u64()?, length: f.u32()? as usize, chunk: f.id()? }))?;
    if extents.is_empty() || extents.iter().any(|extent| extent.length == 0) {
        return Err(malformed("an extent or a list of them is empty"));
    }
    Ok(extents)
}

fn encode_extents(extents: &[Extent]) -> Vec<u8> {
    let mut body = Vec::new();
    for extent in extents {
        body.extend(extent.offset.to_le_bytes());
        body.extend(length_bytes(extent.length));
        body.extend(extent.chunk.0);
    }
    body
}

/// Bytes to be cut into chunks.
pub(crate) trait Source: Read {
    /// Moves to a block at or after `offset`, passing over nothing but zeros, and returns its offset.
    fn skip_holes(&mut self, offset: u64, _size: u64) -> io::Result<u64> {
        Ok(offset)
    }
}

impl Source for &[u8] {}

impl Source for File {
    fn skip_holes(&mut self, offset: u64, size: u64) -> io::Result<u64> {
        (&*self).skip_holes(offset, size)
    }
}

impl Source for &File {
    fn skip_holes(&mut self, offset: u64, size: u64) -> io::Result<u64> {
        let next = match rustix::fs::seek(*self, SeekFrom::Data(offset)) {
            Ok(data) => data - data % HOLE,
            Err(Errno::NXIO) => size,
            // This file system does not report holes, so they are read.
            Err(_) => offset,
        };
        self.seek(io::SeekFrom::Start(next))
    }
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(DISK_BLOCK).all(|block| block == &[0; DISK_BLOCK][..block.len()])
}

/// Cuts the first `size` bytes into chunks, leaving out holes. Returns the size, which is less if the file shrank.
pub(crate) fn split(
    mut source: impl Source,
    mut size: u64,
    path: &Path,
    mut emit: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<u64> {
    // `buffer` holds the bytes from `start` that are in no chunk yet.
    let mut buffer = Vec::with_capacity(usize::try_from(size).map_or(MAX_CHUNK, |size| size.min(MAX_CHUNK)));
    let (mut start, mut offset) = (0, 0);
    while offset < size {
        let (before, wanted) = (buffer.len(), HOLE.min(size - offset));
        let got = source.by_ref().take(wanted).read_to_end(&mut buffer).at(path)? as u64;
        offset += got;
        if got < wanted {
            size = offset;
        }
        let hole = got == HOLE && is_zero(&buffer[before..]);
        if hole {
            buffer.truncate(before);
        }
        while buffer.len() >= MAX_CHUNK || (!buffer.is_empty() && (hole || offset == size)) {
            let (_, length) = FastCDC::new(&buffer, MIN_CHUNK, AVERAGE_CHUNK, MAX_CHUNK).cut(0, buffer.len());
            emit(start, &buffer[..length])?;
            buffer.drain(..length);
            start += length as u64;
        }
        if hole {
            offset = source.skip_holes(offset, size).at(path)?;
            start = offset;
        }
    }
    Ok(size)
}

pub(crate) fn store(sink: &mut impl Sink, source: impl Source, size: u64, path: &Path) -> Result<Content> {
    let (mut extents, mut lists, mut data) = (Vec::new(), Vec::new(), 0);
    let size = split(source, size, path, |offset, bytes| {
        extents.push(Extent { offset, length: bytes.len(), chunk: sink.add_chunk(offset, bytes)? });
        data += bytes.len() as u64;
        if extents.len() == EXTENTS_PER_LIST {
            lists.push(sink.add(Kind::Extents, &encode_extents(&extents))?);
            extents.clear();
        }
        Ok(())
    })?;
    match &extents[..] {
        [only] if only.length as u64 == size => return Ok(Content::Whole { size, chunk: only.chunk }),
        [] => {}
        rest => lists.push(sink.add(Kind::Extents, &encode_extents(rest))?),
    }
    Ok(Content::Listed { size, data, lists })
}

/// Writes into a new file, leaving blocks of zeros unallocated. The caller sets the file's length.
pub(crate) fn write_sparse(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let mut unwritten = 0;
    let mut at = usize::try_from(offset.wrapping_neg() % DISK_BLOCK as u64).map_err(io::Error::other)?;
    while let Some(block) = bytes.get(at..at + DISK_BLOCK) {
        if is_zero(block) {
            file.write_all_at(&bytes[unwritten..at], offset + unwritten as u64)?;
            unwritten = at + DISK_BLOCK;
        }
        at += DISK_BLOCK;
    }
    file.write_all_at(&bytes[unwritten..], offset + unwritten as u64)
}
