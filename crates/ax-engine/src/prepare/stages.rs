//! Finds, starts and shares the runs that are stages of a preparation. Their results are in their logs, and memory
//! tracks only who waits for which.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ax_core::Timestamp;
use ax_core::event::{Event, Reason};
use ax_core::id::{Atespace, RunId, Seq};
use ax_core::prepare::{Report, StagePlan};
use ax_core::resource::{Kind, Name};
use ax_core::summary::{Need, Phase};
use ax_host::{FileStore, Pin};
use ax_store::{Filter, Record};
use futures::TryStreamExt;
use tokio::sync::{Mutex, OnceCell};

use crate::error::{Error, Result, unless_deleted};
use crate::run::{Change, Follower, Runs};
use crate::{control, output, paging};

/// How long a stage keeps running with nobody waiting. A Task that is edited stops waiting for a moment.
const GRACE: Duration = Duration::from_millis(500);
/// How many finished stages of each kind a Workspace keeps.
pub(crate) const KEPT: usize = 8;

pub(crate) struct Stages {
    runs: Arc<Runs>,
    files: Arc<FileStore>,
    /// Locked while a stage is looked for and started.
    shares: Mutex<HashMap<RunId, Weak<SharedStage>>>,
}

/// A shared handle on a stage. A stage that still runs is cancelled once the last handle is dropped.
pub(crate) struct SharedStage {
    stages: Arc<Stages>,
    pub(crate) record: Record,
    /// The stage was being cancelled before anybody here waited for it, so its failure calls for a retry.
    pub(crate) was_abandoned: bool,
    is_out_of_budget: AtomicBool,
    report: OnceCell<(Report, Vec<Pin>)>,
}

impl Stages {
    pub(super) fn new(runs: Arc<Runs>, files: Arc<FileStore>) -> Self {
        Self { runs, files, shares: Mutex::default() }
    }

    /// Returns the stage that `order` names. If it is not running, and has no completed run created at or after
    /// `since`, this starts it, with the events from `turn`.
    pub(crate) async fn join<Turn: Future<Output = Result<Vec<Event>>>>(
        self: &Arc<Self>,
        atespace: &Atespace,
        plan: &StagePlan,
        since: Timestamp,
        turn: impl Fn() -> Turn,
    ) -> Result<Arc<SharedStage>> {
        loop {
            match self.try_to_join(atespace, plan, since, turn()).await {
                // Another server is starting the same stage.
                Err(Error::Exists(_) | Error::Held(_) | Error::Unavailable(_)) => {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                joined => return joined,
            }
        }
    }

    async fn try_to_join(
        self: &Arc<Self>,
        atespace: &Atespace,
        plan: &StagePlan,
        since: Timestamp,
        turn: impl Future<Output = Result<Vec<Event>>>,
    ) -> Result<Arc<SharedStage>> {
        let name = Name { atespace: atespace.clone(), kind: plan.kind, name: plan.name.clone() };
        let mut shares = self.shares.lock().await;
        let found = self.runs.store.find(&name).await?;
        if found.as_ref().is_some_and(|found| found.summary.stage.as_ref() != Some(&plan.id)) {
            return Err(Error::Conflict(format!("{name} has the name that a stage needs; delete it")));
        }
        let shared = found.as_ref().and_then(|found| shares.get(&found.id)?.upgrade());
        let is_usable = |record: &Record| match record.summary.status.phase {
            Phase::Completed if record.summary.created >= since => true,
            // An ended stage is not replaced until those who wait for it have read its result.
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
                    && match self.runs.open(&found).lock().await {
                        Err(Error::Held(_)) => false,
                        log => log?.cancel().is_empty(),
                    };
                (found, is_stopping)
            }
            old => (self.replace(&name, old, [plan.events.clone(), turn.await?].concat()).await?, false),
        };
        let share = Arc::new(SharedStage {
            stages: self.clone(),
            record,
            was_abandoned,
            is_out_of_budget: false.into(),
            report: OnceCell::new(),
        });
        shares.retain(|_, share| share.strong_count() > 0);
        shares.insert(share.record.id, Arc::downgrade(&share));
        Ok(share)
    }

    /// Deletes a Workspace's finished stages that nobody uses, but for the newest `kept` of each stage.
    pub(crate) async fn prune(&self, workspace: RunId, kept: usize) -> Result<()> {
        self.prune_before(workspace, kept, Timestamp::MIN).await
    }

    /// Like [`Self::prune`], but it keeps none that was created before `since`.
    pub(crate) async fn prune_before(&self, workspace: RunId, kept: usize, since: Timestamp) -> Result<()> {
        let stages: Vec<_> = self.runs.records(Filter::ChildrenOf(workspace)).try_collect().await?;
        let mut counts = HashMap::<_, usize>::new();
        for record in stages.iter().rev().filter(|record| record.summary.status.phase.is_ended()) {
            let count = counts.entry(record.summary.stage.as_ref().map(|stage| stage.stage)).or_default();
            *count += 1;
            if (*count > kept || record.summary.created < since) && !is_shared(&*self.shares.lock().await, record.id) {
                control::delete(&self.runs, record).await?;
            }
        }
        Ok(())
    }

