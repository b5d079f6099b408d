//! Indexes what packs hold and the index lacks: all of an atespace that it does not know, or the end of an open pack.

use std::fs::File;

use rusqlite::Connection;

use crate::error::{At, Result};
use crate::index::{self, Index, SpaceKey};
use crate::object::{Object, empty};
use crate::pack::{self, Packs, Slot};
use crate::validate;

/// Verifies every object, and leaves out those that are damaged or lack a descendant. An interrupted collection
/// leaves the latter in packs.
pub(crate) fn index_space(index: &Index, name: &str, packs: &Packs) -> Result<SpaceKey> {
    index.write(|db| {
        if let Some(space) = index::find_space(db, name)? {
            return Ok(space);
        }
        pack::create_durably(&packs.dir)?;
        db.execute("INSERT INTO spaces (name) VALUES (?)", [name])?;
        let space = db.last_insert_rowid();
        db.execute("CREATE TEMP TABLE edges (child BLOB, parent BLOB, PRIMARY KEY (child, parent)) WITHOUT ROWID", [])?;
        for listed in packs.list()? {
            let (name, _) = listed?;
            if name.ends_with(pack::SUFFIX) {
                index_pack(db, space, packs, &name)?;
            }
        }
        db.execute(
            "WITH RECURSIVE lost (id) AS (
                 SELECT child FROM edges WHERE NOT EXISTS (SELECT 1 FROM objects WHERE space = ?1 AND id = child)
                 UNION SELECT parent FROM edges JOIN lost ON child = lost.id
             ) DELETE FROM objects WHERE space = ?1 AND id IN lost",
            [space],
        )?;
        db.execute("DROP TABLE edges", [])?;
        Ok(space)
    })
}

fn index_pack(db: &Connection, space: SpaceKey, packs: &Packs, name: &str) -> Result<()> {
    let bytes = read_synced(packs, name)?;
    let mut add_edge = db.prepare_cached("INSERT OR IGNORE INTO edges VALUES (?, ?)")?;
    for slots in pack::read_segments(name, &bytes)? {
        let (count, mut sound) = (slots.len(), Vec::new());
        for slot in slots {
            let Some(object) = verified(&bytes, &slot) else { continue };
            for child in validate::references(&object)?.into_iter().filter(|child| *child != empty()) {
                add_edge.execute([child.0, slot.id.0])?;
            }
            sound.push(slot);
        }
        index::add_pack(db, space, name, count, &sound)?;
    }
    Ok(())
}

/// Indexes the segments of a space's open pack whose rows a power cut has taken.
pub(crate) fn recover_open_pack(index: &Index, space: SpaceKey, packs: &Packs) -> Result<()> {
    let Some(name) = index.read(|db| index::open_pack(db, space))? else { return Ok(()) };
    // A pack that is gone fails the reads that need it, and no others.
    if !packs.dir.join(&name).exists() {
        return Ok(());
    }
    let bytes = read_synced(packs, &name)?;
    index.write(|db| {
        let has = |id| Ok::<_, crate::Error>(id == empty() || index::locate(db, space, id)?.is_some());
        for slots in pack::read_segments(&name, &bytes)? {
            for slot in slots {
                if has(slot.id)? {
                    continue;
                }
                let Some(object) = verified(&bytes, &slot) else { continue };
                if validate::references(&object)?
                    .into_iter()
                    .try_fold(true, |all, child| has(child).map(|it| all && it))?
                {
                    index::add_pack(db, space, &name, 1, &[slot])?;
                }
            }
        }
        Ok(())
    })
}

/// A server that was killed may have appended to the pack without a sync, and new snapshots would depend on that.
fn read_synced(packs: &Packs, name: &str) -> Result<Vec<u8>> {
    let path = packs.dir.join(name);
    File::open(&path).and_then(|file| file.sync_data()).at(&path)?;
    packs.read(name)
}

fn verified(pack: &[u8], slot: &Slot) -> Option<Object> {
    Object::verified(slot.id, pack.get(slot.offset as usize..)?.get(..slot.length as usize)?)
}
