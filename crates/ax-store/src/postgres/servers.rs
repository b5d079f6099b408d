//! The servers of a database, their leases, and which of them holds a run.

use std::time::Duration;

use ax_core::id::{Epoch, RunId};
use ax_core::worker::Worker;
use serde::{Deserialize, Serialize};

use super::write::Job;
use super::{Fence, Postgres};
use crate::{Error, ServerId};

/// A server, as it last described itself.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub id: ServerId,
    /// The address at which other servers reach this one. A server without an address must be the only one.
    pub address: Option<String>,
    pub worker: Worker,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RunLocation {
    Held(ServerId),
    /// No server holds the run. This names the worker that last did.
    Free(Option<ServerId>),
}

impl Postgres {
    /// Takes a lease, or returns a server that cannot share the database with this one. `instance` is the same for a
    /// server and for the one that it replaces.
    pub async fn join(&self, own: &Member, instance: &str, lease: Duration) -> Result<Option<Member>, Error> {
        let (alone, takes_runs, body) = (own.address.is_none(), own.worker.takes_runs(), serde_json::to_string(own)?);
        let sql = "SELECT join_servers($1, $2, $3, $4, $5, $6)";
        let rows =
            self.lease.query(sql, &[&self.me.0, &instance, &alone, &takes_runs, &lease.as_secs_f64(), &body]).await?;
        Ok(rows[0].try_get::<_, Option<&str>>(0)?.map(serde_json::from_str).transpose()?)
    }

    /// Installs the check of this server's lease. From now on, queries wait for an unreachable database, and fail once
    /// `fence` returns false.
    pub fn set_fence(&self, fence: Fence) {
        self.pool.database.fence.get_or_init(|| fence);
    }

    /// Makes the lease last for `lease` from now, by the database's clock.
    pub async fn renew(&self, own: &Member, lease: Duration) -> Result<(), Error> {
        let sql = "UPDATE servers SET expires = clock_timestamp() + $2 * interval '1s', takes_runs = $3, body = $4
                   WHERE id = $1 RETURNING id";
        let (seconds, takes_runs, body) = (lease.as_secs_f64(), own.worker.takes_runs(), serde_json::to_string(own)?);
        self.lease
            .query(sql, &[&self.me.0, &seconds, &takes_runs, &body])
            .await?
            .pop()
            .map(drop)
            .ok_or(Error::LeaseEnded)
    }

    /// Ends the leases that have run out, which frees their runs, and returns the servers that are left.
    pub async fn members(&self) -> Result<Vec<Member>, Error> {
        let sql = "WITH late AS (SELECT id FROM servers WHERE expires < clock_timestamp() FOR UPDATE SKIP LOCKED),
                        gone AS (DELETE FROM servers WHERE id IN (SELECT id FROM late) RETURNING id),
                        forgotten AS (DELETE FROM removed WHERE time < now() - interval '5min')
                   SELECT body FROM servers WHERE id NOT IN (SELECT id FROM gone) ORDER BY id";
        self.pool.query(sql, &[]).await?.iter().map(|row| Ok(serde_json::from_str(row.try_get(0)?)?)).collect()
    }

    pub(super) async fn leave(&self) -> Result<(), Error> {
        let sql = "WITH gone AS (DELETE FROM servers WHERE id = $1) SELECT pg_notify('ax', 'servers work')";
        self.pool.query(sql, &[&self.me.0]).await.map(drop)
    }

    pub async fn locate(&self, run: RunId) -> Result<RunLocation, Error> {
        let sql = "SELECT (SELECT server FROM leases WHERE leases.family = runs.family LIMIT 1), prefers
                   FROM runs WHERE id = $1 AND name IS NOT NULL";
        let row = self.pool.query(sql, &[&run.0]).await?.pop().ok_or(Error::NotFound)?;
        let server = |column: usize| row.try_get::<_, Option<uuid::Uuid>>(column).map(|id| id.map(ServerId));
        Ok(server(0)?.map_or(RunLocation::Free(server(1)?), RunLocation::Held))
    }

    /// Releases a run that was claimed in `epoch`, after all commits so far. `idle` says that its driver had nothing to
    /// do, so that no other worker need try.
    pub fn release(&self, run: RunId, epoch: Epoch, idle: bool) {
        // The writer stops only with the process, whose leases then end.
        let _ = self.jobs.send(Job::release(run, epoch, idle));
    }
}
