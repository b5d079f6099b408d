//! What a program asks of a Sandbox. Each call that changes something has an id, under which the log remembers it.
//!
//! The Sandbox's driver starts and stops its host, as it does for a Task. The calls here only use that host.

mod command;
mod files;
mod follow;
pub(crate) mod memory;
pub(crate) mod pause;
mod processes;
mod shell;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use ax_core::event::Rewind;
use ax_core::id::Seq;
use ax_core::later;
use ax_core::sandbox::{Call, CallKind, Sandbox};
use ax_core::state::State;
use ax_core::summary::Phase;
use ax_host::{Use, UseGuard};
use ax_store::Record;
use tokio::sync::OwnedRwLockReadGuard;
use tokio_util::task::task_tracker::TaskTrackerToken;

pub use self::command::{Control, Exec, control, exec};
pub use self::files::{Edit, Editor, edit, edit_by, file_error};
pub use self::follow::{CommandFollower, Update};
pub use self::memory::state_with_memory;
pub use self::pause::{end_processes, pause};
pub use self::processes::{RunningCommand, running_commands};
pub use self::watch::{Watch, look};
use crate::clock::now;
use crate::error::{Error, Result};
use crate::ingress::wake;
use crate::run::{Log, Run, RunHost};
use crate::snapshots;

pub fn state_of<'a>(run: &Run, state: &'a State) -> Result<&'a Sandbox> {
    let way = "`ax create sandbox` makes one";
    state.sandbox().ok_or_else(|| Error::Invalid(format!("{} is not a Sandbox; {way}", run.name)))
}

fn earlier(run: &Run, state: &State, id: &str, kind: CallKind) -> Result<Option<Call>> {
    state_of(run, state)?.call(id, kind).map_err(|refusal| Error::refused(&run.name, refusal))
}

/// A call's use of a host. The host's driver waits for this to be dropped before it logs that the host has stopped.
pub(crate) struct Entered {
    pub(crate) host: Arc<RunHost>,
    in_use: UseGuard,
    _counted: TaskTrackerToken,
    _no_checkpoint: OwnedRwLockReadGuard<()>,
}

enum Entry {
    /// The log has this call already.
    Known(Call),
    New(Entered, Log),
}

/// Wakes the Sandbox for a call, unless the log has that call already.
async fn enter(run: &Arc<Run>, id: &str, kind: CallKind) -> Result<Entry> {
    let (mut changes, mut woken) = (run.changes(), None);
    loop {
        changes.mark_unchanged();
        let log = run.lock().await?;
        if let Some(call) = earlier(run, &log, id, kind)? {
            return Ok(Entry::Known(call));
        }
        let Some((host, in_use, _no_checkpoint)) = woken.take() else {
            drop(log);
            let (host, in_use) = wake(run, Use::Request, Duration::MAX).await?;
            let no_checkpoint = host.commands.starts.clone().read_owned().await;
            woken = Some((host, in_use, no_checkpoint));
            continue;
        };
        if !run.has_host(&host) {
            continue;
        } else if log.summary.status.phase == Phase::Running
            && !log.must_stop()
            && !log.summary.spec.paused
            && !host.commands.stopping.is_cancelled()
        {
            return Ok(Entry::New(
                Entered { _counted: host.commands.calls.token(), host, in_use, _no_checkpoint },
                log,
            ));
        }
        // This host is on its way out, and the call gets the next.
        drop((log, host, in_use, _no_checkpoint));
        run.runs.node.draining.run_until_cancelled(changes.changed()).await.ok_or(Error::Stopping)?.ok();
    }
}

/// Wakes the Sandbox for a change that has no id, because making it twice does no harm.
pub(crate) async fn enter_without_id(run: &Arc<Run>) -> Result<Entered> {
    match enter(run, &uuid::Uuid::new_v4().to_string(), CallKind::FileEdit).await? {
        Entry::New(entered, _) => Ok(entered),
        Entry::Known(_) => unreachable!("no earlier call has a random id"),
    }
}

/// Wakes a Sandbox whose checkpoint holds the command `id`, or may be about to. It stays awake until the result is
/// dropped.
async fn wake_for(run: &Arc<Run>, id: &str) -> Result<Option<UseGuard>> {
    let log = run.lock().await?;
    let is_running = state_of(run, &log)?.running.iter().any(|(_, command)| command.id == id);
    let may_be_kept = match run.host() {
        Some(host) => host.can_run_on(),
        None => log.summary.memory.is_some() || log.summary.status.phase == Phase::Running,
    };
    drop(log);
    if !(is_running && may_be_kept) {
        return Ok(None);
    }
    Ok(Some(wake(run, Use::Request, Duration::MAX).await?.1))
}

/// Waits until a Sandbox that has just been created can run commands.
pub async fn until_started(run: &Arc<Run>) -> Result<Record> {
    if !run.lock().await.map(|log| log.summary.spec.suspend || log.summary.spec.paused)? {
        wake(run, Use::Request, Duration::MAX).await?;
    }
    Ok(run.lock().await?.record())
}

pub async fn extend(run: &Arc<Run>, ttl: Duration) -> Result<Record> {
    state_of(run, &*run.lock().await?)?;
    run.decide(|state| Sandbox::extend(&state.summary, later(now(), ttl)).map(|event| vec![event])).await
}

/// Returns the seq of the `rewound` event.
pub async fn rewind(run: &Arc<Run>, record: &Record, id: &str, to: Seq) -> Result<Seq> {
    if to == Seq(0) {
        return Err(Error::Invalid(format!("{}: name the event to go back to; the first is 1", run.name)));
    }
    let (then, _pin) = snapshots::state_at(&run.runs, record, to).await?;
    snapshots::check_saved(&run.name, &then)?;
    let log = run.lock().await?;
    let mut events = Vec::new();
    if earlier(run, &log, id, CallKind::Rewind)?.is_none() {
        if log.needs_preparation() {
            return Err(Error::Conflict(format!("{} has no files until its Workspaces are prepared", run.name)));
        }
        // An event from before the preparation stands for the files that the Sandbox started with.
        let files = log.first_files.clone().into_iter().chain(then.files).collect();
        let event = state_of(run, &log)?.rewind(&log.summary, Rewind { id: id.into(), to, files });
        events.push(event.map_err(|refusal| Error::refused(&run.name, refusal))?);
    }
    log.append(events).await?;
    let last = |state: &State| earlier(run, state, id, CallKind::Rewind).ok()??.last;
    let rewinding =
        run.until(|state| last(state).is_some() || state.summary.status.phase.is_ended() || state.is_terminating());
    run.runs.node.stopping.run_until_cancelled(rewinding).await.ok_or(Error::Stopping)??;
    last(&*run.lock().await?).ok_or_else(|| Error::Conflict(format!("{} ended before it was rewound", run.name)))
}
