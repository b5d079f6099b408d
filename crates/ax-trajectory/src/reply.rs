//! Reads a model's answer, whole or streamed. A stream that was cut off gives what had arrived.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use ax_core::bill::Meter;
use serde_json::{Map, Value, json};
use sse_core::{SseDecoder, SseEvent};

use crate::item::{Item, Role};
use crate::wire::{Messages, first, list, text};

#[derive(Default)]
pub(crate) struct Reply {
    pub(crate) item: Item,
    pub(crate) id: String,
    pub(crate) error: String,
    pub(crate) stop_reason: String,
    pub(crate) cached_tokens: u64,
    /// Servers such as vLLM give these three on request, for training.
    pub(crate) prompt_token_ids: Vec<u64>,
    pub(crate) completion_token_ids: Vec<u64>,
    pub(crate) logprobs: Vec<f64>,
}

#[derive(Default)]
struct Assembly {
    reply: Reply,
    /// The message of Chat Completions, without its calls.
    message: Map<String, Value>,
    /// Its calls, each with its index in the stream.
    calls: Vec<(Value, Value)>,
    /// The other APIs' blocks, by their index.
    blocks: BTreeMap<u64, Value>,
}

impl Reply {
    pub(crate) fn read(body: &[u8]) -> Self {
        let (mut assembly, mut meter) = (Assembly::default(), Meter::default());
        for event in events(body).iter().filter(|event| event.is_object()) {
            meter.note(event);
            assembly.apply(event);
        }
        let Assembly { reply, mut message, calls, blocks } = assembly;
        message.insert("role".into(), "assistant".into());
        message.insert("tool_calls".into(), calls.into_iter().map(|(_, call)| call).collect());
        let mut messages = Messages::default();
        messages.read(&message.into(), &Role::Agent);
        blocks.values().for_each(|block| messages.read(block, &Role::Agent));
        Self {
            item: messages.items.into_iter().rfind(|item| item.role == Role::Agent).unwrap_or_default(),
            cached_tokens: meter.bill().passes.iter().map(|pass| pass.cache_read).fold(0, u64::saturating_add),
            ..reply
        }
    }
}

/// A whole answer is one event. Gemini may also stream a JSON array.
fn events(mut body: &[u8]) -> Vec<Value> {
    match serde_json::from_slice(body) {
        Ok(Value::Array(events)) => return events,
        Ok(whole) => return vec![whole],
        Err(_) => {}
    }
    let mut decoder = SseDecoder::with_limit(NonZeroUsize::MIN.saturating_add(body.len()));
    let events = std::iter::from_fn(|| decoder.next(&mut body)).filter_map(|event| match event {
        Ok(SseEvent::Message(event)) => serde_json::from_str(&event.data).ok(),
        _ => None,
    });
    events.collect()
}

impl Assembly {
    fn apply(&mut self, event: &Value) {
        let whole = ["response", "interaction", "message"].iter().map(|key| &event[*key]).find(|it| it.is_object());
        let whole = whole.unwrap_or(event);
        let is_first = |choice: &&Value| choice["index"].as_u64().unwrap_or(0) == 0;
        let choice = list(first(event, &["choices", "candidates"])).iter().find(is_first).unwrap_or(&Value::Null);
        self.note(event, whole, choice);

        let blocks = list(first(whole, &["output", "steps", "content"]));
        if !blocks.is_empty() {
            self.blocks = (0..).zip(blocks.iter().cloned()).collect();
        }
        for part in list(&choice["content"]["parts"]) {
            self.blocks.insert(self.blocks.len() as u64, part.clone());
        }
        append(&mut self.message, "content", text(&choice["text"]));
        self.chat(first(choice, &["message", "delta"]));
        let Some(index) = first(event, &["output_index", "index"]).as_u64() else { return };
        if let block @ Value::Object(_) = first(event, &["item", "content_block", "step"]) {
            self.blocks.insert(index, block.clone());
        } else if let Some(Value::Object(block)) = self.blocks.get_mut(&index) {
            extend(block, event);
        }
    }

    fn note(&mut self, event: &Value, whole: &Value, choice: &Value) {
        let reply = &mut self.reply;
        let stops = [&whole["stop_reason"], &event["delta"]["stop_reason"], &whole["incomplete_details"]["reason"]];
        for (field, value) in [
            (&mut reply.id, Some(&whole["id"])),
            (&mut reply.error, Some(whole["error"].get("message").unwrap_or(&whole["error"]))),
            (
                &mut reply.stop_reason,
                stops.into_iter().chain([first(choice, &["finish_reason", "finishReason"])]).find(|it| it.is_string()),
            ),
        ] {
            if let Some(value) = value.and_then(Value::as_str) {
                *field = value.into();
            }
        }
        if let Value::Array(ids) = &event["prompt_token_ids"] {
            reply.prompt_token_ids = ids.iter().filter_map(Value::as_u64).collect();
        }
        reply.completion_token_ids.extend(list(&choice["token_ids"]).iter().filter_map(Value::as_u64));
        reply
            .logprobs
            .extend(list(&choice["logprobs"]["content"]).iter().filter_map(|token| token["logprob"].as_f64()));
    }

    /// Adds a message of Chat Completions, or a piece of one.
    fn chat(&mut self, delta: &Value) {
        for key in ["content", "refusal", "reasoning_content", "reasoning"] {
            match &delta[key] {
                blocks @ Value::Array(_) => drop(self.message.insert(key.into(), blocks.clone())),
                piece => append(&mut self.message, key, text(piece)),
            }
        }
        for piece in list(&delta["tool_calls"]).iter().chain(list(&delta["function_call"])) {
            // Some servers give every call the same index, and tell them apart by id.
            let is_same = |(index, call): &&mut (Value, Value)| {
                *index == piece["index"] && (text(&piece["id"]).is_empty() || piece["id"] == call["id"])
            };
            let function = piece.get("function").or(piece.get("custom")).unwrap_or(piece);
            let arguments = first(function, &["arguments", "input"]);
            match self.calls.iter_mut().rfind(is_same) {
                Some((_, Value::Object(call))) if piece["index"].is_u64() || text(&function["name"]).is_empty() => {
                    append(call, "arguments", text(arguments));
                }
                _ => {
                    let call = json!({"id": piece["id"], "name": function["name"], "arguments": arguments});
                    self.calls.push((piece["index"].clone(), call));
                }
            }
        }
    }
}

/// Adds the delta of `event` to a block, in a key that `wire` reads for that kind of block.
fn extend(block: &mut Map<String, Value>, event: &Value) {
    let delta = &event["delta"];
    let piece = match delta {
        Value::String(piece) => piece,
        _ => text(
            delta["content"].get("text").unwrap_or(first(delta, &["text", "thinking", "partial_json", "arguments"])),
        ),
    };
    let key = match block.get("type").map(text).unwrap_or_default() {
        "text" => "text",
        "message" | "model_output" => "content",
        "thinking" | "reasoning" | "thought" => "thinking",
        _ if block.contains_key("input") => "input",
        _ => "arguments",
    };
    append(block, key, piece);
}

/// The first piece replaces the empty list or object with which a block starts.
fn append(object: &mut Map<String, Value>, key: &str, piece: &str) {
    match object.get_mut(key) {
        _ if piece.is_empty() => {}
        Some(Value::String(text)) => text.push_str(piece),
        _ => drop(object.insert(key.into(), piece.into())),
    }
}
