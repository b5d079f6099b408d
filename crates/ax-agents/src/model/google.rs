//! The Gemini API's `streamGenerateContent`, which Vertex AI has too.

use ax_core::message::{Blob, Media};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::draft::{Draft, Kind};
use super::failure::Fault;
use super::history::{self, Body, Part, Source};
use super::{Prepared, Request, items_of, text_of};

/// The placeholder signature that Gemini documents for a call which it did not make.
const FOREIGN_SIGNATURE: &str = "skip_thought_signature_validator";
const BUILTIN_TOOLS: [(&str, &str); 4] = [
    ("google_search", "googleSearch"),
    ("url_context", "urlContext"),
    ("code_execution", "codeExecution"),
    ("google_maps", "googleMaps"),
];
/// Parts that record the work of built-in tools. Gemini wants them back as they came, so each is kept whole, as
/// the signature of a redacted thought.
const BUILTIN_PARTS: [&str; 4] = ["toolCall", "toolResponse", "executableCode", "codeExecutionResult"];
const MEDIA_TYPES: [&str; 8] =
    ["image/png", "image/jpeg", "image/webp", "image/heic", "image/heif", "application/pdf", "audio/", "video/"];
const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'@');

pub(super) fn prepare(request: &Request<'_>) -> Result<Prepared, Fault> {
    let name = &request.model.name;
    let name = utf8_percent_encode(name.strip_prefix("models/").unwrap_or(name), ESCAPED_IN_NAMES);
    let target = format!("/v1beta/models/{name}:streamGenerateContent?alt=sse");
    Ok(Prepared { target, body: body(request)?, scope: String::new() })
}

