//! Anthropic's Messages API.

use std::collections::HashMap;
use std::ops::ControlFlow;

use ax_core::message::{MODEL, Media};
use serde_json::{Value, json};

use super::draft::{Draft, Kind, PartId};
use super::failure::Fault;
use super::history::{self, Body, Part, SERVER_BLOCK, Source};
use super::{Prepared, Request, short_digest, text_of};

/// This is not the newest version, because requests of version 2026-10-21 have no `temperature`.
pub(super) const VERSION: &str = "2023-06-01";
/// The API demands a limit. Every model since Claude 4 allows this one.
const DEFAULT_MAX_TOKENS: u32 = 32_000;
/// The API rejects an image with a longer side, and then every later request of the conversation too.
const MAX_IMAGE_PIXELS: usize = 8000;

pub(super) fn prepare(request: &Request<'_>) -> Prepared {
    let mut body = json!({
        "model": request.model.name,
        "stream": true,
        "max_tokens": request.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS),
    });
    if !request.system.trim().is_empty() {
        body["system"] = json!([{"type": "text", "text": request.system}]);
    }
    if !request.tools.is_empty() {
        let tools = request.tools.iter();
        body["tools"] = tools
            .map(|tool| json!({"name": tool.name, "description": tool.description, "input_schema": tool.parameters}))
            .collect();
    }
    if let Some(temperature) = request.temperature {
        body["temperature"] = temperature.into();
    }
    let mut prefix = blake3::Hasher::new();
    let system = request.parameters.get("system").unwrap_or(&body["system"]);
    for part in [system, &body["tools"]].into_iter().chain(request.parameters.get("tools")) {
        prefix.update(part.to_string().as_bytes());
    }
    let (messages, scope) = messages(request, &mut prefix);
    body["messages"] = messages.into();
    if request.is_continued && !request.parameters.contains_key("cache_control") {
        mark_for_caching(&mut body);
    }
    Prepared { target: "/v1/messages".into(), body, scope }
}

/// Sets cache breakpoints on the system prompt, which other conversations share, and at the ends of this request and
/// the one before. The API looks for a cache entry only within 20 blocks of a breakpoint, and one reply may have more.
fn mark_for_caching(body: &mut Value) {
    let mark = |blocks: &mut Value| {
        if let Some(last) = blocks.as_array_mut().and_then(|blocks| blocks.last_mut()) {
            last["cache_control"] = json!({"type": "ephemeral"});
        }
    };
    body.get_mut("system").into_iter().for_each(mark);
    let latest_first = body["messages"].as_array_mut().into_iter().flatten().rev();
    latest_first.filter(|message| message["role"] == "user").take(2).for_each(|message| mark(&mut message["content"]));
}

/// Returns the request's messages and the scope of the reply, and hashes each message into `prefix`. A thinking block
/// is valid only after the exact history that the model had when it wrote the block, so a block with another scope is
/// left out.
fn messages(request: &Request<'_>, prefix: &mut blake3::Hasher) -> (Vec<Value>, String) {
    let mut messages = Vec::new();
    let mut push = |role: &str, content: Vec<Value>| {
        let message = json!({"role": role, "content": content});
        prefix.update(message.to_string().as_bytes());
        messages.push(message);
        short_digest(prefix)
    };
    let rounds = history::rounds(request, |id| id.chars().all(history::is_plain));
    let ends_with_reply = request.messages.last().is_some_and(|message| message.role == MODEL);
    let (count, mut scope) = (rounds.len(), String::new());
    for (index, mut round) in rounds.into_iter().enumerate() {
        let results = round.results.iter().map(|result| {
            json!({
                "type": "tool_result",
                "tool_use_id": result.call_id,
                "content": result.text(),
                "is_error": result.is_error(),
            })
        });
        scope = push("user", results.chain(round.user.iter().filter_map(user_block)).collect());

        // Signatures in an older log have no scope, and are kept. If the API rejects one, the conversation drops its
        // reasoning.
        for part in round.model.iter_mut().filter(|part| !part.scope.is_empty()) {
            part.signature = part.signature_within(&scope);
        }
        let mut model: Vec<Value> = round.model.iter().filter_map(block).collect();
        let calls_a_tool = model.iter().any(|block| block["type"] == "tool_use");
        let is_paused = ends_with_reply && index + 2 == count && !calls_a_tool && model.iter().any(is_server_block);
        if !is_paused && !calls_a_tool {
            drop_unanswered_server_calls(&mut model);
        }
        // A turn may not end with a thought.
        while model.pop_if(|block| text_of(&block["type"]).ends_with("thinking")).is_some() {}
        if !model.is_empty() {
            push("assistant", model);
        }
        // A paused reply is sent back with nothing after it. The model's next output continues that reply, and so has
        // the same scope.
        if is_paused {
            break;
        }
    }
    (messages, scope)
}

/// Returns whether a block is a call or a result of a tool that Anthropic runs itself.
fn is_server_block(block: &Value) -> bool {
    ["_tool_use", "_tool_result"].iter().any(|ending| text_of(&block["type"]).ends_with(ending))
}

