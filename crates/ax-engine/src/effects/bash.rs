//! The `bash` tool.

use std::sync::Arc;
use std::time::Duration;

use ax_core::conversation::{Bash, ToolEnd};
use ax_host::{Host, Process, SandboxError, Stdio};

use super::tool::ToolCall;
use crate::error::Result;
use crate::run::Run;

/// The exit code of a process that SIGKILL has ended.
const KILLED: i32 = 137;

pub(super) async fn execute(call: &mut ToolCall<'_>, bash: &Bash) -> Result<ToolEnd> {
    let start_with = |shell: &str| start(call.host, [shell, "-c", &bash.command].map(String::from).into());
    let started = match start_with("bash").await {
        // An image may have no bash.
        Err(error) if error.exit_code().is_some() => start_with("sh").await,
        started => started,
    };
    finish(call, started, bash.timeout).await
}

pub(super) async fn run(call: &mut ToolCall<'_>, argv: Vec<String>, limit: Duration) -> Result<ToolEnd> {
    let started = start(call.host, argv).await;
    finish(call, started, limit).await
}

async fn start(host: &Host, argv: Vec<String>) -> Result<Process, SandboxError> {
    host.spawn(host.command(argv, Stdio::Pipes { stdin: false, merge_stderr: true })).await
}

async fn finish(call: &mut ToolCall<'_>, started: Result<Process, SandboxError>, limit: Duration) -> Result<ToolEnd> {
    let Process { mut output, handle, .. } = match started {
        Ok(process) => process,
        Err(error) => return Ok(ToolEnd::failed(format!("The command could not be started: {error}"))),
    };
    let (run, host, stop) = (call.run, call.host, call.stop);
    let waiting = handle.wait_or_kill(async {
        tokio::select! {
            _ = time_out(run, limit) => format!("The command was killed after its timeout of {limit:?}."),
            () = stop.cancelled() => "The command was killed, because the turn was stopped.".into(),
        }
    });
    let copying = async {
        while let Some((_, bytes)) = output.next().await? {
            call.print(&bytes).await?;
        }
        Result::<()>::Ok(())
    };
    let ((exit, mut failure), ()) = tokio::try_join!(async { Ok(waiting.await) }, copying)?;
    if matches!(exit, Ok(KILLED)) && failure.is_none() && host.oom_killed().await {
        failure = Some("The command was killed, because the sandbox ran out of memory.".into());
    }
    Ok(match exit {
        Ok(code) => ToolEnd { exit_code: Some(code), failure, ..ToolEnd::default() },
        Err(error) => ToolEnd::failed(format!("The command was cut off: {error}")),
    })
}

/// Returns once `limit` has passed. The timer restarts after each approval, because a person may be slow to answer.
pub(super) async fn time_out(run: &Arc<Run>, limit: Duration) -> Result<()> {
    while let Ok(held) = tokio::time::timeout(limit, run.until(|state| state.holds_request())).await {
        held?;
        run.until(|state| !state.holds_request()).await?;
    }
    Ok(())
}
