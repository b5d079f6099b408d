//! The queries about the snapshots that are kept for one run. They read the same in SQLite and in PostgreSQL.

use ax_core::id::{Seq, SnapshotId};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct History {
    /// What is kept for the run, and for the deleted sources whose events no other run shares.
    pub snapshots: Vec<SnapshotId>,
    /// The events after which the run has forks.
    pub fork_points: Vec<Seq>,
}

/// Begins a statement with the table `own`: the run `$1`, and the deleted sources that only it leads to.
pub(crate) const OWN: &str = "WITH RECURSIVE own (key, fork_key) AS (
    SELECT key, fork_key FROM runs WHERE id = $1 AND name IS NOT NULL
    UNION ALL SELECT source.key, source.fork_key FROM own JOIN runs source ON source.key = own.fork_key
    WHERE source.name IS NULL AND NOT EXISTS (SELECT 1 FROM runs other WHERE other.fork_key = source.key AND other.key <> own.key)
)";

/// Begins a statement with the table `chain`: the run `$1`, and all that it was forked from.
pub(crate) const CHAIN: &str = "WITH RECURSIVE chain (key, fork_key) AS (
    SELECT key, fork_key FROM runs WHERE id = $1 AND name IS NOT NULL
    UNION ALL SELECT source.key, source.fork_key FROM chain JOIN runs source ON source.key = chain.fork_key
)";

/// Follows [`OWN`].
pub(crate) const SNAPSHOTS: &str = "SELECT DISTINCT snapshot FROM snapshots WHERE run IN (SELECT key FROM own)";

pub(crate) const FORK_POINTS: &str =
    "SELECT DISTINCT fork_seq FROM runs WHERE fork_key = (SELECT key FROM runs WHERE id = $1) ORDER BY fork_seq";
