//! Garbage collection, which runs beside readers and writers.
//!
//! Only the packs that exist when a collection begins can lose objects. An object in them stays if the roots reach it,
//! or if something that a [`Barrier`] recorded does. The caller's part is always the same:
//!
//! 1. Open the barrier, and begin the collection.
//! 2. Read the roots, and [mark](Collection::mark) them.
//! 3. Wait for the work that began before the roots were read and has no lease: it may use an object that it looked up
//!    before the barrier opened, or a snapshot that was a root until just now. Such work has to lease its result.
//! 4. [Sweep](Collection::sweep), or in a shared store [remove the unused packs](Collection::remove_shared).
//!
//! A snapshot that becomes a root must be leased while it does. A kill at any point leaves a valid store, whose garbage
//! the next collection finds.

use std::collections::HashSet;

use ax_core::id::{ObjectId, SnapshotId};
use rusqlite::{Connection, params};

use crate::error::{Error, Result};
use crate::index::SpaceKey;
use crate::object::Kind;
use crate::pack::{Draft, PARTIAL};
use crate::{Barrier, Space, empty, validate};

/// How many chunks leave the index in one transaction, which writers wait for.
const CHUNKS_PER_SWEEP: usize = 1024;
/// Writers wait while the end of the record is marked, so a longer record is first marked beside them.
const SHORT_RECORD: usize = 64;
const CATCH_UP_ROUNDS: usize = 8;

/// Counts the live objects of each old pack of the space `?1`.
const OLD_PACKS: &str = "
    SELECT pack, name, objects, coalesce(kept, 0) AS kept FROM packs JOIN old USING (name) LEFT JOIN (
        SELECT pack, count(*) AS kept FROM objects WHERE space = ?1 AND id IN live GROUP BY pack
    ) USING (pack) WHERE space = ?1";

/// One collection of one atespace. Dropping it gives the collection up, and loses nothing.
pub struct Collection {
    space: Space,
    key: SpaceKey,
    /// Has the temporary tables `old` (packs) and `live` (objects). They spill to disk, where sets in memory would grow
    /// with the store.
    db: Connection,
    /// The names in the store when the collection began, with those that crashes left and the index lacks.
    stored: Vec<String>,
    /// The recorded objects that kept something in an old pack alive.
    spared: Vec<ObjectId>,
}

/// What a collection left.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Collected {
    /// Only what the roots reach, and what was stored after the collection began.
    Everything,
    /// Also objects that were in use. The store's [listener](crate::Snapshots::on_garbage) hears when they no longer are.
    SparedSome,
}

impl Space {
    /// Begins a collection. The barrier must be open already, in a shared store on every server.
    pub fn begin_collection(&self) -> Result<Collection> {
        self.catch_up()?;
        let (key, db) = (self.key()?, self.index.connect()?);
        db.execute_batch(
            "CREATE TEMP TABLE live (id BLOB PRIMARY KEY) WITHOUT ROWID;
             CREATE TEMP TABLE old (name TEXT PRIMARY KEY) WITHOUT ROWID",
        )?;
        // An old pack must get no more objects.
        self.open_pack.close(&self.index, key, || {
            Ok(db.execute("INSERT INTO old SELECT name FROM packs WHERE space = ?", [key])?)
        })?;
        let stored = match &self.remote {
            Some(remote) => remote.stored_names()?,
            None => self.packs.list()?.map(|listed| listed.map(|(name, _)| name)).collect::<Result<_>>()?,
        };
        Ok(Collection { space: self.clone(), key, db, stored, spared: Vec::new() })
    }

    /// Frees all that `roots` do not reach and returns the number of bytes. Nothing may write to this space meanwhile.
    pub fn collect(&self, roots: &[SnapshotId]) -> Result<u64> {
        let (before, barrier, mut collection) = (self.stored_bytes()?, self.barrier(), self.begin_collection()?);
        collection.mark(roots)?;
        if self.remote.is_some() { collection.remove_shared(barrier.seal()) } else { collection.sweep(barrier) }?;
        Ok(before.saturating_sub(self.stored_bytes()?))
    }

