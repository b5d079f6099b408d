use std::collections::HashMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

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
