//! Turns a task's events and snapshots into messages. Each message is produced once, however often the task is
//! rejoined.

use std::collections::{BTreeMap, HashSet};
use std::mem::take;

use a2a::{Part, PartContent, Role, StreamResponse, Task, TaskState, TaskStatus};
use ax_core::conversation::input_question_id;
use ax_core::message::{Content, MAX_MESSAGE_BYTES, Message};

use super::marker::{End, LoggedState, Marker};
use super::parts::{AGENT, to_messages};
use super::{Call, is_settled};
use crate::remote::{Code, Failure};

pub(super) struct Progress<'a> {
    call: &'a Call,
    task: Option<String>,
    seen: HashSet<String>,
    /// How many parts of each artifact are logged.
    logged: BTreeMap<String, usize>,
    /// The artifact parts that are not logged yet, in the order of their arrival.
    held: Vec<(String, Vec<Part>)>,
    held_bytes: usize,
    asked: Option<String>,
    question_id: String,
    outcome: Option<End>,
    /// The messages that will be logged next, together with `marker`.
    messages: Vec<Message>,
    marker: Marker,
}

impl<'a> Progress<'a> {
    pub(super) fn new(call: &'a Call, logged_state: &LoggedState) -> Self {
        Self {
            call,
            task: logged_state.task.clone(),
            seen: logged_state.messages.clone(),
            logged: logged_state.artifacts.clone(),
            held: Vec::new(),
            held_bytes: 0,
            asked: logged_state.asked.clone(),
            question_id: input_question_id(&logged_state.message_id(call)),
            outcome: None,
            messages: Vec::new(),
            marker: Marker::default(),
        }
    }

    pub(super) fn task(&self) -> Option<String> {
        self.task.clone()
    }

    /// Returns the call's result, once the task has ended or has asked a question.
    pub(super) fn outcome(&self) -> Option<Result<(), Failure>> {
        self.outcome.as_ref().map(End::outcome)
    }

    /// Returns whether the task still waits on the question that is already logged.
    pub(super) fn waits_on_logged_question(&self, task: &Task) -> bool {
        task.status.state == TaskState::InputRequired && self.asked == Some(identity(&task.status))
    }

    /// Returns the marker that is logged before a message is sent.
    pub(super) fn sending(&self) -> Message {
        Marker { context: Some(self.call.conversation.clone()), ..Marker::default() }.into_message(self.call)
    }

    /// Returns the messages to log for `event`. A stream that follows an answer starts by repeating the old question,
    /// which is skipped. The question of a `polled` task is never skipped.
    pub(super) fn apply_event(&mut self, event: StreamResponse, polled: bool) -> Result<Vec<Message>, Failure> {
        match event {
            StreamResponse::Message(message) => {
                self.push_message(&message);
                if self.task.is_none() {
                    self.end(End::Completed);
                }
            }
            StreamResponse::StatusUpdate(update) => {
                self.note_task(update.task_id);
                self.status(&update.status);
            }
            StreamResponse::ArtifactUpdate(update) => {
                self.note_task(update.task_id);
                let id = update.artifact.artifact_id;
                if update.append != Some(true) {
                    self.held.retain(|(held, _)| *held != id);
                    self.flush();
                    self.logged.remove(&id);
                }
                self.hold(id, update.artifact.parts)?;
                if update.last_chunk == Some(true) {
                    self.flush();
                }
            }
            StreamResponse::Task(task) => {
                let stale = !polled && self.waits_on_logged_question(&task);
                self.note_task(task.id);
                // A snapshot does not say which artifacts are complete, so they are buffered until after its messages.
                (self.held, self.held_bytes) = Default::default();
                let settled = is_settled(&task.status.state);
                let current = task.status.message.as_ref().map(|message| &message.message_id);
                let past = task.history.iter().flatten().filter(|message| Some(&message.message_id) != current);
                past.for_each(|message| self.push_message(message));
                if !settled {
                    self.status(&task.status);
                }
                for artifact in task.artifacts.into_iter().flatten() {
                    let logged = self.logged.get(&artifact.artifact_id).copied().unwrap_or(0);
                    self.hold(artifact.artifact_id, artifact.parts.into_iter().skip(logged).collect())?;
                }
                if settled && !stale {
                    self.status(&task.status);
                }
            }
        }
        let marker = Some(take(&mut self.marker)).filter(|marker| *marker != Marker::default());
        Ok(marker.map(|marker| marker.into_message(self.call)).into_iter().chain(take(&mut self.messages)).collect())
    }

