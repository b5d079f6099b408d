//! Durable steps: what an agent in another process has recorded in this turn, and how a replay is answered.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Turn, check_size, check_sizes};
use crate::data::Data;
use crate::event::ConversationEvent::{AgentOutput, ChildStarted, SleepEnded, SleepStarted, StepFinished, StepStarted};
use crate::event::{Asker, Event, Question};
use crate::message::Message;
use crate::refusal::Refusal;
use crate::{Timestamp, later};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Journal(Vec<(String, Recorded)>);

#[derive(Debug, Clone, Serialize, Deserialize)]
enum Recorded {
    /// The step's result, or None while the step runs.
    Step(Option<Data>),
    /// When the sleep ends, or None once it has ended.
    Sleep(Option<Timestamp>),
    Approval(Question, Option<(bool, String)>),
    Call(String),
    Emit,
}

#[derive(Debug, Clone)]
pub enum StepRequest {
    Begin { name: String, idempotent: bool },
    Record { name: String, result: Data },
    Sleep { name: String, duration: Duration },
    Approve { name: String, question: String },
    Call { name: String },
    Join { call: String },
    Emit { name: String, messages: Vec<Message> },
    Finish,
}

#[derive(Debug, Clone, PartialEq)]
pub enum StepReply {
    Result(Data),
    Run,
    Unknown,
    Done,
    Waiting,
    Decision {
        approved: bool,
        comment: String,
    },
    Child {
        call: String,
        conversation: String,
    },
    Joined {
        succeeded: bool,
        output: String,
    },
    /// Ask again once the events are logged.
    Again,
    /// Start the sub-agent under this call id, then ask again.
    StartChild(String),
    /// End the turn.
    End,
}

impl StepReply {
    /// Whether the request that got this reply took up a place in the journal.
    pub fn advances(&self) -> bool {
        matches!(self, Self::Result(_) | Self::Done | Self::Decision { .. } | Self::Child { .. })
    }
}

impl Journal {
    pub(super) fn apply(&mut self, event: &Event, pending: Option<&Question>) {
        let answers_step = pending.is_some_and(|pending| matches!(pending.asker, Asker::Step { .. }));
        // A step that waits or is unfinished holds its agent up, so it can only be the last.
        let (name, recorded) = match (event, self.0.last_mut().map(|(_, last)| last)) {
            (Event::Conversation(StepFinished { result, .. }), Some(Recorded::Step(open @ None))) => {
                return *open = Some(result.clone());
            }
            (Event::Conversation(SleepEnded), Some(Recorded::Sleep(until))) => return *until = None,
            (Event::ApprovalDecided { approved, comment, .. }, Some(Recorded::Approval(_, decision)))
                if answers_step =>
            {
                return *decision = Some((*approved, comment.clone()));
            }
            (Event::ApprovalRequested(_), Some(Recorded::Approval(_, None))) => return,
            (Event::ApprovalRequested(question), _) => match &question.asker {
                Asker::Step { name } => (name, Recorded::Approval((**question).clone(), None)),
                _ => return,
            },
            (Event::Conversation(StepStarted { name }), _) => (name, Recorded::Step(None)),
            (Event::Conversation(StepFinished { name, result }), _) => (name, Recorded::Step(Some(result.clone()))),
            (Event::Conversation(SleepStarted { name, until }), _) => (name, Recorded::Sleep(Some(*until))),
            (Event::Conversation(ChildStarted { step: Some(name), call, .. }), _) => {
                (name, Recorded::Call(call.clone()))
            }
            (Event::Conversation(AgentOutput { step: Some(name), .. }), _) => (name, Recorded::Emit),
            _ => return,
        };
        self.0.push((name.clone(), recorded));
    }

    pub(super) fn sleeps_until(&self) -> Option<Timestamp> {
        match self.0.last() {
            Some((_, Recorded::Sleep(until))) => *until,
            _ => None,
        }
    }

    pub(super) fn open_question(&self) -> Option<Question> {
        match self.0.last() {
            Some((_, Recorded::Approval(question, None))) => Some(question.clone()),
            _ => None,
        }
    }
}

impl Recorded {
    fn kind(&self) -> &'static str {
        match self {
            Self::Step(_) => "step",
            Self::Sleep(_) => "sleep",
            Self::Approval(..) => "approval",
            Self::Call(_) => "call",
            Self::Emit => "output",
        }
    }
}

impl StepRequest {
    fn kind_and_name(&self) -> (&'static str, &str) {
        match self {
            Self::Begin { name, .. } | Self::Record { name, .. } => ("step", name),
            Self::Sleep { name, .. } => ("sleep", name),
            Self::Approve { name, .. } => ("approval", name),
            Self::Call { name } => ("call", name),
            Self::Emit { name, .. } => ("output", name),
            Self::Join { call } => ("join", call),
            Self::Finish => ("the end", "finish"),
        }
    }
}

