//! The queries for runs, events and snapshots.

use std::sync::Arc;

use ax_core::Timestamp;
use ax_core::event::Entry;
use ax_core::id::{Atespace, Epoch, ObjectId, RunId, Seq, SnapshotId};
use ax_core::resource::{Kind, Name};
use ax_core::summary::{Need, Summary};
use rusqlite::{Connection, OptionalExtension, Params, params};

use crate::{Error, Filter, PAGE_BYTES, Record, RunCount, need_column, storage};

/// The SQL for a run's last seq. It is looked up and not stored, so that an append need not touch the run's row.
pub(crate) const LAST_SEQ: &str = "coalesce((SELECT max(seq) FROM events WHERE run = runs.key), fork_seq)";

fn records(connection: &Connection, clauses: &str, params: impl Params) -> Result<Vec<Record>, Error> {
    let query =
        format!("SELECT id, atespace, name, epoch, {LAST_SEQ}, summary FROM runs WHERE name IS NOT NULL AND {clauses}");
    let mut statement = connection.prepare_cached(&query)?;
    let rows = statement.query_and_then(params, |row| {
        let summary: Summary = serde_json::from_str(&row.get::<_, String>(5)?)?;
        let atespace = row.get::<_, String>(1)?.parse().map_err(storage)?;
        Ok(Record {
            id: RunId(uuid::Uuid::from_bytes(row.get(0)?)),
            name: Name { atespace, kind: summary.kind, name: row.get(2)? },
            epoch: Epoch(row.get(3)?),
            last_seq: Seq(row.get(4)?),
            summary: Arc::new(summary),
        })
    })?;
    rows.collect()
}

pub(super) fn get(connection: &Connection, run: RunId) -> Result<Option<Record>, Error> {
    Ok(records(connection, "id = ?", [run.0.as_bytes()])?.pop())
}

pub(super) fn find(connection: &Connection, name: &Name) -> Result<Option<Record>, Error> {
    let params = [name.atespace.as_str(), name.kind.name(), &name.name];
    Ok(records(connection, "atespace = ? AND kind = ? AND name = ?", params)?.pop())
}

pub(super) fn list(
    connection: &Connection,
    filter: &Filter,
    after: Option<RunId>,
    limit: usize,
) -> Result<Vec<Record>, Error> {
    let after = after.map_or([0; 16], |run| run.0.into_bytes());
    let page = |clauses: &str, values: &[&dyn rusqlite::ToSql]| {
        let values = [values, params![after, limit]].concat();
        records(connection, &format!("{clauses} AND id > ? ORDER BY id LIMIT ?"), values.as_slice())
    };
    let needing = |need, atespace: Option<&Atespace>| match atespace {
        Some(atespace) => page("need > 0 AND need = ? AND atespace = ?", params![need_column(need), atespace.as_str()]),
        None => page("need > 0 AND need = ?", params![need_column(need)]),
    };
    match filter {
        Filter::Kind(kind, Some(atespace)) => {
            page("kind = ? AND atespace = ?", params![kind.name(), atespace.as_str()])
        }
        // The `+` has SQLite walk the ids in order, rather than sort all runs of the kind for each page.
        Filter::Kind(kind, None) => page("+kind = ?", params![kind.name()]),
        Filter::ChildrenOf(parent) => page("parent = ?", params![parent.0.as_bytes()]),
        Filter::Needing(need, atespace) => needing(*need, atespace.as_ref()),
        Filter::Queued(atespace) => needing(Need::Admission, Some(atespace)),
        Filter::Undriven | Filter::Driven => needing(Need::Driver, None),
        Filter::Timers => records(connection, "wake_at IS NOT NULL ORDER BY wake_at LIMIT ?", [limit]),
        // The `+` has SQLite use the index of the timers, rather than walk all runs.
        Filter::TasksWakingAfter(time) => {
            let clauses = "wake_at > ? AND +kind = ? AND +id > ? ORDER BY +id LIMIT ?";
            records(connection, clauses, params![time.as_microsecond(), Kind::Task.name(), after, limit])
        }
    }
}

