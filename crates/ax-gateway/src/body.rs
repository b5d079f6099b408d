//! Buffers, redacts and records the HTTP bodies that pass through the gateway.

use std::io;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures::{StreamExt, TryStreamExt, stream};
use http::header::{CONTENT_TYPE, TRANSFER_ENCODING};
use http::{HeaderValue, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::encoding::Decoder;
use crate::hooks::{BufferedResponse, ResponseRecorder};
use crate::redact::Redactor;
use crate::refusal::Refusal;

const MAX_BUFFERED_BODY: usize = 16 << 20;

pub(crate) type Body = UnsyncBoxBody<Bytes, hyper::Error>;
/// A body that can fail with an error of the gateway's own, as well as with the peer's.
pub(crate) type FallibleBody = UnsyncBoxBody<Bytes, io::Error>;

/// A buffer whose bytes count against the gateway's memory limit until it is dropped.
pub(crate) struct BodyBuffer {
    bytes: BytesMut,
    permit: Option<OwnedSemaphorePermit>,
    space: Arc<Semaphore>,
}

impl BodyBuffer {
    pub(crate) fn new(space: &Arc<Semaphore>) -> Self {
        Self { bytes: BytesMut::new(), permit: None, space: space.clone() }
    }

    /// Appends `data`, or returns false if that would exceed a limit.
    fn push(&mut self, data: &[u8]) -> bool {
        let length = u32::try_from(data.len()).ok().filter(|_| self.bytes.len() + data.len() <= MAX_BUFFERED_BODY);
        let Some(more) = length.and_then(|length| self.space.clone().try_acquire_many_owned(length).ok()) else {
            return false;
        };
        match &mut self.permit {
            Some(permit) => permit.merge(more),
            None => self.permit = Some(more),
        }
        self.bytes.extend_from_slice(data);
        true
    }
}

impl AsRef<[u8]> for BodyBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub(crate) enum Read {
    Whole(Bytes),
    /// The body did not fit in the buffer. This streams all of it, including the part that was already read.
    TooLong(Body),
}

pub(crate) async fn read(mut body: Incoming, mut buffer: BodyBuffer) -> Result<Read, hyper::Error> {
    while let Some(frame) = body.frame().await {
        let Ok(data) = frame?.into_data() else { continue };
        if !buffer.push(&data) {
            let start = stream::iter([Bytes::from_owner(buffer), data].map(|data| Ok(Frame::data(data))));
            return Ok(Read::TooLong(StreamBody::new(start.chain(BodyStream::new(body))).boxed_unsync()));
        }
    }
    Ok(Read::Whole(Bytes::from_owner(buffer)))
}

pub(crate) fn whole(bytes: Bytes) -> Body {
    Full::new(bytes).map_err(|never| match never {}).boxed_unsync()
}

pub(crate) fn fallible(response: Response<Body>) -> Response<FallibleBody> {
    response.map(|body| body.map_err(io::Error::other).boxed_unsync())
}

/// Makes the body of `response` own `guard`, which is then dropped when the body has been sent or abandoned.
pub fn with_guard<B>(response: Response<B>, guard: impl Send + 'static) -> Response<UnsyncBoxBody<Bytes, B::Error>>
where
    B: hyper::body::Body<Data = Bytes> + Send + 'static,
{
    let keep = move |frame| {
        let _guard = &guard;
        frame
    };
    response.map(|body| body.map_frame(keep).boxed_unsync())
}

pub(crate) fn refusal(refusal: Refusal) -> Response<Body> {
    let headers = [(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"))].into_iter().collect();
    answer(BufferedResponse { status: refusal.status, headers, body: refusal.text.into() })
}

pub(crate) fn answer(mut answer: BufferedResponse) -> Response<Body> {
    answer.headers.remove(TRANSFER_ENCODING);
    let mut response = Response::new(whole(answer.body));
    (*response.status_mut(), *response.headers_mut()) = (answer.status, answer.headers);
    response
}

/// Converts a server's body for the client. `ends_at_close` says that the body has no length and no chunks, so it ends
/// when the connection does.
pub(crate) fn received(body: Incoming, ends_at_close: bool) -> FallibleBody {
    if !ends_at_close {
        return body.map_err(io::Error::other).boxed_unsync();
    }
    // Many servers close without TLS's close_notify, and clients accept that.
    let is_close = |error: &hyper::Error| {
        let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<io::Error>());
        cause.is_some_and(|cause| cause.kind() == io::ErrorKind::UnexpectedEof)
    };
    let frames =
        BodyStream::new(body).take_while(move |frame| std::future::ready(!frame.as_ref().is_err_and(is_close)));
    StreamBody::new(frames.map(|frame| frame.map_err(io::Error::other))).boxed_unsync()
}

pub(crate) fn redacted(body: FallibleBody, decoder: Decoder, redactor: Redactor) -> FallibleBody {
    if redactor.is_empty() || body.is_end_stream() {
        return body;
    }
    let chunks = stream::try_unfold(Some((body, decoder, redactor)), |state| async {
        let Some((mut body, mut decoder, mut redactor)) = state else { return io::Result::Ok(None) };
        let (data, mut trailers) = match body.frame().await.transpose()?.map(Frame::into_data) {
            Some(Ok(data)) => (Some(decoder.push(data)?), None),
            Some(Err(frame)) => (None, frame.into_trailers().ok()),
            None => (None, None),
        };
        trailers.iter_mut().for_each(|trailers| redactor.headers(trailers));
        let last = data.is_none() || body.is_end_stream();
        let data = Some(redactor.push(data.unwrap_or_default(), last)).filter(|data| !data.is_empty());
        let frames = data.map(Frame::data).into_iter().chain(trailers.map(Frame::trailers));
        Ok(Some((stream::iter(frames.map(io::Result::Ok)), (!last).then_some((body, decoder, redactor)))))
    });
    StreamBody::new(chunks.try_flatten()).boxed_unsync()
}

/// Passes `response` on, and gives `recorder` a copy before the client sees the end. `length` is the body's length, if
/// the client is told it in advance.
pub(crate) async fn recorded(
    response: Response<FallibleBody>,
    length: Option<u64>,
    buffer: BodyBuffer,
    recorder: ResponseRecorder,
) -> Response<FallibleBody> {
    let (parts, body) = response.into_parts();
    let head = BufferedResponse { status: parts.status, headers: parts.headers.clone(), body: Bytes::new() };
    if length == Some(0) {
        recorder(head).await;
        return Response::from_parts(parts, body);
    }
    let pieces = stream::try_unfold((body, Some((head, buffer, recorder))), move |(mut body, mut copy)| async move {
        let frame = body.frame().await.transpose()?;
        let data = frame.as_ref().and_then(Frame::data_ref);
        copy.take_if(|(_, buffer, _)| data.is_some_and(|data| !buffer.push(data)));
        let whole = copy.take_if(|(_, buffer, _)| data.is_none() || length == Some(buffer.bytes.len() as u64));
        if let Some((head, buffer, recorder)) = whole {
            recorder(BufferedResponse { body: Bytes::from_owner(buffer), ..head }).await;
        }
        Ok(frame.map(|frame| (frame, (body, copy))))
    });
    Response::from_parts(parts, StreamBody::new(pieces).boxed_unsync())
}
