//! The SQLite index that says which pack holds an object.
//!
//! A pack is synced before its rows, and the rows before anyone sees them, so a crash leaves at worst a pack that
//! nothing names. The one exception is the rows for what is appended to a space's open pack, which `rebuild` can find again.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use ax_core::id::ObjectId;
use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};

use crate::error::{Error, Result};
use crate::object::Kind;
use crate::pack::Slot;

const VERSION: u32 = 2;
const IDLE_READERS: usize = 4;
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS spaces (space INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);
    CREATE TABLE IF NOT EXISTS packs (
        pack INTEGER PRIMARY KEY, space INTEGER NOT NULL, name TEXT NOT NULL, objects INTEGER NOT NULL,
        UNIQUE (space, name)
    );
    CREATE TABLE IF NOT EXISTS objects (
        space INTEGER NOT NULL, id BLOB NOT NULL, kind INTEGER NOT NULL,
        pack INTEGER NOT NULL, start INTEGER NOT NULL, length INTEGER NOT NULL,
        PRIMARY KEY (space, id)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS open_packs (space INTEGER PRIMARY KEY, name TEXT NOT NULL);";

/// An atespace's number in the index.
pub(crate) type SpaceKey = i64;

#[derive(PartialEq, Eq)]
pub(crate) struct Location {
    pub(crate) pack: String,
    pub(crate) kind: Kind,
    pub(crate) offset: u32,
    pub(crate) length: u32,
}

pub(crate) struct Index {
    path: PathBuf,
    writers: Mutex<Writers>,
    readers: Mutex<Vec<Connection>>,
}

struct Writers {
    synced: Connection,
    unsynced: Connection,
}

impl Index {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let writer = connect(path)?;
        match writer.pragma_query_value(None, "user_version", |row| row.get(0))? {
            VERSION => {}
            0 | 1 => {
                writer.pragma_update(None, "journal_mode", "WAL")?;
                writer.execute_batch(&format!("BEGIN IMMEDIATE; {SCHEMA} PRAGMA user_version = {VERSION}; COMMIT"))?;
            }
            version => return Err(Error::Version { what: "the snapshot index", version }),
        }
        let unsynced = connect(path)?;
        unsynced.execute_batch("PRAGMA synchronous = NORMAL")?;
        Ok(Self {
            path: path.into(),
            writers: Mutex::new(Writers { synced: writer, unsynced }),
            readers: Mutex::default(),
        })
    }

    /// Turns off syncing, for an index that does not outlive the process.
    pub(crate) fn without_syncs(self) -> Result<Self> {
        self.writers.lock().unwrap_or_else(PoisonError::into_inner).synced.execute_batch("PRAGMA synchronous = OFF")?;
        Ok(self)
    }

    /// Opens a connection for the caller alone, whose temporary tables end with it.
    pub(crate) fn connect(&self) -> Result<Connection> {
        connect(&self.path)
    }

    /// Writes the index as it is at one moment into a new file.
    pub(crate) fn copy_to(&self, path: &Path) -> Result<()> {
        let text = path.to_str().ok_or_else(|| Error::Invalid(format!("{path:?} is not UTF-8")))?;
        self.connect()?.execute("VACUUM INTO ?", [text])?;
        Ok(connect(path)?.pragma_update(None, "journal_mode", "WAL")?)
    }

    pub(crate) fn read<T>(&self, query: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let idle = self.readers.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let connection = idle.map_or_else(|| self.connect(), Ok)?;
        let result = query(&connection);
        let mut readers = self.readers.lock().unwrap_or_else(PoisonError::into_inner);
        if readers.len() < IDLE_READERS {
            readers.push(connection);
        }
        result
    }

    /// Runs `change` in one durable transaction.
    pub(crate) fn write<T>(&self, change: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        transact(&mut self.writers.lock().unwrap_or_else(PoisonError::into_inner).synced, change)
    }

    /// Runs `change` in a transaction that a power cut may undo, unless a later `write` has changed something.
    pub(crate) fn write_unsynced<T>(&self, change: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        transact(&mut self.writers.lock().unwrap_or_else(PoisonError::into_inner).unsynced, change)
    }

    /// Does the same as `write`, on a connection that holds temporary tables.
    pub(crate) fn write_on<T>(&self, own: &mut Connection, change: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let _turn = self.writers.lock().unwrap_or_else(PoisonError::into_inner);
        transact(own, change)
    }
}

fn connect(path: &Path) -> Result<Connection> {
    let connection = Connection::open(path)?;
    connection.busy_timeout(Duration::from_secs(60))?;
    connection.execute_batch("PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 4194304")?;
    Ok(connection)
}

fn transact<T>(connection: &mut Connection, change: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let result = change(&transaction)?;
    transaction.commit()?;
    Ok(result)
}

pub(crate) fn find_space(db: &Connection, name: &str) -> Result<Option<SpaceKey>> {
    Ok(db.prepare_cached("SELECT space FROM spaces WHERE name = ?")?.query_row([name], |row| row.get(0)).optional()?)
}

pub(crate) fn locate(db: &Connection, space: SpaceKey, id: ObjectId) -> Result<Option<Location>> {
    let sql = "SELECT name, kind, start, length FROM objects o JOIN packs USING (pack) WHERE o.space = ? AND id = ?";
    let found = db.prepare_cached(sql)?.query_row(params![space, id.0], |row| row.try_into()).optional()?;
    found
        .map(|(pack, kind, offset, length)| Ok(Location { pack, kind: Kind::parse(kind)?, offset, length }))
        .transpose()
}

/// Records `count` objects of a pack, of which `slots` are usable. One that another pack holds too is read from this one
/// from now on.
pub(crate) fn add_pack(db: &Connection, space: SpaceKey, name: &str, count: usize, slots: &[Slot]) -> Result<()> {
    let count = i64::try_from(count).unwrap_or(i64::MAX);
    let sql = "INSERT INTO packs (space, name, objects) VALUES (?, ?, ?)
               ON CONFLICT DO UPDATE SET objects = objects + excluded.objects RETURNING pack";
    let pack: i64 = db.prepare_cached(sql)?.query_row(params![space, name, count], |row| row.get(0))?;
    let mut insert = db.prepare_cached("INSERT OR REPLACE INTO objects VALUES (?, ?, ?, ?, ?, ?)")?;
    // In the order of the table's key, each of its pages is visited once.
    let mut slots = Vec::from_iter(slots);
    slots.sort_by_key(|slot| slot.id.0);
    for slot in slots {
        insert.execute(params![space, slot.id.0, slot.kind as u8, pack, slot.offset, slot.length])?;
    }
    Ok(())
}

/// Returns the pack whose end a power cut may have taken out of the index.
pub(crate) fn open_pack(db: &Connection, space: SpaceKey) -> Result<Option<String>> {
    Ok(db.query_row("SELECT name FROM open_packs WHERE space = ?", [space], |row| row.get(0)).optional()?)
}

pub(crate) fn set_open_pack(db: &Connection, space: SpaceKey, name: Option<&str>) -> Result<()> {
    match name {
        Some(name) => db.execute("INSERT OR REPLACE INTO open_packs VALUES (?, ?)", params![space, name]),
        None => db.execute("DELETE FROM open_packs WHERE space = ?", [space]),
    }?;
    Ok(())
}
