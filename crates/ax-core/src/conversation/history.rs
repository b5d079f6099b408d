//! All that was said in a conversation, and who may see which part.

use crate::message::{Content, Message, USER};

#[derive(Debug, Clone, Default)]
pub struct History(
    Vec<Item>,
    /// Where the inputs of the latest turn are.
    std::ops::Range<usize>,
);

#[derive(Debug, Clone)]
struct Item {
    message: Message,
    /// The only agent that sees an `internal_only` message.
    owner: Option<String>,
}

impl History {
    pub(super) fn extend(&mut self, messages: &[Message], agent: &str) {
        let item =
            |message: &Message| Item { message: message.clone(), owner: message.internal_only.then(|| agent.into()) };
        self.0.extend(messages.iter().map(item));
    }

    pub(super) fn start_turn(&mut self, inputs: &[Message], agent: &str) {
        self.1 = self.0.len()..self.0.len() + inputs.len();
        self.extend(inputs, agent);
    }

    /// How many inputs the latest turn has, and how many messages `agent` sees after them.
    pub fn latest_turn(&self, agent: &str) -> (usize, usize) {
        let later = self.0[self.1.end..].iter().filter(|item| item.owner.as_ref().is_none_or(|owner| owner == agent));
        (self.1.len(), later.count())
    }

    pub(super) fn push(&mut self, message: Message) {
        self.0.push(Item { message, owner: None });
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// The message at a position, unless it is private to an agent.
    pub(super) fn public(&self, position: usize) -> Option<&Message> {
        self.0.get(position).filter(|item| item.owner.is_none()).map(|item| &item.message)
    }

    pub fn seen_by(&self, agent: &str) -> Vec<Message> {
        self.select(|owner| owner.is_none_or(|owner| owner == agent))
    }

    /// The `internal_only` messages of `agent`.
    pub fn private_to(&self, agent: &str) -> Vec<Message> {
        self.select(|owner| owner == Some(agent))
    }

    fn select(&self, by_owner: impl Fn(Option<&str>) -> bool) -> Vec<Message> {
        self.0.iter().filter(|item| by_owner(item.owner.as_deref())).map(|item| item.message.clone()).collect()
    }

    /// `prompt` after a summary of this history, in the layout that agents written for AX expect from its planner.
    pub fn briefing(&self, prompt: &str) -> Message {
        let lines = self.0.iter().filter(|item| item.owner.is_none()).filter_map(|item| match &item.message.content {
            Content::Text { text } => Some(format!("{}: {text}\n", item.message.role)),
            _ => None,
        });
        Message::text(USER, format!("History Summary:\n{}\n\nPrompt:\n{prompt}", lines.collect::<String>()))
    }
}
