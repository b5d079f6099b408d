//! What a turn does about a failed model call: wait and call again, show the model less, or give up.

use std::borrow::Cow;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Conversation;
use crate::backoff::Backoff;
use crate::event::ConversationEvent::{CallFailed, Compacted, ContextReduced, ModelReplied, TurnEnded, TurnStarted};
use crate::event::{Event, Omission, Reason};
use crate::message::{Content, Message, ToolResult};
use crate::{Timestamp, later};

/// A provider that asks for a longer wait than this is not waited for.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);
const RESULT_NOTE: &str = "The call ran, but its result is not shown, because the model's provider refused it.";
const MEDIA_NOTE: &str = "[An attachment is not shown, because the model's provider refused it.]";

/// What is known of why a call failed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Diagnosis {
    /// Set if the same request could succeed later.
    pub transient: Option<Transient>,
    /// How long the provider asked us to wait.
    pub retry_after: Option<Duration>,
    /// Set if something in the history may be the cause.
    pub suspect: Option<Suspect>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transient {
    /// The provider says that it is overloaded or down, or that we call too often.
    Outage,
    /// There was no answer. The URL may be wrong.
    Connection,
    /// The answer broke off.
    BrokenStream,
    /// The provider failed, perhaps because of this very request.
    ServerError,
    /// The model wrote nothing, or nothing usable. Each attempt is paid for.
    BadReply,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Suspect {
    /// The provider does not take back signed or encrypted reasoning.
    Reasoning,
    /// The provider refuses an image or a document.
    Media,
    /// The provider refuses this many images or documents.
    TooMuchMedia,
    /// The provider refuses something in the messages, and does not say which part.
    Content,
    /// The provider refuses the request or fails on it, and the error could also be about the account or the service.
    Unexplained,
    /// The request was too long, or the model had nothing usable to say to it.
    Unknown,
}

/// What the model is no longer shown. Positions count the history's messages.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Omissions {
    made: Vec<(Omission, Range<usize>)>,
    /// How many entries of `made` were followed by a successful call. The others did not help, and are dropped when
    /// their turn ends.
    proven: usize,
    /// The length of the history after the model's latest reply.
    replied_at: usize,
    /// Where the latest turn starts.
    turn_start: usize,
    /// A turn has failed on its model since that reply.
    stuck: bool,
}

impl Omissions {
    /// `length` is that of the history before the event.
    pub(super) fn apply(&mut self, event: &Event, length: usize) {
        match event {
            Event::Conversation(TurnStarted(_)) => self.turn_start = length,
            Event::Conversation(ContextReduced { omitted, .. }) => {
                self.made.push((*omitted, self.span(*omitted, length)))
            }
            Event::Conversation(ModelReplied { messages, .. }) => {
                (self.proven, self.replied_at, self.stuck) = (self.made.len(), length + messages.len(), false);
            }
            Event::Conversation(Compacted { .. }) => self.proven = self.made.len(),
            Event::Conversation(TurnEnded(outcome)) => {
                self.made.truncate(self.proven);
                self.stuck |= outcome.reason == Some(Reason::ModelFailed);
            }
            _ => {}
        }
    }

    fn span(&self, omission: Omission, length: usize) -> Range<usize> {
        match omission {
            Omission::Reasoning | Omission::Results => 0..length,
            Omission::NewMedia | Omission::NewResults => self.replied_at..length,
            Omission::OldMedia => 0..self.replied_at,
            Omission::EarlierTurns => 0..self.turn_start,
        }
    }

    pub(super) fn hides_summary(&self, kept_from: usize) -> bool {
        self.made.iter().any(|(omission, span)| *omission == Omission::EarlierTurns && span.end >= kept_from)
    }

    /// What the model is shown of the message at `position`.
    pub(super) fn show<'a>(&self, position: usize, message: &'a Message) -> Option<Cow<'a, Message>> {
        let mut omissions = self.made.iter().filter(|(_, span)| span.contains(&position));
        omissions.try_fold(Cow::Borrowed(message), |message, (omission, _)| omit(*omission, message))
    }
}

