//! What a Task may ask for itself: a snapshot, and sleep.

use std::sync::Arc;

use ax_core::quantity::Span;
use ax_core::resource::Kind;
use ax_core::{Timestamp, later};
use axum::extract::{RawQuery, Request};
use axum::middleware::Next;
use axum::response::Response;
use serde_json::json;

use super::Inside;
use crate::error::{Error, Result};
use crate::run::{Run, now};
use crate::sandbox::RunSandbox;

/// A sandbox that awaits an answer is thawed by it, and is not suspended before.
pub(super) async fn count_as_wait(request: Request, next: Next) -> Response {
    let _stay = Inside::of(request.extensions()).and_then(|Inside(run)| run.awaits_answer());
    next.run(request).await
}

fn sandbox_of_task(run: &Run) -> Result<Arc<RunSandbox>> {
    let live = run.live_sandbox().filter(|_| run.name.kind == Kind::Task);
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
    let until = until.ok_or_else(|| Error::Invalid("ask with ?for=90m, or with ?until=2030-01-01T09:00:00Z".into()))?;
    if until <= now() {
        return Ok("that time has passed\n");
    }
    if sandbox_of_task(&run)?.presence.sleep_until(until).await {
        return Ok("slept\n");
    }
    Err(Error::Conflict(run.lock().await?.summary.status.suspend_failure().unwrap_or_default().into()))
}
