//! The one path of an approved tool call: get the host, log the intent, run, take a snapshot, log the result.

use std::sync::Arc;

use ax_core::conversation::{Script, Tool, ToolEnd};
use ax_core::event::ConversationEvent::ToolStarted;
use ax_core::event::{Event, Stream};
use ax_core::id::Seq;
use ax_core::output::Excerpt;
use ax_host::Host;
use tokio_util::sync::CancellationToken;

use super::{bash, file_tools, server_tool, skill_tools};
use crate::error::Result;
use crate::hosts::Hosts;
use crate::mcp::{Connections, McpServers, Readiness};
use crate::output::Recorder;
use crate::run::{Run, changed};

pub(crate) struct Tools {
    pub(crate) hosts: Arc<Hosts>,
    pub(crate) mcp: Arc<McpServers>,
}

impl Tools {
    pub(super) async fn call(
        &self,
        run: &Arc<Run>,
        servers: &Connections,
        turn: Seq,
        (call, name, tool): (String, String, Tool),
        stop: &CancellationToken,
    ) -> Result<()> {
        // An MCP server starts before the intent is logged, so that a crash during a slow start leaves no outcome in doubt.
        let mut server = None;
        if let Tool::Server(call) = &tool {
            match stop.run_until_cancelled(self.mcp.ready(run, servers, turn, &call.tool.server)).await.transpose()? {
                None | Some(Readiness::AwaitsVariables) => return Ok(()),
                readiness => server = readiness,
            }
        }
        let Some(workspace) = stop.run_until_cancelled(self.hosts.lock_workspace(run, None)).await.transpose()? else {
            return Ok(());
        };
        let host = &*workspace.host;
        let repeatable = tool.is_repeatable(host.process_count().await? == 0);
        let Some(log) = run.lock_turn(turn).await? else { return Ok(()) };
        log.append(vec![Event::Conversation(ToolStarted { call: call.clone(), repeatable })]).await?;
        host.flush_connections().await?;

        let recorder = Recorder::new(run, host, Some(call.clone()), 0, stop.clone());
        let mut context = ToolCall { run, host, stop, excerpt: Excerpt::default(), held: Vec::new(), recorder };
        let mut end = match tool {
            Tool::Bash(bash) => bash::execute(&mut context, &bash).await,
            Tool::Read(read) => context.answer(file_tools::read(host, read).await).await,
            Tool::Write(write) => context.answer(file_tools::write(host, write).await).await,
            Tool::Edit(edit) => context.answer(file_tools::edit(host, edit).await).await,
            Tool::Skill(skill) => context.answer(skill_tools::activate(host, skill).await).await,
            Tool::Script(script) => bash::run(&mut context, skill_tools::command(script), Script::TIMEOUT).await,
            Tool::Server(call) => server_tool::execute(&mut context, servers, server, &call).await,
        }?;
        context.recorder.finish().await?;
        let files = run.snapshot_when_room(host).await?;
        if let Err(error) = &files {
            run.discard_host().await;
            end.failure = Some(format!("Its changes could not be saved, and were undone: {error}"));
        }
        let log = run.lock().await?;
        let files = files.ok().and_then(|files| changed(&log, files));
        drop(log);
        let events = end.events(call, name, context.excerpt.text(), files);
        run.log_when_room(|_| events.clone()).await.map(drop)
    }
}

/// A tool call under way. Output that the model sees whole is logged once, as the result. Longer output is also logged
/// as it comes.
pub(super) struct ToolCall<'a> {
    pub(super) run: &'a Arc<Run>,
    pub(super) host: &'a Host,
    pub(super) stop: &'a CancellationToken,
    excerpt: Excerpt,
    held: Vec<u8>,
    recorder: Recorder,
}

impl ToolCall<'_> {
    pub(super) async fn print(&mut self, bytes: &[u8]) -> Result<()> {
        self.excerpt.push(bytes);
        self.held.extend_from_slice(bytes);
        if !self.excerpt.is_whole() && !self.held.is_empty() {
            self.recorder.record(Stream::Stdout, &std::mem::take(&mut self.held)).await?;
        }
        Ok(())
    }

    /// Ends a tool call whose output or error arrives all at once.
    async fn answer(&mut self, result: Result<String, String>) -> Result<ToolEnd> {
        match result {
            Ok(text) => self.print(text.as_bytes()).await.map(|()| ToolEnd::default()),
            Err(why) => Ok(ToolEnd::failed(why)),
        }
    }
}
