//! Packs that servers share. The local index then only mirrors the pack store's list, and can be thrown away.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use ax_core::id::Atespace;

use crate::cache::{Cache, lock};
use crate::error::{Error, Result};
use crate::index::{self, Index, SpaceKey};
use crate::pack::{self, Draft};

/// An object store with a list of its packs. Its calls block for as long as it is away.
pub trait PackStore: Send + Sync {
    /// Stores a pack durably, and then lists it with its head, which is its first `head` bytes.
    fn put(&self, atespace: &Atespace, name: &str, pack: Vec<u8>, head: usize) -> io::Result<()>;

    fn get(&self, atespace: &Atespace, name: &str) -> io::Result<Vec<u8>>;

    /// Returns the next packs after number `after`. There are none at the end.
    fn list(&self, atespace: &Atespace, after: i64) -> io::Result<Listing>;

    /// Returns the names of all that is stored, with the packs that a crash kept from being listed.
    fn stored_names(&self, atespace: &Atespace) -> io::Result<Vec<String>>;

    /// Takes packs off the list atomically, and then deletes them.
    fn remove(&self, atespace: &Atespace, names: Vec<String>) -> io::Result<()>;

    fn stored_bytes(&self, atespace: &Atespace) -> io::Result<u64>;
}

pub struct Listing {
    /// A number above zero, which changes when packs are taken off the list.
    pub generation: i64,
    /// The number, the name and the head of each.
    pub packs: Vec<(i64, String, Vec<u8>)>,
}

pub(crate) struct Shared {
    pack_store: Box<dyn PackStore>,
    cache: Cache,
    cursors: Mutex<HashMap<Atespace, Arc<Mutex<Cursor>>>>,
}

/// How far the index has followed the list.
#[derive(Default)]
struct Cursor {
    key: SpaceKey,
    /// The list's generation, or zero if the index has to be rebuilt before it is used.
    generation: i64,
    after: i64,
}

/// One atespace's part of a pack store.
#[derive(Clone)]
pub(crate) struct Remote {
    shared: Arc<Shared>,
    atespace: Atespace,
    cursor: Arc<Mutex<Cursor>>,
}

impl Shared {
    pub(crate) fn new(pack_store: Box<dyn PackStore>, cache: PathBuf, limit: u64) -> Result<Self> {
        Ok(Self { pack_store, cache: Cache::new(cache, limit)?, cursors: Mutex::default() })
    }

    pub(crate) fn space(self: &Arc<Self>, atespace: &Atespace) -> Remote {
        let cursor = lock(&self.cursors).entry(atespace.clone()).or_default().clone();
        Remote { shared: self.clone(), atespace: atespace.clone(), cursor }
    }
}

impl Remote {
    /// Returns the space's key in the index. It first rebuilds an index that may name collected packs.
    pub(crate) fn key(&self, index: &Index) -> Result<SpaceKey> {
        let mut cursor = lock(&self.cursor);
        if cursor.generation == 0 {
            self.follow(index, &mut cursor)?;
        }
        Ok(cursor.key)
    }

    pub(crate) fn forget_cursor(&self) {
        *lock(&self.cursor) = Cursor::default();
    }

    pub(crate) fn catch_up(&self, index: &Index) -> Result<()> {
        self.follow(index, &mut lock(&self.cursor))
    }

    fn follow(&self, index: &Index, cursor: &mut Cursor) -> Result<()> {
        let (mut generation, mut after, mut packs) = (cursor.generation, cursor.after, Vec::new());
        loop {
            let page = self.shared.pack_store.list(&self.atespace, after).map_err(Error::PackStore)?;
            if std::mem::replace(&mut generation, page.generation) != page.generation && after > 0 {
                (after, packs) = (0, Vec::new());
                continue;
            }
            let Some((last, ..)) = page.packs.last() else { break };
            after = *last;
            packs.extend(page.packs);
        }
        // One transaction, so that a reader finds what stays either in its old place or in its new one.
        let mut removed = HashSet::<String>::new();
        let key = index.write(|db| {
            db.execute("INSERT OR IGNORE INTO spaces (name) VALUES (?)", [self.atespace.as_str()])?;
            let key = index::find_space(db, self.atespace.as_str())?.unwrap_or_default();
            if generation != cursor.generation {
                db.execute("DELETE FROM objects WHERE space = ?", [key])?;
                let mut delete = db.prepare("DELETE FROM packs WHERE space = ? RETURNING name")?;
                removed = delete.query_map([key], |row| row.get(0))?.collect::<Result<_, _>>()?;
            }
            for (_, name, head) in &packs {
                removed.remove(name);
                let slots = pack::read_table(name, head, 0)?;
                index::add_pack(db, key, name, slots.len(), &slots)?;
            }
            Ok(key)
        })?;
        removed.iter().for_each(|name| self.shared.cache.remove(name));
        *cursor = Cursor { key, generation, after };
        Ok(())
    }

    pub(crate) fn publish(&self, index: &Index, name: &str, draft: &Draft) -> Result<()> {
        let head = draft.head();
        let pack = [&head, draft.objects()].concat();
        self.shared.cache.add(name, &pack);
        self.shared.pack_store.put(&self.atespace, name, pack, head.len()).map_err(Error::PackStore)?;
        self.catch_up(index)
    }

    pub(crate) fn get_range(&self, name: &str, offset: u64, length: usize) -> Result<Vec<u8>> {
        let download = || self.shared.pack_store.get(&self.atespace, name).map_err(Error::PackStore);
        self.shared.cache.read(name, offset, length, download)
    }

    pub(crate) fn stored_names(&self) -> Result<Vec<String>> {
        self.shared.pack_store.stored_names(&self.atespace).map_err(Error::PackStore)
    }

    pub(crate) fn remove(&self, names: Vec<String>) -> Result<()> {
        self.shared.pack_store.remove(&self.atespace, names).map_err(Error::PackStore)
    }

    pub(crate) fn stored_bytes(&self) -> Result<u64> {
        self.shared.pack_store.stored_bytes(&self.atespace).map_err(Error::PackStore)
    }
}
