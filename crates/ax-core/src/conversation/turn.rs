//! The fold of one turn's events.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::children::Child;
use super::journal::Journal;
use super::tools::{self, Call};
use super::{History, decision_message};
use crate::egress::Verdict;
use crate::event::ConversationEvent::{
    AgentCalled, AgentOutput, AgentReturned, ApprovedAlways, AskedAgain, CallFailed, ChildOutput, ChildStarted,
    Compacted, ContextExceeded, ContextReduced, ModelCalled, ModelCutOff, ModelReplied, SkillsFound, SleepEnded,
    SleepStarted, StepFinished, StepStarted, ToolFinished, ToolImages, ToolStarted, ToolsListed, TurnEnded,
    TurnStarted,
};
use crate::event::{Agent, Asker, CallOutcome, ConversationEvent, Entry, Event, Question, Reason, TurnStart};
use crate::id::Seq;
use crate::message::{Content, Message, USER};
use crate::{Timestamp, later};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Turn {
    /// The position of the `TurnStarted` event.
    pub seq: Seq,
    pub agent: Agent,
    pub approve_all: bool,
    /// The users' messages since the agent last spoke. A harness is sent only these.
    pub unanswered: Vec<Message>,
    /// Counts the calls of its agent, or the programs that joined it. Only the latest may record steps.
    pub attempt: u64,
    pub(crate) cancelled: bool,
    pub(super) ended: bool,
    /// The turn was copied by a fork or an import, and has not been resumed since.
    pub(super) inherited: bool,
    pub(super) parked: Option<Reason>,
    pub(super) pending: Option<Question>,
    /// The start of a call is logged, and its result is not.
    pub(super) in_flight: bool,
    /// A snapshot was logged in the middle of the tool call under way.
    has_snapshot_of_call: bool,
    /// How many calls in a row have failed, not counting outages.
    pub(super) failures: u32,
    /// How many calls in a row have failed because of an outage.
    pub(super) outages: u32,
    pub(super) retry_at: Option<Timestamp>,
    pub(super) replies: u32,
    /// Set once a reply calls no tool. The value says whether the reply was truncated.
    pub(super) answered: Option<bool>,
    /// The tool calls of the latest reply, until all have results.
    pub(super) calls: Vec<Call>,
    /// A remote agent's last message, where that is a question with no answer yet.
    pub(super) question: Option<Question>,
    pub(super) joining: Option<String>,
    pub(super) children: Vec<Child>,
    pub(super) journal: Journal,
    clock: Clock,
}

/// The time that a turn has left, which does not run while the turn waits.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Clock {
    left: Option<Duration>,
    running_since: Option<Timestamp>,
}

impl Clock {
    fn set_running(&mut self, running: bool, now: Timestamp) {
        match self.running_since {
            None if running => self.running_since = Some(now),
            Some(since) if !running => {
                let spent = now.duration_since(since).try_into().unwrap_or_default();
                (self.left, self.running_since) = (self.left.map(|left| left.saturating_sub(spent)), None);
            }
            _ => {}
        }
    }
}

impl Turn {
    pub(super) fn new(entry: &Entry, start: &TurnStart, timeout: Option<Duration>) -> Self {
        Self {
            seq: entry.seq,
            agent: start.agent.clone(),
            approve_all: start.approve_all,
            unanswered: start.inputs.clone(),
            attempt: 0,
            cancelled: false,
            ended: false,
            inherited: false,
            parked: None,
            pending: None,
            in_flight: false,
            has_snapshot_of_call: false,
            failures: 0,
            outages: 0,
            retry_at: None,
            replies: 0,
            answered: None,
            calls: Vec::new(),
            question: None,
            joining: None,
            children: Vec::new(),
            journal: Journal::default(),
            clock: Clock { left: timeout, running_since: Some(entry.time) },
        }
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        Some(later(self.clock.running_since?, self.clock.left?))
    }

    pub fn has_replies(&self) -> bool {
        self.replies > 0
    }

    pub fn lacks_key(&self) -> bool {
        self.parked == Some(Reason::CredentialMissing)
    }

    /// Whether a remote agent's last message was a question, so that its return does not end the turn.
    pub fn has_asked(&self) -> bool {
        self.question.is_some()
    }

