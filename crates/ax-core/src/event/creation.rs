//! What a run starts with, and where it comes from.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Agent, Attempt, Files};
use crate::id::{RunId, SnapshotId};
use crate::manifest::{SnapshotSettings, SnapshotSpec};
use crate::message::is_default;
use crate::resource::{Condition, Kind, Tags};
use crate::spec::{Resources, TaskSpec, WORKSPACE};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Creation {
    pub kind: Kind,
    #[serde(flatten)]
    pub tags: Tags,
    /// For a conversation, only the profile is set.
    pub spec: TaskSpec,
    #[serde(default, skip_serializing_if = "is_default")]
    pub files: Files,
    /// The key of the user's folder that the files were copied from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub folder: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub console: Console,
    /// The server's owner wrote the spec, so the run may use features that only the owner may.
    #[serde(default, skip_serializing_if = "is_default")]
    pub by_owner: bool,
    /// The server's owner wrote the run's egress rules, so they may name private addresses.
    #[serde(default, skip_serializing_if = "is_default")]
    pub private_network: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub parent: Option<Parent>,
    /// The run whose budget this run's model calls also count against. They count against every budget above that one
    /// too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub draws_on: Option<RunId>,
    #[serde(rename = "step", default, skip_serializing_if = "is_default")]
    pub stage: Option<StageId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempt: Option<Box<Attempt>>,
    /// The input of a batch's Task, if it is too long for a variable.
    #[serde(default, skip_serializing_if = "is_default")]
    pub long_input: String,
    /// Set if the run has its files and its image from a Snapshot.
    #[serde(default, skip_serializing_if = "is_default")]
    pub snapshot: Option<SnapshotSettings>,
    /// With an image, commands run as its `User`. Runs that earlier versions stored lack this, and keep `agent`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub uses_image_user: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub idempotency_key: String,
}

impl Creation {
    pub fn new(kind: Kind, tags: Tags, spec: TaskSpec) -> Self {
        let (files, folder, console, private_network, parent, idempotency_key) = Default::default();
        Self {
            kind,
            tags,
            spec,
            files,
            folder,
            console,
            by_owner: false,
            private_network,
            parent,
            draws_on: None,
            stage: None,
            attempt: None,
            long_input: String::new(),
            snapshot: None,
            uses_image_user: true,
            idempotency_key,
        }
    }

    /// Gives a new run the files and the image of `snapshot`. The error names the key that does not go with them.
    pub fn start_from(&mut self, snapshot: &SnapshotSpec) -> Result<(), String> {
        let profile = &mut self.spec.profile;
        let name = format!("snapshot/{}", profile.snapshot);
        let is_covered = |path: &Path| snapshot.volumes.keys().any(|volume| path == Path::new(volume));
        if !profile.image.is_empty() && profile.image != snapshot.image {
            let own = if snapshot.image.is_empty() { "the host's /usr" } else { &snapshot.image };
            return Err(format!("spec.image: the files of {name} were made on {own}; leave the image out"));
        } else if self.files.contains_key(WORKSPACE) {
            return Err(format!("{name} has the files of {WORKSPACE}, so no folder can be sent; leave out --dir"));
        } else if let Some(mount) = profile.mounts.iter().find(|mount| is_covered(&mount.path)) {
            return Err(format!("spec.mounts: {name} has its own {}; mount a path below it", mount.path.display()));
        } else if !profile.sandbox.runner.is_empty() && snapshot.image.is_empty() {
            return Err(format!("spec.sandbox.runner: a runner is a program in an image, and {name} has none"));
        }
        profile.image.clone_from(&snapshot.image);
        if profile.user.is_empty() {
            profile.user.clone_from(&snapshot.user);
        }
        self.uses_image_user = snapshot.uses_image_user;
        (self.files, self.snapshot) = (snapshot.volumes.clone(), Some(snapshot.settings.clone()));
        Ok(())
    }
}

/// What a Task's command has as its standard input.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Console {
    #[default]
    None,
    Pipe,
    Terminal {
        rows: u16,
        cols: u16,
    },
}

