//! Packs, the files that hold objects, and the operations on the place that keeps them.
//!
//! A pack is one or more segments, each a table and its objects. Only an open pack in a folder gets more than one.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use ax_core::id::ObjectId;

use crate::error::{At, Error, Result};
use crate::object::{Fields, Kind, VERSION, length_bytes};

const MAGIC: &[u8; 7] = b"ax-pack";
pub(crate) const SUFFIX: &str = ".pack";
/// Follows the name of a pack until it is complete.
pub(crate) const PARTIAL: &str = ".partial";
/// Magic, version, number of objects and the hash of the table.
const HEADER: usize = 7 + 1 + 4 + 32;
/// Id, kind and length.
pub(crate) const ROW: usize = 32 + 1 + 4;
const FULL: usize = 32 << 20;

/// An object's place in its pack.
pub(crate) struct Slot {
    pub(crate) id: ObjectId,
    pub(crate) kind: Kind,
    pub(crate) offset: u32,
    pub(crate) length: u32,
}

/// A pack that is being filled.
#[derive(Default)]
pub(crate) struct Draft {
    table: Vec<u8>,
    objects: Vec<u8>,
    /// The newest version of its objects.
    version: u8,
}

impl Draft {
    pub(crate) fn push(&mut self, id: ObjectId, kind: Kind, transfer: &[u8]) {
        self.version = self.version.max(kind.version());
        self.table.extend(id.0);
        self.table.push(kind as u8);
        self.table.extend(length_bytes(transfer.len()));
        self.objects.extend_from_slice(transfer);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.size() >= FULL
    }

    /// Returns its length as a segment.
    pub(crate) fn size(&self) -> usize {
        HEADER + self.table.len() + self.objects.len()
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = ObjectId> {
        self.table.chunks_exact(ROW).filter_map(|row| row.first_chunk().copied().map(ObjectId))
    }

    /// Returns all of the pack that comes before its objects.
    pub(crate) fn head(&self) -> Vec<u8> {
        let count = length_bytes(self.table.len() / ROW);
        [&MAGIC[..], &[self.version], &count, blake3::hash(&self.table).as_bytes(), &self.table].concat()
    }

    pub(crate) fn objects(&self) -> &[u8] {
        &self.objects
    }

    /// Stores the pack durably.
    pub(crate) fn write(&self, packs: &Packs, name: &str) -> Result<Vec<Slot>> {
        packs.put(name, &[&self.head(), &self.objects])?;
        self.slots(0)
    }

    /// Returns the places of its objects, if it is the segment at `start` of a pack.
    pub(crate) fn slots(&self, start: usize) -> Result<Vec<Slot>> {
        slots(&self.table, start)
    }
}

pub(crate) fn new_name() -> String {
    format!("{}{SUFFIX}", uuid::Uuid::now_v7().simple())
}

fn slots(table: &[u8], start: usize) -> Result<Vec<Slot>> {
    let mut offset = u32::from_le_bytes(length_bytes(start + HEADER + table.len()));
    Fields(table).all(|f| {
        let slot = Slot { id: f.id()?, kind: Kind::parse(f.u8()?)?, offset, length: f.u32()? };
        offset = offset.saturating_add(slot.length);
        Ok(slot)
    })
}

/// Returns the tables of a pack's segments. It passes over a damaged one, and what an interrupted append has left.
pub(crate) fn read_segments(name: &str, pack: &[u8]) -> Result<Vec<Vec<Slot>>> {
    let (mut segments, mut start) = (Vec::new(), 0);
    while let Some(skipped) = pack.get(start..).and_then(|rest| rest.windows(MAGIC.len()).position(|it| it == MAGIC)) {
        start += skipped;
        match read_table(name, pack, start) {
            Ok(slots) => {
                start = slots.last().map_or(start + HEADER, |last| last.offset as usize + last.length as usize);
                segments.push(slots);
            }
            Err(error @ Error::Version { .. }) if start == 0 => return Err(error),
            Err(_) => start += 1,
        }
    }
    Ok(segments)
}

/// Reads the table of the segment at `start` of a pack.
pub(crate) fn read_table(name: &str, pack: &[u8], start: usize) -> Result<Vec<Slot>> {
    let damaged = || Error::Corrupt(format!("snapshot pack {name}"));
    let (header, rest) =
        pack[start..].strip_prefix(MAGIC).and_then(|p| p.split_at_checked(HEADER - MAGIC.len())).ok_or_else(damaged)?;
    let mut fields = Fields(header);
    let (version, count, hash) = (fields.u8()?, fields.u32()?, fields.array::<32>()?);
    if !(1..=VERSION).contains(&version) {
        return Err(Error::Version { what: "a snapshot pack", version: version.into() });
    }
    slots(rest.get(..count as usize * ROW).filter(|table| blake3::hash(table) == hash).ok_or_else(damaged)?, start)
}

/// The packs of one atespace.
#[derive(Clone)]
pub(crate) struct Packs {
    pub(crate) dir: PathBuf,
}

impl Packs {
    /// Stores the concatenation of `parts`, durably and all at once.
    fn put(&self, name: &str, parts: &[&[u8]]) -> Result<()> {
        let partial = self.dir.join(format!("{name}{PARTIAL}"));
        let write = || {
            let mut file = File::create_new(&partial)?;
            parts.iter().try_for_each(|part| file.write_all(part))?;
            file.sync_data()?;
            fs::rename(&partial, self.dir.join(name))?;
            File::open(&self.dir)?.sync_all()
        };
        // A full disk gets its space back at once. If that fails too, collection removes the file.
        write().inspect_err(|_| drop(fs::remove_file(&partial))).at(&partial)
    }

