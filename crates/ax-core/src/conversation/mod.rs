//! The state of a conversation, and the requests that people make of it.

mod children;
mod compaction;
mod editing;
mod history;
mod journal;
mod next;
mod offer;
#[cfg(test)]
mod properties;
mod recovery;
mod results;
mod toolbox;
mod tools;
mod turn;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use children::{Child, Observation};
pub use compaction::Compaction;
pub use editing::{Edit, Read, Write};
pub use history::History;
pub use journal::{StepReply, StepRequest};
pub use next::{Action, Effect};
pub use offer::{ACTIVATE_SKILL, Offer, PACKED, RUN_SKILL_SCRIPT, SKILLS, Script, ServerCall};
pub use recovery::{Diagnosis, Suspect, Transient};
pub use results::{AfterCall, AgentFailure, ToldToWait, ToolEnd};
pub use toolbox::{BASH, Bash, EDIT, READ, Tool, WRITE};
pub use tools::result_message;
pub use turn::{Turn, question_in};

use crate::Timestamp;
use crate::event::ConversationEvent::{AgentOutput, ApprovedAlways, ModelReplied, TurnEnded, TurnStarted};
use crate::event::{Agent, Asker, Entry, Event, Outcome, Question, Reason, TurnStart};
use crate::id::Seq;
use crate::id_table::IdTable;
use crate::message::{Content, MAX_MESSAGE_BYTES, Message, USER};
use crate::model::Usage;
use crate::refusal::Refusal;

const INPUT: &str = "input:";
/// A saved state with more decided questions than this keeps only their answers.
const MOST_QUESTIONS: usize = 64;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Conversation {
    pub history: History,
    window: compaction::Window,
    /// The latest turn, which may have ended.
    turn: Option<Turn>,
    /// The agent for the next turn, unless that turn names one.
    agent: Option<Agent>,
    timeout: Option<Duration>,
    turns_by_key: IdTable<8>,
    call_ids: IdTable<0>,
    /// Whether each approval was given, by its id.
    decided: IdTable<1>,
    /// The question of each approval, by its id.
    questions: HashMap<String, String>,
    /// The tools that need no approval any more.
    always: HashSet<String>,
    pub offer: Offer,
    /// Messages or an ended turn's steps were left out when the state was saved.
    pub(crate) is_abridged: bool,
}

