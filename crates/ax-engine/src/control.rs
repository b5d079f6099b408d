//! Cancels, suspends and deletes runs, on whichever server holds them.

use std::sync::Arc;

use ax_core::id::{RunId, Seq};
use ax_core::job;
use ax_core::resource::Kind;
use ax_core::summary::Phase;
use ax_store::{Filter, Record};
use futures::TryStreamExt;
use futures::future::BoxFuture;

use crate::actor;
use crate::caller::Caller;
use crate::error::{Error, Result, unless_deleted};
use crate::placement::Forwarded;
use crate::run::{Follower, Runs};

const CANCELS_AT_ONCE: usize = 256;
const DELETIONS_AT_ONCE: usize = 16;

/// Asks a Task to suspend. Does nothing to a Task that has ended.
pub async fn ask_to_suspend(runs: &Arc<Runs>, record: &Record) -> Result<Record> {
    if !record.name.kind.is_job() {
        return Err(Error::Invalid(format!("{} holds nothing between turns; to stop a turn, cancel it", record.name)));
    }
    let run = runs.open(record);
    let asked = run.decide(|state| match state.summary.status.phase.is_ended() {
        true => Ok(Vec::new()),
        false => state.check_alive().and_then(|()| job::set_suspend(&state.summary, true)),
    });
    asked.await
}

/// Returns once the Task's command has stopped.
pub async fn suspend(runs: &Arc<Runs>, record: &Record) -> Result<Record> {
    let asked = ask_to_suspend(runs, record).await?;
    let has_stopped = |now: &Record| now.summary.status.phase != Phase::Running || !now.summary.spec.suspend;
    let now = if has_stopped(&asked) { asked } else { wait(runs, asked.id, asked.last_seq, has_stopped).await? };
    match now.summary.status.suspend_failure().filter(|_| now.summary.status.phase == Phase::Running) {
        Some(why) => Err(Error::Conflict(format!("{} was not suspended: {why}", now.name))),
        None => Ok(now),
    }
}

/// Returns once the Task or the turn has ended, and its children too.
pub async fn cancel(runs: &Arc<Runs>, record: &Record) -> Result<Record> {
    let ended = match cancel_here(runs, record).await {
        Err(Error::Held(holder)) => {
            runs.placement.forward(holder, Caller::Owner, Forwarded::Cancel(record)).await?;
            return runs.reread(record).await;
        }
        ended => ended?,
    };
    if ended.summary.status.children > 0 {
        runs.open(&ended).until(|state| !state.has_children()).await?;
    }
    Ok(ended)
}

async fn cancel_here(runs: &Arc<Runs>, record: &Record) -> Result<Record> {
    let asked = runs.open(record).decide(|state| Ok(state.cancel())).await?;
    let (id, status) = (asked.id, &asked.summary.status);
    if status.phase.is_ended() || (status.phase == Phase::Pending && asked.name.kind == Kind::Conversation) {
        return Ok(asked);
    }
    let is_next_turn = |now: &Record| {
        now.name.kind == Kind::Conversation
            && now.summary.status.started_at > status.started_at.max(Some(now.summary.created))
    };
    wait(runs, id, asked.last_seq, |now| now.summary.status.phase.is_ended() || is_next_turn(now)).await
}

/// Returns once nothing below `parent` runs any more.
pub(crate) async fn cancel_children(runs: &Arc<Runs>, parent: RunId) -> Result<()> {
    let cancel = async |child: Record| match child.summary.status.phase.is_ended() {
        true if child.summary.status.children == 0 => Ok(()),
        _ => unless_deleted(cancel(runs, &child).await).map(drop),
    };
    runs.records(Filter::ChildrenOf(parent)).try_for_each_concurrent(CANCELS_AT_ONCE, cancel).await
}

/// Returns once the run is gone.
pub async fn delete(runs: &Arc<Runs>, record: &Record) -> Result<()> {
    let gone = async {
        match runs.open(record).decide(|state| Ok(state.delete())).await {
            Err(Error::Held(holder)) => runs.placement.forward(holder, Caller::Owner, Forwarded::Delete(record)).await,
            Err(Error::Internal(why)) => delete_unreadable(runs, record, &why).await,
            asked => wait(runs, record.id, asked?.last_seq, |_| false).await.map(drop),
        }
    };
    unless_deleted(gone.await).map(drop)
}

/// Deletes a run whose log is damaged. It cannot hand its budget on to its forks, so those have to go first.
fn delete_unreadable<'a>(runs: &'a Arc<Runs>, record: &'a Record, why: &'a str) -> BoxFuture<'a, Result<()>> {
    Box::pin(async move {
        let (name, id) = (&record.name, record.id);
        for kind in Kind::RUNS.into_iter().filter(|_| record.summary.status.forks_on_budget > 0) {
            let mut others = runs.records(Filter::Kind(kind, Some(name.atespace.clone())));
            while let Some(Record { name: fork, summary, .. }) = others.try_next().await? {
                if summary.budget_above() == Some(id) && summary.belongs_to() != Some(id) {
                    return Err(Error::Conflict(format!(
                        "{name} is damaged, and cannot hand its budget on to {fork}; delete that fork first, or give it a budget of its own"
                    )));
                }
            }
        }
        tracing::warn!("{name} is deleted without a look at its log: {why}");
        actor::note("deleted", name);
        delete_children(runs, id).await?;
        tokio::spawn(runs.open(record).delete_unreadable()).await?
    })
}

/// Deletes all runs that belong to `owner`, which is a run or a Workspace.
pub(crate) async fn delete_children(runs: &Arc<Runs>, owner: RunId) -> Result<()> {
    let children = runs.records(Filter::ChildrenOf(owner));
    children.try_for_each_concurrent(DELETIONS_AT_ONCE, async |child| delete(runs, &child).await).await
}

async fn wait(runs: &Arc<Runs>, run: RunId, after: Seq, holds: impl Fn(&Record) -> bool) -> Result<Record> {
    Follower::new(runs, run, after).await?.until(holds).await
}
