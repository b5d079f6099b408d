//! Finds, starts and shares the runs that are steps of a preparation. What they came to is in their logs; memory
//! only knows who waits for which.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ax_core::Timestamp;
use ax_core::event::{Event, Reason};
use ax_core::id::{Atespace, RunId, Seq};
use ax_core::prepare::{Order, Report};
use ax_core::resource::{Kind, Name};
use ax_core::summary::{Need, Phase};
use ax_store::{Filter, Record};
use futures::TryStreamExt;
use tokio::sync::{Mutex, OnceCell};

use crate::error::{Error, Result};
use crate::files::Pin;
use crate::requests;
use crate::run::{Change, Follower, commit, new_id};
use crate::server::Server;

/// How long a step runs on with nobody waiting. A Task that is edited lets go of it for a moment.
const GRACE: Duration = Duration::from_millis(500);
/// How many finished steps of each stage a Workspace keeps.
pub(crate) const KEPT: usize = 8;

/// Locked while a step is looked for and started.
#[derive(Default)]
pub(crate) struct Steps(Mutex<HashMap<RunId, Weak<Share>>>);

/// An interest in a step. The step is cancelled once the last is dropped.
pub(super) struct Share {
    server: &'static Server,
    pub(super) record: Record,
    /// It was told to stop before anybody here waited for it, so its failure is nobody's.
    pub(super) was_abandoned: bool,
    report: OnceCell<(Report, Vec<Pin>)>,
}

impl Steps {
    /// The step that `order` names. It is started, with what `turn` adds, unless it is under way or has completed
    /// after a start no earlier than `since`.
    pub(super) async fn join(
        server: &'static Server,
        atespace: &Atespace,
        order: &Order,
        since: Timestamp,
        turn: impl Future<Output = Result<Vec<Event>>>,
    ) -> Result<Arc<Share>> {
        let name = Name { atespace: atespace.clone(), kind: order.kind, name: order.name.clone() };
        let mut shares = server.steps.0.lock().await;
        let found = server.store.find(&name).await?;
        if found.as_ref().is_some_and(|found| found.summary.step.as_ref() != Some(&order.step)) {
            return Err(Error::Conflict(format!("{name} has the name that a step needs; delete it")));
        }
        let shared = found.as_ref().and_then(|found| shares.get(&found.id)?.upgrade());
        let is_usable = |record: &Record| match record.summary.status.phase {
            Phase::Completed if record.summary.created >= since => true,
            // Those who wait for it get to read it before it is replaced.
            Phase::Completed | Phase::Failed => shared.as_ref().is_some_and(|share| !share.report.initialized()),
            _ => true,
        };
        let (record, was_abandoned) = match found {
            Some(found) if is_usable(&found) => {
                if let Some(shared) = shared {
                    return Ok(shared);
                }
                let is_open = !found.summary.status.phase.is_ended();
                let is_stopping = is_open
                    && match requests::open(server, &found).lock().await {
                        Err(Error::Held(_)) => false,
                        log => log?.cancel().is_empty(),
                    };
                (found, is_stopping)
            }
            old => (replace(server, &name, old, [order.events.clone(), turn.await?].concat()).await?, false),
        };
        let share = Arc::new(Share { server, record, was_abandoned, report: OnceCell::new() });
        shares.retain(|_, share| share.strong_count() > 0);
        shares.insert(share.record.id, Arc::downgrade(&share));
        Ok(share)
    }

    /// Deletes a Workspace's finished steps that nobody uses, but for the newest `kept` of each stage.
    pub(crate) async fn prune(server: &'static Server, workspace: RunId, kept: usize) -> Result<()> {
        let steps: Vec<_> = server.records(Filter::ChildrenOf(workspace)).try_collect().await?;
        let mut counts = HashMap::<_, usize>::new();
        for record in steps.iter().rev().filter(|record| record.summary.status.phase.is_ended()) {
            let count = counts.entry(record.summary.step.as_ref().map(|step| step.stage)).or_default();
            *count += 1;
            if *count > kept && !is_shared(&*server.steps.0.lock().await, record.id) {
                requests::delete(server, record).await?;
            }
        }
        Ok(())
    }