impl Conversation {
    pub(crate) fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, ..Self::default() }
    }

    pub(crate) fn apply(&mut self, entry: &Entry) {
        self.window.apply(&entry.event, self.history.len());
        match &entry.event {
            Event::Conversation(TurnStarted(start)) => {
                self.history.start_turn(&start.inputs, start.agent.id());
                self.agent = Some(start.agent.clone());
                self.turn = Some(Turn::new(entry, start, self.timeout));
                if !start.idempotency_key.is_empty() {
                    self.turns_by_key.insert(&start.idempotency_key, entry.seq.0.to_le_bytes());
                }
                return;
            }
            Event::Updated { spec, .. } => {
                self.timeout = spec.profile.budget.timeout.as_ref().map(|span| span.duration())
            }
            Event::Forked(fork) => {
                self.agent = fork.agent.clone().or(self.agent.take());
                self.turns_by_key = IdTable::default();
            }
            Event::Conversation(ModelReplied { messages, .. }) => {
                tools::calls(messages).for_each(|call| self.call_ids.insert(&call.id, []))
            }
            Event::ApprovalDecided { id, approved, .. } => {
                let question = self.pending().map(|pending| pending.question.clone()).unwrap_or_default();
                self.questions.insert(id.clone(), question);
                self.decided.insert(id, [u8::from(*approved)]);
            }
            Event::Conversation(ApprovedAlways { tools }) => self.always.extend(tools.iter().cloned()),
            event => self.offer.apply(event),
        }
        if let Some(turn) = self.turn.as_mut().filter(|turn| !turn.ended) {
            turn.apply(entry, &mut self.history);
        }
    }

    /// Leaves out what neither the open turn nor a next one with the same agent is likely to read.
    pub(crate) fn abridge(&mut self) {
        let (from, pinned) = self.messages_in_use();
        self.is_abridged |= self.history.abridge(from, pinned);
        if let Some(turn) = self.turn.as_mut().filter(|turn| turn.ended) {
            self.is_abridged |= turn.recorded_steps() > 0;
            (turn.journal, turn.children) = Default::default();
        }
        if self.questions.len() > MOST_QUESTIONS {
            self.questions.clear();
        }
    }

    pub(crate) fn needs_whole_history(&self) -> bool {
        let (from, pinned) = self.messages_in_use();
        self.open_turn().is_some() && !self.history.has(from, pinned)
    }

    /// The position from which the current agent reads every message, and the earlier ones that it reads too. An agent
    /// that is sent the whole history has the engine ask for the whole state.
    fn messages_in_use(&self) -> (usize, Range<usize>) {
        match (self.agent.as_ref().and_then(Agent::settings), self.open_turn()) {
            (Some(_), _) => self.window.reach(),
            (None, Some(_)) => (self.history.latest_turn_start(), 0..0),
            (None, None) => (self.history.len(), 0..0),
        }
    }

    pub fn latest_turn(&self) -> Option<&Turn> {
        self.turn.as_ref()
    }

    pub fn open_turn(&self) -> Option<&Turn> {
        self.turn.as_ref().filter(|turn| !turn.ended)
    }

    pub fn agent(&self) -> Option<&Agent> {
        self.agent.as_ref()
    }

    pub fn pending(&self) -> Option<&Question> {
        self.open_turn()?.pending.as_ref()
    }

    /// Where the turn that a request with this idempotency key started begins.
    pub fn turn_with_key(&self, key: &str) -> Option<Seq> {
        self.turns_by_key.get(key).map(u64::from_le_bytes).map(Seq)
    }

    /// The events that start a turn. The last is `TurnStarted`.
    pub fn start_turn(&self, start: TurnStart) -> Result<Vec<Event>, Refusal> {
        if start.inputs.is_empty() && start.agent != Agent::Client {
            return Err(Refusal::Invalid("no inputs: a turn starts with at least one message".into()));
        }
        check_sizes(&start.inputs)?;
        let started = Event::Conversation(TurnStarted(Box::new(start)));
        let Some(turn) = self.open_turn() else { return Ok(vec![started]) };
        if turn.inherited || turn.parked == Some(Reason::CredentialMissing) {
            let ended = Event::Conversation(TurnEnded(Outcome::failed(Reason::Cancelled, "a new turn took its place")));
            return Ok(vec![ended, started]);
        }
        Err(Refusal::Conflict(match &turn.pending {
            Some(pending) if wants_input(&pending.id) => {
                format!(
                    "a turn is already in flight, and waits for an approval whose comment answers: {}",
                    pending.question
                )
            }
            Some(pending) => {
                format!("a turn is already in flight, and waits for an approval or a denial: {}", pending.question)
            }
            None => "a turn is already in flight; follow it with --resume, or cancel it".into(),
        }))
    }

    pub(crate) fn resume(&self) -> Vec<Event> {
        let parked = self.open_turn().and_then(|turn| turn.parked).filter(|reason| *reason != Reason::AgentDetached);
        parked.map(|_| Event::Resumed).into_iter().collect()
    }

    /// Returns the question and the events that answer it. There are no events if that answer is already logged.
    pub fn decide(&self, id: &str, approved: bool, comment: &str) -> Result<(String, Vec<Event>), Refusal> {
        if let Some(pending) = self.pending().filter(|pending| id.is_empty() || pending.id == id) {
            let decided = Event::ApprovalDecided { id: pending.id.clone(), approved, comment: comment.into() };
            return Ok((pending.question.clone(), vec![decided]));
        }
        match (self.decided.get(id).filter(|_| !id.is_empty()), self.pending()) {
            (Some(answer), _) if answer == [u8::from(approved)] => {
                Ok((self.questions.get(id).cloned().unwrap_or_default(), Vec::new()))
            }
            (Some(_), _) => Err(Refusal::Conflict(format!("approval {id:?} was already decided the other way"))),
            (None, Some(pending)) => {
                Err(Refusal::Conflict(format!("the pending approval is {:?}, not {id:?}", pending.id)))
            }
            (None, None) => Err(Refusal::Conflict("nothing waits for an approval".into())),
        }
    }

    /// The event to log with an approval of the pending question, when the user never wants to be asked about that tool
    /// again.
    pub fn approve_always(&self) -> Result<Event, Refusal> {
        let asked = self.pending().filter(|pending| pending.asker == Asker::Tool);
        let call = self
            .open_turn()
            .and_then(|turn| turn.calls.iter().find(|call| Some(&call.call.id) == asked.map(|asked| &asked.id)));
        call.map(|call| Event::Conversation(ApprovedAlways { tools: toolbox::approved_with(&call.call.name) }))
            .ok_or_else(|| {
                Refusal::Conflict(
                    "only a call of a conversation's own tools can be approved always; approve this once".into(),
                )
            })
    }

    /// The event for a model's reply. Some servers number their calls afresh in each reply, and an approval
    /// must name one call only, so an id that was used before is made unique.
    pub fn model_replied(
        &self,
        mut messages: Vec<Message>,
        usage: Usage,
        cost_usd: Option<f64>,
        truncated: bool,
        paused: bool,
    ) -> Event {
        let mut fresh = HashSet::new();
        for message in &mut messages {
            if let Content::ToolCall(call) = &mut message.content {
                while self.call_ids.get(&call.id).is_some() || !fresh.insert(call.id.clone()) {
                    call.id = format!("{}_{}", call.id, self.call_ids.len() + fresh.len());
                }
            }
        }
        Event::Conversation(ModelReplied { messages, usage, cost_usd, truncated, paused })
    }

    /// The event that schedules a retry of a failed call to a remote agent, or None if it is time to give up.
    pub fn retry(&self, error: &str, retry_after: Option<Duration>, now: Timestamp) -> Option<Event> {
        self.call_again(error, Diagnosis { transient: Some(Transient::BrokenStream), retry_after, suspect: None }, now)
    }
}

