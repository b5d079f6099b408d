//! The planner's tool calls: what each one means, and how its result reads to the model.

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use crate::event::{CallOutcome, Delegate};
use crate::message::{Content, Message, ToolCall, ToolResult, USER};

pub const BASH: &str = "bash";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);

pub(super) const UNKNOWN: &str = "Outcome unknown: this call was cut off, and may or may not have had its effect. \
    The files are as they were before it, and no background process is running any more.";
pub(super) const NOT_RUN: &str = "Not run: the turn ended first.";

#[derive(Debug, Clone)]
pub(super) struct Call {
    pub(super) call: ToolCall,
    /// The answer, and the user's comment.
    pub(super) decision: Option<(bool, String)>,
    pub(super) starts: u32,
    pub(super) repeatable: bool,
    pub(super) result: Option<Message>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Bash {
    pub command: String,
    pub timeout: Duration,
}

pub(super) enum Meaning {
    Bash(Bash),
    Delegate {
        agent: String,
        prompt: String,
    },
    /// What to tell the model.
    Wrong(String),
}

impl Call {
    pub(super) fn new(call: &ToolCall) -> Self {
        Self { call: call.clone(), decision: None, starts: 0, repeatable: false, result: None }
    }

    pub(super) fn finish(&mut self, outcome: CallOutcome, output: &str) {
        self.result.get_or_insert_with(|| result_message(&self.call.id, &self.call.name, outcome, output));
    }

    pub(super) fn meaning(&self, delegates: &[Delegate]) -> Meaning {
        #[derive(Deserialize)]
        struct BashArguments {
            command: String,
            timeout_seconds: Option<f64>,
        }
        #[derive(Deserialize)]
        struct DelegateArguments {
            prompt: String,
        }

        let ToolCall { name, arguments, .. } = &self.call;
        let meaning = if name == BASH {
            BashArguments::deserialize(arguments).map(|BashArguments { command, timeout_seconds }| {
                let timeout = timeout_seconds
                    .filter(|seconds| *seconds > 0.0)
                    .map(|seconds| seconds.min(LONGEST_TIMEOUT.as_secs_f64()));
                Meaning::Bash(Bash { command, timeout: timeout.map_or(DEFAULT_TIMEOUT, Duration::from_secs_f64) })
            })
        } else if let Some(delegate) = delegates.iter().find(|delegate| delegate.tool_name() == *name) {
            DelegateArguments::deserialize(arguments)
                .map(|DelegateArguments { prompt }| Meaning::Delegate { agent: delegate.id.clone(), prompt })
        } else {
            Ok(Meaning::Wrong(format!("There is no tool named {name:?}.")))
        };
        meaning.unwrap_or_else(|error| Meaning::Wrong(format!("The arguments of {name} are not valid: {error}")))
    }
}

pub(super) fn calls(messages: &[Message]) -> impl Iterator<Item = &ToolCall> {
    messages.iter().filter_map(|message| match &message.content {
        Content::ToolCall(call) => Some(call),
        _ => None,
    })
}

pub fn result_message(call: &str, name: &str, outcome: CallOutcome, output: &str) -> Message {
    let response =
        if outcome == CallOutcome::Succeeded { json!({ "result": output }) } else { json!({ "error": output }) };
    Message::new(USER, Content::ToolResult(ToolResult { call_id: call.into(), name: name.into(), response }))
}
