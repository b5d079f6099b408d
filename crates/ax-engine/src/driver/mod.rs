//! The driver of a run asks ax-core what comes next, does that, and leaves when there is nothing to do.
//!
//! A driver that fails is treated as a crash of that run alone: its host is discarded, and it goes on from its log.

mod batch;
mod command;
mod conversation;
mod idleness;
mod job;
mod task;
mod webhook;

use std::sync::Arc;
use std::time::Duration;

use ax_core::event::{Outcome, Reason};
use ax_core::resource::Kind;
use ax_host::FileStore;
use tokio::sync::mpsc;

pub(crate) use self::conversation::ConversationDriver;
pub(crate) use self::job::JobDriver;
use crate::budget::Budgets;
use crate::control;
use crate::error::{Error, Result};
use crate::mcp::Connections;
use crate::run::{DiskWait, Run, Undriven};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How many permanent errors fail a run. One is not enough, because it may come from a race.
const MOST_FAULTS: u32 = 3;

pub(crate) struct Supervisor {
    pub(crate) jobs: Arc<JobDriver>,
    pub(crate) conversations: Arc<ConversationDriver>,
}

impl Supervisor {
    pub(crate) async fn start_drivers(self: Arc<Self>, mut undriven: mpsc::UnboundedReceiver<Undriven>) {
        while let Some((run, counted)) = undriven.recv().await {
            let supervisor = self.clone();
            tokio::spawn(async move { (supervisor.supervise(run).await, drop(counted)) });
        }
    }

    async fn supervise(self: Arc<Self>, run: Arc<Run>) {
        let (node, mut pause, mut faults) = (&run.runs.node, FIRST_PAUSE, 0);
        let mut disk = DiskWait::default();
        loop {
            let servers = Arc::new(Connections::default());
            // The driver has a task of its own, so that a panic is one more fault to recover from.
            let driving = tokio::spawn(self.clone().drive(run.clone(), servers.clone()));
            let ended = driving.await.unwrap_or_else(|panic| Err(panic.into()));
            servers.close_all().await;
            run.discard_host().await;
            let is_idle = match ended {
                Ok(()) => node.takes_runs(),
                Err(Error::Stopping) => false,
                // Another server claimed the run first.
                Err(Error::Held(_)) if !run.is_claimed() => false,
                // The error may be about another run, so ask the store whether this one was deleted.
                Err(_) if matches!(run.runs.store.get(run.id).await, Ok(None)) => false,
                Err(Error::DiskFull(_)) if disk.wait(&run).await.is_ok_and(|is_time| is_time) => {
                    // If this cannot be logged, the driver soon finds out why.
                    let _ = run.decide(|state| Ok(state.disk_freed())).await;
                    continue;
                }
                Err(error) => {
                    faults += u32::from(!error.is_transient());
                    if error.is_transient() || faults < MOST_FAULTS {
                        tracing::error!("{} is held up, and goes on in {pause:?}: {error}", run.name);
                        if node.stopping.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() {
                            return;
                        }
                        pause = LONGEST_PAUSE.min(pause * 2);
                        continue;
                    }
                    run.forget_kicks();
                    if give_up(&run, &error).await.is_err_and(|error| error.is_transient()) {
                        continue;
                    }
                    true
                }
            };
            if run.dismiss_driver(is_idle) || node.stopping.is_cancelled() {
                return;
            }
            (pause, faults, disk) = (FIRST_PAUSE, 0, DiskWait::default());
        }
    }

    async fn drive(self: Arc<Self>, run: Arc<Run>, servers: Arc<Connections>) -> Result<()> {
        match run.name.kind {
            Kind::Task | Kind::Sandbox => self.jobs.drive(&run).await,
            _ => self.conversations.drive(&run, &servers).await,
        }
    }
}

/// Fails the Task or the turn. If neither is open, or the log is unreadable, the run stays as it is until its next
/// kick.
async fn give_up(run: &Arc<Run>, error: &Error) -> Result<()> {
    tracing::error!("{} cannot go on: {error}", run.name);
    if run.name.kind == Kind::Conversation
        && let Err(error) = control::cancel_children(&run.runs, run.id).await
    {
        tracing::error!("cannot cancel the sub-agents of {}: {error}", run.name);
    }
    let outcome = Outcome::failed(Reason::InternalError, error.to_string());
    run.decide(|state| Ok(Vec::from_iter(state.end(outcome)))).await.map(drop)
}

/// Removes a run that is terminating, and its children first.
async fn delete(run: &Arc<Run>, files: &FileStore, budgets: &Budgets) -> Result<()> {
    let _workspace = run.workspace.lock().await;
    run.discard_host().await;
    control::delete_children(&run.runs, run.id).await?;
    let _hold = files.hold();
    files.marks.add(&run.name.atespace)?;
    budgets.delete(run).await
}