/// For a fork made right after a question, the event that asks it again. None if the asker is a sub-agent or a running
/// command, because neither exists in the fork.
pub fn asked_again(event: &Event) -> Option<Event> {
    match event {
        Event::ApprovalRequested(question)
            if !matches!(question.asker, Asker::Child { .. } | Asker::Request { .. }) =>
        {
            Some(event.clone())
        }
        // This is the seq under which AX's clients see a remote agent's question.
        Event::Conversation(AgentOutput { messages, .. }) => {
            let last = messages.iter().rfind(|message| !message.internal_only)?;
            Some(Event::ApprovalRequested(Box::new(question_in(last)?)))
        }
        _ => None,
    }
}

/// The id for a question that is answered in words: the comment of its decision.
pub fn input_question_id(unique: &str) -> String {
    format!("{INPUT}{unique}")
}

/// Whether the question is answered in words. This also recognises an id that a parent conversation has prefixed.
pub fn wants_input(question_id: &str) -> bool {
    question_id.rsplit('/').next().is_some_and(|own| own.starts_with(INPUT))
}

pub fn check_sizes(messages: &[Message]) -> Result<(), Refusal> {
    messages.iter().try_for_each(|message| {
        check_size(match &message.content {
            Content::Text { text } => text.len(),
            Content::Media(media) => media.data.as_ref().map_or(0, |data| data.0.len()),
            other => serde_json::to_vec(other).map_or(0, |json| json.len()),
        })
    })
}

fn check_size(bytes: usize) -> Result<(), Refusal> {
    if bytes > MAX_MESSAGE_BYTES {
        return Err(Refusal::Invalid(format!(
            "a message of {bytes} bytes is over the limit of 16 MiB for one message"
        )));
    }
    Ok(())
}

fn decision_message(id: &str, approved: bool) -> Message {
    Message::new(USER, Content::Confirmation { id: id.into(), question: String::new(), approved: Some(approved) })
}
