//! A conversation's MCP servers. A connection is only a cache: one that is lost is made again when it is needed.

mod link;
mod sources;

use std::collections::HashMap;
use std::sync::Arc;

use ax_agents::mcp::ListedTool;
use ax_agents::model::Tool;
use ax_agents::secrets::Secrets;
use ax_core::event::ConversationEvent::ToolsListed;
use ax_core::event::{Delegate, Event, ServerTool, ToolList};
use ax_core::id::Seq;
use futures::future::join_all;
use parking_lot::Mutex;

pub(crate) use self::link::Link;
use self::sources::Source;
use crate::error::Result;
use crate::hosts::Hosts;
use crate::keys::Keys;
use crate::network::Networks;
use crate::resources::Resources;
use crate::run::Run;
use crate::settings::Settings;

/// Finds the MCP servers of conversations, and connects to them.
pub(crate) struct McpServers {
    pub(crate) settings: Arc<Settings>,
    pub(crate) keys: Arc<Keys>,
    pub(crate) resources: Arc<Resources>,
    pub(crate) networks: Arc<Networks>,
    pub(crate) hosts: Arc<Hosts>,
}

pub(crate) enum Readiness {
    Ready(Arc<Link>),
    Down(String),
    /// The turn now waits for a client to send variables that the server needs.
    AwaitsVariables,
}

/// The connections of one conversation, which last as long as its driver does.
#[derive(Default)]
pub(crate) struct Connections {
    links: Mutex<HashMap<String, Arc<Link>>>,
    /// The turn in which each server last failed to list its tools, and why. It is not retried until the next turn.
    down: Mutex<HashMap<String, (Seq, String)>>,
}

impl Connections {
    /// Whether any server has been called, and so may hold state that the next turn needs.
    pub(crate) fn are_in_use(&self) -> bool {
        self.links.lock().values().any(|link| link.is_used())
    }

    pub(crate) async fn close(&self, name: &str) {
        let link = self.links.lock().remove(name);
        if let Some(link) = link {
            link.close().await;
        }
    }

    /// Closes all connections, and waits for the servers' processes to end. The caller must not hold the log's lock.
    pub(crate) async fn close_all(&self) {
        self.close_all_but(&[]).await;
    }

    async fn close_all_but(&self, wanted: &[Source]) {
        let mut names: Vec<_> = self.links.lock().keys().cloned().collect();
        names.retain(|name| wanted.iter().all(|source| source.server.name != *name));
        join_all(names.iter().map(|name| self.close(name))).await;
    }

    fn open(&self, source: &Source, secrets: &Secrets) -> Option<Arc<Link>> {
        self.links.lock().get(&source.server.name).filter(|link| link.serves(source, secrets)).cloned()
    }

    async fn connect(
        &self,
        mcp: &McpServers,
        run: &Arc<Run>,
        source: &Source,
        secrets: Secrets,
    ) -> Result<Arc<Link>, String> {
        self.close(&source.server.name).await;
        let link = Arc::new(Link::open(mcp, run, source, secrets).await?);
        self.links.lock().insert(source.server.name.clone(), link.clone());
        Ok(link)
    }

    async fn list(
        &self,
        mcp: &McpServers,
        run: &Arc<Run>,
        turn: Seq,
        source: &Source,
        secrets: Secrets,
    ) -> Result<Vec<ListedTool>, String> {
        let name = &source.server.name;
        if let Some((_, why)) = self.down.lock().get(name).filter(|(since, _)| *since == turn) {
            return Err(why.clone());
        }
        if let Some(link) = self.open(source, &secrets)
            && let Ok(tools) = link.tools().await
        {
            return Ok(tools);
        }
        let listed = async { self.connect(mcp, run, source, secrets).await?.tools().await }.await;
        if let Err(why) = &listed {
            self.down.lock().insert(name.clone(), (turn, why.clone()));
            self.close(name).await;
        }
        listed
    }
}

impl McpServers {
    async fn sources(&self, run: &Arc<Run>) -> Result<(Vec<Source>, Vec<String>)> {
        let is_confirmed = self.keys.config_is_confirmed(run.credentials());
        Ok(sources::of(&self.settings.config(), is_confirmed, &*run.lock().await?))
    }

    /// The values of a server's variables, or `None` once the turn waits for them.
    async fn secrets(&self, run: &Arc<Run>, turn: Seq, source: &Source) -> Result<Option<Secrets>> {
        let names = source.server.variables();
        match self.keys.secrets(&names, run.credentials()) {
            Ok(secrets) => Ok(Some(secrets)),
            Err(why) => {
                let why = format!("MCP server {:?} {why}", source.server.name);
                run.wait_for_variables(&self.keys, turn, why, &names).await.map(|()| None)
            }
        }
    }

    /// Asks every server for its tools, and logs the list if it has changed. `None` if the turn cannot go on now.
    pub(crate) async fn offer(
        &self,
        run: &Arc<Run>,
        servers: &Connections,
        turn: Seq,
        delegates: &[Delegate],
    ) -> Result<Option<Vec<Tool>>> {
        let (sources, mut problems) = self.sources(run).await?;
        servers.close_all_but(&sources).await;
        let mut listings = Vec::new();
        for source in &sources {
            let Some(secrets) = self.secrets(run, turn, source).await? else { return Ok(None) };
            listings.push(servers.list(self, run, turn, source, secrets));
        }
        let (mut tools, mut described) = (Vec::new(), Vec::new());
        for (Source { server, .. }, listed) in sources.iter().zip(join_all(listings).await) {
            let name = &server.name;
            let listed = match listed {
                Ok(listed) => listed,
                Err(why) => {
                    problems.push(format!("MCP server {name:?} is left out of this turn: {why}"));
                    continue;
                }
            };
            let unknown = server.approval.tools.keys().filter(|tool| listed.iter().all(|known| known.name != **tool));
            problems.extend(
                unknown.map(|tool| format!("MCP server {name:?} has an approval for {tool:?}, but no such tool")),
            );
            tools.extend(listed.iter().map(|tool| ServerTool {
                server: name.clone(),
                tool: tool.name.clone(),
                preapproved: !server.approval.asks(&tool.name),
                idempotent: tool.idempotent,
                ..ServerTool::default()
            }));
            described.extend(listed);
        }
        let Some(log) = run.lock_turn(turn).await? else { return Ok(None) };
        let known = &log.conversation().offer.tools;
        known.name(&mut tools, delegates.iter().map(Delegate::tool_name));
        let offered = described.iter().zip(&tools).map(|(listed, tool)| listed.offer(tool)).collect();
        let list = ToolList { tools, problems };
        if list != *known {
            log.append(vec![Event::Conversation(ToolsListed(list))]).await?;
        }
        Ok(Some(offered))
    }

    /// Readies the server of that name for a call.
    pub(crate) async fn ready(
        &self,
        run: &Arc<Run>,
        servers: &Connections,
        turn: Seq,
        name: &str,
    ) -> Result<Readiness> {
        let (sources, _) = self.sources(run).await?;
        let Some(source) = sources.iter().find(|source| source.server.name == name) else {
            return Ok(Readiness::Down("it is no longer configured".into()));
        };
        let Some(secrets) = self.secrets(run, turn, source).await? else { return Ok(Readiness::AwaitsVariables) };
        Ok(match servers.open(source, &secrets) {
            Some(link) => Readiness::Ready(link),
            None => servers.connect(self, run, source, secrets).await.map_or_else(Readiness::Down, Readiness::Ready),
        })
    }
}
