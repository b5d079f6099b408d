//! Decides which requests may go to a provider: those that are free, and those whose cost can be read from the
//! response.

use std::collections::BTreeMap;

use ax_core::budget::LONGEST_ANSWER;
use ax_core::endpoint::other_models;
use ax_core::model::{Provider, Usage};
use http::{Method, StatusCode};
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::Rejection;

/// The assumed size, in tokens, of a prompt that refers to content which the provider stores or fetches.
const MAX_PROMPT_TOKENS: u64 = 1_000_000;
const REFERENCES: [&str; 17] = [
    "\"previous_interaction_id\"",
    "\"cached_content\"",
    "\"google_search\"",
    "\"url_context\"",
    "\"uri\"",
    "\"previous_response_id\"",
    "\"conversation\":",
    "\"item_reference\"",
    "\"cachedContent\"",
    "\"file_id\"",
    "\"file_url\"",
    "\"fileUri\"",
    "\"image_url\"",
    "\"web_search",
    "\"web_fetch",
    "\"file_search\"",
    "\"googleSearch\"",
];

/// What is known of a request before it is sent.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Inspected {
    /// The model's name, or empty if the request is free.
    pub(super) model: String,
    /// Other models that the request names in its tools or as fallbacks.
    pub(super) other_models: Vec<String>,
    /// Whether the request lets the provider choose a fallback model.
    pub(super) has_unnamed_fallback: bool,
    /// The most tokens that the request can use.
    pub(super) worst: Usage,
    /// A replacement body that also asks for the token usage, if the original does not. The client must then not be
    /// shown the usage.
    pub(super) asking_for_usage: Option<Vec<u8>>,
}

/// The fields that decide a request's cost. A duplicate key is an error, because the provider might use the other
/// value.
#[derive(Deserialize)]
struct Fields {
    model: Option<String>,
    stream: Option<bool>,
    stream_options: Option<serde_json::Map<String, Value>>,
    background: Option<bool>,
    /// One of Google's own agents, which the Interactions API runs in place of a model.
    #[serde(default)]
    agent: Value,
    #[serde(default)]
    tools: Value,
    #[serde(default)]
    fallbacks: Value,
    #[serde(default)]
    models: Value,
    #[serde(default)]
    n: Value,
    #[serde(default)]
    max_tokens: Value,
    #[serde(default)]
    max_completion_tokens: Value,
    #[serde(default)]
    max_output_tokens: Value,
    #[serde(default, rename = "generationConfig", alias = "generation_config")]
    generation: Value,
}

enum Endpoint<'a> {
    Free,
    /// The endpoint costs tokens. This holds the model's name if the path contains it.
    Metered(Option<&'a str>),
}

fn endpoint<'a>(provider: Provider, method: &Method, path: &'a str) -> Option<Endpoint<'a>> {
    let plain = |part: &&str| {
        !part.starts_with('.') && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._:@".contains(&byte))
    };
    let parts: Vec<&str> = path.strip_prefix('/')?.split('/').collect();
    if !parts.iter().all(plain) {
        return None;
    }
    let parts = match (provider, parts.as_slice()) {
        (Provider::OpenAi, parts) | (Provider::Anthropic, ["v1", parts @ ..]) => parts,
        (Provider::Google, ["v1" | "v1beta" | "v1alpha", parts @ ..]) => parts,
        _ => return None,
    };
    Some(match (provider, method.as_str(), parts) {
        (_, "GET", ["models", ..]) if provider != Provider::Google || !path.contains(':') => Endpoint::Free,
        (Provider::OpenAi, "POST", ["responses", "input_tokens"] | ["moderations"])
        | (Provider::Anthropic, "POST", ["messages", "count_tokens"]) => Endpoint::Free,
        (Provider::OpenAi, "POST", ["chat", "completions"] | ["responses", "compact"])
        | (Provider::OpenAi, "POST", ["responses" | "completions" | "embeddings"])
        | (Provider::Anthropic, "POST", ["messages"])
        | (Provider::Google, "POST", ["interactions"]) => Endpoint::Metered(None),
        (Provider::Google, "POST", ["models", call]) => match call.split_once(':')? {
            (_, "countTokens") => Endpoint::Free,
            ("", _) => return None,
            (model, "generateContent" | "streamGenerateContent" | "embedContent" | "batchEmbedContents") => {
                Endpoint::Metered(Some(model))
            }
            _ => return None,
        },
        _ => return None,
    })
}

