//! OpenAI's Chat Completions. Like a compatible server, it needs no key and streams its reasoning.
//!
//! A model's name selects the rules of a service: `deepseek…` and `mistral…` those of their makers, and `MAKER/NAME`
//! those of OpenRouter. Below `/openai`, it has the rules of Azure.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::wire::{
    Api, Ending, Rejection, USAGE, argument_pieces, event, identifier, invalid, list, optional_list, pieces, require,
    signature, string,
};
use crate::{Provider, Seen, SeenResult};

/// The id prefix of a call that followed a thought, by which the server detects a request that lost the thought.
const THOUGHTFUL_CALL: &str = "call_t";
const RETIRED: [&str; 4] = ["gpt-5", "gpt-5-mini", "gpt-5-nano", "o3"];
const UNANSWERED: &str = "each of an assistant message's tool_calls needs a tool message right after it";

#[derive(Default)]
pub(crate) struct OpenAi {
    model: String,
    include_usage: bool,
    calls: usize,
    has_thought: bool,
}

impl OpenAi {
    fn chunk(&self, choices: Value, usage: Value) -> String {
        event(&json!({
            "id": "chatcmpl-scripted",
            "object": "chat.completion.chunk",
            "created": 0,
            "model": self.model,
            "choices": choices,
            "usage": usage,
        }))
    }

    fn delta(&self, delta: Value) -> String {
        self.chunk(json!([{"index": 0, "delta": delta, "finish_reason": null}]), Value::Null)
    }
}

impl Api for OpenAi {
    fn inspect(&self, body: &Value, seen: &mut Seen) -> Result<(), Rejection> {
        if let Some(authorization) = seen.header("authorization") {
            let key = authorization.strip_prefix("Bearer ");
            seen.key = Some(key.ok_or(Rejection { status: 401, message: "use Bearer authentication".into() })?.into());
        }
        seen.model = model(body)?;
        inspect_for_azure(body, seen)?;
        for tool in optional_list(body, "tools")? {
            require(tool["type"] == "function", "a tool's type must be function")?;
            seen.tools.push(identifier(&tool["function"], "name")?.into());
        }
        let mut open = HashMap::new();
        for message in list(body, "messages")? {
            let role = string(message, "role")?;
            require(role == "tool" || open.is_empty(), UNANSWERED)?;
            match role {
                "system" | "developer" => seen.system = texts(message)?.concat(),
                "user" => seen.user_texts.extend(texts(message)?),
                "assistant" => {
                    seen.replies += 1;
                    inspect_reasoning(message, seen)?;
                    let text = message["content"].as_str().filter(|text| !text.is_empty());
                    seen.model_texts.extend(text.map(str::to_owned));
                    for call in optional_list(message, "tool_calls")? {
                        let (id, function) = (string(call, "id")?, &call["function"]);
                        require((1..=40).contains(&id.len()), "a call's id must have 1 to 40 characters")?;
                        let arguments = serde_json::from_str::<Value>(string(function, "arguments")?);
                        require(arguments.is_ok(), "a call's arguments must be JSON")?;
                        require(open.insert(id, identifier(function, "name")?).is_none(), "two calls have one id")?;
                    }
                    require(text.is_some() || !open.is_empty(), "an assistant message needs content or tool_calls")?;
                }
                "tool" => {
                    let name = open.remove(string(message, "tool_call_id")?);
                    let name = name.ok_or_else(|| invalid("a tool message must answer one of the last tool_calls"))?;
                    seen.tool_results.push(SeenResult { name: name.into(), text: texts(message)?.concat() });
                }
                _ => return Err(invalid("unknown role")),
            }
        }
        require(open.is_empty(), UNANSWERED)
    }

    fn error_body(&self, status: u16, message: &str) -> Value {
        let (kind, code) = match status {
            401 => ("invalid_request_error", Some("invalid_api_key")),
            404 if message.starts_with("The model") => ("invalid_request_error", Some("model_not_found")),
            429 => ("requests", Some("rate_limit_exceeded")),
            500.. => ("server_error", None),
            _ => ("invalid_request_error", None),
        };
        json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
    }

    fn start(&mut self, seen: &Seen) -> String {
        self.model.clone_from(&seen.model);
        self.include_usage = seen.body["stream_options"]["include_usage"] == true;
        self.delta(json!({"role": "assistant", "content": "", "refusal": null}))
    }

    fn text(&mut self, text: &str) -> String {
        pieces(text).iter().map(|piece| self.delta(json!({"content": piece}))).collect()
    }

