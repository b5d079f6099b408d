//! Tracks whether the files in a run's log are up to date with its sandbox, and decides what to log after a snapshot.

use serde::{Deserialize, Serialize};

use crate::event::ConversationEvent::{StepFinished, ToolFinished, TurnEnded, TurnStarted};
use crate::event::JobEvent::Started;
use crate::event::SandboxEvent::Rewound;
use crate::event::{Entry, Event, Files};
use crate::id::Seq;
use crate::state::State;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Saving {
    /// Why the latest snapshot failed, while the log's files are therefore out of date.
    pub failure: Option<String>,
    /// A snapshot from the middle of a command, until that command ends or is rolled back.
    pub provisional: Option<Files>,
    /// The latest event before any failure.
    last_good: Seq,
    /// The timer took the latest snapshot.
    is_timer: bool,
}

impl Saving {
    pub(crate) fn new() -> Self {
        Self { failure: None, provisional: None, last_good: Seq(1), is_timer: false }
    }

    pub(crate) fn apply(&mut self, entry: &Entry) {
        match &entry.event {
            Event::SnapshotFailed { message } => self.failure = Some(message.clone()),
            Event::SnapshotTaken { files } => (self.failure, self.provisional) = (None, Some(files.clone())),
            // The files were just saved, or the next sandbox starts on those in the log.
            Event::FilesChanged { .. }
            | Event::Conversation(ToolFinished { .. } | StepFinished { .. })
            | Event::Job(Started)
            | Event::Conversation(TurnStarted(_))
            | Event::Sandbox(Rewound(_))
            | Event::Forked(_) => (self.failure, self.provisional) = (None, None),
            Event::Interrupted | Event::Imported | Event::Conversation(TurnEnded(_)) => self.provisional = None,
            _ => {}
        }
        if entry.event.is_step() {
            self.is_timer = matches!(entry.event, Event::FilesChanged { timer: true, .. });
        }
        if self.failure.is_none() {
            self.last_good = entry.seq;
        }
    }
}

impl State {
    /// The events for a snapshot that a crash or a rollback is to return to: none if the log says all that already.
    /// Files that only the timer has logged are logged again, because its snapshots are thinned.
    pub fn saved(&self, files: Files, differs: bool) -> Vec<Event> {
        self.log_files(files, differs || self.saving.is_timer, false)
    }

    /// Like [`Self::saved`], for a snapshot that nobody asked for.
    pub fn saved_by_timer(&self, files: Files, differs: bool) -> Vec<Event> {
        self.log_files(files, differs, true)
    }

    fn log_files(&self, files: Files, differs: bool, timer: bool) -> Vec<Event> {
        let is_outdated = self.saving.provisional.as_ref().is_some_and(|provisional| *provisional != files);
        let recovered = self.summary.status.snapshot_failure().is_some();
        let taken = recovered.then(|| Event::SnapshotTaken { files: files.clone() });
        taken
            .into_iter()
            .chain((differs || (is_outdated && !recovered)).then_some(Event::FilesChanged { files, timer }))
            .collect()
    }

    /// Like [`Self::saved`], for a snapshot from the middle of a command that may yet be rolled back.
    pub fn saved_provisionally(&self, files: Files, differs: bool) -> Vec<Event> {
        let differs = self.saving.provisional.as_ref().map_or(differs, |provisional| *provisional != files);
        Vec::from_iter((differs || self.saving.failure.is_some()).then_some(Event::SnapshotTaken { files }))
    }

    /// What readers are told after a snapshot has failed.
    pub fn unsaved_message(&self, cause: impl std::fmt::Display) -> String {
        let seq = self.saving.last_good;
        format!("its files could not be saved: {cause}; `--at {seq}` gives the last that were")
    }

    /// The events for a snapshot that failed: none if the log has the same failure already.
    pub fn not_saved(&self, cause: impl std::fmt::Display) -> Vec<Event> {
        let message = self.unsaved_message(cause);
        Vec::from_iter((self.saving.failure.as_ref() != Some(&message)).then_some(Event::SnapshotFailed { message }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Timestamp;
    use crate::event::Creation;
    use crate::event::TaskEvent::StdinUsed;
    use crate::id::ObjectId;
    use crate::resource::Kind;

    fn files(byte: u8) -> Files {
        [("/workspace".into(), ObjectId([byte; 32]))].into()
    }

    fn log(state: &mut State, seq: &mut Seq, events: Vec<Event>) {
        for event in events {
            *seq = seq.next();
            state.apply(&Entry { seq: *seq, time: Timestamp::UNIX_EPOCH, by: None, event });
        }
    }

    #[test]
    fn a_failure_is_logged_once_and_lasts_until_a_snapshot_works_even_of_the_same_files() {
        let creation = Creation::new(Kind::Task, Default::default(), Default::default());
        let (mut state, mut seq) = (State::new(&creation, Timestamp::UNIX_EPOCH), Seq(1));
        log(&mut state, &mut seq, vec![Event::Job(Started), Event::files_changed(files(1))]);
        assert_eq!(state.saved(files(1), false), []);

        let failed = state.not_saved("too deep");
        log(&mut state, &mut seq, failed);
        log(&mut state, &mut seq, vec![Event::Task(StdinUsed)]);
        assert!(state.summary.status.snapshot_failure().unwrap().contains("too deep; `--at 3`"));
        assert_eq!(state.not_saved("too deep"), []);

        let recovered = state.saved(files(1), false);
        log(&mut state, &mut seq, recovered);
        assert_eq!((state.summary.status.snapshot_failure(), &state.saving.failure), (None, &None));
        assert_eq!(state.saved(files(1), false), []);
    }
}
