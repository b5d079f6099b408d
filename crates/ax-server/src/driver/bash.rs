//! One call of the `bash` tool: intent, command, snapshot, result.

use std::sync::Arc;
use std::time::Duration;

use ax_core::conversation::{BASH, Bash};
use ax_core::event::{CallOutcome, Event, Outcome, Stream};
use ax_core::id::Seq;
use ax_core::output::{Excerpt, Recorder};
use ax_sandbox::{Process, Stdio};
use rustix::process::Signal;
use tokio::io::AsyncReadExt;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::error::Result;
use crate::run::Run;
use crate::sandbox::{RunSandbox, changed};

/// An image may have no bash.
const SHELL: &str = r#"if command -v bash >/dev/null; then exec bash -c "$1"; fi; exec sh -c "$1""#;

pub(super) async fn run(
    run: &Arc<Run>,
    turn: Seq,
    call: String,
    bash: Bash,
    stop: &CancellationToken,
) -> Result<Option<Outcome>> {
    let _workspace = run.workspace.lock().await;
    let sandbox = match stop.run_until_cancelled(run.ensure_sandbox()).await.transpose()? {
        Some(Ok(sandbox)) => sandbox,
        Some(Err(outcome)) => return Ok(Some(outcome)),
        None => return Ok(None),
    };
    // With no other process alive, the files are all that the command can change.
    let repeatable = sandbox.sandbox.process_count().await? == 0;
    let Some(log) = run.lock_turn(turn).await? else { return Ok(None) };
    log.append(vec![Event::ToolStarted { call: call.clone(), repeatable }]).await?;
    if let Some(network) = &sandbox.network {
        network.log_repeats().await?;
    }

    let mut capture =
        Capture { run, excerpt: Excerpt::default(), held: Vec::new(), recorder: Recorder::new(Some(call.clone()), 0) };
    let (exit_code, mut trouble) = execute(&sandbox, &bash, &mut capture, stop).await?;
    let files = match sandbox.snapshot(run).await {
        Ok(files) => Some(files),
        Err(error) => {
            run.discard_sandbox().await;
            trouble = Some(format!("Its changes could not be saved, and were undone: {error}"));
            None
        }
    };
    let trouble = trouble.or(exit_code.filter(|code| *code != 0).map(|code| format!("Exit code {code}.")));
    let text = capture.excerpt.text();
    let (outcome, output) = match trouble {
        Some(trouble) => (CallOutcome::Failed, format!("{trouble}\n{text}").trim_end().into()),
        None if text.is_empty() => (CallOutcome::Succeeded, "The command succeeded, and printed nothing.".into()),
        None => (CallOutcome::Succeeded, text),
    };
    let log = run.lock().await?;
    let files = files.and_then(|files| changed(&log, files));
    let mut events = capture.recorder.finish();
    events.push(Event::ToolFinished { call, name: BASH.into(), outcome, output, exit_code, files });
    log.append(events).await?;
    Ok(None)
}

/// The exit code, and what went wrong other than that.
async fn execute(
    sandbox: &RunSandbox,
    bash: &Bash,
    capture: &mut Capture<'_>,
    stop: &CancellationToken,
) -> Result<(Option<i32>, Option<String>)> {
    let argv = ["sh", "-c", SHELL, "sh", &bash.command].map(String::from).into();
    let command = sandbox.command(argv, Stdio::Pipes { stdin: false, merge_stderr: true });
    let Process { mut stdout, handle, .. } = match sandbox.sandbox.spawn(command).await {
        Ok(process) => process,
        Err(error) => return Ok((None, Some(format!("The command could not be started: {error}")))),
    };
    // In a task of its own: it takes the log's lock, and is not polled while output is logged.
    let mut timeout = AbortOnDropHandle::new(tokio::spawn(time_out(capture.run.clone(), bash.timeout)));
    let (mut buffer, mut open, mut trouble) = (vec![0; 64 << 10], true, None);
    let exit = loop {
        let why = tokio::select! {
            exit = handle.wait() => break exit,
            read = stdout.read(&mut buffer), if open => {
                let count = read?;
                open = count > 0;
                capture.push(&buffer[..count]).await?;
                continue;
            }
            _ = &mut timeout, if trouble.is_none() => format!("The command was killed after its timeout of {:?}.", bash.timeout),
            () = stop.cancelled(), if trouble.is_none() => "The command was killed, because the turn was stopped.".into(),
        };
        trouble = Some(why);
        handle.signal(Signal::KILL.as_raw());
    };
    capture.push(&stdout.drain()).await?;
    // A background process that still has the pipe would die of writing to a closed one.
    tokio::spawn(async move { tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await });
    Ok(match exit {
        Ok(137) if trouble.is_none() && sandbox.sandbox.oom_killed() => {
            (Some(137), Some("The command was killed, because the sandbox ran out of memory.".into()))
        }
        Ok(code) => (Some(code), trouble),
        Err(error) => (None, Some(format!("The command was cut off: {error}"))),
    })
}

/// A person may take long over an approval, so the time starts afresh after each.
async fn time_out(run: Arc<Run>, limit: Duration) -> Result<()> {
    while let Ok(held) = tokio::time::timeout(limit, run.until(|state| state.holds_request())).await {
        held?;
        run.until(|state| !state.holds_request()).await?;
    }
    Ok(())
}

/// Output that the model sees whole is logged once, as the result. Longer output is also logged as it comes.
struct Capture<'a> {
    run: &'a Arc<Run>,
    excerpt: Excerpt,
    held: Vec<u8>,
    recorder: Recorder,
}

impl Capture<'_> {
    async fn push(&mut self, bytes: &[u8]) -> Result<()> {
        self.excerpt.push(bytes);
        self.held.extend_from_slice(bytes);
        if !self.excerpt.is_whole() && !self.held.is_empty() {
            let event = self.recorder.record(Stream::Stdout, &std::mem::take(&mut self.held));
            self.run.append(event.into_iter().collect()).await?;
        }
        Ok(())
    }
}
