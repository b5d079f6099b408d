//! One streaming call to a model: Gemini, Anthropic, OpenAI, or any server that speaks one of their APIs.
//!
//! The wire formats are written here, not taken from the genai crate. That crate ends a cut Gemini
//! stream as if it were whole, gathers the signatures of text apart from the parts that they sign, and buffers
//! events and error bodies without a limit.

mod anthropic;
mod chat;
mod diagnosis;
mod draft;
mod failure;
mod google;
mod history;
mod listing;
pub(crate) mod redact;
mod responses;
#[cfg(test)]
mod tests;

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use ax_core::bill::{Bill, Meter};
use ax_core::endpoint::{self, Access, Api};
use ax_core::event::ModelSource;
use ax_core::message::{MAX_MESSAGE_BYTES, Message};
use ax_core::model::{ModelName, Provider};
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, Response, Url};
use serde_json::{Map, Value};
use sse_core::{SseDecoder, SseEvent};
use tokio::sync::OnceCell;
use tokio::time::timeout;

pub use self::diagnosis::{is_out_of_credit, wait_after};
use self::draft::Draft;
pub use self::failure::Failure;
use self::failure::Fault;

const EVENT_STREAM: &str = "text/event-stream";
/// A Model's parameters add to these lists and do not replace them, because ax needs its own items in them.
const EXTENDED_LISTS: [&str; 2] = ["tools", "include"];
const MAX_EVENT_BYTES: NonZeroUsize = NonZeroUsize::new(MAX_MESSAGE_BYTES).expect("the limit is not zero");

#[derive(Debug, Clone, Copy)]
pub struct Request<'a> {
    pub model: &'a ModelName,
    /// The base URL as the provider's SDK takes it: OpenAI's includes `/v1`, and the others have no version.
    pub base_url: &'a str,
    /// Which of OpenAI's APIs to use. If this is `None`, the base URL decides.
    pub api: Option<Api>,
    pub access: &'a Access,
    /// The Model that these settings came from, which errors then point to.
    pub source: Option<&'a ModelSource>,
    /// The system prompt, which may be empty.
    pub system: &'a str,
    /// The history, from any mix of providers and agents.
    pub messages: &'a [Message],
    /// Whether later requests will start as this one does, so that it is worth caching.
    pub is_continued: bool,
    pub tools: &'a [Tool],
    /// Tools that the provider runs itself. Only Gemini has them.
    pub builtin_tools: &'a [String],
    pub temperature: Option<f64>,
    pub max_tokens: Option<u32>,
    /// Extra fields, which are merged into the body last: objects key by key, and `tools` and `include` item by item.
    /// Any other value replaces what was there.
    pub parameters: &'a Map<String, Value>,
    /// How long the server may stay silent, before or within the stream.
    pub timeout: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Tool {
    pub name: String,
    pub description: String,
    /// The JSON Schema of the tool's arguments.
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
    /// The reply's parts in the model's order, or none if it had nothing to say. Each call's id is unique, also within
    /// the history.
    pub messages: Vec<Message>,
    pub bill: Bill,
    /// Whether the model stopped at the output limit.
    pub truncated: bool,
    /// Whether the provider paused while running its own tools. It continues when it is sent this reply.
    pub paused: bool,
}

/// Calls models. Clones share their connections.
#[derive(Debug, Clone, Default)]
pub struct Models {
    /// The first call builds the client, because loading the system's certificates is slow.
    client: Arc<OnceCell<Client>>,
}

