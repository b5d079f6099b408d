//! One attempt of a Task: from the start of its host, through its command, to its last snapshot.

use std::sync::Arc;
use std::time::Duration;

use ax_core::event::JobEvent::Started;
use ax_core::event::TaskEvent::MemoryKept;
use ax_core::event::{Event, Outcome, Reason};
use ax_core::job::{Action, Interrupt};
use ax_core::resource::Kind;
use ax_core::state::{KindState, Next, State};
use ax_core::task::Stop;
use ax_host::{FileStore, FilesWanted, Provision};

use super::command::{self, End};
use super::job::interrupt;
use crate::batches::verifier;
use crate::capacity::Permit;
use crate::clock::now;
use crate::error::{Error, Result};
use crate::hosts::{Hosts, Plan, provision_event};
use crate::run::{Log, Run, RunHost, snapshot_events};
use crate::sandboxes;

/// A pull that takes longer shows in the Task's status.
const QUICK_PULL: Duration = Duration::from_millis(200);

pub(super) async fn execute(hosts: &Hosts, files: &FileStore, run: &Arc<Run>, log: Log, permit: Permit) -> Result<()> {
    let Some((log, provision)) = provision(hosts, run, log).await? else { return Ok(()) };
    let intent = provision_event(&provision, &log).into_iter().chain([Event::Job(Started)]).collect();
    let plan = Plan::of_attempt(&run.name, &log);
    let copies = log.summary.attempt.as_ref().map(|attempt| attempt.copies.clone()).unwrap_or_default();
    // Once the start is logged, no event names the memory being restored, so a hold must keep it from collection.
    let restoring = if plan.host.memory.is_some() { Some(files.hold()) } else { None };
    // The host can start while the intent is synced, because nothing runs in it yet, even after a restore.
    let (started, host) = tokio::join!(log.append(intent), hosts.start(run, plan, provision, permit));
    started?;
    let restores = restoring.map(drop).is_some();
    let host = match host {
        Ok(host) => host,
        Err(outcome) if restores => return not_restored(run, &outcome.message).await,
        Err(outcome) => return fail(run.lock().await?, outcome).await,
    };
    if let Err(error) = verifier::copy_in(&host, &run.name.atespace, copies).await {
        host.discard().await;
        return fail(run.lock().await?, Outcome::failed(Reason::SandboxFailed, error.to_string())).await;
    }
    if !(restores && run.name.kind == Kind::Sandbox) {
        run.set_host(host.clone());
    } else if let Err(error) = sandboxes::memory::restore(run, &host).await {
        host.end_commands().await;
        run.take_host();
        host.discard().await;
        return not_restored(run, &error.to_string()).await;
    }
    if run.lock().await?.summary.is_build_step() {
        // The build tells by this snapshot what ax has written into the root, and leaves that out of the image.
        let saving = host.saving.lock().await;
        match host.snapshot().await {
            Ok(files) => drop(run.append(vec![Event::SnapshotTaken { files }]).await?),
            Err(error) => {
                drop(saving);
                let stop = Stop::Failed(Outcome::failed(Reason::SnapshotFailed, error.to_string()));
                return finish(run, &host, End { stop, exit_code: None, events: Vec::new(), checkpoint: None }).await;
            }
        }
    }
    let mut host = host;
    loop {
        let has_no_calls = || host.commands.calls.is_empty().then_some(());
        let (request, ()) = tokio::select! {
            end = command::run(run, &host) => return finish(run, &host, end?).await,
            wanted = host.until_files_wanted(has_no_calls), if run.name.kind == Kind::Sandbox => wanted,
        };
        match renew(hosts, run, &host, request).await {
            Ok(next) => host = next,
            Err(Error::Failed(outcome)) => return fail(run.lock().await?, outcome).await,
            Err(error) => return Err(error),
        }
    }
}

/// Gives a Sandbox without processes a new host on the same files, so that its forks can share the upper folders of the
/// old one. Calls wait meanwhile, and the log shows nothing of it. Returns the old host if that has to stay.
async fn renew(hosts: &Hosts, run: &Arc<Run>, host: &Arc<RunHost>, request: FilesWanted) -> Result<Arc<RunHost>> {
    let _workspace = run.workspace.lock().await;
    let saved = run.save_files(host).await;
    let mut plan = Plan::of(&run.name, &*run.lock().await?);
    plan.host.keeps_memory = host.can_keep_memory();
    let ready = saved.ok().and(hosts.provision(run, &plan).await.ok());
    let Some((provision, permit)) = ready.and_then(|provision| Some((provision, host.take_permit()?))) else {
        host.usage.reopen();
        run.kick();
        return Ok(host.clone());
    };
    host.end_processes().await;
    // The files are logged already. Without this last snapshot, they would only be copied and not shared.
    drop((host.snapshot().await, request));
    run.discard_host().await;
    let next = hosts.start(run, plan, provision, permit).await.map_err(Error::Failed)?;
    run.set_host(next.clone());
    Ok(next)
}

