//! The objects that the archives in one folder share, as packs with no index.
//!
//! The folder may be on a network file system, and several servers may add to it. Each reads the tables of the packs when
//! it opens the folder. Only pruning removes a pack, and it has the folder to itself.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::sync::Arc;

use ax_core::id::{ObjectId, SnapshotId};

use crate::error::{At, Error, Result};
use crate::object::{Kind, Object};
use crate::pack::{self, Draft, Packs, Slot};
use crate::space::visit_closure;
use crate::{Space, empty, validate};

const LOCK: &str = "lock";

/// Returns what `file` holds, decompressed if it is in Zstandard's format.
pub fn decompressed(mut file: impl BufRead + 'static) -> io::Result<Box<dyn BufRead>> {
    let is_compressed = file.fill_buf()?.starts_with(&zstd::zstd_safe::MAGICNUMBER.to_le_bytes());
    Ok(if is_compressed { Box::new(BufReader::new(zstd::Decoder::with_buffer(file)?)) } else { Box::new(file) })
}

pub struct SharedFiles {
    packs: Packs,
    objects: HashMap<ObjectId, (Arc<str>, Slot)>,
    /// The objects that are known to be here with all that they refer to.
    whole: HashSet<ObjectId>,
    /// How many objects each pack has.
    counts: HashMap<Arc<str>, usize>,
    _lock: Option<File>,
}

impl SharedFiles {
    /// Opens a folder, which may be read-only.
    pub fn to_read(dir: &Path) -> Result<Self> {
        Self::load(dir, None)
    }

    /// Creates the folder if need be, and waits until nobody prunes it.
    pub fn to_add(dir: &Path) -> Result<Self> {
        Self::locked(dir, File::lock_shared)
    }

    /// Waits until nobody adds to the folder. Whoever adds keeps it open until an archive names what was added.
    pub fn to_prune(dir: &Path) -> Result<Self> {
        Self::locked(dir, File::lock)
    }

    fn locked(dir: &Path, lock: fn(&File) -> io::Result<()>) -> Result<Self> {
        pack::create_durably(dir)?;
        let path = dir.join(LOCK);
        let file = File::options().read(true).append(true).create(true).open(&path).at(&path)?;
        lock(&file).at(&path)?;
        Self::load(dir, Some(file))
    }

    fn load(dir: &Path, _lock: Option<File>) -> Result<Self> {
        let (packs, (objects, whole, counts)) = (Packs { dir: dir.into() }, Default::default());
        let mut files = Self { packs: packs.clone(), objects, whole, counts, _lock };
        for listed in packs.list()? {
            let (name, size) = listed?;
            let is_all_there = |slot: &Slot| u64::from(slot.offset) + u64::from(slot.length) <= size;
            match name.ends_with(pack::SUFFIX).then(|| packs.read_first_table(&name, size)) {
                Some(Ok(slots)) if slots.last().is_some_and(is_all_there) => files.note(&name, slots),
                // What a damaged pack had counts as missing, and is stored again.
                None | Some(Ok(_) | Err(Error::Corrupt(_))) => {}
                Some(Err(error)) => return Err(error),
            }
        }
        Ok(files)
    }

    fn note(&mut self, name: &str, slots: Vec<Slot>) {
        let name = Arc::<str>::from(name);
        self.counts.insert(name.clone(), slots.len());
        self.objects.extend(slots.into_iter().map(|slot| (slot.id, (name.clone(), slot))));
    }

    fn flush(&mut self, draft: &mut Draft) -> Result<()> {
        let (name, draft) = (pack::new_name(), std::mem::take(draft));
        if !draft.is_empty() {
            let slots = draft.write(&self.packs, &name)?;
            self.note(&name, slots);
        }
        Ok(())
    }

    fn push(&mut self, draft: &mut Draft, id: ObjectId, kind: Kind, transfer: &[u8]) -> Result<()> {
        draft.push(id, kind, transfer);
        if draft.is_full() { self.flush(draft) } else { Ok(()) }
    }

    /// Durably stores what the folder lacks of `roots`. It checks every part of them, since a pack may have been removed.
    pub fn add(&mut self, space: &Space, roots: &[SnapshotId]) -> Result<()> {
        let (mut pending, mut seen, mut draft) = (roots.to_vec(), HashSet::from([empty()]), Draft::default());
        while let Some(id) = pending.pop() {
            let stored = self.objects.get(&id).map(|(_, slot)| slot.kind);
            if self.whole.contains(&id) || !seen.insert(id) || stored == Some(Kind::Chunk) {
                continue;
            }
            let (object, transfer) = space.read(id)?;
            pending.extend(validate::references(&object)?);
            if stored.is_none() {
                self.push(&mut draft, id, object.kind, &transfer)?;
            }
        }
        self.flush(&mut draft)?;
        self.whole.extend(seen);
        Ok(())
    }

    fn read(&self, id: ObjectId) -> Result<(Object, Vec<u8>)> {
        let (pack, slot) = self.objects.get(&id).ok_or(Error::Missing(id))?;
        let transfer = self.packs.get_range(pack, slot.offset.into(), slot.length as usize)?;
        let damaged = || Error::Invalid(format!("{:?} is damaged", self.packs.dir.join(&**pack)));
        Ok((Object::verified(id, &transfer).ok_or_else(damaged)?, transfer))
    }

    /// Like [`Space::closure`].
    pub fn closure(&self, roots: &[SnapshotId], visit: impl FnMut(ObjectId, &[u8]) -> io::Result<()>) -> Result<()> {
        visit_closure(roots, |id| self.read(id), visit)
    }

    /// Removes all that `roots` do not reach. If they reach something that is missing, it removes nothing.
    pub fn prune(mut self, roots: &[SnapshotId]) -> Result<()> {
        let (mut pending, mut seen) = (roots.to_vec(), HashSet::from([empty()]));
        let mut live = HashMap::<Arc<str>, Vec<ObjectId>>::new();
        while let Some(id) = pending.pop() {
            if seen.insert(id) {
                let (pack, slot) = self.objects.get(&id).ok_or(Error::Missing(id))?;
                live.entry(pack.clone()).or_default().push(id);
                if slot.kind != Kind::Chunk {
                    pending.extend(validate::references(&self.read(id)?.0)?);
                }
            }
        }
        let (mut draft, mut unused) = (Draft::default(), Vec::new());
        for (pack, count) in self.counts.clone() {
            let kept = live.remove(&pack).unwrap_or_default();
            if kept.len() < count {
                for id in kept {
                    let (object, transfer) = self.read(id)?;
                    self.push(&mut draft, id, object.kind, &transfer)?;
                }
                unused.push(pack.to_string());
            }
        }
        self.flush(&mut draft)?;
        for listed in self.packs.list()? {
            unused.extend(Some(listed?.0).filter(|name| name.ends_with(pack::PARTIAL)));
        }
        unused.iter().try_for_each(|name| self.packs.delete(name))
    }
}
