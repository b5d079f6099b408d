//! What a run is asked to be. The JSON form of these types is the `spec` of a manifest.

use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::id::{ParseError, SnapshotId};
use crate::keep_history::KeepHistory;
use crate::message::is_default;
use crate::model::ModelName;
use crate::quantity::{Quantity, Span};
use crate::resource::Kind;
use crate::schedule::Schedule;

/// Where a command starts, and where `--dir` is put.
pub const WORKSPACE: &str = "/workspace";

/// The home folder of the user `agent`, where copies are put. A sandbox with other users moves them to its user's home.
pub const HOME: &str = "/home/agent";

/// A sandbox's folder for temporary files.
pub const TMP: &str = "/tmp";

/// Among a run's files, the volume that holds its changes to its image.
pub const ROOT: &str = "/";

/// The sandbox of a run: all that Tasks and conversations have in common.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Profile {
    /// Empty for the host's /usr.
    #[serde(skip_serializing_if = "is_default")]
    pub image: String,
    /// Who runs commands, as `NAME|UID[:GROUP|GID]`. Empty for the image's `User`, or for `agent` without an image.
    #[serde(skip_serializing_if = "is_default")]
    pub user: String,
    /// The name of a Snapshot that has the run's first files and its image, or empty.
    #[serde(skip_serializing_if = "is_default")]
    pub snapshot: String,
    #[serde(skip_serializing_if = "is_default")]
    pub env: Vec<Variable>,
    #[serde(skip_serializing_if = "is_default")]
    pub resources: Resources,
    #[serde(skip_serializing_if = "is_default")]
    pub mounts: Vec<Mount>,
    /// Folders that come before the rest of `PATH`.
    #[serde(skip_serializing_if = "is_default")]
    pub search_path: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub copies: Vec<HostCopy>,
    #[serde(skip_serializing_if = "is_default")]
    pub gateway: Option<Reference>,
    /// `HOST[:PORT]` rules that need no Gateway.
    #[serde(skip_serializing_if = "is_default")]
    pub allow: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub model: Option<ModelRef>,
    #[serde(skip_serializing_if = "is_default")]
    pub budget: Budget,
    #[serde(skip_serializing_if = "is_default")]
    pub sandbox: SandboxOptions,
    /// Which past steps keep their files. None for the server's rule.
    #[serde(skip_serializing_if = "is_default")]
    pub keep_history: Option<KeepHistory>,
}

/// `image`, with a relative path in it taken from `folder`. The server opens the file, and has another working folder.
pub fn anchor_image(image: &str, folder: &std::path::Path) -> String {
    match image.split_once(':') {
        Some((transport @ ("oci" | "oci-archive" | "docker-archive"), path)) if !path.starts_with('/') => {
            format!("{transport}:{}", folder.join(path.trim_start_matches("./")).display())
        }
        _ => image.into(),
    }
}

impl Profile {
    /// Sets environment variables. A later variable replaces an earlier one with the same name.
    pub fn set_variables(&mut self, variables: impl IntoIterator<Item = (String, String)>) {
        for (name, value) in variables {
            self.env.retain(|earlier| earlier.name != name);
            self.env.push(Variable { name, value });
        }
    }

    /// Adds copies, without their uploads. Earlier ones stay listed, since a copy from the host makes a run the owner's.
    pub fn add_copies(&mut self, copies: &[HostCopy]) {
        self.copies.extend(copies.iter().map(|copy| HostCopy { snapshot: None, ..copy.clone() }));
    }

    /// Whether the sandbox's `/` can be written, and is among the run's files.
    pub fn has_own_root(&self) -> bool {
        !self.image.is_empty() || !self.user.is_empty()
    }

    /// Whether the sandbox has root and other users, and not only `agent`. `uses_image_user` is from the run's creation.
    pub fn has_users(&self, uses_image_user: bool) -> bool {
        !self.user.is_empty() || (uses_image_user && !self.image.is_empty())
    }

