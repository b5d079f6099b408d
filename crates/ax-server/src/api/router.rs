//! The router: a request that names a Task in a header is that Task's, whatever its path.

use ax_core::resource::{Kind, Name};
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::caller::Caller;
use crate::cluster::routing::{self, Purpose, Target};
use crate::error::{Error, Result};
use crate::ingress::Door;
use crate::sandbox::Use;
use crate::server::Server;

pub(crate) const TASK: &str = "ate-target-actor";
const PORT: &str = "ax-target-port";
/// ax serves these itself, for the Task that the header names.
pub(crate) const GUEST_SERVICES: &str = "/ateenv.v1alpha.";

pub(crate) fn target(headers: &HeaderMap) -> Result<Name> {
    let target = headers.get(TASK).and_then(|value| value.to_str().ok()?.split_once('/'));
    let (atespace, name) =
        target.ok_or_else(|| Error::Invalid(format!("name the Task in the header {TASK}: ATESPACE/TASK")))?;
    Ok(Name { atespace: atespace.parse()?, kind: Kind::Task, name: name.into() })
}

pub(super) async fn intercept(State(server): State<&'static Server>, request: Request, next: Next) -> Response {
    if !request.headers().contains_key(TASK) || request.uri().path().starts_with(GUEST_SERVICES) {
        return next.run(request).await;
    }
    let is_grpc = super::is_grpc(&request);
    let routed = async {
        let (task, here) = (Target::Named(target(request.headers())?), |request| route(server, request, is_grpc));
        routing::answer(server, task, Purpose::Presence, request, here).await
    };
    routed.await.unwrap_or_else(|error| match error {
        Error::Conflict(why) | Error::Aborted(why) if is_grpc => tonic::Status::unavailable(why).into_http(),
        error if is_grpc => tonic::Status::from(error).into_http(),
        Error::Conflict(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n").into_response(),
        Error::Aborted(why) => (StatusCode::BAD_GATEWAY, why + "\n").into_response(),
        error => error.into_response(),
    })
}

async fn route(server: &'static Server, mut request: Request, is_grpc: bool) -> Result<Response> {
    let (name, caller) = (target(request.headers())?, request.extensions().get().copied().unwrap_or(Caller::User));
    let port = request.headers_mut().remove(PORT).map(|port| String::from_utf8_lossy(port.as_bytes()).into_owned());
    let record = server.store.find(&name).await?.ok_or_else(|| Error::not_found(&name))?;
    let door = Door::find(server, caller, &record, &port.unwrap_or_default(), false).await?;
    let (stream, stay) = door.connect(Use::Request).await?;
    let forwarded = ax_gateway::forward(request, stream, is_grpc || door.listener.speaks_http2(), stay).await;
    let response = forwarded.map_err(|cause| Error::Aborted(format!("{name} gave no answer: {cause}")))?;
    Ok(response.map(Body::new))
}
