//! Finds and locks the runs whose budgets a run draws on. Each is older than the next, and they are locked in that order.

use std::sync::Arc;

use ax_core::id::RunId;
use ax_store::Record;

use crate::error::{Result, unless_deleted};
use crate::run::{Log, Run, Runs};

/// Returns the run `next` and the runs whose budgets it draws on, topmost first.
pub(super) async fn records(runs: &Runs, mut next: Option<RunId>) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    while let Some(id) = next
        && let Some(record) = runs.store.get(id).await?
    {
        next = record.summary.budget_above();
        records.insert(0, record);
    }
    Ok(records)
}

/// Returns the attempt of a batch that `run` is, or is below.
pub(crate) async fn attempt_of(run: &Arc<Run>) -> Result<Option<Record>> {
    let own = run.lock().await?.record();
    let above = records(&run.runs, own.summary.locked_above()).await?;
    Ok(above.into_iter().chain([own]).rfind(|record| record.summary.reports_to().is_some()))
}

/// Locks the logs of the runs above `run`, topmost first, and then its own. They end at an attempt, short of its
/// batch. The chain changes when a holder is deleted
/// or a fork gets its own budget, so it is checked again once it is locked.
pub(super) async fn lock(run: &Arc<Run>) -> Result<Vec<(Arc<Run>, Log)>> {
    // `missing` is the holder that the topmost run names. It is None unless that holder was deleted.
    let (mut above, mut missing) = (run.budget_holders.lock().clone(), None);
    loop {
        let mut logs = Vec::new();
        for holder in &above {
            logs.extend(unless_deleted(holder.lock().await)?.map(|log| (holder.clone(), log)));
        }
        let own = run.lock().await?;
        let next = own.summary.locked_above();
        logs.push((run.clone(), own));
        let mut expected = missing;
        if logs.iter().all(|(run, log)| expected.replace(run.id) == log.summary.locked_above()) {
            *run.budget_holders.lock() = above;
            return Ok(logs);
        }
        drop(logs);
        let mut found = records(&run.runs, next).await?;
        found.drain(..found.iter().rposition(|above| above.summary.reports_to().is_some()).unwrap_or(0));
        missing = found.first().map_or(next, |top| top.summary.locked_above());
        above = found.iter().map(|record| run.runs.open(record)).collect();
    }
}

/// Returns the run's name as written on a command line, such as `task/lint`.
pub(super) fn reference(run: &Run) -> String {
    format!("{}/{}", run.name.kind.to_string().to_lowercase(), run.name.name)
}
