//! When a history no longer fits its model: which part is summarised, and what the model is shown afterwards.

use std::borrow::Cow;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::recovery::Omissions;
use super::{Conversation, History};
use crate::event::ConversationEvent::{Compacted, ContextExceeded, ModelReplied, TurnEnded, TurnStarted};
use crate::event::{Agent, Event, ModelSettings, Reason};
use crate::message::{Content, Message, USER};
use crate::model::{Provider, Usage};

/// An estimate for text that no provider has counted yet. Code has fewer bytes per token than prose.
const BYTES_PER_TOKEN: usize = 3;
/// An estimate for the system prompt and the tools, until a provider has counted them.
const PREAMBLE_TOKENS: u64 = 1000;
/// An image or the like costs far fewer tokens than its bytes suggest.
const MEDIA_BYTES: usize = 4000;
/// Each refusal halves what is sent, and this many in a row end the turn.
const MOST_REFUSALS: u32 = 8;
/// Shorter texts than these are useless, however small the model's context is.
const LEAST_TRANSCRIPT: usize = 1000;
const LEAST_SUMMARY: usize = 1200;
const LEAST_MESSAGE: usize = 200;

/// The part of a history that its model is shown. Positions count the history's messages.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Window {
    summary: Option<Message>,
    /// The inputs of the turn that was compacted. The model always sees them in full.
    pinned: Range<usize>,
    from: usize,
    /// The inputs of the latest turn.
    inputs: Range<usize>,
    /// The tokens that the provider last counted, and the length of the history then.
    counted: Option<(usize, usize)>,
    /// The provider's refusals since its last reply, and since the last summary.
    refusals: (u32, u32),
    /// The model has not yet been called on the latest summary.
    fresh: bool,
    /// The model has replied in the latest turn.
    answered: bool,
    /// Inputs on which the model failed before any reply. They are hidden, since a refused input would otherwise fail
    /// every later turn too.
    withdrawn: Vec<Range<usize>>,
    /// The window before the latest turn's summary, until the model replies in that turn.
    before_summary: Option<Box<Window>>,
    pub(super) omissions: Omissions,
}

/// A summary that has to be made before the model is called again.
#[derive(Debug, Clone, PartialEq)]
pub struct Compaction {
    /// What is to be summarised, shortened to what the model can take.
    pub transcript: String,
    /// The most bytes that are kept of the summary.
    pub longest: usize,
    kept_from: usize,
}

impl Compaction {
    /// The event for the model's `reply`.
    pub fn done(&self, reply: &[Message], usage: Usage, cost_usd: Option<f64>) -> Event {
        let texts = reply.iter().filter_map(|message| match &message.content {
            Content::Text { text } => Some(text.as_str()),
            _ => None,
        });
        let text: String = texts.collect();
        let summary = shorten(if text.trim().is_empty() { &self.transcript } else { text.trim() }, self.longest);
        Event::Conversation(Compacted { summary, kept_from: self.kept_from, usage, cost_usd })
    }
}

impl Window {
    /// `length` is that of the history before the event.
    pub(super) fn apply(&mut self, event: &Event, length: usize) {
        self.undo_useless_summary(event);
        self.omissions.apply(event, length);
        match event {
            Event::Conversation(TurnStarted(start)) => {
                (self.inputs, self.refusals, self.fresh) = (length..length + start.inputs.len(), (0, 0), false);
                self.answered = false;
            }
            Event::Conversation(TurnEnded(outcome))
                if outcome.reason == Some(Reason::ModelFailed) && !self.answered =>
            {
                self.withdrawn.push(self.inputs.clone());
            }
            Event::Conversation(ModelReplied { messages, usage, .. }) => {
                let tokens =
                    usage.prompt_tokens.saturating_add(usage.completion_tokens).try_into().unwrap_or(usize::MAX);
                self.counted = (usage.prompt_tokens > 0).then_some((tokens, length + messages.len()));
                (self.refusals, self.fresh, self.answered) = ((0, 0), false, true);
            }
            Event::Conversation(ContextExceeded { .. }) => self.refusals = (self.refusals.0 + 1, self.refusals.1 + 1),
            Event::Conversation(Compacted { summary, kept_from, .. }) => {
                let text =
                    format!("[A summary of the conversation so far, whose start was too long to keep]\n{summary}");
                self.summary = Some(Message::text(USER, text));
                (self.from, self.pinned) = (*kept_from, self.inputs.start..self.inputs.end.min(*kept_from));
                (self.counted, self.refusals.1, self.fresh) = (None, 0, true);
            }
            _ => {}
        }
    }

