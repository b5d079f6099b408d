use proptest::prelude::*;

use super::*;
use crate::event::JobEvent::Started;
use crate::event::{Creation, Files, Memory, SavedMemory};
use crate::id::ObjectId;
use crate::idle::AutoSuspend;
use crate::resource::Kind;
use crate::state::{Next, State};

const NOW: Timestamp = Timestamp::UNIX_EPOCH;

/// A Sandbox, with a driver that starts a host whenever it is told to.
struct Driven {
    state: State,
    log: Vec<Event>,
}

impl Driven {
    fn new(spec: &str) -> Self {
        let creation = Creation::new(Kind::Sandbox, Default::default(), serde_json::from_str(spec).unwrap());
        let mut driven = Self { state: State::new(&creation, NOW), log: vec![Event::Created(creation.into())] };
        driven.drive(NOW);
        driven
    }

    fn sandbox(&self) -> &Sandbox {
        self.state.sandbox().unwrap()
    }

    fn append(&mut self, events: Vec<Event>) {
        for event in events {
            self.log.push(event.clone());
            self.state.apply(&Entry { seq: Seq(self.log.len() as u64), time: NOW, by: None, event });
        }
    }

    /// Goes on as a driver does that has no host, which is also how it recovers from a crash.
    fn drive(&mut self, now: Timestamp) {
        for _ in 0..20 {
            match self.state.next(now, Default::default()) {
                Next::Job(Action::Log(events)) => self.append(events),
                Next::Job(Action::Start) => return self.append(vec![Event::Job(Started)]),
                _ => return,
            }
        }
        panic!("the driver never rests: {:?}", self.log);
    }

    fn stop(&mut self, stop: Stop) {
        self.append(self.sandbox().stopped(&self.state.summary, stop, NOW));
        self.drive(NOW);
    }

    fn is_running(&self) -> bool {
        self.state.summary.status.phase == Phase::Running
    }

    fn start(&mut self, id: &str) {
        self.append(Sandbox::wake(&self.state.summary).unwrap());
        if !self.is_running() {
            self.drive(NOW);
        }
        self.append(vec![Event::Sandbox(CommandStarted(Command { id: id.into(), ..Command::default() }.into()))]);
    }

    fn finish(&mut self, id: &str) {
        self.append(vec![Event::Sandbox(CommandFinished(CommandResult::new(id, CommandEnd::Exited, 0, "").into()))]);
    }
}

#[test]
fn a_crash_says_that_processes_are_gone_only_if_there_were_any() {
    let mut driven = Driven::new("{}");
    driven.start("a");
    driven.finish("a");
    driven.drive(NOW);
    assert_eq!((driven.is_running(), driven.state.summary.status.processes_lost_at), (false, Seq(0)));
    driven.start("b");
    driven.drive(NOW);
    assert!(driven.state.summary.status.processes_lost_at > Seq(0));
    assert!(driven.sandbox().call("b", CallKind::Command).unwrap().unwrap().last.is_some());
    assert!(driven.sandbox().call("b", CallKind::Rewind).is_err());
}

#[test]
fn a_saved_state_knows_every_call() {
    let mut driven = Driven::new("{}");
    for id in (0..200).map(|number| number.to_string()) {
        driven.start(&id);
        driven.finish(&id);
    }
    let saved = State::from_saved(driven.state.clone().save(Seq(402)).unwrap()).unwrap();
    let call = |id| saved.sandbox().unwrap().call(id, CallKind::Command).unwrap();
    assert_eq!(call("199"), Some(Call { kind: CallKind::Command, first: Seq(401), last: Some(Seq(402)) }));
    assert_eq!((call("0").map(|call| call.first), call("200")), (Some(Seq(3)), None));
    assert!(State::from_saved(Vec::new()).is_err());
}