pub(super) fn queues(connection: &Connection) -> Result<Vec<Atespace>, Error> {
    // The loop makes one index lookup for each atespace, however long its queue is.
    let mut statement =
        connection.prepare_cached("SELECT min(atespace) FROM runs WHERE need > 0 AND need = ? AND atespace > ?")?;
    let mut queues: Vec<Atespace> = Vec::new();
    loop {
        let params = params![need_column(Need::Admission), queues.last().map_or("", Atespace::as_str)];
        let Some(next) = statement.query_row(params, |row| row.get::<_, Option<String>>(0))? else { return Ok(queues) };
        queues.push(next.parse().map_err(storage)?);
    }
}

pub(super) fn count(connection: &Connection, atespace: &Atespace) -> Result<u64, Error> {
    let mut query = connection.prepare_cached("SELECT count(name) FROM runs WHERE atespace = ?")?;
    Ok(query.query_row([atespace.as_str()], |row| row.get::<_, i64>(0))?.cast_unsigned())
}

pub(super) fn totals(connection: &Connection) -> Result<crate::Totals, Error> {
    let query = "SELECT page_count * page_size, (SELECT count(*) FROM runs WHERE need > 0 AND need = ?) \
                 FROM pragma_page_count, pragma_page_size";
    let mut counts = connection.prepare_cached("SELECT kind, phase, reason, runs FROM run_counts")?;
    let runs = counts.query_map([], |row| {
        Ok(RunCount { kind: row.get(0)?, phase: row.get(1)?, reason: row.get(2)?, runs: row.get(3)? })
    });
    let runs = runs?.collect::<Result<_, _>>()?;
    let totals = |row: &rusqlite::Row<'_>| Ok(crate::Totals { bytes: row.get(0)?, queued: row.get(1)?, runs });
    Ok(connection.query_row(query, [need_column(Need::Admission)], totals)?)
}

/// Finds the run that stores event `seq`, among `key` and the runs that it was forked from. Returns that run's key, and
/// its last seq that `key` shares.
pub(super) fn holder(connection: &Connection, mut key: i64, seq: Seq) -> Result<(i64, i64), Error> {
    let mut statement =
        connection.prepare_cached("SELECT fork_key, fork_seq FROM runs WHERE key = ? AND fork_seq >= ?")?;
    let mut last = i64::MAX;
    while let Some((Some(source), fork_seq)) =
        statement.query_row(params![key, seq.0], |row| Ok((row.get(0)?, row.get(1)?))).optional()?
    {
        (key, last) = (source, last.min(fork_seq));
    }
    Ok((key, last))
}

pub(super) fn key(connection: &Connection, run: RunId) -> Result<Option<i64>, Error> {
    let mut statement = connection.prepare_cached("SELECT key FROM runs WHERE id = ? AND name IS NOT NULL")?;
    Ok(statement.query_row([run.0.as_bytes()], |row| row.get(0)).optional()?)
}

pub(super) fn events(connection: &Connection, run: RunId, after: Seq) -> Result<Vec<Entry>, Error> {
    let key = key(connection, run)?.ok_or(Error::NotFound)?;
    let (key, last) = holder(connection, key, after.next())?;
    let mut statement = connection
        .prepare_cached("SELECT seq, time, body FROM events WHERE run = ? AND seq > ? AND seq <= ? ORDER BY seq")?;
    let mut rows = statement.query(params![key, after.0, last])?;
    let (mut entries, mut bytes) = (Vec::new(), 0);
    while bytes < PAGE_BYTES
        && let Some(row) = rows.next()?
    {
        let body = row.get_ref(2)?.as_str().map_err(storage)?;
        bytes += body.len() + 256;
        let time = Timestamp::from_microsecond(row.get(1)?).map_err(storage)?;
        entries.push(Entry::from_body(Seq(row.get(0)?), time, body)?);
    }
    Ok(entries)
}

pub(super) fn snapshots(connection: &Connection, atespace: &Atespace) -> Result<Vec<SnapshotId>, Error> {
    let mut statement = connection
        .prepare_cached("SELECT DISTINCT snapshot FROM runs JOIN snapshots ON run = key WHERE atespace = ?")?;
    Ok(statement.query_map([atespace.as_str()], |row| row.get(0).map(ObjectId))?.collect::<Result<_, _>>()?)
}
