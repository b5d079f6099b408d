//! The statements for saved states.

use ax_core::id::{RunId, Seq};
use ax_core::state::FOLD_VERSION;
use rusqlite::{Connection, OptionalExtension, params};

use super::read;
use crate::{Error, KEPT_STATES, SavedState};

pub(super) fn save(connection: &Connection, run: RunId, SavedState { seq, bytes }: &SavedState) -> Result<(), Error> {
    let Some(key) = read::key(connection, run)? else { return Ok(()) };
    let key = read::holder(connection, key, *seq)?.0;
    connection
        .prepare_cached("INSERT OR REPLACE INTO states (run, seq, version, state) VALUES (?, ?, ?, ?)")?
        .execute(params![key, seq.0, FOLD_VERSION, bytes])?;
    connection
        .prepare_cached(
            "DELETE FROM states WHERE run = ?1 AND (version <> ?2 OR seq <> ?3
                 AND seq NOT IN (SELECT seq FROM states WHERE run = ?1 AND version = ?2 ORDER BY seq DESC LIMIT ?4))",
        )?
        .execute(params![key, FOLD_VERSION, seq.0, KEPT_STATES])?;
    Ok(())
}

pub(super) fn find(connection: &Connection, run: RunId, until: Seq) -> Result<Option<SavedState>, Error> {
    let mut latest = connection.prepare_cached(
        "SELECT seq, state FROM states WHERE run = ? AND seq <= ? AND version = ? ORDER BY seq DESC LIMIT 1",
    )?;
    let mut source = connection.prepare_cached("SELECT fork_key, min(fork_seq, ?) FROM runs WHERE key = ?")?;
    let mut at = (read::key(connection, run)?, until.0);
    while let (Some(key), until) = at {
        let saved = |row: &rusqlite::Row<'_>| Ok(SavedState { seq: Seq(row.get(0)?), bytes: row.get(1)? });
        if let Some(saved) = latest.query_row(params![key, until, FOLD_VERSION], saved).optional()? {
            return Ok(Some(saved));
        }
        at = source.query_row(params![until, key], |row| Ok((row.get(0)?, row.get(1)?)))?;
    }
    Ok(None)
}
