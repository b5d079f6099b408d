//! Refuses a gRPC message with a field that this server does not know, so that no setting is accepted and ignored.

use ax_compat::unknown_fields::RequestType;

use axum::body::Body;
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use bytes::{Bytes, BytesMut};
use futures::TryStreamExt;
use tokio_util::codec::{Decoder, FramedRead};
use tokio_util::io::StreamReader;
use tonic::Status;

use crate::wire::{PREFIX, message_length};

/// The handler gets the refusal in place of the message, which may come anywhere in a stream.
pub(super) async fn refuse_unknown_fields(request: Request, next: Next) -> Response {
    let Some(kind) = RequestType::of(request.uri().path()) else { return next.run(request).await };
    let checked = |body: Body| {
        let bytes = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
        Body::from_stream(FramedRead::with_capacity(bytes, Messages(kind), 0).map_err(|Refused(status)| status))
    };
    next.run(request.map(checked)).await
}

/// Yields whole messages, with their prefixes.
struct Messages(RequestType);

struct Refused(Status);

impl From<std::io::Error> for Refused {
    /// Keeps the status with which an outer layer or the connection ended the body.
    fn from(error: std::io::Error) -> Self {
        let cut_off = || Status::invalid_argument("the request ends in the middle of a message");
        Self(error.downcast::<axum::Error>().map_or_else(|_| cut_off(), |error| Status::from_error(error.into_inner())))
    }
}

impl Decoder for Messages {
    type Item = Bytes;
    type Error = Refused;

    fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<Bytes>, Refused> {
        let Some(length) = message_length(buffer).map_err(Refused)? else { return Ok(None) };
        if buffer.len() < PREFIX + length {
            buffer.reserve(PREFIX + length - buffer.len());
            return Ok(None);
        }
        let message = buffer.split_to(PREFIX + length).freeze();
        self.0.check(message.slice(PREFIX..)).map_err(|why| Refused(Status::invalid_argument(why)))?;
        Ok(Some(message))
    }
}