/// Provisions the host. Returns None if the Task should no longer start, because it has changed or has failed.
async fn provision(hosts: &Hosts, run: &Arc<Run>, log: Log) -> Result<Option<(Log, Provision)>> {
    let plan = Plan::of(&run.name, &log);
    let (profile, mut gathering) = (&plan.host.profile, std::pin::pin!(hosts.provision(run, &plan)));
    let lock_if_wanted = async || {
        let is_wanted = |log: &Log| {
            log.next(now(), Default::default()) == Next::Job(Action::Start) && log.summary.profile() == *profile
        };
        run.lock().await.map(|log| Some(log).filter(is_wanted))
    };
    let (gathered, log) = if profile.image.is_empty() {
        (gathering.await, Some(log))
    } else {
        drop(log);
        let gathered = match tokio::time::timeout(QUICK_PULL, &mut gathering).await {
            Ok(gathered) => gathered,
            Err(_) => {
                let Some(log) = lock_if_wanted().await? else { return Ok(None) };
                log.append(vec![Event::waiting(Reason::PullingImage, format!("pulling {}", profile.image))]).await?;
                tokio::select! {
                    gathered = gathering => gathered,
                    interrupted = interrupt(run) => return interrupted.map(|_| None),
                }
            }
        };
        (gathered, lock_if_wanted().await?)
    };
    match (log, gathered) {
        (Some(log), Err(outcome)) => fail(log, outcome).await.map(|()| None),
        (log, gathered) => Ok(log.zip(gathered.ok())),
    }
}

/// Takes the last snapshot, and logs it in one commit with how the attempt ended.
async fn finish(
    run: &Arc<Run>,
    host: &RunHost,
    End { mut stop, exit_code, mut events, checkpoint }: End,
) -> Result<()> {
    host.end_processes().await;
    host.close_gateway().await;
    if exit_code != Some(0) && host.oom_killed().await {
        stop = stop.after_oom_kill(exit_code);
    }
    let _workspace = run.workspace.lock().await;
    // All that a Sandbox has acknowledged is saved already, so it goes on from there as it does after a crash.
    let goes_on =
        run.name.kind == Kind::Sandbox && matches!(stop, Stop::Interrupted(Interrupt::Lost | Interrupt::Drained));
    let snapshot = if goes_on { host.snapshot().await } else { run.snapshot_when_room(host).await? };
    let mut is_kept = false;
    if let Some(checkpoint) = checkpoint.filter(|_| snapshot.is_ok()) {
        let stored: Result<_> = async {
            checkpoint?;
            Ok(host.store_memory().await?)
        }
        .await;
        is_kept = stored.is_ok();
        events
            .push(stored.map_or_else(|error| command::memory_lost(run, error), |value| Event::Task(MemoryKept(value))));
    }
    let (is_verifier, mut score) = (run.lock().await?.summary.is_verifier(), Vec::new());
    if let (true, Stop::Exited, Ok(files), Some(code)) = (is_verifier, &stop, &snapshot, exit_code) {
        score.push(verifier::scored(host.file_store(), &run.name.atespace, files, code).await?);
    }
    if !(goes_on && host.over_disk_limit().is_none())
        && let Err(error) = &snapshot
    {
        let unsaved = || Outcome::failed(Reason::SnapshotFailed, format!("its files could not be saved: {error}"));
        stop = Stop::Failed(host.over_disk_limit().unwrap_or_else(unsaved));
    }
    let with_end = |state: &State| {
        let end = match state.task().filter(|_| is_kept) {
            // A Sandbox's commands are in its checkpoint, and so are not cut off.
            Some(task) => task.checkpointed(&state.summary, stop.clone(), now()),
            None => stopped(state, stop.clone(), exit_code),
        };
        [events.clone(), snapshot_events(state, &snapshot), score.clone(), end].concat()
    };
    run.log_when_room(with_end).await?;
    run.discard_host().await;
    Ok(())
}

/// Logs that the memory is lost, and has the run start again on its files.
async fn not_restored(run: &Arc<Run>, cause: &str) -> Result<()> {
    let log = run.lock().await?;
    let mut events =
        log.sandbox().map_or_else(|| vec![command::memory_lost(run, cause)], |sandbox| sandbox.not_restored(cause));
    events.push(Event::Resumed);
    log.append(events).await.map(drop)
}

fn stopped(state: &State, stop: Stop, exit_code: Option<i32>) -> Vec<Event> {
    match &state.kind {
        KindState::Task(task) => task.stopped(&state.summary, stop, exit_code, now()),
        KindState::Sandbox(sandbox) => sandbox.stopped(&state.summary, stop, now()),
        KindState::Batch(_) | KindState::Conversation(_) => Vec::new(),
    }
}

/// Ends an attempt whose command has not started. After a full disk the run queues again, and has not failed.
async fn fail(log: Log, outcome: Outcome) -> Result<()> {
    if outcome.reason == Some(Reason::DiskFull) {
        return log.append(vec![Event::Resumed]).await.and(Err(Error::not_started(outcome)));
    }
    let events = stopped(&log, Stop::Failed(outcome), None);
    log.append(events).await.map(drop)
}
