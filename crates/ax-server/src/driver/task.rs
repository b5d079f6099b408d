//! Drives a Task: from the queue into a sandbox, and from there to its outcome.

use std::sync::Arc;

use ax_core::event::{Event, Outcome, Reason};
use ax_core::task::{Step, Stop};

use super::command;
use crate::error::Result;
use crate::run::{Log, Run, now};
use crate::sandbox::{Plan, RunSandbox, changed};
use crate::workspaces;

pub(super) async fn drive(run: Arc<Run>) -> Result<()> {
    loop {
        run.forget_kicks();
        let permit = run.take_permit();
        let log = run.lock().await?;
        match log.task.next(&log.summary, now()) {
            Step::Log(events) => drop(log.append(events).await?),
            Step::Execute if run.server.draining.is_cancelled() => return Ok(()),
            Step::Execute if workspaces::is_due(&log) => workspaces::prepare(&run, log).await?,
            Step::Execute => {
                let resources = log.summary.resources();
                if let Some(why) = run.server.scheduler.never_fits(resources) {
                    log.append(vec![Event::Ended(Outcome::failed(Reason::Unschedulable, why))]).await?;
                    continue;
                }
                let Some(_permit) = permit.or_else(|| run.server.scheduler.request(&run, resources)) else {
                    return Ok(());
                };
                execute(&run, log).await?;
            }
            Step::Delete => {
                drop(log);
                return super::delete(&run).await;
            }
            Step::Notify | Step::Idle => return Ok(()),
        }
    }
}

async fn execute(run: &Arc<Run>, log: Log) -> Result<()> {
    let plan = Plan::of(&log);
    // An empty sandbox is no effect, so it is built while the intent is synced.
    let (started, sandbox) = tokio::join!(log.append(vec![Event::Started]), RunSandbox::start(run, plan));
    started?;
    let sandbox = match sandbox {
        Ok(sandbox) => run.sandbox.lock().insert(sandbox).clone(),
        Err(outcome) => {
            return run
                .decide(|state| Ok(state.task.stopped(&state.summary, Stop::Failed(outcome), None, now())))
                .await
                .map(drop);
        }
    };
    let command::End { mut stop, exit_code, mut events } = command::run(run, &sandbox).await?;

    sandbox.stop().await;
    let _workspace = run.workspace.lock().await;
    let snapshot = sandbox.snapshot(run).await;
    let log = run.lock().await?;
    match snapshot {
        Ok(files) => events.extend(changed(&log, files).map(|files| Event::FilesChanged { files })),
        Err(error) => {
            stop =
                Stop::Failed(Outcome::failed(Reason::SnapshotFailed, format!("its files could not be saved: {error}")))
        }
    }
    events.extend(log.task.stopped(&log.summary, stop, exit_code, now()));
    log.append(events).await?;
    run.discard_sandbox().await;
    Ok(())
}
