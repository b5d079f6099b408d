//! The tools that a model can call. A new one is a variant here, a description in `ax_agents::planner` and an arm in
//! the driver's `tool::execute`; approval, recovery and the log are the same for all.

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use super::editing::{Edit, Read, Write};
use super::offer::{Script, ServerCall};
use crate::event::Skill;
use crate::message::ToolCall;

pub const BASH: &str = "bash";
pub const READ: &str = "read";
pub const WRITE: &str = "write";
pub const EDIT: &str = "edit";

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);

/// A call whose arguments are understood.
#[derive(Debug, Clone, PartialEq)]
pub enum Tool {
    Bash(Bash),
    Read(Read),
    Write(Write),
    Edit(Edit),
    /// Loads a skill's instructions.
    Skill(Skill),
    Script(Script),
    Server(ServerCall),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Bash {
    pub command: String,
    pub timeout: Duration,
}

impl Tool {
    /// `None` if no built-in tool has the call's name.
    pub fn parse(ToolCall { name, arguments, .. }: &ToolCall) -> Option<serde_json::Result<Self>> {
        Some(match name.as_str() {
            BASH => BashArguments::deserialize(arguments).map(|arguments| Self::Bash(arguments.into())),
            READ => Read::deserialize(arguments).map(Self::Read),
            WRITE => Write::deserialize(arguments).map(Self::Write),
            EDIT => Edit::deserialize(arguments).map(Self::Edit),
            _ => return None,
        })
    }

    /// What the user is asked first, unless the tool needs no approval.
    pub(super) fn question(&self) -> Option<String> {
        match self {
            Self::Bash(bash) => Some(format!("Can I run \"{}\"?", bash.command)),
            Self::Read(_) | Self::Skill(_) => None,
            Self::Script(Script { skill, file, args }) => {
                let args = if args.is_empty() { String::new() } else { format!("\n{}", json!(args)) };
                Some(format!("Can I run script \"{file}\" from skill \"{}\"?{args}", skill.name))
            }
            Self::Server(ServerCall { tool, arguments }) => (!tool.preapproved).then(|| {
                format!("Can I call {:?} of MCP server {:?}?\n{:#}", tool.tool, tool.server, json!(arguments))
            }),
            Self::Write(write) => Some(format!("Can I write \"{}\"?\n{}", write.path, write.preview())),
            Self::Edit(edit) => Some(format!("Can I edit \"{}\"?\n{}", edit.path, edit.preview())),
        }
    }

    /// Whether a call that was cut off can be made again once the files are rolled back. `alone` says that no other
    /// process is alive in the sandbox, so that the files are all that the call can change.
    pub fn is_repeatable(&self, alone: bool) -> bool {
        match self {
            Self::Read(_) | Self::Skill(_) | Self::Server(_) => self.is_idempotent(),
            Self::Bash(_) | Self::Write(_) | Self::Edit(_) | Self::Script(_) => alone,
        }
    }

    /// Whether the call is safe to repeat, however far the first attempt got.
    pub(super) fn is_idempotent(&self) -> bool {
        matches!(self, Self::Read(_) | Self::Skill(_)) || matches!(self, Self::Server(call) if call.tool.idempotent)
    }
}

/// The tools that are approved permanently along with `name`. `write` and `edit` go together, since each can do what
/// the other can.
pub(super) fn approved_with(name: &str) -> Vec<String> {
    if matches!(name, WRITE | EDIT) { vec![WRITE.into(), EDIT.into()] } else { vec![name.into()] }
}

impl Script {
    pub const TIMEOUT: Duration = Duration::from_secs(600);
}

#[derive(Deserialize)]
struct BashArguments {
    command: String,
    timeout_seconds: Option<f64>,
}

impl From<BashArguments> for Bash {
    fn from(BashArguments { command, timeout_seconds }: BashArguments) -> Self {
        let seconds = timeout_seconds.filter(|seconds| *seconds > 0.0);
        let timeout = seconds.map(|seconds| Duration::from_secs_f64(seconds.min(LONGEST_TIMEOUT.as_secs_f64())));
        Self { command, timeout: timeout.unwrap_or(DEFAULT_TIMEOUT) }
    }
}