fn omit(omission: Omission, message: Cow<'_, Message>) -> Option<Cow<'_, Message>> {
    let content = match (omission, &message.content) {
        (Omission::EarlierTurns, _) => return None,
        (Omission::Reasoning, content) if message.signature.is_some() => content.clone(),
        (Omission::NewMedia | Omission::OldMedia, Content::Media(_)) => Content::Text { text: MEDIA_NOTE.into() },
        (Omission::NewResults | Omission::Results, Content::ToolResult(ToolResult { call_id, name, .. })) => {
            let response = json!({"error": RESULT_NOTE});
            Content::ToolResult(ToolResult { call_id: call_id.clone(), name: name.clone(), response })
        }
        _ => return Some(message),
    };
    Some(Cow::Owned(Message::new(&message.role, content)))
}

impl Conversation {
    /// The event that retries a failed model call, either unchanged or with part of the history hidden. None means that
    /// the turn must end.
    pub fn recover(&self, error: &str, diagnosis: Diagnosis, now: Timestamp) -> Option<Event> {
        use Omission::{EarlierTurns, NewMedia, NewResults, OldMedia, Reasoning, Results};
        let named: &[Omission] = match diagnosis.suspect {
            Some(Suspect::Reasoning) => &[Reasoning],
            Some(Suspect::Media) => &[NewMedia, OldMedia],
            Some(Suspect::TooMuchMedia) => &[OldMedia, NewMedia],
            _ => &[],
        };
        // The provider accepted the older history before, so it becomes a suspect only once a second turn fails too.
        let guesses: &[Omission] = match diagnosis.suspect {
            None => &[],
            Some(Suspect::Unexplained) if self.window.omissions.stuck => {
                &[NewMedia, NewResults, Reasoning, OldMedia, Results]
            }
            Some(_) if self.window.omissions.stuck => {
                &[NewMedia, NewResults, Reasoning, OldMedia, Results, EarlierTurns]
            }
            Some(Suspect::Unknown) => &[],
            Some(_) => &[NewMedia, NewResults],
        };
        self.reduce(error, named)
            .or_else(|| self.call_again(error, diagnosis, now))
            .or_else(|| self.reduce(error, guesses))
    }

    /// The event for the first of the `candidates` that changes what the model is shown.
    fn reduce(&self, error: &str, candidates: &[Omission]) -> Option<Event> {
        let omissions = &self.window.omissions;
        let omitted = *candidates.iter().find(|omission| {
            let span = omissions.span(**omission, self.history.len());
            let mut shown = self.window.shown(&self.history).filter(|(at, _)| span.contains(at));
            (**omission == Omission::EarlierTurns && self.window.has_summary_before(span.end))
                || shown.any(|(_, message)| omit(**omission, Cow::Borrowed(&*message)).as_deref() != Some(&*message))
        })?;
        Some(Event::Conversation(ContextReduced { error: error.into(), omitted }))
    }

    pub(super) fn call_again(&self, error: &str, diagnosis: Diagnosis, now: Timestamp) -> Option<Event> {
        let turn = self.open_turn()?;
        let (backoff, outage) = match diagnosis.transient? {
            Transient::Outage => (Backoff::OUTAGE, true),
            // The URL has worked in this turn, so it is the server or the network that is down.
            Transient::Connection if turn.has_replies() || turn.outages > 0 => (Backoff::OUTAGE, true),
            Transient::Connection | Transient::BrokenStream => (Backoff::CALLS, false),
            Transient::ServerError => (Backoff::SERVER_ERRORS, false),
            Transient::BadReply => (Backoff::BAD_REPLIES, false),
        };
        let wait = jittered(backoff.after(if outage { turn.outages } else { turn.failures })?, now);
        let wait = wait.max(diagnosis.retry_after.unwrap_or_default());
        (wait <= LONGEST_WAIT)
            .then(|| Event::Conversation(CallFailed { error: error.into(), retry_at: later(now, wait), outage }))
    }
}

/// Runs that failed together should not all come back together.
fn jittered(wait: Duration, now: Timestamp) -> Duration {
    wait + wait.mul_f64(f64::from(now.subsec_microsecond().rem_euclid(1000)) / 4000.0)
}

#[cfg(test)]
mod tests;
