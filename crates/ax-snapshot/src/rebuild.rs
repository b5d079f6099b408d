//! Indexes an atespace that the index does not know, from whatever packs it has.

use ax_core::id::ObjectId;
use rusqlite::{Connection, params};

use crate::error::{Error, Result};
use crate::index::{self, Index, SpaceKey};
use crate::object::Kind;
use crate::pack::{self, Packs};
use crate::{empty, space};

pub(crate) fn index_space(index: &Index, name: &str, packs: &Packs) -> Result<SpaceKey> {
    index.write(|db| {
        if let Some(space) = index::find_space(db, name)? {
            return Ok(space);
        }
        pack::create_durably(&packs.dir)?;
        db.execute("INSERT INTO spaces (name) VALUES (?)", [name])?;
        let space = db.last_insert_rowid();
        let mut any = false;
        for listed in packs.list()? {
            let (name, size) = listed?;
            if name.ends_with(pack::SUFFIX) {
                match pack::read_table(packs, &name, size) {
                    Ok(slots) => index::add_pack(db, space, &name, &slots)?,
                    // One damaged pack must not take the snapshots that do not need it.
                    Err(Error::Corrupt(_)) => {}
                    Err(error) => return Err(error),
                }
                any = true;
            }
        }
        if any {
            drop_incomplete(db, space, packs)?;
        }
        Ok(space)
    })
}

/// Forgets damaged objects and those that lack a descendant, as an interrupted collection leaves them in packs.
fn drop_incomplete(db: &Connection, space: SpaceKey, packs: &Packs) -> Result<()> {
    db.execute_batch(
        "CREATE TEMP TABLE edges (child BLOB, parent BLOB, PRIMARY KEY (child, parent)) WITHOUT ROWID;
         CREATE TEMP TABLE damaged (id BLOB)",
    )?;
    let mut objects = db.prepare("SELECT id FROM objects WHERE space = ? AND kind != ? ORDER BY pack, start")?;
    let mut add_edge = db.prepare("INSERT OR IGNORE INTO edges VALUES (?, ?)")?;
    for id in objects.query_map(params![space, Kind::Chunk as u8], |row| row.get(0).map(ObjectId))? {
        let id = id?;
        let location = index::locate(db, space, id)?.ok_or(Error::Missing(id))?;
        match space::fetch(packs, id, &location) {
            Ok((object, _)) => {
                for child in object.references()?.into_iter().filter(|child| *child != empty()) {
                    add_edge.execute([child.0, id.0])?;
                }
            }
            Err(Error::Corrupt(_)) => drop(db.execute("INSERT INTO damaged VALUES (?)", [id.0])?),
            Err(error) => return Err(error),
        }
    }
    db.execute(
        "WITH RECURSIVE lost (id) AS (
             SELECT id FROM damaged
             UNION SELECT child FROM edges WHERE NOT EXISTS (SELECT 1 FROM objects WHERE space = ?1 AND id = child)
             UNION SELECT parent FROM edges JOIN lost ON child = lost.id
         ) DELETE FROM objects WHERE space = ?1 AND id IN lost",
        [space],
    )?;
    Ok(db.execute_batch("DROP TABLE edges; DROP TABLE damaged")?)
}
