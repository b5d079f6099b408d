//! The files that Tasks start from.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::GitRepo;
use super::Mcp;
use crate::id::SnapshotId;
use crate::message::is_default;
use crate::quantity::Span;
use crate::spec::{Profile, Reference, Resources};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkspaceSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub git: Vec<GitRepo>,
    #[serde(skip_serializing_if = "is_default")]
    pub local: Option<Local>,
    #[serde(skip_serializing_if = "is_default")]
    pub files: Vec<File>,
    #[serde(skip_serializing_if = "is_default")]
    pub setup: Setup,
    #[serde(skip_serializing_if = "is_default")]
    pub mcp: Mcp,
    #[serde(skip_serializing_if = "is_default")]
    pub skills: Skills,
    /// See [`WorkspaceSpec::apply_defaults`].
    #[serde(skip_serializing_if = "is_default")]
    pub image: String,
    #[serde(skip_serializing_if = "is_default")]
    pub resources: Resources,
}

impl WorkspaceSpec {
    /// Whether something has to run before a Task can start from it.
    pub fn has_stages(&self) -> bool {
        !self.git.is_empty() || !self.setup.commands.is_empty() || self.setup.gateway.is_some()
    }

    /// Applies this Workspace's image and resources to a run that sets neither.
    pub fn apply_defaults(&self, profile: &mut Profile) {
        if profile.image.is_empty() && is_default(&profile.resources) {
            (profile.image, profile.resources) = (self.image.clone(), self.resources.clone());
        }
    }
}

/// A folder on the client's machine.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Local {
    pub path: PathBuf,
    /// What the client uploaded from `path`.
    #[serde(skip_serializing_if = "is_default")]
    pub snapshot: Option<SnapshotId>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct File {
    /// Relative to the workspace.
    pub path: String,
    #[serde(skip_serializing_if = "is_default")]
    pub content: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Setup {
    /// Shell commands.
    #[serde(skip_serializing_if = "is_default")]
    pub commands: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub gateway: Option<Reference>,
    /// The timeout of each stage of the preparation.
    #[serde(skip_serializing_if = "is_default")]
    pub timeout: Option<Span>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Skills {
    #[serde(skip_serializing_if = "is_default")]
    pub registries: Vec<Registry>,
    #[serde(skip_serializing_if = "is_default")]
    pub path: String,
}

/// A search in a provider's catalogue of MCP servers or skills.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Registry {
    #[serde(skip_serializing_if = "is_default")]
    pub provider: String,
    #[serde(skip_serializing_if = "is_default")]
    pub project: String,
    #[serde(skip_serializing_if = "is_default")]
    pub query: String,
}
