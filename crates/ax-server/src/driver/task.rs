//! Drives a Task: from the queue into a sandbox, and from there to its outcome.

use std::sync::Arc;
use std::time::Duration;

use ax_core::event::{Event, Outcome, Reason};
use ax_core::task::{Step, Stop};

use super::{command, notify};
use crate::error::Result;
use crate::run::{Log, Run, now};
use crate::sandbox::{Plan, Provision, RunSandbox, snapshot_events};
use crate::scheduler::Permit;
use crate::{quota, task_model, workspaces};

/// A pull that takes longer shows in the Task's status.
const QUICK_PULL: Duration = Duration::from_millis(200);

pub(super) async fn drive(run: Arc<Run>) -> Result<()> {
    loop {
        run.forget_kicks();
        let permit = run.take_permit();
        let log = run.lock().await?;
        match log.task.next(&log.summary, now()) {
            _ if crate::budget::has_lost_calls(&run, &log) => {
                drop(log);
                crate::budget::charge_lost_call(&run).await?;
            }
            Step::Log(events) => drop(log.append(events).await?),
            Step::Execute if !run.server.takes_runs() => return Ok(()),
            Step::Notify if run.server.is_api_only() => return Ok(()),
            Step::Execute if workspaces::is_due(&log) => workspaces::prepare(&run, log).await?,
            Step::Execute => {
                if let Some(obstacle) = task_model::obstacle(&run, &log).await? {
                    task_model::log(&run, log, obstacle).await?;
                    continue;
                }
                let resources = log.summary.resources();
                let over_quota = || quota::never_fits(&quota::of(run.server, &run.name.atespace), &log.summary);
                if let Some(why) = run.server.scheduler.never_fits(run.server, resources).or_else(over_quota) {
                    log.append(vec![Event::Ended(Outcome::failed(Reason::Unschedulable, why))]).await?;
                    continue;
                }
                let permit = permit.filter(|permit| permit.is_for(resources));
                let Some(permit) = permit.or_else(|| run.server.scheduler.request(&run, resources)) else {
                    return Ok(());
                };
                match log.summary.parallel {
                    Some(parallel) => super::batch::execute(&run, log, permit, parallel).await?,
                    None => execute(&run, log, &permit).await?,
                }
            }
            Step::Delete => {
                drop(log);
                return super::delete(&run).await;
            }
            Step::EndChildren => {
                drop(log);
                crate::children::cancel_all(run.server, run.id).await?;
                run.append(vec![Event::ChildrenEnded]).await?;
            }
            Step::Notify => notify::post(&run, log).await?,
            Step::Idle => return Ok(()),
        }
    }
}

/// Gives nothing if the Task has changed meanwhile, and is no longer to run as it was.
async fn provide(run: &Arc<Run>, log: Log) -> Result<Option<(Log, Result<Provision, Outcome>)>> {
    let plan = Plan::of(&log);
    let mut gathering = std::pin::pin!(Provision::gather(run, &plan));
    if plan.profile.image.is_empty() {
        return Ok(Some((log, gathering.await)));
    }
    drop(log);
    let is_wanted = |log: &Log| {
        log.task.next(&log.summary, now()) == Step::Execute
            && !workspaces::is_due(log)
            && log.summary.profile() == plan.profile
    };
    let gathered = match tokio::time::timeout(QUICK_PULL, &mut gathering).await {
        Ok(gathered) => gathered,
        Err(_) => {
            let log = run.lock().await?;
            if !is_wanted(&log) {
                return Ok(None);
            }
            log.append(vec![Event::waiting(Reason::PullingImage, format!("pulling {}", plan.profile.image))]).await?;
            tokio::select! {
                gathered = gathering => gathered,
                told = command::told_to_stop(run) => return told.map(|_| None),
            }
        }
    };
    Ok(Some(run.lock().await?).filter(is_wanted).map(|log| (log, gathered)))
}

async fn fail(log: Log, outcome: Outcome) -> Result<()> {
    let events = log.task.stopped(&log.summary, Stop::Failed(outcome), None, now());
    log.append(events).await.map(drop)
}

async fn execute(run: &Arc<Run>, log: Log, permit: &Permit) -> Result<()> {
    let (log, provision) = match provide(run, log).await? {
        Some((log, Ok(provision))) => (log, provision),
        Some((log, Err(outcome))) => return fail(log, outcome).await,
        None => return Ok(()),
    };
    let (plan, intent) = (Plan::of_attempt(&log), provision.event(&log).into_iter().chain([Event::Started]).collect());
    let (files, atespace) = (&run.server.files, &run.name.atespace);
    // Once the start is logged, nothing names the memory.
    let memory = if plan.memory.is_some() { Some(files.hold().await) } else { None };
    // An empty sandbox is no effect, nor is a restored one that stands still, so it is built while the intent is synced.
    let (started, sandbox) = tokio::join!(log.append(intent), RunSandbox::start(run, plan, provision));
    started?;
    let restores = memory.is_some();
    if restores {
        drop(memory);
        files.mark_garbage(atespace)?;
    }
    let sandbox = match sandbox {
        Ok(sandbox) => run.sandbox.lock().insert(sandbox).clone(),
        Err(outcome) if restores => {
            return run.append(vec![command::memory_lost(outcome.message), Event::Resumed]).await.map(drop);
        }
        Err(outcome) => return fail(run.lock().await?, outcome).await,
    };
    // Requests may be waiting for it.
    run.kick();
    let command::End { mut stop, exit_code, mut events, checkpoint } = command::run(run, &sandbox, permit).await?;

    sandbox.vacate().await;
    // A command that got over the loss of a child has not failed.
    // Under gVisor the whole sandbox is killed.
    let is_lost = matches!(&stop, Stop::Failed(outcome) if outcome.reason == Some(Reason::SandboxFailed));
    if (is_lost || (stop == Stop::Exited && exit_code != Some(0))) && sandbox.sandbox.oom_killed() {
        let message = "it ran out of memory; raise resources.limits.memory (--memory)";
        stop = Stop::Failed(Outcome::failed(Reason::OomKilled, message));
    }
    let _workspace = run.workspace.lock().await;
    let snapshot = sandbox.snapshot(run).await;
    if let Some(checkpoint) = checkpoint.filter(|_| snapshot.is_ok()) {
        let stored = async {
            checkpoint?;
            sandbox.store_memory(run).await
        };
        events.push(stored.await.unwrap_or_else(command::memory_lost));
    }
    let log = run.lock().await?;
    events.extend(snapshot_events(&log, &snapshot));
    if let Err(error) = snapshot {
        let unsaved = || Outcome::failed(Reason::SnapshotFailed, format!("its files could not be saved: {error}"));
        stop = Stop::Failed(sandbox.over_disk_limit().unwrap_or_else(unsaved));
    }
    events.extend(log.task.stopped(&log.summary, stop, exit_code, now()));
    log.append(events).await?;
    run.discard_sandbox().await;
    Ok(())
}
