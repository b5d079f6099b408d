//! Stores a small commit with one sync, by appending it to the space's open pack.
//!
//! A pack of its own would take three: of the file, its folder and the index. The rows for an appended segment are not
//! synced. The index names the open pack instead, and the first use of the space looks there for what it lacks. A pack
//! stops being the open one in a synced transaction, which also makes all earlier rows durable.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, PoisonError, RwLock};

use crate::cache::lock;
use crate::error::{At, Result};
use crate::index::{self, Index, SpaceKey};
use crate::pack::{Draft, Packs};

const LARGEST_SEGMENT: usize = 256 << 10;
/// These bound the work after a restart.
const FULL: usize = 2 << 20;
const MOST_OBJECTS: usize = 1024;

#[derive(Default)]
pub(crate) struct OpenPack {
    /// Held for reading from an append until its rows are written, and for writing while the open pack changes.
    appending: RwLock<()>,
    end: Mutex<Option<End>>,
}

struct End {
    pack: String,
    offset: usize,
    objects: usize,
}

impl End {
    fn has_room(&self) -> bool {
        self.offset < FULL && self.objects < MOST_OBJECTS
    }
}

impl OpenPack {
    pub(crate) fn takes(draft: &Draft) -> bool {
        draft.size() <= LARGEST_SEGMENT
    }

    /// Stores `draft` durably. If it begins a new open pack, that gets `name`.
    pub(crate) fn add(&self, index: &Index, space: SpaceKey, packs: &Packs, name: &str, draft: &Draft) -> Result<()> {
        while !self.append(index, space, packs, draft)? {
            let _alone = self.appending.write().unwrap_or_else(PoisonError::into_inner);
            let mut end = lock(&self.end);
            if end.as_ref().is_some_and(End::has_room) {
                continue;
            }
            *end = None;
            let slots = draft.write(packs, name)?;
            index.write(|db| {
                index::add_pack(db, space, name, slots.len(), &slots)?;
                index::set_open_pack(db, space, Some(name))
            })?;
            *end = Some(End { pack: name.into(), offset: draft.size(), objects: slots.len() });
            break;
        }
        Ok(())
    }

    /// Returns false if there is no open pack with room.
    fn append(&self, index: &Index, space: SpaceKey, packs: &Packs, draft: &Draft) -> Result<bool> {
        let segment = [&draft.head(), draft.objects()].concat();
        let _appending = self.appending.read().unwrap_or_else(PoisonError::into_inner);
        let mut end = lock(&self.end);
        // After any failure the pack is not appended to again.
        let Some(End { pack, offset, objects }) = end.take().filter(End::has_room) else { return Ok(false) };
        let (path, slots) = (packs.dir.join(&pack), draft.slots(offset)?);
        // Each writer has a descriptor of its own, since a failed write-back is reported once for each.
        let file = File::options().write(true).open(&path).at(&path)?;
        file.write_all_at(&segment, offset as u64).inspect_err(|_| drop(file.set_len(offset as u64))).at(&path)?;
        *end = Some(End { pack: pack.clone(), offset: offset + segment.len(), objects: objects + slots.len() });
        // Writers that sync at the same time share the wait for the disk.
        drop(end);
        let stored = file.sync_data().at(&path);
        let indexed =
            stored.and_then(|()| index.write_unsynced(|db| index::add_pack(db, space, &pack, slots.len(), &slots)));
        indexed.inspect_err(|_| *lock(&self.end) = None).map(|()| true)
    }

    /// Ends the open pack, and calls `then` before another is begun.
    pub(crate) fn close<T>(&self, index: &Index, space: SpaceKey, then: impl FnOnce() -> Result<T>) -> Result<T> {
        let _alone = self.appending.write().unwrap_or_else(PoisonError::into_inner);
        *lock(&self.end) = None;
        index.write(|db| index::set_open_pack(db, space, None))?;
        then()
    }
}
