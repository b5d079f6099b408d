//! The queries for runs and resources.

use std::sync::Arc;

use ax_core::Timestamp;
use ax_core::event::Entry;
use ax_core::id::{Atespace, Epoch, RunId, Seq};
use ax_core::resource::{Kind, Name};
use ax_core::summary::{Need, Summary};
use tokio_postgres::Row;
use uuid::Uuid;

use super::Postgres;
use super::pool::Params;
use crate::{Error, Filter, PendingNotice, Record, Resource, RunCount, need_column, storage};

pub(super) const RECORD: &str = "id, atespace, name, epoch, last_seq, summary";
pub(super) const BY_NAME: &str = "atespace = $1 AND kind = $2 AND name = $3";
/// How long a run waits for the worker that has its files, before another worker may take it.
const AFFINITY_WAIT: &str = "interval '1s'";

pub(super) fn atespace(row: &Row, column: usize) -> Result<Atespace, Error> {
    row.try_get::<_, &str>(column)?.parse().map_err(storage)
}

pub(super) fn count(row: &Row, column: usize) -> Result<u64, Error> {
    Ok(row.try_get::<_, i64>(column)?.cast_unsigned())
}

pub(super) fn record(row: &Row) -> Result<Record, Error> {
    let summary: Summary = serde_json::from_str(row.try_get(5)?)?;
    Ok(Record {
        id: RunId(row.try_get(0)?),
        name: Name { atespace: atespace(row, 1)?, kind: summary.kind, name: row.try_get(2)? },
        epoch: Epoch(count(row, 3)?),
        last_seq: Seq(count(row, 4)?),
        summary: Arc::new(summary),
    })
}

pub(super) fn entry(row: &Row) -> Result<Entry, Error> {
    let time = Timestamp::from_microsecond(row.try_get(1)?).map_err(storage)?;
    Ok(Entry::from_body(Seq(count(row, 0)?), time, row.try_get(2)?)?)
}

pub(super) fn notice(row: &Row) -> Result<PendingNotice, Error> {
    Ok(PendingNotice {
        run: RunId(row.try_get(0)?),
        seq: Seq(count(row, 1)?),
        due_at: Timestamp::from_microsecond(row.try_get(2)?).map_err(storage)?,
        tries: count(row, 3)?.try_into().map_err(storage)?,
        notice: serde_json::from_str(row.try_get(4)?)?,
    })
}

pub(super) fn run_count(row: &Row) -> Result<RunCount, Error> {
    Ok(RunCount { kind: row.try_get(0)?, phase: row.try_get(1)?, reason: row.try_get(2)?, runs: row.try_get(3)? })
}

/// Returns the name as a query parameter, or `None` if it has a NUL. PostgreSQL rejects a NUL, and no stored name has
/// one.
pub(super) fn searchable(name: &Name) -> Option<&str> {
    Some(name.name.as_str()).filter(|name| !name.contains('\0'))
}

pub(super) fn bounds(after: Option<RunId>, limit: usize) -> (Uuid, i64) {
    (after.map_or(Uuid::nil(), |run| run.0), limit.try_into().unwrap_or(i64::MAX))
}

/// Returns the SQL condition that the server `me` may take a run. No other server may hold the run's family. If the run
/// prefers another worker, it must have waited for that worker long enough, counted from `since`.
fn is_open_to(me: &str, since: &str) -> String {
    format!(
        "NOT EXISTS (SELECT FROM leases WHERE leases.family = runs.family AND server <> {me})
         AND ({since} < now() - {AFFINITY_WAIT} OR NOT EXISTS (SELECT FROM servers WHERE id = prefers AND id <> {me} AND takes_runs))"
    )
}

impl Postgres {
    pub(super) async fn records(&self, clauses: &str, params: Params<'_>) -> Result<Vec<Record>, Error> {
        let sql = format!("SELECT {RECORD} FROM runs WHERE name IS NOT NULL AND {clauses}");
        self.pool.query(&sql, params).await?.iter().map(record).collect()
    }

