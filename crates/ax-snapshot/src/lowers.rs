//! A cache of overlays' lower folders, by which a snapshot is laid out as a nearby one plus what differs.
//!
//! Each lower folder holds the difference between two snapshots, its *base* and its own. It is never changed, and any
//! stack of folders that shows its base may lie below it. `docs/architecture.md` describes the design.

mod index;
mod nearest;
mod record;
mod upkeep;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use ax_core::id::SnapshotId;

use self::index::Index;
use self::nearest::{Choice, Sketch};
use self::record::{Family, Record};
use crate::cache::lock;
use crate::error::{At, Error, Result};
use crate::{Layer, Overlay, empty, remove_tree};

/// A difference of at most this many bytes on disk is written in about the time that it takes to mount an overlay.
const SMALL: u64 = 64 << 10;
/// A difference of more than this is worth not writing twice.
const LARGE: u64 = 2 << 20;
/// Merging keeps stacks far lower. This holds where it falls behind.
const HIGHEST: usize = 32;

pub struct Lowers {
    folder: PathBuf,
    /// A sync through this reports every failed write to the file system since the cache was opened.
    opened: File,
    index: Mutex<Index>,
    merging: Mutex<()>,
    /// The large folders that are being written.
    writing: Mutex<Vec<(Family, Arc<Sketch>)>>,
    written: Condvar,
    small: u64,
    large: u64,
}

struct Lower {
    record: Record,
    folder: PathBuf,
}

/// Lower folders that together show a snapshot. They stay on disk while this lives.
#[derive(Clone, Default)]
pub struct Stack(Vec<Arc<Lower>>);

/// A snapshot to lay out.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub snapshot: SnapshotId,
    /// The snapshot that this one was made from, if that is known, or else the empty one.
    pub made_from: SnapshotId,
    /// Whether it gets a lower folder even if it is small, since many overlays are likely to start from it.
    pub is_shared: bool,
}

impl Stack {
    /// The snapshot that the folders show. Where there is no folder, that is the empty one.
    pub fn snapshot(&self) -> SnapshotId {
        self.0.first().map_or_else(empty, |top| top.record.snapshot)
    }

    /// The folders, topmost first.
    pub fn folders(&self) -> Vec<PathBuf> {
        self.0.iter().map(|lower| lower.folder.clone()).collect()
    }

    /// About how many bytes the folders take on disk. It is at least what the files that they show would take.
    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|lower| lower.record.bytes).sum()
    }
}

/// Keeps others from writing a like folder until it is dropped.
struct Writing<'a>(&'a Lowers, Arc<Sketch>);

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        lock(&self.0.writing).retain(|(_, sketch)| !Arc::ptr_eq(sketch, &self.1));
        self.0.written.notify_all();
    }
}

impl Lowers {
    /// Opens the cache in an existing folder that only this user can enter. Of what an earlier process left, only the
    /// folders that it synced are used, and [`Self::trim`] removes the rest.
    pub fn open(folder: &Path) -> Result<Self> {
        let (index, opened) = (Mutex::new(Index::load(folder)?), File::open(folder).at(folder)?);
        let (merging, writing, written) = Default::default();
        Ok(Self { folder: folder.into(), opened, index, merging, writing, written, small: SMALL, large: LARGE })
    }

    /// Treats every difference as a large one, so that tests need few files.
    #[must_use]
    pub fn with_all_large(self) -> Self {
        Self { small: 0, large: 0, ..self }
    }

    /// Returns the folders that show a snapshot, if the cache has them. It reads nothing from disk.
    pub fn find(&self, overlay: &Overlay, snapshot: SnapshotId) -> Option<Stack> {
        lock(&self.index).use_stack(&Family::of(overlay), snapshot)
    }

    /// Like [`Self::lay_out`], but returns None in place of writing much or waiting.
    pub fn lay_out_if_quick(&self, overlay: &Overlay, wanted: Wanted) -> Result<Option<Stack>> {
        let family = Family::of(overlay);
        match self.existing(overlay, wanted)? {
            Some(stack) => Ok(Some(stack)),
            None => self.nearest(overlay, &family, wanted, self.large)?.map(|it| self.write(overlay, it)).transpose(),
        }
    }