    pub fn stored_bytes(&self) -> Result<u64> {
        if let Some(remote) = &self.remote {
            return remote.stored_bytes();
        }
        // The first use of a space makes its folder.
        self.key()?;
        self.packs.list()?.map(|listed| listed.map(|(_, size)| size)).sum()
    }
}

impl Collection {
    /// Keeps all that `roots` reach. A missing root is an error.
    pub fn mark(&mut self, roots: &[SnapshotId]) -> Result<()> {
        let transaction = self.db.unchecked_transaction()?;
        roots.iter().try_for_each(|root| self.mark_closure(*root, |_| Ok(())))?;
        Ok(transaction.commit()?)
    }

    /// Passes the pack of each newly marked object to `found`.
    fn mark_closure(&self, root: ObjectId, mut found: impl FnMut(&str) -> Result<()>) -> Result<()> {
        let mut insert = self.db.prepare_cached("INSERT OR IGNORE INTO live VALUES (?)")?;
        let mut pending = vec![root];
        while let Some(id) = pending.pop() {
            if id != empty() && insert.execute([id.0])? == 1 {
                let location = self.space.find(id)?;
                found(&location.pack)?;
                if location.kind != Kind::Chunk {
                    pending.extend(validate::references(&self.space.read(id)?.0)?);
                }
            }
        }
        Ok(())
    }

    /// Marks a barrier's record. That also names objects which were looked for and are not stored.
    fn mark_recorded(&mut self, recorded: impl IntoIterator<Item = ObjectId>) -> Result<()> {
        let transaction = self.db.unchecked_transaction()?;
        for id in recorded {
            if self.space.locate(id)?.is_none() {
                continue;
            }
            let mut is_spared = false;
            self.mark_closure(id, |pack| {
                is_spared = is_spared || self.db.prepare_cached("SELECT 1 FROM old WHERE name = ?")?.exists([pack])?;
                Ok(())
            })?;
            self.spared.extend(is_spared.then_some(id));
        }
        Ok(transaction.commit()?)
    }

    /// Frees the garbage of a store in a folder. Dead objects leave the index, live ones move out of mixed packs, and
    /// only then are packs deleted.
    pub fn sweep(mut self, barrier: Barrier) -> Result<Collected> {
        if self.space.remote.is_some() {
            return Err(Error::Invalid("one server cannot sweep a store that servers share".into()));
        }
        self.db.execute(
            "CREATE TEMP TABLE dead AS SELECT id, kind, pack FROM objects o JOIN packs USING (pack)
             WHERE o.space = ? AND name IN old AND id NOT IN live",
            [self.key],
        )?;
        // An object is present only if all that it refers to is. So those that refer to others go first, and together.
        self.drop_dead(&barrier, &format!("kind <> {}", Kind::Chunk as u8))?;
        let count: u32 = self.db.query_row("SELECT count(*) FROM dead", [], |row| row.get(0))?;
        for after in (0..count as usize).step_by(CHUNKS_PER_SWEEP) {
            self.drop_dead(&barrier, &format!("rowid > {after} AND rowid <= {}", after + CHUNKS_PER_SWEEP))?;
        }
        self.repack()?;
        for names in self.unused_packs()?.chunks(CHUNKS_PER_SWEEP) {
            self.space.index.write(|db| {
                let mut delete = db.prepare_cached("DELETE FROM packs WHERE space = ? AND name = ?")?;
                names.iter().try_for_each(|name| Ok(delete.execute(params![self.key, name]).map(drop)?))
            })?;
        }
        for name in &self.stored {
            // A writer indexes its pack before it stops writing, so the order of these two checks matters.
            let pack = name.strip_suffix(PARTIAL).unwrap_or(name);
            if !self.space.liveness.is_writing(pack) && !self.is_indexed(name)? {
                self.space.packs.delete(name)?;
            }
        }
        Ok(self.finish())
    }

