//! What a planner's model is given beside the built-in tools: skills, and the tools of MCP servers.

use std::sync::Arc;

use ax_agents::model::{Failure, Tool};
use ax_core::event::ConversationEvent::{CallFailed, ToolsListed};
use ax_core::event::{Agent, Event};
use ax_core::id::Seq;
use ax_core::state::State;

use super::Planner;
use crate::clock::now;
use crate::error::Result;
use crate::mcp::Connections;
use crate::run::Run;

#[derive(Default)]
pub(super) struct Extras {
    pub(super) tools: Vec<Tool>,
    /// Text to append to the system prompt.
    pub(super) prompt: String,
}

impl Planner {
    /// Returns None if the turn cannot go on now.
    pub(super) async fn extras(
        &self,
        run: &Arc<Run>,
        servers: &Connections,
        turn: Seq,
        agent: &Agent,
    ) -> Result<Option<Extras>> {
        let Agent::Planner { delegates, .. } = agent else { return Ok(Some(Extras::default())) };
        self.skills.find(run, turn).await?;
        let Some(of_servers) = self.mcp.offer(run, servers, turn, delegates).await? else { return Ok(None) };
        let Some(log) = run.lock_turn(turn).await? else { return Ok(None) };
        let skills = &log.conversation().offer.skills.skills;
        let mut tools = ax_agents::skills::tools(skills);
        // A registered agent takes precedence over a skill tool of the same name.
        tools.retain(|tool| delegates.iter().all(|delegate| delegate.tool_name() != tool.name));
        tools.extend(of_servers);
        let paths: Vec<_> = log.summary.spec.workspaces.iter().map(|binding| binding.effective_path()).collect();
        Ok(Some(Extras { tools, prompt: ax_agents::planner::workspaces(&paths) + &ax_agents::skills::prompt(skills) }))
    }
}

impl Extras {
    /// Their size in bytes, which is at least the number of tokens that they take.
    pub(super) fn bytes(&self) -> u64 {
        let tools = self.tools.iter().map(|tool| tool.description.len() + tool.parameters.to_string().len());
        (tools.sum::<usize>() + self.prompt.len()) as u64
    }
}

/// If the provider refused a tool's schema, returns the events that retry the call without it.
pub(super) fn without_schemas(state: &State, failure: &Failure) -> Option<Vec<Event>> {
    let conversation = state.conversation().filter(|_| failure.is_about_a_schema())?;
    let list = conversation.offer.tools.without_schemas(&failure.message)?;
    let error = format!("{}; the schema is now given as text", failure.message);
    Some(vec![
        Event::Conversation(ToolsListed(list)),
        Event::Conversation(CallFailed { error, retry_at: now(), outage: false }),
    ])
}
