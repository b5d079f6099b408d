//! The web pages on the server's own port. Their calls enter by the same door as any gRPC client's.

use std::convert::Infallible;

use ax_proto::v1::ax_client::AxClient;
use ax_proto::v1::{Credentials, MAX_FRAME_BYTES};
use axum::Router;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{Request, Version};
use axum::middleware::from_fn_with_state;
use axum::response::Response;
use axum::routing::get;
use tonic::Status;
use tower::ServiceExt;
use tower::util::BoxService;

use crate::server::Server;
use crate::{auth, telemetry};

/// Adds the pages, the metrics and the readiness probe to the API.
pub(super) fn add_to(api: Router, server: &'static Server) -> Router {
    let hosts = if server.config().auth.is_some() { ax_web::Hosts::Any } else { ax_web::Hosts::Unforgeable };
    let probes = Router::new()
        .route("/metrics", get(telemetry::metrics).layer(from_fn_with_state(hosts, ax_web::guard)))
        .route("/readyz", get(telemetry::readiness));
    let door = Door(auth::guarded(api.clone(), server));
    api.merge(ax_web::routes(door, hosts)).merge(probes.with_state(server))
}

/// The gRPC services, behind all their checks.
#[derive(Clone)]
struct Door(Router);

impl ax_web::Backend for Door {
    type Body = axum::body::Body;
    type Service = BoxService<Request<tonic::body::Body>, Response, Infallible>;

    async fn connect(&self, browser: &Parts) -> Result<(AxClient<Self::Service>, Option<Credentials>), Status> {
        let peer: auth::Peer = browser.extensions.get().cloned().unwrap_or_default();
        let token = browser.headers.get(AUTHORIZATION).cloned();
        let as_the_browser = move |mut request: Request<tonic::body::Body>| {
            *request.version_mut() = Version::HTTP_2;
            request.extensions_mut().insert(peer.clone());
            request.headers_mut().extend(token.clone().map(|token| (AUTHORIZATION, token)));
            request
        };
        let service = BoxService::new(ServiceExt::<Request<_>>::map_request(self.0.clone(), as_the_browser));
        Ok((AxClient::new(service).max_decoding_message_size(MAX_FRAME_BYTES), None))
    }
}
