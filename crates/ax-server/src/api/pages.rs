//! The web pages on the server's own port. Their calls pass the same checks as those of any gRPC client.

use std::convert::Infallible;

use ax_proto::v1::Credentials;
use axum::Router;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{Request, Version};

use axum::response::Response;

use tonic::Status;
use tower::ServiceExt;
use tower::util::BoxService;

use crate::auth;

/// `api` has the gRPC services, behind all their checks.
pub(super) fn routes(api: Router, hosts: ax_web::Hosts) -> Router {
    ax_web::routes(InProcess(api), hosts)
}

#[derive(Clone)]
struct InProcess(Router);

impl ax_web::Backend for InProcess {
    type Body = axum::body::Body;
    type Service = BoxService<Request<tonic::body::Body>, Response, Infallible>;

    async fn connect(&self, browser: &Parts) -> Result<(Self::Service, Option<Credentials>), Status> {
        let peer: auth::Peer = browser.extensions.get().cloned().unwrap_or_default();
        let token = browser.headers.get(AUTHORIZATION).cloned();
        let as_the_browser = move |mut request: Request<tonic::body::Body>| {
            *request.version_mut() = Version::HTTP_2;
            request.extensions_mut().insert(peer.clone());
            request.headers_mut().extend(token.clone().map(|token| (AUTHORIZATION, token)));
            request
        };
        let service = BoxService::new(ServiceExt::<Request<_>>::map_request(self.0.clone(), as_the_browser));
        Ok((service, None))
    }
}
