//! What follows once a tool or a remote agent has returned.

use super::Conversation;
use crate::Timestamp;
use crate::event::ConversationEvent::{AgentReturned, ToolFinished, ToolImages};
use crate::event::{CallOutcome, Event, Files, Outcome, Reason};
use crate::message::Media;

/// How a tool call ended, apart from what it printed.
#[derive(Debug, Default)]
pub struct ToolEnd {
    pub exit_code: Option<i32>,
    /// Why the call failed, other than by its exit code.
    pub failure: Option<String>,
    /// It failed in such a way that it may have had its effect.
    pub is_unknown: bool,
    pub images: Vec<Media>,
}

impl ToolEnd {
    pub fn failed(why: String) -> Self {
        Self { failure: Some(why), ..Self::default() }
    }

    /// The events that log the result. `text` is what the model is shown of the output.
    pub fn events(self, call: String, name: String, text: String, files: Option<Files>) -> Vec<Event> {
        let Self { exit_code, failure, is_unknown, images } = self;
        let failure = failure.or(exit_code.filter(|code| *code != 0).map(|code| format!("Exit code {code}.")));
        let (outcome, output) = match failure {
            Some(failure) if is_unknown => (CallOutcome::Unknown, failure),
            Some(failure) => (CallOutcome::Failed, format!("{failure}\n{text}").trim_end().into()),
            None if text.is_empty() => (CallOutcome::Succeeded, "The command succeeded, and printed nothing.".into()),
            None => (CallOutcome::Succeeded, text),
        };
        let images = (!images.is_empty()).then(|| Event::Conversation(ToolImages { call: call.clone(), images }));
        images
            .into_iter()
            .chain([Event::Conversation(ToolFinished { call, name, outcome, output, exit_code, files })])
            .collect()
    }
}

/// Why a call of a remote agent failed.
#[derive(Debug)]
pub struct AgentFailure {
    pub message: String,
    /// The number of a gRPC status.
    pub code: i32,
    pub retryable: bool,
}

/// What follows a call of a remote agent.
#[derive(Debug, PartialEq)]
pub enum AfterCall {
    Log(Box<Event>),
    EndTurn(Outcome),
}

/// An agent has been told that a durable step cannot go on yet, and that it may exit.
#[derive(Debug)]
pub struct ToldToWait {
    /// The call of the sub-agent that it waits for, if it waits for one.
    pub joining: Option<String>,
}

impl Conversation {
    pub fn after_agent_call(
        &self,
        result: Result<(), AgentFailure>,
        told: Option<ToldToWait>,
        now: Timestamp,
    ) -> AfterCall {
        let event = match (result, told) {
            // However it exits, an agent that was told to wait has not finished.
            (_, Some(ToldToWait { joining })) => Event::Conversation(AgentReturned { joining }),
            (Ok(()), None) if self.open_turn().is_some_and(|turn| turn.has_asked()) => {
                Event::Conversation(AgentReturned { joining: None })
            }
            (Ok(()), None) => return AfterCall::EndTurn(Outcome::default()),
            (Err(AgentFailure { message, code, retryable }), None) => match self.retry(&message, None, now) {
                Some(retry) if retryable => retry,
                _ => return AfterCall::EndTurn(Outcome { code, ..Outcome::failed(Reason::AgentFailed, message) }),
            },
        };
        AfterCall::Log(event.into())
    }
}
