//! Where a call to a model is sent, and in which API. The planner and the model proxy share these rules.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
pub use url::Url;

use crate::model::{Key, Provider};

/// How a base URL of Vertex AI ends. Its version comes before that, where the Gemini API has it after.
const VERTEX_PATH: &str = "/publishers/google";
const KEY_PARAMETERS: [&str; 6] = ["key", "api-key", "api_key", "apikey", "access_token", "subscription-key"];

/// Which of OpenAI's APIs a conversation uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    Responses,
    Chat,
}

impl Api {
    /// OpenAI's current models take tools only in the Responses API, and most other servers have only the other.
    pub fn usual_at(base_url: &str) -> Self {
        let is_openai = |host: &str| host == "api.openai.com" || host.ends_with(".api.openai.com");
        if Url::parse(base_url).is_ok_and(|url| url.host_str().is_some_and(is_openai)) {
            Self::Responses
        } else {
            Self::Chat
        }
    }
}

/// The credentials of a model call.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Access {
    pub key: Option<Key>,
    pub headers: Vec<ExtraHeader>,
}

/// One of a Model's headers. Its value is `text` followed by `secret`.
#[derive(Debug, Clone, PartialEq)]
pub struct ExtraHeader {
    pub name: String,
    pub text: String,
    pub secret: Option<Key>,
}

impl Access {
    pub fn with_key(key: Option<Key>) -> Self {
        Self { key, headers: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.key.is_none() && self.headers.is_empty()
    }

    /// Names and values. Of two with the same name, the later one is meant.
    pub fn headers(&self, provider: Provider) -> Vec<(&str, String)> {
        let key = self.key.as_ref().and_then(trimmed).map(|key| match provider {
            Provider::OpenAi => ("authorization", format!("Bearer {key}")),
            Provider::Anthropic => ("x-api-key", key.into()),
            Provider::Google => ("x-goog-api-key", key.into()),
        });
        let extra = self.headers.iter().map(|header| {
            (header.name.as_str(), [&header.text, header.secret.as_ref().and_then(trimmed).unwrap_or("")].concat())
        });
        key.into_iter().chain(extra).collect()
    }

    /// The secret values, which must never be shown or logged.
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        self.key.iter().chain(self.headers.iter().filter_map(|header| header.secret.as_ref())).filter_map(trimmed)
    }
}

/// A key that was read from a file tends to have a line ending.
fn trimmed(key: &Key) -> Option<&str> {
    Some(key.expose().trim()).filter(|key| !key.is_empty())
}

/// The URL of a request whose path and query are `target`, as the provider's SDK would add them to its base URL.
/// A parameter in the base URL's own query replaces one of the same name.
pub fn join(base: &Url, target: &str) -> Url {
    let (mut path, query) = target.split_once('?').unwrap_or((target, ""));
    let prefix = base.path().trim_end_matches('/');
    if prefix.ends_with(VERTEX_PATH) {
        path = path.get(1..).and_then(|rest| rest.find('/')).map_or(path, |version| &path[1 + version..]);
    }
    let own: Vec<&str> = base.query().unwrap_or_default().split('&').collect();
    let is_new = |pair: &&str| own.iter().all(|own| own.split('=').next() != pair.split('=').next());
    let pairs = own.iter().copied().chain(query.split('&').filter(is_new)).filter(|pair| !pair.is_empty());
    let query = pairs.collect::<Vec<_>>().join("&");
    let mut url = base.clone();
    url.set_path(&format!("{prefix}{path}"));
    url.set_query(Some(query.as_str()).filter(|query| !query.is_empty()));
    url
}

/// Whether a base URL holds a password or a key. It goes into the log, where no secret may.
pub fn holds_secret(base_url: &str) -> bool {
    let is_key = |name: &str| KEY_PARAMETERS.iter().any(|known| known.eq_ignore_ascii_case(name));
    base_url.split('/').nth(2).is_some_and(|authority| authority.contains('@'))
        || Url::parse(base_url).is_ok_and(|url| url.query_pairs().any(|(name, _)| is_key(&name)))
}

/// The models that a request names beside its own, given its `tools`, `fallbacks` and `models`. A tool such as Anthropic's
/// advisor runs one, and the other two are Anthropic's and OpenRouter's lists of fallbacks.
pub fn other_models<'a>(lists: impl IntoIterator<Item = &'a Value>) -> Vec<String> {
    let items = lists.into_iter().filter_map(Value::as_array).flatten();
    let names = items.flat_map(|item| [item, &item["model"], &item["parameters"]["model"]]);
    names.filter_map(Value::as_str).map(Into::into).collect()
}

/// The models that a Model's `parameters` name.
pub fn models_in(parameters: &Map<String, Value>) -> Vec<String> {
    other_models(["tools", "fallbacks", "models"].into_iter().filter_map(|key| parameters.get(key)))
}

/// The first key of a Model's `parameters` that would override something that ax must set, with advice for the user.
pub fn reserved_parameter(parameters: &Map<String, Value>) -> Option<(&str, &'static str)> {
    parameters.iter().find_map(|(key, value)| {
        let why = match key.as_str() {
            "model" => "ax sets this itself; name the model in spec.model",
            "messages" | "input" | "contents" => "ax sends the conversation's history there; remove this",
            "stream" if *value != true => "ax always asks for a stream; remove this",
            "stream_options" if value.get("include_usage").is_some_and(|asks| *asks != true) => {
                "ax needs the usage of each call; remove include_usage"
            }
            "tools" if !value.is_array() => "give a list, which is added to the agent's own tools",
            _ => return None,
        };
        Some((key.as_str(), why))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_openai_itself_gets_the_responses_api_unasked() {
        for url in [Provider::OpenAi.default_base_url(), "https://eu.api.openai.com/v1/"] {
            assert_eq!(Api::usual_at(url), Api::Responses, "{url}");
        }
        for url in ["https://api.openai.com.example/v1", "https://example.com/api.openai.com", "http://localhost/v1"] {
            assert_eq!(Api::usual_at(url), Api::Chat, "{url}");
        }
    }

    #[test]
    fn a_base_url_keeps_its_query_and_vertex_keeps_its_version() {
        for (base, target, joined) in [
            ("http://h/v1/", "/responses", "http://h/v1/responses"),
            ("http://h/d?api-version=1", "/models?api-version=2&a=b", "http://h/d/models?api-version=1&a=b"),
            ("http://h", "/v1beta/models/m:x?alt=sse", "http://h/v1beta/models/m:x?alt=sse"),
            ("http://h/v1/publishers/google/", "/v1beta/models/m:x", "http://h/v1/publishers/google/models/m:x"),
        ] {
            assert_eq!(join(&base.parse().unwrap(), target).as_str(), joined);
        }
    }

    #[test]
    fn a_password_or_a_key_in_a_base_url_is_found() {
        assert!(holds_secret("http://me:pw@h/v1") && holds_secret("http://h/v1?a=b&API-Key=k"));
        assert!(!holds_secret("http://h/v1/m@1?api-version=1"));
    }
}
