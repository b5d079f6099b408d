//! Approvals of requests that the gateway holds back. An answer is tied to the request's digest and not to its
//! connection, so it survives a client's timeout and a crash. The first request with that digest consumes it.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::State;
use crate::egress::ID_PREFIX;
use crate::event::ConversationEvent::TurnEnded;
use crate::event::JobEvent::Ended;
use crate::event::TaskEvent::OccurrenceEnded;
use crate::event::{Asker, Event, Question};
use crate::refusal::Refusal;
use crate::resource::Kind;
use crate::summary::Phase;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Approvals {
    asked: u64,
    /// The digest of the request that is being asked about, and the question.
    pending: Option<(String, Question)>,
    /// The answers that no request has consumed yet, by the request's digest.
    answers: HashMap<String, Answer>,
    /// Every answer so far, by the approval's id.
    decided: HashMap<String, bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Answer {
    id: String,
    approved: bool,
    comment: String,
}

/// What to do with a request that needs an approval.
#[derive(Debug, PartialEq)]
pub enum Hold {
    /// Log these, if there are any, and look again when the log has grown.
    Wait(Vec<Event>),
    /// Log these, and then send the request or deny it with this reason.
    Release(Vec<Event>, Result<(), String>),
}

impl Approvals {
    pub(crate) fn apply(&mut self, event: &Event) {
        match event {
            Event::ApprovalRequested(question) => {
                if let Asker::Request { digest } = &question.asker {
                    (self.asked, self.pending) = (self.asked + 1, Some((digest.clone(), (**question).clone())));
                }
            }
            Event::ApprovalDecided { id, approved, comment } => {
                if let Some((digest, _)) = self.pending.take_if(|(_, question)| question.id == *id) {
                    self.answers
                        .insert(digest, Answer { id: id.clone(), approved: *approved, comment: comment.clone() });
                    self.decided.insert(id.clone(), *approved);
                }
            }
            Event::ApprovalUsed { id } => self.answers.retain(|_, answer| answer.id != *id),
            Event::Job(Ended(_)) | Event::Task(OccurrenceEnded(_)) | Event::Conversation(TurnEnded(_)) => {
                self.pending = None
            }
            // The source run may still consume these answers, and each must be used only once.
            Event::Forked(_) | Event::Imported => (self.pending, self.answers) = Default::default(),
            _ => {}
        }
    }

    /// As [`Conversation::decide`](crate::conversation::Conversation::decide), for a Task.
    pub(crate) fn decide(&self, id: &str, approved: bool, comment: &str) -> Result<(String, Vec<Event>), Refusal> {
        match (&self.pending, self.decided.get(id)) {
            (Some((_, asked)), _) if id.is_empty() || id == asked.id => {
                let decided = Event::ApprovalDecided { id: asked.id.clone(), approved, comment: comment.into() };
                Ok((asked.question.clone(), vec![decided]))
            }
            (_, Some(earlier)) if *earlier == approved => Ok(Default::default()),
            (_, Some(_)) => Err(Refusal::Conflict(format!("approval {id:?} was already decided the other way"))),
            (Some((_, asked)), None) => {
                Err(Refusal::Conflict(format!("the pending approval is {:?}, not {id:?}", asked.id)))
            }
            (None, None) => Err(Refusal::Conflict("nothing waits for an approval".into())),
        }
    }
}

impl State {
    pub fn hold(&self, digest: &str, description: &str) -> Hold {
        let at_work = match self.summary.kind {
            Kind::Task | Kind::Sandbox => self.summary.status.phase == Phase::Running,
            _ => self.open_turn().is_some() && !self.is_terminating(),
        };
        if !at_work {
            return Hold::Release(
                Vec::new(),
                Err("it needs an approval, and no turn or Task is there to ask for one".into()),
            );
        }
        if let Some(Answer { id, approved, comment }) = self.approvals.answers.get(digest) {
            let reason = format!("the user declined it. {comment}").trim_end().into();
            return Hold::Release(vec![Event::ApprovalUsed { id: id.clone() }], approved.then_some(()).ok_or(reason));
        }
        let pending = self.summary.status.pending_approval.as_ref();
        if self.asks_about(Some(digest)) && pending.is_some_and(|pending| pending.client_gone) {
            return Hold::Wait(vec![Event::RequestWaiting { waiting: true }]);
        }
        if self.summary.status.phase != Phase::Running || pending.is_some() {
            return Hold::Wait(Vec::new());
        }
        let (id, asker) =
            (format!("{ID_PREFIX}{}", self.approvals.asked + 1), Asker::Request { digest: digest.into() });
        Hold::Wait(vec![Event::ApprovalRequested(Box::new(Question { id, question: description.into(), asker }))])
    }

    /// The events to log when a client disconnects. `digest` identifies its request, and None means whichever is
    /// pending.
    pub fn hang_up(&self, digest: Option<&str>) -> Vec<Event> {
        let seems_live = self.summary.status.pending_approval.as_ref().is_some_and(|pending| !pending.client_gone);
        Vec::from_iter((seems_live && self.asks_about(digest)).then_some(Event::RequestWaiting { waiting: false }))
    }

    fn asks_about(&self, digest: Option<&str>) -> bool {
        self.approvals.pending.as_ref().is_some_and(|(pending, _)| digest.is_none_or(|digest| digest == pending))
    }

    pub fn holds_request(&self) -> bool {
        self.approvals.pending.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Timestamp;
    use crate::event::JobEvent::Started;
    use crate::event::{Creation, Entry};
    use crate::id::Seq;

    fn log(state: &mut State, events: Vec<Event>) {
        events
            .into_iter()
            .for_each(|event| state.apply(&Entry { by: None, seq: Seq(2), time: Timestamp::UNIX_EPOCH, event }));
    }

    /// Returns the verdict, once there is one.
    fn send(state: &mut State, request: &str) -> Option<Result<(), String>> {
        let (events, verdict) = match state.hold(request, request) {
            Hold::Wait(events) => (events, None),
            Hold::Release(events, verdict) => (events, Some(verdict)),
        };
        log(state, events);
        verdict
    }

    #[test]
    fn an_approval_survives_a_crash_and_covers_one_request_once() {
        let creation = Creation::new(Kind::Task, Default::default(), Default::default());
        let mut state = State::new(&creation, Timestamp::UNIX_EPOCH);
        log(&mut state, vec![Event::Job(Started)]);
        assert_eq!((send(&mut state, "pay 1"), send(&mut state, "pay 2")), (None, None));
        assert_eq!(state.summary.status.phase, Phase::Running);
        log(&mut state, vec![Event::Interrupted]);
        assert_eq!(state.summary.status.phase, Phase::Pending);
        let (question, approval) = state.decide("", true, "").unwrap();
        assert_eq!(question, "pay 1");
        log(&mut state, [approval, vec![Event::Job(Started)]].concat());
        assert_eq!(send(&mut state, "pay 2"), None);
        assert_eq!((send(&mut state, "pay 1"), send(&mut state, "pay 1")), (Some(Ok(())), None));
        assert_eq!(state.decide("request-1", true, "").unwrap().1, []);
        let denial = state.decide("request-2", false, "too much").unwrap().1;
        log(&mut state, denial);
        assert_eq!(send(&mut state, "pay 2"), Some(Err("the user declined it. too much".into())));
    }
}
