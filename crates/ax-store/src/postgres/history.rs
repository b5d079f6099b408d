//! The statements for thinning a run's history.

use ax_core::id::{RunId, Seq, SnapshotId};

use super::{Postgres, ids, read};
use crate::history::{CHAIN, FORK_POINTS, OWN, SNAPSHOTS};
use crate::{Error, History};

fn bytes(snapshots: &[SnapshotId]) -> Vec<&[u8]> {
    snapshots.iter().map(|snapshot| &snapshot.0[..]).collect()
}

pub(super) async fn of(database: &Postgres, run: RunId) -> Result<History, Error> {
    let snapshots = ids(&database.pool.query(&format!("{OWN} {SNAPSHOTS}"), &[&run.0]).await?)?;
    let forks = database.pool.query(FORK_POINTS, &[&run.0]).await?;
    let fork_points = forks.iter().map(|row| read::count(row, 0).map(Seq)).collect::<Result<_, _>>()?;
    Ok(History { snapshots, fork_points })
}

/// An append updates the run's row first, so the lock on that row puts it wholly before or after this.
pub(super) async fn release(
    database: &Postgres,
    run: RunId,
    last_seq: Seq,
    snapshots: &[SnapshotId],
) -> Result<bool, Error> {
    let sql = format!(
        "{OWN}, unchanged AS (SELECT key FROM runs WHERE id = $1 AND name IS NOT NULL AND last_seq = $2 FOR SHARE),
         gone AS (
             DELETE FROM snapshots
             WHERE EXISTS (SELECT FROM unchanged) AND run IN (SELECT key FROM own) AND snapshot = ANY($3)
         ) SELECT FROM unchanged"
    );
    Ok(!database.pool.query(&sql, &[&run.0, &last_seq.0.cast_signed(), &bytes(snapshots)]).await?.is_empty())
}

pub(super) async fn kept(database: &Postgres, run: RunId, snapshots: &[SnapshotId]) -> Result<Vec<SnapshotId>, Error> {
    let sql =
        format!("{CHAIN} SELECT DISTINCT snapshot FROM chain JOIN snapshots ON run = key WHERE snapshot = ANY($2)");
    ids(&database.pool.query(&sql, &[&run.0, &bytes(snapshots)]).await?)
}