    fn thought(&mut self, text: &str) -> String {
        self.has_thought = true;
        if !self.model.contains('/') {
            return pieces(text).iter().map(|piece| self.delta(json!({"reasoning_content": piece}))).collect();
        }
        let detail = |field: &str, value: &str| json!([{"type": "reasoning.text", "index": 0, field: value}]);
        let piece =
            |piece: &String| self.delta(json!({"reasoning": piece, "reasoning_details": detail("text", piece)}));
        let signed = json!({"reasoning_details": detail("signature", &signature(Provider::OpenAi, text))});
        pieces(text).iter().map(piece).collect::<String>() + &self.delta(signed)
    }

    fn call(&mut self, serial: u64, name: &str, arguments: &Value) -> String {
        let index = self.calls;
        self.calls += 1;
        let function = json!({"name": name, "arguments": ""});
        let id = format!("{}{serial}", if self.has_thought { THOUGHTFUL_CALL } else { "call_s" });
        let head = json!({"index": index, "id": id, "type": "function", "function": function});
        let rest = argument_pieces(arguments).into_iter();
        let rest = rest.map(|piece| json!({"index": index, "function": {"arguments": piece}}));
        [head].into_iter().chain(rest).map(|call| self.delta(json!({"tool_calls": [call]}))).collect()
    }

    fn finish(&mut self, ending: Ending) -> String {
        let reason = match ending {
            Ending::Normal if self.calls > 0 => "tool_calls",
            Ending::Normal => "stop",
            Ending::Truncated => "length",
            Ending::Refusal => "content_filter",
        };
        let mut events = self.chunk(json!([{"index": 0, "delta": {}, "finish_reason": reason}]), Value::Null);
        if self.include_usage {
            let usage = json!({
                "prompt_tokens": USAGE.prompt_tokens,
                "completion_tokens": USAGE.completion_tokens,
                "total_tokens": USAGE.prompt_tokens + USAGE.completion_tokens,
            });
            events += &self.chunk(json!([]), usage);
        }
        events + "data: [DONE]\n\n"
    }
}

/// Returns the model that a request names, after the checks that both of OpenAI's APIs make.
pub(crate) fn model(body: &Value) -> Result<String, Rejection> {
    let model = string(body, "model")?;
    if RETIRED.contains(&model) {
        let message = format!("The model `{model}` does not exist or you do not have access to it.");
        return Err(Rejection { status: 404, message });
    }
    let has_temperature = body["temperature"].as_f64().is_some_and(|temperature| (temperature - 1.0).abs() > 1e-9);
    require(!(model.starts_with("gpt-6.2") && has_temperature), "Unsupported parameter: 'temperature'")?;
    Ok(model.into())
}

fn inspect_for_azure(body: &Value, seen: &Seen) -> Result<(), Rejection> {
    let path = seen.uri.path();
    if path.starts_with("/openai/deployments/") && !seen.uri.query().unwrap_or_default().contains("api-version=") {
        return Err(Rejection { status: 404, message: "Resource not found".into() });
    }
    let is_refused = path.starts_with("/openai/") && seen.model.starts_with("gpt-6") && !body["tools"].is_null();
    require(!is_refused, "Function tools with reasoning_effort are not supported here. Use /v1/responses instead.")
}

fn inspect_reasoning(message: &Value, seen: &mut Seen) -> Result<(), Rejection> {
    let id = message["tool_calls"][0]["id"].as_str().unwrap_or_default();
    let (reasoning, had_thought) = (message["reasoning_content"].as_str(), id.starts_with(THOUGHTFUL_CALL));
    seen.signatures += usize::from(reasoning.is_some_and(|text| !text.is_empty()));
    if seen.model.starts_with("deepseek") {
        let is_whole = seen.tools.is_empty() || reasoning.is_some();
        require(is_whole, "The `reasoning_content` in the thinking mode must be passed back to the API.")?;
    } else if seen.model.starts_with("mistral") {
        require(reasoning.is_none(), "Extra inputs are not permitted: reasoning_content")?;
    } else if seen.model.contains('/') && had_thought {
        for detail in list(message, "reasoning_details")? {
            let expected = signature(Provider::OpenAi, string(detail, "text")?);
            require(detail["signature"] == expected, "Invalid signature in reasoning_details")?;
            seen.signatures += 1;
        }
    }
    Ok(())
}

fn texts(message: &Value) -> Result<Vec<String>, Rejection> {
    if let Some(text) = message["content"].as_str() {
        return Ok(vec![text.into()]);
    }
    let mut texts = Vec::new();
    for part in list(message, "content")? {
        match string(part, "type")? {
            "text" => texts.push(string(part, "text")?.into()),
            kind @ ("image_url" | "input_audio" | "file") => require(part[kind].is_object(), "a part has no content")?,
            _ => return Err(invalid("unknown type of content")),
        }
    }
    Ok(texts)
}
