//! Objects: their ids, and the transfer form in which they are sent and stored.

use std::cell::RefCell;

use ax_core::id::{ObjectId, SnapshotId};

use crate::error::{Error, Result, malformed};

/// The newest version of the format. An object or a pack has the oldest version that can hold it.
pub(crate) const VERSION: u8 = 2;
const MAX_BODY: usize = 4 << 20;
const RAW: u8 = 0;
const ZSTD: u8 = 1;
const ZSTD_LEVEL: i32 = 3;

thread_local! {
    /// Setting up a compressor takes longer than compressing a small file.
    static COMPRESSOR: RefCell<zstd::zstd_safe::CCtx<'static>> = RefCell::default();
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A piece of a file.
    Chunk = 0,
    /// The offsets of chunks in a file.
    Extents = 1,
    /// The entries of a folder, or a run of them.
    Page = 2,
    /// The pages of a large folder, as version 1 stored it.
    Pages = 3,
    /// A page whose entries may be pipes and have details.
    DetailedPage = 4,
    /// The pages of a large folder, or indexes of those, each with its last name.
    Index = 5,
}

impl Kind {
    pub(crate) fn parse(byte: u8) -> Result<Self> {
        let kinds = [Self::Chunk, Self::Extents, Self::Page, Self::Pages, Self::DetailedPage, Self::Index];
        kinds.get(usize::from(byte)).copied().ok_or_else(|| malformed("its kind is unknown"))
    }

    pub(crate) fn version(self) -> u8 {
        if matches!(self, Self::DetailedPage | Self::Index) { 2 } else { 1 }
    }
}

/// Receives the objects of a tree as it is built, children first.
pub(crate) trait Sink {
    fn add(&mut self, kind: Kind, body: &[u8]) -> Result<ObjectId>;

    /// Adds the chunk at `offset` of the file that is being read.
    fn add_chunk(&mut self, _offset: u64, bytes: &[u8]) -> Result<ObjectId> {
        self.add(Kind::Chunk, bytes)
    }
}

/// Returns an object's id. It does not depend on compression, so that a new zstd does not rename anything.
pub(crate) fn id_of(kind: Kind, body: &[u8]) -> ObjectId {
    ObjectId(blake3::Hasher::new().update(&[kind.version(), kind as u8]).update(body).finalize().into())
}

/// Returns the empty tree, which every space has without storing it.
pub fn empty() -> SnapshotId {
    id_of(Kind::Page, &[])
}

pub(crate) fn encode(kind: Kind, body: &[u8]) -> Result<Vec<u8>> {
    if body.len() > MAX_BODY {
        return Err(malformed("it is larger than 4 MiB"));
    }
    // Compression fails when its output does not fit, which is when it would save nothing.
    let mut packed = Vec::with_capacity(body.len());
    let compressed = COMPRESSOR.with_borrow_mut(|zstd| zstd.compress(&mut packed, body, ZSTD_LEVEL));
    let shrank = compressed.is_ok_and(|length| length < body.len());
    let (codec, payload) = if shrank { (ZSTD, &packed[..]) } else { (RAW, body) };
    Ok([&[kind.version(), kind as u8, codec][..], &length_bytes(body.len()), payload].concat())
}

pub(crate) fn length_bytes(length: usize) -> [u8; 4] {
    u32::try_from(length).expect("objects and packs are far smaller than 4 GiB").to_le_bytes()
}

pub(crate) struct Object {
    pub(crate) kind: Kind,
    pub(crate) body: Vec<u8>,
}

impl Object {
    pub(crate) fn decode(transfer: &[u8]) -> Result<Self> {
        let mut fields = Fields(transfer);
        let version = fields.u8()?;
        if !(1..=VERSION).contains(&version) {
            return Err(Error::Version { what: "a snapshot object", version: version.into() });
        }
        let (kind, codec, length) = (Kind::parse(fields.u8()?)?, fields.u8()?, fields.u32()? as usize);
        if version != kind.version() {
            return Err(malformed("its kind does not have that version"));
        } else if length > MAX_BODY {
            return Err(malformed("it is larger than 4 MiB"));
        }
        let body = match codec {
            RAW => fields.0.to_vec(),
            ZSTD if fields.0.len() < length => {
                zstd::bulk::decompress(fields.0, length).map_err(|_| malformed("it does not decompress"))?
            }
            _ => return Err(malformed("its compression is unknown or saves nothing")),
        };
        if body.len() != length {
            return Err(malformed("its length is wrong"));
        }
        Ok(Self { kind, body })
    }

    /// Returns the object, if `transfer` is indeed the one that `id` names.
    pub(crate) fn verified(id: ObjectId, transfer: &[u8]) -> Option<Self> {
        Self::decode(transfer).ok().filter(|object| object.id() == id)
    }

    pub(crate) fn id(&self) -> ObjectId {
        id_of(self.kind, &self.body)
    }
}

/// Reads little-endian fields from untrusted bytes.
pub(crate) struct Fields<'a>(pub(crate) &'a [u8]);

impl<'a> Fields<'a> {
    pub(crate) fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(|| malformed("it ends early"))
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N)?);
        Ok(bytes)
    }

    pub(crate) fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub(crate) fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub(crate) fn id(&mut self) -> Result<ObjectId> {
        self.array().map(ObjectId)
    }

    /// Bytes that follow their length.
    pub(crate) fn counted(&mut self) -> Result<&'a [u8]> {
        let length = self.u32()?;
        self.take(length as usize)
    }

    /// Reads records up to the end.
    pub(crate) fn all<T>(mut self, mut record: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        std::iter::from_fn(|| (!self.0.is_empty()).then(|| record(&mut self))).collect()
    }
}
