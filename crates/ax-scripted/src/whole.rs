//! The answers to requests that do not stream. They have the script's texts and calls, and always end normally.

use serde_json::{Value, json};

use crate::answer::Action;
use crate::google::interactions::interaction;
use crate::responses::Responses;
use crate::wire::{Api, USAGE};
use crate::{Provider, Seen};

pub(crate) fn answer(seen: &Seen, actions: &[Action]) -> Value {
    let (mut text, mut calls) = (String::new(), Vec::new());
    for (index, action) in actions.iter().enumerate() {
        match action {
            Action::Text(more) => text += more,
            Action::Call { name, arguments } => {
                calls.push((format!("call_w{}_{index}", seen.replies), name, arguments))
            }
            _ => {}
        }
    }
    let (prompt, completion, has_calls) = (USAGE.prompt_tokens, USAGE.completion_tokens, !calls.is_empty());
    let (said, calls) = (Some(&text).filter(|text| !text.is_empty()), calls.into_iter());
    match seen.provider {
        Provider::OpenAi if seen.uri.path().ends_with("/responses") => {
            let mut api = Responses::default();
            api.start(seen);
            said.into_iter().for_each(|text| drop(api.text(text)));
            (0..).zip(calls).for_each(|(serial, (_, name, arguments))| drop(api.call(serial, name, arguments)));
            api.response("completed")
        }
        Provider::OpenAi => {
            let calls = calls.map(|(id, name, arguments)| {
                json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments.to_string()}})
            });
            let message =
                json!({"role": "assistant", "content": said, "tool_calls": has_calls.then(|| Value::from_iter(calls))});
            json!({
                "id": "chatcmpl-scripted",
                "object": "chat.completion",
                "created": 0,
                "model": seen.model,
                "choices": [{"index": 0, "message": message, "finish_reason": if has_calls { "tool_calls" } else { "stop" }}],
                "usage": {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion},
            })
        }
        Provider::Anthropic => {
            let calls =
                calls.map(|(id, name, input)| json!({"type": "tool_use", "id": id, "name": name, "input": input}));
            let content = said.map(|text| json!({"type": "text", "text": text})).into_iter().chain(calls);
            json!({
                "id": "msg_scripted",
                "type": "message",
                "role": "assistant",
                "model": seen.model,
                "content": Value::from_iter(content),
                "stop_reason": if has_calls { "tool_use" } else { "end_turn" },
                "usage": {"input_tokens": prompt - 2, "cache_read_input_tokens": 2, "output_tokens": completion},
            })
        }
        Provider::Google if seen.uri.path().ends_with("/interactions") => interaction(Some(&text)),
        Provider::Google => {
            let calls = calls.map(|(_, name, args)| {
                let mut part = json!({"functionCall": {"name": name, "args": args}});
                part["thoughtSignature"] = crate::google::signature_of(&part).into();
                part
            });
            let parts = said.map(|text| json!({"text": text})).into_iter().chain(calls);
            let content = json!({"role": "model", "parts": Value::from_iter(parts)});
            json!({
                "candidates": [{"content": content, "finishReason": "STOP", "index": 0}],
                "usageMetadata": {"promptTokenCount": prompt, "candidatesTokenCount": completion},
            })
        }
    }
}

/// Returns a token count or a model list, in a form that every provider's clients accept.
pub(crate) fn unscripted_answer(path: &str) -> Option<Value> {
    if path.ends_with("/models") {
        Some(json!({"data": [{"id": "scripted"}], "has_more": false, "models": [{"name": "scripted"}]}))
    } else {
        let counts = ["/count_tokens", "/input_tokens", ":countTokens"].iter().any(|end| path.ends_with(end));
        counts.then(|| json!({"input_tokens": USAGE.prompt_tokens, "totalTokens": USAGE.prompt_tokens}))
    }
}
