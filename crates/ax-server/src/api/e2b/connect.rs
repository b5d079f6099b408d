//! The Connect protocol with JSON, in which E2B's SDKs call `envd`.

use std::convert::Infallible;
use std::time::Duration;

use ax_proto::v1::MAX_FRAME_BYTES;
use axum::body::{Body, BodyDataStream};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, Bytes, BytesMut};
use futures::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use tonic::{Code, Status};

use super::{Result, parse};
use crate::error::{ApiError, invalid};
use crate::replies::{self, Outbox};
use crate::wire::e2b::{Failure, header};
use crate::wire::{PREFIX, message_length};

const END_OF_STREAM: u8 = 2;
/// Proxies close a stream that is silent for a minute.
const KEEP_ALIVE: Duration = Duration::from_secs(25);

/// A field of bytes, which is base64 in JSON.
pub(super) struct Base64(pub(super) Vec<u8>);

impl<'de> Deserialize<'de> for Base64 {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map(Self).map_err(serde::de::Error::custom)
    }
}

fn describe(code: Code, message: &str) -> Value {
    let code = match code {
        Code::InvalidArgument | Code::OutOfRange => "invalid_argument",
        Code::DeadlineExceeded => "deadline_exceeded",
        Code::NotFound => "not_found",
        Code::AlreadyExists => "already_exists",
        Code::PermissionDenied => "permission_denied",
        Code::ResourceExhausted => "resource_exhausted",
        Code::FailedPrecondition => "failed_precondition",
        Code::Aborted => "aborted",
        Code::Unimplemented => "unimplemented",
        Code::Unavailable => "unavailable",
        Code::Unauthenticated => "unauthenticated",
        _ => "internal",
    };
    json!({"code": code, "message": message})
}

/// The time after which the client gives up on the call.
pub(super) fn timeout(headers: &HeaderMap) -> Option<Duration> {
    header(headers, "connect-timeout-ms")?.parse().ok().filter(|count| *count > 0).map(Duration::from_millis)
}

/// The one message of a call without streams.
pub(super) async fn message<T: DeserializeOwned>(body: Body) -> Result<T> {
    let read = axum::body::to_bytes(body, MAX_FRAME_BYTES).await;
    parse(&read.map_err(|error| invalid(format!("the request broke off, or is over 16 MiB: {error}")))?)
}

pub(super) fn unary(answer: Result<Value>) -> Response {
    let (status, body) = match answer {
        Ok(message) => (StatusCode::OK, message),
        Err(Failure { status, code, message }) => (status, describe(code, &message)),
    };
    (status, [(CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

/// The messages of a call that streams in either direction.
pub(super) struct Messages {
    rest: BodyDataStream,
    read: BytesMut,
}

impl Messages {
    pub(super) fn new(body: Body) -> Self {
        Self { rest: body.into_data_stream(), read: BytesMut::new() }
    }

    pub(super) async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(length) = message_length(&self.read)?.filter(|length| self.read.len() >= PREFIX + length) {
                self.read.advance(PREFIX);
                return parse(&self.read.split_to(length)).map(Some);
            }
            match self.rest.try_next().await {
                Ok(Some(bytes)) => self.read.extend_from_slice(&bytes),
                Ok(None) if self.read.is_empty() => return Ok(None),
                _ => return Err(invalid("the request broke off").into()),
            }
        }
    }

    /// The message of a call in which only the server streams. It must be read before the response begins, at which
    /// Python's SDK stops sending.
    pub(super) async fn only<T: DeserializeOwned>(body: Body) -> Result<T> {
        let mut messages = Self::new(body);
        match (messages.next().await?, messages.next::<Value>().await?) {
            (Some(message), None) => Ok(message),
            _ => Err(invalid("this call takes one message").into()),
        }
    }
}

fn frame(flags: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    let length = u32::try_from(text.len()).unwrap_or(u32::MAX);
    [&[flags][..], &length.to_be_bytes(), text.as_bytes()].concat().into()
}

/// Streams what `produce` sends, and then how it ended. After the first message, silences are filled with `keep_alive`.
pub(super) fn streamed<F>(keep_alive: Value, produce: impl FnOnce(Outbox<Value>) -> F) -> Response
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let replies = replies::stream(|outbox| {
        let producing = produce(outbox);
        async { producing.await.map_err(|Failure { code, message, .. }| ApiError { code, message }) }
    });
    let keep_alive = frame(0, &keep_alive);
    let frames = stream::unfold(Some((replies, Duration::MAX)), move |state| {
        let keep_alive = keep_alive.clone();
        async move {
            let (mut replies, patience) = state?;
            let end = |status: Status| json!({"error": describe(status.code(), status.message())});
            Some(match tokio::time::timeout(patience, replies.next()).await {
                Err(_) => (keep_alive, Some((replies, KEEP_ALIVE))),
                Ok(Some(Ok(message))) => (frame(0, &message), Some((replies, KEEP_ALIVE))),
                Ok(Some(Err(status))) => (frame(END_OF_STREAM, &end(status)), None),
                Ok(None) => (frame(END_OF_STREAM, &json!({})), None),
            })
        }
    });
    ([(CONTENT_TYPE, "application/connect+json")], Body::from_stream(frames.map(Ok::<_, Infallible>))).into_response()
}

/// Does `work` for at most `limit`. Not every SDK keeps the time itself.
pub(super) async fn within(limit: Option<Duration>, work: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::time::timeout(limit.unwrap_or(Duration::MAX), work).await.unwrap_or_else(|_| Err(timed_out("the call")))
}

pub(super) fn timed_out(what: &str) -> Failure {
    ApiError { code: Code::DeadlineExceeded, message: format!("{what} has reached its timeout") }.into()
}