    /// The events that refuse each call of the latest reply that has not started.
    pub fn drop_pending_calls(&self) -> Vec<Event> {
        let refuse = |Call { call, .. }: &Call| {
            let (call, name, output) = (call.id.clone(), call.name.clone(), tools::DROPPED.into());
            let outcome = CallOutcome::Denied;
            Event::Conversation(ToolFinished { call, name, outcome, output, exit_code: None, files: None })
        };
        self.calls.iter().filter(|call| call.starts == 0 && call.result.is_none()).map(refuse).collect()
    }

    pub(super) fn apply(&mut self, entry: &Entry, history: &mut History) {
        self.journal.apply(&entry.event, self.pending.as_ref());
        match &entry.event {
            Event::Conversation(event) => self.apply_own(event, history),
            Event::SnapshotTaken { .. } => self.has_snapshot_of_call = true,
            Event::Forked(fork) => {
                let running = self.calls.iter_mut().filter(|call| call.starts > 0 && self.has_snapshot_of_call);
                running.for_each(|call| call.finish(CallOutcome::Unknown, tools::FORKED));
                self.inherit(Reason::Forked, fork.agent.as_ref());
            }
            Event::Imported => self.inherit(Reason::Imported, None),
            Event::Waiting { reason, .. } => self.parked = Some(*reason),
            Event::Resumed => (self.parked, self.inherited) = (None, false),
            Event::Interrupted => (self.in_flight, self.has_snapshot_of_call) = (false, false),
            Event::CancelRequested => self.cancelled = true,
            Event::ApprovalRequested(question) => self.asked(question),
            Event::ApprovalDecided { approved, comment, .. } => self.decided(*approved, comment, history),
            // Rolling the files back cannot undo network traffic, so the call is no longer safe to repeat.
            Event::Egress { decision, repeats: 0 } if decision.verdict == Verdict::Allowed => {
                self.calls.iter_mut().for_each(|call| call.repeatable = false);
            }
            _ => {}
        }
        // Providers want the results of one reply together, and in the order of the calls.
        if self.calls.iter().all(|call| call.result.is_some()) {
            let (results, images): (Vec<_>, Vec<_>) =
                self.calls.drain(..).map(|call| (call.result, call.images)).unzip();
            let images = images.into_iter().flatten().map(|image| Message::new(USER, Content::Media(image)));
            results.into_iter().flatten().chain(images).for_each(|message| history.push(message));
        }
        let waits = self.parked.is_some() || self.pending.is_some() || self.journal.sleeps_until().is_some();
        self.clock.set_running(!waits, entry.time);
    }

    fn apply_own(&mut self, event: &ConversationEvent, history: &mut History) {
        match event {
            ContextExceeded { .. } | Compacted { .. } => (self.in_flight, self.failures, self.outages) = (false, 0, 0),
            ContextReduced { .. } => self.in_flight = false,
            ModelCalled | AgentCalled { .. } => {
                self.attempt += u64::from(*event == AgentCalled { reconnected: false });
                (self.in_flight, self.inherited, self.parked, self.retry_at, self.joining) =
                    (true, false, None, None, None);
            }
            CallFailed { retry_at, outage, .. } => {
                *(if *outage { &mut self.outages } else { &mut self.failures }) += 1;
                (self.in_flight, self.retry_at) = (false, Some(*retry_at));
            }
            ModelReplied { messages, truncated, paused, .. } => {
                history.extend(messages, self.agent.id());
                self.calls = tools::calls(messages).map(Call::new).collect();
                self.answered = (self.calls.is_empty() && !paused).then_some(*truncated);
                (self.in_flight, self.failures, self.outages, self.replies) = (false, 0, 0, self.replies + 1);
            }
            AgentOutput { messages, .. } => {
                history.extend(messages, self.agent.id());
                self.unanswered.clear();
                if let Some(last) = messages.iter().rfind(|message| !message.internal_only) {
                    self.question = question_in(last);
                }
            }
            AgentReturned { joining } => (self.in_flight, self.failures, self.joining) = (false, 0, joining.clone()),
            StepFinished { .. } => self.failures = 0,
            AskedAgain { inputs, .. } => {
                history.extend(inputs, self.agent.id());
                self.unanswered.extend_from_slice(inputs);
            }
            ToolStarted { call, repeatable } => {
                (self.in_flight, self.has_snapshot_of_call) = (true, false);
                if let Some(call) = self.call_mut(call) {
                    (call.starts, call.repeatable) = (call.starts + 1, *repeatable);
                }
            }
            ToolImages { call, images } => {
                self.call_mut(call).into_iter().for_each(|call| call.images.clone_from(images))
            }
            ToolFinished { call, outcome, output, .. } => {
                match self.child_mut(call) {
                    Some(child) => child.finish(*outcome, output, history),
                    None => self.in_flight = false,
                }
                if let Some(call) = self.call_mut(call) {
                    call.finish(*outcome, output);
                }
            }
            ChildStarted { call, agent, conversation, run, .. } => {
                self.children.push(Child::new(call, agent, conversation, *run));
                if let Some(call) = self.call_mut(call) {
                    call.starts = 1;
                }
            }
            ChildOutput { call, child_seq, messages, .. } => {
                if let Some(child) = self.child_mut(call) {
                    child.record_output(*child_seq, messages);
                }
            }
            TurnEnded(_) => {
                self.close_intents();
                self.calls.iter_mut().for_each(|call| call.finish(CallOutcome::Failed, tools::NOT_RUN));
                (self.ended, self.pending) = (true, None);
            }
            // The journal keeps what these say.
            StepStarted { .. } | SleepStarted { .. } | SleepEnded => {}
            // These concern the whole conversation or its budget.
            TurnStarted(_) | ModelCutOff { .. } | ApprovedAlways { .. } | ToolsListed(_) | SkillsFound(_) => {}
        }
    }

