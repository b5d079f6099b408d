//! Signs a thinking block together with what came before it, and checks that when the block comes back.

use serde_json::{Value, json};

use crate::Provider;
use crate::wire::{Rejection, require, signature};

const LENGTH: usize = 16;
const UNBOUND: &str = "Invalid `signature` in `thinking` block. The block is bound to a different conversation.";

/// A digest of a conversation up to some point.
#[derive(Default)]
pub(super) struct Prefix {
    /// The digest of the system prompt, the tools and all blocks other than thinking.
    digest: String,
    /// The digest of the latest thinking block. A client may leave out thinking at the start of a history, but not
    /// between two other thinking blocks.
    last_thought: Option<String>,
}

impl Prefix {
    pub(super) fn new(body: &Value) -> Self {
        let mut prefix = Self::default();
        for field in ["system", "tools"] {
            blocks(&body[field]).iter().for_each(|block| prefix.push(block));
        }
        prefix
    }

    pub(super) fn push(&mut self, block: &Value) {
        let mut block = block.clone();
        if let Some(fields) = block.as_object_mut() {
            fields.remove("cache_control");
        }
        block.sort_all_objects();
        self.digest = sign(&format!("{}{block}", self.digest));
    }

    pub(super) fn sign_thought(&mut self, text: &str) -> String {
        let own = sign(text);
        let before = self.last_thought.replace(own.clone()).unwrap_or_default();
        [own, sign(&self.digest), sign(&before)].concat()
    }

    pub(super) fn check_thought(&mut self, model: &str, text: &str, given: &str) -> Result<(), Rejection> {
        let checked = LENGTH * if self.last_thought.is_some() { 3 } else { 2 };
        let expected = self.sign_thought(text);
        let agree = |length: usize| given.len() == expected.len() && given.get(..length) == expected.get(..length);
        require(agree(LENGTH), "Invalid `signature` in `thinking` block")?;
        let is_older = model.contains("-4-") || ["claude-opus-5", "claude-sonnet-5", "claude-fable-5"].contains(&model);
        require(is_older || agree(checked), UNBOUND)
    }
}

fn sign(text: &str) -> String {
    signature(Provider::Anthropic, text)
}

/// Returns the blocks of `content`. A string is short for one text block.
pub(super) fn blocks(content: &Value) -> Vec<Value> {
    match content {
        Value::String(text) => vec![json!({"type": "text", "text": text})],
        other => other.as_array().cloned().unwrap_or_default(),
    }
}
