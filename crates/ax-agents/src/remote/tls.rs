//! gRPC over TLS, with the agent's certificate verified against the system's authorities.

use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http;

use super::{CONNECT_TIMEOUT, Connection, Failure, KEEPALIVE, KEEPALIVE_PROBES};

/// Returns a connection to `origin`, which is `https://HOST[:PORT]`. It connects on the first request.
pub(super) fn connection(origin: &str) -> Result<Connection, Failure> {
    let client = crate::web::builder().http2_prior_knowledge().connect_timeout(CONNECT_TIMEOUT);
    let client =
        client.tcp_keepalive(KEEPALIVE).tcp_keepalive_interval(KEEPALIVE).tcp_keepalive_retries(KEEPALIVE_PROBES);
    let (client, origin) = (client.build().map_err(|error| Failure::unreachable(&error))?, origin.to_owned());
    Ok(Connection::new(tower::service_fn(move |request: http::Request<Body>| {
        let (head, body) = request.into_parts();
        let request = client.post(format!("{origin}{}", head.uri.path())).headers(head.headers);
        let sent = request.body(reqwest::Body::wrap_stream(data_of(body))).send();
        async {
            sent.await
                .map(|response| http::Response::<reqwest::Body>::from(response).map(Body::new))
                .map_err(|error| Status::from_error(error.into()))
        }
    })))
}

/// Returns the data frames of `body`. A gRPC request has no trailers, so nothing is lost.
fn data_of(mut body: Body) -> impl futures::Stream<Item = Result<tonic::codegen::Bytes, Status>> {
    futures::stream::poll_fn(move |context| {
        let frame = tonic::codegen::Body::poll_frame(std::pin::Pin::new(&mut body), context);
        frame.map_ok(|frame| frame.into_data().unwrap_or_default())
    })
}
