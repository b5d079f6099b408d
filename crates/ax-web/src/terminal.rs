//! Connects a terminal in a page to a `Shell` call on a throwaway copy of a run's past files.
//!
//! This is a WebSocket, because a browser cannot stream a request, and because open terminals must not use up the six
//! ordinary connections that it allows to a host. Binary messages are the terminal's bytes. Text messages are JSON: an
//! [`Opening`] and then [`Notice`]s from the page, and `taken`, `exitCode` or `error` from this side.

use std::num::NonZeroU64;
use std::time::Duration;

use ax_proto::v1::attach_request::Request as Input;
use ax_proto::v1::ax_client::AxClient;
use ax_proto::v1::shell_reply::Reply;
use ax_proto::v1::shell_request::{Open, Request};
use ax_proto::v1::{AttachRequest, Ref, SHELL_WINDOW, ShellReply, ShellRequest, Terminal};
use axum::extract::State;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::response::Response;
use futures::stream::{self, BoxStream, SplitSink, SplitStream};
use futures::{SinkExt, StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{interval, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use crate::bridge::{Backend, failure};

const LARGEST_MESSAGE: usize = 64 << 10;
/// How long a page has to send its opening, and to read the last message.
const HANDSHAKE: Duration = Duration::from_secs(10);
const PING_EVERY: Duration = Duration::from_secs(20);
/// A browser that has answered no ping for this long is gone, though its connection may still look open.
const LONGEST_SILENCE: Duration = Duration::from_secs(70);
/// How many pieces of output a page may have yet to show. A command that prints faster is held back.
const OUTPUT_WINDOW: usize = 16;

/// The page's first message. It has the token, because a browser sets no header on a WebSocket, and logs keep URLs.
#[derive(Deserialize)]
struct Opening {
    token: Option<String>,
    run: Run,
    /// Zero would mean the run's own sandbox.
    at: NonZeroU64,
    size: Size,
}

#[derive(Deserialize)]
struct Run {
    atespace: String,
    kind: String,
    name: String,
    #[serde(default)]
    uid: String,
}

#[derive(Deserialize)]
struct Size {
    rows: u32,
    cols: u32,
}

impl From<Size> for Terminal {
    fn from(Size { rows, cols }: Size) -> Self {
        Self { rows, cols }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Notice {
    /// The page has shown one piece of output.
    Shown,
    Resize(Size),
}

pub(crate) async fn open<B: Backend>(State(backend): State<B>, upgrade: WebSocketUpgrade, request: Parts) -> Response {
    let upgrade = upgrade.max_message_size(LARGEST_MESSAGE).max_frame_size(LARGEST_MESSAGE);
    upgrade.on_upgrade(move |socket| serve(backend, request, socket))
}

async fn serve<B: Backend>(backend: B, request: Parts, socket: WebSocket) {
    let (mut to_page, mut from_page) = socket.split();
    let last = match relay(backend, request, &mut to_page, &mut from_page).await {
        Ok(code) => json!({"exitCode": code}),
        Err(status) => json!({"error": failure(&status)}),
    };
    // Closing a socket that has unread input resets it, and the page could then lose the last message.
    let closing = async {
        if to_page.send(text(&last)).await.is_ok() && to_page.send(Message::Close(None)).await.is_ok() {
            while let Some(Ok(_)) = from_page.next().await {}
        }
    };
    let _ = timeout(HANDSHAKE, closing).await;
}

/// Returns the shell's exit code. The call is dropped on any return, which makes the server discard the copy.
async fn relay<B: Backend>(
    backend: B,
    mut request: Parts,
    to_page: &mut SplitSink<WebSocket, Message>,
    from_page: &mut SplitStream<WebSocket>,
) -> Result<i32, Status> {
    let Message::Text(opening) = receive(from_page, HANDSHAKE).await? else {
        return Err(Status::invalid_argument("the first message must say which terminal to open"));
    };
    let Opening { token, run: Run { atespace, kind, name, uid }, at, size } = parse(opening.as_str())?;
    if let Some(token) = token {
        let header = format!("Bearer {token}").parse().map_err(|_| Status::unauthenticated("the token is not valid"));
        request.headers.insert(AUTHORIZATION, header?);
    }
    let (service, _) = backend.connect(&request).await?;
    let open = Open {
        run: Some(Ref { atespace, kind, name, uid }),
        at: at.get(),
        stdin: true,
        terminal: Some(size.into()),
        env: [("TERM".into(), "xterm-256color".into())].into(),
        ..Open::default()
    };
    let (inputs, queued) = mpsc::channel(2 * SHELL_WINDOW);
    let requests = stream::iter([Request::Open(open)]).chain(ReceiverStream::new(queued)).map(shell_request);
    let call = async move { AxClient::new(service).shell(requests).await.map(tonic::Response::into_inner) };
    let (replies, window) = (stream::once(call).try_flatten().boxed(), Semaphore::new(OUTPUT_WINDOW));
    tokio::select! {
        ended = show(replies, to_page, &window) => ended,
        ended = listen(from_page, inputs, &window) => ended,
    }
}

async fn show(
    mut replies: BoxStream<'static, Result<ShellReply, Status>>,
    to_page: &mut SplitSink<WebSocket, Message>,
    window: &Semaphore,
) -> Result<i32, Status> {
    let mut pings = interval(PING_EVERY);
    loop {
        let next = async { (window.acquire().await, replies.try_next().await) };
        let message = tokio::select! {
            _ = pings.tick() => Message::Ping(Vec::new().into()),
            (room, reply) = next => match reply?.and_then(|reply| reply.reply) {
                Some(Reply::Stdout(bytes) | Reply::Stderr(bytes)) => {
                    room.map_err(|_| gone())?.forget();
                    Message::Binary(bytes.into())
                }
                Some(Reply::StdinTaken(_)) => text(&json!({"taken": true})),
                Some(Reply::ExitCode(code)) => return Ok(code),
                None => return Err(Status::unavailable("the server ended the shell")),
            },
        };
        to_page.send(message).await.map_err(|_| gone())?;
    }
}

/// Only ever returns an error, when the page has gone or has sent nonsense.
async fn listen(
    from_page: &mut SplitStream<WebSocket>,
    inputs: mpsc::Sender<Request>,
    window: &Semaphore,
) -> Result<i32, Status> {
    loop {
        let input = match receive(from_page, LONGEST_SILENCE).await? {
            Message::Binary(bytes) => Input::Stdin(bytes.into()),
            Message::Text(notice) => match parse(notice.as_str())? {
                Notice::Resize(size) => Input::Resize(size.into()),
                Notice::Shown => {
                    window.add_permits(usize::from(window.available_permits() < OUTPUT_WINDOW));
                    continue;
                }
            },
            Message::Ping(_) | Message::Pong(_) => continue,
            Message::Close(_) => return Err(gone()),
        };
        // If the call has ended, its replies say why.
        let _ = inputs.send(Request::Input(AttachRequest { request: Some(input) })).await;
    }
}

async fn receive(from_page: &mut SplitStream<WebSocket>, patience: Duration) -> Result<Message, Status> {
    timeout(patience, from_page.next()).await.ok().flatten().and_then(Result::ok).ok_or_else(gone)
}

fn parse<T: serde::de::DeserializeOwned>(json: &str) -> Result<T, Status> {
    serde_json::from_str(json).map_err(|error| Status::invalid_argument(format!("the message is not valid: {error}")))
}

fn shell_request(request: Request) -> ShellRequest {
    ShellRequest { request: Some(request) }
}

fn text(json: &Value) -> Message {
    Message::Text(json.to_string().into())
}

fn gone() -> Status {
    Status::aborted("the page stopped answering")
}
