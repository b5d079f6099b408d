//! The events that only a Sandbox has. It also has those of a job, and those of a Task about its gateway and its idleness.

use serde::{Deserialize, Serialize};

use super::{Files, Memory};
use crate::Timestamp;
use crate::id::Seq;
use crate::message::is_default;
use crate::quantity::Span;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum SandboxEvent {
    /// The intent to run a command. Its output follows as `output` events whose `call` is its id.
    CommandStarted(Box<Command>),
    CommandFinished(Box<CommandResult>),
    FilesEdited(Box<FileEdit>),
    /// The processes are to be ended, and `rewound` then follows.
    RewindRequested(Box<Rewind>),
    Rewound(Box<Rewind>),
    /// A crash or a suspension has ended processes that may still have been running.
    ProcessesLost,
    /// The processes were saved for live forks at this event, and the Sandbox runs on.
    MemorySaved(Box<SavedMemory>),
    /// The processes of a paused Sandbox are stopped, and stay in the server's memory.
    ProcessesStopped,
    /// The time to live now runs out at `until`.
    Extended {
        until: Timestamp,
    },
}

/// A command has either `argv` or `script`. Its input and the values of its variables are not logged.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Command {
    pub id: String,
    #[serde(skip_serializing_if = "is_default")]
    pub argv: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub script: String,
    #[serde(skip_serializing_if = "is_default")]
    pub session: String,
    #[serde(skip_serializing_if = "is_default")]
    pub cwd: String,
    /// Empty for the Sandbox's own user.
    #[serde(skip_serializing_if = "is_default")]
    pub user: String,
    /// The names of its own variables.
    #[serde(skip_serializing_if = "is_default")]
    pub env: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub timeout: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    pub background: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub terminal: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CommandResult {
    pub id: String,
    pub end: CommandEnd,
    pub exit_code: i32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
    /// Why the files that it left could not be saved.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unsaved: String,
    /// Other processes were running in the Sandbox when it ended.
    #[serde(default, skip_serializing_if = "is_default")]
    pub others_running: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CommandEnd {
    Exited,
    TimedOut,
    NotStarted,
    Interrupted,
}

impl CommandResult {
    pub fn new(id: &str, end: CommandEnd, exit_code: i32, message: impl Into<String>) -> Self {
        Self { id: id.into(), end, exit_code, message: message.into(), unsaved: String::new(), others_running: false }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileEdit {
    pub id: String,
    pub action: FileAction,
    pub path: String,
    /// Where it was moved to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub to: String,
    /// Empty for the Sandbox's own user.
    #[serde(default, skip_serializing_if = "is_default")]
    pub user: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileAction {
    Write,
    Copy,
    Move,
    Remove,
    MakeFolder,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rewind {
    pub id: String,
    pub to: Seq,
    /// The files that there were after event `to`.
    pub files: Files,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct SavedMemory {
    pub memory: Memory,
    /// Forks can be made until then. Each keeps the memory for itself until it has started.
    pub until: Timestamp,
}
