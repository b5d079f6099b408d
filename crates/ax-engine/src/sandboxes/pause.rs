//! Pauses a Sandbox without losing a process. Where a suspension would lose one, the host stays, with all of them stopped.

use std::sync::Arc;

use ax_core::event::SandboxEvent::{ProcessesLost, ProcessesStopped};
use ax_core::event::TaskEvent::SuspendFailed;
use ax_core::event::{Event, Reason};
use ax_core::idle::AutoSuspend;
use ax_core::job::Interrupt;
use ax_core::sandbox::Sandbox;
use ax_core::state::State;
use ax_core::summary::Phase;
use ax_core::task::Stop;
use ax_store::Record;

use super::{rewind, state_of};
use crate::capacity::Lent;
use crate::error::{Error, Result};
use crate::run::{Run, RunHost};

/// Returns once no process runs, and the files are saved. The Sandbox's next call lets it go on.
pub async fn pause(run: &Arc<Run>) -> Result<Record> {
    state_of(run, &*run.lock().await?)?;
    run.decide(|state| Sandbox::pause(&state.summary)).await?;
    let rests = |state: &State| {
        let status = &state.summary.status;
        status.phase != Phase::Running || status.reason == Some(Reason::Paused) || !state.summary.spec.paused
    };
    run.runs.node.stopping.run_until_cancelled(run.until(rests)).await.ok_or(Error::Stopping)??;
    let record = run.lock().await?.record();
    match record.summary.status.suspend_failure().filter(|_| !record.summary.spec.paused) {
        Some(why) => Err(Error::Conflict(format!("{} was not paused: {why}", run.name))),
        None => Ok(record),
    }
}

/// Ends the processes of a paused Sandbox, wherever they are kept. Its files stay as they are.
pub async fn end_processes(run: &Arc<Run>) -> Result<()> {
    let log = run.lock().await?;
    let (record, has_any) = (log.record(), log.summary.memory.is_some() || run.host().is_some());
    drop(log);
    if has_any {
        rewind(run, &record, &uuid::Uuid::new_v4().to_string(), record.last_seq).await?;
        run.append(vec![Event::Sandbox(ProcessesLost)]).await?;
    }
    Ok(())
}

/// The driver's part in a pause. It returns why the host is to stop, or else None once the pause is over.
pub(crate) async fn hold(run: &Arc<Run>, host: &RunHost) -> Result<Option<Stop>> {
    host.usage.close();
    // The calls that came before the pause start their commands first.
    drop(host.commands.starts.write().await);
    let Ok(processes) = host.process_count().await else { return Ok(Some(Stop::Interrupted(Interrupt::Lost))) };
    if host.can_run_on() || (processes == 0 && host.commands.is_unused()) {
        return Ok(Some(Stop::AutoSuspend(AutoSuspend::Paused)));
    }
    let stopping = async {
        let stopped = host.stop_processes().await?;
        let _workspace = run.workspace.lock().await;
        run.save_files(host).await.map(|()| stopped)
    };
    match stopping.await {
        Ok(_stopped) => {
            host.lend(Lent::CpuAndSlot);
            let event = Event::Sandbox(ProcessesStopped);
            run.decide(|state| Ok(Vec::from_iter(state.summary.spec.paused.then_some(event)))).await?;
            run.until(|state| state.summary.status.reason != Some(Reason::Paused)).await?;
            host.lend(Lent::Nothing);
        }
        Err(error) => {
            let message = format!("it runs on, since it could not be stopped and saved: {error}");
            run.append(vec![Event::Task(SuspendFailed { message })]).await?;
        }
    }
    host.usage.reopen();
    run.kick();
    Ok(None)
}
