//! Tests of calls in each provider's API, against the scripted server.

mod failures;
mod histories;
mod reasoning;
mod requests;
mod streams;

use std::sync::LazyLock;
use std::time::Duration;

use ax_core::endpoint::{Access, Api};
use ax_core::message::{Content, MODEL, Message, ToolCall, ToolResult, USER};
use ax_core::model::{Key, ModelName, Provider};
use ax_scripted::{Answer, KEY, ModelServer, Seen};
use serde_json::{Map, Value, json};

use super::{Delta, Failure, Models, Reply, Request, Tool};

/// The tests share one client, so that certificates are loaded once. Each server has its own port, so no connection
/// crosses runtimes.
static MODELS: LazyLock<Models> = LazyLock::new(Models::new);

/// A provider, and which of its APIs to use.
#[derive(Debug, Clone, Copy, PartialEq)]
struct ProviderApi(Provider, Option<Api>);

const RESPONSES: ProviderApi = ProviderApi(Provider::OpenAi, Some(Api::Responses));
const APIS: [ProviderApi; 4] = [
    ProviderApi(Provider::Google, None),
    ProviderApi(Provider::Anthropic, None),
    ProviderApi(Provider::OpenAi, None),
    RESPONSES,
];

impl From<Provider> for ProviderApi {
    fn from(provider: Provider) -> Self {
        Self(provider, None)
    }
}

/// A scripted server, and the values that a request to it borrows.
struct Fixture {
    server: ModelServer,
    model: ModelName,
    base_url: String,
    api: Option<Api>,
    access: Access,
    tools: Vec<Tool>,
    messages: Vec<Message>,
    parameters: Map<String, Value>,
}

impl Fixture {
    /// Starts a server that gives `answer` to every request.
    fn new(provider: impl Into<ProviderApi>, answer: Answer) -> Self {
        Self::with_server(provider, ModelServer::start(move |_| answer.clone()))
    }

    fn with_server(provider: impl Into<ProviderApi>, server: ModelServer) -> Self {
        let ProviderApi(provider, api) = provider.into();
        Self {
            model: ModelName { provider, name: "m".into() },
            base_url: server.base_url(provider),
            server,
            api,
            access: key(KEY),
            tools: Vec::new(),
            messages: vec![user("Hello")],
            parameters: Map::new(),
        }
    }

    fn request(&self) -> Request<'_> {
        Request {
            model: &self.model,
            base_url: &self.base_url,
            api: self.api,
            access: &self.access,
            source: None,
            system: "",
            messages: &self.messages,
            is_continued: false,
            tools: &self.tools,
            builtin_tools: &[],
            temperature: None,
            max_tokens: None,
            parameters: &self.parameters,
            timeout: Duration::from_secs(60),
        }
    }

    /// Calls the model, and adds its reply and a result for each call to the history, as the log would give them back.
    async fn call_model(&mut self) -> Reply {
        let reply = send(Request { is_continued: true, ..self.request() }).await.unwrap();
        let results: Vec<_> = calls(&reply).iter().map(|call| result(&call.id, "done")).collect();
        let logged: Vec<Message> = serde_json::from_value(json!(reply.messages)).unwrap();
        self.messages.extend(logged.into_iter().chain(results));
        reply
    }

    fn seen(&self) -> Seen {
        self.server.requests().pop().unwrap()
    }
}

async fn send(request: Request<'_>) -> Result<Reply, Failure> {
    MODELS.call(request, |_| {}).await
}

async fn outcome(provider: impl Into<ProviderApi>, answer: Answer) -> Result<Reply, Failure> {
    send(Fixture::new(provider, answer).request()).await
}

/// Sends a history to `provider`, checks that it is accepted, and returns the request as the server saw it.
async fn sent(provider: impl Into<ProviderApi>, messages: &[Message]) -> Seen {
    let fixture = Fixture::new(provider, Answer::text("Fine"));
    send(Request { messages, ..fixture.request() }).await.unwrap();
    fixture.seen()
}

/// Returns the reply, its streamed text and its streamed thoughts.
async fn streamed(provider: impl Into<ProviderApi>, answer: Answer) -> (Reply, String, String) {
    let (fixture, mut text, mut thoughts) = (Fixture::new(provider, answer), String::new(), String::new());
    let reply = MODELS.call(fixture.request(), |delta| match delta {
        Delta::Text(piece) => text.push_str(piece),
        Delta::Thought(piece) => thoughts.push_str(piece),
    });
    (reply.await.unwrap(), text, thoughts)
}

fn events(events: &[Value]) -> Answer {
    Answer::raw(200, events.iter().map(|event| format!("data: {event}\n\n")).collect::<String>())
}

fn key(text: &str) -> Access {
    Access::with_key(Some(Key::new(text)))
}

fn bash() -> [Tool; 1] {
    [Tool { name: "bash".into(), description: "Runs".into(), parameters: json!({"type": "object"}) }]
}

fn user(text: &str) -> Message {
    Message::text(USER, text)
}

fn call(id: &str) -> Message {
    Message::new(MODEL, Content::ToolCall(ToolCall { id: id.into(), name: "bash".into(), arguments: json!({}) }))
}

fn result(id: &str, text: &str) -> Message {
    let result = ToolResult { call_id: id.into(), name: "bash".into(), response: json!({"result": text}) };
    Message::new(USER, Content::ToolResult(result))
}

fn calls(reply: &Reply) -> Vec<&ToolCall> {
    let calls = reply.messages.iter().filter_map(|message| match &message.content {
        Content::ToolCall(call) => Some(call),
        _ => None,
    });
    calls.collect()
}
