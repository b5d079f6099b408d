//! A Task's command while it runs: its input, its output, and the ways in which it is stopped.

use std::sync::Arc;
use std::time::Duration;

use ax_core::event::TaskEvent::{MemoryLost, StdinUsed, SuspendFailed};
use ax_core::event::{Console, Event, Outcome, Reason};
use ax_core::job::Interrupt;
use ax_core::resource::Kind;
use ax_core::task::Stop;
use ax_host::{Handle, Output, Process, Stdio};
use rustix::process::Signal;
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::idleness::until_auto_suspend;
use super::job::interrupt;
use crate::error::{Error, Result};
use crate::output::Recorder;
use crate::run::{Input, Run, RunHost};
use crate::{documents, sandboxes};

/// The time from SIGTERM to SIGKILL.
const GRACE: Duration = Duration::from_secs(10);
/// How long a drain waits for a moment without a request of the sandbox's, since a checkpoint breaks its connections.
const FOR_QUIET: Duration = Duration::from_secs(20);
/// A pause in the traffic that is taken for such a moment.
const QUIET: Duration = Duration::from_millis(50);
/// How long a checkpoint may take once the server drains.
const FOR_CHECKPOINT: Duration = Duration::from_secs(30);

pub(super) struct End {
    pub(super) stop: Stop,
    pub(super) exit_code: Option<i32>,
    /// More events to log with the end.
    pub(super) events: Vec<Event>,
    /// The result of the checkpoint, if one was tried.
    pub(super) checkpoint: Option<Result<()>>,
}

impl End {
    fn new(stop: Stop, exit_code: Option<i32>) -> Self {
        Self { stop, exit_code, events: Vec::new(), checkpoint: None }
    }
}

/// Runs the command, and returns once no process is left in the host.
pub(super) async fn run(run: &Arc<Run>, host: &RunHost) -> Result<End> {
    let log = run.lock().await?;
    let (spec, task) = (&log.summary.spec, log.task());
    let (console, logged) = task.map(|task| (task.console, task.output_bytes)).unwrap_or_default();
    let argv = match (spec.profile.sandbox.runner.as_str(), spec.command.as_slice()) {
        _ if log.sandbox().is_some() => Vec::new(),
        ("", []) => host.image_command.clone(),
        ("", command) => command.into(),
        (runner, _) => vec![runner.into()],
    };
    let stdio = match console {
        Console::Terminal { rows, cols } => Stdio::Terminal { rows, cols },
        _ => Stdio::Pipes { stdin: console == Console::Pipe, merge_stderr: false },
    };
    let mut command = host.command(argv, stdio);
    command.env.extend(documents::variables(&log).chain(run.traceparent(&log).map(|it| ("TRACEPARENT".into(), it))));
    drop(log);

    if command.argv.is_empty() {
        let stop = tokio::select! {
            stop = until_stop(run, host, false) => stop?,
            outcome = host.until_over_disk_limit() => Stop::Failed(outcome),
            never = host.keep_sampling(), if run.name.kind == Kind::Sandbox => match never {},
        };
        let has_processes = async || host.process_count().await.is_ok_and(|count| count > 0);
        let mut checkpoint = None;
        if run.name.kind == Kind::Sandbox
            && host.can_run_on()
            && keeps_memory(run, &stop).await?
            && has_processes().await
        {
            until_between_requests(run, host, &stop).await;
            checkpoint = unless_over(run, sandboxes::memory::suspend(host)).await?;
        }
        host.end_commands().await;
        return Ok(End { checkpoint, ..End::new(stop, None) });
    }
    let Process { stdin, output, handle } = match host.spawn_main(command).await {
        Ok(process) => process,
        Err(error) if host.is_restored => {
            return Ok(End {
                events: vec![memory_lost(run, error)],
                ..End::new(Stop::Interrupted(Interrupt::Asked), None)
            });
        }
        Err(error) => {
            host.kill().await;
            let reason = if error.exit_code().is_some() { Reason::Error } else { Reason::SandboxFailed };
            return Ok(End::new(Stop::Failed(Outcome::failed(reason, error.to_string())), error.exit_code()));
        }
    };

    let (hurry, copied) = (CancellationToken::new(), CancellationToken::new());
    let copying = async {
        copy_output(host, output.until_closed(), Recorder::new(run, host, None, logged, hurry.clone())).await?;
        copied.cancel();
        Ok(())
    };
    let watching = async {
        let end = supervise(run, host, &handle, &hurry).await?;
        if end.stop == Stop::Exited {
            host.end_processes().await
        } else {
            host.kill().await
        }
        // A slow client may still be taking the last output, which must not keep the Task from being cancelled.
        if let Some(interrupted) = copied.run_until_cancelled(interrupt(run)).await {
            interrupted.map(|_| hurry.cancel())?;
        }
        Ok(end)
    };
    tokio::select! {
        ended = futures::future::try_join(copying, watching) => ended.map(|((), end)| end),
        Err(error) = feed_input(run, console, stdin, &handle) => Err(error),
    }
}

pub(super) fn memory_lost(run: &Run, cause: impl std::fmt::Display) -> Event {
    let effect = if run.name.kind == Kind::Task { ", so its command starts anew" } else { "" };
    Event::Task(MemoryLost { message: format!("only its files were kept{effect}: {cause}") })
}

