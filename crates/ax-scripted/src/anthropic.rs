//! Anthropic's Messages API.

mod binding;

use std::collections::{HashMap, HashSet};

use ax_core::message::Blob;
use serde_json::{Value, json};

use self::binding::{Prefix, blocks};
use crate::wire::{
    Api, Ending, Rejection, USAGE, argument_pieces, event, identifier, invalid, list, optional_list, pieces, require,
    string,
};
use crate::{Seen, SeenResult};

const REDACTED: &str = "\0redacted";
const UNANSWERED: &str = "each tool_use needs a tool_result right after it, at the start of the next message";

#[derive(Default)]
pub(crate) struct Anthropic {
    blocks: usize,
    prefix: Prefix,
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
        let is_recent = ["opus-5", "sonnet-5", "haiku-5", "fable"].iter().any(|family| seen.model.contains(family));
        let has_temperature = body["temperature"].as_f64().is_some_and(|temperature| temperature < 1.0);
        require(!(is_recent && has_temperature), "`temperature` is deprecated for this model.")?;
        require(cache_marks(body) <= 4, "A maximum of 4 blocks with cache_control may be provided.")?;
        seen.system = texts(&body["system"]);
        for tool in optional_list(body, "tools")? {
            require(tool["input_schema"]["type"] == "object", "input_schema must describe an object")?;
            seen.tools.push(identifier(tool, "name")?.into());
        }
        inspect_messages(body, seen).map(drop)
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
        self.prefix = inspect_messages(&seen.body, &mut seen.clone()).unwrap_or_default();
        // Nothing is cached unless the request asks for it.
        let (written, read) = if cache_marks(&seen.body) > 0 { (1, 2) } else { (0, 0) };
        let message = json!({
            "id": "msg_scripted",
            "type": "message",
            "role": "assistant",
            "model": seen.model,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            "usage": {
                "input_tokens": USAGE.prompt_tokens - written - read,
                "cache_creation_input_tokens": written,
                "cache_read_input_tokens": read,
                "output_tokens": 1,
            },
        });
        named(json!({"type": "message_start", "message": message})) + &named(json!({"type": "ping"}))
    }

    fn text(&mut self, text: &str) -> String {
        if !text.trim().is_empty() {
            self.prefix.push(&json!({"type": "text", "text": text}));
        }
        let deltas = pieces(text).into_iter().map(|piece| json!({"type": "text_delta", "text": piece}));
        self.block(json!({"type": "text", "text": ""}), deltas)
    }

    fn thought(&mut self, text: &str) -> String {
        let deltas = pieces(text).into_iter().map(|piece| json!({"type": "thinking_delta", "thinking": piece}));
        let signed = json!({"type": "signature_delta", "signature": self.prefix.sign_thought(text)});
        self.block(json!({"type": "thinking", "thinking": "", "signature": ""}), deltas.chain([signed]))
    }

    fn redacted_thought(&mut self) -> String {
        let data = self.prefix.sign_thought(REDACTED);
        self.block(json!({"type": "redacted_thinking", "data": data}), [])
    }

    fn call(&mut self, serial: u64, name: &str, arguments: &Value) -> String {
        self.has_call = true;
        let id = format!("toolu_{serial}");
        self.prefix.push(&json!({"type": "tool_use", "id": id, "name": name, "input": arguments}));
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

fn cache_marks(value: &Value) -> usize {
    match value {
        Value::Array(items) => items.iter().map(cache_marks).sum(),
        Value::Object(fields) => {
            usize::from(fields.contains_key("cache_control")) + fields.values().map(cache_marks).sum::<usize>()
        }
        _ => 0,
    }
}

fn texts(content: &Value) -> String {
    blocks(content).iter().filter_map(|block| block["text"].as_str()).collect()
}

/// The state of the check of a history, message by message.
#[derive(Default)]
struct HistoryCheck {
    ids: HashSet<String>,
    /// The tool's name, by the id of each call that has no result yet.
    open: HashMap<String, String>,
    /// The longer side of each image, in pixels.
    images: Vec<usize>,
    prefix: Prefix,
}

/// Checks the request's messages, and returns the prefix to which the reply's thinking is bound.
fn inspect_messages(body: &Value, seen: &mut Seen) -> Result<Prefix, Rejection> {
    let messages = list(body, "messages")?;
    let roles: Vec<_> = messages.iter().map(|message| &message["role"]).filter(|role| *role != "system").collect();
    let is_user = |role: Option<&&Value>| role.is_some_and(|role| *role == "user");
    let is_server_call = |block: &Value| block["type"] == "server_tool_use";
    let is_paused = messages.last().is_some_and(|last| blocks(&last["content"]).iter().any(is_server_call));
    require(
        is_user(roles.first()) && (is_user(roles.last()) || is_paused),
        "messages must start and end with the user",
    )?;
    let mut check = HistoryCheck { prefix: Prefix::new(body), ..HistoryCheck::default() };
    for message in messages {
        let blocks = blocks(&message["content"]);
        match string(message, "role")? {
            "system" => blocks.iter().for_each(|block| check.prefix.push(block)),
            _ if blocks.is_empty() => return Err(invalid("a message needs content")),
            "user" => inspect_user(&blocks, &mut check, seen)?,
            "assistant" => inspect_assistant(&blocks, &mut check, seen)?,
            _ => return Err(invalid("unknown role")),
        }
    }
    let (most, scope) = if check.images.len() > 20 { (2000, " for many-image requests") } else { (8000, "") };
    let too_large = format!("At least one of the image dimensions exceed max allowed size{scope}: {most} pixels");
    require(check.images.iter().all(|side| *side <= most), &too_large).map(|()| check.prefix)
}

fn inspect_user(blocks: &[Value], check: &mut HistoryCheck, seen: &mut Seen) -> Result<(), Rejection> {
    for block in blocks {
        let kind = string(block, "type")?;
        require(kind == "tool_result" || check.open.is_empty(), UNANSWERED)?;
        check.prefix.push(block);
        match kind {
            "text" => seen.user_texts.push(text(block)?),
            "image" | "document" => {
                require(block["source"]["type"].is_string(), "media needs a source")?;
                let data = block["source"]["data"].as_str().and_then(|data| data.parse::<Blob>().ok());
                let size = data.and_then(|Blob(bytes)| imagesize::blob_size(&bytes).ok());
                check.images.extend(size.map(|size| size.width.max(size.height)));
            }
            "tool_result" => {
                let name = check.open.remove(string(block, "tool_use_id")?);
                let name = name.ok_or_else(|| invalid("a tool_result must answer a tool_use in the message before"))?;
                let text = texts(&block["content"]);
                require(block["is_error"] != true || !text.is_empty(), "an error result needs content")?;
                seen.tool_results.push(SeenResult { name, text });
            }
            _ => return Err(invalid("a user message cannot hold this type of block")),
        }
    }
    require(check.open.is_empty(), UNANSWERED)
}

fn inspect_assistant(blocks: &[Value], check: &mut HistoryCheck, seen: &mut Seen) -> Result<(), Rejection> {
    require(check.open.is_empty(), UNANSWERED)?;
    seen.replies += 1;
    let mut last_kind = "";
    for block in blocks {
        last_kind = string(block, "type")?;
        match last_kind {
            "text" => seen.model_texts.push(text(block)?),
            "thinking" => {
                check.prefix.check_thought(&seen.model, string(block, "thinking")?, string(block, "signature")?)?;
            }
            "redacted_thinking" => check.prefix.check_thought(&seen.model, REDACTED, string(block, "data")?)?,
            "tool_use" => {
                let id = identifier(block, "id")?;
                require(check.ids.insert(id.into()), "tool_use ids must be unique")?;
                require(block["input"].is_object(), "input must be an object")?;
                check.open.insert(id.into(), identifier(block, "name")?.into());
            }
            "server_tool_use" => require(block["input"].is_object(), "input must be an object")?,
            "web_search_tool_result" => {
                let is_its_call =
                    |call: &Value| call["type"] == "server_tool_use" && call["id"] == block["tool_use_id"];
                require(blocks.iter().any(is_its_call), "a search result needs its server_tool_use")?;
            }
            _ => return Err(invalid("an assistant message cannot hold this type of block")),
        }
        if last_kind.ends_with("thinking") {
            seen.signatures += 1;
        } else {
            check.prefix.push(block);
        }
    }
    require(!last_kind.ends_with("thinking"), "an assistant message cannot end with thinking")
}

fn text(block: &Value) -> Result<String, Rejection> {
    let text = string(block, "text")?;
    require(!text.trim().is_empty(), "a text block cannot be blank").map(|()| text.into())
}
