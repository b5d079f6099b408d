//! The events that only a conversation has.

use serde::{Deserialize, Serialize};

use super::{CallOutcome, Files, Omission, Outcome, SkillList, ToolList, TurnStart};
use crate::Timestamp;
use crate::data::Data;
use crate::id::{RunId, Seq};
use crate::message::{Media, Message, is_default};
use crate::model::Usage;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum ConversationEvent {
    TurnStarted(Box<TurnStart>),
    /// The model is about to be called.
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
    /// The model call was cancelled or broke off, and is charged this much. The amount is an estimate unless the whole
    /// reply had arrived.
    ModelCutOff {
        usage: Usage,
        #[serde(rename = "costUSD", default, skip_serializing_if = "is_default")]
        cost_usd: Option<f64>,
    },
    /// The provider refused the call as too long, so the history is compacted before the next.
    ContextExceeded {
        error: String,
    },
    /// The provider refused the call, so it is retried with part of the history left out. If a retry succeeds, that
    /// part stays hidden from the model. If the turn ends first, it is shown again.
    ContextReduced {
        error: String,
        omitted: Omission,
    },
    /// The model summarised the history. From now on it sees the summary in place of the first `kept_from` messages,
    /// except for this turn's inputs. This is undone if the turn fails with a model error before any reply.
    Compacted {
        summary: String,
        kept_from: usize,
        usage: Usage,
        #[serde(rename = "costUSD", default, skip_serializing_if = "is_default")]
        cost_usd: Option<f64>,
    },
    /// A remote agent is about to be called, or a client has connected to act as the agent.
    AgentCalled {
        /// The same client as before has reconnected.
        #[serde(default, skip_serializing_if = "is_default")]
        reconnected: bool,
    },
    AgentOutput {
        messages: Vec<Message>,
        /// The name of the durable step, if the output is one.
        #[serde(default, skip_serializing_if = "is_default")]
        step: Option<String>,
    },
    /// The agent returned without ending its turn.
    AgentReturned {
        /// The id of the sub-agent call that the agent waits for.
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
    /// The pending question was repeated to a client that connected without an answer. `inputs` are any messages that
    /// the client brought.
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
    /// The skills that the model is offered from now on.
    SkillsFound(SkillList),
    /// Images that belong to the result in the `ToolFinished` that follows.
    ToolImages {
        call: String,
        images: Vec<Media>,
    },
    /// A tool is about to run in the sandbox.
    ToolStarted {
        call: String,
        /// Whether rolling the files back undoes all that the call can do.
        repeatable: bool,
    },
    /// The result of a tool or a sub-agent, as the model sees it.
    ToolFinished {
        call: String,
        /// The name of the tool or the sub-agent.
        name: String,
        outcome: CallOutcome,
        output: String,
        #[serde(default, skip_serializing_if = "is_default")]
        exit_code: Option<i32>,
        /// The run's files, if the call changed them.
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
    /// A durable step that must not run twice is about to run.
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
