//! What a sandbox finds at `AX_METADATA_URL`. The socket lies in the sandbox's own network namespace, so a connection
//! proves which run is asking, and no route needs a token.

mod control;
mod documents;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use ax_core::id::RunId;
use ax_sandbox::Sandbox;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;
use tower::Layer;

pub(crate) use self::documents::variables;
use crate::api::guest::Guests;
use crate::error::{Error, Result};
use crate::run::Run;
use crate::server::Server;

/// Not AX's 80, which is left to the command or to the image's own runner.
const PORT: u16 = 8493;
/// Further connections wait in the kernel, so that no sandbox can use up the server's descriptors.
const CONNECTIONS: usize = 64;

/// Sandboxes share the routes, so that an idle one costs only a socket. A handler takes [`Inside`] to learn its run.
static ROUTES: LazyLock<Router> = LazyLock::new(|| {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        // Workspaces are in place before a sandbox exists.
        .route("/readyz", get(async || "ok\n"))
        .route("/metadata/v1alpha1/ax/task", get(documents::task))
        .route("/metadata/v1alpha1/ax/workspaces", get(documents::workspaces))
        .merge(crate::api::identity::routes())
        .merge(crate::api::children::routes())
        .route_service("/ateenv.v1alpha.ProcessService/{method}", Guests::Inside.processes())
        .route_service("/ateenv.v1alpha.FileSystemService/{method}", Guests::Inside.files())
        .route("/metadata/v1alpha1/ax/snapshot", post(control::snapshot))
        .route("/metadata/v1alpha1/ax/sleep", post(control::sleep))
        .route("/ax.v1.Ax/Steps", post(crate::api::steps_from_inside))
        .layer(axum::middleware::from_fn(crate::api::strict::refuse_unknown_fields))
        .layer(axum::middleware::from_fn(control::count_as_wait))
});

/// The endpoint of one sandbox. Dropping it closes the socket and its connections.
pub(crate) struct Endpoint {
    _accepting: AbortOnDropHandle<()>,
}

impl Endpoint {
    pub(crate) async fn start(run: &Run, sandbox: &Sandbox) -> Result<Self> {
        let accepting = accept(sandbox.listen(PORT).await?, Origin { server: run.server, run: run.id });
        Ok(Self { _accepting: AbortOnDropHandle::new(tokio::spawn(accepting)) })
    }

    /// As the sandbox sees it.
    pub(crate) fn address() -> String {
        format!("127.0.0.1:{PORT}")
    }

    pub(crate) fn variable() -> (String, String) {
        ("AX_METADATA_URL".into(), format!("http://{}", Self::address()))
    }
}

/// Where a connection came from. It does not hold the run, which holds the endpoint.
#[derive(Clone, Copy)]
struct Origin {
    server: &'static Server,
    run: RunId,
}

/// The run whose sandbox made a request.
pub(crate) struct Inside(pub(crate) Arc<Run>);

impl Inside {
    pub(crate) fn is_origin_of(extensions: &axum::http::Extensions) -> bool {
        extensions.get::<Origin>().is_some()
    }

    /// For a request that has proved by other means that it speaks for `run`.
    pub(crate) fn mark(extensions: &mut axum::http::Extensions, server: &'static Server, run: RunId) {
        extensions.insert(Origin { server, run });
    }

    pub(crate) fn of(extensions: &axum::http::Extensions) -> Option<Self> {
        let Origin { server, run } = extensions.get()?;
        server.runs.in_memory(*run).map(Self)
    }
}

impl<S: Sync> FromRequestParts<S> for Inside {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Self::of(&parts.extensions).ok_or_else(|| Error::NotFound("the run has ended".into()))
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Invalid(_) | Self::OutOfRange(_) => StatusCode::BAD_REQUEST,
            Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::Exists(_) | Self::Conflict(_) | Self::Aborted(_) => StatusCode::CONFLICT,
            Self::Denied(_) => StatusCode::FORBIDDEN,
            Self::Unauthenticated(_) => StatusCode::UNAUTHORIZED,
            Self::Exhausted(_) => StatusCode::TOO_MANY_REQUESTS,
            Self::Stopping | Self::Unavailable(_) | Self::Held(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, format!("{self}\n")).into_response()
    }
}

async fn accept(listener: TcpListener, origin: Origin) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < CONNECTIONS => match accepted {
                Ok((stream, _)) => drop(connections.spawn(converse(stream, origin))),
                Err(error) => {
                    tracing::warn!("cannot accept a connection from a sandbox: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            },
        }
    }
}

async fn converse(stream: TcpStream, origin: Origin) {
    let service = TowerToHyperService::new(Extension(origin).layer(ROUTES.clone()));
    // How a client hangs up is its own affair.
    let _ = stream.set_nodelay(true);
    let _ = auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await;
}
