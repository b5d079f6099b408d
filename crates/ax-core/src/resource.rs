//! The kinds of thing that have a name, and the document that clients see of each.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::id::{Atespace, ParseError, RunId};
use crate::message::is_default;
use crate::selector::Labels;

pub const API_VERSION: &str = "ax.io/v1alpha1";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    Task,
    Sandbox,
    Conversation,
    Workspace,
    Gateway,
    Model,
    Secret,
    Snapshot,
    Image,
}

impl Kind {
    pub const ALL: [Self; 9] = [
        Self::Task,
        Self::Sandbox,
        Self::Conversation,
        Self::Workspace,
        Self::Gateway,
        Self::Model,
        Self::Secret,
        Self::Snapshot,
        Self::Image,
    ];

    pub const RUNS: [Self; 3] = [Self::Task, Self::Sandbox, Self::Conversation];

    /// In lower case, as in `task/NAME`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Task => "task",
            Self::Sandbox => "sandbox",
            Self::Conversation => "conversation",
            Self::Workspace => "workspace",
            Self::Gateway => "gateway",
            Self::Model => "model",
            Self::Secret => "secret",
            Self::Snapshot => "snapshot",
            Self::Image => "image",
        }
    }

    /// Whether things of this kind have a log. The others are configuration.
    pub fn is_run(self) -> bool {
        Self::RUNS.contains(&self)
    }

    /// Whether runs of this kind wait in the queue for a sandbox, and come to one outcome. A conversation has turns instead.
    pub fn is_job(self) -> bool {
        matches!(self, Self::Task | Self::Sandbox)
    }

    pub fn check_name(self, name: &str) -> Result<(), ParseError> {
        match self {
            // AX's clients choose any text as a conversation's id.
            Self::Conversation if (1..=1024).contains(&name.len()) && !name.contains('\0') => Ok(()),
            Self::Conversation => Err(ParseError("a conversation id has 1 to 1024 bytes, and no NUL".into())),
            // Its name is a reference, which ax-image checks.
            Self::Image => Ok(()),
            _ => crate::id::check_label(&format!("{self} name"), name),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name().fmt(f)
    }
}

impl FromStr for Kind {
    type Err = ParseError;

    /// Singular or plural, in any case.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let lower = text.to_ascii_lowercase();
        let singular = if lower == "sandboxes" { "sandbox" } else { lower.strip_suffix('s').unwrap_or(&lower) };
        Self::ALL
            .into_iter()
            .find(|kind| kind.name() == singular)
            .ok_or_else(|| ParseError(format!("unknown kind {text:?}: use {}", Self::ALL.map(Self::name).join(", "))))
    }
}

/// The full name of a run or a resource. It prints as `KIND/NAME`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    pub atespace: Atespace,
    pub kind: Kind,
    pub name: String,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind, self.name)
    }
}

/// What people attach to a run or a resource.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tags {
    #[serde(skip_serializing_if = "is_default")]
    pub labels: Labels,
    #[serde(skip_serializing_if = "is_default")]
    pub annotations: Labels,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub atespace: Atespace,
    #[serde(skip_serializing_if = "is_default")]
    pub creation_timestamp: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default")]
    pub uid: Option<RunId>,
    #[serde(flatten)]
    pub tags: Tags,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    /// `True` or `False`.
    pub status: String,
    #[serde(skip_serializing_if = "is_default")]
    pub last_transition_time: Option<Timestamp>,
    pub reason: String,
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
}

impl Condition {
    pub fn new(kind: &str, holds: bool, reason: impl ToString, message: impl Into<String>) -> Self {
        let status = if holds { "True" } else { "False" }.into();
        Self {
            kind: kind.into(),
            status,
            last_transition_time: None,
            reason: reason.to_string(),
            message: message.into(),
        }
    }
}
