//! Follows a running Task's idleness: lends its capacity while it is frozen, logs that, and says when to suspend it.

use std::sync::Arc;
use std::time::Duration;

use ax_core::event::Event;
use ax_core::event::TaskEvent::{Frozen, Thawed};
use ax_core::idle::{AutoSuspend, IdleState, Policy};
use ax_core::job::Interrupt;
use ax_core::resource::Kind;
use ax_core::task::Stop;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::capacity::Lent;
use crate::error::{Error, Result};
use crate::run::{Run, RunHost};
use crate::sandboxes::pause;

/// A freeze while waiting for an answer is logged only if it lasts this long, since a slow stream causes many.
const WORTH_LOGGING: Duration = Duration::from_secs(1);

/// Returns once the Task should give up its host. Dropping the future thaws the Task.
pub(super) async fn until_auto_suspend(run: &Arc<Run>, host: &RunHost, has_command: bool) -> Result<Stop> {
    let frozen = watch::Sender::new(None);
    let on_freeze = |now: Option<IdleState>| {
        // A Task that waits for an answer will soon run again, and keeps its slot.
        host.lend(now.map_or(Lent::Nothing, |now| if now.waiting { Lent::Cpu } else { Lent::CpuAndSlot }));
        frozen.send_replace(now);
    };
    let watching = async {
        loop {
            let (idle, is_paused) =
                run.lock().await.map(|log| (log.summary.spec.idle.clone(), log.summary.spec.paused))?;
            if is_paused {
                match pause::hold(run, host).await? {
                    Some(stop) => return Ok(stop),
                    None => continue,
                }
            }
            let policy = match run.name.kind {
                Kind::Sandbox => Some(Policy::of_sandbox(&idle)),
                _ => Policy::of(&idle, has_command, &host.listeners),
            };
            tokio::select! {
                Some(stop) = async {
                    let idle_for = host.until_idle(policy.as_ref()?, &on_freeze).await;
                    // Where there is a command, its end tells of a sandbox that was lost.
                    idle_for.map(|time| Stop::AutoSuspend(AutoSuspend::Idle(time))).or((!has_command).then_some(Stop::Interrupted(Interrupt::Lost)))
                } => return Ok(stop),
                changed = run.until(|state| state.summary.spec.idle != idle || state.summary.spec.paused) => changed?,
            }
        }
    };
    tokio::select! {
        rest = watching => rest,
        Some(time) = async { host.usage.until(|usage| usage.sleep.is_some()).await.sleep } => Ok(Stop::AutoSuspend(AutoSuspend::Until(time))),
        Err(error) = log_freezes(run, frozen.subscribe()) => Err(error),
    }
}

/// Logs freezes and thaws after they happen, so that a thaw does not wait for a disk sync.
async fn log_freezes(run: &Arc<Run>, mut frozen: watch::Receiver<Option<IdleState>>) -> Result<()> {
    loop {
        let now = *frozen.borrow_and_update();
        if now.is_some_and(|now| now.waiting) && timeout(WORTH_LOGGING, frozen.changed()).await.is_ok() {
            continue;
        }
        let event = now.map_or(Event::Task(Thawed), |now| Event::Task(Frozen { waiting: now.waiting }));
        let is_new = |task: &ax_core::task::Task| task.frozen != now.is_some();
        run.decide(|state| Ok(Vec::from_iter(state.task().is_some_and(is_new).then_some(event)))).await?;
        frozen.changed().await.map_err(|_| Error::Stopping)?;
    }
}
