//! What a run starts with, and where it comes from.

use serde::{Deserialize, Serialize};

use super::{Agent, Files};
use crate::id::RunId;
use crate::message::is_default;
use crate::prepare::Step;
use crate::resource::{Kind, Tags};
use crate::spec::{Resources, TaskSpec};
use crate::summary::Condition;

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
    /// The owner wrote its spec, so it may use what only the owner may.
    #[serde(default, skip_serializing_if = "is_default")]
    pub by_owner: bool,
    /// The owner gave it rules, which may therefore name private addresses.
    #[serde(default, skip_serializing_if = "is_default")]
    pub private_network: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub parent: Option<Parent>,
    /// The run whose budget its model calls count against too, and so against whatever that draws on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub draws_on: Option<RunId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub step: Option<Step>,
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
            step: None,
            idempotency_key,
        }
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
    /// The span that this run's spans are below.
    #[serde(default, skip_serializing_if = "is_default")]
    pub trace: Option<crate::trace::Context>,
}

impl Parent {
    pub fn conversation(run: RunId, conversation: String, depth: u32, delegated: bool) -> Self {
        Self { run, conversation, task: String::new(), lineage: Vec::new(), depth, delegated, trace: None }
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
    pub mid_turn: bool,
    #[serde(flatten)]
    pub tags: Tags,
    /// Takes the place of the source's agent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub agent: Option<Agent>,
    /// Takes the place of the source's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub spec: Option<TaskSpec>,
    /// A Task has another command, which starts on the files as they are here and replays nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub afresh: bool,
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
    #[serde(skip_serializing_if = "is_default")]
    pub lent: Option<Lent>,
    #[serde(skip_serializing_if = "is_default")]
    pub reach: crate::manifest::Reach,
    /// One of the Workspaces names a path of the host.
    #[serde(skip_serializing_if = "is_default")]
    pub names_host: bool,
    /// The digest that the image's name stood for.
    #[serde(skip_serializing_if = "is_default")]
    pub image: String,
    /// The bound Workspaces as they were then, in the order of their bindings.
    #[serde(skip_serializing_if = "is_default")]
    pub workspaces: Vec<crate::manifest::Manifest>,
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Vec<Condition>,
}

/// What a Workspace gives a Task that states neither.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lent {
    #[serde(skip_serializing_if = "is_default")]
    pub image: String,
    /// The owner wrote both the Task and the Workspace that names the image, so the pull is the owner's.
    #[serde(skip_serializing_if = "is_default")]
    pub owners_image: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub resources: Resources,
}
