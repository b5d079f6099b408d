//! A call of an MCP server's tool.

use std::sync::Arc;

use ax_agents::mcp::ToolOutput;
use ax_config::Sharing;
use ax_core::conversation::ServerCall;
use tokio_util::sync::CancellationToken;

use super::bash::time_out;
use super::tool::{Capture, Ending};
use crate::error::Result;
use crate::mcp::Link;
use crate::run::Run;
use crate::sandbox::RunSandbox;

pub(super) async fn execute(
    sandbox: &RunSandbox,
    link: &Link,
    call: &ServerCall,
    capture: &mut Capture<'_>,
    stop: &CancellationToken,
) -> Result<Ending> {
    let (run, server) = (capture.run, &call.tool.server);
    let (trouble, unknown) = match exchange(run, sandbox, link, call, stop).await {
        Ok(Ok(ToolOutput { text, images, is_error })) => {
            capture.push(if text.is_empty() { "The tool returned nothing." } else { &text }.as_bytes()).await?;
            return Ok(Ending { trouble: is_error.then(|| "The tool failed.".into()), images, ..Ending::default() });
        }
        Ok(Err(why)) => (format!("MCP server {server:?} gave no answer: {why}"), !call.tool.idempotent),
        Err(error) => (format!("The files of MCP server {server:?} could not be kept in step: {error}"), true),
    };
    run.servers.close(server).await;
    let caution = if unknown { "\nOutcome unknown: the call may or may not have had its effect." } else { "" };
    let trouble = format!("{trouble}{caution}\nThe next call gets a new connection, without the state of this one.");
    Ok(Ending { trouble: Some(trouble), unknown, ..Ending::default() })
}

/// The server sees the workspace as it is now. What it changes there counts only once it has answered.
async fn exchange(
    run: &Arc<Run>,
    sandbox: &RunSandbox,
    link: &Link,
    call: &ServerCall,
    stop: &CancellationToken,
) -> Result<Result<ToolOutput, String>> {
    let mut writer = None;
    if let Some((theirs, sharing)) = link.sandbox() {
        if let Some(network) = &theirs.network {
            network.log_repeats().await?;
        }
        if sharing != Sharing::None {
            let (old, new) = tokio::try_join!(theirs.workspace(run), sandbox.workspace(run))?;
            theirs.alter(run, old.0, new.0).await?;
            writer = Some((theirs, new)).filter(|_| sharing == Sharing::Write);
        }
    }
    let answer = tokio::select! {
        answer = link.call(call) => answer,
        _ = time_out(run.clone(), link.timeout()) => Err(format!("its timeout of {:?} passed", link.timeout())),
        () = stop.cancelled() => Err("the turn was stopped".into()),
    };
    if let Some((theirs, (before, _pin))) = writer.filter(|_| answer.is_ok()) {
        let (after, _pin) = theirs.workspace(run).await?;
        sandbox.alter(run, before, after).await?;
    }
    Ok(answer)
}
