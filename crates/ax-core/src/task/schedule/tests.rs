//! A scheduled Task under crashes, downtime, requests and a clock that jumps.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::budget::Spend;
use crate::event::JobEvent::Started;
use crate::event::TaskEvent::ChildCreated;
use crate::id::RunId;
use crate::job::{self, Interrupt};
use crate::spec::TaskSpec;
use crate::summary::{Need, ScheduleStatus};
use crate::task::Stop;
use crate::task::tests::{Happening, World};

const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);

/// A Task that runs at 03:00 unless `more` says otherwise. The world begins at midnight.
fn nightly(more: Value) -> World {
    let mut spec = json!({"command": ["work"], "schedule": {"cron": "0 3 * * *"}});
    spec.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    let mut world = World::new(serde_json::from_value(spec).unwrap());
    world.pass(Duration::ZERO);
    world
}

impl World {
    /// Moves the clock on at once, as for a server that was away, and then does all that is due.
    fn pass(&mut self, time: Duration) {
        self.now += time;
        loop {
            let length = self.log.len();
            self.undergo(Happening::Drive);
            if self.log.len() == length {
                return;
            }
        }
    }

    fn exit(&mut self, code: i32) {
        assert!(self.running, "{:?}", self.state.summary.status);
        self.undergo(Happening::Exit(code));
        self.pass(Duration::ZERO);
    }

    fn schedule(&self) -> &ScheduleStatus {
        self.state.summary.status.schedule.as_ref().unwrap()
    }

    fn occurred(&self) -> Vec<Timestamp> {
        let time = |event: &Event| match event {
            Event::Task(OccurrenceStarted { scheduled_at, .. }) => Some(*scheduled_at),
            _ => None,
        };
        self.log.iter().filter_map(|entry| time(&entry.event)).collect()
    }

    /// The time of each occurrence, in hours since the world began.
    fn hours(&self) -> Vec<i64> {
        self.occurred().iter().map(|time| time.as_second() / 3600).collect()
    }
}

#[test]
fn one_occurrence_catches_up_on_a_week_of_downtime() {
    let mut world = nightly(json!({}));
    assert_eq!(world.state.summary.need, Need::Time(Timestamp::UNIX_EPOCH + 3 * HOUR));
    world.pass(7 * DAY);
    world.exit(0);
    assert_eq!((world.hours(), world.running), (vec![6 * 24 + 3], false));
}

#[test]
fn an_occurrence_that_a_crash_cut_off_is_the_one_that_catches_up_and_has_its_whole_timeout() {
    let mut world = nightly(json!({"budget": {"timeout": "1h"}}));
    world.pass(3 * HOUR);
    world.undergo(Happening::Crash);
    world.pass(7 * DAY);
    assert_eq!(world.state.summary.deadline(), Some(world.now + HOUR));
    world.exit(0);
    assert_eq!((world.hours(), world.running, world.schedule().failures_in_a_row), (vec![3], false, 0));
}

#[test]
fn each_occurrence_has_its_own_retries_and_timeout_and_no_failure_ends_the_schedule() {
    let mut world = nightly(json!({"retry": {"maxRetries": 1}, "budget": {"timeout": "1h"}}));
    for night in 1..=4 {
        world.pass(DAY);
        assert_eq!(world.state.summary.deadline(), Some(world.now + HOUR));
        world.exit(1);
        world.pass(Duration::from_secs(1));
        world.exit(1);
        assert_eq!(
            (world.schedule().failures_in_a_row, u64::from(world.state.summary.status.attempts)),
            (night, 2 * night)
        );
    }
    world.pass(DAY);
    world.stop(Stop::Interrupted(Interrupt::DeadlineExceeded), 143);
    assert_eq!(world.schedule().last.as_ref().unwrap().reason, Some(Reason::DeadlineExceeded));
    world.pass(DAY);
    world.exit(0);
    assert_eq!(world.schedule().failures_in_a_row, 0);
}

#[test]
fn an_occurrence_that_is_out_of_budget_waits_for_a_person_until_the_next_is_due() {
    let mut world = nightly(json!({"budget": {"modelCalls": 2}}));
    world.pass(3 * HOUR);
    let spend = Spend { model_calls: 2, ..Spend::default() };
    world.append(vec![Event::Charged { run: RunId(uuid::Uuid::nil()), spend }]);
    world.append(Vec::from_iter(world.state.out_of_budget("spent")));
    world.pass(Duration::ZERO);
    world.pass(23 * HOUR);
    assert!(
        world.state.summary.status.reason == Some(Reason::BudgetExceeded) && world.state.summary.is_out_of_own_budget()
    );
    world.pass(HOUR);
    assert_eq!((world.hours(), world.running, world.state.summary.is_out_of_own_budget()), (vec![3, 27], true, false));
    assert_eq!(world.schedule().last.as_ref().unwrap().message, "2 used of modelCalls=2");
}

