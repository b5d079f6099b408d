//! Works out which MCP servers a conversation has, and how far each is trusted.

use ax_config::{Access, Config, McpServer, Program, Sharing, Transport};
use ax_core::manifest::{self, Body, Header};
use ax_core::spec::Profile;
use ax_core::state::State;

use crate::keys::NOT_NAMED;

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Source {
    pub(super) server: McpServer,
    /// The headers whose values come from Secrets.
    pub(super) headers: Vec<Header>,
    /// Whether it may reach, or be at, a private address.
    pub(super) private: bool,
    /// Whether the server comes from a Workspace, and so runs in the conversation's image.
    pub(super) is_lent: bool,
}

/// Returns the servers of ax.yaml followed by those of the Workspaces, and the reasons why any were left out.
pub(super) fn of(config: &Config, confirmed: bool, state: &State) -> (Vec<Source>, Vec<String>) {
    let (mut sources, mut problems) = (Vec::<Source>::new(), Vec::new());
    for server in &config.mcp {
        let names_path = matches!(&server.transport, Transport::Stdio(program) if program.profile.host_key().is_some());
        if confirmed || (!names_path && server.variables().is_empty()) {
            sources.push(Source { server: server.clone(), headers: Vec::new(), private: confirmed, is_lent: false });
        } else {
            let name = &server.name;
            problems
                .push(format!("MCP server {name:?} is left out: it needs paths or variables of the host, {NOT_NAMED}"));
        }
    }
    for workspace in &state.workspaces {
        let Body::Workspace(spec) = &workspace.body else { continue };
        for server in &spec.mcp.servers {
            if sources.iter().any(|source| source.server.name == server.name) {
                let (name, workspace) = (&server.name, workspace.name());
                problems.push(format!("MCP server {name:?} of {workspace} is left out: another has its name"));
            } else {
                sources.push(lent(server, state));
            }
        }
    }
    (sources, problems)
}

/// Converts a Workspace's server. Its program gets the same files, image and mounts as it would in a Task.
fn lent(server: &manifest::McpServer, state: &State) -> Source {
    let transport = if server.command.is_empty() {
        Transport::Http { endpoint: server.endpoint.clone(), access: Access::default() }
    } else {
        let Profile { image, mounts, resources, .. } = state.summary.profile();
        let (env, allow) = (server.env.clone(), server.allow.clone());
        Transport::Stdio(Box::new(Program {
            argv: [&server.command].into_iter().chain(&server.args).cloned().collect(),
            profile: Profile { image, mounts, resources, env, allow, ..Profile::default() },
            env_from: Vec::new(),
            workspace: Sharing::Write,
        }))
    };
    Source {
        server: McpServer::new(server.name.clone(), transport, server.approval.clone()),
        headers: server.headers.clone(),
        private: state.summary.trusts_mcp_egress(),
        is_lent: true,
    }
}
