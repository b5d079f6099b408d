//! What a sandbox finds at `AX_METADATA_URL`. The socket lies in the sandbox's own network namespace, so a connection
//! proves which run is asking, and no route needs a token.

mod control;

use std::sync::Arc;
use std::time::Duration;

use ax_engine::documents;
use ax_engine::error::Error;
use ax_engine::hosts::MetadataSocket;
use ax_engine::run::Runs;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::from_fn;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tower::Layer;

use super::guest::Guests;
use super::inside::{Inside, Origin};
use super::strict;
use crate::error::Result;

/// The limit on one sandbox's connections. Further ones wait in the kernel, so they use no file descriptors.
const CONNECTIONS: usize = 64;

/// Sandboxes share the routes, so that an idle one costs only a socket. A handler takes [`Inside`] to learn its run.
pub(super) fn routes(others: Router) -> Router {
    others
        .route("/healthz", get(async || "ok\n"))
        // Workspaces are in place before a sandbox exists.
        .route("/readyz", get(async || "ok\n"))
        .route("/metadata/v1alpha1/ax/task", get(task))
        .route("/metadata/v1alpha1/ax/workspaces", get(workspaces))
        .route("/metadata/v1alpha1/ax/snapshot", post(control::snapshot))
        .route("/metadata/v1alpha1/ax/sleep", post(control::sleep))
        .route_service("/ateenv.v1alpha.ProcessService/{method}", Guests::Inside.processes())
        .route_service("/ateenv.v1alpha.FileSystemService/{method}", Guests::Inside.files())
        .layer(from_fn(strict::refuse_unknown_fields))
        .layer(from_fn(control::count_as_wait))
}

async fn task(Inside(run): Inside) -> Result<Response> {
    yaml(documents::task_yaml(&run.lock().await?), "this sandbox is not a Task's")
}

async fn workspaces(Inside(run): Inside) -> Result<Response> {
    yaml(documents::workspaces_yaml(&run.lock().await?), "no Workspace is bound")
}

fn yaml(text: Option<String>, otherwise: &str) -> Result<Response> {
    Ok(([(CONTENT_TYPE, "application/yaml")], text.ok_or_else(|| Error::NotFound(otherwise.into()))?).into_response())
}

/// Serves `routes` on the socket of each sandbox that the engine starts, for as long as the sandbox lasts.
pub(crate) async fn answer_sandboxes(
    mut sockets: mpsc::UnboundedReceiver<MetadataSocket>,
    runs: Arc<Runs>,
    routes: Router,
) {
    while let Some(MetadataSocket { run, listener, closed }) = sockets.recv().await {
        let accepting = accept(listener, Origin { runs: runs.clone(), run }, routes.clone());
        tokio::spawn(closed.run_until_cancelled_owned(accepting));
    }
}

async fn accept(listener: TcpListener, origin: Origin, routes: Router) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < CONNECTIONS => match accepted {
                Ok((stream, _)) => drop(connections.spawn(serve(stream, origin.clone(), routes.clone()))),
                Err(error) => {
                    tracing::warn!("cannot accept a connection from a sandbox: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            },
        }
    }
}

async fn serve(stream: TcpStream, origin: Origin, routes: Router) {
    let service = TowerToHyperService::new(Extension(origin).layer(routes));
    // An error here means only that the client disconnected abruptly.
    let _ = stream.set_nodelay(true);
    let _ = auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await;
}
