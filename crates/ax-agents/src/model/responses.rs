//! OpenAI's Responses API. Nothing is stored at OpenAI: the encrypted reasoning is kept in the log and sent back.
//!
//! The signature of a thought is its whole reasoning item. That of a text or a call holds the fields of its item
//! that ax has no other place for.

use std::collections::HashMap;
use std::ops::ControlFlow;

use ax_core::message::Media;
use serde_json::{Value, json};

use super::draft::{Draft, Kind, PartId};
use super::failure::Fault;
use super::history::{self, Body, Part, Source};
use super::{Prepared, Request, items_of, text_of};

const MAX_ID_BYTES: usize = 64;

pub(super) fn prepare(request: &Request<'_>) -> Prepared {
    let scope = request.scope_of_server("responses");
    let mut body =
        json!({"model": request.model.name, "stream": true, "store": false, "input": input(request, &scope)});
    // Models without reasoning reject this field.
    if !request.model.name.trim_start_matches("ft:").starts_with("gpt-4") {
        body["include"] = json!(["reasoning.encrypted_content"]);
    }
    if !request.system.trim().is_empty() {
        body["instructions"] = request.system.into();
    }
    if !request.tools.is_empty() {
        let tools = request.tools.iter().map(|tool| {
            json!({
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.parameters,
                // Strict mode is this API's default, and makes every optional parameter a required one.
                "strict": false,
            })
        });
        body["tools"] = tools.collect();
    }
    if let Some(temperature) = request.temperature {
        body["temperature"] = temperature.into();
    }
    if let Some(max_tokens) = request.max_tokens {
        body["max_output_tokens"] = max_tokens.into();
    }
    Prepared { target: "/responses".into(), body, scope }
}

fn input(request: &Request<'_>, scope: &str) -> Vec<Value> {
    let mut items = Vec::new();
    for round in history::rounds(request, |id| id.len() <= MAX_ID_BYTES) {
        for result in &round.results {
            items.push(json!({"type": "function_call_output", "call_id": result.call_id, "output": result.text()}));
        }
        if !round.user.is_empty() {
            let content: Value = round.user.iter().filter_map(user_content).collect();
            items.push(json!({"type": "message", "role": "user", "content": content}));
        }
        items.extend(round.model.iter().filter_map(|part| model_item(part, scope)));
        // The API rejects a reasoning item without the item that followed it.
        while items.pop_if(|item| item["type"] == "reasoning").is_some() {}
    }
    items
}

fn user_content(part: &Part<'_>) -> Option<Value> {
    let text = |text: &str| json!({"type": "input_text", "text": text});
    match &part.body {
        Body::Text(words) => Some(text(words)),
        Body::Media(media) => Some(media_content(media).unwrap_or_else(|| text(&history::describe(media)))),
        Body::Thought(_) | Body::Redacted | Body::Call(_) => None,
    }
}

fn media_content(media: &Media) -> Option<Value> {
    Some(match (media.mime_type.as_str(), history::source(media)?) {
        (image, source) if history::is_common_image(image) => {
            json!({"type": "input_image", "image_url": source.into_url(image), "detail": "auto"})
        }
        ("application/pdf", Source::Url(url)) => json!({"type": "input_file", "file_url": url}),
        (pdf @ "application/pdf", source) => {
            json!({"type": "input_file", "filename": "document.pdf", "file_data": source.into_url(pdf)})
        }
        _ => return None,
    })
}

fn model_item(part: &Part<'_>, scope: &str) -> Option<Value> {
    let kept = part.signature_within(scope).and_then(|kept| serde_json::from_str::<Value>(kept).ok());
    let kept = kept.filter(Value::is_object);
    let message = |text: &str| {
        let content = json!([{"type": "output_text", "text": text, "annotations": []}]);
        json!({"type": "message", "role": "assistant", "status": "completed", "content": content})
    };
    let mut item = match &part.body {
        Body::Thought(_) | Body::Redacted => return kept,
        Body::Text(text) => message(text),
        Body::Media(media) => message(&history::describe(media)),
        Body::Call(call) => {
            let arguments = call.arguments.to_string();
            json!({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments})
        }
    };
    if let Some(Value::Object(fields)) = &kept {
        super::merge(&mut item, fields);
    }
    Some(item)
}

