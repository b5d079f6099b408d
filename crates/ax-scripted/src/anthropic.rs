//! Anthropic's Messages API.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use crate::wire::{
    Api, Ending, Rejection, USAGE, argument_pieces, event, identifier, invalid, list, optional_list, pieces, require,
    signature, string,
};
use crate::{Provider, Seen, SeenResult};

/// Starts the id of a call that followed a thought, so that a request which lost the thought can be told.
const THOUGHTFUL_CALL: &str = "toolu_t";
const REDACTED: &str = "\0redacted";
const UNANSWERED: &str = "each tool_use needs a tool_result right after it, at the start of the next message";

#[derive(Default)]
pub(crate) struct Anthropic {
    blocks: usize,
    has_thought: bool,
    has_call: bool,
}

impl Anthropic {
    fn block(&mut self, start: Value, deltas: impl IntoIterator<Item = Value>) -> String {
        let index = self.blocks;
        self.blocks += 1;
        let mut events = named(json!({"type": "content_block_start", "index": index, "content_block": start}));
        for delta in deltas {
            events += &named(json!({"type": "content_block_delta", "index": index, "delta": delta}));
        }
        events + &named(json!({"type": "content_block_stop", "index": index}))
    }
}

impl Api for Anthropic {
    fn inspect(&self, body: &Value, seen: &mut Seen) -> Result<(), Rejection> {
        let key = seen.header("x-api-key").or_else(|| seen.header("authorization")?.strip_prefix("Bearer "));
        seen.key = Some(key.ok_or(Rejection { status: 401, message: "no API key".into() })?.into());
        let is_known = matches!(seen.header("anthropic-version"), Some("2023-06-01" | "2026-10-21"));
        require(is_known, "anthropic-version is missing or unknown")?;
        seen.model = string(body, "model")?.into();
        require(body["max_tokens"].is_u64(), "max_tokens is required")?;
        seen.system = body["system"].as_str().unwrap_or_default().into();
        for tool in optional_list(body, "tools")? {
            require(tool["input_schema"]["type"] == "object", "input_schema must describe an object")?;
            seen.tools.push(identifier(tool, "name")?.into());
        }
        let messages = list(body, "messages")?;
        let ends = [&messages[0], &messages[messages.len() - 1]];
        require(ends.iter().all(|message| message["role"] == "user"), "messages must start and end with the user")?;
        let mut calls = Calls::default();
        for message in messages {
            let blocks = match &message["content"] {
                Value::String(text) => &[json!({"type": "text", "text": text})],
                _ => list(message, "content")?,
            };
            match string(message, "role")? {
                "user" => inspect_user(blocks, &mut calls, seen)?,
                "assistant" => inspect_assistant(blocks, &mut calls, seen)?,
                _ => return Err(invalid("unknown role")),
            }
        }
        Ok(())
    }

