//! Calls to all three providers, against the scripted server.

mod failures;
mod histories;
mod requests;
mod streams;

use std::sync::LazyLock;
use std::time::Duration;

use ax_core::message::{Content, MODEL, Message, ToolCall, ToolResult, USER};
use ax_core::model::{Key, ModelName, Provider};
use ax_scripted::{Answer, KEY, ModelServer, Seen};
use serde_json::{Map, Value, json};

use super::{Delta, Failure, Models, Reply, Request};

/// Shared, to load the certificates once. Each server has its own port, so no connection crosses runtimes.
static MODELS: LazyLock<Models> = LazyLock::new(Models::new);

/// A server, and what a request to it borrows.
struct Fixture {
    server: ModelServer,
    model: ModelName,
    base_url: String,
    key: Key,
    messages: Vec<Message>,
    parameters: Map<String, Value>,
}

impl Fixture {
    /// The server gives `answer` to every request.
    fn new(provider: Provider, answer: Answer) -> Self {
        let server = ModelServer::start(move |_| answer.clone());
        Self {
            model: ModelName { provider, name: "m".into() },
            base_url: server.base_url(provider),
            server,
            key: Key::new(KEY),
            messages: vec![user("Hello")],
            parameters: Map::new(),
        }
    }

    fn request(&self) -> Request<'_> {
        Request {
            model: &self.model,
            base_url: &self.base_url,
            key: Some(&self.key),
            system: "",
            messages: &self.messages,
            tools: &[],
            builtin_tools: &[],
            temperature: None,
            max_tokens: None,
            parameters: &self.parameters,
            timeout: Duration::from_secs(60),
        }
    }

    fn seen(&self) -> Seen {
        self.server.requests().pop().unwrap()
    }
}

async fn send(request: Request<'_>) -> Result<Reply, Failure> {
    MODELS.call(request, |_| {}).await
}

async fn outcome(provider: Provider, answer: Answer) -> Result<Reply, Failure> {
    send(Fixture::new(provider, answer).request()).await
}

/// The request that `provider` gets, and accepts, for a history.
async fn sent(provider: Provider, messages: &[Message]) -> Seen {
    let fixture = Fixture::new(provider, Answer::text("Fine"));
    send(Request { messages, ..fixture.request() }).await.unwrap();
    fixture.seen()
}

/// The reply, then its streamed text and its streamed thoughts.
async fn streamed(provider: Provider, answer: Answer) -> (Reply, String, String) {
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
