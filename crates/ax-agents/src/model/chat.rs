//! OpenAI's Chat Completions, as servers such as llama.cpp, Ollama, vLLM, DeepSeek and OpenRouter speak it.

use std::collections::HashMap;

use ax_core::message::Media;
use ax_core::model::Provider;
use serde_json::{Value, json};

use super::draft::{Draft, Kind, PartId};
use super::failure::Fault;
use super::history::{self, Body, Part, Source};
use super::{Prepared, Request, items_of, text_of};

/// The data of a stream's last event.
pub(super) const DONE: &str = "[DONE]";
/// The field in which DeepSeek and others stream reasoning, and in which they expect it back. A thought that came in
/// this field gets the field's name as its signature.
pub(super) const REASONING_FIELD: &str = "reasoning_content";
const MAX_ID_BYTES: usize = 40;
const MAX_REFUSAL_BYTES: usize = 4096;

pub(super) fn prepare(request: &Request<'_>) -> Prepared {
    let scope = request.scope_of_server("chat");
    let mut body = json!({
        "model": request.model.name,
        "stream": true,
        "stream_options": {"include_usage": true},
        "messages": messages(request, &scope),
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
    if items_of(&body["messages"]).iter().any(|message| message.get(REASONING_FIELD).is_some()) {
        add_empty_reasoning(&mut body);
    }
    Prepared { target: "/chat/completions".into(), body, scope }
}

/// Adds an empty reasoning field to each reply that lacks one, and returns whether any did. DeepSeek requires the field
/// on every reply, even on one that another model wrote. Other servers reject it, so this is done only for a server
/// that has sent the field or asked for it.
pub(super) fn add_empty_reasoning(body: &mut Value) -> bool {
    let mut lacked = false;
    for message in body["messages"].as_array_mut().into_iter().flatten() {
        if message["role"] == "assistant" && message.get(REASONING_FIELD).is_none() {
            (message[REASONING_FIELD], lacked) = ("".into(), true);
        }
    }
    lacked
}

/// Returns whether OpenAI serves the model, directly or through a proxy.
fn is_openai_model(request: &Request<'_>) -> bool {
    let numbered = |family| {
        request.model.name.strip_prefix(family).is_some_and(|rest| rest.starts_with(|char: char| char.is_ascii_digit()))
    };
    request.base_url.starts_with(Provider::OpenAi.default_base_url()) || numbered("gpt-") || numbered("o")
}

fn messages(request: &Request<'_>, scope: &str) -> Vec<Value> {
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
            messages.push(assistant_message(&round.model, scope));
        }
    }
    messages
}

/// Returns the content of a user message. It is a plain string unless there is media, because not every server accepts
/// a list.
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
    match (media.mime_type.as_str(), history::source(media)?) {
        (image, source) if history::is_common_image(image) => {
            Some(json!({"type": "image_url", "image_url": {"url": source.into_url(image)}}))
        }
        (pdf @ "application/pdf", source @ Source::Base64(_)) if takes_files => {
            Some(json!({"type": "file", "file": {"filename": "document.pdf", "file_data": source.into_url(pdf)}}))
        }
        _ => None,
    }
}

fn assistant_message(parts: &[Part<'_>], scope: &str) -> Value {
    let mut message = json!({"role": "assistant", "content": joined_text(parts)});
    let mut calls = Vec::new();
    for part in parts {
        let signature = part.signature_within(scope);
        let kept = || serde_json::from_str::<Value>(signature?).ok();
        match &part.body {
            Body::Thought(text) if signature == Some(REASONING_FIELD) => {
                message[REASONING_FIELD] = [text_of(&message[REASONING_FIELD]), text].concat().into();
            }
            Body::Redacted if let Some(details) = kept() => message["reasoning_details"] = details,
            Body::Call(call) => {
                let function = json!({"name": call.name, "arguments": call.arguments.to_string()});
                let mut call = json!({"id": call.id, "type": "function", "function": function});
                if let Some(extra) = kept() {
                    call["extra_content"] = extra;
                }
                calls.push(call);
            }
            _ => {}
        }
    }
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
    has_reasoning_field: bool,
    /// OpenRouter's `reasoning_details`, which hold the signatures of the model behind it.
    details: Vec<Value>,
}

impl Reader {
    pub(super) fn read(&mut self, event: &Value, draft: &mut Draft<'_>) -> Result<(), Fault> {
        let first = items_of(&event["choices"]).iter().find(|choice| choice["index"].as_u64().unwrap_or(0) == 0);
        let Some(choice) = first else { return Ok(()) };
        let delta = &choice["delta"];
        // OpenAI streams no reasoning, and the servers that do have two names for it.
        let thought = delta[REASONING_FIELD].as_str().unwrap_or(text_of(&delta["reasoning"]));
        self.has_reasoning_field |= delta[REASONING_FIELD].is_string();
        for detail in items_of(&delta["reasoning_details"]).iter().filter(|detail| detail.is_object()) {
            draft.count(detail.to_string().len())?;
            self.read_detail(detail);
        }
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
            // vLLM and routers give these reasons when the generation broke off on their side.
            "abort" | "error" => return Err(Fault::Cut),
            // DeepSeek gives this reason when it is overloaded.
            reason @ "insufficient_system_resource" => {
                return Err(Fault::InStream(json!({"error": {"code": 503, "message": reason}})));
            }
            "length" => draft.truncated = true,
            _ => {}
        }
        draft.complete = true;
        Ok(())
    }

    /// Signs the reasoning that the server expects back in later requests.
    pub(super) fn finish(self, draft: &mut Draft<'_>) -> Result<(), Fault> {
        if self.has_reasoning_field {
            draft.sign_thoughts(REASONING_FIELD);
        }
        if self.details.is_empty() {
            return Ok(());
        }
        let part = draft.open(Kind::Redacted)?;
        draft.sign(part, &Value::from(self.details).to_string())
    }

    /// Merges one piece of `reasoning_details` into the last. A text or a summary arrives in pieces, and its signature
    /// is valid only for the whole.
    fn read_detail(&mut self, detail: &Value) {
        let continues = |last: &&mut Value| {
            detail["type"] != "reasoning.encrypted"
                && ["type", "index"].iter().all(|field| last[field] == detail[field])
                && text_of(&last["signature"]).is_empty()
        };
        let Some(last) = self.details.last_mut().filter(continues) else { return self.details.push(detail.clone()) };
        for (field, value) in detail.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            match (&mut last[field], value) {
                (Value::String(text), Value::String(more)) if field == "text" || field == "summary" => *text += more,
                (old, new) => *old = new.clone(),
            }
        }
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
        // Gemini's compatible endpoint puts its signature here.
        if let extra @ Value::Object(_) = &call["extra_content"] {
            draft.sign(part, &extra.to_string())?;
        }
        match &function["arguments"] {
            whole @ Value::Object(_) => draft.append(part, &whole.to_string()),
            piece => draft.append(part, text_of(piece)),
        }
    }
}