    pub(crate) fn read(&self, name: &str) -> Result<Vec<u8>> {
        let path = self.dir.join(name);
        fs::read(&path).at(&path)
    }

    pub(crate) fn get_range(&self, name: &str, offset: u64, length: usize) -> Result<Vec<u8>> {
        let path = self.dir.join(name);
        let mut bytes = vec![0; length];
        match File::open(&path).and_then(|file| file.read_exact_at(&mut bytes, offset)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Err(Error::Corrupt(format!("snapshot pack {name}")))
            }
            result => result.map(|()| bytes).at(&path),
        }
    }

    /// Reads the table of a pack that has one segment and is `size` bytes long.
    pub(crate) fn read_first_table(&self, name: &str, size: u64) -> Result<Vec<Slot>> {
        let count = Fields(&self.get_range(name, MAGIC.len() as u64 + 1, 4)?).u32()?;
        let length = (HEADER + count as usize * ROW).min(usize::try_from(size).unwrap_or(usize::MAX));
        read_table(name, &self.get_range(name, 0, length)?, 0)
    }

    /// Returns every name with its size, the remains of interrupted writes included.
    pub(crate) fn list(&self) -> Result<impl Iterator<Item = Result<(String, u64)>>> {
        Ok(fs::read_dir(&self.dir).at(&self.dir)?.filter_map(|entry| {
            match entry
                .and_then(|entry| Ok((entry.file_name().to_string_lossy().into_owned(), entry.metadata()?.len())))
            {
                // A writer has just renamed it, or a collection has deleted it.
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                listed => Some(listed.at(&self.dir)),
            }
        }))
    }

    /// Deletes a file unless it is gone already.
    pub(crate) fn delete(&self, name: &str) -> Result<()> {
        let path = self.dir.join(name);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            deleted => deleted.at(&path),
        }
    }
}

/// Creates a folder and its parents so that they survive a power cut.
pub(crate) fn create_durably(dir: &Path) -> Result<()> {
    let dir = std::path::absolute(dir).at(dir)?;
    let missing = dir.ancestors().take_while(|folder| !folder.exists()).count();
    fs::create_dir_all(&dir).at(&dir)?;
    dir.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all()).at(&dir)
}
