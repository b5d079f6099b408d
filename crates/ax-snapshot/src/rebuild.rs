//! Indexes an atespace that the index does not know, from whatever packs it has.

use rusqlite::Connection;

use crate::error::{Error, Result};
use crate::index::{self, Index, SpaceKey};
use crate::object::{Object, empty};
use crate::pack::{self, Packs};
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
            let (name, size) = listed?;
            if name.ends_with(pack::SUFFIX) {
                match index_pack(db, space, packs, &name, size) {
                    // One damaged table must not take the snapshots that do not need its pack.
                    Ok(()) | Err(Error::Corrupt(_)) => {}
                    Err(error) => return Err(error),
                }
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

fn index_pack(db: &Connection, space: SpaceKey, packs: &Packs, name: &str, size: u64) -> Result<()> {
    let bytes = packs.get_range(name, 0, usize::try_from(size).unwrap_or(usize::MAX))?;
    let slots = pack::read_table(name, &bytes)?;
    let (count, mut sound) = (slots.len(), Vec::new());
    let mut add_edge = db.prepare_cached("INSERT OR IGNORE INTO edges VALUES (?, ?)")?;
    for slot in slots {
        let transfer = bytes.get(slot.offset as usize..).and_then(|rest| rest.get(..slot.length as usize));
        let Some(object) = transfer.and_then(|transfer| Object::verified(slot.id, transfer)) else { continue };
        for child in validate::references(&object)?.into_iter().filter(|child| *child != empty()) {
            add_edge.execute([child.0, slot.id.0])?;
        }
        sound.push(slot);
    }
    index::add_pack(db, space, name, count, &sound)
}