    pub(super) async fn filtered(
        &self,
        filter: &Filter,
        after: Option<RunId>,
        limit: usize,
    ) -> Result<Vec<Record>, Error> {
        let ((after, limit), me) = (bounds(after, limit), self.me.0);
        // The need is written into the SQL and is not a parameter, so that the plan can use the partial index.
        let needing = |need: &Need| format!("need = {}", need_column(*need));
        let own_lease = "EXISTS (SELECT FROM leases WHERE run = runs.id AND server = $3)";
        let (kind, mut params): (&str, Vec<&(dyn tokio_postgres::types::ToSql + Sync)>);
        params = vec![&after, &limit];
        let (mut clauses, atespace) = match filter {
            Filter::Timers => {
                let open = is_open_to("$1", "to_timestamp(wake_at / 1e6)");
                let clauses = format!("wake_at IS NOT NULL AND {open} ORDER BY wake_at LIMIT $2");
                return self.records(&clauses, &[&me, &limit]).await;
            }
            Filter::TasksWakingAfter(time) => {
                let clauses = "wake_at > $3 AND kind = $4 AND id > $1 ORDER BY id LIMIT $2";
                return self.records(clauses, &[&after, &limit, &time.as_microsecond(), &Kind::Task.name()]).await;
            }
            Filter::Kind(wanted, atespace) => {
                kind = wanted.name();
                params.push(&kind);
                ("kind = $3".into(), atespace.as_ref())
            }
            Filter::ChildrenOf(parent) => {
                params.push(&parent.0);
                ("parent = $3".into(), None)
            }
            Filter::Needing(need, atespace) => (needing(need), atespace.as_ref()),
            Filter::Queued(atespace) => {
                params.push(&me);
                (format!("{} AND {}", needing(&Need::Admission), is_open_to("$3", "since")), Some(atespace))
            }
            Filter::Undriven => {
                params.push(&me);
                let open = is_open_to("$3", "since");
                (format!("{} AND NOT parked AND NOT {own_lease} AND {open}", needing(&Need::Driver)), None)
            }
            Filter::Driven => {
                params.push(&me);
                (format!("{} AND {own_lease}", needing(&Need::Driver)), None)
            }
        };
        let atespace = atespace.map(Atespace::as_str);
        if let Some(atespace) = &atespace {
            params.push(atespace);
            clauses += &format!(" AND atespace = ${}", params.len());
        }
        self.records(&format!("{clauses} AND id > $1 ORDER BY id LIMIT $2"), &params).await
    }

    pub(super) async fn select_resources(&self, clauses: &str, params: Params<'_>) -> Result<Vec<Resource>, Error> {
        let rows = self.pool.query(&format!("SELECT body FROM resources WHERE {clauses}"), params).await?;
        rows.iter().map(|row| Ok(serde_json::from_str(row.try_get(0)?)?)).collect()
    }

    /// Returns the runs that notifications have named, each with whether it has been deleted.
    pub async fn changed_runs(&self, runs: &[RunId]) -> Result<Vec<(Record, bool)>, Error> {
        let sql = format!(
            "SELECT {RECORD}, false FROM runs WHERE name IS NOT NULL AND id = ANY($1)
             UNION ALL SELECT id, atespace, name, 0, last_seq, body, true FROM removed WHERE id = ANY($1) ORDER BY id"
        );
        let rows = self.pool.query(&sql, &[&uuids(runs)]).await?;
        rows.iter().map(|row| Ok((record(row)?, row.try_get(6)?))).collect()
    }

    /// Returns the resources that notifications have named, each with whether it has been deleted.
    pub async fn edited_resources(&self, resources: &[RunId]) -> Result<Vec<(Resource, bool)>, Error> {
        let sql = "SELECT body, false, id FROM resources WHERE id = ANY($1)
                   UNION ALL SELECT body, true, id FROM removed WHERE id = ANY($1) ORDER BY id";
        let rows = self.pool.query(sql, &[&uuids(resources)]).await?;
        rows.iter().map(|row| Ok((serde_json::from_str(row.try_get(0)?)?, row.try_get(1)?))).collect()
    }
}

fn uuids(ids: &[RunId]) -> Vec<Uuid> {
    ids.iter().map(|id| id.0).collect()
}
