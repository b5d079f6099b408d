//! Garbage collection.
//!
//! Dead objects leave the index in one transaction, live ones move out of mixed packs, and only then are packs
//! deleted. A kill between any two steps leaves a valid store whose garbage the next collection finds.

use ax_core::id::{ObjectId, SnapshotId};
use rusqlite::{Connection, params};

use crate::error::Result;
use crate::index::SpaceKey;
use crate::object::Kind;
use crate::pack::Draft;
use crate::{Space, empty};

impl Space {
    /// Frees all that `roots` do not reach and returns the number of bytes. A missing root is an error that frees
    /// nothing.
    ///
    /// Nothing may write to this space meanwhile. Readers of what stays may run.
    pub fn collect(&self, roots: &[SnapshotId]) -> Result<u64> {
        self.catch_up()?;
        let (key, before) = (self.key()?, self.stored_bytes()?);
        let mut db = self.index.connect()?;
        self.mark(&db, roots)?;
        self.index
            .write_on(&mut db, |db| Ok(db.execute("DELETE FROM objects WHERE space = ? AND id NOT IN live", [key])?))?;
        self.empty_mixed_packs(&db, key)?;
        self.index.write(|db| {
            let sql = "DELETE FROM packs WHERE space = ?1 AND pack NOT IN (SELECT pack FROM objects WHERE space = ?1)";
            Ok(db.execute(sql, [key])?)
        })?;
        self.delete_unindexed(&db, key)?;
        Ok(before.saturating_sub(self.stored_bytes()?))
    }

    fn delete_unindexed(&self, db: &Connection, key: SpaceKey) -> Result<()> {
        if let Some(remote) = &self.remote {
            let mut names = db.prepare("SELECT name FROM packs WHERE space = ?")?;
            return remote.keep(names.query_map([key], |row| row.get(0))?.collect::<Result<_, _>>()?);
        }
        let mut indexed = db.prepare("SELECT 1 FROM packs WHERE space = ? AND name = ?")?;
        for listed in self.packs.list()? {
            let (name, _) = listed?;
            if !indexed.exists(params![key, name])? {
                self.packs.delete(&name)?;
            }
        }
        Ok(())
    }

    pub fn stored_bytes(&self) -> Result<u64> {
        if let Some(remote) = &self.remote {
            return remote.stored_bytes();
        }
        // The first use of a space makes its folder.
        self.key()?;
        self.packs.list()?.map(|listed| listed.map(|(_, size)| size)).sum()
    }

    /// Fills the temporary table `live`, which spills to disk where a set in memory would grow with the store.
    fn mark(&self, db: &Connection, roots: &[SnapshotId]) -> Result<()> {
        db.execute_batch("CREATE TEMP TABLE live (id BLOB PRIMARY KEY) WITHOUT ROWID; BEGIN")?;
        let mut insert = db.prepare("INSERT OR IGNORE INTO live VALUES (?)")?;
        let mut pending = roots.to_vec();
        while let Some(id) = pending.pop() {
            let new = id != empty() && insert.execute([id.0])? == 1;
            if new && self.find(id)?.kind != Kind::Chunk {
                pending.extend(self.read(id)?.0.references()?);
            }
        }
        Ok(db.execute_batch("COMMIT")?)
    }

    fn empty_mixed_packs(&self, db: &Connection, key: SpaceKey) -> Result<()> {
        db.execute(
            "CREATE TEMP TABLE moving AS
             SELECT id, kind, name, start, length FROM objects o JOIN packs USING (pack)
             WHERE o.space = ?1 AND pack IN (
                 SELECT pack FROM (SELECT pack, count(*) AS kept FROM objects WHERE space = ?1 GROUP BY pack)
                 JOIN packs p USING (pack) WHERE kept < p.objects
             ) ORDER BY pack, start",
            [key],
        )?;
        let mut moving = db.prepare("SELECT * FROM moving ORDER BY rowid")?;
        let mut draft = Draft::default();
        for row in moving.query_map([], |row| row.try_into())? {
            let (id, kind, pack, offset, length): ([u8; 32], u8, String, u32, u32) = row?;
            draft.push(ObjectId(id), Kind::parse(kind)?, &self.get_range(&pack, offset, length)?);
            if draft.is_full() {
                self.publish(&std::mem::take(&mut draft))?;
            }
        }
        self.publish(&draft)
    }
}
