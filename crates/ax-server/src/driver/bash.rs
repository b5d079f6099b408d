//! The `bash` tool.

use std::sync::Arc;
use std::time::Duration;

use ax_core::conversation::Bash;
use ax_sandbox::{Process, Stdio};
use tokio::io::AsyncReadExt;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::tool::{Capture, Ending};
use crate::error::Result;
use crate::run::Run;
use crate::sandbox::RunSandbox;

pub(super) async fn execute(
    sandbox: &RunSandbox,
    bash: &Bash,
    capture: &mut Capture<'_>,
    stop: &CancellationToken,
) -> Result<Ending> {
    let start_with = |shell: &str| start(sandbox, [shell, "-c", &bash.command].map(String::from).into());
    let started = match start_with("bash").await {
        // An image may have no bash.
        Err(error) if error.exit_code().is_some() => start_with("sh").await,
        started => started,
    };
    attend(sandbox, started, bash.timeout, capture, stop).await
}

pub(super) async fn run(
    sandbox: &RunSandbox,
    argv: Vec<String>,
    limit: Duration,
    capture: &mut Capture<'_>,
    stop: &CancellationToken,
) -> Result<Ending> {
    attend(sandbox, start(sandbox, argv).await, limit, capture, stop).await
}

async fn start(sandbox: &RunSandbox, argv: Vec<String>) -> Result<Process, ax_sandbox::Error> {
    sandbox.sandbox.spawn(sandbox.command(argv, Stdio::Pipes { stdin: false, merge_stderr: true })).await
}

async fn attend(
    sandbox: &RunSandbox,
    started: Result<Process, ax_sandbox::Error>,
    limit: Duration,
    capture: &mut Capture<'_>,
    stop: &CancellationToken,
) -> Result<Ending> {
    let Process { mut stdout, handle, .. } = match started {
        Ok(process) => process,
        Err(error) => return capture.answer(Err(format!("The command could not be started: {error}"))).await,
    };
    // In a task of its own: it takes the log's lock, and is not polled while output is logged.
    let mut timeout = AbortOnDropHandle::new(tokio::spawn(time_out(capture.run.clone(), limit)));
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
            _ = &mut timeout, if trouble.is_none() => format!("The command was killed after its timeout of {limit:?}."),
            () = stop.cancelled(), if trouble.is_none() => "The command was killed, because the turn was stopped.".into(),
        };
        trouble = Some(why);
        handle.kill_all();
    };
    capture.push(&stdout.drain()).await?;
    // A background process that still has the pipe would die of writing to a closed one.
    tokio::spawn(async move { tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await });
    Ok(match exit {
        Ok(137) if trouble.is_none() && sandbox.sandbox.oom_killed() => {
            let why = "The command was killed, because the sandbox ran out of memory.";
            Ending { exit_code: Some(137), ..Ending::failed(why.into()) }
        }
        Ok(code) => Ending { exit_code: Some(code), trouble, ..Ending::default() },
        Err(error) => Ending::failed(format!("The command was cut off: {error}")),
    })
}

/// A person may take long over an approval, so the time starts afresh after each.
pub(super) async fn time_out(run: Arc<Run>, limit: Duration) -> Result<()> {
    while let Ok(held) = tokio::time::timeout(limit, run.until(|state| state.holds_request())).await {
        held?;
        run.until(|state| !state.holds_request()).await?;
    }
    Ok(())
}