fn body(request: &Request<'_>) -> Result<Value, Fault> {
    let mut body = json!({"contents": contents(request)});
    if !request.system.trim().is_empty() {
        body["systemInstruction"] = json!({"parts": [{"text": request.system}]});
    }
    let mut tools = request.builtin_tools.iter().map(|name| builtin_tool(name)).collect::<Result<Vec<_>, _>>()?;
    if !request.tools.is_empty() {
        let added = request.parameters.get("tools").map(items_of).unwrap_or_default();
        let is_builtin =
            |tool: &Value| tool["functionDeclarations"].is_null() && tool["function_declarations"].is_null();
        if !tools.is_empty() || added.iter().any(is_builtin) {
            // Gemini refuses to mix the two kinds of tool without this.
            body["toolConfig"] = json!({"includeServerSideToolInvocations": true});
        }
        let functions = request.tools.iter().map(
            |tool| json!({"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.parameters}),
        );
        tools.push(json!({"functionDeclarations": functions.collect::<Value>()}));
    }
    if !tools.is_empty() {
        body["tools"] = tools.into();
    }
    if let Some(temperature) = request.temperature {
        body["generationConfig"]["temperature"] = temperature.into();
    }
    if let Some(max_tokens) = request.max_tokens {
        body["generationConfig"]["maxOutputTokens"] = max_tokens.into();
    }
    Ok(body)
}

fn builtin_tool(name: &str) -> Result<Value, Fault> {
    let (_, field) = BUILTIN_TOOLS.into_iter().find(|(known, _)| *known == name).ok_or_else(|| {
        let known = BUILTIN_TOOLS.map(|(known, _)| known).join(", ");
        Fault::Unsupported(format!("unknown built-in tool {name:?}: use one of {known}"))
    })?;
    Ok(json!({field: {}}))
}

fn contents(request: &Request<'_>) -> Vec<Value> {
    let mut contents = Vec::new();
    for round in history::rounds(request, |_| true) {
        let results = round.results.iter().map(
            |result| json!({"functionResponse": {"id": result.call_id, "name": result.name, "response": result.response}}),
        );
        let user = round.user.iter().filter_map(part).collect();
        let mut model: Vec<Value> = round.model.iter().filter_map(part).collect();
        // Gemini signs only the first call of a reply, and checks only that one.
        if let Some(call) = model.iter_mut().find(|part| part.get("functionCall").is_some())
            && call.get("thoughtSignature").is_none()
        {
            call["thoughtSignature"] = FOREIGN_SIGNATURE.into();
        }
        for (role, parts) in [("user", results.collect()), ("user", user), ("model", model)] {
            if !parts.is_empty() {
                contents.push(json!({"role": role, "parts": parts}));
            }
        }
    }
    contents
}

fn part(part: &Part<'_>) -> Option<Value> {
    let mut value = match &part.body {
        Body::Text(text) => json!({"text": text}),
        Body::Thought(text) => json!({"text": text, "thought": true}),
        Body::Redacted => return serde_json::from_str(part.signature?).ok().filter(Value::is_object),
        Body::Call(call) => json!({"functionCall": {"id": call.id, "name": call.name, "args": call.arguments}}),
        Body::Media(media) => media_part(media).unwrap_or_else(|| json!({"text": history::describe(media)})),
    };
    if let Some(signature) = part.signature {
        value["thoughtSignature"] = signature.into();
    }
    Some(value)
}

fn media_part(media: &Media) -> Option<Value> {
    let supported = MEDIA_TYPES.iter().any(|known| media.mime_type.starts_with(known));
    let mut part = match history::source(media).filter(|_| supported)? {
        Source::Base64(data) => json!({"inlineData": {"mimeType": media.mime_type, "data": data}}),
        Source::Url(url) => json!({"fileData": {"mimeType": media.mime_type, "fileUri": url}}),
    };
    if let Some(level) = &media.resolution {
        part["mediaResolution"] = json!({"level": format!("MEDIA_RESOLUTION_{}", level.to_uppercase())});
    }
    Some(part)
}

pub(super) fn read(event: &Value, draft: &mut Draft<'_>) -> Result<(), Fault> {
    if let Some(reason) = event["promptFeedback"]["blockReason"].as_str() {
        return Err(Fault::Blocked(format!("the prompt was blocked ({reason})")));
    }
    let first = items_of(&event["candidates"]).iter().find(|candidate| candidate["index"].as_u64().unwrap_or(0) == 0);
    let Some(candidate) = first else { return Ok(()) };
    for part in items_of(&candidate["content"]["parts"]) {
        read_part(part, draft)?;
    }
    let to_failure = |reason: &str| format!("{reason} {}", text_of(&candidate["finishMessage"]));
    match text_of(&candidate["finishReason"]) {
        "" | "FINISH_REASON_UNSPECIFIED" => return Ok(()),
        "STOP" if !draft.has_content() => return Err(Fault::BadReply("it was empty".into())),
        "STOP" => {}
        reason @ ("MALFORMED_FUNCTION_CALL" | "MALFORMED_RESPONSE" | "UNEXPECTED_TOOL_CALL") => {
            return Err(Fault::BadReply(to_failure(reason)));
        }
        "MAX_TOKENS" | "CONTINUATION" => draft.truncated = true,
        reason => return Err(Fault::Blocked(to_failure(reason))),
    }
    draft.complete = true;
    Ok(())
}

fn read_part(part: &Value, draft: &mut Draft<'_>) -> Result<(), Fault> {
    let signature = text_of(&part["thoughtSignature"]);
    if let Some(call) = part.get("functionCall") {
        let id = draft.open(Kind::Call { id: text_of(&call["id"]).into(), name: text_of(&call["name"]).into() })?;
        draft.append(id, &call.get("args").map(Value::to_string).unwrap_or_default())?;
        draft.sign(id, signature)
    } else if let Some(blob) = part.get("inlineData") {
        let id = draft.open(Kind::Media(read_media(blob)?))?;
        draft.sign(id, signature)
    } else if BUILTIN_PARTS.iter().any(|field| part.get(field).is_some()) {
        let id = draft.open(Kind::Redacted)?;
        draft.sign(id, &part.to_string())
    } else {
        let kind = if part["thought"] == true { Kind::Thought } else { Kind::Text };
        draft.extend(kind, text_of(&part["text"]), signature)
    }
}

fn read_media(blob: &Value) -> Result<Media, Fault> {
    let Blob(data) = text_of(&blob["data"]).parse().map_err(|_| Fault::Malformed(blob.to_string()))?;
    Ok(Media::inline(text_of(&blob["mimeType"]), data))
}