    /// Deletes every stage of a Workspace that is gone.
    pub(crate) async fn forget(&self, workspace: RunId) -> Result<()> {
        control::delete_children(&self.runs, workspace).await
    }
}

fn is_shared(shares: &HashMap<RunId, Weak<SharedStage>>, stage: RunId) -> bool {
    shares.get(&stage).is_some_and(|share| share.strong_count() > 0)
}

impl Stages {
    /// Replaces a stage with a new run in one commit, so that its name always resolves.
    async fn replace(&self, name: &Name, old: Option<Record>, events: Vec<Event>) -> Result<Record> {
        let (mut changes, _hold) = (Vec::new(), self.files.hold());
        if let Some(old) = old {
            let log = self.runs.open(&old).lock().await?;
            if log.files.values().any(|snapshot| *snapshot != ax_snapshot::empty()) {
                self.files.marks.add(&name.atespace)?;
            }
            changes.push(Change::Delete(log));
        }
        changes.push(Change::create(&self.runs.open_new(name), events));
        self.runs.commit(changes).await?.pop().ok_or_else(|| Error::Internal("a stage was not created".into()))
    }

    /// Cancels a stage that nobody here waits for, unless another server is preparing a Task, which might wait for it.
    async fn abandon(&self, stage: &Record) -> Result<()> {
        let mut waiting = self.runs.records(Filter::Needing(Need::Resource, Some(stage.name.atespace.clone())));
        while let Some(task) = waiting.try_next().await? {
            if task.summary.status.reason == Some(Reason::Preparing)
                && self.runs.placement.holder(task.id).await?.is_some()
            {
                return Ok(());
            }
        }
        let shares = self.shares.lock().await;
        if is_shared(&shares, stage.id) {
            return Ok(());
        }
        let asked = self.runs.open(stage).decide(|state| Ok(state.cancel())).await;
        drop(shares);
        if matches!(asked, Err(Error::Held(_))) { control::cancel(&self.runs, stage).await } else { asked }.map(drop)
    }
}

impl SharedStage {
    pub(crate) fn is_under_way(&self) -> bool {
        !self.record.summary.status.phase.is_ended() && !self.report.initialized()
    }

    pub(super) fn is_out_of_budget(&self) -> bool {
        self.is_out_of_budget.load(Ordering::Relaxed)
    }

    /// Waits until the stage has ended, or fails with `Deleted`. The stage's files stay pinned while this handle lives.
    pub(crate) async fn report(&self) -> Result<&Report> {
        Ok(&self.report.get_or_try_init(|| self.read()).await?.0)
    }

    async fn read(&self) -> Result<(Report, Vec<Pin>)> {
        let (Stages { runs, files, .. }, mut record) = (&*self.stages, self.record.clone());
        if !record.summary.status.phase.is_ended() {
            let (run, follower) = (runs.open(&record), Follower::new(runs, record.id, record.last_seq).await?);
            let is_stuck = |now: &Record| now.summary.status.reason == Some(Reason::BudgetExceeded);
            record = follower.until(|now| now.summary.status.phase.is_ended() || is_stuck(now)).await?;
            if !record.summary.status.phase.is_ended() {
                // Waiting for a higher budget would hold up every later Task that needs this stage.
                self.is_out_of_budget.store(true, Ordering::Relaxed);
                record = control::cancel(runs, &record).await?;
            }
            if record.name.kind == Kind::Conversation {
                // What the planner left running would go on changing its files.
                let _workspace = run.workspace.lock().await;
                run.discard_host().await;
            }
        }
        let (mut report, _hold) = (Report::default(), files.hold());
        let mut entries = paging::entries(&runs.store, record.id, Seq(0), runs.reread(&record).await?.last_seq);
        while let Some(mut entry) = entries.try_next().await? {
            output::fetch(files, &record, &mut entry).await?;
            report.apply(&entry.event);
        }
        let pins = report.snapshots().map(|snapshot| files.pin(&record.name.atespace, snapshot)).collect();
        Ok((report, pins))
    }
}

impl Drop for SharedStage {
    fn drop(&mut self) {
        if !self.is_under_way() || self.stages.runs.node.draining.is_cancelled() {
            return;
        }
        let (stages, stage) = (self.stages.clone(), self.record.clone());
        self.stages.runs.node.drivers.spawn(async move {
            tokio::time::sleep(GRACE).await;
            if let Err(error) = unless_deleted(stages.abandon(&stage).await) {
                tracing::warn!("cannot cancel {}, which nobody waits for: {error}", stage.name);
            }
        });
    }
}
