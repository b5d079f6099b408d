//! A request as the server received it, with views that are the same for every provider.

use axum::http::{HeaderMap, Uri};
use serde_json::Value;

use crate::Provider;

/// A request that the server received. The parsed fields are incomplete if there is a `rejection`.
#[derive(Debug, Clone)]
pub struct Seen {
    pub provider: Provider,
    pub uri: Uri,
    pub headers: HeaderMap,
    /// The request's body, or null if it was not JSON.
    pub body: Value,
    pub key: Option<String>,
    pub model: String,
    pub system: String,
    /// The user's texts. For OpenAI, consecutive texts arrive as one.
    pub user_texts: Vec<String>,
    pub model_texts: Vec<String>,
    pub tool_results: Vec<SeenResult>,
    /// The names of the functions on offer.
    pub tools: Vec<String>,
    /// How many turns of the model the history holds. A retry sees the same number.
    pub replies: usize,
    /// How many of the provider's signatures, or pieces of reasoning, came back intact.
    pub signatures: usize,
    /// Why the server refused the request. The script is not asked about such a request.
    pub rejection: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SeenResult {
    pub name: String,
    /// For Gemini, the text under `result` or `error`, or else the whole response as JSON.
    pub text: String,
}

impl Seen {
    pub(crate) fn new(provider: Provider, uri: Uri, headers: HeaderMap, body: Value) -> Self {
        Self {
            provider,
            uri,
            headers,
            body,
            key: None,
            model: String::new(),
            system: String::new(),
            user_texts: Vec::new(),
            model_texts: Vec::new(),
            tool_results: Vec::new(),
            tools: Vec::new(),
            replies: 0,
            signatures: 0,
            rejection: None,
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}
