//! Masks a key in what a server sends back.

use std::mem;

use serde_json::Value;

const MASK: &str = "[redacted]";

pub(crate) fn text(text: &str, key: &str) -> String {
    text.replace(key, MASK)
}

pub(super) fn all<'a>(words: &str, secrets: impl Iterator<Item = &'a str>) -> String {
    secrets.fold(words.into(), |words, secret| text(&words, secret))
}

pub(crate) fn json(value: Value, key: &str) -> Value {
    match value {
        Value::String(string) => text(&string, key).into(),
        Value::Array(items) => items.into_iter().map(|item| json(item, key)).collect(),
        Value::Object(fields) => fields.into_iter().map(|(name, item)| (text(&name, key), json(item, key))).collect(),
        other => other,
    }
}

/// Redacts a text that arrives in pieces, which may split the key anywhere.
pub(super) struct Filter<'a> {
    key: &'a str,
    /// The tail of the input that may be the start of the key.
    held: String,
}

impl<'a> Filter<'a> {
    pub(super) fn new(key: &'a str) -> Self {
        Self { key, held: String::new() }
    }

    /// Takes the next piece, and returns the masked text that is safe to pass on.
    pub(super) fn push(&mut self, piece: &str) -> String {
        let key = self.key;
        let mut ready = self.flush() + piece;
        let after_last_key = ready.match_indices(key).last().map_or(0, |(start, _)| start + key.len());
        let mut starts = after_last_key.max(ready.len().saturating_sub(key.len()))..ready.len();
        if let Some(start) = starts.find(|&start| ready.get(start..).is_some_and(|tail| key.starts_with(tail))) {
            self.held = ready.split_off(start);
        }
        text(&ready, self.key)
    }

    /// Returns the text that was held back. Call this at the end of the input.
    pub(super) fn flush(&mut self) -> String {
        mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn pieces_are_redacted_as_the_whole_text_is(
            key in "[aé]{1,4}",
            pieces in prop::collection::vec("[aéb]{0,5}", 0..10),
        ) {
            let mut filter = Filter::new(&key);
            let streamed: String = pieces.iter().map(|piece| filter.push(piece)).collect();
            prop_assert_eq!(streamed + &filter.flush(), pieces.concat().replace(&key, MASK));
        }
    }
}
