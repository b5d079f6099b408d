//! All that was said in a conversation, and who may see which part.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::message::{Content, Message, USER};

/// A history from a saved state may lack its oldest messages. The methods that return all messages need a whole state.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct History {
    /// The messages from the position `first` on.
    items: Vec<Item>,
    first: usize,
    /// The earlier messages that were kept, by position.
    pinned: BTreeMap<usize, Item>,
    /// Where the inputs of the latest turn are.
    inputs: Range<usize>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Item {
    message: Message,
    /// The only agent that sees an `internal_only` message.
    owner: Option<String>,
}

impl History {
    pub(super) fn extend(&mut self, messages: &[Message], agent: &str) {
        let item =
            |message: &Message| Item { message: message.clone(), owner: message.internal_only.then(|| agent.into()) };
        self.items.extend(messages.iter().map(item));
    }

    pub(super) fn start_turn(&mut self, inputs: &[Message], agent: &str) {
        self.inputs = self.len()..self.len() + inputs.len();
        self.extend(inputs, agent);
    }

    /// How many inputs the latest turn has, and how many messages `agent` sees after them.
    pub fn latest_turn(&self, agent: &str) -> (usize, usize) {
        let later = self.items[self.inputs.end - self.first..]
            .iter()
            .filter(|item| item.owner.as_ref().is_none_or(|owner| owner == agent));
        (self.inputs.len(), later.count())
    }

    pub(super) fn push(&mut self, message: Message) {
        self.items.push(Item { message, owner: None });
    }

    pub(super) fn len(&self) -> usize {
        self.first + self.items.len()
    }

    /// Forgets the messages before `from`, except the `pinned` ones. Returns whether there were any.
    pub(super) fn abridge(&mut self, from: usize, pinned: Range<usize>) -> bool {
        let count = from.min(self.len()).saturating_sub(self.first);
        self.pinned.extend((self.first..).zip(self.items.drain(..count)).filter(|(at, _)| pinned.contains(at)));
        self.pinned.retain(|at, _| pinned.contains(at));
        self.first += count;
        count > 0
    }

    /// Whether it has the messages from `from` on, and the `pinned` ones.
    pub(super) fn has(&self, from: usize, mut pinned: Range<usize>) -> bool {
        from >= self.first && pinned.all(|at| self.get(at).is_some())
    }

    pub(super) fn latest_turn_start(&self) -> usize {
        self.inputs.start
    }

    fn get(&self, position: usize) -> Option<&Item> {
        position.checked_sub(self.first).map_or_else(|| self.pinned.get(&position), |index| self.items.get(index))
    }

    fn all(&self) -> impl Iterator<Item = &Item> {
        assert_eq!(self.first, 0, "all messages were asked of an abridged history");
        self.items.iter()
    }

    /// The message at a position, unless it is private to an agent.
    pub(super) fn public(&self, position: usize) -> Option<&Message> {
        self.get(position).filter(|item| item.owner.is_none()).map(|item| &item.message)
    }

    pub fn seen_by(&self, agent: &str) -> Vec<Message> {
        self.select(|owner| owner.is_none_or(|owner| owner == agent))
    }

    /// The `internal_only` messages of `agent`.
    pub fn private_to(&self, agent: &str) -> Vec<Message> {
        self.select(|owner| owner == Some(agent))
    }

    fn select(&self, by_owner: impl Fn(Option<&str>) -> bool) -> Vec<Message> {
        self.all().filter(|item| by_owner(item.owner.as_deref())).map(|item| item.message.clone()).collect()
    }

    /// `prompt` after a summary of this history, in the layout that agents written for AX expect from its planner.
    pub fn briefing(&self, prompt: &str) -> Message {
        let lines = self.all().filter(|item| item.owner.is_none()).filter_map(|item| match &item.message.content {
            Content::Text { text } => Some(format!("{}: {text}\n", item.message.role)),
            _ => None,
        });
        Message::text(USER, format!("History Summary:\n{}\n\nPrompt:\n{prompt}", lines.collect::<String>()))
    }
}
