//! `/metrics` and `/readyz`.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio::time::timeout;

use ax_core::resource::Kind;
use ax_engine::run::Runs;

const PATIENCE: Duration = Duration::from_secs(2);
/// How long a failed write makes the server unready. This must expire, because an unready server gets no writes with
/// which to show that it has recovered.
const DISTRUST: Duration = Duration::from_secs(10);

pub(super) fn routes(runs: Arc<Runs>, hosts: ax_web::Hosts) -> Router {
    Router::new()
        .route("/metrics", get(metrics).layer(from_fn_with_state(hosts, ax_web::guard)))
        .route("/readyz", get(readiness))
        .with_state(runs)
}

async fn metrics(State(runs): State<Arc<Runs>>) -> Response {
    let metrics = &runs.telemetry.metrics;
    // The other metrics matter most when the store is down, so a failure here is ignored.
    if let Ok(Ok(totals)) = timeout(PATIENCE, runs.store.totals()).await {
        metrics.log_size.set(totals.bytes);
        metrics.queue_depth.set(totals.queued);
        // The hidden log of an import has a kind that no run has.
        for count in totals.runs.iter().filter(|count| Kind::RUNS.iter().any(|kind| kind.name() == count.kind)) {
            metrics.runs.with_label_values(&[&count.kind, &count.phase, &count.reason]).set(count.runs);
        }
    }
    metrics.disk_free.set(runs.free_space.bytes().try_into().unwrap_or(i64::MAX));
    metrics.active_runs.set(runs.node.drivers.len().try_into().unwrap_or(i64::MAX));
    match metrics.text() {
        Ok(text) => ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

/// Anybody may ask, so the cause of a failure goes to the server's log and not into the answer.
async fn readiness(State(runs): State<Arc<Runs>>) -> (StatusCode, &'static str) {
    let why = match timeout(PATIENCE, runs.store.commit(Vec::new())).await {
        _ if runs.node.draining.is_cancelled() => "the server is draining\n",
        _ if runs.node.sandbox_fault.borrow().is_some() => "the server cannot make a sandbox; its log says why\n",
        Err(_) => "the store does not answer\n",
        Ok(Err(error)) => {
            tracing::warn!("not ready: {error}");
            "the store cannot be written\n"
        }
        Ok(Ok(())) if runs.telemetry.failed_at().is_some_and(|failed| failed.elapsed() < DISTRUST) => {
            "the store failed the latest write\n"
        }
        Ok(Ok(())) => return (StatusCode::OK, "ok\n"),
    };
    (StatusCode::SERVICE_UNAVAILABLE, why)
}