impl Models {
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls the model once, without retries. Dropping the future cancels the call.
    pub async fn call(
        &self,
        request: Request<'_>,
        mut on_delta: impl FnMut(Delta<'_>) + Send,
    ) -> Result<Reply, Failure> {
        let mut meter = Meter::default();
        let building = self.client.get_or_try_init(|| async { crate::web::builder().build() });
        let client = building.await.map_err(|error| Fault::Client(error).into_failure(&request, Bill::default()))?;
        let fault = match attempt(client, &request, &mut meter, &mut on_delta).await {
            Ok(reply) => return Ok(reply),
            Err(fault) => fault,
        };
        let is_gone = fault.is_about_a_missing_model(&request);
        let mut failure = fault.into_failure(&request, meter.bill());
        if is_gone && let Some(names) = listing::other_models(client, &request).await {
            failure.message += &format!("; the provider lists {names}");
        }
        Err(failure)
    }
}

async fn attempt(
    client: &Client,
    request: &Request<'_>,
    meter: &mut Meter,
    on_delta: &mut (dyn FnMut(Delta<'_>) + Send),
) -> Result<Reply, Fault> {
    if let Some(tool) = request.builtin_tools.first().filter(|_| request.model.provider != Provider::Google) {
        return Err(Fault::Unsupported(format!("the built-in tool {tool:?} needs a google model")));
    }
    if let Some((key, why)) = endpoint::reserved_parameter(request.parameters) {
        return Err(Fault::Unsupported(format!("the Model's spec.parameters.{key}: {why}")));
    }
    let (Prepared { target, mut body, scope }, reader) = match request.model.provider {
        Provider::Google => (google::prepare(request)?, Reader::Google),
        Provider::Anthropic => (anthropic::prepare(request), Reader::Anthropic(Default::default())),
        Provider::OpenAi => match request.api.unwrap_or_else(|| Api::usual_at(request.base_url)) {
            Api::Responses => (responses::prepare(request), Reader::Responses(Default::default())),
            Api::Chat => (chat::prepare(request), Reader::Chat(Default::default())),
        },
    };
    merge(&mut body, request.parameters);
    let mut response = open_stream(client, request, &target, &body).await;
    if let (Reader::Chat(_), Err(fault)) = (&reader, &response)
        && fault.mentions(chat::REASONING_FIELD)
        && chat::add_empty_reasoning(&mut body)
    {
        response = open_stream(client, request, &target, &body).await;
    }
    let mut draft = Draft::new(request, scope, on_delta);
    read_stream(request, response?, reader, meter, &mut draft).await?;
    draft.finish(meter.bill())
}

/// A request in one provider's format.
struct Prepared {
    /// The path and the query below the base URL.
    target: String,
    body: Value,
    /// The scope of the signatures in the reply. See [`ax_core::message::Signature::scope`].
    scope: String,
}

impl Request<'_> {
    fn url(&self, target: &str) -> Result<Url, Fault> {
        let base = Url::parse(self.base_url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        Ok(endpoint::join(&base.ok_or(Fault::BaseUrl)?, target))
    }

    fn headers(&self) -> Result<HeaderMap, Fault> {
        let mut headers = HeaderMap::new();
        if self.model.provider == Provider::Anthropic {
            headers.insert("anthropic-version", HeaderValue::from_static(anthropic::VERSION));
        }
        for (name, value) in self.access.headers(self.model.provider) {
            let mut value = HeaderValue::try_from(value).map_err(|_| Fault::Key)?;
            value.set_sensitive(true);
            headers.insert(HeaderName::try_from(name).map_err(|_| Fault::Key)?, value);
        }
        Ok(headers)
    }

    /// Returns the scope for reasoning that can be sent back only to this model, at this server and through this API.
    fn scope_of_server(&self, api: &str) -> String {
        short_digest(blake3::Hasher::new().update(format!("{api} {} {}", self.base_url, self.model).as_bytes()))
    }
}

fn short_digest(hasher: &blake3::Hasher) -> String {
    hasher.finalize().to_hex()[..16].into()
}

async fn open_stream(client: &Client, request: &Request<'_>, target: &str, body: &Value) -> Result<Response, Fault> {
    let http = client.post(request.url(target)?).header(ACCEPT, EVENT_STREAM).headers(request.headers()?).json(body);
    let sent = timeout(request.timeout, http.send()).await.map_err(|_| Fault::Silence)?;
    let response = sent.map_err(Fault::Unreachable)?;
    let is_stream =
        response.headers().get(CONTENT_TYPE).is_none_or(|kind| kind.as_bytes().starts_with(EVENT_STREAM.as_bytes()));
    if !response.status().is_success() || !is_stream {
        return Err(Fault::from_response(response, request.timeout).await);
    }
    Ok(response)
}

fn merge(body: &mut Value, parameters: &Map<String, Value>) {
    for (name, value) in parameters {
        match (&mut body[name], value) {
            (old @ Value::Object(_), Value::Object(new)) => merge(old, new),
            (Value::Array(old), Value::Array(new)) if EXTENDED_LISTS.contains(&name.as_str()) => {
                old.retain(|item| !new.contains(item));
                old.extend_from_slice(new);
            }
            (old, new) => *old = new.clone(),
        }
    }
}

enum Reader {
    Google,
    Anthropic(anthropic::Reader),
    Responses(responses::Reader),
    Chat(chat::Reader),
}

impl Reader {
    /// Applies one event to the draft, and returns `Break` at the event that ends the reply.
    fn read(&mut self, data: &str, meter: &mut Meter, draft: &mut Draft<'_>) -> Result<ControlFlow<()>, Fault> {
        if data == chat::DONE && matches!(self, Self::Chat(_)) {
            return Ok(ControlFlow::Break(()));
        }
        let event: Value = serde_json::from_str(data).map_err(|_| Fault::Malformed(data.into()))?;
        meter.note(&event);
        if !event["error"].is_null() {
            return Err(Fault::InStream(event));
        }
        match self {
            Self::Google => google::read(&event, draft).map(ControlFlow::Continue),
            Self::Anthropic(reader) => reader.read(&event, draft),
            Self::Responses(reader) => reader.read(&event, draft),
            Self::Chat(reader) => reader.read(&event, draft).map(ControlFlow::Continue),
        }
    }
}

async fn read_stream(
    request: &Request<'_>,
    mut response: Response,
    mut reader: Reader,
    meter: &mut Meter,
    draft: &mut Draft<'_>,
) -> Result<(), Fault> {
    let mut decoder = SseDecoder::with_limit(MAX_EVENT_BYTES);
    'stream: loop {
        let chunk = timeout(request.timeout, response.chunk()).await.map_err(|_| Fault::Silence)?;
        let Some(mut chunk) = chunk.map_err(|_| Fault::Cut)? else { break };
        while let Some(event) = decoder.next(&mut chunk) {
            let SseEvent::Message(event) = event.map_err(|_| Fault::TooLarge)? else { continue };
            let data = event.data.trim();
            if !data.is_empty() && reader.read(data, meter, draft)?.is_break() {
                draft.complete = true;
                break 'stream;
            }
        }
    }
    match reader {
        Reader::Chat(reader) => reader.finish(draft),
        _ => Ok(()),
    }
}

/// Returns the string in `value`, or an empty one if the field is absent or null.
pub(crate) fn text_of(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Returns the items in `value`, or none if the field is absent or null.
pub(crate) fn items_of(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
