//! A Task's command while it runs: its input, its output, and the ways in which it is stopped.

use std::sync::Arc;
use std::time::Duration;

use ax_core::event::{Console, Event, Outcome, Reason, Stream};
use ax_core::task::{Stop, Task};
use ax_sandbox::{Handle, Output, Process, Stdio};
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::sync::CancellationToken;

use crate::error::Result;
use crate::metadata;
use crate::output::Recorder;
use crate::run::{Input, Run};
use crate::sandbox::RunSandbox;
use crate::scheduler::Permit;
use crate::timers::sleep_until;

/// From SIGTERM to SIGKILL.
const GRACE: Duration = Duration::from_secs(10);
const READ_BYTES: usize = 64 << 10;

pub(super) struct End {
    pub(super) stop: Stop,
    pub(super) exit_code: Option<i32>,
    /// To be logged with the end.
    pub(super) events: Vec<Event>,
    /// How its checkpoint went, if one was tried.
    pub(super) checkpoint: Option<Result<()>>,
}

/// Runs the command, and returns once no process is left in the sandbox.
pub(super) async fn run(run: &Arc<Run>, sandbox: &RunSandbox, permit: &Permit) -> Result<End> {
    let (argv, is_runner, variables, console, used) = {
        let log = run.lock().await?;
        let (spec, is_runner) = (&log.summary.spec, !log.summary.spec.profile.sandbox.runner.is_empty());
        let argv = match spec.command.as_slice() {
            _ if is_runner => vec![spec.profile.sandbox.runner.clone()],
            [] => sandbox.image_command.clone(),
            command => command.into(),
        };
        let trace = run.traceparent(&log).map(|context| ("TRACEPARENT".to_owned(), context));
        (argv, is_runner, metadata::variables(&log).chain(trace), log.task.console, log.task.output_bytes)
    };
    let stdio = match console {
        Console::Terminal { rows, cols } => Stdio::Terminal { rows, cols },
        _ => Stdio::Pipes { stdin: console == Console::Pipe, merge_stderr: false },
    };
    if argv.is_empty() {
        let stop = tokio::select! {
            stop = until_stop(run, sandbox, permit, false) => stop?,
            outcome = sandbox.disk_limit_passed() => Stop::Failed(outcome),
        };
        sandbox.sandbox.stop().await;
        return Ok(End { stop, exit_code: None, events: Vec::new(), checkpoint: None });
    }
    let mut command = sandbox.command(argv, stdio);
    command.env.extend(variables);
    let started = if sandbox.is_restored {
        sandbox.sandbox.resume().await
    } else if is_runner {
        sandbox.sandbox.replace_init(command).await
    } else {
        sandbox.sandbox.spawn(command).await
    };
    let Process { stdin, stdout, stderr, handle } = match started {
        Ok(process) => process,
        Err(error) if sandbox.is_restored => {
            return Ok(End { stop: Stop::Asked, exit_code: None, events: vec![memory_lost(error)], checkpoint: None });
        }
        Err(error) => {
            sandbox.sandbox.stop().await;
            return Ok(not_started(&error));
        }
    };

    let hurry = CancellationToken::new();
    let copied = CancellationToken::new();
    let copying = async {
        copy_output(sandbox, [Some(stdout), stderr], Recorder::new(run, None, used, hurry.clone())).await?;
        copied.cancel();
        Ok(())
    };
    let watching = async {
        let end = supervise(run, sandbox, permit, &handle, &hurry).await?;
        if end.stop == Stop::Exited {
            sandbox.sandbox.vacate().await
        } else {
            sandbox.sandbox.stop().await
        }
        // A slow client may still be taking the last output, which must not keep the Task from being cancelled.
        if let Some(told) = copied.run_until_cancelled(told_to_stop(run)).await {
            told.map(|_| hurry.cancel())?;
        }
        Ok(end)
    };
    let feeding = async {
        feed_input(run, console, stdin, &handle).await?;
        std::future::pending().await
    };
    let ((), end) = tokio::select! {
        ended = futures::future::try_join(copying, watching) => ended,
        failed = feeding => failed,
    }
    .map_err(|error: crate::error::Error| error)?;
    Ok(end)
}

pub(super) fn memory_lost(cause: impl std::fmt::Display) -> Event {
    Event::MemoryLost { message: format!("only its files were kept, so its command starts anew: {cause}") }
}

fn not_started(error: &ax_sandbox::Error) -> End {
    let exit_code = error.exit_code();
    let reason = if exit_code.is_some() { Reason::Error } else { Reason::SandboxFailed };
    End {
        stop: Stop::Failed(Outcome::failed(reason, error.to_string())),
        exit_code,
        events: Vec::new(),
        checkpoint: None,
    }
}

