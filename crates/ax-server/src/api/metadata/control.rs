//! What a Task may ask for itself: a snapshot, and sleep.

use std::sync::Arc;

use ax_core::quantity::Span;
use ax_core::resource::Kind;
use ax_core::{Timestamp, later};
use axum::extract::{RawQuery, Request};
use axum::middleware::Next;
use axum::response::Response;
use serde_json::json;

use crate::api::inside::Inside;
use crate::error::{Result, invalid};
use ax_engine::clock::now;
use ax_engine::error::Error;
use ax_engine::run::{Run, RunHost};

/// Counts a request as a wait of its sandbox, so that the sandbox is not suspended before the answer.
pub(super) async fn count_as_wait(request: Request, next: Next) -> Response {
    let _waiting = Inside::of(request.extensions()).ok().and_then(|Inside(run)| run.awaits_answer());
    next.run(request).await
}

fn sandbox_of_task(run: &Run) -> Result<Arc<RunHost>, Error> {
    let live = run.host().filter(|_| run.name.kind == Kind::Task);
    live.ok_or_else(|| Error::NotFound("only a Task's command can ask for this".into()))
}

pub(super) async fn snapshot(Inside(run): Inside) -> Result<String> {
    let sandbox = sandbox_of_task(&run)?;
    let _workspace = run.workspace.lock().await;
    run.save_files(&sandbox).await?;
    Ok(format!("{}\n", json!({"seq": run.last_seq()})))
}

pub(super) async fn sleep(Inside(run): Inside, RawQuery(query): RawQuery) -> Result<&'static str> {
    let query = percent_encoding::percent_decode_str(query.as_deref().unwrap_or_default()).decode_utf8_lossy();
    let until = match query.split_once('=') {
        Some(("for", span)) => Some(later(now(), span.parse::<Span>()?.duration())),
        Some(("until", time)) => time.parse::<Timestamp>().ok(),
        _ => None,
    };
    let until = until.ok_or_else(|| invalid("ask with ?for=90m, or with ?until=2030-01-01T09:00:00Z"))?;
    if until <= now() {
        return Ok("that time has passed\n");
    }
    if sandbox_of_task(&run)?.usage.sleep_until(until).await {
        return Ok("slept\n");
    }
    Err(Error::Conflict(run.lock().await?.summary.status.suspend_failure().unwrap_or_default().into()).into())
}
