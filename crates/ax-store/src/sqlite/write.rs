//! The statements that change the database. Each runs inside the writer's transaction.

use ax_core::event::Entry;
use ax_core::id::{Epoch, RunId, Seq};
use ax_core::resource::Name;
use ax_core::summary::Summary;
use rusqlite::{Connection, OptionalExtension, params};

use super::read::{self, LAST_SEQ};
use crate::{Error, FIRST_EPOCH, Write, need_column};

pub(super) fn apply(connection: &Connection, write: &Write) -> Result<(), Error> {
    match write {
        Write::Create { run, name, fork, summary } => create(connection, *run, name, *fork, summary),
        Write::Append { run, epoch, entries, summary } => {
            let (key, last_seq) = owned(connection, *run, *epoch)?;
            append(connection, key, last_seq, entries)?;
            summary.as_ref().map_or(Ok(()), |summary| set_summary(connection, key, summary))
        }
        Write::Rename { run, epoch, name } => rename(connection, owned(connection, *run, *epoch)?.0, name),
        Write::Delete { run, epoch } => delete(connection, owned(connection, *run, *epoch)?.0),
        Write::Put(resource) => super::resources::put(connection, resource),
        Write::Remove { id, version } => super::resources::remove(connection, *id, *version),
        Write::Notice(pending) => super::notices::put(connection, pending),
        Write::Noticed { run, seq } => super::notices::remove(connection, *run, *seq),
    }
}

pub(super) fn start_epoch(connection: &Connection, run: RunId) -> Result<(), Error> {
    connection.prepare_cached("UPDATE runs SET epoch = epoch + 1 WHERE id = ?")?.execute([run.0.as_bytes()])?;
    Ok(())
}

/// Returns the key, the epoch and the last seq of a run.
fn head(connection: &Connection, run: RunId) -> Result<(i64, Epoch, Seq), Error> {
    let mut statement = connection
        .prepare_cached(&format!("SELECT key, epoch, {LAST_SEQ} FROM runs WHERE id = ? AND name IS NOT NULL"))?;
    let head = statement.query_row([run.0.as_bytes()], |row| Ok((row.get(0)?, Epoch(row.get(1)?), Seq(row.get(2)?))));
    head.optional()?.ok_or(Error::NotFound)
}

fn owned(connection: &Connection, run: RunId, epoch: Epoch) -> Result<(i64, Seq), Error> {
    let (key, current, last_seq) = head(connection, run)?;
    if current == epoch { Ok((key, last_seq)) } else { Err(Error::Stale) }
}

fn create(
    connection: &Connection,
    run: RunId,
    name: &Name,
    fork: Option<(RunId, Seq)>,
    summary: &Summary,
) -> Result<(), Error> {
    if read::find(connection, name)?.is_some() {
        return Err(Error::Exists(name.clone()));
    }
    let (fork_key, fork_seq) = match fork {
        None => (None, Seq(0)),
        Some((source, seq)) => match head(connection, source)? {
            (key, _, last_seq) if seq <= last_seq => (Some(read::holder(connection, key, seq)?.0), seq),
            _ => return Err(Error::NotFound),
        },
    };
    let (need, wake_at) = (need_column(summary.need), summary.wake_at());
    connection
        .prepare_cached(
            "INSERT INTO runs (id, atespace, kind, name, parent, fork_key, fork_seq, epoch, need, wake_at, summary)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        )?
        .execute(params![
            run.0.as_bytes(),
            name.atespace.as_str(),
            name.kind.name(),
            name.name,
            summary.belongs_to().map(|holder| holder.0.into_bytes()),
            fork_key,
            fork_seq.0,
            FIRST_EPOCH.0,
            need,
            wake_at.map(|time| time.as_microsecond()),
            serde_json::to_string(summary)?,
        ])?;
    Ok(())
}

fn append(connection: &Connection, key: i64, mut last_seq: Seq, entries: &[Entry]) -> Result<(), Error> {
    for entry @ Entry { seq, time, event, .. } in entries {
        last_seq = last_seq.next();
        if *seq != last_seq {
            return Err(Error::Stale);
        }
        connection
            .prepare_cached("INSERT INTO events (run, seq, time, body) VALUES (?, ?, ?, ?)")?
            .execute(params![key, seq.0, time.as_microsecond(), entry.body()?])?;
        for snapshot in event.snapshots() {
            connection
                .prepare_cached("INSERT OR IGNORE INTO snapshots (run, snapshot, seq) VALUES (?, ?, ?)")?
                .execute(params![key, snapshot.0, seq.0])?;
        }
        // A released snapshot stays if a fork shares the event that names it.
        for snapshot in event.released() {
            connection
                .prepare_cached(
                    "DELETE FROM snapshots WHERE run = ?1 AND snapshot = ?2
                     AND seq > (SELECT coalesce(max(fork_seq), 0) FROM runs WHERE fork_key = ?1)",
                )?
                .execute(params![key, snapshot.0])?;
        }
    }
    Ok(())
}

fn rename(connection: &Connection, key: i64, name: &Name) -> Result<(), Error> {
    if read::find(connection, name)?.is_some() {
        return Err(Error::Exists(name.clone()));
    }
    connection.prepare_cached("UPDATE runs SET name = ? WHERE key = ?")?.execute(params![name.name, key])?;
    Ok(())
}

fn set_summary(connection: &Connection, key: i64, summary: &Summary) -> Result<(), Error> {
    let (need, wake_at) = (need_column(summary.need), summary.wake_at());
    connection.prepare_cached("UPDATE runs SET need = ?, wake_at = ?, summary = ? WHERE key = ?")?.execute(params![
        need,
        wake_at.map(|time| time.as_microsecond()),
        serde_json::to_string(summary)?,
        key
    ])?;
    Ok(())
}

/// Deletes a run, and then the events of its deleted sources that were kept only for this run.
fn delete(connection: &Connection, key: i64) -> Result<(), Error> {
    connection
        .prepare_cached(
            "UPDATE runs SET name = NULL, parent = NULL, need = 0, wake_at = NULL, summary = '' WHERE key = ?",
        )?
        .execute([key])?;
    let mut deleted = Some(key);
    while let Some(key) = deleted {
        let shared: Option<u64> = connection
            .prepare_cached("SELECT max(fork_seq) FROM runs WHERE fork_key = ?")?
            .query_row([key], |row| row.get(0))?;
        for table in ["events", "snapshots", "states"] {
            let statement = format!("DELETE FROM {table} WHERE run = ? AND seq > ?");
            connection.prepare_cached(&statement)?.execute(params![key, shared.unwrap_or(0)])?;
        }
        if shared.is_some() {
            break;
        }
        let source: Option<i64> = connection
            .prepare_cached("DELETE FROM runs WHERE key = ? RETURNING fork_key")?
            .query_row([key], |row| row.get(0))?;
        let mut statement = connection.prepare_cached("SELECT key FROM runs WHERE key = ? AND name IS NULL")?;
        deleted = statement.query_row([source], |row| row.get(0)).optional()?;
    }
    Ok(())
}
