//! Lets a Task wait for its child, without the child waiting for the capacity that the Task holds.

use std::sync::Arc;
use std::time::Duration;

use ax_core::event::Reason;
use ax_core::summary::{Need, Phase};
use ax_store::Record;
use tokio::time::timeout;

use super::Children;
use crate::capacity::Capacity;
use crate::error::Result;
use crate::run::{DeltaKind, Follower, Run, Seen};

/// The delay before admission is tried again. A Task that returns to the queue keeps its old permit for a moment.
const ASK_AGAIN: Duration = Duration::from_secs(1);

impl Children {
    /// Returns the child once it has ended or has used up a budget of its own, or as it is when `patience` runs out.
    pub async fn wait(&self, run: &Arc<Run>, mut child: Record, patience: Duration) -> Result<Record> {
        let (runs, family) = (&run.runs, self.family(run.id));
        let mut follower = Follower::new(runs, child.id, child.last_seq).await?;
        let waiting = async {
            let mut told = None;
            loop {
                tokio::select! {
                                biased;
                                seen = follower.next() => match seen? {
                                    Seen::CaughtUp(now) => child = Arc::unwrap_or_clone(now),
                                    Seen::Entry(_) | Seen::Delta(_) => continue,
                                },
                                place = family.place.clone().lock_owned(), if child.summary.need == Need::Admission => {
                                    // This task outlives the request. Otherwise a parent could get all its children
                                    // admitted by disconnecting.
                                    let (held, child) = ((place, family.clone()), runs.open(&child));
                                    let capacity = self.capacity.clone();
                tokio::spawn(async move { (stand_in(&capacity, &child).await, held) });
                                    continue;
                                }
                            }
                let status = &child.summary.status;
                let lacks_budget = status.reason == Some(Reason::BudgetExceeded);
                if status.phase.is_ended() || (lacks_budget && child.summary.is_out_of_own_budget()) {
                    return Result::<()>::Ok(());
                }
                if lacks_budget {
                    tokio::spawn(take_along(run.clone(), runs.open(&child))).await??;
                }
                if let Some(approval) = &status.pending_approval
                    && told.replace(approval.id.clone()).as_ref() != Some(&approval.id)
                {
                    let (id, action) = (&approval.id, &approval.action);
                    let line = format!("its child waits for `ax approve {} --id {id}`: {action}", child.name);
                    run.show(DeltaKind::Progress, line.as_bytes());
                }
            }
        };
        timeout(patience, waiting).await.unwrap_or(Ok(()))?;
        Ok(child)
    }
}

/// Runs a child in its parent's place. Otherwise parents that wait could fill the server, and no child would start.
async fn stand_in(capacity: &Arc<Capacity>, child: &Arc<Run>) -> Result<()> {
    let runs = &child.runs;
    while let Some(now) = runs.store.get(child.id).await?
        && (now.summary.need == Need::Admission || now.summary.status.phase == Phase::Running)
    {
        let follower = Follower::new(runs, child.id, now.last_seq).await?;
        if now.summary.need == Need::Admission {
            capacity
                .admit_task(child.id, &child.name.atespace, None)
                .into_iter()
                .for_each(|permit| child.admit(permit));
            timeout(ASK_AGAIN, follower.until(|later| later.summary.need != Need::Admission)).await.ok().transpose()?;
        } else {
            follower.until(|later| later.summary.status.phase != Phase::Running).await?;
        }
    }
    Ok(())
}

/// Resumes a child that missed a raise of its parent's budget because it was still stopping.
async fn take_along(parent: Arc<Run>, child: Arc<Run>) -> Result<()> {
    if parent.lock().await?.is_at_work() {
        child.decide(|state| Ok(state.resume_for_shared_budget())).await?;
    }
    Ok(())
}
