//! OpenAI's Responses API, without stored state.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::openai::{self, OpenAi};
use crate::wire::{
    Api, Ending, Rejection, USAGE, argument_pieces, event, invalid, list, pieces, require, signature, string,
};
use crate::{Provider, Seen, SeenResult};

/// The id suffix of an item that followed reasoning, by which the server detects a request that lost the reasoning.
const THOUGHTFUL: &str = "_t";
const OF_CHAT_COMPLETIONS: [&str; 4] = ["messages", "max_tokens", "max_completion_tokens", "reasoning_effort"];

#[derive(Default)]
pub(crate) struct Responses {
    model: String,
    key: String,
    output: Vec<Value>,
    sent: u64,
}

impl Responses {
    fn named(&mut self, kind: &str, mut data: Value) -> String {
        (data["type"], data["sequence_number"]) = (format!("response.{kind}").into(), self.sent.into());
        self.sent += 1;
        format!("event: response.{kind}\n{}", event(&data))
    }

    pub(crate) fn response(&self, status: &str) -> Value {
        let usage = json!({
            "input_tokens": USAGE.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 2},
            "output_tokens": USAGE.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 2},
            "total_tokens": USAGE.prompt_tokens + USAGE.completion_tokens,
        });
        json!({
            "id": "resp_scripted",
            "object": "response",
            "created_at": 0,
            "status": status,
            "model": self.model,
            "output": self.output,
            "usage": (status != "in_progress").then_some(usage),
        })
    }

    /// Returns the events of one output item. The item starts with an empty `growing` field, and `updates` are sent
    /// before its end.
    fn item(&mut self, mut item: Value, growing: &str, updates: Vec<(&str, Value)>) -> String {
        let index = self.output.len();
        let prefix = match growing {
            "summary" => "rs",
            "arguments" => "fc",
            _ => "msg",
        };
        let is_thoughtful = prefix != "rs" && self.output.iter().any(|item| item["type"] == "reasoning");
        item["id"] = format!("{prefix}_{index}{}", if is_thoughtful { THOUGHTFUL } else { "" }).into();
        let mut begun = item.clone();
        begun[growing] = if item[growing].is_array() { json!([]) } else { json!("") };
        let mut events = self.named("output_item.added", json!({"output_index": index, "item": begun}));
        for (kind, mut update) in updates {
            (update["output_index"], update["item_id"]) = (index.into(), item["id"].clone());
            events += &self.named(kind, update);
        }
        self.output.push(item.clone());
        events + &self.named("output_item.done", json!({"output_index": index, "item": item}))
    }
}

impl Api for Responses {
    fn inspect(&self, body: &Value, seen: &mut Seen) -> Result<(), Rejection> {
        seen.key = seen.header("authorization").and_then(|value| value.strip_prefix("Bearer ")).map(Into::into);
        seen.model = openai::model(body)?;
        for field in OF_CHAT_COMPLETIONS {
            require(body[field].is_null(), &format!("Unsupported parameter: '{field}'."))?;
        }
        seen.system = body["instructions"].as_str().unwrap_or_default().into();
        let tools = body["tools"].as_array().into_iter().flatten();
        for function in tools.clone().filter(|tool| tool["type"] == "function") {
            string(function, "name")?;
        }
        seen.tools = tools.filter_map(|tool| tool["name"].as_str().map(Into::into)).collect();
        if let Some(text) = body["input"].as_str() {
            seen.user_texts.push(text.into());
            return Ok(());
        }
        inspect_input(list(body, "input")?, seen)
    }

    fn error_body(&self, status: u16, message: &str) -> Value {
        OpenAi::default().error_body(status, message)
    }

    fn start(&mut self, seen: &Seen) -> String {
        (self.model, self.key) = (seen.model.clone(), seen.key.clone().unwrap_or_default());
        self.named("created", json!({"response": self.response("in_progress")}))
    }

    fn text(&mut self, text: &str) -> String {
        let part = |text: &str| json!({"type": "output_text", "text": text, "annotations": []});
        let mut updates = vec![("content_part.added", json!({"content_index": 0, "part": part("")}))];
        let delta = |piece| ("output_text.delta", json!({"content_index": 0, "delta": piece, "logprobs": []}));
        updates.extend(pieces(text).into_iter().map(delta));
        let message = json!({"type": "message", "role": "assistant", "status": "completed", "content": [part(text)], "phase": "final_answer"});
        self.item(message, "content", updates)
    }

