//! The store on PostgreSQL, which also coordinates the servers that share it.

mod copy;
mod database;
mod dsn;
mod history;
mod notifications;
mod packs;
mod pool;
mod read;
mod servers;
#[cfg(test)]
mod tests;
mod tls;
mod write;

use std::sync::Arc;

use async_trait::async_trait;
use ax_core::event::Entry;
use ax_core::id::{Atespace, ObjectId, RunId, Seq, SnapshotId};
use ax_core::resource::{Kind, Name};
use ax_core::state::FOLD_VERSION;
use database::Database;
pub use database::Fence;
pub use notifications::Notification;
pub use packs::{Collection, PackPage};
use pool::Pool;
pub use servers::{Member, RunLocation};
use tokio::sync::{mpsc, oneshot};
use write::Job;

use crate::{
    Error, Filter, KEPT_STATES, PAGE_BYTES, Record, Resource, SavedState, ServerId, Store, Write, need_column, storage,
};

/// One script for each format version, which upgrades the version before it.
const MIGRATIONS: &[&str] = &[
    include_str!("schema.sql"),
    include_str!("version-2.sql"),
    include_str!("version-3.sql"),
    include_str!("version-4.sql"),
    include_str!("version-5.sql"),
    include_str!("version-6.sql"),
];
/// The size of the main pool. Writing, the lease and notifications have one more connection each.
const READERS: usize = 8;

/// One server's handle on the database. It can write once it has [joined](Self::join).
#[derive(Clone)]
pub struct Postgres {
    me: ServerId,
    pool: Arc<Pool>,
    /// The lease has a connection of its own, so that a renewal never waits behind other work.
    lease: Arc<Pool>,
    jobs: mpsc::UnboundedSender<Job>,
}

impl Postgres {
    /// Connects, and creates or upgrades the schema `ax`. A schema that belongs to another program, or is newer, is
    /// left untouched.
    pub async fn connect(dsn: &str) -> Result<Self, Error> {
        let database = Arc::new(Database::new(dsn)?);
        database.check_sessions().await?;
        migrate(&database).await?;
        let (me, (jobs, queue)) = (ServerId(uuid::Uuid::new_v4()), mpsc::unbounded_channel());
        tokio::spawn(write::write_forever(Pool::new(&database, 1), me, queue));
        Ok(Self { me, pool: Pool::new(&database, READERS).into(), lease: Pool::new(&database, 1).into(), jobs })
    }

    pub fn id(&self) -> ServerId {
        self.me
    }

    /// Returns the value of a setting. If it has none yet, `proposed` is stored first.
    pub async fn setting_or_insert(&self, name: &str, proposed: &str) -> Result<String, Error> {
        let sql = "INSERT INTO settings VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET name = $1 RETURNING value";
        Ok(self.pool.query(sql, &[&name, &proposed]).await?.swap_remove(0).try_get(0)?)
    }

    pub async fn setting(&self, name: &str) -> Result<Option<String>, Error> {
        let rows = self.pool.query("SELECT value FROM settings WHERE name = $1", &[&name]).await?;
        Ok(rows.first().map(|row| row.try_get(0)).transpose()?)
    }

    /// Overwrites a setting. Call this only on a server that has joined alone.
    pub async fn replace_setting(&self, name: &str, value: &str) -> Result<(), Error> {
        let sql =
            "INSERT INTO settings SELECT $2, $3 FROM check_member($1) ON CONFLICT (name) DO UPDATE SET value = $3";
        self.pool.query(sql, &[&self.me.0, &name, &value]).await.map(drop)
    }

    /// Changes a setting, unless its value is no longer `old`.
    pub async fn swap_setting(&self, name: &str, old: &str, new: &str) -> Result<(), Error> {
        let sql = "UPDATE settings SET value = $3 WHERE name = $1 AND value = $2";
        self.pool.query(sql, &[&name, &old, &new]).await.map(drop)
    }

    pub async fn remove_settings(&self, names: &[&str]) -> Result<(), Error> {
        self.pool.query("DELETE FROM settings WHERE name = ANY($1)", &[&names]).await.map(drop)
    }

    /// Subscribes to the notifications that servers send from now on.
    pub async fn listen(&self) -> Result<mpsc::UnboundedReceiver<Notification>, Error> {
        notifications::listen(self.pool.database.clone(), self.me).await
    }
}