#[test]
fn a_suspended_sandbox_ends_at_its_time_to_live_as_last_extended() {
    let after = |seconds| NOW + std::time::Duration::from_secs(seconds);
    let mut driven = Driven::new(r#"{"ttl": "1m", "suspend": true}"#);
    assert_eq!(driven.state.summary.need, Need::Time(after(60)));
    driven.append(vec![Sandbox::extend(&driven.state.summary, after(90)).unwrap()]);
    driven.drive(after(89));
    assert_eq!(driven.state.summary.need, Need::Time(after(90)));
    driven.drive(after(90));
    assert_eq!(driven.state.summary.status.phase, Phase::Completed);
    assert!(
        Sandbox::wake(&driven.state.summary).is_err() && Sandbox::extend(&driven.state.summary, after(99)).is_err()
    );
}

#[test]
fn neither_the_time_to_live_nor_a_commands_timeout_runs_in_a_pause() {
    let (seconds, mut driven) = (std::time::Duration::from_secs, Driven::new(r#"{"ttl": "1m", "onExpiry": "pause"}"#));
    let command = Command { id: "a".into(), timeout: Some(seconds(100).into()), ..Command::default() };
    driven.append(vec![Event::Sandbox(CommandStarted(command.into()))]);
    let mut at = |time, events: fn(&Summary, Timestamp) -> Vec<Event>| {
        for event in events(&driven.state.summary, NOW + seconds(time)) {
            driven.state.apply(&Entry { seq: Seq(9), time: NOW + seconds(time), by: None, event });
        }
        (driven.state.summary.status.expires_at, driven.sandbox().time_left("a", NOW + seconds(time + 10)))
    };
    let expire = |summary: &Summary, now| Sandbox::pause_if_expired(summary, now).unwrap_or_default();
    assert_eq!(at(59, expire), (Some(NOW + seconds(60)), Some(seconds(31))));
    assert_eq!(at(60, expire), (None, Some(seconds(40))));
    assert_eq!(at(500, |summary, _| Sandbox::wake(summary).unwrap()), (Some(NOW + seconds(560)), Some(seconds(30))));
}

#[test]
fn a_sandbox_whose_processes_are_stopped_goes_on_in_the_same_host() {
    let mut driven = Driven::new("{}");
    driven.start("a");
    driven.append(Sandbox::pause(&driven.state.summary).unwrap());
    driven.append(vec![Event::Sandbox(ProcessesStopped)]);
    driven.append(Sandbox::wake(&driven.state.summary).unwrap());
    let status = &driven.state.summary.status;
    assert_eq!((status.phase, status.reason, status.attempts), (Phase::Running, None, 1));
}

#[test]
fn a_paused_sandbox_without_a_host_waits_for_nothing_until_it_is_woken() {
    let mut driven = Driven::new(r#"{"ttl": "1m", "onExpiry": "pause"}"#);
    driven.stop(Stop::AutoSuspend(AutoSuspend::Idle(std::time::Duration::ZERO)));
    driven.drive(NOW + std::time::Duration::from_secs(60));
    let summary = &driven.state.summary;
    assert_eq!((summary.status.reason, summary.need), (Some(Reason::Paused), Need::Nothing));
    driven.start("a");
    assert!(driven.is_running() && !driven.state.summary.spec.paused);
}

const MEMORY: Memory = Memory { checkpoint: ObjectId([1; 32]), tmp: ObjectId([2; 32]) };

/// A Sandbox that is suspended with the command `a` in its checkpoint.
fn suspended_with_memory() -> Driven {
    let mut driven = Driven::new(r#"{"ttl": "1m"}"#);
    driven.start("a");
    driven.append(job::set_suspend(&driven.state.summary, true).unwrap());
    driven.append(vec![Event::Task(MemoryKept(MEMORY)), Event::waiting(Reason::TaskSuspended, "")]);
    driven.drive(NOW);
    assert_eq!((driven.sandbox().running.len(), driven.state.summary.needed_memory(NOW)), (1, vec![MEMORY]));
    driven
}

#[test]
fn a_command_in_a_checkpoint_runs_until_the_checkpoint_is_given_up() {
    let rewind = Rewind { id: "r".into(), to: Seq(1), files: Files::new() };
    let woken = [Sandbox::wake(&suspended_with_memory().state.summary).unwrap(), vec![Event::Job(Started)]].concat();
    let not_restored = [woken.clone(), suspended_with_memory().sandbox().not_restored("why"), vec![Event::Resumed]];
    for (events, seconds, is_lost) in [
        (vec![Event::Sandbox(RewindRequested(rewind.into()))], 0, false),
        (vec![Event::CancelRequested], 0, false),
        (Vec::new(), 60, false),
        (woken, 0, true),
        (not_restored.concat(), 0, true),
    ] {
        let mut driven = suspended_with_memory();
        driven.append(events);
        driven.drive(NOW + std::time::Duration::from_secs(seconds));
        let summary = &driven.state.summary;
        assert!(driven.sandbox().running.is_empty() && summary.needed_memory(NOW).is_empty(), "{:?}", driven.log);
        assert_eq!(summary.status.processes_lost_at > Seq(0), is_lost, "{:?}", driven.log);
    }
}

#[test]
fn memory_for_forks_is_kept_until_it_expires_and_is_not_imported() {
    let (mut driven, until) = (Driven::new("{}"), NOW + std::time::Duration::from_secs(1));
    driven.append(vec![Event::Sandbox(MemorySaved(SavedMemory { memory: MEMORY, until }.into()))]);
    let (seq, summary) = (Seq(driven.log.len() as u64), &driven.state.summary);
    assert_eq!((summary.memory_saved_at(seq, NOW), summary.needed_memory(NOW)), (Some(MEMORY), vec![MEMORY]));
    assert_eq!((summary.memory_saved_at(seq, until), summary.needed_memory(until)), (None, Vec::new()));
    assert_eq!(summary.memory_saved_at(Seq(1), NOW), None);
    driven.append(vec![Event::Imported]);
    assert_eq!(driven.state.summary.memory_saved_at(seq, NOW), None);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn every_command_gets_one_result_and_every_rewind_its_files(moves in prop::collection::vec(0..8_u8, 0..40)) {
        let mut driven = Driven::new(r#"{"ttl": "1h"}"#);
        for (index, choice) in (0_u8..).zip(moves) {
            let (id, oldest) = (index.to_string(), driven.sandbox().running.first().map(|(_, command)| command.id.clone()));
            match (choice, oldest) {
                (0 | 1, _) => driven.start(&id),
                (2, Some(oldest)) => driven.finish(&oldest),
                (3, _) => driven.drive(NOW),
                (4, None) if driven.is_running() => driven.stop(Stop::AutoSuspend(AutoSuspend::Idle(Default::default()))),
                (5 | 6, _) => {
                    let files = Files::from([("/workspace".into(), ObjectId([index; 32]))]);
                    let rewind = Rewind { id, to: Seq(1), files: files.clone() };
                    driven.append(vec![driven.sandbox().rewind(&driven.state.summary, rewind).unwrap()]);
                    if choice == 5 && driven.is_running() {
                        prop_assert!(driven.state.must_stop());
                        driven.stop(Stop::Interrupted(Interrupt::Asked));
                    } else {
                        driven.drive(NOW);
                    }
                    prop_assert!(driven.state.files == files && driven.sandbox().running.is_empty());
                }
                (7, oldest) => {
                    driven.append(Sandbox::pause(&driven.state.summary).unwrap());
                    match oldest {
                        _ if !driven.is_running() => driven.drive(NOW),
                        Some(_) => driven.append(vec![Event::Sandbox(ProcessesStopped)]),
                        None => driven.stop(Stop::AutoSuspend(AutoSuspend::Paused)),
                    }
                }
                _ => {}
            }
            let Summary { spec, status, .. } = &driven.state.summary;
            prop_assert_eq!(spec.paused, status.expires_at.is_none());
            let is_right = if spec.paused { choice > 1 } else { status.reason != Some(Reason::Paused) };
            prop_assert!(is_right);
        }
        driven.append(driven.state.cancel());
        driven.drive(NOW);
        let (mut started, mut finished) = (Vec::new(), Vec::new());
        for event in &driven.log {
            match event {
                Event::Sandbox(CommandStarted(command)) => started.push(&command.id),
                Event::Sandbox(CommandFinished(result)) => finished.push(&result.id),
                _ => {}
            }
        }
        prop_assert_eq!(started, finished);
        prop_assert!(driven.state.summary.status.phase.is_ended());
    }
}
