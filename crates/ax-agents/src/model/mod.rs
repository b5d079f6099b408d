//! One streaming call to a model: Gemini, Anthropic, or any server that speaks OpenAI's Chat Completions.
//!
//! The three wire formats are written here, not taken from the genai crate. That crate ends a cut Gemini
//! stream as if it were whole, gathers the signatures of text apart from the parts that they sign, and buffers
//! events and error bodies without a limit.

mod anthropic;
mod draft;
mod failure;
mod google;
mod history;
mod openai;
pub(crate) mod redact;
#[cfg(test)]
mod tests;

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use ax_core::message::{MAX_MESSAGE_BYTES, Message};
use ax_core::model::{Key, ModelName, Provider, Usage};
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderValue};
use reqwest::{Client, RequestBuilder, Response, Url};
use serde_json::{Map, Value};
use sse_core::{SseDecoder, SseEvent};
use tokio::sync::OnceCell;
use tokio::time::timeout;

use self::draft::Draft;
pub use self::failure::Failure;
use self::failure::Fault;

const EVENT_STREAM: &str = "text/event-stream";
const MAX_EVENT_BYTES: NonZeroUsize = NonZeroUsize::new(MAX_MESSAGE_BYTES).expect("the limit is not zero");

#[derive(Debug, Clone, Copy)]
pub struct Request<'a> {
    pub model: &'a ModelName,
    /// As the provider's SDK takes it: OpenAI's includes `/v1`, and the others have no version.
    pub base_url: &'a str,
    pub key: Option<&'a Key>,
    /// May be empty.
    pub system: &'a str,
    /// The history, from any mix of providers and agents.
    pub messages: &'a [Message],
    pub tools: &'a [Tool],
    /// Tools that the provider runs itself. Only Gemini has them.
    pub builtin_tools: &'a [String],
    pub temperature: Option<f64>,
    pub max_tokens: Option<u32>,
    /// Merged into the body last: objects key by key, while any other value replaces what was there.
    pub parameters: &'a Map<String, Value>,
    /// The longest silence before or within the stream.
    pub timeout: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Tool {
    pub name: String,
    pub description: String,
    /// A JSON Schema.
    pub parameters: Value,
}