    /// Removes from the index the rows of `dead` that meet `condition` and that nobody has used since.
    fn drop_dead(&mut self, barrier: &Barrier, condition: &str) -> Result<()> {
        for _ in 0..CATCH_UP_ROUNDS {
            let recorded = barrier.drain();
            let is_short = recorded.len() <= SHORT_RECORD;
            self.mark_recorded(recorded)?;
            if is_short {
                break;
            }
        }
        let still_dead = format!("SELECT id, pack FROM dead WHERE {condition} AND id NOT IN live");
        if !self.db.prepare(&still_dead)?.exists([])? {
            return Ok(());
        }
        barrier.exclusively(|recorded| {
            self.mark_recorded(recorded)?;
            let sql = format!("DELETE FROM objects WHERE space = ? AND (id, pack) IN ({still_dead})");
            self.space.index.write_on(&mut self.db, |db| Ok(db.execute(&sql, [self.key]).map(drop)?))
        })
    }

    /// Copies the live objects of old packs that also hold dead ones into new packs. A shared store does this before its
    /// barriers are sealed, so that little is left to copy afterwards.
    pub fn repack(&mut self) -> Result<()> {
        self.db.execute("DROP TABLE IF EXISTS temp.moving", [])?;
        let sql = format!(
            "CREATE TEMP TABLE moving AS SELECT id, kind, name, start, length FROM objects JOIN ({OLD_PACKS}) p USING (pack)
             WHERE space = ?1 AND kept < p.objects AND id IN live ORDER BY pack, start"
        );
        self.db.execute(&sql, [self.key])?;
        let mut moving = self.db.prepare("SELECT * FROM moving ORDER BY rowid")?;
        let mut draft = Draft::default();
        for row in moving.query_map([], |row| row.try_into())? {
            let (id, kind, pack, offset, length): ([u8; 32], u8, String, u32, u32) = row?;
            draft.push(ObjectId(id), Kind::parse(kind)?, &self.space.get_range(&pack, offset, length)?);
            if draft.is_full() {
                self.space.publish(&std::mem::take(&mut draft))?;
            }
        }
        self.space.publish(&draft)
    }

    /// Frees the garbage of a shared store: the unused old packs, and those that crashes left. `recorded` is what all
    /// servers returned from [`Barrier::seal`], and their barriers must stay sealed until this returns.
    pub fn remove_shared(mut self, recorded: Vec<ObjectId>) -> Result<Collected> {
        let Some(remote) = self.space.remote.clone() else {
            return Err(Error::Invalid("the store is not shared".into()));
        };
        self.space.catch_up()?;
        self.mark_recorded(recorded)?;
        self.repack()?;
        let mut unused: HashSet<String> = self.unused_packs()?.into_iter().collect();
        for name in &self.stored {
            if !self.is_indexed(name)? {
                unused.insert(name.clone());
            }
        }
        remote.remove(unused.into_iter().collect())?;
        Ok(self.finish())
    }

    /// The old packs that no live object is read from.
    fn unused_packs(&self) -> Result<Vec<String>> {
        let mut names = self.db.prepare(&format!("SELECT name FROM ({OLD_PACKS}) WHERE kept = 0"))?;
        Ok(names.query_map([self.key], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    fn is_indexed(&self, pack: &str) -> Result<bool> {
        let mut indexed = self.db.prepare_cached("SELECT 1 FROM packs WHERE space = ? AND name = ?")?;
        Ok(indexed.exists(params![self.key, pack])?)
    }

    fn finish(self) -> Collected {
        self.space.liveness.watch_spared(&self.spared);
        if self.spared.is_empty() { Collected::Everything } else { Collected::SparedSome }
    }
}
