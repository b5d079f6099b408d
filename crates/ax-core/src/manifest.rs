//! What `ax apply` takes. The JSON form of these types is the native manifest, with defaults left out.

mod change;
mod gateway;
mod git;
mod grant;
mod image;
mod mcp;
mod model;
mod secret;
mod snapshot;
#[cfg(test)]
mod tests;
mod validate;
mod warning;
mod workspace;

use std::fmt;

pub use gateway::{Allowlist, Egress, GatewaySpec, Listener};
pub use git::Remote;
pub use image::{ImageProcess, ImageSpec, REGISTRY_SECRET, pin, split_pin};
pub use mcp::{Ask, MCP_FILE, Mcp, McpEgress, McpRegistry, McpServer, ToolApproval};
pub use model::{ModelHeader, ModelSpec};
pub use secret::SecretData;
use serde::{Deserialize, Serialize, Serializer};
pub use snapshot::{SnapshotSettings, SnapshotSpec};
pub use warning::{SECRET_NAMESPACES, Warning, warnings};
pub use workspace::{File, Local, Registry, Setup, Skills, WorkspaceSpec};

pub use crate::egress::{Approval, Header, HostRule, Identity};
use crate::resource::{API_VERSION, Kind, Metadata, Name};
use crate::spec::TaskSpec;
pub use crate::spec::{GitRepo, SecretKeyRef};

/// Deserialising skips unknown keys, so it suits what ax itself wrote. `ax_config::manifest` reads what others wrote.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Owned")]
pub struct Manifest {
    pub metadata: Metadata,
    pub body: Body,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Body {
    Task(TaskSpec),
    Sandbox(TaskSpec),
    Workspace(WorkspaceSpec),
    Gateway(GatewaySpec),
    Model(ModelSpec),
    Secret(SecretData),
    Snapshot(SnapshotSpec),
    Image(ImageSpec),
}

impl Manifest {
    pub fn kind(&self) -> Kind {
        match self.body {
            Body::Task(_) => Kind::Task,
            Body::Sandbox(_) => Kind::Sandbox,
            Body::Workspace(_) => Kind::Workspace,
            Body::Gateway(_) => Kind::Gateway,
            Body::Model(_) => Kind::Model,
            Body::Secret(_) => Kind::Secret,
            Body::Snapshot(_) => Kind::Snapshot,
            Body::Image(_) => Kind::Image,
        }
    }

    pub fn name(&self) -> Name {
        Name { atespace: self.metadata.atespace.clone(), kind: self.kind(), name: self.metadata.name.clone() }
    }
}

/// YAML that reads back as `value`.
pub fn to_yaml(value: &serde_json::Value) -> String {
    // JSON is YAML too.
    serde_saphyr::to_string(value).unwrap_or_else(|_| format!("{value}\n"))
}

/// A reason to refuse a manifest. It prints as `PATH: MESSAGE`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Problem {
    /// Such as `spec.workspaces[1].path`.
    pub path: String,
    pub message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // AX's clients know a binding's errors by the prefix `spec.workspaces[N]: `.
        match self.path.split_once("].") {
            Some((binding, _)) if binding.starts_with("spec.workspaces[") => write!(f, "{binding}]: {}", self.message),
            _ => write!(f, "{}: {}", self.path, self.message),
        }
    }
}

impl Serialize for Manifest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Document<'a> {
            api_version: &'a str,
            kind: Kind,
            metadata: &'a Metadata,
            #[serde(flatten)]
            content: Content<'a>,
        }

        #[derive(Serialize)]
        #[serde(untagged)]
        enum Content<'a> {
            Task { spec: &'a TaskSpec },
            Workspace { spec: &'a WorkspaceSpec },
            Gateway { spec: &'a GatewaySpec },
            Model { spec: &'a ModelSpec },
            Secret(&'a SecretData),
            Snapshot { spec: &'a SnapshotSpec },
            Image { spec: &'a ImageSpec },
        }

        let content = match &self.body {
            Body::Task(spec) | Body::Sandbox(spec) => Content::Task { spec },
            Body::Workspace(spec) => Content::Workspace { spec },
            Body::Gateway(spec) => Content::Gateway { spec },
            Body::Model(spec) => Content::Model { spec },
            Body::Secret(data) => Content::Secret(data),
            Body::Snapshot(spec) => Content::Snapshot { spec },
            Body::Image(spec) => Content::Image { spec },
        };
        Document { api_version: API_VERSION, kind: self.kind(), metadata: &self.metadata, content }
            .serialize(serializer)
    }
}

#[derive(Deserialize)]
#[serde(tag = "kind")]
enum Owned {
    Task(Box<Specified<TaskSpec>>),
    Sandbox(Box<Specified<TaskSpec>>),
    Workspace(Box<Specified<WorkspaceSpec>>),
    Gateway(Specified<GatewaySpec>),
    Model(Specified<ModelSpec>),
    Snapshot(Specified<SnapshotSpec>),
    Image(Specified<ImageSpec>),
    Secret {
        metadata: Metadata,
        #[serde(flatten)]
        data: SecretData,
    },
}

#[derive(Deserialize)]
struct Specified<S> {
    metadata: Metadata,
    #[serde(default)]
    spec: S,
}

impl From<Owned> for Manifest {
    fn from(document: Owned) -> Self {
        let (metadata, body) = match document {
            Owned::Task(task) => (task.metadata, Body::Task(task.spec)),
            Owned::Sandbox(sandbox) => (sandbox.metadata, Body::Sandbox(sandbox.spec)),
            Owned::Workspace(workspace) => (workspace.metadata, Body::Workspace(workspace.spec)),
            Owned::Gateway(gateway) => (gateway.metadata, Body::Gateway(gateway.spec)),
            Owned::Model(model) => (model.metadata, Body::Model(model.spec)),
            Owned::Secret { metadata, data } => (metadata, Body::Secret(data)),
            Owned::Snapshot(snapshot) => (snapshot.metadata, Body::Snapshot(snapshot.spec)),
            Owned::Image(image) => (image.metadata, Body::Image(image.spec)),
        };
        Self { metadata, body }
    }
}
