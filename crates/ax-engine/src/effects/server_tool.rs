//! A call of an MCP server's tool.

use ax_agents::mcp::ToolOutput;
use ax_config::Sharing;
use ax_core::conversation::{ServerCall, ToolEnd};

use super::bash::time_out;
use super::tool::ToolCall;
use crate::error::Result;
use crate::mcp::{Connections, Link, Readiness};

enum Failure {
    NoAnswer(String),
    /// The workspace could not be copied to the server's host, or back.
    Files(ax_host::Error),
}

impl From<ax_host::Error> for Failure {
    fn from(error: ax_host::Error) -> Self {
        Self::Files(error)
    }
}

pub(super) async fn execute(
    context: &mut ToolCall<'_>,
    servers: &Connections,
    readiness: Option<Readiness>,
    call: &ServerCall,
) -> Result<ToolEnd> {
    let server = &call.tool.server;
    let link = match readiness {
        Some(Readiness::Ready(link)) => link,
        Some(Readiness::Down(why)) => {
            return Ok(ToolEnd::failed(format!("Not run: MCP server {server:?} is down: {why}")));
        }
        _ => return Ok(ToolEnd::failed(format!("Not run: MCP server {server:?} has not started"))),
    };
    let (failure, is_unknown) = match exchange(context, &link, call).await {
        Ok(ToolOutput { text, images, is_error }) => {
            context.print(if text.is_empty() { "The tool returned nothing." } else { &text }.as_bytes()).await?;
            return Ok(ToolEnd { failure: is_error.then(|| "The tool failed.".into()), images, ..ToolEnd::default() });
        }
        Err(Failure::NoAnswer(why)) => (format!("MCP server {server:?} gave no answer: {why}"), !call.tool.idempotent),
        Err(Failure::Files(why)) => {
            (format!("The files of MCP server {server:?} could not be kept in step: {why}"), true)
        }
    };
    servers.close(server).await;
    let caution = if is_unknown { "\nOutcome unknown: the call may or may not have had its effect." } else { "" };
    let failure = format!("{failure}{caution}\nThe next call gets a new connection, without the state of this one.");
    Ok(ToolEnd { is_unknown, ..ToolEnd::failed(failure) })
}

/// Calls the tool. A server that ax runs has its own host, with a fresh copy of the workspace. Its changes are copied
/// back only once it has answered.
async fn exchange(context: &ToolCall<'_>, link: &Link, call: &ServerCall) -> Result<ToolOutput, Failure> {
    let (ours, mut writer) = (context.host, None);
    if let Some((theirs, sharing)) = link.host() {
        theirs.flush_connections().await?;
        if sharing != Sharing::None {
            let (old, new) = tokio::try_join!(theirs.snapshot_workspace(), ours.snapshot_workspace())?;
            theirs.files().apply_difference(old.0, new.0).await?;
            writer = Some((theirs, new)).filter(|_| sharing == Sharing::Write);
        }
    }
    let answer = tokio::select! {
        answer = link.call(call) => answer,
        _ = time_out(context.run, link.timeout()) => Err(format!("its timeout of {:?} passed", link.timeout())),
        () = context.stop.cancelled() => Err("the turn was stopped".into()),
    };
    let answer = answer.map_err(Failure::NoAnswer)?;
    if let Some((theirs, (before, _pin))) = writer {
        let (after, _pin) = theirs.snapshot_workspace().await?;
        ours.files().apply_difference(before, after).await?;
    }
    Ok(answer)
}
