//! Refuses a gRPC message with a field that this server does not know, so that no setting is accepted and ignored.

use ax_compat::unknown_fields::RequestType;
use ax_proto::v1::MAX_FRAME_BYTES;
use axum::body::Body;
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use bytes::{Bytes, BytesMut};
use futures::TryStreamExt;
use tokio_util::codec::{Decoder, FramedRead};
use tokio_util::io::StreamReader;
use tonic::Status;

/// The flag and the length in front of each gRPC message.
const PREFIX: usize = 5;

/// The handler gets the refusal in place of the message, which may come anywhere in a stream.
pub(crate) async fn refuse_unknown_fields(request: Request, next: Next) -> Response {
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
        let Some(&[compressed, a, b, c, d]) = buffer.first_chunk::<PREFIX>() else { return Ok(None) };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        if compressed != 0 {
            return Err(Refused(Status::unimplemented("this server takes no compressed messages")));
        } else if length > MAX_FRAME_BYTES {
            let why = format!("the message has {length} bytes, and the limit is {MAX_FRAME_BYTES}");
            return Err(Refused(Status::out_of_range(why)));
        } else if buffer.len() < PREFIX + length {
            buffer.reserve(PREFIX + length - buffer.len());
            return Ok(None);
        }
        let message = buffer.split_to(PREFIX + length).freeze();
        self.0.check(message.slice(PREFIX..)).map_err(|why| Refused(Status::invalid_argument(why)))?;
        Ok(Some(message))
    }
}
