use std::collections::HashMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::Timestamp;
use crate::event::JobEvent::Started;
use crate::event::TaskEvent::{ModelAnswered, ModelRequested, ReplayDiverged, Replayed};
use crate::event::{Entry, Event, Files, Reason};

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 32, ..Default::default() })]

    #[test]
    fn a_growing_history_is_stored_once_and_comes_back_whole(messages in prop::collection::vec("[a-zé✓ ]{400,900}", 1..20)) {
        let (mut stored, mut log, mut size) = (Stored::default(), HashMap::new(), 0);
        for count in 1..=messages.len() {
            let (seq, body) = (Seq(count as u64), format!(r#"{{"messages":{:?},"tools":[]}}"#, &messages[..count]));
            let chunks = Chunks::of(body.as_bytes());
            let json = serde_json::to_string(&stored.pieces(body.as_bytes(), &chunks)).unwrap();
            prop_assert!(!json.contains("base64"));
            size += json.len();
            stored.learn(seq, &chunks);
            log.insert(seq, serde_json::from_str(&json).unwrap());
            prop_assert_eq!(restore(&log, seq), Some(body.into_bytes()));
        }
        prop_assert!(size < messages.concat().len() + messages.len() * 1200);
    }
}

#[test]
fn a_piece_that_refers_to_itself_restores_nothing() {
    let log = HashMap::from([(Seq(1), vec![Piece::Same { request: Seq(1), start: 0, length: 5 }])]);
    assert_eq!(restore(&log, Seq(1)), None);
}

#[test]
fn a_long_reply_is_compressed_and_comes_back() {
    let body = b"data: {\"delta\": \"a\"}\n\n".repeat(10_000);
    let json = serde_json::to_string(&Reply::new(200, Vec::new(), &body)).unwrap();
    assert!(json.len() < 1000);
    assert_eq!(serde_json::from_str::<Reply>(&json).unwrap().body().unwrap(), body);
}

#[test]
fn session_ids_and_the_order_of_keys_do_not_tell_requests_apart() {
    let digest = |body: &str| Request::to_model("POST", "/responses", "", "m", body.as_bytes()).digest;
    assert_eq!(digest(r#"{"a":1,"b":2,"metadata":{"user_id":"x"}}"#), digest(r#"{"b":2, "a":1}"#));
    assert_ne!(digest(r#"{"a":1}"#), digest(r#"{"a":2}"#));
}

#[derive(Default)]
struct Log(Recording, u64);

fn request(text: &str) -> Request {
    Request::to_model("POST", "/responses", "", "m", text.as_bytes())
}

impl Log {
    fn add(&mut self, event: Event) -> Seq {
        self.1 += 1;
        self.0.apply(
            &Entry { by: None, seq: Seq(self.1), time: Timestamp::UNIX_EPOCH, event },
            true,
            &mut Files::new(),
        );
        Seq(self.1)
    }

    fn ask(&mut self, text: &str) -> Seq {
        self.add(Event::Task(ModelRequested { request: request(text).into(), body: Vec::new() }))
    }

    fn answer(&mut self, request: Seq, status: u16) {
        let reply = Reply::new(status, Vec::new(), b"");
        self.add(Event::Task(ModelAnswered(ModelAnswer { request, reply, ..ModelAnswer::default() }.into())));
    }

    /// Starts an attempt that makes one call after another, and returns those that went to the model.
    fn attempt(&mut self, texts: &str) -> String {
        self.add(Event::Job(Started));
        let mut paid = String::new();
        for text in texts.split(' ') {
            match self.0.cue(&self.0, &request(text)) {
                Cue::Answer { request, .. } => drop(self.add(Event::Task(Replayed { request, model: "m".into() }))),
                cue => {
                    if let Cue::Differs { expected } = cue {
                        self.add(Event::Task(ReplayDiverged { expected: Some(expected), difference: text.into() }));
                    }
                    let asked = self.ask(text);
                    self.answer(asked, 200);
                    paid += text;
                }
            }
        }
        paid
    }
}

#[test]
fn each_answer_is_used_once_and_none_after_the_first_difference() {
    let mut log = Log::default();
    assert_eq!(log.attempt("a a b c"), "aabc");
    assert_eq!((log.attempt("a a b c a"), log.0.has_diverged()), ("a".into(), false));
    assert_eq!((log.attempt("a a x c"), log.0.has_diverged()), ("xc".into(), true));
    assert_eq!(log.attempt("a a x c d"), "d");
    log.add(Event::waiting(Reason::BackOff, ""));
    assert_eq!(log.attempt("a"), "a");
}

#[test]
fn concurrent_calls_match_in_any_order_and_a_passing_failure_is_not_replayed() {
    let mut log = Log::default();
    log.add(Event::Job(Started));
    let [a, b, c, _] = ["a", "b", "c", "d"].map(|text| log.ask(text));
    [(b, 200), (a, 200), (c, 429)].into_iter().for_each(|(request, status)| log.answer(request, status));
    assert_eq!((log.attempt("d c b a"), log.0.has_diverged()), ("dc".into(), false));
    assert_eq!(log.attempt("x a b c d"), "x");
}
