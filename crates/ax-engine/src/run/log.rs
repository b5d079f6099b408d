//! The lock on a run's log. Whoever holds it sees the run's state, and may append to the log.

use std::ops::Deref;
use std::sync::Arc;

use ax_core::conversation::{Conversation, Turn};
use ax_core::event::{Event, Reason};
use ax_core::id::{Epoch, Seq};
use ax_core::state::State;
use ax_core::summary::{Need, Summary};
use ax_store::Record;
use tokio::sync::OwnedMutexGuard;

use super::{Change, Run};
use crate::error::Result;

pub(super) struct Writer {
    pub(super) epoch: Epoch,
    pub(super) last_seq: Seq,
    /// The event at which the state was last saved, or 0.
    pub(super) saved_at: Seq,
    pub(super) state: State,
    /// A copy of the state's summary, which records share. Most events leave it as it is.
    pub(super) summary: Arc<Summary>,
}

impl Writer {
    pub(super) fn new(record: &Record, state: State, saved_at: Seq) -> Self {
        Self { epoch: record.epoch, last_seq: record.last_seq, saved_at, summary: state.summary.clone().into(), state }
    }
}

/// A run's state, which stays as it is until this is dropped or appended to.
pub struct Log {
    pub(super) run: Arc<Run>,
    pub(super) writer: OwnedMutexGuard<Option<Writer>>,
}

/// The log of a conversation that has an open turn.
pub struct TurnLog(pub(crate) Log);

impl Run {
    /// Locks the run's log. The first lock claims the run and folds its log into a state.
    pub async fn lock(self: &Arc<Self>) -> Result<Log> {
        let log = Log { run: self.clone(), writer: self.writer.clone().lock_owned().await };
        if let Some(writer) = log.writer.as_ref() {
            if writer.state.needs_whole() { log.whole().await } else { Ok(log) }
        } else if self.runs.placement.holds_runs() {
            // Load in a separate task, because a claim whose caller was cancelled would never be released.
            tokio::spawn(log.load()).await?
        } else {
            // Without the box, every future that locks a run would be as large as a whole state.
            Box::pin(log.load()).await
        }
    }

    /// Locks the run if the turn that started at `turn` is still open.
    pub(crate) async fn lock_turn(self: &Arc<Self>, turn: Seq) -> Result<Option<TurnLog>> {
        let log = self.lock().await?;
        Ok(log.open_turn().is_some_and(|open| open.seq == turn).then_some(TurnLog(log)))
    }

    /// Records this server's claim, and resumes what the previous holder left unfinished, since no other server now
    /// will.
    fn take_over(self: &Arc<Self>, record: &Record) {
        let (mut driving, summary) = (self.driving.lock(), &record.summary);
        if driving.claim.replace(record.epoch).is_some() {
            return;
        }
        let is_preparing = summary.need == Need::Resource && summary.status.reason == Some(Reason::Preparing);
        driving.has_orphaned_preparation = is_preparing;
        if is_preparing || (summary.need == Need::Driver && !driving.has_driver) {
            drop(driving);
            self.kick();
        }
    }
}

impl Log {
    async fn load(mut self) -> Result<Self> {
        let runs = &self.run.runs;
        let record = runs.store.claim(self.run.id).await?;
        if runs.placement.holds_runs() {
            self.run.take_over(&record);
        }
        let (state, saved_at) = runs.fold_from_saved(record.id, record.last_seq).await?;
        self.run.set_last_seq(record.last_seq);
        *self.writer = Some(Writer::new(&record, state, saved_at));
        Ok(self)
    }

    /// Reads back what an [abridged](State::is_abridged) state lacks.
    pub async fn whole(mut self) -> Result<Self> {
        if let Some(writer) = self.writer.as_mut().filter(|writer| writer.state.is_abridged()) {
            writer.state = Box::pin(self.run.runs.fold_whole(self.run.id, writer.last_seq)).await?;
        }
        Ok(self)
    }

    fn writer(&self) -> &Writer {
        self.writer.as_ref().expect("a Log is made only of a writer that is loaded")
    }

    pub fn record(&self) -> Record {
        let Writer { epoch, last_seq, summary, .. } = self.writer();
        let summary = summary.clone();
        Record { id: self.run.id, name: self.run.name.clone(), epoch: *epoch, last_seq: *last_seq, summary }
    }

    /// Returns the run as it is once the events are durable.
    pub async fn append(self, events: Vec<Event>) -> Result<Record> {
        if events.is_empty() {
            return Ok(self.record());
        }
        Ok(self.run.runs.clone().commit(vec![Change::Append(self, events)]).await?.swap_remove(0))
    }
}

impl Deref for Log {
    type Target = State;

    fn deref(&self) -> &State {
        &self.writer().state
    }
}

impl TurnLog {
    pub(crate) fn conversation(&self) -> &Conversation {
        self.0.conversation().expect("a run with an open turn is a conversation")
    }

    pub(crate) fn turn(&self) -> &Turn {
        self.0.open_turn().expect("a TurnLog is made only while a turn is open")
    }

    pub(crate) async fn append(self, events: Vec<Event>) -> Result<Record> {
        self.0.append(events).await
    }
}

impl Deref for TurnLog {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0
    }
}
