//! The router: it forwards a request that names a Task in a header to that Task, whatever its path.

use std::sync::Arc;

use ax_engine::error::Error;
use ax_engine::ingress::Ingress;
use ax_engine::run::Runs;
use ax_host::Use;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tonic::Code;

use crate::error::{ApiError, Result};
use crate::wire::{self, GUEST_SERVICES, TASK_HEADER};

const PORT_HEADER: &str = "ax-target-port";

pub(super) async fn intercept(
    State((runs, ingress)): State<(Arc<Runs>, Arc<Ingress>)>,
    request: Request,
    next: Next,
) -> Response {
    if !request.headers().contains_key(TASK_HEADER) || request.uri().path().starts_with(GUEST_SERVICES) {
        return next.run(request).await;
    }
    let is_grpc = wire::is_grpc(&request);
    // A Task that is not running, or gives no answer, is reported as a proxy reports its upstream.
    forward(&runs, &ingress, request, is_grpc).await.unwrap_or_else(|error| match error.code {
        Code::FailedPrecondition | Code::Aborted if is_grpc => {
            ApiError { code: Code::Unavailable, ..error }.into_grpc()
        }
        Code::FailedPrecondition => (StatusCode::SERVICE_UNAVAILABLE, error).into_response(),
        Code::Aborted => (StatusCode::BAD_GATEWAY, error).into_response(),
        _ => error.respond(is_grpc),
    })
}

async fn forward(runs: &Runs, ingress: &Ingress, mut request: Request, is_grpc: bool) -> Result<Response> {
    let (name, caller) = (wire::named_task(request.headers())?, wire::caller(request.extensions()));
    let port =
        request.headers_mut().remove(PORT_HEADER).map(|port| String::from_utf8_lossy(port.as_bytes()).into_owned());
    let record = runs.store.find(&name).await?.ok_or_else(|| Error::not_found(&name))?;
    let port = ingress.port(caller, &record, &port.unwrap_or_default(), false).await?;
    let (stream, in_use) = port.connect(Use::Request).await?;
    let forwarded = ax_gateway::forward(request, stream, is_grpc || port.listener.speaks_http2(), in_use).await;
    let response = forwarded.map_err(|cause| Error::Aborted(format!("{name} gave no answer: {cause}")))?;
    Ok(response.map(Body::new))
}
