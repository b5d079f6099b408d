//! Makes a run's state from its log.

use ax_core::event::Event;
use ax_core::id::{RunId, Seq};
use ax_core::state::State;
use ax_store::Record;
use futures::TryStreamExt;
use hashlink::LruCache;
use parking_lot::Mutex;

use super::Runs;
use crate::error::{Error, Result};
use crate::paging::entries;

const CACHED_STATES: usize = 256;
/// The shortest log whose state is cached. A shorter one is read in about a millisecond.
const WORTH_CACHING: Seq = Seq(64);

/// Caches the states of recently loaded Tasks, so that waking does not slow down as a log grows. Logs only grow and ids
/// are never reused, so no entry goes stale. Conversations' states are too large to cache.
pub(super) struct FoldCache(Mutex<LruCache<RunId, (Seq, State)>>);

impl Default for FoldCache {
    fn default() -> Self {
        Self(LruCache::new(CACHED_STATES).into())
    }
}

impl FoldCache {
    pub(super) fn forget(&self, run: RunId) {
        self.0.lock().remove(&run);
    }
}

impl Runs {
    /// The state of a run after the event `until`.
    pub(crate) async fn fold(&self, run: RunId, until: Seq) -> Result<State> {
        self.fold_from(run, None, until).await
    }

    /// The state of a run as it is in `record`.
    pub(super) async fn fold_latest(&self, record: &Record) -> Result<State> {
        let known = self.folds.0.lock().remove(&record.id).filter(|(seq, _)| *seq <= record.last_seq);
        let state = self.fold_from(record.id, known, record.last_seq).await?;
        if record.name.kind.is_job() && record.last_seq >= WORTH_CACHING {
            let cached = (record.last_seq, state.clone());
            self.folds.0.lock().insert(record.id, cached);
        }
        Ok(state)
    }

    async fn fold_from(&self, run: RunId, known: Option<(Seq, State)>, until: Seq) -> Result<State> {
        let (after, mut state) = known.map_or((Seq(0), None), |(seq, state)| (seq, Some(state)));
        let mut entries = entries(&self.store, run, after, until);
        while let Some(entry) = entries.try_next().await? {
            match (&mut state, &entry.event) {
                (Some(state), _) => state.apply(&entry),
                (None, Event::Created(creation)) => state = Some(State::new(creation, entry.time)),
                (None, _) => {}
            }
        }
        state.ok_or_else(|| Error::Internal(format!("the log of run {run} does not begin with its creation")))
    }
}
