//! OpenAI's Chat Completions. Like a compatible server, it needs no key and streams its reasoning.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::wire::{
    Api, Ending, Rejection, USAGE, argument_pieces, event, identifier, invalid, list, optional_list, pieces, require,
    string,
};
use crate::{Seen, SeenResult};

const UNANSWERED: &str = "each of an assistant message's tool_calls needs a tool message right after it";

#[derive(Default)]
pub(crate) struct OpenAi {
    model: String,
    include_usage: bool,
    calls: usize,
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
        seen.model = string(body, "model")?.into();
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
        pieces(text).iter().map(|piece| self.delta(json!({"reasoning_content": piece}))).collect()
    }

    fn call(&mut self, serial: u64, name: &str, arguments: &Value) -> String {
        let index = self.calls;
        self.calls += 1;
        let function = json!({"name": name, "arguments": ""});
        let head = json!({"index": index, "id": format!("call_s{serial}"), "type": "function", "function": function});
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