/// Returns the path and the body of the request with the model `old` replaced by `new`.
pub(super) fn rename(path: &str, body: &[u8], old: &str, new: &str) -> std::io::Result<(String, bytes::Bytes)> {
    let mut all: BTreeMap<String, Box<RawValue>> = serde_json::from_slice(body)?;
    if let Some(name) = all.get_mut("model") {
        *name = to_raw_value(new)?;
    }
    Ok((path.replace(&format!("/{old}:"), &format!("/{new}:")), serde_json::to_vec(&all)?.into()))
}

/// Checks that the request can be metered, and works out its worst-case cost. `path` is relative to the base URL.
pub(super) fn inspect(provider: Provider, method: &Method, path: &str, body: &[u8]) -> Result<Inspected, Rejection> {
    let unmetered = |what: &str| {
        let message =
            format!("ax cannot meter {what}; it passes on generation, embeddings, token counts and model lists");
        Rejection::new(StatusCode::FORBIDDEN, message)
    };
    let Endpoint::Metered(in_path) = endpoint(provider, method, path).ok_or_else(|| unmetered("this endpoint"))? else {
        return Ok(Inspected::default());
    };
    let invalid = |cause| Rejection::new(StatusCode::BAD_REQUEST, format!("the request's body is not valid: {cause}"));
    let fields: Fields = serde_json::from_slice(body).map_err(|error| invalid(error.to_string()))?;
    if fields.background == Some(true) {
        return Err(unmetered("a response in the background"));
    }
    if provider == Provider::Google && !fields.agent.is_null() {
        return Err(unmetered("an agent that the provider runs"));
    }
    let model = in_path.map(Into::into).or(fields.model).filter(|model| (1..=256).contains(&model.len()));
    let model = model.ok_or_else(|| invalid("it names no model".into()))?;

    let generation = &fields.generation;
    let limits = [&fields.max_tokens, &fields.max_completion_tokens, &fields.max_output_tokens];
    let limit = limits
        .into_iter()
        .chain([&generation["maxOutputTokens"], &generation["max_output_tokens"]])
        .filter_map(Value::as_u64)
        .max();
    let choices = fields.n.as_u64().max(generation["candidateCount"].as_u64()).unwrap_or(1).max(1);
    let refers = REFERENCES.iter().any(|key| memchr::memmem::find(body, key.as_bytes()).is_some());
    let worst = Usage {
        // No token is shorter than a byte.
        prompt_tokens: (body.len() as u64).max(if refers { MAX_PROMPT_TOKENS } else { 0 }),
        completion_tokens: limit.filter(|limit| *limit > 0).unwrap_or(LONGEST_ANSWER).saturating_mul(choices),
    };

    let mut options = fields.stream_options.unwrap_or_default();
    let asked = options.insert("include_usage".into(), json!(true)) == Some(json!(true));
    let with_options = || {
        let mut all: BTreeMap<String, Box<RawValue>> = serde_json::from_slice(body)?;
        all.insert("stream_options".into(), to_raw_value(&options)?);
        serde_json::to_vec(&all)
    };
    let must_ask = path.ends_with("/completions") && fields.stream == Some(true) && !asked;
    let asking_for_usage = must_ask.then(with_options).transpose().map_err(|error| invalid(error.to_string()))?;
    let other_models = other_models([&fields.tools, &fields.fallbacks, &fields.models]);
    Ok(Inspected { model, other_models, has_unnamed_fallback: fields.fallbacks.is_string(), worst, asking_for_usage })
}

