//! Serves a client that speaks only HTTP/2, as gRPC clients do. Its requests run concurrently, and share one upstream
//! connection.

use std::io;
use std::sync::Arc;

use http::Request;

use hyper::body::Incoming;

use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::body;
use crate::connection::Connection;
use crate::exchange::Forwarder;
use crate::upstream::{Http2Upstream, Origin};

/// The first bytes of an HTTP/2 connection without TLS.
pub(crate) const PREFACE: &[u8] = b"PRI * HTTP/2.0";

/// Requests beyond this number wait in the client.
const MAX_STREAMS: u32 = 100;

pub(crate) async fn serve(
    connection: &Connection,
    client: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    origin: Origin,
) -> io::Result<()> {
    let upstream = Arc::new(Http2Upstream::default());
    let service = service_fn(|request: Request<Incoming>| {
        let (stream, origin, upstream) = (connection.open_stream(), origin.clone(), upstream.clone());
        async move {
            let response = Forwarder::multiplexed(&stream, origin, &upstream).forward(request).await;
            let response = response.unwrap_or_else(|refusal| body::fallible(body::refusal(refusal)));
            // The response's body keeps `stream` alive, so that a new policy applies to the request until the response
            // ends.
            io::Result::Ok(body::with_guard(response, stream))
        }
    });
    let mut server = http2::Builder::new(TokioExecutor::new());
    server.max_concurrent_streams(MAX_STREAMS).auto_date_header(false);
    server.serve_connection(TokioIo::new(client), service).await.map_err(io::Error::other)
}
