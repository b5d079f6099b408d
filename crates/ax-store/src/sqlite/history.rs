//! The statements for thinning a run's history.

use ax_core::id::{ObjectId, RunId, Seq, SnapshotId};
use rusqlite::{Connection, params};

use super::read;
use crate::history::{CHAIN, FORK_POINTS, OWN, SNAPSHOTS};
use crate::{Error, History};

pub(super) fn of(connection: &Connection, run: RunId) -> Result<History, Error> {
    let mut snapshots = connection.prepare_cached(&format!("{OWN} {SNAPSHOTS}"))?;
    let mut forks = connection.prepare_cached(FORK_POINTS)?;
    let snapshots =
        snapshots.query_map([run.0.as_bytes()], |row| row.get(0).map(ObjectId))?.collect::<Result<_, _>>()?;
    let fork_points = forks.query_map([run.0.as_bytes()], |row| row.get(0).map(Seq))?.collect::<Result<_, _>>()?;
    Ok(History { snapshots, fork_points })
}

pub(super) fn release(
    connection: &Connection,
    run: RunId,
    last_seq: Seq,
    snapshots: &[SnapshotId],
) -> Result<(), Error> {
    if read::get(connection, run)?.is_none_or(|record| record.last_seq != last_seq) {
        return Err(Error::Stale);
    }
    let sql = format!("{OWN} DELETE FROM snapshots WHERE run IN (SELECT key FROM own) AND snapshot = $2");
    let mut delete = connection.prepare_cached(&sql)?;
    snapshots.iter().try_for_each(|snapshot| Ok(delete.execute(params![run.0.as_bytes(), snapshot.0]).map(drop)?))
}

pub(super) fn kept(connection: &Connection, run: RunId, snapshots: &[SnapshotId]) -> Result<Vec<SnapshotId>, Error> {
    let sql = format!("{CHAIN} SELECT 1 FROM chain CROSS JOIN snapshots WHERE run = chain.key AND snapshot = $2");
    let (mut is_kept, mut kept) = (connection.prepare_cached(&sql)?, Vec::new());
    for snapshot in snapshots {
        kept.extend(is_kept.exists(params![run.0.as_bytes(), snapshot.0])?.then_some(*snapshot));
    }
    Ok(kept)
}