    pub fn has_network(&self) -> bool {
        self.gateway.is_some() || !self.allow.is_empty()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TaskSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub suspend: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub command: Vec<String>,
    #[serde(flatten)]
    pub profile: Profile,
    #[serde(skip_serializing_if = "is_default")]
    pub workspaces: Vec<Binding>,
    #[serde(skip_serializing_if = "is_default")]
    pub debug: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub idle: Idle,
    #[serde(skip_serializing_if = "is_default")]
    pub recovery: Recovery,
    #[serde(skip_serializing_if = "is_default")]
    pub retry: Option<Retry>,
    #[serde(skip_serializing_if = "is_default")]
    pub schedule: Option<Schedule>,
    #[serde(skip_serializing_if = "is_default")]
    pub notify: Option<Notify>,
    /// For the command, which reads it from `AX_TASK_YAML`.
    #[serde(skip_serializing_if = "is_default")]
    pub config: Option<serde_json::Map<String, serde_json::Value>>,
    /// Like `config`, this is only passed on to the command.
    #[serde(skip_serializing_if = "is_default")]
    pub goal: Option<Goal>,
    /// How long after its creation a Sandbox ends.
    #[serde(skip_serializing_if = "is_default")]
    pub ttl: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    pub on_expiry: OnExpiry,
    /// A Sandbox rests without losing a process, and its time to live does not run.
    #[serde(skip_serializing_if = "is_default")]
    pub paused: bool,
}

/// What becomes of a Sandbox whose time to live has run out.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnExpiry {
    #[default]
    End,
    Pause,
    /// It is paused, and also suspended, which ends the processes that the runtime cannot checkpoint.
    Suspend,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Variable {
    pub name: String,
    pub value: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {
    #[serde(skip_serializing_if = "is_default")]
    pub requests: Requests,
    #[serde(skip_serializing_if = "is_default")]
    pub limits: Limits,
}

impl Resources {
    /// What the queue sets aside. As in Kubernetes, a limit stands in for a missing request.
    pub fn reserved(&self) -> Requests {
        Requests {
            cpu: self.requests.cpu.clone().or_else(|| self.limits.cpu.clone()),
            memory: self.requests.memory.clone().or_else(|| self.limits.memory.clone()),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Requests {
    #[serde(skip_serializing_if = "is_default")]
    pub cpu: Option<Quantity>,
    #[serde(skip_serializing_if = "is_default")]
    pub memory: Option<Quantity>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    #[serde(skip_serializing_if = "is_default")]
    pub cpu: Option<Quantity>,
    #[serde(skip_serializing_if = "is_default")]
    pub memory: Option<Quantity>,
    #[serde(skip_serializing_if = "is_default")]
    pub pids: Option<Quantity>,
    #[serde(skip_serializing_if = "is_default")]
    pub disk: Option<Quantity>,
}

/// A host path, shown read-only at the same path.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mount {
    pub path: PathBuf,
}

/// A host path or a text, of which the sandbox gets a copy that it may change.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostCopy {
    #[serde(skip_serializing_if = "is_default")]
    pub path: PathBuf,
    /// The file's content, in place of `path`.
    #[serde(skip_serializing_if = "is_default")]
    pub text: Option<String>,
    /// Where it is inside the sandbox, below [`HOME`].
    pub to: String,
    /// A folder that holds only what the client uploaded from `path`. A run's own spec is without it.
    #[serde(skip_serializing_if = "is_default")]
    pub snapshot: Option<SnapshotId>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelRef {
    /// A Model in the same atespace, or `PROVIDER/NAME`.
    pub name: String,
}

impl FromStr for ModelRef {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if Kind::Model.check_name(text).is_err() {
            text.parse::<ModelName>()?;
        }
        Ok(Self { name: text.into() })
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Idle {
    #[serde(skip_serializing_if = "is_default")]
    pub freeze_after: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    pub suspend_after: Option<Span>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Budget {
    #[serde(skip_serializing_if = "is_default")]
    pub tokens: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub model_calls: Option<u64>,
    #[serde(rename = "costUSD", skip_serializing_if = "is_default")]
    pub cost_usd: Option<f64>,
    /// For a Task, this counts from its first start, or from that of each occurrence. For a conversation, it limits each
    /// turn, and time spent waiting does not count.
    #[serde(skip_serializing_if = "is_default")]
    pub timeout: Option<Span>,
}

/// A Workspace, and where a Task sees it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Binding {
    /// It may be empty if `git` is set.
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub path: String,
    #[serde(skip_serializing_if = "is_default")]
    pub goal: String,
    /// Repositories to clone in place of the Workspace's own.
    #[serde(skip_serializing_if = "is_default")]
    pub git: Vec<GitRepo>,
}

impl Binding {
    pub fn effective_path(&self) -> String {
        match self.path.as_str() {
            "" if self.name.is_empty() => WORKSPACE.into(),
            "" => format!("{WORKSPACE}/{}", self.name),
            path => path.split('/').filter(|part| !matches!(*part, "" | ".")).flat_map(|part| ["/", part]).collect(),
        }
    }
}

/// A repository that a Workspace is cloned from.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GitRepo {
    #[serde(skip_serializing_if = "is_default")]
    pub name: String,
    pub repo: String,
    /// A branch, a tag or a commit.
    #[serde(skip_serializing_if = "is_default")]
    pub branch: String,
    #[serde(skip_serializing_if = "is_default")]
    pub dir: String,
    /// Zero for the whole history.
    #[serde(skip_serializing_if = "is_default")]
    pub depth: u32,
}

/// Another resource in the same atespace.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reference {
    pub name: String,
}

/// What becomes of a command that a crash cut off.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Recovery {
    /// It runs again, on its latest snapshot.
    #[default]
    Restart,
    /// It runs again on its first snapshot, with answers from the log.
    Replay,
    /// It waits for `ax resume`.
    Manual,
}

impl FromStr for Recovery {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text {
            "restart" => Ok(Self::Restart),
            "replay" => Ok(Self::Replay),
            "manual" => Ok(Self::Manual),
            _ => Err(ParseError(format!("unknown recovery {text:?}: use restart, replay or manual"))),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Retry {
    pub max_retries: u32,
    /// One second if unset.
    #[serde(skip_serializing_if = "is_default")]
    pub initial_backoff: Option<Span>,
    /// Five minutes if unset.
    #[serde(skip_serializing_if = "is_default")]
    pub max_backoff: Option<Span>,
    /// Two if unset.
    #[serde(skip_serializing_if = "is_default")]
    pub backoff_multiplier: Option<f64>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Notify {
    pub url: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SandboxOptions {
    /// A program in the image that runs as PID 1, and starts the command itself.
    #[serde(skip_serializing_if = "is_default")]
    pub runner: String,
    /// Empty for the operator's choice.
    #[serde(skip_serializing_if = "is_default")]
    pub runtime: String,
    /// A suspension keeps no memory, even where the runtime could.
    #[serde(skip_serializing_if = "is_default")]
    pub files_only: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Goal {
    pub text: String,
}

impl TaskSpec {
    /// The name of the Model that it uses, unless it has none or names its model as `PROVIDER/NAME`.
    pub fn model_resource(&self) -> Option<&String> {
        self.profile.model.as_ref().map(|model| &model.name).filter(|name| !name.contains('/'))
    }
}

/// One value of a Secret in the same atespace.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SecretKeyRef {
    pub name: String,
    pub key: String,
}
