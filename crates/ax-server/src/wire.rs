//! What access control, routing and the handlers all read from a request.

pub(crate) mod e2b;

use ax_core::resource::{Kind, Name};
use ax_engine::caller::Caller;
use ax_proto::v1::{MAX_FRAME_BYTES, Ref};
use ax_store::Record;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{Extensions, HeaderMap, HeaderValue, Version};
use bytes::{Bytes, BytesMut};
use futures::{StreamExt, TryStreamExt, stream};
use tonic::Status;

use crate::error::{Result, invalid};

/// The header with which a request names the Task that it is for.
pub(crate) const TASK_HEADER: &str = "ate-target-actor";
/// The paths that ax serves itself for the Task that [`TASK_HEADER`] names.
pub(crate) const GUEST_SERVICES: &str = "/ateenv.v1alpha.";
/// The size of the flag and the length in front of each gRPC message.
pub(crate) const PREFIX: usize = 5;

pub(crate) fn is_grpc(request: &Request) -> bool {
    let kind = request.headers().get("content-type").map_or(&[][..], |kind| kind.as_bytes());
    request.version() == Version::HTTP_2
        && kind.starts_with(b"application/grpc")
        && !kind.starts_with(b"application/grpc-web")
}

/// The caller that access control has marked the request with.
pub(crate) fn caller(request: &Extensions) -> Caller {
    request.get().copied().unwrap_or(Caller::User)
}

pub(crate) fn named_task(headers: &HeaderMap) -> Result<Name> {
    let target = headers.get(TASK_HEADER).and_then(|value| value.to_str().ok()?.split_once('/'));
    let (atespace, name) =
        target.ok_or_else(|| invalid(format!("name the Task in the header {TASK_HEADER}: ATESPACE/TASK")))?;
    let (kind, name) = name.strip_prefix("sandbox/").map_or((Kind::Task, name), |name| (Kind::Sandbox, name));
    Ok(Name { atespace: atespace.parse()?, kind, name: name.into() })
}

pub(crate) fn bearer_token(header: &HeaderValue) -> Option<&str> {
    let (scheme, token) = header.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// Returns a reference with the run's uid, so that it cannot match a later run of the same name.
pub(crate) fn reference(record: &Record) -> Ref {
    Ref { uid: record.id.to_string(), ..(&record.name).into() }
}

/// The length of the gRPC message that `bytes` begin with, or None if its prefix is not whole yet.
pub(crate) fn message_length(bytes: &[u8]) -> Result<Option<usize>, Status> {
    let Some(&[compressed, a, b, c, d]) = bytes.first_chunk::<PREFIX>() else { return Ok(None) };
    match u32::from_be_bytes([a, b, c, d]) as usize {
        _ if compressed != 0 => Err(Status::unimplemented("this server takes no compressed messages")),
        length if length > MAX_FRAME_BYTES => {
            Err(Status::out_of_range(format!("the message has {length} bytes, and the limit is {MAX_FRAME_BYTES}")))
        }
        length => Ok(Some(length)),
    }
}

/// Reads ahead to return the first gRPC message, or None if the body ends before that, and the whole body again.
/// `allow` is given the message's length before the message is read.
pub(crate) async fn first_message(
    body: Body,
    allow: impl Fn(usize) -> Result<()>,
) -> Result<(Option<Bytes>, Body), Status> {
    let (mut read, mut rest) = (BytesMut::new(), body.into_data_stream());
    let end = loop {
        if let Some(length) = message_length(&read)? {
            allow(length)?;
            if read.len() >= PREFIX + length {
                break PREFIX + length;
            }
        }
        match rest.try_next().await.map_err(|error| Status::from_error(error.into()))? {
            Some(bytes) => read.extend_from_slice(&bytes),
            None => return Ok((None, read.freeze().into())),
        }
    };
    let read = read.freeze();
    Ok((Some(read.slice(PREFIX..end)), Body::from_stream(stream::iter([Ok(read)]).chain(rest))))
}
