//! The planner's tool calls: what each one means, and how its result reads to the model.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Offer, Tool};
use crate::event::{CallOutcome, Delegate};
use crate::message::{Content, Media, Message, ToolCall, ToolResult, USER};

pub(super) const UNKNOWN: &str = "Outcome unknown: this call was cut off, and may or may not have had its effect. \
    The files are as they were before it, and no background process is running any more.";
pub(super) const FORKED: &str = "Outcome unknown: the conversation was forked while this call ran. The files hold what \
    it had written by then, and no process is running any more.";
pub(super) const DROPPED: &str = "Not run: the user dropped this call. Go on without it.";
pub(super) const NOT_RUN: &str = "Not run: the turn ended first.";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Call {
    pub(super) call: ToolCall,
    /// The answer, and the user's comment.
    pub(super) decision: Option<(bool, String)>,
    pub(super) starts: u32,
    pub(super) repeatable: bool,
    pub(super) result: Option<Message>,
    pub(super) images: Vec<Media>,
}

pub(super) enum Meaning {
    Tool(Tool),
    Delegate {
        agent: String,
        prompt: String,
    },
    /// What to tell the model.
    Wrong(String),
}

impl Call {
    pub(super) fn new(call: &ToolCall) -> Self {
        Self { call: call.clone(), decision: None, starts: 0, repeatable: false, result: None, images: Vec::new() }
    }

    pub(super) fn finish(&mut self, outcome: CallOutcome, output: &str) {
        self.result.get_or_insert_with(|| result_message(&self.call.id, &self.call.name, outcome, output));
    }

    pub(super) fn meaning(&self, delegates: &[Delegate], offer: &Offer) -> Meaning {
        #[derive(Deserialize)]
        struct DelegateArguments {
            prompt: String,
        }

        let ToolCall { name, arguments, .. } = &self.call;
        let meaning = if let Some(delegate) = delegates.iter().find(|delegate| delegate.tool_name() == *name) {
            DelegateArguments::deserialize(arguments)
                .map(|DelegateArguments { prompt }| Meaning::Delegate { agent: delegate.id.clone(), prompt })
        } else if let Some(tool) = Tool::parse(&self.call).or_else(|| offer.parse(&self.call)) {
            tool.map(Meaning::Tool)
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