pub(super) async fn told_to_stop(run: &Arc<Run>) -> Result<Stop> {
    let mut changes = run.changes();
    loop {
        let log = run.lock().await?;
        if log.task.must_stop(&log.summary) {
            return Ok(Stop::Asked);
        }
        let (deadline, late) = (Task::deadline(&log.summary), Task::too_late(&log.summary));
        drop(log);
        tokio::select! {
            _ = changes.changed() => {}
            () = sleep_until(deadline) => return Ok(Stop::Failed(late)),
            () = run.server.draining.cancelled() => return Ok(Stop::Drained),
        }
    }
}

/// Returns when the command is to be stopped. Before a suspension, requests have ended and the files are in the log.
async fn until_stop(run: &Arc<Run>, sandbox: &RunSandbox, permit: &Permit, has_command: bool) -> Result<Stop> {
    loop {
        let stop = tokio::select! {
            stop = told_to_stop(run) => stop?,
            rest = super::idleness::until_rest(run, sandbox, permit, has_command) => Stop::Rest(rest?),
        };
        if !run.lock().await.map(|log| log.task.suspends(&log.summary, &stop))? {
            sandbox.presence.drain(if stop == Stop::Drained { GRACE } else { Duration::ZERO }).await;
            return Ok(stop);
        }
        sandbox.presence.drain(GRACE).await;
        let _workspace = run.workspace.lock().await;
        let Err(error) = run.save_files(sandbox).await else { return Ok(stop) };
        let message = format!("its files could not be saved, so it runs on: {error}");
        let log = run.lock().await?;
        let is_news = log.summary.spec.suspend || log.summary.status.suspend_failure() != Some(&message);
        log.append(Vec::from_iter(is_news.then_some(Event::SuspendFailed { message }))).await?;
        sandbox.presence.reopen();
        run.kick();
    }
}

async fn supervise(
    run: &Arc<Run>,
    sandbox: &RunSandbox,
    permit: &Permit,
    handle: &Handle,
    hurry: &CancellationToken,
) -> Result<End> {
    let end = |stop, exit_code, checkpoint| End { stop, exit_code, events: Vec::new(), checkpoint };
    let stop = tokio::select! {
        biased;
        exit = handle.wait() => return Ok(match exit {
            Ok(code) => end(Stop::Exited, Some(code), None),
            Err(error) => end(Stop::Failed(Outcome::failed(Reason::SandboxFailed, error.to_string())), None, None),
        }),
        stop = until_stop(run, sandbox, permit, true) => stop?,
    };
    hurry.cancel();
    if sandbox.can_keep_memory() && run.lock().await.map(|log| log.task.suspends(&log.summary, &stop))? {
        let checkpoint = tokio::select! {
            checkpoint = sandbox.checkpoint(handle) => Some(checkpoint),
            over = run.until(|state| state.task.is_over(&state.summary)) => over.map(|_| None)?,
            () = async { run.server.draining.cancelled().await; tokio::time::sleep(GRACE).await } => Some(Err(crate::error::Error::Stopping)),
        };
        return Ok(end(stop, None, checkpoint));
    }
    handle.signal(Signal::TERM.as_raw());
    if tokio::time::timeout(GRACE, handle.wait()).await.is_err() {
        handle.signal(Signal::KILL.as_raw());
    }
    Ok(end(stop, handle.wait().await.ok(), None))
}

/// Reads only as fast as the log is synced, so that a flood waits in its pipe and not in memory.
async fn copy_output(
    sandbox: &RunSandbox,
    [mut stdout, mut stderr]: [Option<Output>; 2],
    mut recorder: Recorder,
) -> Result<()> {
    async fn read(output: &mut Option<Output>, buffer: &mut Vec<u8>) -> std::io::Result<usize> {
        buffer.clear();
        match output {
            Some(output) => output.read_buf(buffer).await,
            None => std::future::pending().await,
        }
    }

    let (mut out, mut err) = (Vec::with_capacity(READ_BYTES), Vec::with_capacity(READ_BYTES));
    while stdout.is_some() || stderr.is_some() {
        let (stream, output, bytes) = tokio::select! {
            read = read(&mut stdout, &mut out) => read.map(|_| (Stream::Stdout, &mut stdout, &out)),
            read = read(&mut stderr, &mut err) => read.map(|_| (Stream::Stderr, &mut stderr, &err)),
        }?;
        sandbox.presence.touch();
        if bytes.is_empty() {
            *output = None;
        } else {
            recorder.record(stream, bytes).await?;
        }
    }
    recorder.finish().await
}

async fn feed_input(run: &Arc<Run>, console: Console, stdin: Option<ax_sandbox::Input>, handle: &Handle) -> Result<()> {
    let Some(mut stdin) = stdin else { return Ok(()) };
    if console == Console::Pipe && !run.console.has_client().await {
        return Ok(());
    }
    let (mut unread, mut noted) = (run.console.unread.lock().await, console != Console::Pipe);
    while let Some(input) = unread.recv().await {
        match input {
            Input::Bytes(bytes) => {
                if !std::mem::replace(&mut noted, true) {
                    run.append(vec![Event::StdinUsed]).await?;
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