/// Removes calls of Anthropic's own tools that have no result. A turn that ended during a pause leaves such a call, and
/// the API rejects it once the user has spoken again.
fn drop_unanswered_server_calls(blocks: &mut Vec<Value>) {
    let answered: Vec<Value> = blocks.iter().filter_map(|block| block.get("tool_use_id").cloned()).collect();
    blocks.retain(|block| !text_of(&block["type"]).ends_with("_tool_use") || answered.contains(&block["id"]));
}

fn user_block(part: &Part<'_>) -> Option<Value> {
    match part.body {
        Body::Media(media) => media_block(media).or_else(|| block(part)),
        _ => block(part),
    }
}

fn block(part: &Part<'_>) -> Option<Value> {
    Some(match &part.body {
        Body::Text(text) if text.trim().is_empty() => return None,
        Body::Text(text) => json!({"type": "text", "text": text}),
        Body::Thought(text) => json!({"type": "thinking", "thinking": text, "signature": part.signature?}),
        Body::Redacted => match part.signature?.strip_prefix(SERVER_BLOCK) {
            Some(kept) => serde_json::from_str(kept).ok()?,
            None => json!({"type": "redacted_thinking", "data": part.signature?}),
        },
        Body::Call(call) => json!({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}),
        Body::Media(media) => json!({"type": "text", "text": history::describe(media)}),
    })
}

fn media_block(media: &Media) -> Option<Value> {
    let kind = match media.mime_type.as_str() {
        image if history::is_common_image(image) => "image",
        "application/pdf" => "document",
        _ => return None,
    };
    if let Some(size) = media.data.as_ref().and_then(|data| imagesize::blob_size(&data.0).ok())
        && size.width.max(size.height) > MAX_IMAGE_PIXELS
    {
        let text = format!(
            "[An image of {} by {} pixels is not shown. The limit is {MAX_IMAGE_PIXELS} on each side.]",
            size.width, size.height
        );
        return Some(json!({"type": "text", "text": text}));
    }
    let source = match history::source(media)? {
        Source::Base64(data) => json!({"type": "base64", "media_type": media.mime_type, "data": data}),
        Source::Url(url) => json!({"type": "url", "url": url}),
    };
    Some(json!({"type": kind, "source": source}))
}

#[derive(Default)]
pub(super) struct Reader {
    /// The draft's part for each block index of the stream.
    blocks: HashMap<Option<u64>, PartId>,
    /// The blocks of Anthropic's own tools that are still arriving, each with the JSON of its input so far.
    server_blocks: HashMap<Option<u64>, (PartId, Value, String)>,
}

impl Reader {
    /// Applies one event to the draft, and returns `Break` at the end of the reply. Events and blocks of unknown types
    /// are skipped, as the API's versioning policy asks.
    pub(super) fn read(&mut self, event: &Value, draft: &mut Draft<'_>) -> Result<ControlFlow<()>, Fault> {
        let index = event["index"].as_u64();
        let delta = &event["delta"];
        match text_of(&event["type"]) {
            "content_block_start" => {
                let block = &event["content_block"];
                let kind = match text_of(&block["type"]) {
                    "text" => Kind::Text,
                    "thinking" => Kind::Thought,
                    "redacted_thinking" => Kind::Redacted,
                    "tool_use" => Kind::Call { id: text_of(&block["id"]).into(), name: text_of(&block["name"]).into() },
                    _ if is_server_block(block) => {
                        self.server_blocks.insert(index, (draft.open(Kind::Redacted)?, block.clone(), String::new()));
                        return Ok(ControlFlow::Continue(()));
                    }
                    _ => return Ok(ControlFlow::Continue(())),
                };
                let part = draft.open(kind)?;
                self.blocks.insert(index, part);
                read_content(block, part, draft)?;
            }
            "content_block_delta" => {
                if let Some(&part) = self.blocks.get(&index) {
                    read_content(delta, part, draft)?;
                } else if let Some((_, _, input)) = self.server_blocks.get_mut(&index) {
                    let piece = text_of(&delta["partial_json"]);
                    draft.count(piece.len())?;
                    input.push_str(piece);
                }
            }
            "content_block_stop" => {
                if let Some((part, mut block, input)) = self.server_blocks.remove(&index) {
                    if let Ok(input) = serde_json::from_str(&input) {
                        block["input"] = input;
                    }
                    draft.sign(part, &format!("{SERVER_BLOCK}{block}"))?;
                }
            }
            "message_delta" => match text_of(&delta["stop_reason"]) {
                "max_tokens" | "model_context_window_exceeded" => draft.truncated = true,
                "pause_turn" => draft.paused = true,
                reason @ ("refusal" | "schema_enforcement_failed") => {
                    let explanation = text_of(&delta["stop_details"]["explanation"]);
                    return Err(Fault::Blocked(format!("{reason} {explanation}")));
                }
                _ => {}
            },
            "message_stop" => return Ok(ControlFlow::Break(())),
            _ => {}
        }
        Ok(ControlFlow::Continue(()))
    }
}

/// Adds the content of a block's start or of a delta to the draft. Both use the same field names.
fn read_content(content: &Value, part: PartId, draft: &mut Draft<'_>) -> Result<(), Fault> {
    let first_of = |fields: &[&str]| fields.iter().find_map(|field| content[field].as_str()).unwrap_or_default();
    draft.append(part, first_of(&["text", "thinking", "partial_json"]))?;
    draft.sign(part, first_of(&["signature", "data"]))
}