/// Returns `rejection` in the JSON format that the provider's clients expect of an error.
pub(super) fn error_body(provider: Provider, rejection: &Rejection) -> Value {
    let (status, message) = (rejection.status, format!("ax: {}", rejection.message));
    let (kind, name) = match status {
        StatusCode::FORBIDDEN => ("permission_error", "PERMISSION_DENIED"),
        _ if status.is_server_error() => ("api_error", "UNAVAILABLE"),
        _ => ("invalid_request_error", "FAILED_PRECONDITION"),
    };
    match provider {
        Provider::OpenAi => json!({"error": {"message": message, "type": kind, "param": null, "code": null}}),
        Provider::Anthropic => json!({"type": "error", "error": {"type": kind, "message": message}}),
        Provider::Google => json!({"error": {"code": status.as_u16(), "message": message, "status": name}}),
    }
}

#[cfg(test)]
mod tests {
    use ax_scripted::fuzz::{mangled, seeded};

    use super::*;

    fn post(provider: Provider, path: &str, body: &str) -> Result<Inspected, u16> {
        inspect(provider, &Method::POST, path, body.as_bytes()).map_err(|rejection| rejection.status.as_u16())
    }

    #[test]
    fn what_would_spend_unmetered_is_refused() {
        for (provider, path) in [
            (Provider::OpenAi, "/batches"),
            (Provider::OpenAi, "/images/generations"),
            (Provider::OpenAi, "/responses/../batches"),
            (Provider::OpenAi, "/responses/"),
            (Provider::Anthropic, "/v1/messages/batches"),
            (Provider::Google, "/v1beta/models/m:batchGenerateContent"),
            (Provider::Google, "/v1beta/models/m%3Apredict%3F:countTokens"),
            (Provider::Google, "/v1beta/cachedContents"),
            (Provider::Google, "/v1beta/interactions/stored"),
        ] {
            assert_eq!(post(provider, path, r#"{"model":"m"}"#), Err(403), "{path}");
        }
        assert_eq!(post(Provider::OpenAi, "/responses", r#"{"model":"m","background":true}"#), Err(403));
        for body in [r#"{"model":"m","background":true}"#, r#"{"model":"m","agent":"research"}"#] {
            assert_eq!(post(Provider::Google, "/v1beta/interactions", body), Err(403), "{body}");
        }
        assert_eq!(post(Provider::OpenAi, "/responses", r#"{"model":"m","model":"dear"}"#), Err(400));
    }

    #[test]
    fn the_worst_case_covers_every_choice_and_a_stored_history() {
        let worst = |body: &str| post(Provider::OpenAi, "/responses", body).unwrap().worst;
        assert_eq!(worst(r#"{"model":"m","max_tokens":7,"n":3}"#), Usage { prompt_tokens: 34, completion_tokens: 21 });
        let stored = worst(r#"{"model":"m","previous_response_id":"r"}"#);
        assert_eq!(stored, Usage { prompt_tokens: MAX_PROMPT_TOKENS, completion_tokens: LONGEST_ANSWER });
    }

    proptest::proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn fuzzed_requests_are_refused_or_metered_as_the_provider_would_read_them(
            body in mangled([r#"{"model":"m","n":2,"max_tokens":9,"stream":true,"stream_options":{"include_usage":false}}"#]),
        ) {
            if let Ok(inspected) = inspect(Provider::OpenAi, &Method::POST, "/chat/completions", &body)
                && let Ok(sent) = serde_json::from_slice::<Value>(inspected.asking_for_usage.as_ref().unwrap_or(&body))
            {
                assert_eq!(sent["model"], inspected.model);
                assert!(inspected.worst.completion_tokens >= sent["max_tokens"].as_u64().unwrap_or(1));
                assert!(sent["stream"] != true || sent["stream_options"]["include_usage"] == true);
            }
        }
    }
}
