//! Makes a run's state from its log, and saves states so that the next fold is short.

use std::sync::Arc;

use ax_core::event::Event;
use ax_core::id::{RunId, Seq};
use ax_core::state::State;
use ax_store::SavedState;
use futures::TryStreamExt;

use super::Runs;
use super::log::Writer;
use crate::error::{Error, Result};
use crate::paging::entries;

/// Fewer events than this are folded in about a millisecond, so no state is saved to spare them.
const QUICK_FOLD: u64 = 64;
/// A run that stays in memory saves its state after this many events, or after a 64th of its log if that is more.
const LEAST_INTERVAL: u64 = 256;

impl Runs {
    /// The state of a run after the event `until`. It may be [abridged](State::is_abridged).
    pub(crate) async fn fold(&self, run: RunId, until: Seq) -> Result<State> {
        self.fold_from_saved(run, until).await.map(|(state, _)| state)
    }

    /// Also returns the event at which the state was last saved.
    pub(super) async fn fold_from_saved(&self, run: RunId, until: Seq) -> Result<(State, Seq)> {
        let saved = if until.0 < QUICK_FOLD { None } else { self.store.saved_state(run, until).await? };
        let known = saved.and_then(|SavedState { seq, bytes }| {
            let warn = |error: &_| tracing::warn!("run {run} is read from the start of its log: {error}");
            Some((seq, State::from_saved(bytes).inspect_err(warn).ok()?))
        });
        let saved_at = known.as_ref().map_or(Seq(0), |(seq, _)| *seq);
        let mut state = self.fold_from(run, known, until).await?;
        if state.needs_whole() {
            state = self.fold_whole(run, until).await?;
        } else if until.0 - saved_at.0 < QUICK_FOLD {
            return Ok((state, saved_at));
        }
        self.save_copy(run, until, &state);
        Ok((state, until))
    }

    /// The state of a run after the event `until`, with all its messages, steps and requests. This reads the whole log.
    pub(crate) async fn fold_whole(&self, run: RunId, until: Seq) -> Result<State> {
        self.fold_from(run, None, until).await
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

    /// Saves the state of a run in memory now and then, for its forks and for the next server after a crash.
    pub(super) fn save_if_due(&self, run: RunId, writer: &mut Writer) {
        if writer.last_seq.0 - writer.saved_at.0 >= LEAST_INTERVAL.max(writer.last_seq.0 / 64) {
            writer.saved_at = writer.last_seq;
            self.save_copy(run, writer.last_seq, &writer.state);
        }
    }

    /// Saves the state of a run that leaves memory, unless it is unlikely to be loaded again.
    pub(super) fn save_on_leaving(&self, run: RunId, Writer { last_seq, saved_at, state, .. }: Writer) {
        let is_over = state.summary.kind.is_job() && state.summary.status.phase.is_ended();
        if last_seq.0 - saved_at.0 >= QUICK_FOLD && !is_over && state.may_be_worth_saving() {
            self.save(run, last_seq, state);
        }
    }

    fn save_copy(&self, run: RunId, seq: Seq, state: &State) {
        if state.may_be_worth_saving() {
            self.save(run, seq, state.clone());
        }
    }

    /// Nothing waits for this, and a failure only makes a later fold longer.
    fn save(&self, run: RunId, seq: Seq, state: State) {
        let (Ok(runtime), store) = (tokio::runtime::Handle::try_current(), Arc::clone(&self.store)) else { return };
        runtime.spawn(async move {
            if let Ok(Some(bytes)) = tokio::task::spawn_blocking(move || state.save(seq)).await
                && let Err(error) = store.save_state(run, SavedState { seq, bytes }).await
            {
                tracing::debug!("the state of run {run} was not saved: {error}");
            }
        });
    }
}
