//! Reads the rest of a request that was refused before its body had arrived.
//!
//! An HTTP/1 connection closes once a body is dropped. A client that is still writing then gets a broken pipe in place
//! of the answer.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::Request;
use futures::{StreamExt, stream};

/// How long a client gets to finish its request.
const PATIENCE: Duration = Duration::from_secs(2);

/// None once the body has ended.
struct Rest(Option<BodyDataStream>);

impl Drop for Rest {
    fn drop(&mut self) {
        if let (Some(mut rest), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move {
                tokio::time::timeout(PATIENCE, async { while let Some(Ok(_)) = rest.next().await {} }).await
            });
        }
    }
}

/// Returns the same request. What its handler leaves of its body is read and discarded.
pub(super) fn drained_on_drop(request: Request) -> Request {
    if request.body().is_end_stream() {
        return request;
    }
    let next = |mut rest: Rest| async move {
        let Some(piece) = rest.0.as_mut()?.next().await else {
            rest.0.take();
            return None;
        };
        Some((piece, rest))
    };
    request.map(|body| Body::from_stream(stream::unfold(Rest(Some(body.into_data_stream())), next).fuse()))
}