    fn note_task(&mut self, id: String) {
        if self.task.is_none() {
            (self.task, self.marker.task) = (Some(id.clone()), Some(id));
        }
    }

    fn is_new(&mut self, message: &a2a::Message) -> bool {
        let new = message.role != Role::User && self.seen.insert(message.message_id.clone());
        self.marker.messages.extend(new.then(|| message.message_id.clone()));
        new
    }

    fn push_message(&mut self, message: &a2a::Message) {
        if self.is_new(message) {
            self.flush();
            self.messages.extend(to_messages(&message.parts, &self.call.secrets));
        }
    }

    fn hold(&mut self, id: String, parts: Vec<Part>) -> Result<(), Failure> {
        self.held_bytes += parts.iter().map(size).sum::<usize>();
        if self.held_bytes > MAX_MESSAGE_BYTES {
            return Err(Failure::fatal(
                Code::RESOURCE_EXHAUSTED,
                "sent an artifact of over 16 MiB; have it send a URL",
            ));
        }
        match self.held.iter_mut().find(|(held, _)| *held == id) {
            Some((_, held)) => held.extend(parts),
            None => self.held.push((id, parts)),
        }
        Ok(())
    }

    fn flush(&mut self) {
        self.held_bytes = 0;
        for (id, parts) in take(&mut self.held).into_iter().filter(|(_, parts)| !parts.is_empty()) {
            self.messages.extend(to_messages(&parts, &self.call.secrets));
            let logged = self.logged.entry(id.clone()).or_default();
            *logged += parts.len();
            self.marker.artifacts.insert(id, *logged);
        }
    }

    fn status(&mut self, status: &TaskStatus) {
        if is_settled(&status.state) {
            self.flush();
        }
        let parts = status.message.iter().flat_map(|message| &message.parts);
        let text = self.call.secrets.redact(&parts.filter_map(Part::as_text).collect::<Vec<_>>().join("\n"));
        let failed = |how: &str| End::Failed(if text.is_empty() { how.into() } else { format!("{how}: {text:?}") });
        match status.state {
            TaskState::InputRequired => self.ask(status, text),
            TaskState::Failed => self.end(failed("failed")),
            TaskState::Canceled => self.end(failed("cancelled its task")),
            TaskState::Rejected => self.end(failed("rejected the task")),
            TaskState::AuthRequired => self.end(failed("wants credentials that ax.yaml does not give it")),
            _ => {
                status.message.iter().for_each(|message| self.push_message(message));
                if status.state == TaskState::Completed {
                    self.end(End::Completed);
                }
            }
        }
    }

    fn ask(&mut self, status: &TaskStatus, text: String) {
        if let Some(message) = status.message.as_ref().filter(|message| self.is_new(message)) {
            let rest: Vec<Part> = message.parts.iter().filter(|part| part.as_text().is_none()).cloned().collect();
            self.messages.extend(to_messages(&rest, &self.call.secrets));
        }
        let question = if text.trim().is_empty() { "The agent needs more input.".into() } else { text };
        let asking = Content::Confirmation { id: self.question_id.clone(), question, approved: None };
        self.messages.push(Message::new(AGENT, asking));
        (self.marker.asked, self.outcome) = (Some(identity(status)), Some(End::Completed));
    }

    fn end(&mut self, end: End) {
        (self.marker.end, self.outcome) = (Some(end.clone()), Some(end));
    }
}

fn identity(status: &TaskStatus) -> String {
    match &status.message {
        Some(message) => message.message_id.clone(),
        None => status.timestamp.map(|time| time.to_string()).unwrap_or_default(),
    }
}

fn size(part: &Part) -> usize {
    match &part.content {
        PartContent::Text(text) | PartContent::Url(text) => text.len(),
        PartContent::Raw(bytes) => bytes.len(),
        PartContent::Data(value) => value.to_string().len(),
    }
}