impl Turn {
    pub fn recorded_steps(&self) -> usize {
        self.journal.0.len()
    }

    /// How many steps there are up to the latest output, that one included.
    pub fn emitted_steps(&self) -> usize {
        self.journal.0.iter().rposition(|(_, step)| matches!(step, Recorded::Emit)).map_or(0, |last| last + 1)
    }

    /// Answers the request of an agent that has been through `cursor` steps. The reply holds once the events are logged.
    pub fn step(
        &self,
        cursor: usize,
        request: &StepRequest,
        now: Timestamp,
    ) -> Result<(Vec<Event>, StepReply), Refusal> {
        let child = |call: &str| self.children.iter().rfind(|child| child.call == call);
        let (events, reply) = match (request, self.journal.0.get(cursor)) {
            (StepRequest::Join { call }, _) => {
                let child = child(call).ok_or_else(|| Refusal::Invalid(format!("this turn made no call {call:?}")))?;
                let joined = |(succeeded, output)| StepReply::Joined { succeeded, output };
                (Vec::new(), child.result.clone().map_or(StepReply::Waiting, joined))
            }
            (_, Some((name, recorded))) if (recorded.kind(), name.as_str()) != request.kind_and_name() => {
                let (kind, asked) = request.kind_and_name();
                return Err(Refusal::Diverged(format!(
                    "the replay departed from the log at step {}: the log has {} {name:?}, but the agent asked for {kind} {asked:?}",
                    cursor + 1,
                    recorded.kind(),
                )));
            }
            (StepRequest::Record { .. }, Some((_, Recorded::Step(None)))) | (_, None) => {
                self.new_step(cursor, request, now)?
            }
            (_, Some((_, recorded))) => (
                Vec::new(),
                match recorded {
                    Recorded::Step(Some(result)) => StepReply::Result(result.clone()),
                    Recorded::Step(None) => StepReply::Unknown,
                    Recorded::Sleep(None) | Recorded::Emit => StepReply::Done,
                    Recorded::Sleep(Some(_)) | Recorded::Approval(_, None) => StepReply::Waiting,
                    Recorded::Approval(_, Some((approved, comment))) => {
                        StepReply::Decision { approved: *approved, comment: comment.clone() }
                    }
                    Recorded::Call(call) => {
                        let conversation = child(call).map(|child| child.conversation.clone()).unwrap_or_default();
                        StepReply::Child { call: call.clone(), conversation }
                    }
                },
            ),
        };
        let starts_work =
            !events.is_empty() || matches!(reply, StepReply::Run | StepReply::Waiting | StepReply::StartChild(_));
        if starts_work && (self.ended || self.cancelled) {
            return Err(Refusal::Conflict(format!(
                "the turn {}",
                if self.cancelled { "was cancelled" } else { "has ended" }
            )));
        }
        Ok((events, reply))
    }

    fn new_step(
        &self,
        cursor: usize,
        request: &StepRequest,
        now: Timestamp,
    ) -> Result<(Vec<Event>, StepReply), Refusal> {
        let id = || format!("step-{}-{}", self.seq, cursor + 1);
        if request.kind_and_name().1.len() > 1024 {
            return Err(Refusal::Invalid("a step's name is over the limit of 1024 bytes".into()));
        }
        Ok(match request.clone() {
            StepRequest::Begin { idempotent: true, .. } => (Vec::new(), StepReply::Run),
            StepRequest::Begin { name, .. } => (vec![Event::Conversation(StepStarted { name })], StepReply::Run),
            StepRequest::Record { name, result } => {
                check_size(result.bytes().len())?;
                (vec![Event::Conversation(StepFinished { name, result })], StepReply::Done)
            }
            StepRequest::Emit { name, messages } => {
                check_sizes(&messages)?;
                (vec![Event::Conversation(AgentOutput { messages, step: Some(name) })], StepReply::Done)
            }
            // One thing is waited for at a time, and a sub-agent's question came first.
            StepRequest::Sleep { .. } | StepRequest::Approve { .. } if self.pending.is_some() => {
                (Vec::new(), StepReply::Waiting)
            }
            StepRequest::Sleep { name, duration } => {
                (vec![Event::Conversation(SleepStarted { name, until: later(now, duration) })], StepReply::Again)
            }
            StepRequest::Approve { name, question } => {
                check_size(question.len())?;
                (self.ask(Question { id: id(), question, asker: Asker::Step { name } }), StepReply::Again)
            }
            StepRequest::Call { .. } => (Vec::new(), StepReply::StartChild(id())),
            StepRequest::Join { .. } | StepRequest::Finish => (Vec::new(), StepReply::End),
        })
    }
}
