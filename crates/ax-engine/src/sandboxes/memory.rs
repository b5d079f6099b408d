//! Saves the processes of a Sandbox under gVisor, for live forks or for its own next host, and takes them up again.

use std::sync::Arc;
use std::time::Duration;

use ax_core::event::SandboxEvent::MemorySaved;
use ax_core::event::{Event, SavedMemory};
use ax_core::id::Seq;
use ax_core::later;
use ax_core::resource::{Kind, Name};
use ax_core::state::State;
use ax_host::{Checkpoint, Use};
use ax_store::Record;
use tokio::sync::RwLockWriteGuard;

use super::{command, state_of};
use crate::actor;
use crate::clock::{now, sleep_until};
use crate::error::{Error, Result};
use crate::ingress::wake;
use crate::run::{Run, RunHost};

/// For how long forks can be made from memory that was saved for them.
const FORKABLE_FOR: Duration = Duration::from_secs(5 * 60);

/// While this is held, the host's processes, files and commands are those of its checkpoint, and so are the commands and
/// the output in the log.
struct Standstill<'a> {
    _checkpoint: Checkpoint,
    _no_starts: RwLockWriteGuard<'a, ()>,
}

async fn checkpoint(host: &RunHost) -> Result<Standstill<'_>> {
    let _no_starts = host.commands.starts.write().await;
    let checkpoint = host.checkpoint_and_run_on().await?;
    let commands = host.commands.running.lock().clone();
    let settled = commands.iter().map(|(id, live)| {
        let is_kept = checkpoint.commands.contains(id);
        async move {
            if is_kept {
                live.flush.notify_one();
                live.gone.run_until_cancelled(live.flushed.notified()).await;
            } else {
                // It has just exited, and is about to log its result.
                live.gone.cancelled().await;
            }
        }
    });
    futures::future::join_all(settled).await;
    Ok(Standstill { _checkpoint: checkpoint, _no_starts })
}

pub(crate) fn check_is_sandbox(name: &Name) -> Result<()> {
    let why = || format!("{name} is not a Sandbox, so only its files can be forked; leave out `live`");
    (name.kind == Kind::Sandbox).then_some(()).ok_or_else(|| Error::Invalid(why()))
}

/// Saves a Sandbox's processes and files while it runs on, and returns the run and the seq at which to fork it.
pub(crate) async fn save_memory(run: &Arc<Run>) -> Result<(Record, Seq)> {
    check_is_sandbox(&run.name)?;
    let (host, in_use) = wake(run, Use::Request, Duration::MAX).await?;
    if !host.can_run_on() {
        let (cause, way) = match host.can_keep_memory() {
            true => ("this release of runsc cannot run on after a checkpoint", "install one of July 2024 or later"),
            false => (
                "only a Sandbox under gVisor, without sandbox.filesOnly, can save them",
                "create it with `--runtime gvisor`",
            ),
        };
        return Err(Error::Conflict(format!(
            "cannot fork the processes of {}: {cause}; {way}, or leave out `--live` to fork its files",
            run.name
        )));
    }
    let (run, held) = (run.clone(), (in_use, host.commands.calls.token()));
    // A checkpoint that was left half done would leave the processes stopped, so it goes on without its client.
    tokio::spawn(actor::inherit(async move {
        let saved = save(&run, &host).await;
        drop(held);
        saved.map_err(|error| match host.commands.stopping.is_cancelled() {
            true => Error::Unavailable(format!("{} stopped before its processes were saved; try again", run.name)),
            false => Error::Conflict(format!("cannot save the processes of {}, which runs on: {error}", run.name)),
        })
    }))
    .await?
}

/// Like [`save_memory`], for a client that wants to know the files too.
pub async fn state_with_memory(run: &Arc<Run>) -> Result<(Seq, State)> {
    let (_, seq) = save_memory(run).await?;
    Ok((seq, run.runs.fold(run.id, seq).await?))
}

async fn save(run: &Arc<Run>, host: &RunHost) -> Result<(Record, Seq)> {
    let (files, atespace) = (host.file_store().clone(), run.name.atespace.clone());
    let standstill = checkpoint(host).await?;
    let (memory, _pins) = {
        // The host's own pins last only until its next snapshot.
        let _saving = host.saving.lock().await;
        let memory = host.store_memory().await?;
        (memory, memory.snapshots().map(|snapshot| files.pin(&atespace, snapshot)))
    };
    let saved = SavedMemory { memory, until: later(now(), FORKABLE_FOR) };
    tokio::spawn(async move {
        sleep_until(Some(saved.until)).await;
        if let Err(error) = files.marks.add(&atespace) {
            tracing::warn!("memory that was saved for forks stays until the next collection: {error}");
        }
    });
    if host.commands.stopping.is_cancelled() {
        return Err(Error::Stopping);
    }
    run.save_files_with(host, Some(Event::Sandbox(MemorySaved(saved.into())))).await?;
    drop(standstill);
    let record = run.lock().await?.record();
    let seq = record.summary.saved_memory.iter().find(|(_, logged)| *logged == saved).map(|(seq, _)| *seq);
    Ok((record, seq.ok_or_else(|| Error::Conflict("saving took too long".into()))?))
}

/// Saves the processes for the Sandbox's next host, and ends them.
pub(crate) async fn suspend(host: &RunHost) -> Result<()> {
    let _standstill = checkpoint(host).await?;
    host.commands.stopping.cancel();
    host.kill().await;
    Ok(())
}

/// Takes up the commands of a restored host, makes it the run's, and lets its processes go on.
pub(crate) async fn restore(run: &Arc<Run>, host: &Arc<RunHost>) -> Result<()> {
    let _no_starts = host.commands.starts.write().await;
    let (running, logged) = {
        let log = run.lock().await?;
        let sandbox = state_of(run, &log)?;
        (sandbox.running.clone(), sandbox.task.output_bytes)
    };
    for (_, command) in running {
        command::reattach(run, host, command, logged).await?;
    }
    run.set_host(host.clone());
    Ok(host.resume().await.map_err(ax_host::Error::from)?)
}