/// Creates or upgrades the schema in one transaction. Servers that start together take turns under a lock.
async fn migrate(database: &Database) -> Result<(), Error> {
    let (mut client, mut locker) = (database.connect().await?.0, database.connect().await?.0);
    // Only a transaction that begins after the lock is sure to see the current catalog, so another one holds it. A
    // session's lock would do too, but could outlive this server in a pooler's session.
    let lock = locker.transaction().await?;
    lock.batch_execute("SELECT pg_advisory_xact_lock(1635279224, 3)").await?;
    let transaction = client.transaction().await?;
    let sql = "SELECT to_regnamespace('ax') IS NOT NULL, to_regclass('ax.ax_format') IS NOT NULL,
                      EXISTS (SELECT FROM pg_class WHERE relnamespace = to_regnamespace('ax'))";
    let row = transaction.query_one(sql, &[]).await?;
    let (has_schema, is_ours, has_tables): (bool, bool, bool) = (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
    if has_tables && !is_ours {
        return Err(storage("the database's schema \"ax\" is another program's; name another database"));
    }
    if !has_schema {
        transaction.batch_execute("CREATE SCHEMA ax").await?;
    }
    if !is_ours {
        transaction.batch_execute("CREATE TABLE ax_format AS SELECT 0::oid AS version").await?;
    }
    let found: u32 = transaction.query_one("SELECT version FROM ax_format", &[]).await?.try_get(0)?;
    let known = u32::try_from(MIGRATIONS.len()).map_err(storage)?;
    if found > known {
        return Err(Error::TooNew { found, known });
    }
    if found < known {
        transaction.batch_execute(&MIGRATIONS[found as usize..].concat()).await?;
        transaction.execute("UPDATE ax_format SET version = $1", &[&known]).await?;
    }
    transaction.commit().await?;
    Ok(lock.commit().await?)
}

#[async_trait]
impl Store for Postgres {
    async fn commit(&self, writes: Vec<Write>) -> Result<(), Error> {
        let (done, result) = oneshot::channel();
        // If the writer is gone, so is `done`, which the line below reports.
        let _ = self.jobs.send(Job::commit(&writes, done)?);
        result.await.map_err(|_| storage("its writer has stopped"))?
    }

    async fn claim(&self, run: RunId) -> Result<Record, Error> {
        let sql = format!("SELECT {}, holder FROM (SELECT holder, (claimed).* FROM claim($1, $2)) runs", read::RECORD);
        let row = self.pool.query(&sql, &[&self.me.0, &run.0]).await?.swap_remove(0);
        match (row.try_get("holder")?, row.try_get::<_, Option<uuid::Uuid>>("id")?) {
            (Some(holder), _) => Err(Error::Held(ServerId(holder))),
            (None, None) => Err(Error::NotFound),
            (None, Some(_)) => read::record(&row),
        }
    }

    async fn get(&self, run: RunId) -> Result<Option<Record>, Error> {
        Ok(self.records("id = $1", &[&run.0]).await?.pop())
    }

    async fn find(&self, name: &Name) -> Result<Option<Record>, Error> {
        let (atespace, kind) = (name.atespace.as_str(), name.kind.name());
        Ok(self.records(read::BY_NAME, &[&atespace, &kind, &read::searchable(name)]).await?.pop())
    }

    async fn list(&self, filter: Filter, after: Option<RunId>, limit: usize) -> Result<Vec<Record>, Error> {
        self.filtered(&filter, after, limit).await
    }

    async fn history(&self, run: RunId) -> Result<crate::History, Error> {
        history::of(self, run).await
    }

    async fn drop_history(&self, run: RunId, last_seq: Seq, snapshots: &[SnapshotId]) -> Result<bool, Error> {
        history::release(self, run, last_seq, snapshots).await
    }

    async fn kept(&self, run: RunId, snapshots: &[SnapshotId]) -> Result<Vec<SnapshotId>, Error> {
        history::kept(self, run, snapshots).await
    }

    async fn copy_to(&self, _: &std::path::Path) -> Result<bool, Error> {
        Ok(false)
    }

    async fn totals(&self) -> Result<crate::Totals, Error> {
        let sql =
            "SELECT pg_database_size(current_database()), count(*) FROM runs WHERE need > 0 AND need = $1::bigint";
        let row = self
            .pool
            .query(sql, &[&i64::from(crate::need_column(ax_core::summary::Need::Admission))])
            .await?
            .swap_remove(0);
        let sql = "SELECT kind, phase, reason, sum(runs)::bigint FROM run_counts GROUP BY 1, 2, 3";
        let runs = self.pool.query(sql, &[]).await?.iter().map(read::run_count).collect::<Result<_, _>>()?;
        Ok(crate::Totals { bytes: row.try_get(0)?, queued: row.try_get(1)?, runs })
    }

    async fn notices(&self, limit: usize) -> Result<Vec<crate::PendingNotice>, Error> {
        let sql = "SELECT run, seq, due_at, tries, body FROM notices ORDER BY due_at LIMIT $1";
        self.pool.query(sql, &[&read::bounds(None, limit).1]).await?.iter().map(read::notice).collect()
    }

    async fn count(&self, atespace: &Atespace) -> Result<u64, Error> {
        let rows = self.pool.query("SELECT count(name) FROM runs WHERE atespace = $1", &[&atespace.as_str()]).await?;
        rows.first().map_or(Ok(0), |row| read::count(row, 0))
    }

    async fn queues(&self) -> Result<Vec<Atespace>, Error> {
        // The query makes one index lookup for each atespace, however long its queue is.
        let next =
            format!("SELECT min(atespace) FROM runs WHERE need = {}", need_column(ax_core::summary::Need::Admission));
        let sql = format!(
            "WITH RECURSIVE queues (queue) AS (
                 {next} UNION ALL SELECT ({next} AND atespace > queue) FROM queues WHERE queue IS NOT NULL
             ) SELECT queue FROM queues WHERE queue IS NOT NULL"
        );
        self.pool.query(&sql, &[]).await?.iter().map(|row| read::atespace(row, 0)).collect()
    }

    async fn read(&self, run: RunId, after: Seq) -> Result<Vec<Entry>, Error> {
        let sql = format!("SELECT seq, time, body FROM events_after($1, $2, {PAGE_BYTES})");
        let after = i64::try_from(after.0).map_err(storage)?;
        self.pool.query(&sql, &[&run.0, &after]).await?.iter().map(read::entry).collect()
    }

    async fn save_state(&self, run: RunId, SavedState { seq, bytes }: SavedState) -> Result<(), Error> {
        let (sql, seq) = ("SELECT save_state($1, $2, $3, $4, $5)", seq.0.cast_signed());
        self.pool.query(sql, &[&run.0, &seq, &FOLD_VERSION, &bytes, &KEPT_STATES]).await.map(drop)
    }

    async fn saved_state(&self, run: RunId, until: Seq) -> Result<Option<SavedState>, Error> {
        let sql = "SELECT seq, state FROM saved_state($1, $2, $3)";
        let rows = self.pool.query(sql, &[&run.0, &until.0.cast_signed(), &FOLD_VERSION]).await?;
        rows.first().map(|row| Ok(SavedState { seq: Seq(read::count(row, 0)?), bytes: row.try_get(1)? })).transpose()
    }

    async fn resource(&self, name: &Name) -> Result<Option<Resource>, Error> {
        let (atespace, kind) = (name.atespace.as_str(), name.kind.name());
        Ok(self.select_resources(read::BY_NAME, &[&atespace, &kind, &read::searchable(name)]).await?.pop())
    }

    async fn resources(
        &self,
        kind: Kind,
        atespace: Option<&Atespace>,
        after: Option<RunId>,
        limit: usize,
    ) -> Result<Vec<Resource>, Error> {
        let (after, limit) = read::bounds(after, limit);
        let clauses = "kind = $1 AND ($2::text IS NULL OR atespace = $2) AND id > $3 ORDER BY id LIMIT $4";
        self.select_resources(clauses, &[&kind.name(), &atespace.map(Atespace::as_str), &after, &limit]).await
    }

    async fn snapshots(&self, atespace: &Atespace) -> Result<Vec<SnapshotId>, Error> {
        let sql = "SELECT snapshot FROM runs JOIN snapshots ON run = key WHERE atespace = $1
                   UNION SELECT snapshots FROM resources WHERE atespace = $1";
        ids(&self.pool.query(sql, &[&atespace.as_str()]).await?)
    }

    /// Gives up the lease, so that other servers need not wait for its end.
    async fn close(&self) -> Result<(), Error> {
        self.leave().await
    }
}

/// Decodes the snapshot ids that are concatenated in the first column of each row.
fn ids(rows: &[tokio_postgres::Row]) -> Result<Vec<SnapshotId>, Error> {
    let columns: Vec<&[u8]> = rows.iter().map(|row| row.try_get(0)).collect::<Result<_, _>>()?;
    Ok(columns.iter().flat_map(|ids| ids.as_chunks().0).copied().map(ObjectId).collect())
}