    /// Deletes every step of a Workspace that is gone.
    pub(crate) async fn forget(server: &'static Server, workspace: RunId) -> Result<()> {
        let steps = server.records(Filter::ChildrenOf(workspace));
        steps.try_for_each_concurrent(16, async |step| requests::delete(server, &step).await).await
    }
}

fn is_shared(shares: &HashMap<RunId, Weak<Share>>, step: RunId) -> bool {
    shares.get(&step).is_some_and(|share| share.strong_count() > 0)
}

/// One commit, so that the name never stands for nothing.
async fn replace(server: &'static Server, name: &Name, old: Option<Record>, events: Vec<Event>) -> Result<Record> {
    let (mut changes, _hold) = (Vec::new(), server.files.hold().await);
    if let Some(old) = old {
        let log = requests::open(server, &old).lock().await?;
        if log.files.values().any(|snapshot| *snapshot != ax_snapshot::empty()) {
            server.files.mark_garbage(&name.atespace)?;
        }
        changes.push(Change::Delete(log));
    }
    changes.push(Change::create(&server.runs.open(server, new_id(), name), events));
    commit(server, changes).await?.pop().ok_or_else(|| Error::Internal("a step was not created".into()))
}

impl Share {
    pub(super) fn is_under_way(&self) -> bool {
        !self.record.summary.status.phase.is_ended() && !self.report.initialized()
    }

    /// Waits until the step has ended. Its files are kept for as long as this is. `NotFound` if it is deleted.
    pub(super) async fn report(&self) -> Result<&Report> {
        Ok(&self.report.get_or_try_init(|| self.read()).await?.0)
    }

    async fn read(&self) -> Result<(Report, Vec<Pin>)> {
        let (server, record) = (self.server, &self.record);
        if !record.summary.status.phase.is_ended() {
            let (run, follower) = (requests::open(server, record), Follower::new(server, record.id, record.last_seq));
            let is_stuck = |now: &Record| now.summary.status.reason == Some(Reason::BudgetExceeded);
            let now = follower.await?.until(|now| now.summary.status.phase.is_ended() || is_stuck(now)).await?;
            if !now.summary.status.phase.is_ended() {
                // Waiting for a higher budget would hold up every later Task that needs this step.
                requests::cancel(server, &now).await?;
            }
            if record.name.kind == Kind::Conversation {
                // What the planner left running would go on changing its files.
                let _workspace = run.workspace.lock().await;
                run.discard_sandbox().await;
            }
        }
        let (mut report, mut after, _hold) = (Report::default(), Seq(0), server.files.hold().await);
        loop {
            let page = server.store.read(record.id, after).await?;
            let Some(last) = page.last() else { break };
            after = last.seq;
            for mut entry in page {
                crate::output::fetch(&server.files, record, &mut entry).await?;
                report.apply(&entry.event);
            }
        }
        let pins = report.files.values().map(|snapshot| server.files.pin(&record.name.atespace, *snapshot)).collect();
        Ok((report, pins))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if !self.is_under_way() || self.server.draining.is_cancelled() {
            return;
        }
        let (server, step) = (self.server, self.record.clone());
        server.drivers.spawn(async move {
            tokio::time::sleep(GRACE).await;
            if let Err(error) = abandon(server, &step).await
                && !matches!(error, Error::NotFound(_))
            {
                tracing::warn!("cannot cancel {}, which nobody waits for: {error}", step.name);
            }
        });
    }
}

/// Who waits for which step on another server is not known, so any Task that is being prepared there may.
async fn abandon(server: &'static Server, step: &Record) -> Result<()> {
    let mut waiting = server.records(Filter::Needing(Need::Resource, Some(step.name.atespace.clone())));
    while let Some(cluster) = server.peers()
        && let Some(task) = waiting.try_next().await?
    {
        if task.summary.status.reason == Some(Reason::Preparing) && cluster.holder(task.id).await?.is_some() {
            return Ok(());
        }
    }
    let shares = server.steps.0.lock().await;
    if is_shared(&shares, step.id) {
        return Ok(());
    }
    let asked = requests::open(server, step).decide(|state| Ok(state.cancel())).await;
    drop(shares);
    if matches!(asked, Err(Error::Held(_))) { requests::cancel(server, step).await } else { asked }.map(drop)
}