    fn thought(&mut self, text: &str) -> String {
        let part = |text: &str| json!({"type": "summary_text", "text": text});
        let mut updates = vec![("reasoning_summary_part.added", json!({"summary_index": 0, "part": part("")}))];
        let delta = |piece| ("reasoning_summary_text.delta", json!({"summary_index": 0, "delta": piece}));
        updates.extend(pieces(text).into_iter().map(delta));
        let item = json!({"type": "reasoning", "summary": [part(text)], "encrypted_content": encrypt(&self.key, text)});
        self.item(item, "summary", updates)
    }

    fn call(&mut self, serial: u64, name: &str, arguments: &Value) -> String {
        let (pieces, id) = (argument_pieces(arguments), format!("call_s{serial}"));
        let call = json!({"type": "function_call", "call_id": id, "name": name, "arguments": pieces.concat()});
        let deltas = pieces.iter().map(|piece| ("function_call_arguments.delta", json!({"delta": piece})));
        self.item(call, "arguments", deltas.collect())
    }

    fn error(&mut self, status: u16, message: &str) -> String {
        let code = match status {
            429 => "rate_limit_exceeded",
            500.. => "server_error",
            _ => "invalid_prompt",
        };
        let mut response = self.response("failed");
        response["error"] = json!({"code": code, "message": message});
        self.named("failed", json!({"response": response}))
    }

    fn finish(&mut self, ending: Ending) -> String {
        let (status, reason) = match ending {
            Ending::Normal => ("completed", None),
            Ending::Truncated => ("incomplete", Some("max_output_tokens")),
            Ending::Refusal => ("incomplete", Some("content_filter")),
        };
        let mut response = self.response(status);
        response["incomplete_details"] = reason.map(|reason| json!({"reason": reason})).into();
        self.named(status, json!({"response": response}))
    }
}

/// Returns the encrypted form of some reasoning. It depends on the key, so only the account that got it can send it
/// back.
fn encrypt(key: &str, summary: &str) -> String {
    signature(Provider::OpenAi, &format!("{key} {summary}"))
}

/// Returns the texts of a content or an output, which is a string or a list of parts.
fn texts(content: &Value) -> Vec<String> {
    let parts = content.as_array().into_iter().flatten().map(|part| &part["text"]);
    parts.chain([content]).filter_map(Value::as_str).map(str::to_owned).collect()
}

fn is_from_model(item: &Value) -> bool {
    item["role"] == "assistant"
        || matches!(item["type"].as_str(), Some("reasoning" | "function_call" | "custom_tool_call"))
}

fn inspect_input(items: &[Value], seen: &mut Seen) -> Result<(), Rejection> {
    let mut open = HashMap::new();
    for turn in items.chunk_by(|one, next| is_from_model(one) && is_from_model(next)) {
        seen.replies += usize::from(is_from_model(&turn[0]));
        let is_dangling = turn[turn.len() - 1]["type"] == "reasoning";
        require(!is_dangling, "Item of type 'reasoning' was provided without its required following item.")?;
        for item in turn {
            let needs_reasoning = item["id"].as_str().is_some_and(|id| id.ends_with(THOUGHTFUL));
            let is_whole = !needs_reasoning || turn.iter().any(|item| item["type"] == "reasoning");
            require(is_whole, "Item was provided without its required 'reasoning' item.")?;
            match (item["role"].as_str(), item["type"].as_str()) {
                (Some("user"), _) => seen.user_texts.extend(texts(&item["content"])),
                (Some("assistant"), _) => seen.model_texts.extend(texts(&item["content"])),
                (_, Some("reasoning")) => inspect_reasoning(item, seen)?,
                (_, Some("function_call" | "custom_tool_call")) => {
                    let id = string(item, "call_id")?;
                    require((1..=64).contains(&id.len()), "a call_id must have 1 to 64 characters")?;
                    open.insert(id, string(item, "name")?);
                }
                (_, Some("function_call_output" | "custom_tool_call_output")) => {
                    let name = open.remove(string(item, "call_id")?);
                    let name = name.ok_or_else(|| invalid("No tool call found for function call output."))?;
                    seen.tool_results.push(SeenResult { name: name.into(), text: texts(&item["output"]).concat() });
                }
                _ => {}
            }
        }
    }
    require(open.is_empty(), "No tool output found for function call.")
}

fn inspect_reasoning(item: &Value, seen: &mut Seen) -> Result<(), Rejection> {
    let Some(encrypted) = item["encrypted_content"].as_str() else {
        let message = "Item with id 'rs_0' not found. Items are not persisted when `store` is set to false.";
        return Err(Rejection { status: 404, message: message.into() });
    };
    let expected = encrypt(seen.key.as_deref().unwrap_or_default(), &texts(&item["summary"]).concat());
    seen.signatures += 1;
    require(encrypted == expected, "The encrypted content could not be verified.")
}
