//! A state that is saved beside its log, so that loading a run need not fold every event.
//! It is the table of a Sandbox's calls, then the rest as JSON, then the length of that JSON.
//!
//! What grows with the log and is seldom needed again is left out: old messages, an ended turn's steps, and the requests
//! of an attempt that will not be replayed. Such a state is *abridged*, and the whole one is a fold from the start.

use super::{KindState, State};
use crate::id::Seq;
use crate::id_table::IdTable;
use crate::summary::Phase;

/// Names the code that folds states. A state that other code saved is not read.
pub const FOLD_VERSION: &str = env!("AX_CORE_HASH");
/// An agent replays all steps of an open turn when it wakes, so saving a long one would gain nothing.
const MOST_STEPS: usize = 256;
/// A state larger than this, plus [`BYTES_PER_EVENT`], would take about as long to read as its log.
const BASE_BYTES: u64 = 32 << 10;
const BYTES_PER_EVENT: u64 = 64;

impl State {
    /// Whether [`State::save`] may give something. This is quick.
    pub fn may_be_worth_saving(&self) -> bool {
        self.open_turn().is_none_or(|turn| turn.recorded_steps() <= MOST_STEPS)
    }

    /// The abridged form of this state, which is that after the event `seq`. None if it is too large to be of use.
    pub fn save(mut self, seq: Seq) -> Option<Vec<u8>> {
        let is_in_use = self.replays() || self.summary.status.phase == Phase::Running || self.summary.memory.is_some();
        match &mut self.kind {
            KindState::Task(task) if !is_in_use => task.recording.abridge(),
            KindState::Sandbox(sandbox) if !is_in_use => sandbox.task.recording.abridge(),
            KindState::Conversation(conversation) => conversation.abridge(),
            _ => {}
        }
        let room = usize::try_from(BASE_BYTES + BYTES_PER_EVENT * seq.0).ok()?;
        let mut saved = std::io::Cursor::new(vec![0; room].into_boxed_slice());
        serde_json::to_writer(&mut saved, &self).ok()?;
        let json = &saved.get_ref()[..usize::try_from(saved.position()).ok()?];
        let calls = self.sandbox().map(|sandbox| sandbox.calls.to_bytes()).unwrap_or_default();
        Some([&calls, json, &(json.len() as u64).to_le_bytes()].concat())
    }

    /// A Sandbox's calls come first, and stay in the buffer that they were read into.
    pub fn from_saved(mut saved: Vec<u8>) -> serde_json::Result<Self> {
        let (rest, length) = saved.split_last_chunk().unwrap_or((&[], &[0; 8]));
        let start = rest.len().saturating_sub(usize::try_from(u64::from_le_bytes(*length)).unwrap_or(usize::MAX));
        let mut state: Self = serde_json::from_slice(&rest[start..])?;
        if let KindState::Sandbox(sandbox) = &mut state.kind {
            saved.truncate(start);
            sandbox.calls = IdTable::from_bytes(saved);
        }
        Ok(state)
    }

    pub fn is_abridged(&self) -> bool {
        self.recording().is_some_and(|recording| recording.is_abridged)
            || self.conversation().is_some_and(|conversation| conversation.is_abridged)
    }

    /// Whether the run's next step depends on something that was left out.
    pub fn needs_whole(&self) -> bool {
        self.is_abridged() && self.conversation().map_or_else(|| self.replays(), |it| it.needs_whole_history())
    }
}
