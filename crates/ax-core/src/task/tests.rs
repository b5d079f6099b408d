//! A Task under any order of exits, crashes and requests.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::event::JobEvent::{ChildrenEnded, Ended, Started};
use crate::event::TaskEvent::Exited;
use crate::event::{Creation, Entry};
use crate::id::Seq;
use crate::resource::{Kind, Tags};
use crate::spec::{Retry, TaskSpec};
use crate::state::State;

#[derive(Debug, Clone, Copy)]
pub(super) enum Happening {
    Drive,
    Exit(i32),
    Crash,
    Cancel,
    Suspend,
    Resume,
    Hour,
    AutoSuspend(AutoSuspend),
    Request,
}

/// Stands in for a server, whose memory a crash takes.
pub(super) struct World {
    creation: Creation,
    pub(super) log: Vec<Entry>,
    pub(super) state: State,
    pub(super) running: bool,
    pub(super) now: Timestamp,
}

impl World {
    pub(super) fn new(spec: TaskSpec) -> Self {
        Self::at(spec, Timestamp::UNIX_EPOCH)
    }

    pub(super) fn at(spec: TaskSpec, now: Timestamp) -> Self {
        let creation = Creation::new(Kind::Task, Tags::default(), spec);
        Self { state: State::new(&creation, now), creation, log: Vec::new(), running: false, now }
    }

    pub(super) fn append(&mut self, events: Vec<Event>) {
        for event in events {
            let entry = Entry { by: None, seq: Seq(self.log.len() as u64 + 2), time: self.now, event };
            self.state.apply(&entry);
            self.log.push(entry);
        }
    }

    pub(super) fn stop(&mut self, stop: Stop, code: i32) {
        self.running = false;
        self.append(self.state.task().unwrap().stopped(&self.state.summary, stop, Some(code), self.now));
    }

    pub(super) fn undergo(&mut self, happening: Happening) {
        let (task, summary) = (self.state.task().unwrap(), &self.state.summary);
        match happening {
            Happening::Drive if self.running && task.must_stop(summary) => {
                self.stop(Stop::Interrupted(Interrupt::Asked), 143)
            }
            Happening::Drive if !self.running => match task.next(summary, self.now) {
                Action::Log(events) => self.append(events),
                Action::Start => {
                    self.append(vec![Event::Job(Started)]);
                    self.running = true;
                }
                Action::EndChildren => self.append(vec![Event::Job(ChildrenEnded)]),
                _ => {}
            },
            Happening::Exit(code) if self.running => self.stop(Stop::Exited, code),
            Happening::AutoSuspend(cause) if self.running => self.stop(Stop::AutoSuspend(cause), 143),
            Happening::Drive | Happening::Exit(_) | Happening::AutoSuspend(_) => {}
            Happening::Request => {
                if let Ok(events) = Task::wake(summary) {
                    self.append(events);
                    assert!(matches!(self.state.summary.status.phase, Phase::Pending | Phase::Running));
                }
            }
            Happening::Crash => {
                let mut state = State::new(&self.creation, self.state.summary.created);
                let stored = serde_json::to_string(&self.log).expect("a log is JSON");
                serde_json::from_str::<Vec<Entry>>(&stored)
                    .expect("a log reads back")
                    .iter()
                    .for_each(|entry| state.apply(entry));
                assert_eq!(state.summary, self.state.summary);
                (self.state, self.running) = (state, false);
            }
            Happening::Cancel => self.append(self.state.cancel()),
            Happening::Suspend => self.append(job::set_suspend(summary, true).unwrap_or_default()),
            Happening::Resume => self.append(self.state.resume().unwrap_or_default()),
            Happening::Hour => self.now = later(self.now, Duration::from_secs(3600)),
        }
    }

    fn count(&self, is: impl Fn(&Event) -> bool) -> usize {
        self.log.iter().filter(|entry| is(&entry.event)).count()
    }
}

fn happening() -> impl Strategy<Value = Happening> {
    use Happening::*;
    prop::sample::select(vec![
        Drive,
        Drive,
        Drive,
        Drive,
        Exit(0),
        Exit(1),
        Exit(1),
        Crash,
        Cancel,
        Suspend,
        Resume,
        Hour,
        AutoSuspend(crate::idle::AutoSuspend::Idle(Duration::from_secs(1))),
        AutoSuspend(crate::idle::AutoSuspend::Until(later(Timestamp::UNIX_EPOCH, Duration::from_secs(5000)))),
        Request,
    ])
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_task_ends_once_waits_only_for_a_reason_and_can_always_be_cancelled(
        happenings in prop::collection::vec(happening(), 0..30),
        max_retries in 0..3u32,
        recovery in prop::sample::select(vec![Recovery::Restart, Recovery::Manual]),
    ) {
        let mut world = World::new(TaskSpec { recovery, retry: Some(Retry { max_retries, ..Retry::default() }), ..TaskSpec::default() });
        for happening in happenings {
            let before = world.state.summary.status.clone();
            world.undergo(happening);
            let Summary { status, need, .. } = &world.state.summary;
            prop_assert!(!before.phase.is_ended() || *status == before);
            prop_assert!(*need != Need::Nothing || status.phase.is_ended() || status.reason.is_some());
            prop_assert!(!world.running || *need == Need::Driver);
        }
        [Happening::Cancel, Happening::Drive, Happening::Drive].into_iter().for_each(|happening| world.undergo(happening));
        prop_assert!(world.state.summary.status.phase.is_ended());
        prop_assert_eq!(world.count(|event| matches!(event, Event::Job(Ended(_)))), 1);
        let successes = world.count(|event| matches!(event, Event::Task(Exited { exit_code: 0 })));
        let in_a_row = world.log.split(|entry| matches!(entry.event, Event::Waiting { reason: Reason::Idle | Reason::Sleeping, .. }));
        let is_retry = |entry: &&Entry| matches!(entry.event, Event::Waiting { reason: Reason::BackOff, .. });
        prop_assert!(successes <= 1 && in_a_row.map(|log| log.iter().filter(is_retry).count()).max() <= Some(max_retries as usize));
    }
}

#[test]
fn retries_count_only_the_failures_in_a_row_of_a_task_that_sleeps_each_night() {
    use Happening::{Drive, Exit, Hour};
    let mut world =
        World::new(TaskSpec { retry: Some(Retry { max_retries: 2, ..Retry::default() }), ..TaskSpec::default() });
    let (fail, sleep) =
        ([Hour, Drive, Drive, Exit(1)], Happening::AutoSuspend(AutoSuspend::Until(Timestamp::UNIX_EPOCH)));
    for _bad_night in 0..5 {
        [&fail[..], &fail, &[Hour, Drive, Drive, sleep]]
            .concat()
            .into_iter()
            .for_each(|happening| world.undergo(happening));
        assert_eq!(world.state.summary.status.reason, Some(Reason::Sleeping));
    }
    fail.repeat(3).into_iter().for_each(|happening| world.undergo(happening));
    assert_eq!(world.state.summary.status.phase, Phase::Failed);
}
