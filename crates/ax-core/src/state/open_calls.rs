//! Model calls whose start is logged and whose result is not, and what they are charged if the result never comes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::bill::Bill;
use crate::catalog::Catalog;
use crate::event::ConversationEvent::{
    CallFailed, Compacted, ContextExceeded, ContextReduced, ModelCalled, ModelCutOff, ModelReplied, TurnEnded,
};
use crate::event::JobEvent::Ended;
use crate::event::TaskEvent::{ModelAnswered, ModelRequested};
use crate::event::{Entry, Event};
use crate::id::Seq;
use crate::model::{ModelName, Usage};
use crate::replay::{ModelAnswer, Piece};
use crate::state::State;

/// Most text has more bytes per token, so estimates err on the high side.
const BYTES_PER_TOKEN: u64 = 3;
/// A request whose body is not in the log had at least this many bytes.
const UNLOGGED_BYTES: usize = 8 << 20;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct OpenCalls {
    /// A Task's calls by the seq of their intent, each with its model and the bytes of its request.
    proxied: BTreeMap<Seq, (String, usize)>,
    /// Whether a conversation's call is open. It makes one at a time.
    planner: bool,
}

impl OpenCalls {
    pub(crate) fn apply(&mut self, entry: &Entry) {
        match &entry.event {
            Event::Task(ModelRequested { request, body }) if !request.model.is_empty() => {
                let length = |piece: &Piece| match piece {
                    Piece::Same { length, .. } => *length,
                    Piece::New(data) => data.bytes().len(),
                };
                let bytes = body.iter().map(length).reduce(usize::saturating_add).unwrap_or(UNLOGGED_BYTES);
                self.proxied.insert(entry.seq, (request.model.clone(), bytes));
            }
            Event::Task(ModelAnswered(answer)) => drop(self.proxied.remove(&answer.request)),
            Event::Conversation(ModelCalled) => self.planner = true,
            Event::Conversation(
                ModelReplied { .. }
                | Compacted { .. }
                | ModelCutOff { .. }
                | CallFailed { .. }
                | ContextReduced { .. }
                | ContextExceeded { .. },
            ) => self.planner = false,
            // Any open call was charged before one of these events, or belongs to the source run.
            Event::Interrupted
            | Event::Job(Ended(_))
            | Event::Conversation(TurnEnded(_))
            | Event::Forked(_)
            | Event::Imported => {
                *self = Self::default();
            }
            _ => {}
        }
    }
}

impl State {
    pub fn has_open_calls(&self) -> bool {
        let planner = || self.conversation()?.latest_turn()?.agent.settings();
        (self.open_calls.planner && planner().is_some())
            || (!self.open_calls.proxied.is_empty() && self.model.is_some())
    }

    /// The event that charges one open call for its estimated prompt, when nothing else is known about the call.
    pub fn lost_call(&self, catalog: &Catalog, now: Timestamp) -> Option<Event> {
        let (Some((request, (name, bytes))), Some(settings)) = (self.open_calls.proxied.first_key_value(), &self.model)
        else {
            return self.planner_cut_off(Bill::default(), 0, catalog, now);
        };
        let usage = Usage { prompt_tokens: (*bytes as u64).div_ceil(BYTES_PER_TOKEN), completion_tokens: 0 };
        let model = ModelName { name: name.clone(), ..settings.model.clone() };
        let chosen = settings.prices().filter(|_| model == settings.model).cloned();
        Some(Event::Task(ModelAnswered(Box::new(ModelAnswer {
            request: *request,
            usage,
            estimated: true,
            cost_usd: chosen.or_else(|| catalog.facts(&model, now).prices).map(|prices| prices.cost(usage)),
            error: "the server stopped before the answer did".into(),
            ..ModelAnswer::default()
        }))))
    }

    /// The event that charges a conversation's open call, if it has one. `bill` is what the provider has reported, and
    /// `written` the bytes of the reply that have arrived.
    pub fn planner_cut_off(&self, mut bill: Bill, written: u64, catalog: &Catalog, now: Timestamp) -> Option<Event> {
        let conversation = self.conversation()?;
        let settings = conversation.latest_turn()?.agent.settings().filter(|_| self.open_calls.planner)?;
        let prompt_tokens = if bill.usage().prompt_tokens == 0 { conversation.prompt_tokens() } else { 0 };
        bill.raise_to(Usage { prompt_tokens, completion_tokens: written.div_ceil(BYTES_PER_TOKEN) });
        let cost_usd = settings.prices().map(|prices| catalog.cost(&settings.model, prices, &bill, now));
        Some(Event::Conversation(ModelCutOff { usage: bill.usage(), cost_usd }))
    }
}
