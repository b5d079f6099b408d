//! A Task's `/tmp`. Its history is kept like that of any volume, but a command that starts again finds it as its first
//! start did. That is empty, as after a reboot, unless the Task is a fork or started from a Snapshot.

use super::State;
use crate::event::Files;
use crate::resource::Kind;
use crate::spec::TMP;

impl State {
    /// Whether the next start is one of a Task's command that has run before, and that no kept memory lets go on.
    pub(super) fn starts_over(&self) -> bool {
        self.summary.kind == Kind::Task && self.summary.status.attempts > 0 && self.summary.memory.is_none()
    }

    /// `files`, with `/tmp` as it was at the Task's first start. A Workspace that is bound there is left alone.
    pub(crate) fn with_first_tmp(&self, mut files: Files) -> Files {
        if self.summary.spec.workspaces.iter().all(|binding| binding.effective_path() != TMP) {
            files.remove(TMP);
            files.extend(self.first_tmp.map(|snapshot| (TMP.into(), snapshot)));
        }
        files
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Timestamp;
    use crate::event::JobEvent::Started;
    use crate::event::TaskEvent::MemoryKept;
    use crate::event::{Creation, Entry, Event, Memory};
    use crate::id::{ObjectId, Seq};

    fn tmp(byte: u8) -> Files {
        [(TMP.into(), ObjectId([byte; 32]))].into()
    }

    /// The files that a Task starts on after `events`, which follow a first attempt that has written to `/tmp`.
    fn next_files(spec: serde_json::Value, events: Vec<Event>) -> Files {
        let creation = Creation::new(Kind::Task, Default::default(), serde_json::from_value(spec).unwrap());
        let mut state = State::new(&creation, Timestamp::UNIX_EPOCH);
        let entry = |event| Entry { seq: Seq(2), time: Timestamp::UNIX_EPOCH, by: None, event };
        for event in [Event::Job(Started), Event::files_changed(tmp(1))].into_iter().chain(events) {
            state.apply(&entry(event));
        }
        let planned = state.files_to_start_on();
        state.apply(&entry(Event::Job(Started)));
        assert_eq!(state.files, planned, "readers must see what the command sees");
        planned
    }

    fn forked() -> Event {
        serde_json::from_value(json!({"type": "forked", "source": "t", "midTurn": false})).unwrap()
    }

    #[test]
    fn a_command_that_starts_again_loses_its_tmp() {
        for spec in [json!({}), json!({"recovery": "replay"})] {
            assert_eq!(next_files(spec, vec![Event::Interrupted]), Files::new());
        }
    }

    #[test]
    fn kept_memory_and_a_workspace_keep_it() {
        let memory = Memory { checkpoint: ObjectId([2; 32]), tmp: ObjectId([3; 32]) };
        assert_eq!(next_files(json!({}), vec![Event::Task(MemoryKept(memory))]), tmp(1));
        assert_eq!(next_files(json!({"workspaces": [{"name": "w", "path": "/tmp/"}]}), Vec::new()), tmp(1));
    }

    #[test]
    fn a_fork_starts_on_its_sources_tmp_each_time() {
        assert_eq!(next_files(json!({}), vec![forked()]), tmp(1));
        let events = vec![forked(), Event::Job(Started), Event::files_changed(tmp(2)), Event::Interrupted];
        assert_eq!(next_files(json!({}), events), tmp(1));
    }
}