    /// The input of a turn that fails at once is withdrawn, so a summary that made room for it is not needed either.
    fn undo_useless_summary(&mut self, event: &Event) {
        match event {
            Event::Conversation(Compacted { .. }) if !self.answered && self.before_summary.is_none() => {
                self.before_summary = Some(Box::new(self.clone()));
            }
            Event::Conversation(TurnEnded(outcome)) if outcome.reason == Some(Reason::ModelFailed) => {
                if let Some(before) = self.before_summary.take() {
                    *self = *before;
                }
            }
            Event::Conversation(TurnEnded(_) | ModelReplied { .. }) => self.before_summary = None,
            _ => {}
        }
    }

    /// The position from which the model sees every message, and the earlier ones that it sees too.
    pub(super) fn reach(&self) -> (usize, Range<usize>) {
        (self.from, self.pinned.clone())
    }

    /// The summary, unless the turns that it stands for are left out.
    pub(super) fn summary(&self) -> Option<&Message> {
        self.summary.as_ref().filter(|_| !self.omissions.hides_summary(self.from))
    }

    pub(super) fn has_summary_before(&self, position: usize) -> bool {
        self.summary().is_some() && self.from <= position
    }

    /// The messages after the summary, with their positions.
    pub(super) fn shown<'a>(&self, history: &'a History) -> impl Iterator<Item = (usize, Cow<'a, Message>)> {
        let positions = self.pinned.clone().chain(self.from..history.len());
        let stands = |at: &usize| !self.withdrawn.iter().any(|inputs| inputs.contains(at));
        positions.filter(stands).filter_map(|at| Some((at, self.omissions.show(at, history.public(at)?)?)))
    }

    /// The bytes of what the model is shown, and an estimate of its tokens.
    fn measure(&self, history: &History) -> (usize, usize) {
        let since =
            |start| self.shown(history).filter(|(at, _)| *at >= start).map(|(_, one)| size(&one)).sum::<usize>();
        let bytes = since(0) + self.summary().map_or(0, size);
        let tokens = self
            .counted
            .map_or(bytes / BYTES_PER_TOKEN, |(tokens, at)| tokens.saturating_add(since(at) / BYTES_PER_TOKEN));
        (bytes, tokens)
    }

    fn plan(&self, history: &History, limit: usize, refusals: u32) -> Option<Compaction> {
        let messages: Vec<_> = self.shown(history).collect();
        let shown: Vec<_> = messages.iter().map(|(at, message)| (*at, &**message, size(message))).collect();
        let (bytes, tokens) = self.measure(history);
        if refusals == 0 && (self.fresh || tokens < limit / 5 * 4) {
            return None;
        }
        let room = (limit.saturating_mul(BYTES_PER_TOKEN) / 4 * 3).min(if refusals == 0 {
            usize::MAX
        } else {
            bytes >> refusals
        });

        // What is kept starts where the user or the model starts to speak, so no result is parted from its call.
        let (mut kept_from, mut kept) = (history.len(), 0);
        for pair in shown.windows(2).rev().take_while(|pair| pair[1].0 >= self.from) {
            let ((_, before, _), (at, message, size)) = (pair[0], pair[1]);
            kept += size;
            if kept > room.min(bytes) / 4 {
                break;
            }
            if !matches!(message.content, Content::ToolResult(_)) && (message.role == USER || before.role == USER) {
                kept_from = at;
            }
        }
        let older = || shown.iter().filter(|(at, ..)| *at < kept_from);
        if older().all(|(at, ..)| self.inputs.contains(at)) && (refusals == 0 || self.summary().is_none()) {
            return None;
        }
        let lines: Vec<_> = older().filter_map(|(_, message, _)| line(message)).collect();
        let (room, longest) = (room.max(LEAST_TRANSCRIPT), (room / 4).clamp(LEAST_SUMMARY, 32 << 10));
        let earlier = self.summary().and_then(line).map(|line| shorten(&line, room / 2) + "\n").unwrap_or_default();
        Some(Compaction {
            transcript: earlier.clone() + &fit(&lines, room.saturating_sub(earlier.len())),
            longest,
            kept_from,
        })
    }
}

