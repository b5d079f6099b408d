use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::*;
use crate::event::ConversationEvent::{CallFailed, Compacted, ToolImages, TurnEnded};
use crate::event::{Entry, Outcome};
use crate::id::Seq;
use crate::message::{MODEL, Media, Signature, USER};

const POISON: &str = "poison";
const NOW: Timestamp = Timestamp::UNIX_EPOCH;

#[derive(Default)]
struct Chat(Conversation);

impl Chat {
    fn apply(&mut self, event: Event) {
        self.0.apply(&Entry { by: None, seq: Seq(2), time: NOW, event });
    }

    fn log(&mut self, event: Value) {
        self.apply(serde_json::from_value(event).unwrap());
    }

    fn ask(&mut self, text: &str) {
        let agent = json!({
            "kind": "planner", "model": "openai/m", "baseUrl": "", "keyed": false, "timeout": "1m", "maxSteps": 9,
        });
        self.log(json!({"type": "turn_started", "agent": agent, "inputs": [Message::text(USER, text)]}));
    }

    fn reply(&mut self, messages: Vec<Message>) {
        self.apply(self.0.model_replied(messages, Default::default(), None, false, false));
    }

    /// A signed reply with a call, and the call's result with an image.
    fn step(&mut self, [signature, arguments, output, image]: [&str; 4]) {
        let id = format!("call{}", self.0.history.len());
        let call = json!({"role": MODEL, "type": "tool_call", "id": id, "name": "bash", "arguments": {"a": arguments}});
        let signature = Some(Signature::new("openai", signature));
        self.reply(vec![Message { signature, ..serde_json::from_value(call).unwrap() }]);
        self.apply(Event::Conversation(ToolImages { call: id.clone(), images: vec![Media::inline(image, vec![1])] }));
        self.log(
            json!({"type": "tool_finished", "call": id, "name": "bash", "outcome": "succeeded", "output": output}),
        );
    }

    fn shown(&self) -> String {
        json!(self.0.context()).to_string()
    }

    /// Ends the turn against a provider that refuses any request with the poison in it. Returns whether it completed.
    fn finish(&mut self, suspect: Suspect) -> bool {
        for _ in 0..10 {
            if !self.shown().contains(POISON) {
                self.reply(vec![Message::text(MODEL, "done")]);
                self.apply(Event::Conversation(TurnEnded(Outcome::default())));
                return true;
            }
            let Some(event) = self.0.recover("no", Diagnosis { suspect: Some(suspect), ..Diagnosis::default() }, NOW)
            else {
                self.apply(Event::Conversation(TurnEnded(Outcome::failed(Reason::ModelFailed, "no"))));
                return false;
            };
            self.apply(event);
        }
        panic!("the turn does not end");
    }

    /// How long the turn waits in all, if every call fails in this way.
    fn patience(&mut self, transient: Transient) -> Duration {
        let (diagnosis, mut waited) =
            (Diagnosis { transient: Some(transient), ..Diagnosis::default() }, Duration::ZERO);
        while let Some(event @ Event::Conversation(CallFailed { retry_at, .. })) =
            self.0.recover("down", diagnosis, NOW)
        {
            waited += retry_at.duration_since(NOW).unsigned_abs();
            self.apply(event);
        }
        waited
    }
}

#[test]
fn an_outage_is_waited_out_for_hours_and_a_wrong_url_is_not() {
    let minutes = |transient, has_worked| {
        let mut chat = Chat::default();
        chat.ask("go");
        if has_worked {
            chat.step([""; 4]);
        }
        let minutes = chat.patience(transient).as_secs() / 60;
        assert_eq!(chat.patience(Transient::BadReply).is_zero(), minutes < 60, "an outage uses up no other retries");
        minutes
    };
    assert!(minutes(Transient::Outage, false) > 20 * 60 && minutes(Transient::Connection, true) > 20 * 60);
    assert!((10..20).contains(&minutes(Transient::ServerError, true)));
    assert_eq!([minutes(Transient::Connection, false), minutes(Transient::BadReply, true)], [0, 0]);
}

#[test]
fn a_refused_image_is_left_out_and_all_else_is_kept() {
    let mut chat = Chat::default();
    chat.ask("go");
    chat.step(["signed", "", "first", "image/good"]);
    chat.step(["", "", "second", POISON]);
    assert!(chat.finish(Suspect::Media));
    assert!(["signed", "first", "image/good", "second"].iter().all(|kept| chat.shown().contains(kept)));
}

#[test]
fn what_was_left_out_in_vain_is_shown_again() {
    let mut chat = Chat::default();
    chat.ask("go");
    chat.step(["signed", "", "output", "image/good"]);
    assert!(chat.finish(Suspect::Content));
    let before = chat.shown();
    for _ in 0..2 {
        chat.ask(POISON);
        assert!(!chat.finish(Suspect::Content));
    }
    assert_eq!(chat.shown(), before);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn whatever_a_provider_refuses_the_next_turn_completes(
        steps in prop::collection::vec(prop::array::uniform4(prop::sample::select(&["a", "b", "c", POISON])), 1..4),
        [input, summary] in prop::array::uniform2(prop::sample::select(&["a", "b", POISON])),
        kept_from in prop::option::of(0..2_usize),
        suspect in prop::sample::select(&[Suspect::Reasoning, Suspect::Media, Suspect::Content, Suspect::Unknown]),
    ) {
        let mut chat = Chat::default();
        chat.ask(input);
        steps.iter().for_each(|step| chat.step(*step));
        if let Some(kept_steps) = kept_from {
            let kept_from = chat.0.history.len() - 3 * kept_steps;
            chat.apply(Event::Conversation(Compacted { summary: summary.into(), kept_from, usage: Default::default(), cost_usd: None }));
        }
        chat.finish(suspect);
        chat.ask("again");
        prop_assert!(chat.finish(suspect));
    }
}
