//! The events that only a conversation has.

use serde::{Deserialize, Serialize};

use super::{CallOutcome, Files, Omission, Outcome, TurnStart};
use crate::Timestamp;
use crate::conversation::{SkillList, ToolList};
use crate::data::Data;
use crate::id::{RunId, Seq};
use crate::message::{Media, Message, is_default};
use crate::model::Usage;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum ConversationEvent {
    TurnStarted(Box<TurnStart>),
    /// The intent to call the model.
    ModelCalled,
    ModelReplied {
        messages: Vec<Message>,
        usage: Usage,
        #[serde(rename = "costUSD", default, skip_serializing_if = "is_default")]
        cost_usd: Option<f64>,
        /// The reply hit the model's output limit.
        #[serde(default, skip_serializing_if = "is_default")]
        truncated: bool,
        /// The provider paused in the work of its own tools, so the model is called again.
        #[serde(default, skip_serializing_if = "is_default")]
        paused: bool,
    },
    /// The call was cancelled or broke off, and is charged this much. It is an estimate unless the reply had arrived.
    ModelCutOff {
        usage: Usage,
        #[serde(rename = "costUSD", default, skip_serializing_if = "is_default")]
        cost_usd: Option<f64>,
    },
    /// The provider refused the call as too long, so the history is compacted before the next.
    ContextExceeded {
        error: String,
    },
    /// The provider refused the call, so it is made again without a part of the history. The model is not shown that
    /// part any more if a call then succeeds, and is shown it again if the turn ends first.
    ContextReduced {
        error: String,
        omitted: Omission,
    },
    /// The model's reply was a summary. From here on it is shown that, in place of the history's first `kept_from`
    /// messages other than this turn's inputs. That is undone if the turn fails on its model before any reply.
    Compacted {
        summary: String,
        kept_from: usize,
        usage: Usage,
        #[serde(rename = "costUSD", default, skip_serializing_if = "is_default")]
        cost_usd: Option<f64>,
    },
    /// The intent to call a remote agent, or a client's arrival as the agent.
    AgentCalled {
        /// The client is the one that was there before, and only lost its connection.
        #[serde(default, skip_serializing_if = "is_default")]
        reconnected: bool,
    },
    AgentOutput {
        messages: Vec<Message>,
        /// Set where the output is a durable step.
        #[serde(default, skip_serializing_if = "is_default")]
        step: Option<String>,
    },
    /// The agent let go, with its turn still open.
    AgentReturned {
        /// The sub-agent call that it waits for.
        #[serde(default, skip_serializing_if = "is_default")]
        joining: Option<String>,
    },
    /// A call of the model or the agent failed, and is made again at `retry_at`.
    CallFailed {
        error: String,
        retry_at: Timestamp,
        /// The model's provider is down or overloaded, which is waited out for much longer than other failures.
        #[serde(default, skip_serializing_if = "is_default")]
        outage: bool,
    },
    /// The pending question was put again, to a client that came without an answer and perhaps with `inputs`.
    AskedAgain {
        id: String,
        question: String,
        #[serde(default, skip_serializing_if = "is_default")]
        inputs: Vec<Message>,
    },
    /// Calls of these tools need no approval in this conversation any more.
    ApprovedAlways {
        tools: Vec<String>,
    },
    /// The tools of MCP servers that the model is offered from now on.
    ToolsListed(ToolList),
    /// The same for skills.
    SkillsFound(SkillList),
    /// Part of the result that follows.
    ToolImages {
        call: String,
        images: Vec<Media>,
    },
    /// The intent to run a tool in the sandbox.
    ToolStarted {
        call: String,
        /// Whether rolling the files back undoes all that the call can do.
        repeatable: bool,
    },
    /// The result of a tool or a sub-agent, as the model sees it.
    ToolFinished {
        call: String,
        /// Of the tool or the agent.
        name: String,
        outcome: CallOutcome,
        output: String,
        #[serde(default, skip_serializing_if = "is_default")]
        exit_code: Option<i32>,
        /// Set where the call changed them.
        #[serde(default, skip_serializing_if = "is_default")]
        files: Option<Files>,
    },
    /// A sub-agent's conversation was created, together with this event.
    ChildStarted {
        call: String,
        agent: String,
        conversation: String,
        run: RunId,
        #[serde(default, skip_serializing_if = "is_default")]
        step: Option<String>,
    },
    /// What a sub-agent said, up to `child_seq` of its own log.
    ChildOutput {
        call: String,
        agent: String,
        child_seq: Seq,
        messages: Vec<Message>,
    },
    /// The intent to run a durable step that must not run twice.
    StepStarted {
        name: String,
    },
    StepFinished {
        name: String,
        #[serde(flatten)]
        result: Data,
    },
    SleepStarted {
        name: String,
        until: Timestamp,
    },
    SleepEnded,
    TurnEnded(Outcome),
}
