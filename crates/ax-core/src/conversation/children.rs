//! Sub-agents. Each is a conversation of its own, and its parent copies what it must know into its own log.

use serde::{Deserialize, Serialize};

use super::{History, Turn};
use crate::Timestamp;
use crate::event::ConversationEvent::{AgentOutput, ChildOutput, ModelReplied, ToolFinished, TurnEnded};
use crate::event::{Asker, CallOutcome, Entry, Event, Question};
use crate::id::{RunId, Seq};
use crate::message::{Content, Message};
use crate::output::Excerpt;
use crate::summary::PendingApproval;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Child {
    pub call: String,
    pub conversation: String,
    pub run: RunId,
    /// The last event of the child's log whose output has been copied to the parent.
    pub copied: Seq,
    agent: String,
    text: String,
    private: Vec<Message>,
    /// When the child asked the question that the parent last passed on. `decision` is the answer to that question.
    pub(super) asked_at: Option<Timestamp>,
    pub(super) decision: Option<(bool, String)>,
    /// Whether it succeeded, and its text or its error.
    pub(super) result: Option<(bool, String)>,
}

/// What the parent must do after reading new events from a child's log.
#[derive(Debug, Default, PartialEq)]
pub struct Observation {
    /// The events to append to the parent's log.
    pub events: Vec<Event>,
    /// The id, the answer and the comment to pass down to the child.
    pub decision: Option<(String, bool, String)>,
}

impl Child {
    pub(super) fn new(call: &str, agent: &str, conversation: &str, run: RunId) -> Self {
        let (copied, text, private, asked_at, decision, result) = Default::default();
        Self {
            call: call.into(),
            agent: agent.into(),
            conversation: conversation.into(),
            run,
            copied,
            text,
            private,
            asked_at,
            decision,
            result,
        }
    }

    pub(super) fn record_output(&mut self, child_seq: Seq, messages: &[Message]) {
        self.copied = child_seq;
        self.private.extend(messages.iter().filter(|message| message.internal_only).cloned());
        self.text.extend(texts(messages));
    }

    /// The child's private state joins the parent's history, for the next call of the same agent.
    pub(super) fn finish(&mut self, outcome: CallOutcome, output: &str, history: &mut History) {
        history.extend(&std::mem::take(&mut self.private), &self.agent);
        let succeeded = outcome == CallOutcome::Succeeded;
        self.result = Some((succeeded, if succeeded { std::mem::take(&mut self.text) } else { output.into() }));
    }

    pub(super) fn abandon(&mut self) {
        self.result.get_or_insert_with(|| (false, "Outcome unknown: the sub-agent had not finished.".into()));
    }

    fn finished(&self, outcome: CallOutcome, output: String) -> Event {
        let (call, name) = (self.call.clone(), self.agent.replace('-', "_"));
        Event::Conversation(ToolFinished { call, name, outcome, output, exit_code: None, files: None })
    }
}

impl Turn {
    pub fn open_children(&self) -> impl Iterator<Item = &Child> {
        self.children.iter().filter(|child| child.result.is_none())
    }

    /// `entries` are the child's new events, and `asking` is the approval that the child waits for after the last of
    /// them.
    pub fn observe(&self, call: &str, entries: &[Entry], asking: Option<&PendingApproval>) -> Observation {
        let Some(child) = self.open_children().find(|child| child.call == call) else { return Observation::default() };
        let (mut events, mut text, mut result, mut approved) = (Vec::new(), Excerpt::default(), None, None);
        text.push(child.text.as_bytes());
        for entry in entries.iter().filter(|entry| entry.seq > child.copied) {
            let keep: fn(&Content) -> bool = match &entry.event {
                Event::Conversation(ModelReplied { .. }) => |content| matches!(content, Content::Text { .. }),
                _ => |content| !matches!(content, Content::Confirmation { .. }),
            };
            match &entry.event {
                Event::Conversation(AgentOutput { messages, .. } | ModelReplied { messages, .. }) => {
                    let messages: Vec<Message> =
                        messages.iter().filter(|message| keep(&message.content)).cloned().collect();
                    texts(&messages).for_each(|line| text.push(line.as_bytes()));
                    if !messages.is_empty() {
                        events.push(Event::Conversation(ChildOutput {
                            call: call.into(),
                            agent: child.agent.clone(),
                            child_seq: entry.seq,
                            messages,
                        }));
                    }
                }
                Event::ApprovalDecided { approved: answer, .. } => approved = Some(*answer),
                Event::Conversation(TurnEnded(outcome)) => {
                    result = Some(match outcome.reason {
                        None => child.finished(CallOutcome::Succeeded, text.text()),
                        Some(reason) => child.finished(
                            CallOutcome::Failed,
                            format!("The sub-agent failed: {reason}. {}", outcome.message),
                        ),
                    });
                    break;
                }
                _ => {}
            }
        }
        let asking = asking.filter(|_| result.is_none());
        let passed_on = asking.filter(|asking| Some(asking.requested_at) == child.asked_at);
        let mut decision = None;
        match (passed_on, asking) {
            (Some(asking), _) => {
                decision = child.decision.clone().map(|(approved, comment)| (asking.id.clone(), approved, comment))
            }
            (None, _) if self.waits_for(call) && (approved.is_some() || result.is_some()) => {
                events.extend(self.withdraw(approved))
            }
            (None, Some(asking)) if self.pending.is_none() => events.extend(self.ask(Question {
                id: format!("{call}/{}", asking.id),
                question: format!("{}: {}", child.agent, asking.action),
                asker: Asker::Child { call: call.into(), asked_at: asking.requested_at },
            })),
            (None, _) => {}
        }
        events.extend(result);
        Observation { events, decision }
    }

    /// The events for a child that was deleted before it finished.
    pub fn lose(&self, call: &str) -> Vec<Event> {
        let withdrawn = self.withdraw(None).filter(|_| self.waits_for(call));
        let lost = self.open_children().filter(|child| child.call == call);
        withdrawn
            .into_iter()
            .chain(lost.map(|child| child.finished(CallOutcome::Unknown, "The sub-agent was deleted.".into())))
            .collect()
    }

    fn waits_for(&self, child: &str) -> bool {
        self.pending
            .as_ref()
            .is_some_and(|pending| matches!(&pending.asker, Asker::Child { call, .. } if call == child))
    }

    /// The event that closes a question which the parent passed on, once the child has been answered directly or has
    /// ended.
    fn withdraw(&self, approved: Option<bool>) -> Option<Event> {
        let id = self.pending.as_ref()?.id.clone();
        Some(Event::ApprovalDecided {
            id,
            approved: approved.unwrap_or(false),
            comment: "settled in the sub-agent".into(),
        })
    }
}

fn texts(messages: &[Message]) -> impl Iterator<Item = String> {
    messages.iter().filter_map(|message| match &message.content {
        Content::Text { text } if !message.internal_only => Some(format!("{text}\n")),
        _ => None,
    })
}