impl Conversation {
    /// An estimate for the next call, or for the one under way.
    pub(crate) fn prompt_tokens(&self) -> u64 {
        let preamble = if self.window.counted.is_some() { 0 } else { PREAMBLE_TOKENS };
        (self.window.measure(&self.history).1 as u64).saturating_add(preamble)
    }

    /// The history as the planner's model is shown it.
    pub fn context(&self) -> Vec<Message> {
        let shown = self.window.shown(&self.history).map(|(_, message)| message.into_owned());
        self.window.summary().cloned().into_iter().chain(shown).collect()
    }

    /// The summary that the next model call has to make, in place of a reply.
    pub fn compaction(&self) -> Option<Compaction> {
        self.window.plan(&self.history, self.context_limit()?, self.window.refusals.1)
    }

    /// The event to log when the provider says that a request was too long, or None if compaction cannot help.
    pub fn context_exceeded(&self, error: &str) -> Option<Event> {
        // Apart from the inputs, the context is already smaller than the request that made the summary, so another
        // summary would not help.
        if self.window.fresh {
            return None;
        }
        let (in_a_row, since_summary) = self.window.refusals;
        self.window.plan(&self.history, self.context_limit()?, since_summary + 1)?;
        (in_a_row < MOST_REFUSALS).then(|| Event::Conversation(ContextExceeded { error: error.into() }))
    }

    fn context_limit(&self) -> Option<usize> {
        let Agent::Planner { settings: ModelSettings { model, context_tokens, .. }, .. } = &self.open_turn()?.agent
        else {
            return None;
        };
        // These defaults are for a model that is not in the catalog. If one is too high, the provider's refusal leads
        // to a compaction.
        let usual = match model.provider {
            Provider::Google => 1_000_000,
            Provider::Anthropic => 200_000,
            Provider::OpenAi => 128_000,
        };
        Some(context_tokens.unwrap_or(usual) as usize)
    }
}

fn size(message: &Message) -> usize {
    match &message.content {
        Content::Media(_) => MEDIA_BYTES,
        Content::Text { text } => text.len(),
        other => serde_json::to_vec(other).map_or(0, |json| json.len()),
    }
}

fn line(message: &Message) -> Option<String> {
    let speaker = if message.role == USER { "User" } else { "Assistant" };
    match &message.content {
        Content::Text { text } => Some(format!("{speaker}: {text}")),
        Content::ToolCall(call) => Some(format!("{speaker} called {}: {}", call.name, call.arguments)),
        Content::ToolResult(result) => Some(format!("Result of {}: {}", result.name, result.response)),
        Content::Media(media) => Some(format!("{speaker} sent media: {}", media.mime_type)),
        Content::Thought { .. } | Content::Confirmation { .. } => None,
    }
}

/// Joins `lines` within `room` bytes. The longest lines are shortened first, since they are mostly tool output.
fn fit(lines: &[String], room: usize) -> String {
    let mut each = room;
    while each > LEAST_MESSAGE && lines.iter().map(|line| line.len().min(each) + 1).sum::<usize>() > room {
        each = each / 4 * 3;
    }
    shorten(&lines.iter().map(|line| shorten(line, each)).collect::<Vec<_>>().join("\n"), room)
}

/// The start and the end of `text`, in about `most` bytes.
fn shorten(text: &str, most: usize) -> String {
    const GAP: &str = " […] ";
    if text.len() <= most {
        return text.into();
    }
    let half = most.saturating_sub(GAP.len()) / 2;
    [&text[..text.floor_char_boundary(half)], GAP, &text[text.ceil_char_boundary(text.len() - half)..]].concat()
}
