use serde_json::{Value, json};

use super::TAGS;
use crate::Timestamp;
use crate::event::{Entry, Event};
use crate::id::Seq;

/// One event of each type, as it is stored.
const SAMPLES: &str = include_str!("samples.jsonl");

#[test]
fn every_type_of_event_belongs_to_one_enum_and_has_a_sample() {
    let mut tags = [TAGS.common, TAGS.job, TAGS.task, TAGS.sandbox, TAGS.batch, TAGS.conversation].concat();
    let mut sampled: Vec<_> = SAMPLES.lines().map(|line| line.split('"').nth(3).unwrap()).collect();
    tags.sort_unstable();
    sampled.sort_unstable();
    sampled.dedup();
    assert_eq!(tags, sampled);
}

#[test]
fn every_event_is_written_back_byte_for_byte() {
    for line in SAMPLES.lines() {
        for body in [line.to_owned(), format!(r#"{{"by":"owner",{}"#, &line[1..])] {
            let entry = Entry::from_body(Seq(1), Timestamp::UNIX_EPOCH, &body).expect(line);
            assert_eq!(entry.body().unwrap(), body);
            let wire = format!(r#"{{"seq":1,"time":"1970-01-01T00:00:00Z",{}"#, &body[1..]);
            assert_eq!(serde_json::to_string(&entry).unwrap(), wire);
            assert_eq!(serde_json::from_str::<Entry>(&wire).unwrap(), entry);
        }
    }
}

#[test]
fn the_order_of_keys_does_not_matter() {
    for line in SAMPLES.lines() {
        let mut sorted: Value = serde_json::from_str(line).unwrap();
        sorted.sort_all_objects();
        let event: Event = serde_json::from_str(&sorted.to_string()).expect(line);
        assert_eq!(event, serde_json::from_str(line).unwrap());
    }
}

#[test]
fn an_error_names_its_cause() {
    for (event, cause) in [
        (json!({"type": "exploded"}), "unknown event type `exploded`"),
        (json!({"type": "task"}), "unknown event type `task`"),
        (json!({}), "missing field `type`"),
        (json!({"exitCode": 1}), "missing field `type`"),
        (json!({"type": 7}), "invalid type: integer `7`"),
        (json!({"type": "exited"}), "missing field `exitCode`"),
        (json!({"type": "waiting", "reason": "Bored"}), "unknown variant `Bored`"),
        (json!({"cases": "two", "type": "batch_planned"}), r#"invalid type: string "two""#),
        (json!("started"), "expected an event"),
    ] {
        let error = serde_json::from_str::<Event>(&event.to_string()).unwrap_err().to_string();
        assert!(error.contains(cause), "{event}: {error}");
    }
}
