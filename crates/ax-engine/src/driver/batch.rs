//! Drives a batch: starts its cases a few at a time, and ends when they have all ended.

use std::sync::Arc;

use ax_core::batch::Stop;
use ax_core::event::Event;
use ax_core::event::JobEvent::Started;
use ax_core::summary::Phase;
use ax_store::{Filter, Record};
use futures::{StreamExt, TryStreamExt, stream};

use super::job::interrupt;
use crate::capacity::Permit;
use crate::error::{Result, unless_deleted};
use crate::run::{Log, Run};

pub(super) async fn execute(run: &Arc<Run>, log: Log, permit: Permit, parallel: u32) -> Result<()> {
    log.append(vec![Event::Job(Started)]).await?;
    // Each case asks for room of its own.
    drop(permit);
    let stop = tokio::select! {
        stop = run_cases(run, parallel as usize) => stop?,
        interrupted = interrupt(run) => Stop::Interrupted(interrupted?),
        planned_again = run.until(|state| state.summary.status.phase != Phase::Running) => return planned_again,
    };
    run.decide(|state| Ok(Vec::from_iter(state.batch().and_then(|batch| batch.stopped(&state.summary, stop)))))
        .await
        .map(drop)
}

async fn run_cases(run: &Arc<Run>, parallel: usize) -> Result<Stop> {
    let mut cases: Vec<Record> = run.runs.records(Filter::ChildrenOf(run.id)).try_collect().await?;
    cases.retain(|case| !case.summary.superseded);
    // Cases that started before a crash or a new plan come first, because they count against the limit.
    cases.sort_by_key(|case| case.summary.is_held());
    let count = cases.len();
    let outcomes = stream::iter(cases).map(|case| run_case(run.clone(), case)).buffer_unordered(parallel);
    let failed = outcomes.try_fold(0, async |failed, has_failed| Ok(failed + usize::from(has_failed))).await?;
    Ok(Stop::Finished { cases: count, failed })
}

/// Runs a case to its end, and returns whether it failed. A deleted case does not count as failed.
async fn run_case(batch: Arc<Run>, case: Record) -> Result<bool> {
    if case.summary.status.phase.is_ended() {
        return Ok(case.summary.status.phase == Phase::Failed);
    }
    let run = batch.runs.open(&case);
    if let Some(credentials) = batch.credentials() {
        run.set_credentials(Some(credentials));
    }
    let ended = async {
        let released = run.decide(|state| {
            Ok(if state.summary.is_held() { vec![Event::Resumed] } else { state.resume_for_shared_budget() })
        });
        released.await?;
        run.until(|state| state.summary.status.phase.is_ended()).await?;
        Ok(run.lock().await?.summary.status.phase == Phase::Failed)
    };
    Ok(unless_deleted(ended.await)?.unwrap_or(false))
}
