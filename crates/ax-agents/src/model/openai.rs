//! OpenAI's Chat Completions, as OpenAI and compatible servers such as llama.cpp, Ollama and vLLM speak it.

use std::collections::HashMap;

use ax_core::message::Media;
use ax_core::model::{Provider, Usage};
use serde_json::{Value, json};

use super::draft::{Draft, Kind, PartId};
use super::failure::Fault;
use super::history::{self, Body, Part, Source};
use super::{Request, count_tokens, items_of, text_of};

/// The data of a stream's last event.
pub(super) const DONE: &str = "[DONE]";
const MAX_ID_BYTES: usize = 40;
const MAX_REFUSAL_BYTES: usize = 4096;

pub(super) fn body(request: &Request<'_>) -> Value {
    let mut body = json!({
        "model": request.model.name,
        "stream": true,
        "stream_options": {"include_usage": true},
        "messages": messages(request),
    });
    if !request.tools.is_empty() {
        let functions = request.tools.iter();
        body["tools"] = functions
            .map(|tool| json!({"name": tool.name, "description": tool.description, "parameters": tool.parameters}))
            .map(|function| json!({"type": "function", "function": function}))
            .collect();
    }
    if let Some(temperature) = request.temperature {
        body["temperature"] = temperature.into();
    }
    if let Some(max_tokens) = request.max_tokens {
        // OpenAI's reasoning models refuse the older name, and some compatible servers ignore the newer one.
        body[if is_openai_model(request) { "max_completion_tokens" } else { "max_tokens" }] = max_tokens.into();
    }
    body
}

/// Whether OpenAI serves the model, directly or through a proxy.
fn is_openai_model(request: &Request<'_>) -> bool {
    let numbered = |family| {
        request.model.name.strip_prefix(family).is_some_and(|rest| rest.starts_with(|char: char| char.is_ascii_digit()))
    };
    request.base_url.starts_with(Provider::OpenAi.default_base_url()) || numbered("gpt-") || numbered("o")
}

fn messages(request: &Request<'_>) -> Vec<Value> {
    let mut messages = Vec::new();
    if !request.system.trim().is_empty() {
        messages.push(json!({"role": "system", "content": request.system}));
    }
    for round in history::rounds(request, |id| id.len() <= MAX_ID_BYTES) {
        for result in &round.results {
            messages.push(json!({"role": "tool", "tool_call_id": result.call_id, "content": result.text()}));
        }
        if !round.user.is_empty() {
            messages.push(json!({"role": "user", "content": user_content(&round.user, is_openai_model(request))}));
        }
        if !round.model.is_empty() {
            messages.push(assistant_message(&round.model));
        }
    }
    messages
}

/// A plain string where that is enough, because not every server takes a list.
fn user_content(parts: &[Part<'_>], takes_files: bool) -> Value {
    let media = |part: &Part<'_>| match part.body {
        Body::Media(media) => media_part(media, takes_files),
        _ => None,
    };
    if !parts.iter().any(|part| media(part).is_some()) {
        return joined_text(parts).into();
    }
    parts.iter().filter_map(|part| media(part).or_else(|| Some(json!({"type": "text", "text": text(part)?})))).collect()
}

fn media_part(media: &Media, takes_files: bool) -> Option<Value> {
    let data_url = |data| format!("data:{};base64,{data}", media.mime_type);
    match (media.mime_type.as_str(), history::source(media)?) {
        ("image/png" | "image/jpeg" | "image/gif" | "image/webp", source) => {
            let url = match source {
                Source::Base64(data) => data_url(data),
                Source::Url(url) => url.into(),
            };
            Some(json!({"type": "image_url", "image_url": {"url": url}}))
        }
        ("application/pdf", Source::Base64(data)) if takes_files => {
            Some(json!({"type": "file", "file": {"filename": "document.pdf", "file_data": data_url(data)}}))
        }
        _ => None,
    }
}

fn assistant_message(parts: &[Part<'_>]) -> Value {
    let mut message = json!({"role": "assistant", "content": joined_text(parts)});
    let calls = parts.iter().filter_map(|part| {
        let Body::Call(call) = &part.body else { return None };
        let function = json!({"name": call.name, "arguments": call.arguments.to_string()});
        Some(json!({"id": call.id, "type": "function", "function": function}))
    });
    let calls: Vec<Value> = calls.collect();
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

fn joined_text(parts: &[Part<'_>]) -> String {
    parts.iter().filter_map(text).collect::<Vec<_>>().join("\n\n")
}

fn text(part: &Part<'_>) -> Option<String> {
    match &part.body {
        Body::Text(text) => Some(text.to_string()),
        Body::Media(media) => Some(history::describe(media)),
        Body::Thought(_) | Body::Redacted | Body::Call(_) => None,
    }
}

#[derive(Default)]
pub(super) struct Reader {
    /// The id and the part of the latest call at each of the stream's indexes.
    calls: HashMap<Option<u64>, (String, PartId)>,
    refusal: String,
}

impl Reader {
    pub(super) fn read(&mut self, event: &Value, draft: &mut Draft<'_>) -> Result<(), Fault> {
        if let usage @ Value::Object(_) = &event["usage"] {
            draft.usage = Usage {
                prompt_tokens: count_tokens(usage, &["prompt_tokens"]),
                completion_tokens: count_tokens(usage, &["completion_tokens"]),
            };
        }
        let first = items_of(&event["choices"]).iter().find(|choice| choice["index"].as_u64().unwrap_or(0) == 0);
        let Some(choice) = first else { return Ok(()) };
        let delta = &choice["delta"];
        // OpenAI streams no reasoning, and the servers that do have two names for it.
        let thought = delta["reasoning_content"].as_str().unwrap_or(text_of(&delta["reasoning"]));
        draft.extend(Kind::Thought, thought, "")?;
        draft.extend(Kind::Text, text_of(&delta["content"]), "")?;
        for call in items_of(&delta["tool_calls"]) {
            self.read_call(call, draft)?;
        }
        if self.refusal.len() < MAX_REFUSAL_BYTES {
            self.refusal.push_str(text_of(&delta["refusal"]));
        }
        match text_of(&choice["finish_reason"]) {
            "" => return Ok(()),
            _ if !self.refusal.is_empty() => return Err(Fault::Blocked(format!("refusal {}", self.refusal))),
            "content_filter" => return Err(Fault::Blocked("content_filter".into())),
            // What vLLM and routers say when the generation broke off on their side.
            "abort" | "error" => return Err(Fault::Cut),
            "length" => draft.truncated = true,
            _ => {}
        }
        draft.complete = true;
        Ok(())
    }

    fn read_call(&mut self, call: &Value, draft: &mut Draft<'_>) -> Result<(), Fault> {
        let (index, id, function) = (call["index"].as_u64(), text_of(&call["id"]), &call["function"]);
        let name = text_of(&function["name"]);
        let part = match self.calls.get(&index) {
            // Some servers give every call the same index, and tell them apart by id.
            Some((known, part)) if name.is_empty() || id.is_empty() || id == known => *part,
            _ => {
                let part = draft.open(Kind::Call { id: id.into(), name: name.into() })?;
                self.calls.insert(index, (id.into(), part));
                part
            }
        };
        match &function["arguments"] {
            whole @ Value::Object(_) => draft.append(part, &whole.to_string()),
            piece => draft.append(part, text_of(piece)),
        }
    }
}
