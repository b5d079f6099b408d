//! Reads messages and their blocks in the formats of OpenAI's Chat Completions and Responses, Anthropic's Messages, and
//! Gemini's `generateContent` and Interactions. Their keys do not collide, so the shape of a value says what it is.
//!
//! An agent may send anything. What is not understood is kept as JSON, and nothing here fails.

use serde_json::Value;

use crate::item::{Item, Part, Role};

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The items of a list. Most APIs take a single value in place of a list of one.
pub(crate) fn list(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Null => &[],
        one => std::slice::from_ref(one),
    }
}

/// The first of these fields that has a value.
pub(crate) fn first<'a>(object: &'a Value, keys: &[&str]) -> &'a Value {
    keys.iter().map(|key| &object[*key]).find(|value| !value.is_null()).unwrap_or(&Value::Null)
}

#[derive(Default)]
pub(crate) struct Messages {
    pub(crate) items: Vec<Item>,
    /// Whether the last item belongs to the message that is being read.
    is_open: bool,
}

impl Messages {
    /// Reads a message, or a block that stands for one. `role` holds if the value names none.
    pub(crate) fn read(&mut self, message: &Value, role: &Role) {
        self.is_open = false;
        let role = match text(first(message, &["role", "type"])) {
            "system" | "developer" if *role == Role::User => Role::System,
            "assistant" | "model" | "model_output" => Role::Agent,
            "tool" | "function" if message.get("parts").is_none() => {
                return self.result(&message["tool_call_id"], &message["name"], &message["content"]);
            }
            _ => role.clone(),
        };
        let is_message = matches!(text(&message["type"]), "message" | "user_input" | "model_output");
        if !is_message && first(message, &["role", "parts"]).is_null() {
            return self.block(message, &role);
        }
        if let Some(reasoning) = first(message, &["reasoning_content", "reasoning"]).as_str() {
            self.open(&role).reasoning.push_str(reasoning);
        }
        for block in list(first(message, &["content", "parts"])).iter().chain(list(&message["refusal"])) {
            self.block(block, &role);
        }
        for call in list(&message["tool_calls"]).iter().chain(list(&message["function_call"])) {
            let function = call.get("function").or(call.get("custom")).unwrap_or(call);
            let arguments = first(function, &["arguments", "input"]);
            self.open(&Role::Agent).call(text(&call["id"]), text(&function["name"]), arguments);
        }
    }

    fn block(&mut self, block: &Value, role: &Role) {
        let kind = text(&block["type"]);
        let (call, result) = (
            first(block, &["functionCall", "function_call"]),
            first(block, &["functionResponse", "function_response"]),
        );
        if call.is_object() {
            self.open(&Role::Agent).call(text(&call["id"]), text(&call["name"]), &call["args"]);
        } else if result.is_object() {
            self.result(&result["id"], &result["name"], &result["response"]);
        } else if matches!(kind, "tool_result" | "function_result") || kind.ends_with("_call_output") {
            let output = first(block, &["content", "output", "result"]);
            self.result(first(block, &["tool_use_id", "call_id", "id"]), &block["name"], output);
        } else if matches!(kind, "tool_use" | "function_call")
            || kind.ends_with("_call") && block["call_id"].is_string()
        {
            let name = block["name"].as_str().or(kind.strip_suffix("_call")).unwrap_or_default();
            let arguments = first(block, &["arguments", "input", "action", "operation"]);
            self.open(&Role::Agent).call(text(first(block, &["call_id", "id"])), name, arguments);
        } else if matches!(kind, "thinking" | "redacted_thinking" | "reasoning" | "thought") || block["thought"] == true
        {
            let whole = list(&block["content"]);
            let pieces = if whole.is_empty() { list(&block["summary"]) } else { whole };
            let pieces: Vec<_> = pieces.iter().map(|piece| text(&piece["text"])).collect();
            let reasoning = &mut self.open(&Role::Agent).reasoning;
            reasoning.extend([text(first(block, &["thinking", "text"])), &pieces.join("\n\n")]);
        } else if let Some(part) = part(block) {
            self.open(role).add(part);
        } else if *role == Role::Agent || kind.ends_with("_call") {
            self.open(&Role::Agent).other_blocks.push(block.clone());
        } else {
            self.open(role).add(Part::Text(block.to_string()));
        }
    }

    fn result(&mut self, id: &Value, name: &Value, output: &Value) {
        let part = |block: &Value| part(block).unwrap_or_else(|| Part::Text(block.to_string()));
        let parts = match output {
            // Gemini wants an object, so agents wrap their text in one.
            Value::Object(fields) => match (fields.len(), first(output, &["output", "result", "content"])) {
                (1, Value::String(text)) => vec![Part::Text(text.clone())],
                _ => vec![Part::Text(output.to_string())],
            },
            blocks => list(blocks).iter().map(part).collect(),
        };
        self.items.push(Item::new(Role::Result { id: text(id).into(), name: text(name).into() }, parts));
    }

    /// The item to add to. Some APIs give each block of a reply as a message of its own, and those make one item.
    fn open(&mut self, role: &Role) -> &mut Item {
        let goes_on = std::mem::replace(&mut self.is_open, true) || *role == Role::Agent;
        if !goes_on || self.items.last().is_none_or(|last| last.role != *role) {
            self.items.push(Item::new(role.clone(), Vec::new()));
        }
        self.items.last_mut().expect("there is an item")
    }
}

fn part(block: &Value) -> Option<Part> {
    if let Some(text) = block.as_str().or(first(block, &["text", "refusal"]).as_str()) {
        return Some(Part::Text(text.into()));
    }
    let holders = ["source", "inlineData", "inline_data", "fileData", "file_data", "image_url", "input_audio", "file"];
    let holder = Some(first(block, &holders)).filter(|holder| holder.is_object()).unwrap_or(block);
    let mime_type = match (holder["format"].as_str(), text(first(holder, &["media_type", "mimeType", "mime_type"]))) {
        (Some(format), "") => format!("audio/{format}"),
        (_, mime_type) => mime_type.into(),
    };
    match holder["data"].as_str() {
        Some(data) if holder["type"] == "text" => return Some(Part::Text(data.into())),
        Some(data) if !mime_type.is_empty() => return Some(Part::inline(&mime_type, data)),
        _ => {}
    }
    let url = first(holder, &["url", "uri", "fileUri", "file_uri", "image_url", "file_url", "file_data"]).as_str()?;
    let stated = url.strip_prefix("data:").and_then(|rest| rest.split([';', ',']).next());
    Some(Part::Media { mime_type: stated.map_or(mime_type, Into::into), url: url.into() })
}
