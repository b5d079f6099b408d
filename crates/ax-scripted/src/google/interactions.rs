//! Gemini's Interactions API, for a text as input and a text as output.

use serde_json::{Value, json};

use super::{Google, key};
use crate::Seen;
use crate::wire::{Api, Ending, Rejection, USAGE, event, pieces, string};

#[derive(Default)]
pub(crate) struct Interactions {
    steps: usize,
}

/// Returns a finished interaction. The last event of a stream has one without `text`.
pub(crate) fn interaction(text: Option<&str>) -> Value {
    let usage = json!({
        "total_input_tokens": USAGE.prompt_tokens,
        "total_cached_tokens": 2,
        "total_output_tokens": USAGE.completion_tokens - 2,
        "total_thought_tokens": 2,
        "total_tokens": USAGE.prompt_tokens + USAGE.completion_tokens,
    });
    let mut interaction = json!({"id": "scripted", "status": "completed", "usage": usage});
    if let Some(text) = text {
        interaction["steps"] = json!([{"type": "model_output", "content": [{"type": "text", "text": text}]}]);
    }
    interaction
}

fn named(kind: &str, mut data: Value) -> String {
    data["event_type"] = kind.into();
    format!("event: {kind}\n{}", event(&data))
}

impl Api for Interactions {
    fn inspect(&self, body: &Value, seen: &mut Seen) -> Result<(), Rejection> {
        seen.key = Some(key(seen)?);
        seen.model = string(body, "model")?.into();
        seen.user_texts.push(string(body, "input")?.into());
        Ok(())
    }

    fn error_body(&self, status: u16, message: &str) -> Value {
        Google::default().error_body(status, message)
    }

    fn start(&mut self, _: &Seen) -> String {
        named("interaction.created", json!({"interaction": {"id": "scripted", "status": "in_progress"}}))
    }

    fn text(&mut self, text: &str) -> String {
        let index = self.steps;
        self.steps += 1;
        let delta = |piece| named("step.delta", json!({"index": index, "delta": {"type": "text", "text": piece}}));
        named("step.start", json!({"index": index, "step": {"type": "model_output"}}))
            + &pieces(text).into_iter().map(delta).collect::<String>()
            + &named("step.stop", json!({"index": index}))
    }

    fn thought(&mut self, _: &str) -> String {
        String::new()
    }

    fn call(&mut self, _: u64, _: &str, _: &Value) -> String {
        self.error(400, "the scripted Interactions API calls no tools")
    }

    fn finish(&mut self, _: Ending) -> String {
        named("interaction.completed", json!({"interaction": interaction(None)})) + "event: done\ndata: [DONE]\n\n"
    }
}
