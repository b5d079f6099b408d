//! Relays one model call to the provider and back. The call runs in a task of its own, so a client that hangs up is
//! still charged, and a client that does not read blocks nothing.

use std::io;
use std::time::Duration;

use ax_core::replay::{ModelAnswer, Reply};
use bytes::Bytes;
use futures::channel::mpsc;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, SET_COOKIE, TRANSFER_ENCODING};
use http::request::Parts;
use http::{Response, StatusCode};
use http_body_util::{BodyExt, Either, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::reader::ResponseReader;
use super::upstream::{PooledConnection, Upstream};
use super::{CallResult, ModelHooks, Rejection, UsageRecorder};
use crate::encoding::{Decoder, MAX_DECODED};
use crate::headers;
use crate::hooks::BufferedResponse;

/// How long a provider may stay silent. A model can think for a long time before it sends anything.
const MAX_SILENCE: Duration = Duration::from_secs(3600);
/// How long to wait for the end of a response after its last event.
const AFTER_LAST_EVENT: Duration = Duration::from_millis(250);

/// The statuses with which providers say that they have too many calls, that they have failed, or that the account is
/// out of credit. Anthropic has 529 for all its users together, and 400 for an empty account.
const REFUSALS: [u16; 9] = [400, 402, 403, 429, 500, 502, 503, 504, 529];

/// A refusal has been read whole already.
type AnswerBody = Either<Incoming, Full<Bytes>>;

pub(super) struct Outgoing {
    pub(super) parts: Parts,
    /// The path and the query below the base URL.
    pub(super) target: String,
    pub(super) body: Bytes,
    pub(super) hides_usage: bool,
    pub(super) is_free: bool,
}

/// The state of a call. It is kept outside the future that makes the call, so that a cancelled call can still be
/// billed.
pub(super) struct CallState {
    /// Takes the response's head, or an error. It is `None` once the response has begun.
    client: Option<oneshot::Sender<CallResult>>,
    stream: Option<mpsc::UnboundedSender<io::Result<Frame<Bytes>>>>,
    /// The request's length in bytes. It is set once the request may have reached the provider, and so may cost money.
    billable: Option<usize>,
    head: Option<(StatusCode, Vec<(String, String)>)>,
    reader: ResponseReader,
}

impl CallState {
    pub(super) fn new(client: oneshot::Sender<CallResult>) -> Self {
        Self { client: Some(client), stream: None, billable: None, head: None, reader: ResponseReader::default() }
    }

    /// Sends the call, and sends it again for as long as the provider refuses it and `hooks` say to wait.
    async fn send(
        &mut self,
        upstream: &Upstream,
        outgoing: &Outgoing,
        hooks: &dyn ModelHooks,
        gone: &CancellationToken,
    ) -> io::Result<(PooledConnection, Response<AnswerBody>)> {
        let mut refusals = 0;
        loop {
            let mut connection = upstream.connect().await?;
            let request =
                upstream.request(&connection, outgoing.parts.clone(), &outgoing.target, outgoing.body.clone())?;
            self.billable = (!outgoing.is_free).then_some(outgoing.body.len());
            let response =
                timeout(MAX_SILENCE, connection.link.0.send_request(request)).await?.map_err(io::Error::other)?;
            self.billable = self.billable.filter(|_| response.status().is_success());
            if !REFUSALS.contains(&response.status().as_u16()) {
                hooks.passed().await;
                return Ok((connection, response.map(Either::Left)));
            }
            let (parts, body) = response.into_parts();
            let body = timeout(MAX_SILENCE, Limited::new(body, MAX_DECODED).collect()).await?;
            let (body, mut headers) = (body.map_err(io::Error::other)?.to_bytes(), parts.headers.clone());
            let plain = Decoder::take(&mut headers)?.push(body.clone())?;
            let refusal = BufferedResponse { status: parts.status, headers, body: plain };
            let Some(wait) = hooks.throttle(&refusal, refusals).await else {
                return Ok((connection, Response::from_parts(parts, Either::Right(Full::new(body)))));
            };
            upstream.keep(connection);
            let hung_up = || io::Error::other("the client hung up while the provider had too many calls");
            gone.run_until_cancelled(sleep(wait)).await.ok_or_else(hung_up)?;
            refusals += 1;
        }
    }

    pub(super) async fn make(
        &mut self,
        upstream: &Upstream,
        outgoing: Outgoing,
        hooks: &dyn ModelHooks,
        gone: &CancellationToken,
    ) -> io::Result<()> {
        let (connection, response) = self.send(upstream, &outgoing, hooks, gone).await?;
        let ((mut parts, body), hides_usage) = (response.into_parts(), outgoing.hides_usage);

        let decoder = Decoder::take(&mut parts.headers)?;
        headers::remove_hop_by_hop(&mut parts.headers, |_| false);
        upstream.redactor.headers(&mut parts.headers);
        // The length is removed so that the client cannot see the end of the response before the answer is logged.
        [CONTENT_LENGTH, TRANSFER_ENCODING, SET_COOKIE].into_iter().for_each(|name| drop(parts.headers.remove(name)));
        let kind = parts.headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
        self.reader = ResponseReader::new(kind.is_some_and(|kind| kind.starts_with("text/event-stream")), hides_usage);
        self.head =
            Some((parts.status, kind.map(|kind| (CONTENT_TYPE.to_string(), kind.into())).into_iter().collect()));

        let (stream, frames) = mpsc::unbounded();
        let mut response = Response::new(StreamBody::new(frames).boxed_unsync());
        (*response.status_mut(), *response.headers_mut(), self.stream) = (parts.status, parts.headers, Some(stream));
        self.client.take().map(|client| client.send(Ok(response)));
        if self.relay(upstream, body, decoder).await? {
            upstream.keep(connection);
        }
        Ok(())
    }

    /// Streams the body to the client. Returns whether the body was read to its end, so that the connection can be
    /// reused.
    async fn relay(&mut self, upstream: &Upstream, mut body: AnswerBody, mut decoder: Decoder) -> io::Result<bool> {
        let mut redactor = upstream.redactor.fresh();
        loop {
            let is_over = self.reader.is_over;
            let frame = match timeout(if is_over { AFTER_LAST_EVENT } else { MAX_SILENCE }, body.frame()).await {
                Err(_) | Ok(Some(Err(_))) if is_over => return Ok(false),
                frame => frame?.transpose().map_err(io::Error::other)?,
            };
            let data = frame.and_then(|frame| frame.into_data().ok());
            let last = data.is_none();
            let plain = data.map(|data| decoder.push(data)).transpose()?.unwrap_or_default();
            let passed = self.reader.push(&redactor.push(plain, last));
            self.pass(passed);
            if last {
                return Ok(true);
            } else if self.reader.size() > MAX_DECODED {
                return Err(io::Error::other("the answer is longer than 32 MiB"));
            }
        }
    }

    fn pass(&self, data: Bytes) {
        if let Some(stream) = self.stream.as_ref().filter(|_| !data.is_empty()) {
            // The client may be gone.
            let _ = stream.unbounded_send(Ok(Frame::data(data)));
        }
    }

    /// Has the answer logged, and only then sends the client the end of the response.
    pub(super) async fn settle(mut self, failure: Option<String>, record_usage: UsageRecorder) {
        let rest = self.reader.finish();
        let flaw = self.reader.flaw().filter(|_| self.billable.is_some());
        let error = failure.clone().or(flaw.map(Into::into)).unwrap_or_default();
        let counted = self.billable.map(|length| self.reader.bill(error.is_empty(), length));
        let (bill, estimated) = counted.unwrap_or_default();
        let reply =
            self.head.take().and_then(|(status, headers)| Reply::new(status.into(), headers, &self.reader.body));
        let logged =
            record_usage(ModelAnswer { usage: bill.usage(), estimated, error, reply, ..ModelAnswer::default() }, bill)
                .await;
        match (logged.err().or(failure), self.client.take(), &self.stream) {
            (None, ..) => self.pass(rest),
            (Some(cause), Some(client), _) => drop(client.send(Err(Rejection::new(StatusCode::BAD_GATEWAY, cause)))),
            (Some(cause), None, Some(stream)) => drop(stream.unbounded_send(Err(io::Error::other(cause)))),
            (Some(_), None, None) => {}
        }
    }
}