#[derive(Default)]
pub(super) struct Reader {
    /// For each output index of the stream: the draft's part, and whether any of its content has come as deltas.
    items: HashMap<Option<u64>, (PartId, bool)>,
    /// Whether some reasoning came without encrypted content, and so cannot be sent back. The API rejects the id of an
    /// item whose reasoning is missing.
    lost_reasoning: bool,
    refusal: Option<String>,
}

impl Reader {
    /// Applies one event to the draft, and returns `Break` at the end of the reply.
    pub(super) fn read(&mut self, event: &Value, draft: &mut Draft<'_>) -> Result<ControlFlow<()>, Fault> {
        let (index, response) = (event["output_index"].as_u64(), &event["response"]);
        let kind = text_of(&event["type"]);
        match kind.strip_prefix("response.").unwrap_or(kind) {
            "output_item.added" => self.open(index, &event["item"], draft)?,
            "output_text.delta"
            | "function_call_arguments.delta"
            | "reasoning_summary_text.delta"
            | "reasoning_text.delta" => self.append(index, text_of(&event["delta"]), draft)?,
            "reasoning_summary_part.added" if event["summary_index"] != 0 => self.append(index, "\n\n", draft)?,
            "output_item.done" => self.close(index, &event["item"], draft)?,
            "error" => return Err(Fault::InStream(json!({"error": event}))),
            "failed" => return Err(Fault::InStream(json!({"error": response["error"]}))),
            ending @ ("completed" | "incomplete") => {
                if let Some(refusal) = &self.refusal {
                    return Err(Fault::Blocked(format!("refusal {refusal}")));
                } else if response["incomplete_details"]["reason"] == "content_filter" {
                    return Err(Fault::Blocked("content_filter".into()));
                }
                draft.truncated = ending == "incomplete";
                return Ok(ControlFlow::Break(()));
            }
            _ => {}
        }
        Ok(ControlFlow::Continue(()))
    }

    fn open(&mut self, index: Option<u64>, item: &Value, draft: &mut Draft<'_>) -> Result<(), Fault> {
        let kind = match text_of(&item["type"]) {
            "message" => Kind::Text,
            "reasoning" => Kind::Thought,
            "function_call" => Kind::Call { id: text_of(&item["call_id"]).into(), name: text_of(&item["name"]).into() },
            _ => return Ok(()),
        };
        self.items.insert(index, (draft.open(kind)?, false));
        Ok(())
    }

    fn append(&mut self, index: Option<u64>, text: &str, draft: &mut Draft<'_>) -> Result<(), Fault> {
        let Some((part, streamed)) = self.items.get_mut(&index) else { return Ok(()) };
        *streamed = true;
        draft.append(*part, text)
    }

    fn close(&mut self, index: Option<u64>, item: &Value, draft: &mut Draft<'_>) -> Result<(), Fault> {
        if !self.items.contains_key(&index) {
            self.open(index, item, draft)?;
        }
        let Some((part, streamed)) = self.items.remove(&index) else { return Ok(()) };
        let contents = || items_of(&item["content"]).iter().chain(items_of(&item["summary"]));
        if !streamed {
            let mut texts = contents().map(|content| &content["text"]).chain([&item["arguments"]]);
            texts.try_for_each(|text| draft.append(part, text_of(text)))?;
        }
        if let Some(refusal) = contents().find_map(|content| content["refusal"].as_str()) {
            self.refusal = Some(refusal.into());
        }
        let is_reasoning = item["type"] == "reasoning";
        self.lost_reasoning |= is_reasoning && !item["encrypted_content"].is_string();
        let fields: &[&str] = match (is_reasoning, self.lost_reasoning) {
            (true, true) => return Ok(()),
            (true, false) => &["type", "id", "summary", "encrypted_content"],
            (false, true) => &["phase"],
            (false, false) => &["id", "phase"],
        };
        let present = fields.iter().filter(|field| !item[**field].is_null());
        draft.sign(part, &present.map(|field| (*field, item[*field].clone())).collect::<Value>().to_string())
    }
}