    fn inherit(&mut self, reason: Reason, agent: Option<&Agent>) {
        self.close_intents();
        if let Some(agent) = agent {
            if agent.id() != self.agent.id() {
                self.calls.iter_mut().for_each(|call| call.finish(CallOutcome::Failed, tools::NOT_RUN));
                (self.journal, self.question, self.answered) = Default::default();
            }
            self.agent = agent.clone();
        }
        (self.inherited, self.parked, self.pending, self.cancelled) = (true, Some(reason), None, false);
        (self.failures, self.outages, self.retry_at) = (0, 0, None);
    }

    fn close_intents(&mut self) {
        self.in_flight = false;
        for call in self.calls.iter_mut().filter(|call| call.starts > 0) {
            call.finish(CallOutcome::Unknown, tools::UNKNOWN);
        }
        self.children.iter_mut().for_each(Child::abandon);
    }

    fn asked(&mut self, question: &Question) {
        if let Asker::Child { call, asked_at } = &question.asker
            && let Some(child) = self.child_mut(call)
        {
            (child.asked_at, child.decision) = (Some(*asked_at), None);
        }
        (self.pending, self.parked) = (Some(question.clone()), None);
    }

    fn decided(&mut self, approved: bool, comment: &str, history: &mut History) {
        let Some(question) = self.pending.take() else { return };
        let decision = Some((approved, comment.to_owned()));
        self.inherited = false;
        match &question.asker {
            Asker::Tool => self.call_mut(&question.id).into_iter().for_each(|call| call.decision.clone_from(&decision)),
            Asker::Child { call, .. } => {
                self.child_mut(call).into_iter().for_each(|child| child.decision.clone_from(&decision))
            }
            Asker::Agent => {
                self.question = None;
                if super::wants_input(&question.id) && !comment.is_empty() {
                    history.push(Message::text(USER, comment));
                }
                self.unanswered.push(decision_message(&question.id, approved));
                history.push(decision_message(&question.id, approved));
            }
            Asker::Step { .. } | Asker::Request { .. } => {}
        }
    }

    /// The events that ask a question, and that approve it at once if the user has approved everything. That blanket
    /// approval covers neither a request that a Gateway holds nor a question that needs an answer in words.
    pub(super) fn ask(&self, question: Question) -> Vec<Event> {
        let at_once =
            self.approve_all && !crate::egress::is_for_request(&question.id) && !super::wants_input(&question.id);
        let answer = Event::ApprovalDecided { id: question.id.clone(), approved: true, comment: String::new() };
        [Event::ApprovalRequested(Box::new(question))].into_iter().chain(at_once.then_some(answer)).collect()
    }

    fn call_mut(&mut self, id: &str) -> Option<&mut Call> {
        self.calls.iter_mut().find(|call| call.call.id == id)
    }

    fn child_mut(&mut self, call: &str) -> Option<&mut Child> {
        self.children.iter_mut().rfind(|child| child.call == call)
    }
}

/// What a remote agent asks with `message`, if anything.
pub fn question_in(message: &Message) -> Option<Question> {
    match &message.content {
        Content::Confirmation { id, question, approved: None } if !question.is_empty() => {
            Some(Question { id: id.clone(), question: question.clone(), asker: Asker::Agent })
        }
        _ => None,
    }
}
