use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::budget::{Admission, Spend};
use crate::event::BatchEvent::AccountOpened;
use crate::event::{Creation, Entry, Stamp};
use crate::id::{RunId, Seq};
use crate::model::Usage;
use crate::resource::Kind;
use crate::state::State;

fn planned(cases: u64, tokens: Option<u64>) -> State {
    let mut creation = Creation::new(Kind::Task, Default::default(), Default::default());
    creation.spec.profile.budget.tokens = tokens;
    let mut state = State::new(&creation, Timestamp::UNIX_EPOCH);
    apply(&mut state, Some(Event::Batch(BatchPlanned { cases, parallel: 4, plan: None })));
    state
}

fn apply(state: &mut State, event: Option<Event>) {
    event
        .into_iter()
        .for_each(|event| state.apply(&Entry { seq: Seq(2), time: Timestamp::UNIX_EPOCH, by: None, event }));
}

fn tokens(completion_tokens: u64) -> Spend {
    Spend { usage: Usage { prompt_tokens: 0, completion_tokens }, ..Spend::default() }
}

fn totals(cases: &[Vec<Option<f64>>]) -> Totals {
    let mut tally = Tally::default();
    for (index, scores) in (0..).zip(cases) {
        scores.iter().for_each(|score| tally.add(&Row { index, score: *score, ..Row::default() }));
    }
    tally.finish()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_batch_goes_on_with_exactly_the_slots_that_have_not_ended(
        order in Just(Vec::from_iter(0..20_u64)).prop_shuffle(),
        count in 0..=20_usize,
    ) {
        let (mut state, (ended, open)) = (planned(20, None), order.split_at(count));
        for &slot in ended {
            let event = AttemptEnded { slot, task: String::new(), index: slot, attempt: 1, failed: false, score: None };
            apply(&mut state, Some(Event::Batch(event)));
        }
        let open = BTreeSet::from_iter(open.iter().copied());
        prop_assert_eq!(Vec::from_iter(state.batch().unwrap().open_slots()), Vec::from_iter(open));
    }

    /// Each action starts a call of one attempt or ends one. Its report may be lost, or come again much later.
    #[test]
    fn attempts_pass_a_limit_by_less_than_one_call_whatever_becomes_of_their_reports(
        limit in 1..500_u64,
        actions in prop::collection::vec((0..3_usize, 1..50_u64, 0..50_u64, any::<[bool; 3]>()), 0..100),
    ) {
        let (mut state, mut sent) = (planned(3, Some(limit)), Vec::<Draw>::new());
        let runs = [1, 2, 3].map(|id| RunId(uuid::Uuid::from_u128(id)));
        runs.into_iter().for_each(|run| apply(&mut state, Some(Event::Batch(AccountOpened { run }))));
        let mut attempts = [(); 3].map(|()| (0, Vec::<(u64, u64)>::new()));
        for (count, (which, cost, slack, [starts, is_lost, repeats])) in (1..).zip(actions) {
            let (spent, calls) = &mut attempts[which];
            if !starts {
                *spent += calls.pop().map_or(0, |call| call.0);
            }
            let (reserved, wanted) = (Spend::sum(calls.iter().map(|call| tokens(call.1))), starts.then(|| tokens(cost + slack)));
            let draw = Draw { run: runs[which], stamp: Stamp(1, count), spent: tokens(*spent), reserved, wanted };
            let mut deliver = |draw: &Draw| {
                let (admission, event) = state.batch().unwrap().accounts.draw(&state.summary, draw, None);
                apply(&mut state, event);
                admission
            };
            if !is_lost && deliver(&draw) == Admission::Go && starts {
                calls.push((cost, cost + slack));
            }
            if repeats && let Some(late) = sent.get(usize::try_from(slack).unwrap()) {
                deliver(late);
            }
            sent.push(draw);
            let all: u64 = attempts.iter().map(|(spent, calls)| spent + calls.iter().map(|call| call.0).sum::<u64>()).sum();
            prop_assert!(all < limit + 49);
        }
        for (run, (spent, _)) in runs.into_iter().zip(&attempts).cycle().take(6) {
            let closed = state.batch().unwrap().accounts.close(run, tokens(*spent));
            apply(&mut state, closed);
        }
        prop_assert_eq!(state.summary.status.spend().tokens(), attempts.iter().map(|(spent, _)| spent).sum::<u64>());
    }

    #[test]
    fn pass_at_k_is_the_share_of_all_choices_of_k_attempts_that_have_a_pass(passes in prop::collection::vec(any::<bool>(), 1..8)) {
        let found = totals(&[passes.iter().map(|pass| Some(if *pass { 1.0 } else { 0.5 })).collect()]).pass_at;
        prop_assert_eq!(found.len(), passes.len());
        for (k, estimate) in found {
            let choices = Vec::from_iter((0..1_u32 << passes.len()).filter(|choice| choice.count_ones() == k));
            let good = choices.iter().filter(|choice| passes.iter().enumerate().any(|(bit, pass)| *pass && *choice >> bit & 1 == 1));
            prop_assert!((estimate - good.count() as f64 / choices.len() as f64).abs() < 1e-12);
        }
    }
}

#[test]
fn each_case_counts_once_and_an_attempt_with_no_score_not_at_all() {
    let found = totals(&[vec![Some(1.0), Some(1.0), Some(1.0)], vec![Some(0.0), None, None], vec![None, None, None]]);
    assert_eq!((found.cases, found.scored, found.mean, found.standard_error), (3, 4, Some(0.5), Some(0.5)));
    assert_eq!(found.pass_at, [(1, 0.5), (2, 1.0), (3, 1.0)].into());
    assert_eq!(totals(&[vec![Some(1.0), Some(0.0)]]).standard_error, None);
}

#[test]
fn a_reward_is_a_finite_number_and_counts_whatever_the_exit_code() {
    assert_eq!(
        [score(Some(b"\xef\xbb\xbf 0.25\r\n"), 127), score(None, 0), score(None, 3)],
        [Ok(0.25), Ok(1.0), Ok(0.0)]
    );
    for reward in ["", "NaN", "inf", "1,5", "passed"] {
        assert!(score(Some(reward.as_bytes()), 0).is_err(), "{reward}");
    }
    assert!(score(None, 127).is_err());
}

#[test]
fn a_worker_that_has_the_image_gets_more_than_its_share_but_not_all() {
    let spread = |parallel| {
        let mut workers =
            [false, true].map(|is_warm| Candidate { slots: 64, is_full: false, running: 0, placed: 0, is_warm });
        (0..parallel).for_each(|_| workers[choose_worker(&workers, parallel).unwrap()].running += 1);
        workers.map(|worker| worker.running)
    };
    assert_eq!([1, 2, 8, 128].map(spread), [[0, 1], [1, 1], [2, 6], [64, 64]]);
}

#[test]
fn refusals_that_come_together_halve_the_window_once_and_it_grows_back() {
    let (mut window, at) = (Window::new(8), |seconds| Timestamp::from_second(seconds).unwrap());
    (0..8).for_each(|_| window.throttle(at(10), at(1)));
    assert!(!window.has_room(0, at(9)) && window.has_room(3, at(10)) && !window.has_room(4, at(10)));
    (0..100).for_each(|_| window.grow(at(11)));
    assert!(window.has_room(7, at(11)) && !window.has_room(8, at(11)));
}
