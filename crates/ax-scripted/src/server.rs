//! The HTTP server, on a thread and a runtime of its own.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderName, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::serve::ListenerExt;
use futures::{StreamExt, stream};
use serde_json::Value;
use tokio::sync::oneshot;

use crate::answer::Action;
use crate::anthropic::Anthropic;
use crate::google::Google;
use crate::google::interactions::Interactions;
use crate::openai::OpenAi;
use crate::responses::Responses;
use crate::wire::{Api, Ending};
use crate::{Answer, Hold, Provider, Seen, whole};

/// The key in [`ModelServer::env`]. The server accepts any other key too.
pub const KEY: &str = "scripted-key-7f3a9c1e";

/// The scripted model server. Dropping it stops it, and closes its connections.
pub struct ModelServer {
    address: SocketAddr,
    shared: Arc<Shared>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

type Script = Box<dyn FnMut(&Seen) -> Answer + Send>;

struct Shared {
    script: Mutex<Script>,
    requests: Mutex<Vec<Seen>>,
    calls: AtomicU64,
}

enum Frame {
    Events(String),
    Hold(Hold),
    Reset,
}

impl ModelServer {
    /// Starts a server that calls `script` for each request. `script` must not block: use [`Answer::hold`] to wait.
    pub fn start(script: impl FnMut(&Seen) -> Answer + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        listener.set_nonblocking(true).expect("a non-blocking listener");
        let address = listener.local_addr().expect("the listener's address");
        let script: Mutex<Script> = Mutex::new(Box::new(script));
        let shared = Arc::new(Shared { script, requests: Mutex::default(), calls: AtomicU64::default() });
        let route = |provider| post(move |state, uri, headers, body| respond(provider, state, uri, headers, body));
        let router = Router::new()
            .route("/v1beta/models/{method}", route(Provider::Google))
            .route("/v1/models/{method}", route(Provider::Google))
            .route("/v1/messages", route(Provider::Anthropic))
            .route("/v1/chat/completions", route(Provider::OpenAi))
            .route("/v1/responses", route(Provider::OpenAi))
            .route("/v1beta/interactions", route(Provider::Google))
            .route("/v1/interactions", route(Provider::Google))
            // These are the paths of Vertex AI, Bedrock and Azure.
            .route("/v1/publishers/google/models/{method}", route(Provider::Google))
            .route("/anthropic/v1/messages", route(Provider::Anthropic))
            .route("/openai/deployments/{name}/chat/completions", route(Provider::OpenAi))
            .route("/openai/v1/chat/completions", route(Provider::OpenAi))
            .route("/openai/v1/responses", route(Provider::OpenAi))
            .fallback(async |uri: Uri| unscripted(&uri).unwrap_or_else(|| StatusCode::NOT_FOUND.into_response()))
            .layer(DefaultBodyLimit::disable())
            .with_state(shared.clone());
        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
            runtime.block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).expect("a listener");
                let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
                tokio::spawn(axum::serve(listener, router).into_future());
                let _ = stopped.await;
            });
        });
        Self { address, shared, running: Some((stop, thread)) }
    }

    /// Starts a server that gives the answers in order, and HTTP 400 after the last.
    pub fn script(answers: Vec<Answer>) -> Self {
        let mut answers = answers.into_iter();
        Self::start(move |_| answers.next().unwrap_or_else(|| Answer::error(400, "the script has no more answers")))
    }

    /// Returns the base URL in the form that the provider's SDK takes.
    pub fn base_url(&self, provider: Provider) -> String {
        self.url(if provider == Provider::OpenAi { "/v1" } else { "" })
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// Returns the environment variables that point a client of `provider` at this server.
    pub fn env(&self, provider: Provider) -> [(&'static str, String); 2] {
        [(provider.base_url_variable(), self.base_url(provider)), (provider.key_variables()[0], KEY.into())]
    }

    /// Returns every request so far, including those that were refused or are held.
    pub fn requests(&self) -> Vec<Seen> {
        self.shared.requests.lock().expect("no holder of the lock panics").clone()
    }
}

impl Drop for ModelServer {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// Answers a request for a token count or a model list. These bypass the script, and are not recorded.
fn unscripted(uri: &Uri) -> Option<Response> {
    whole::unscripted_answer(uri.path())
        .map(|answer| ([(CONTENT_TYPE, "application/json")], answer.to_string()).into_response())
}

async fn respond(
    provider: Provider,
    State(shared): State<Arc<Shared>>,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    if let Some(response) = unscripted(&uri) {
        return response;
    }
    let mut api: Box<dyn Api + Send> = match provider {
        Provider::Google if uri.path().ends_with("/interactions") => Box::new(Interactions::default()),
        Provider::Google => Box::new(Google::default()),
        Provider::Anthropic => Box::new(Anthropic::default()),
        Provider::OpenAi if uri.path().ends_with("/responses") => Box::new(Responses::default()),
        Provider::OpenAi => Box::new(OpenAi::default()),
    };
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    let mut seen = Seen::new(provider, uri, headers, body.clone());
    let rejection = api.inspect(&body, &mut seen).err();
    seen.rejection = rejection.as_ref().map(|rejection| rejection.message.clone());
    shared.requests.lock().expect("no holder of the lock panics").push(seen.clone());
    let answer = match rejection {
        Some(rejection) => Answer::error(rejection.status, rejection.message),
        None => shared.script.lock().expect("the script panicked")(&seen),
    };

    let mut actions = answer.actions.as_slice();
    while let [Action::Hold(hold), rest @ ..] = actions {
        hold.pass().await;
        actions = rest;
    }
    let streams = body["stream"] == true || seen.uri.path().ends_with(":streamGenerateContent");
    let (status, body) = match actions.first() {
        Some(Action::Error { status, message }) => (*status, api.error_body(*status, message).to_string().into()),
        Some(Action::Raw { status, body }) => (*status, body.clone().into()),
        _ if !streams => (200, whole::answer(&seen, actions).to_string().into()),
        _ => (200, play(frames(&mut *api, &seen, actions, &shared.calls))),
    };
    let content_type = if status == 200 && streams { "text/event-stream" } else { "application/json" };
    let status = StatusCode::from_u16(status).expect("an HTTP status");
    let mut response = (status, [(CONTENT_TYPE, content_type)], body).into_response();
    for (name, value) in answer.headers {
        let name = HeaderName::try_from(name).expect("a header's name");
        response.headers_mut().insert(name, value.try_into().expect("a header's value"));
    }
    if response.headers().get(CONTENT_ENCODING).is_some_and(|encoding| encoding == "gzip") {
        response = response.map(gzipped);
    }
    response
}

/// Compresses `body`. Each frame is flushed, as a real server does when it compresses a stream.
fn gzipped(body: Body) -> Body {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    Body::from_stream(body.into_data_stream().map(Some).chain(stream::iter([None])).map(move |frame| {
        match frame {
            Some(data) => encoder.write_all(&data.map_err(io::Error::other)?).and_then(|()| encoder.flush()),
            None => encoder.try_finish(),
        }
        .map(|()| std::mem::take(encoder.get_mut()))
    }))
}

fn frames(api: &mut dyn Api, seen: &Seen, actions: &[Action], calls: &AtomicU64) -> Vec<Frame> {
    let mut frames = vec![Frame::Events(api.start(seen))];
    for action in actions {
        let (frame, is_last) = match action {
            Action::Text(text) => (Frame::Events(api.text(text)), false),
            Action::Thought(text) => (Frame::Events(api.thought(text)), false),
            Action::RedactedThought => (Frame::Events(api.redacted_thought()), false),
            Action::Call { name, arguments } => {
                (Frame::Events(api.call(calls.fetch_add(1, Ordering::Relaxed), name, arguments)), false)
            }
            Action::Hold(hold) => (Frame::Hold(hold.clone()), false),
            Action::Error { status, message } => (Frame::Events(api.error(*status, message)), true),
            Action::Raw { body, .. } => (Frame::Events(body.clone()), true),
            Action::Truncated => (Frame::Events(api.finish(Ending::Truncated)), true),
            Action::Refusal => (Frame::Events(api.finish(Ending::Refusal)), true),
            Action::Reset => (Frame::Reset, true),
            Action::Cut => return frames,
        };
        frames.push(frame);
        if is_last {
            return frames;
        }
    }
    frames.push(Frame::Events(api.finish(Ending::Normal)));
    frames
}

fn play(frames: Vec<Frame>) -> Body {
    Body::from_stream(stream::iter(frames).then(|frame| async move {
        // Yielding lets the connection write out the previous frame.
        tokio::task::yield_now().await;
        match frame {
            Frame::Events(events) => Ok(events),
            Frame::Hold(hold) => {
                hold.pass().await;
                Ok(String::new())
            }
            Frame::Reset => Err(io::Error::from(io::ErrorKind::ConnectionReset)),
        }
    }))
}