/// The conversation that started a sub-agent, or the Task that created a Task.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parent {
    pub run: RunId,
    #[serde(default, skip_serializing_if = "is_default")]
    pub conversation: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub task: String,
    /// The name of the topmost Task, and then what each Task calls the next, down to this one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lineage: Vec<String>,
    /// 1 for the child of a run that has no parent.
    pub depth: u32,
    /// Whether the planner called it as a tool, in which case it is also told the parent's history.
    pub delegated: bool,
    /// The occurrence of a scheduled Task that created this one, or 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub occurrence: u64,
    /// The span that this run's spans are below.
    #[serde(default, skip_serializing_if = "is_default")]
    pub trace: Option<crate::trace::Context>,
}

impl Parent {
    pub fn conversation(run: RunId, conversation: String, depth: u32, delegated: bool) -> Self {
        Self {
            run,
            conversation,
            task: String::new(),
            lineage: Vec::new(),
            depth,
            delegated,
            occurrence: 0,
            trace: None,
        }
    }

    pub fn name(&self) -> &str {
        if self.task.is_empty() { &self.conversation } else { &self.task }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fork {
    /// The name that the source had at the time.
    pub source: String,
    /// The first run of the family, and then the nearest ancestors down to the source. It relates forks after the runs
    /// between them are deleted. Earlier versions left it out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lineage: Vec<RunId>,
    pub mid_turn: bool,
    #[serde(flatten)]
    pub tags: Tags,
    /// The agent that replaces the source's agent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub agent: Option<Agent>,
    /// The spec that replaces the source's spec.
    #[serde(default, skip_serializing_if = "is_default")]
    pub spec: Option<TaskSpec>,
    /// The fork is a Task with a new command, which starts on the files at the fork point and replays nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub afresh: bool,
    /// The home folder that the fork starts on, if it was given copies.
    #[serde(default, skip_serializing_if = "is_default")]
    pub home: Option<SnapshotId>,
    /// The source's snapshots that the fork needs. Naming them here keeps them when the source's history is thinned.
    #[serde(default, skip_serializing_if = "is_default")]
    pub keeps: Vec<SnapshotId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub idempotency_key: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Preparation {
    pub files: Files,
    /// The Workspaces and the Gateway that the Task names were all found.
    #[serde(skip_serializing_if = "is_default")]
    pub bound: bool,
    #[serde(rename = "lent", skip_serializing_if = "is_default")]
    pub defaults: Option<WorkspaceDefaults>,
    #[serde(rename = "reach", skip_serializing_if = "is_default")]
    pub mcp_egress: crate::manifest::McpEgress,
    /// One of the Workspaces names a path of the host.
    #[serde(skip_serializing_if = "is_default")]
    pub names_host: bool,
    /// The digest that the image's name stood for.
    #[serde(skip_serializing_if = "is_default")]
    pub image: String,
    #[serde(skip_serializing_if = "is_default")]
    pub system: Option<crate::owner::System>,
    /// The image's `Entrypoint` and `Cmd`. A Sandbox runs neither, but its client may want to.
    #[serde(skip_serializing_if = "is_default")]
    pub entrypoint: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub cmd: Vec<String>,
    /// The bound Workspaces as they were then, in the order of their bindings.
    #[serde(skip_serializing_if = "is_default")]
    pub workspaces: Vec<crate::manifest::Manifest>,
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Vec<Condition>,
}

/// The image and the resources that a Workspace supplies to a Task that sets neither.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WorkspaceDefaults {
    #[serde(skip_serializing_if = "is_default")]
    pub image: String,
    /// The owner wrote both the Task and the Workspace that names the image, so the pull is the owner's.
    #[serde(skip_serializing_if = "is_default")]
    pub owners_image: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub resources: Resources,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Resolve,
    Clone,
    Setup,
    Goal,
    /// A step of a Dockerfile, which belongs to no Workspace.
    Build,
}

impl std::fmt::Display for Stage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// Marks a run as one stage of a Workspace's preparation. Only the server sets it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StageId {
    /// The `uid` of the Workspace that it belongs to, or the id that an atespace's build steps share.
    pub workspace: RunId,
    pub stage: Stage,
    /// The hash of all the inputs that determine the stage's result.
    pub key: String,
}