async fn is_suspension(run: &Arc<Run>, stop: &Stop) -> Result<bool> {
    run.lock().await.map(|log| log.task().is_some_and(|task| task.suspends(&log.summary, stop)))
}

async fn keeps_memory(run: &Arc<Run>, stop: &Stop) -> Result<bool> {
    run.lock().await.map(|log| log.task().is_some_and(|task| task.keeps_memory(&log.summary, stop)))
}

/// Waits for a good moment for the checkpoint of a drain. A suspension's moment was chosen by whoever asked for it.
async fn until_between_requests(run: &Arc<Run>, host: &RunHost, stop: &Stop) {
    let waiting = async {
        while !host.has_been_quiet_for(QUIET) || run.lock().await.is_ok_and(|log| log.has_open_calls()) {
            sleep(QUIET / 5).await;
        }
    };
    if *stop == Stop::Interrupted(Interrupt::Drained) {
        let _ = timeout(FOR_QUIET, waiting).await;
    }
}

/// Returns when the command is to be stopped. Before a suspension, requests have ended and the files are in the log.
async fn until_stop(run: &Arc<Run>, host: &RunHost, has_command: bool) -> Result<Stop> {
    loop {
        let stop = tokio::select! {
            interrupted = interrupt(run) => Stop::Interrupted(interrupted?),
            stop = until_auto_suspend(run, host, has_command) => stop?,
        };
        if !is_suspension(run, &stop).await? {
            host.usage.drain(if stop == Stop::Interrupted(Interrupt::Drained) { GRACE } else { Duration::ZERO }).await;
            return Ok(stop);
        }
        // A pause is for commands that are under way, so it waits for none.
        let is_paused = run.lock().await?.summary.spec.paused;
        host.usage.drain(if is_paused { Duration::ZERO } else { GRACE }).await;
        let _workspace = run.workspace.lock().await;
        let Err(error) = run.save_files(host).await else { return Ok(stop) };
        let message = format!("its files could not be saved, so it runs on: {error}");
        let log = run.lock().await?;
        let is_new = log.summary.spec.suspend
            || log.summary.spec.paused
            || log.summary.status.suspend_failure() != Some(&message);
        log.append(Vec::from_iter(is_new.then_some(Event::Task(SuspendFailed { message })))).await?;
        host.usage.reopen();
        run.kick();
    }
}

/// Waits for the command to exit, or stops it when that is due: with a checkpoint, or with SIGTERM and then SIGKILL.
async fn supervise(run: &Arc<Run>, host: &RunHost, handle: &Handle, hurry: &CancellationToken) -> Result<End> {
    let stopping = async {
        let stop = until_stop(run, host, true).await?;
        let is_kept = host.can_keep_memory() && keeps_memory(run, &stop).await?;
        if is_kept {
            until_between_requests(run, host, &stop).await;
        }
        Ok::<_, Error>((stop, is_kept))
    };
    let (stop, is_kept) = tokio::select! {
        biased;
        exit = handle.wait() => return Ok(match exit {
            Ok(code) => End::new(Stop::Exited, Some(code)),
            Err(error) => End::new(Stop::Failed(Outcome::failed(Reason::SandboxFailed, error.to_string())), None),
        }),
        stop = stopping => stop?,
    };
    hurry.cancel();
    if is_kept {
        let checkpoint = unless_over(run, async { Ok(host.checkpoint(handle).await?) }).await?;
        return Ok(End { checkpoint, ..End::new(stop, None) });
    }
    handle.signal(Signal::TERM.as_raw());
    if timeout(GRACE, handle.wait()).await.is_err() {
        handle.signal(Signal::KILL.as_raw());
    }
    Ok(End::new(stop, handle.wait().await.ok()))
}

/// Returns how a checkpoint went, or None if the run no longer needs it.
async fn unless_over(run: &Arc<Run>, checkpoint: impl Future<Output = Result<()>>) -> Result<Option<Result<()>>> {
    tokio::select! {
        checkpoint = checkpoint => Ok(Some(checkpoint)),
        over = run.until(|state| state.job().is_none_or(|job| job.is_over(&state.summary))) => over.map(|()| None),
        () = async { run.runs.node.draining.cancelled().await; sleep(FOR_CHECKPOINT).await } => Ok(Some(Err(Error::Stopping))),
    }
}

async fn copy_output(host: &RunHost, mut output: Output, mut recorder: Recorder) -> Result<()> {
    while let Some((stream, bytes)) = output.next().await? {
        host.usage.touch();
        recorder.record(stream, &bytes).await?;
    }
    recorder.finish().await
}

async fn feed_input(run: &Arc<Run>, console: Console, stdin: Option<ax_host::Input>, handle: &Handle) -> Result<()> {
    let Some(mut stdin) = stdin else { return Ok(()) };
    if console == Console::Pipe && !run.console.has_client().await {
        return Ok(());
    }
    let (mut unread, mut noted) = (run.console.unread.lock().await, console != Console::Pipe);
    while let Some(input) = unread.recv().await {
        match input {
            Input::Bytes(bytes) => {
                if !std::mem::replace(&mut noted, true) {
                    run.append(vec![Event::Task(StdinUsed)]).await?;
                }
                // The command is free to close its input.
                if stdin.write_all(&bytes).await.is_err() {
                    break;
                }
            }
            Input::Resize { rows, cols } => handle.resize(rows, cols),
            Input::End if console == Console::Pipe => break,
            Input::End => {}
        }
    }
    Ok(())
}
