//! The Gemini API's `streamGenerateContent`. Its calls have no ids, which the API leaves optional.

pub(crate) mod interactions;

use serde_json::{Value, json};

use crate::wire::{
    Api, Ending, Rejection, USAGE, identifier, invalid, list, optional_list, pieces, require, signature, string,
};
use crate::{Provider, Seen, SeenResult};

const PLACEHOLDERS: [&str; 2] = ["skip_thought_signature_validator", "context_engineering_is_the_way_to_go"];
const TEXT: &str = "text";
const UNANSWERED: &str = "a turn with calls must be followed by a turn with one functionResponse for each";

#[derive(Default)]
pub(crate) struct Google {
    has_call: bool,
}

impl Api for Google {
    fn inspect(&self, body: &Value, seen: &mut Seen) -> Result<(), Rejection> {
        seen.key = Some(key(seen)?);
        seen.model =
            match (seen.uri.path().rsplit('/').next().and_then(|last| last.split_once(':')), seen.uri.query()) {
                (Some((model, "streamGenerateContent")), Some("alt=sse"))
                | (Some((model, "generateContent")), None) => model.into(),
                _ => return Err(invalid("this server streams only with alt=sse")),
            };
        for part in optional_list(&body["systemInstruction"], "parts")? {
            seen.system += string(part, "text")?;
        }
        for tool in optional_list(body, "tools")? {
            for function in optional_list(tool, "functionDeclarations")? {
                seen.tools.push(identifier(function, "name")?.into());
            }
        }
        let contents = list(body, "contents")?;
        let ends = [&contents[0], &contents[contents.len() - 1]];
        require(ends.iter().all(|content| content["role"] == "user"), "contents must start and end with the user")?;
        let mut open = Vec::new();
        // Google's SDK sends each chunk of a reply back as a content of its own.
        for turn in contents.chunk_by(|one, next| one["role"] == "model" && next["role"] == "model") {
            let parts = turn.iter().map(|content| list(content, "parts")).collect::<Result<Vec<_>, _>>()?.concat();
            match string(&turn[0], "role")? {
                "user" => inspect_user(&parts, &std::mem::take(&mut open), seen)?,
                "model" => open = inspect_model(&parts, seen)?,
                _ => return Err(invalid("unknown role")),
            }
        }
        Ok(())
    }

    fn error_body(&self, status: u16, message: &str) -> Value {
        let name = match status {
            401 => "UNAUTHENTICATED",
            403 => "PERMISSION_DENIED",
            404 => "NOT_FOUND",
            429 => "RESOURCE_EXHAUSTED",
            503 => "UNAVAILABLE",
            500.. => "INTERNAL",
            _ => "INVALID_ARGUMENT",
        };
        json!({"error": {"code": status, "message": message, "status": name}})
    }

    fn start(&mut self, _: &Seen) -> String {
        String::new()
    }

    fn text(&mut self, text: &str) -> String {
        pieces(text).iter().map(|piece| chunk(json!({"text": piece}), None)).collect()
    }

    fn thought(&mut self, text: &str) -> String {
        pieces(text).iter().map(|piece| chunk(json!({"text": piece, "thought": true}), None)).collect()
    }

    fn call(&mut self, _: u64, name: &str, arguments: &Value) -> String {
        let mut part = json!({"functionCall": {"name": name, "args": arguments}});
        if !self.has_call {
            part["thoughtSignature"] = signature_of(&part).into();
        }
        self.has_call = true;
        chunk(part, None)
    }

    fn finish(&mut self, ending: Ending) -> String {
        let reason = match ending {
            Ending::Normal => "STOP",
            Ending::Truncated => "MAX_TOKENS",
            Ending::Refusal => "SAFETY",
        };
        let mut part = json!({"text": ""});
        if !self.has_call {
            part["thoughtSignature"] = signature_of(&part).into();
        }
        chunk(part, Some(reason))
    }
}

fn key(seen: &Seen) -> Result<String, Rejection> {
    seen.header("x-goog-api-key").map(Into::into).ok_or(Rejection { status: 403, message: "no API key".into() })
}

fn chunk(part: Value, finish_reason: Option<&str>) -> String {
    let mut candidate = json!({"content": {"role": "model", "parts": [part]}, "index": 0});
    let mut usage = json!({"promptTokenCount": USAGE.prompt_tokens});
    if let Some(reason) = finish_reason {
        candidate["finishReason"] = reason.into();
        usage["candidatesTokenCount"] = (USAGE.completion_tokens - 2).into();
        usage["thoughtsTokenCount"] = 2.into();
    }
    // Unlike the others, Gemini ends its lines with CRLF.
    format!("data: {}\r\n\r\n", json!({"candidates": [candidate], "usageMetadata": usage}))
}

pub(crate) fn signature_of(part: &Value) -> String {
    let call = part.get("functionCall").map(|call| format!("{}{}", call["name"], call["args"]));
    signature(Provider::Google, call.as_deref().unwrap_or(TEXT))
}

fn inspect_user(parts: &[Value], calls: &[Value], seen: &mut Seen) -> Result<(), Rejection> {
    let mut calls = calls.iter();
    for part in parts {
        if let Some(result) = part.get("functionResponse") {
            let answers = |call: &Value| call["name"] == result["name"] && call["id"] == result["id"];
            require(calls.next().is_some_and(answers), "a functionResponse must answer a call in the turn before")?;
            let response = &result["response"];
            require(response.is_object(), "response must be an object")?;
            let text = response["result"].as_str().or(response["error"].as_str());
            let text = text.map_or_else(|| response.to_string(), str::to_owned);
            seen.tool_results.push(SeenResult { name: string(result, "name")?.into(), text });
        } else if let Some(media) = part.get("inlineData").or(part.get("fileData")) {
            string(media, "mimeType")?;
        } else {
            let text = string(part, "text")?;
            require(!text.is_empty(), "text cannot be empty")?;
            seen.user_texts.push(text.into());
        }
    }
    require(calls.next().is_none(), UNANSWERED)
}

/// Checks a turn of the model, and returns its calls.
fn inspect_model(parts: &[Value], seen: &mut Seen) -> Result<Vec<Value>, Rejection> {
    seen.replies += 1;
    let mut calls = Vec::new();
    for part in parts {
        let signed = part["thoughtSignature"].as_str();
        if let Some(signed) = signed.filter(|signed| !PLACEHOLDERS.contains(signed)) {
            require(signed == signature_of(part), "a thoughtSignature is not valid for its part")?;
            seen.signatures += 1;
        }
        if let Some(call) = part.get("functionCall") {
            require(signed.is_some() || !calls.is_empty(), "a turn's first functionCall needs a thoughtSignature")?;
            require(call["args"].is_object(), "args must be an object")?;
            identifier(call, "name")?;
            calls.push(call.clone());
        } else if let Some(text) = part["text"].as_str() {
            require(signed.is_some() || !text.is_empty() || parts.len() > 1, "a turn cannot be empty")?;
            if part["thought"] != true && !text.is_empty() {
                seen.model_texts.push(text.into());
            }
        }
    }
    Ok(calls)
}