    fn error_body(&self, status: u16, message: &str) -> Value {
        let kind = match status {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            429 => "rate_limit_error",
            529 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        json!({"type": "error", "error": {"type": kind, "message": message}})
    }

    fn start(&mut self, seen: &Seen) -> String {
        let message = json!({
            "id": "msg_scripted",
            "type": "message",
            "role": "assistant",
            "model": seen.model,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            "usage": {
                "input_tokens": USAGE.prompt_tokens - 3,
                "cache_creation_input_tokens": 1,
                "cache_read_input_tokens": 2,
                "output_tokens": 1,
            },
        });
        named(json!({"type": "message_start", "message": message})) + &named(json!({"type": "ping"}))
    }

    fn text(&mut self, text: &str) -> String {
        let deltas = pieces(text).into_iter().map(|piece| json!({"type": "text_delta", "text": piece}));
        self.block(json!({"type": "text", "text": ""}), deltas)
    }

    fn thought(&mut self, text: &str) -> String {
        self.has_thought = true;
        let deltas = pieces(text).into_iter().map(|piece| json!({"type": "thinking_delta", "thinking": piece}));
        let signed = json!({"type": "signature_delta", "signature": signature(Provider::Anthropic, text)});
        self.block(json!({"type": "thinking", "thinking": "", "signature": ""}), deltas.chain([signed]))
    }

    fn redacted_thought(&mut self) -> String {
        self.has_thought = true;
        self.block(json!({"type": "redacted_thinking", "data": signature(Provider::Anthropic, REDACTED)}), [])
    }

    fn call(&mut self, serial: u64, name: &str, arguments: &Value) -> String {
        self.has_call = true;
        let id = format!("{}{serial}", if self.has_thought { THOUGHTFUL_CALL } else { "toolu_" });
        let deltas = argument_pieces(arguments).into_iter();
        let deltas = deltas.map(|piece| json!({"type": "input_json_delta", "partial_json": piece}));
        self.block(json!({"type": "tool_use", "id": id, "name": name, "input": {}}), deltas)
    }

    fn error(&mut self, status: u16, message: &str) -> String {
        named(self.error_body(status, message))
    }

    fn finish(&mut self, ending: Ending) -> String {
        let reason = match ending {
            Ending::Normal if self.has_call => "tool_use",
            Ending::Normal => "end_turn",
            Ending::Truncated => "max_tokens",
            Ending::Refusal => "refusal",
        };
        let delta = json!({"stop_reason": reason, "stop_sequence": null});
        named(json!({"type": "message_delta", "delta": delta, "usage": {"output_tokens": USAGE.completion_tokens}}))
            + &named(json!({"type": "message_stop"}))
    }
}

fn named(data: Value) -> String {
    format!("event: {}\n{}", data["type"].as_str().expect("every event has a type"), event(&data))
}

#[derive(Default)]
struct Calls {
    ids: HashSet<String>,
    /// The tool's name, by the id of each call that has no result yet.
    open: HashMap<String, String>,
}

fn inspect_user(blocks: &[Value], calls: &mut Calls, seen: &mut Seen) -> Result<(), Rejection> {
    for block in blocks {
        let kind = string(block, "type")?;
        require(kind == "tool_result" || calls.open.is_empty(), UNANSWERED)?;
        match kind {
            "text" => seen.user_texts.push(text(block)?),
            "image" | "document" => require(block["source"]["type"].is_string(), "media needs a source")?,
            "tool_result" => {
                let name = calls.open.remove(string(block, "tool_use_id")?);
                let name = name.ok_or_else(|| invalid("a tool_result must answer a tool_use in the message before"))?;
                let text = string(block, "content")?;
                require(block["is_error"] != true || !text.is_empty(), "an error result needs content")?;
                seen.tool_results.push(SeenResult { name, text: text.into() });
            }
            _ => return Err(invalid("a user message cannot hold this type of block")),
        }
    }
    require(calls.open.is_empty(), UNANSWERED)
}

fn inspect_assistant(blocks: &[Value], calls: &mut Calls, seen: &mut Seen) -> Result<(), Rejection> {
    require(calls.open.is_empty(), UNANSWERED)?;
    seen.replies += 1;
    let signatures_before = seen.signatures;
    let mut last_kind = "";
    for block in blocks {
        last_kind = string(block, "type")?;
        require(last_kind == "tool_use" || calls.open.is_empty(), UNANSWERED)?;
        match last_kind {
            "text" => seen.model_texts.push(text(block)?),
            "thinking" => {
                let expected = signature(Provider::Anthropic, string(block, "thinking")?);
                require(block["signature"] == expected, "invalid signature in a thinking block")?;
                seen.signatures += 1;
            }
            "redacted_thinking" => {
                require(block["data"] == signature(Provider::Anthropic, REDACTED), "invalid redacted_thinking data")?;
                seen.signatures += 1;
            }
            "tool_use" => {
                let id = identifier(block, "id")?;
                require(calls.ids.insert(id.into()), "tool_use ids must be unique")?;
                require(block["input"].is_object(), "input must be an object")?;
                let thought_lost = id.starts_with(THOUGHTFUL_CALL) && seen.signatures == signatures_before;
                require(!thought_lost, "the thinking before a tool_use must be sent back")?;
                calls.open.insert(id.into(), identifier(block, "name")?.into());
            }
            _ => return Err(invalid("an assistant message cannot hold this type of block")),
        }
    }
    require(!last_kind.ends_with("thinking"), "an assistant message cannot end with thinking")
}

fn text(block: &Value) -> Result<String, Rejection> {
    let text = string(block, "text")?;
    require(!text.trim().is_empty(), "a text block cannot be blank").map(|()| text.into())
}