    /// Returns folders that show a snapshot, or no folder for a snapshot that is best written into the upper one. The
    /// caller keeps the snapshot from being collected.
    pub fn lay_out(&self, overlay: &Overlay, wanted: Wanted) -> Result<Stack> {
        // The work goes on if its caller gives up.
        let (family, _lease) = (Family::of(overlay), overlay.space.lease([wanted.snapshot]));
        let sketch = Arc::new(Sketch::of(&overlay.space, wanted.snapshot)?);
        let is_busy = |writing: &mut Vec<(Family, Arc<Sketch>)>| {
            writing.iter().any(|(other, its_sketch)| *other == family && sketch.is_much_like(its_sketch))
        };
        let mut writing = self.written.wait_while(lock(&self.writing), is_busy).unwrap_or_else(PoisonError::into_inner);
        writing.push((family.clone(), sketch.clone()));
        drop(writing);
        let _writing = Writing(self, sketch);
        if let Some(stack) = self.existing(overlay, wanted)? {
            return Ok(stack);
        }
        let choice = self.nearest(overlay, &family, wanted, u64::MAX)?;
        self.write(overlay, choice.ok_or(Error::Missing(wanted.snapshot))?)
    }

    /// Moves the upper folder of `layer` into the cache, if it holds much that the cache lacks, and returns whether it
    /// did. `below` are its lower folders. Nothing may have been written since the layer's latest snapshot, and nothing
    /// may be able to write any more.
    pub fn seal(&self, layer: &Layer, below: &Stack) -> Result<bool> {
        let (overlay, snapshot, base) = (layer.overlay(), layer.latest(), below.snapshot());
        if snapshot == base || below.0.len() >= HIGHEST {
            return Ok(false);
        }
        let family = Family::of(overlay);
        let bytes = overlay.weigh_difference(base, snapshot, u64::MAX)?.unwrap_or(u64::MAX);
        if bytes <= self.large || lock(&self.index).stack(&family, snapshot).is_some() {
            return Ok(false);
        }
        let wanted = Wanted { snapshot, made_from: empty(), is_shared: true };
        if self.nearest(overlay, &family, wanted, bytes / 4)?.is_some() {
            return Ok(false);
        }
        let sketch = Sketch::of(&overlay.space, snapshot)?;
        let (folder, bytes) = (self.new_folder(), bytes.max(layer.disk_usage()));
        let is_moved = layer.move_upper_to(&folder, below.folders())?;
        if is_moved {
            self.add(Lower { record: Record { family, snapshot, base, bytes, sketch }, folder }, below);
        }
        Ok(is_moved)
    }

    fn existing(&self, overlay: &Overlay, wanted: Wanted) -> Result<Option<Stack>> {
        if let Some(stack) = self.find(overlay, wanted.snapshot) {
            return Ok(Some(stack));
        }
        let is_small = !wanted.is_shared && overlay.weigh_difference(empty(), wanted.snapshot, self.small)?.is_some();
        Ok(is_small.then(Stack::default))
    }

    fn new_folder(&self) -> PathBuf {
        self.folder.join(uuid::Uuid::new_v4().simple().to_string())
    }

    fn write(&self, overlay: &Overlay, choice: Choice) -> Result<Stack> {
        Ok(self.add(self.fill(overlay, choice.record)?, &choice.below))
    }

    fn fill(&self, overlay: &Overlay, record: Record) -> Result<Lower> {
        let folder = self.new_folder();
        if let Err(error) = overlay.write_lower(record.base, record.snapshot, &folder) {
            return remove_tree(&folder).at(&folder).and(Err(error));
        }
        Ok(Lower { record, folder })
    }

    /// Returns a stack that shows the folder's snapshot. That is another's, if one was added meanwhile.
    fn add(&self, lower: Lower, below: &Stack) -> Stack {
        let (lower, mut index) = (Arc::new(lower), lock(&self.index));
        index.add(lower.clone());
        let indexed = index.use_stack(&lower.record.family, lower.record.snapshot);
        indexed.unwrap_or_else(|| Stack([&[lower], &below.0[..]].concat()))
    }
}
