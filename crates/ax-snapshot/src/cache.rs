//! The packs of a remote store that were used last, in a local folder of bounded size.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::error::{At, Error, Result};
use crate::pack::Packs;

const DOWNLOADS: usize = 64;

pub(crate) struct Cache {
    folder: Packs,
    limit: u64,
    uses: Mutex<Uses>,
    /// One of these is held during a download, so that readers who lack the same pack share the download.
    downloads: [Mutex<()>; DOWNLOADS],
    hasher: RandomState,
}

#[derive(Default)]
struct Uses {
    bytes: u64,
    count: u64,
    /// The size of each pack, and its place in `order`.
    packs: HashMap<String, (u64, u64)>,
    order: BTreeMap<u64, String>,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Uses {
    fn touch(&mut self, name: &str) -> bool {
        let Some((_, place)) = self.packs.get_mut(name) else { return false };
        self.count += 1;
        let name = self.order.remove(&std::mem::replace(place, self.count)).unwrap_or_else(|| name.into());
        self.order.insert(self.count, name);
        true
    }
}

impl Cache {
    /// Creates a cache in a new folder. One cache serves all atespaces, since pack names are unique across them.
    pub(crate) fn new(dir: PathBuf, limit: u64) -> Result<Self> {
        fs::create_dir_all(&dir).at(&dir)?;
        let (downloads, hasher) = (std::array::from_fn(|_| Mutex::default()), RandomState::new());
        Ok(Self { folder: Packs { dir }, limit, uses: Mutex::default(), downloads, hasher })
    }

    /// Returns a part of a pack, which is downloaded whole if it is not here.
    pub(crate) fn read(
        &self,
        name: &str,
        offset: u64,
        length: usize,
        download: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        if let Some(found) = self.held(name, offset, length) {
            return found;
        }
        let _turn = lock(&self.downloads[usize::from(self.hasher.hash_one(name).to_le_bytes()[0]) % DOWNLOADS]);
        if let Some(found) = self.held(name, offset, length) {
            return found;
        }
        let pack = download()?;
        self.add(name, &pack);
        let part = usize::try_from(offset).ok().and_then(|offset| pack.get(offset..)?.get(..length));
        part.map(Vec::from).ok_or_else(|| Error::Corrupt(format!("snapshot pack {name}")))
    }

    fn held(&self, name: &str, offset: u64, length: usize) -> Option<Result<Vec<u8>>> {
        if !lock(&self.uses).touch(name) {
            return None;
        }
        match self.folder.get_range(name, offset, length) {
            // The pack was evicted just now.
            Err(Error::Io { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => None,
            read => Some(read),
        }
    }

    /// Removes a pack that the store no longer has.
    pub(crate) fn remove(&self, name: &str) {
        let mut uses = lock(&self.uses);
        if let Some((size, place)) = uses.packs.remove(name) {
            uses.bytes -= size;
            uses.order.remove(&place);
            let _ = self.folder.delete(name);
        }
    }

    /// Adds a pack, which stays even if it is over the limit by itself. Errors are ignored: a full disk only makes
    /// reading slower.
    pub(crate) fn add(&self, name: &str, pack: &[u8]) {
        if lock(&self.uses).touch(name) {
            return;
        }
        let path = self.folder.dir.join(name);
        if fs::write(&path, pack).is_err() {
            return drop(fs::remove_file(&path));
        }
        let (mut uses, size) = (lock(&self.uses), pack.len() as u64);
        while uses.bytes + size > self.limit
            && let Some((_, oldest)) = uses.order.pop_first()
        {
            uses.bytes -= uses.packs.remove(&oldest).map_or(0, |(size, _)| size);
            // A file that cannot be removed goes with the folder, at the next start.
            let _ = self.folder.delete(&oldest);
        }
        uses.bytes += size;
        uses.packs.insert(name.into(), (size, 0));
        uses.touch(name);
    }
}