/// A piece of a reply that is still arriving.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delta<'a> {
    Text(&'a str),
    Thought(&'a str),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Reply {
    /// In the model's order; none if it had nothing to say. No call has the id of another, here or in the history.
    pub messages: Vec<Message>,
    pub usage: Usage,
    /// The model stopped at the output limit.
    pub truncated: bool,
}

/// Calls models. Clones share their connections.
#[derive(Debug, Clone, Default)]
pub struct Models {
    /// Built by the first call, because loading the system's certificates is slow.
    client: Arc<OnceCell<Client>>,
}

impl Models {
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes one attempt. Dropping the future cancels it.
    pub async fn call(
        &self,
        request: Request<'_>,
        mut on_delta: impl FnMut(Delta<'_>) + Send,
    ) -> Result<Reply, Failure> {
        self.attempt(&request, &mut on_delta).await.map_err(|fault| fault.into_failure(&request))
    }

    async fn attempt(
        &self,
        request: &Request<'_>,
        on_delta: &mut (dyn FnMut(Delta<'_>) + Send),
    ) -> Result<Reply, Fault> {
        let client =
            self.client.get_or_try_init(|| async { crate::web::builder().build() }).await.map_err(Fault::Client)?;
        let sending = timeout(request.timeout, prepare(client, request)?.send());
        let response = sending.await.map_err(|_| Fault::Silence)?.map_err(Fault::Unreachable)?;
        let is_stream = response
            .headers()
            .get(CONTENT_TYPE)
            .is_none_or(|kind| kind.as_bytes().starts_with(EVENT_STREAM.as_bytes()));
        if !response.status().is_success() || !is_stream {
            return Err(Fault::from_response(response, request.timeout).await);
        }
        let mut draft = Draft::new(request, on_delta);
        read_stream(request, response, &mut draft).await?;
        draft.finish()
    }
}

impl Request<'_> {
    /// The key, less the line ending that a key read from a file tends to have.
    fn secret(&self) -> Option<&str> {
        self.key.map(|key| key.expose().trim()).filter(|key| !key.is_empty())
    }

    /// The base URL with `segments` added to its path.
    fn url(&self, segments: &[&str]) -> Result<Url, Fault> {
        let mut url = Url::parse(self.base_url).map_err(|_| Fault::BaseUrl)?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(Fault::BaseUrl);
        }
        url.path_segments_mut().map_err(|()| Fault::BaseUrl)?.pop_if_empty().extend(segments);
        Ok(url)
    }
}

fn prepare(client: &Client, request: &Request<'_>) -> Result<RequestBuilder, Fault> {
    let provider = request.model.provider;
    if let Some(tool) = request.builtin_tools.first().filter(|_| provider != Provider::Google) {
        return Err(Fault::Unsupported(format!("the built-in tool {tool:?} needs a google model")));
    }
    let (mut http, mut body, key_header, scheme) = match provider {
        Provider::Google => (client.post(google::url(request)?), google::body(request)?, "x-goog-api-key", ""),
        Provider::Anthropic => {
            let http = client.post(request.url(&["v1", "messages"])?).header("anthropic-version", anthropic::VERSION);
            (http, anthropic::body(request), "x-api-key", "")
        }
        Provider::OpenAi => {
            (client.post(request.url(&["chat", "completions"])?), openai::body(request), "authorization", "Bearer ")
        }
    };
    if let Some(key) = request.secret() {
        let mut value = HeaderValue::try_from(format!("{scheme}{key}")).map_err(|_| Fault::Key)?;
        value.set_sensitive(true);
        http = http.header(key_header, value);
    }
    merge(&mut body, request.parameters);
    Ok(http.header(ACCEPT, EVENT_STREAM).json(&body))
}

fn merge(body: &mut Value, parameters: &Map<String, Value>) {
    for (name, value) in parameters {
        match (&mut body[name], value) {
            (old @ Value::Object(_), Value::Object(new)) => merge(old, new),
            (old, new) => *old = new.clone(),
        }
    }
}

async fn read_stream(request: &Request<'_>, mut response: Response, draft: &mut Draft<'_>) -> Result<(), Fault> {
    let mut decoder = SseDecoder::with_limit(MAX_EVENT_BYTES);
    let mut anthropic = anthropic::Reader::default();
    let mut openai = openai::Reader::default();
    loop {
        let chunk = timeout(request.timeout, response.chunk()).await.map_err(|_| Fault::Silence)?;
        let Some(mut chunk) = chunk.map_err(|_| Fault::Cut)? else { return Ok(()) };
        while let Some(event) = decoder.next(&mut chunk) {
            let SseEvent::Message(event) = event.map_err(|_| Fault::TooLarge)? else { continue };
            let flow = match (request.model.provider, event.data.trim()) {
                (_, "") => continue,
                (Provider::OpenAi, openai::DONE) => ControlFlow::Break(()),
                (Provider::OpenAi, data) => openai.read(&parse_event(data)?, draft).map(ControlFlow::Continue)?,
                (Provider::Google, data) => google::read(&parse_event(data)?, draft).map(ControlFlow::Continue)?,
                (Provider::Anthropic, data) => anthropic.read(&parse_event(data)?, draft)?,
            };
            if flow.is_break() {
                draft.complete = true;
                return Ok(());
            }
        }
    }
}

/// All three providers report a failure in mid-stream as an event with an `error`.
fn parse_event(data: &str) -> Result<Value, Fault> {
    let event: Value = serde_json::from_str(data).map_err(|_| Fault::Malformed(data.into()))?;
    if event["error"].is_null() { Ok(event) } else { Err(Fault::InStream(event)) }
}

/// The string in a field that may be absent or null.
pub(crate) fn text_of(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The items of a list that may be absent or null.
pub(crate) fn items_of(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The sum of those of the `fields` of `usage` that are present.
fn count_tokens(usage: &Value, fields: &[&str]) -> u64 {
    fields.iter().filter_map(|field| usage[field].as_u64()).fold(0, u64::saturating_add)
}