#[test]
fn nothing_catches_up_on_a_suspension_or_on_the_times_before_a_change() {
    let mut world = nightly(json!({}));
    world.undergo(Happening::Suspend);
    world.pass(7 * DAY);
    assert_eq!(world.state.summary.next_occurrence(), None);
    world.undergo(Happening::Resume);
    world.pass(2 * HOUR);
    let summary = world.state.summary.clone();
    let changed = |schedule| {
        let spec = TaskSpec { schedule: serde_json::from_value(schedule).unwrap(), ..summary.spec.clone() };
        job::update(&summary, &summary.tags, &spec).unwrap()
    };
    world.append(changed(json!({"cron": "0 1,5 * * *"})));
    world.pass(2 * HOUR);
    world.pass(HOUR);
    assert_eq!(world.hours(), [7 * 24 + 5]);
    let unscheduled = TaskSpec { schedule: None, ..summary.spec.clone() };
    assert!(job::update(&world.state.summary, &summary.tags, &unscheduled).is_err());
}

#[test]
fn a_clock_that_goes_back_repeats_nothing_and_one_that_was_years_ahead_stops_nothing() {
    let mut world = nightly(json!({}));
    world.pass(3 * HOUR);
    world.exit(0);
    world.now -= 2 * HOUR;
    world.pass(Duration::ZERO);
    world.pass(3 * HOUR);
    assert_eq!(world.hours(), [3]);

    let right = world.now;
    world.pass(3650 * DAY);
    world.exit(0);
    world.now = right;
    world.pass(Duration::ZERO);
    world.pass(DAY);
    assert_eq!(world.hours(), [3, 3650 * 24 + 3, 27]);
}

#[test]
fn children_end_with_their_occurrence() {
    let mut world = nightly(json!({}));
    world.pass(3 * HOUR);
    world.append(vec![Event::Task(ChildCreated { name: "c".into(), task: "c".into(), run: RunId(uuid::Uuid::nil()) })]);
    world.undergo(Happening::Exit(0));
    assert_eq!(world.state.task().unwrap().next(&world.state.summary, world.now), Action::EndChildren);
    world.pass(Duration::ZERO);
    assert_eq!(world.state.summary.need, Need::Time(Timestamp::UNIX_EPOCH + 27 * HOUR));
}

#[derive(Debug, Clone)]
enum Step {
    Happen(Happening),
    Forward(u64),
    Back(u64),
}

fn step() -> impl Strategy<Value = Step> {
    use Happening::*;
    prop_oneof![
        8 => prop::sample::select(vec![Drive, Drive, Drive, Drive, Drive, Exit(0), Exit(1), Crash]).prop_map(Step::Happen),
        2 => (0..7200_u64).prop_map(Step::Forward),
        1 => (0..400_000_u64).prop_map(Step::Forward),
        1 => (0..3600_u64).prop_map(Step::Back),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn occurrences_never_overlap_and_are_neither_lost_nor_doubled(
        cron in prop::sample::select(vec!["30 2 * * *", "*/20 * * * *", "0 1-3 * * *"]),
        start in prop::sample::select(vec!["2027-03-27T22:00:00Z", "2027-10-30T22:00:00Z"]),
        steps in prop::collection::vec(step(), 0..80),
    ) {
        let spec = json!({"command": ["work"], "retry": {"maxRetries": 1}, "schedule": {"cron": cron, "timeZone": "Europe/Berlin"}});
        let start: Timestamp = start.parse().unwrap();
        let (mut world, mut latest) = (World::at(serde_json::from_value(spec).unwrap(), start), start);
        for step in steps {
            match step {
                Step::Happen(happening) => world.undergo(happening),
                Step::Forward(seconds) => world.now += Duration::from_secs(seconds),
                Step::Back(seconds) => world.now = latest - Duration::from_secs(seconds),
            }
            latest = latest.max(world.now);
            let summary = &world.state.summary;
            prop_assert!(summary.need != Need::Nothing && !summary.status.phase.is_ended());
            prop_assert!(!world.running || summary.occurrence().is_some());
        }
        world.now = latest;
        for _ in 0..4 {
            world.pass(Duration::from_secs(2));
            world.undergo(Happening::Exit(0));
        }
        world.pass(Duration::ZERO);

        let (schedule, occurred) = (world.state.summary.spec.schedule.clone().unwrap(), world.occurred());
        prop_assert!(occurred.is_sorted_by(|earlier, later| earlier < later), "{occurred:?}");
        prop_assert!(occurred.iter().all(|time| schedule.latest_until(*time) == Some(*time)));
        let begins = world.log.iter().filter_map(|entry| match entry.event {
            Event::Task(OccurrenceStarted { scheduled_at, .. }) => Some(scheduled_at <= entry.time),
            Event::Task(OccurrenceEnded(_)) => Some(false),
            _ => None,
        });
        prop_assert!(begins.enumerate().all(|(index, begins)| begins == (index % 2 == 0)));
        // The latest time, and so each one before it, has been served by an occurrence or by a start after it.
        let starts = world.log.iter().filter(|entry| entry.event == Event::Job(Started)).map(|entry| entry.time);
        let due = schedule.latest_until(world.now).filter(|due| *due > start);
        prop_assert!(starts.chain(occurred).max() >= due);
    }
}
