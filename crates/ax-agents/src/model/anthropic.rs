//! Anthropic's Messages API.

use std::collections::HashMap;
use std::ops::ControlFlow;

use ax_core::message::Media;
use serde_json::{Value, json};

use super::draft::{Draft, Kind, PartId};
use super::failure::Fault;
use super::history::{self, Body, Part, Source};
use super::{Request, text_of};

/// Not the newest: requests of version 2026-10-21 have no `temperature`.
pub(super) const VERSION: &str = "2023-06-01";
/// The API demands a limit. Every model since Claude 4 allows this one.
const DEFAULT_MAX_TOKENS: u32 = 32_000;
/// Together these make up the prompt: `input_tokens` leaves out what is cached.
const PROMPT_COUNTS: [&str; 3] = ["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"];

pub(super) fn body(request: &Request<'_>) -> Value {
    let mut body = json!({
        "model": request.model.name,
        "stream": true,
        "max_tokens": request.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS),
        "messages": messages(request),
    });
    if !request.system.trim().is_empty() {
        body["system"] = request.system.into();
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
    body
}

fn messages(request: &Request<'_>) -> Vec<Value> {
    let mut messages = Vec::new();
    for mut round in history::rounds(request, |id| id.chars().all(history::is_plain)) {
        let results = round.results.iter().map(|result| {
            json!({
                "type": "tool_result",
                "tool_use_id": result.call_id,
                "content": result.text(),
                "is_error": result.is_error(),
            })
        });
        let user: Value = results.chain(round.user.iter().filter_map(user_block)).collect();
        messages.push(json!({"role": "user", "content": user}));

        // Nothing may stand between the calls and their results, and a turn may not end with a thought.
        round.model.sort_by_key(|part| matches!(part.body, Body::Call(_)));
        let mut model: Vec<Value> = round.model.iter().filter_map(block).collect();
        while model.pop_if(|block| text_of(&block["type"]).ends_with("thinking")).is_some() {}
        if !model.is_empty() {
            messages.push(json!({"role": "assistant", "content": model}));
        }
    }
    messages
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
        Body::Redacted => json!({"type": "redacted_thinking", "data": part.signature?}),
        Body::Call(call) => json!({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}),
        Body::Media(media) => json!({"type": "text", "text": history::describe(media)}),
    })
}

fn media_block(media: &Media) -> Option<Value> {
    let kind = match media.mime_type.as_str() {
        "image/png" | "image/jpeg" | "image/gif" | "image/webp" => "image",
        "application/pdf" => "document",
        _ => return None,
    };
    let source = match history::source(media)? {
        Source::Base64(data) => json!({"type": "base64", "media_type": media.mime_type, "data": data}),
        Source::Url(url) => json!({"type": "url", "url": url}),
    };
    Some(json!({"type": kind, "source": source}))
}

#[derive(Default)]
pub(super) struct Reader {
    /// By the stream's index.
    blocks: HashMap<Option<u64>, PartId>,
    prompt_counts: [u64; PROMPT_COUNTS.len()],
}

impl Reader {
    /// Breaks at the end of the reply. Events and blocks of unknown types are skipped, as the API's versioning asks.
    pub(super) fn read(&mut self, event: &Value, draft: &mut Draft<'_>) -> Result<ControlFlow<()>, Fault> {
        let index = event["index"].as_u64();
        let delta = &event["delta"];
        match text_of(&event["type"]) {
            "message_start" => self.read_usage(&event["message"]["usage"], draft),
            "content_block_start" => {
                let block = &event["content_block"];
                let kind = match text_of(&block["type"]) {
                    "text" => Kind::Text,
                    "thinking" => Kind::Thought,
                    "redacted_thinking" => Kind::Redacted,
                    "tool_use" => Kind::Call { id: text_of(&block["id"]).into(), name: text_of(&block["name"]).into() },
                    _ => return Ok(ControlFlow::Continue(())),
                };
                let part = draft.open(kind)?;
                self.blocks.insert(index, part);
                read_content(block, part, draft)?;
            }
            "content_block_delta" => {
                if let Some(&part) = self.blocks.get(&index) {
                    read_content(delta, part, draft)?;
                }
            }
            "message_delta" => {
                self.read_usage(&event["usage"], draft);
                match text_of(&delta["stop_reason"]) {
                    "max_tokens" | "model_context_window_exceeded" => draft.truncated = true,
                    reason @ ("refusal" | "schema_enforcement_failed") => {
                        let explanation = text_of(&delta["stop_details"]["explanation"]);
                        return Err(Fault::Blocked(format!("{reason} {explanation}")));
                    }
                    _ => {}
                }
            }
            "message_stop" => return Ok(ControlFlow::Break(())),
            _ => {}
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Counts are running totals, and an event may leave any of them out.
    fn read_usage(&mut self, usage: &Value, draft: &mut Draft<'_>) {
        for (count, field) in self.prompt_counts.iter_mut().zip(PROMPT_COUNTS) {
            *count = usage[field].as_u64().unwrap_or(*count);
        }
        draft.usage.prompt_tokens = self.prompt_counts.into_iter().fold(0, u64::saturating_add);
        draft.usage.completion_tokens = usage["output_tokens"].as_u64().unwrap_or(draft.usage.completion_tokens);
    }
}

/// A block's start and its deltas use the same names for their content.
fn read_content(content: &Value, part: PartId, draft: &mut Draft<'_>) -> Result<(), Fault> {
    let first_of = |fields: &[&str]| fields.iter().find_map(|field| content[field].as_str()).unwrap_or_default();
    draft.append(part, first_of(&["text", "thinking", "partial_json"]))?;
    draft.sign(part, first_of(&["signature", "data"]))
}
