use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::event::JobEvent::Started;
use crate::event::{Creation, Files};
use crate::id::ObjectId;
use crate::resource::Kind;

const HOUR: i64 = 3600;

fn files(mark: u8) -> Files {
    [("/workspace".into(), ObjectId([mark; 32]))].into()
}

fn saved(mark: u8) -> Event {
    Event::files_changed(files(mark))
}

fn timer(mark: u8) -> Event {
    Event::FilesChanged { files: files(mark), timer: true }
}

/// The log of a Task that began on the files 0, with `seconds` between its events.
fn log(spec: serde_json::Value, seconds: i64, events: impl IntoIterator<Item = Event>) -> Vec<Entry> {
    let creation = Creation::new(Kind::Task, Default::default(), serde_json::from_value(spec).unwrap());
    let created = Event::Created(Creation { files: files(0), ..creation }.into());
    let entry = |(seq, event): (u64, Event)| {
        let time = Timestamp::from_second(seq.cast_signed() * seconds).unwrap();
        Entry { seq: Seq(seq), time, by: None, event }
    };
    (1..).zip([created].into_iter().chain(events)).map(entry).collect()
}

fn thin(log: &[Entry], held: &mut HashSet<SnapshotId>, rule: Option<&str>, forks: &[u64]) {
    let mut thinning = Thinning::new(held.clone(), forks.iter().copied().map(Seq).collect());
    log.iter().for_each(|entry| thinning.apply(entry));
    let thinned = thinning.finish(rule.map(|rule| rule.parse().unwrap()).as_ref(), []);
    held.retain(|snapshot| !thinned.snapshots.contains(snapshot));
}

fn kept(log: &[Entry], rule: Option<&str>, forks: &[u64]) -> Vec<u8> {
    let mut held = log.iter().flat_map(|entry| entry.event.snapshots()).collect();
    thin(log, &mut held, rule, forks);
    BTreeSet::from_iter(held.iter().map(|snapshot| snapshot.0[0])).into_iter().collect()
}

#[test]
fn each_part_of_a_rule_counts_back_from_the_latest_step() {
    // Step N is at hour 6 * (N + 1), so the days end with the steps 2, 6 and 10.
    let log = log(json!({}), 6 * HOUR, (1..=12).map(saved));
    assert_eq!(kept(&log, Some("2"), &[]), [0, 11, 12]);
    assert_eq!(kept(&log, Some("13h"), &[]), [0, 10, 11, 12]);
    assert_eq!(kept(&log, Some("last=2,daily=3"), &[]), [0, 6, 10, 11, 12]);
    assert_eq!(kept(&log, Some("1"), &[4]), [0, 3, 12], "a fork keeps the files that it began on");
    assert_eq!([kept(&log, Some("all"), &[]).len(), kept(&log, None, &[]).len()], [13, 13]);
}

#[test]
fn without_a_rule_only_the_timers_snapshots_go_on_which_nothing_happened() {
    let (dropped, exited) =
        (Event::OutputDropped { bytes: 1 }, Event::Task(crate::event::TaskEvent::Exited { exit_code: 1 }));
    let events = [timer(1), dropped, saved(2), timer(3), exited].into_iter().chain((4..=20).map(timer));
    let log = log(json!({}), 1, events);
    assert_eq!(kept(&log, None, &[]), Vec::from_iter([0, 2, 3].into_iter().chain(11..=20)));
    assert_eq!(kept(&log, Some("1d"), &[]), kept(&log, None, &[]), "a duration does not keep more of them");
    assert_eq!(kept(&log, Some("2"), &[]), [0, 2, 3, 19, 20], "they push out no other step");
}

#[test]
fn the_files_that_a_replay_starts_over_on_stay() {
    let events = || [saved(1), Event::Job(Started), saved(2), saved(3)];
    assert_eq!(kept(&log(json!({"recovery": "replay"}), 1, events()), Some("1"), &[]), [0, 1, 3]);
    assert_eq!(kept(&log(json!({}), 1, events()), Some("1"), &[]), [0, 3]);
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        (1..40_u8).prop_map(saved),
        (1..40_u8).prop_map(timer),
        (1..40_u8).prop_map(|mark| Event::SnapshotTaken { files: files(mark) }),
        Just(Event::Job(Started)),
        Just(Event::Interrupted),
        Just(Event::waiting(crate::event::Reason::BackOff, "")),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: proptest::test_runner::RngSeed::Fixed(22), ..Default::default() })]

    #[test]
    fn thinning_after_every_event_leaves_what_the_run_needs_and_little_else(
        events in proptest::collection::vec(event(), 1..50),
        replays: bool,
    ) {
        let log = log(if replays { json!({"recovery": "replay"}) } else { json!({}) }, HOUR, events);
        let Event::Created(creation) = &log[0].event else { unreachable!() };
        let (mut state, mut held) = (State::new(creation, log[0].time), HashSet::from_iter(log[0].event.snapshots()));
        for (index, entry) in log.iter().enumerate().skip(1) {
            state.apply(entry);
            held.extend(entry.event.snapshots());
            thin(&log[..=index], &mut held, Some("1"), &[]);
            let used = [state.files.clone(), state.files_to_start_on(), state.starting_files()];
            prop_assert!(used.iter().flat_map(Files::values).all(|snapshot| held.contains(snapshot)));
            prop_assert!(held.len() <= 8, "{held:?}");
        }
    }
}
