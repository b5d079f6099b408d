//! The MCP tools and the skills that a conversation's model is offered, as the log records them.

use serde::{Deserialize, Serialize};

use crate::message::is_default;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ToolList {
    pub tools: Vec<ServerTool>,
    #[serde(skip_serializing_if = "is_default")]
    pub problems: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServerTool {
    /// The tool's name as the model sees it.
    pub name: String,
    pub server: String,
    /// The tool's name on its MCP server.
    pub tool: String,
    #[serde(skip_serializing_if = "is_default")]
    pub preapproved: bool,
    /// Its server says that a second call does no harm.
    #[serde(skip_serializing_if = "is_default")]
    pub idempotent: bool,
    /// A provider refused its schema, so the model writes its arguments as one text.
    #[serde(skip_serializing_if = "is_default")]
    pub packed: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SkillList {
    pub skills: Vec<Skill>,
    /// This changes whenever the content of the sandbox's `/skills` must change.
    #[serde(skip_serializing_if = "is_default")]
    pub version: String,
    #[serde(skip_serializing_if = "is_default")]
    pub problems: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Skill {
    pub name: String,
    pub description: String,
    /// The skill's folder in the sandbox.
    pub folder: String,
}
