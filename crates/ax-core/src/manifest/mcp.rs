//! A Workspace's MCP servers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Body, Header, HostRule, Manifest, Registry};
use crate::id::ParseError;
use crate::message::is_default;
use crate::spec::Variable;

/// Where coding agents look for a project's servers.
pub const MCP_FILE: &str = ".mcp.json";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Mcp {
    #[serde(skip_serializing_if = "is_default")]
    pub registries: Vec<McpRegistry>,
    #[serde(skip_serializing_if = "is_default")]
    pub servers: Vec<McpServer>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct McpRegistry {
    #[serde(flatten)]
    pub registry: Registry,
    #[serde(skip_serializing_if = "is_default")]
    pub servers: Vec<McpServer>,
}

/// A valid one has either `endpoint` or `command`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct McpServer {
    #[serde(skip_serializing_if = "is_default")]
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub endpoint: String,
    #[serde(skip_serializing_if = "is_default")]
    pub headers: Vec<Header>,
    #[serde(skip_serializing_if = "is_default")]
    pub command: String,
    #[serde(skip_serializing_if = "is_default")]
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub env: Vec<Variable>,
    /// `HOST[:PORT]` rules for the command.
    #[serde(skip_serializing_if = "is_default")]
    pub allow: Vec<String>,
    #[serde(flatten)]
    pub approval: ToolApproval,
}

/// Which of a server's tools the planner asks the user about.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ToolApproval {
    #[serde(rename = "approval", skip_serializing_if = "is_default")]
    pub default: Ask,
    #[serde(rename = "toolApproval", skip_serializing_if = "is_default")]
    pub tools: BTreeMap<String, Ask>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ask {
    #[default]
    Always,
    Never,
}

/// The hosts that a run's Workspaces need for their MCP servers.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct McpEgress {
    pub rules: Vec<HostRule>,
    /// The owner wrote every Workspace that they come from.
    #[serde(skip_serializing_if = "is_default")]
    pub by_owner: bool,
}

impl ToolApproval {
    pub fn asks(&self, tool: &str) -> bool {
        *self.tools.get(tool).unwrap_or(&self.default) == Ask::Always
    }
}

impl McpServer {
    /// What a Task has to reach in order to use this server. A credential goes to the endpoint's path alone.
    pub fn rules(&self) -> Result<Vec<HostRule>, ParseError> {
        if self.endpoint.is_empty() {
            return self.allow.iter().map(|rule| rule.parse()).collect();
        }
        let invalid = || ParseError("the endpoint is not the http or https URL of one host".into());
        let url = url::Url::parse(&self.endpoint).map_err(|_| invalid())?;
        let host = url.host_str().filter(|host| !host.contains('*'));
        let (host, port) = host.zip(url.port_or_known_default()).ok_or_else(invalid)?;
        // Web frameworks redirect between the spellings with and without a final slash.
        let bare = url.path().trim_end_matches('/');
        let spellings = [bare.to_owned(), format!("{bare}/")];
        let paths = spellings.into_iter().filter(|path| !path.is_empty() && !self.headers.is_empty()).collect();
        Ok(vec![HostRule { paths, headers: self.headers.clone(), ..format!("{host}:{port}").parse()? }])
    }

    fn entry(&self) -> Value {
        if !self.endpoint.is_empty() {
            return json!({"type": "http", "url": self.endpoint});
        }
        let env: Map<_, _> = self.env.iter().map(|one| (one.name.clone(), one.value.clone().into())).collect();
        json!({"type": "stdio", "command": self.command, "args": self.args, "env": env})
    }
}

impl Mcp {
    /// The servers of all these Workspaces. Of those with one name, the first counts.
    pub fn of(workspaces: &[Manifest]) -> Self {
        let mut all = Self::default();
        for workspace in workspaces {
            let Body::Workspace(spec) = &workspace.body else { continue };
            for server in &spec.mcp.servers {
                if all.servers.iter().all(|known| known.name != server.name) {
                    all.servers.push(server.clone());
                }
            }
        }
        all
    }

    /// The [`MCP_FILE`] that holds these servers beside those of the `existing` one, which may be empty.
    pub fn file(&self, existing: &[u8]) -> Result<Vec<u8>, ParseError> {
        let invalid = |why: &dyn std::fmt::Display| {
            ParseError(format!("spec.mcp.servers cannot be added to the {MCP_FILE} that is there: {why}"))
        };
        let mut file = match existing.strip_prefix(b"\xef\xbb\xbf").unwrap_or(existing).trim_ascii() {
            [] => Map::new(),
            json => serde_json::from_slice(json).map_err(|error| invalid(&error))?,
        };
        let servers = file.entry("mcpServers").or_insert_with(|| json!({})).as_object_mut();
        let servers = servers.ok_or_else(|| invalid(&"its mcpServers is not an object"))?;
        servers.extend(self.servers.iter().map(|server| (server.name.clone(), server.entry())));
        Ok(format!("{:#}\n", Value::Object(file)).into())
    }
}
