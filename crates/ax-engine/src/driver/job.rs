//! Drives a Task or a batch from the queue to its outcome.

use std::sync::Arc;

use ax_core::event::JobEvent::ChildrenEnded;
use ax_core::event::{Event, Outcome, Reason};
use ax_core::job::{Action, Interrupt};
use ax_core::sandbox::Sandbox;
use ax_core::state::{Activity, Next};
use ax_host::FileStore;

use super::{batch, task, webhook};
use crate::admission::Scheduler;
use crate::batches::Batches;
use crate::budget::{self, Budgets};
use crate::capacity::Permit;
use crate::clock::{now, sleep_until};
use crate::control;
use crate::error::{Error, Result};
use crate::hosts::Hosts;
use crate::models::Models;
use crate::network::Networks;
use crate::prepare::Preparations;
use crate::run::{Log, Run};

pub(crate) struct JobDriver {
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) hosts: Arc<Hosts>,
    pub(crate) preparations: Arc<Preparations>,
    pub(crate) models: Arc<Models>,
    pub(crate) budgets: Arc<Budgets>,
    pub(crate) networks: Arc<Networks>,
    pub(crate) files: Arc<FileStore>,
    pub(crate) batches: Arc<Batches>,
}

impl JobDriver {
    pub(super) async fn drive(&self, run: &Arc<Run>) -> Result<()> {
        let node = &run.runs.node;
        loop {
            run.forget_kicks();
            let permit = run.take_permit();
            let log = self.preparations.lock(run).await?;
            match log.next(now(), Activity { is_calling_model: self.budgets.is_calling(run), is_busy: false }) {
                Next::ChargeLostCall => {
                    drop(log);
                    self.budgets.charge_lost_call(run).await?;
                }
                Next::Delete => {
                    drop(log);
                    return super::delete(run, &self.files, &self.budgets).await;
                }
                Next::Prepare | Next::Job(Action::Start) if !node.takes_runs() => return Ok(()),
                Next::Job(Action::Notify) if node.is_api_only() => return Ok(()),
                Next::Prepare => self.preparations.prepare(run, log).await?,
                Next::Job(Action::Log(events)) => drop(log.append(events).await?),
                Next::Job(Action::Start) => {
                    if !self.start(run, log, permit).await? {
                        return Ok(());
                    }
                }
                Next::Job(Action::EndChildren) => {
                    drop(log);
                    control::cancel_children(&run.runs, run.id).await?;
                    budget::close_accounts(run).await?;
                    run.append(vec![Event::Job(ChildrenEnded)]).await?;
                }
                Next::Job(Action::Notify) => webhook::post(&self.networks, run, log).await?,
                Next::Job(Action::Idle) | Next::Turn(_) => return Ok(()),
            }
        }
    }

    /// Starts the run, or returns false if it must wait in the queue. `granted` is the scheduler's permit, if any.
    async fn start(&self, run: &Arc<Run>, log: Log, granted: Option<Permit>) -> Result<bool> {
        if let Some(obstacle) = self.models.obstacle(run, &log).await? {
            log.append(vec![obstacle]).await?;
            // A client may have sent the key before that event was visible.
            return self.models.resume_with_key(run).await.map(|()| true);
        }
        if let Some(why) = self.scheduler.never_fits(&run.name.atespace, &log.summary) {
            let ending = log.summary.ending(Outcome::failed(Reason::Unschedulable, why));
            return log.append(vec![ending]).await.map(|_| true);
        }
        let resources = log.summary.resources();
        let granted = granted.filter(|permit| permit.is_for(resources));
        let Some(permit) = granted.or_else(|| self.scheduler.admit_task(run, resources)) else {
            if log.summary.wake_at().is_some() {
                run.runs.timer_set.notify_one();
            }
            return Ok(false);
        };
        // The permit is kept meanwhile, so that the rest of the queue stays out of memory.
        if run.runs.free_space.check().is_err() {
            drop(log);
            return match run.when_room(|| std::future::ready(run.runs.free_space.check())).await {
                Ok(()) | Err(Error::DiskFull(_)) => Ok(true),
                Err(error) => Err(error),
            };
        }
        match log.batch() {
            Some(_) => batch::execute(&self.batches, &self.models, run, log, permit).await?,
            None => task::execute(&self.hosts, &self.files, run, log, permit).await?,
        }
        Ok(true)
    }
}

/// Returns once the work of a Task or a batch is to stop.
pub(super) async fn interrupt(run: &Arc<Run>) -> Result<Interrupt> {
    let mut changes = run.changes();
    loop {
        let log = run.lock().await?;
        if log.must_stop() {
            return Ok(Interrupt::Asked);
        }
        if let Some(events) = Sandbox::pause_if_expired(&log.summary, now()) {
            log.append(events).await?;
            continue;
        }
        let deadline = log.summary.deadline();
        if deadline.is_some_and(|deadline| deadline <= now()) {
            return Ok(Interrupt::DeadlineExceeded);
        }
        drop(log);
        tokio::select! {
            _ = changes.changed() => {}
            () = sleep_until(deadline) => {}
            () = run.runs.node.draining.cancelled() => return Ok(Interrupt::Drained),
        }
    }
}
