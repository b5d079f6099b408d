//! What a turn does next.

use super::tools::{self, Call, Meaning};
use super::{Conversation, Tool, Turn};
use crate::Timestamp;
use crate::event::ConversationEvent::{SleepEnded, ToolFinished};
use crate::event::{Agent, Asker, CallOutcome, Delegate, Event, Outcome, Question, Reason};

/// A tool call is not started more often than this, because the call itself may be what crashes the server.
const MOST_STARTS: u32 = 10;

#[derive(Debug, PartialEq)]
pub enum Action {
    Log(Vec<Event>),
    /// Log the intent, perform the effect and log its result. There is one effect at a time.
    Perform(Effect),
    /// Create a sub-agent's conversation, together with `ChildStarted`.
    Delegate {
        call: String,
        agent: String,
        prompt: String,
    },
    /// Stop the effect, cancel the open sub-agents, and log `TurnEnded`.
    End(Outcome),
    /// Do nothing until the log grows or the time `until` comes.
    Idle {
        until: Option<Timestamp>,
    },
}

#[derive(Debug, PartialEq)]
pub enum Effect {
    Model,
    Agent,
    Tool { call: String, name: String, tool: Tool },
}

impl Conversation {
    /// `busy` says whether an effect is under way, or a client that is the agent is connected.
    pub fn next(&self, now: Timestamp, busy: bool) -> Action {
        self.open_turn().map_or(Action::Idle { until: None }, |turn| turn.next(now, busy, self))
    }
}

impl Turn {
    fn next(&self, now: Timestamp, busy: bool, whole: &Conversation) -> Action {
        let (deadline, waking) = (self.deadline(), self.journal.sleeps_until());
        let backoff = self.retry_at.filter(|time| *time > now);
        let idle = Action::Idle { until: [deadline, waking, backoff].into_iter().flatten().min() };
        if self.cancelled {
            Action::End(Outcome::failed(Reason::Cancelled, ""))
        } else if self.parked.is_some() {
            Action::Idle { until: None }
        } else if deadline.is_some_and(|time| time <= now) {
            Action::End(Outcome::failed(Reason::DeadlineExceeded, "the turn was not done within its timeout"))
        } else if waking.is_some_and(|time| time <= now) {
            Action::Log(vec![Event::Conversation(SleepEnded)])
        } else if busy || self.pending.as_ref().is_some_and(|asked| matches!(asked.asker, Asker::Request { .. })) {
            idle
        } else if self.in_flight {
            Action::Log(vec![Event::Interrupted])
        } else if backoff.is_some() || waking.is_some() {
            idle
        } else {
            match &self.agent {
                Agent::Planner { max_steps, delegates, .. } => self.next_of_model(*max_steps, delegates, whole),
                Agent::Gemini { .. } => self.next_of_model(1, &[], whole),
                Agent::Remote { .. } | Agent::Client => self.next_of_agent(),
            }
            .unwrap_or(idle)
        }
    }

    fn next_of_model(&self, max_steps: u32, delegates: &[Delegate], whole: &Conversation) -> Option<Action> {
        if let Some(truncated) = self.answered {
            let message = if truncated { "the reply was cut short by the model's output limit" } else { "" };
            return Some(Action::End(Outcome { message: message.into(), ..Outcome::default() }));
        }
        if self.calls.is_empty() && self.replies >= max_steps {
            let message = format!(
                "the model was still calling tools after {max_steps} steps; raise planner.max_steps, or start another turn"
            );
            return Some(Action::End(Outcome::failed(Reason::StepLimitExceeded, message)));
        }
        if self.calls.is_empty() {
            return Some(Action::Perform(Effect::Model));
        }
        // Sub-agents all start at once. Tools share one workspace, so they run in order.
        let mut first = None;
        for call in self.calls.iter().filter(|call| call.result.is_none()) {
            match call.meaning(delegates, &whole.offer) {
                Meaning::Wrong(why) => return Some(finished(call, CallOutcome::Failed, why)),
                Meaning::Delegate { agent, prompt } if call.starts == 0 => {
                    return Some(Action::Delegate { call: call.call.id.clone(), agent, prompt });
                }
                Meaning::Delegate { .. } => {}
                Meaning::Tool(tool) => first = first.or(Some((call, tool))),
            }
        }
        let (call, tool) = first.filter(|_| self.pending.is_none())?;
        let (id, name) = (call.call.id.clone(), call.call.name.clone());
        let question = tool.question().filter(|_| !self.approve_all && !whole.always.contains(&name));
        Some(match (&call.decision, question) {
            (None, Some(question)) => Action::Log(self.ask(Question { id, question, asker: Asker::Tool })),
            (Some((false, comment)), _) => {
                let what = if matches!(tool, Tool::Bash(_)) { "to run this command" } else { "this call" };
                finished(call, CallOutcome::Denied, format!("The user declined {what}. {comment}").trim_end().into())
            }
            _ if call.starts > 0 && (!(call.repeatable || tool.is_idempotent()) || call.starts >= MOST_STARTS) => {
                finished(call, CallOutcome::Unknown, tools::UNKNOWN.into())
            }
            _ => Action::Perform(Effect::Tool { call: id, name, tool }),
        })
    }

    fn next_of_agent(&self) -> Option<Action> {
        if self.pending.is_some() {
            None
        } else if let Some(question) = self.question.clone().or_else(|| self.journal.open_question()) {
            Some(Action::Log(self.ask(question)))
        } else if self.agent == Agent::Client {
            let waiting = Event::waiting(
                Reason::AgentDetached,
                "the program that records its steps is not connected; run it again",
            );
            self.open_children().next().is_none().then(|| Action::Log(vec![waiting]))
        } else {
            let joining = self.open_children().any(|child| Some(&child.call) == self.joining.as_ref());
            (!joining).then_some(Action::Perform(Effect::Agent))
        }
    }
}

fn finished(call: &Call, outcome: CallOutcome, output: String) -> Action {
    let (call, name) = (call.call.id.clone(), call.call.name.clone());
    Action::Log(vec![Event::Conversation(ToolFinished { call, name, outcome, output, exit_code: None, files: None })])
}
