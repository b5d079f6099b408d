//! Makes a run's state from its log.

use ax_core::event::Event;
use ax_core::id::{RunId, Seq};
use ax_core::resource::Kind;
use ax_core::state::State;
use ax_store::Record;
use hashlink::LruCache;
use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::server::Server;

const BOOKMARKS: usize = 256;
/// A shorter log is read in about a millisecond.
const WORTH_A_BOOKMARK: Seq = Seq(64);

/// Where the folds of the latest Tasks to be loaded ended, so that one that sleeps often does not wake ever more slowly.
/// A log only grows and an id is never used again, so none goes stale. A conversation's state is too large to keep.
pub(super) struct Bookmarks(Mutex<LruCache<RunId, (Seq, State)>>);

impl Default for Bookmarks {
    fn default() -> Self {
        Self(LruCache::new(BOOKMARKS).into())
    }
}

impl Bookmarks {
    /// The state of a run as it is in `record`.
    pub(super) async fn fold(&self, server: &Server, record: &Record) -> Result<State> {
        let known = self.0.lock().remove(&record.id).filter(|(seq, _)| *seq <= record.last_seq);
        let state = fold_from(server, record.id, known, record.last_seq).await?;
        if record.name.kind == Kind::Task && record.last_seq >= WORTH_A_BOOKMARK {
            let bookmark = (record.last_seq, state.clone());
            self.0.lock().insert(record.id, bookmark);
        }
        Ok(state)
    }

    pub(super) fn forget(&self, run: RunId) {
        self.0.lock().remove(&run);
    }
}

/// The state of a run after the event `until`.
pub(crate) async fn fold(server: &Server, run: RunId, until: Seq) -> Result<State> {
    fold_from(server, run, None, until).await
}

async fn fold_from(server: &Server, run: RunId, known: Option<(Seq, State)>, until: Seq) -> Result<State> {
    let (mut seq, mut state) = known.map_or((Seq(0), None), |(seq, state)| (seq, Some(state)));
    while seq < until {
        let page = server.store.read(run, seq).await?;
        seq = page.last().ok_or_else(|| Error::Internal(format!("the log of run {run} ends early, at {seq}")))?.seq;
        for entry in page.iter().take_while(|entry| entry.seq <= until) {
            match (&mut state, &entry.event) {
                (Some(state), _) => state.apply(entry),
                (None, Event::Created(creation)) => state = Some(State::new(creation, entry.time)),
                (None, _) => {}
            }
        }
    }
    state.ok_or_else(|| Error::Internal(format!("the log of run {run} does not begin with its creation")))
}
