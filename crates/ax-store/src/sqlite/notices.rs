//! The statements for the notices that have yet to be posted.

use ax_core::Timestamp;
use ax_core::id::{RunId, Seq};
use rusqlite::{Connection, params};

use crate::{Error, PendingNotice, storage};

pub(super) fn put(connection: &Connection, pending: &PendingNotice) -> Result<(), Error> {
    let PendingNotice { run, seq, due_at, tries, notice } = pending;
    connection
        .prepare_cached("INSERT OR REPLACE INTO notices (run, seq, due_at, tries, body) VALUES (?, ?, ?, ?, ?)")?
        .execute(params![run.0.as_bytes(), seq.0, due_at.as_microsecond(), tries, serde_json::to_string(notice)?])?;
    Ok(())
}

pub(super) fn remove(connection: &Connection, run: RunId, seq: Seq) -> Result<(), Error> {
    connection
        .prepare_cached("DELETE FROM notices WHERE run = ? AND seq = ?")?
        .execute(params![run.0.as_bytes(), seq.0])?;
    Ok(())
}

pub(super) fn list(connection: &Connection, limit: usize) -> Result<Vec<PendingNotice>, Error> {
    let mut statement =
        connection.prepare_cached("SELECT run, seq, due_at, tries, body FROM notices ORDER BY due_at LIMIT ?")?;
    let rows = statement.query_and_then([limit], |row| {
        Ok(PendingNotice {
            run: RunId(uuid::Uuid::from_bytes(row.get(0)?)),
            seq: Seq(row.get(1)?),
            due_at: Timestamp::from_microsecond(row.get(2)?).map_err(storage)?,
            tries: row.get(3)?,
            notice: serde_json::from_str(&row.get::<_, String>(4)?)?,
        })
    });
    rows?.collect()
}
