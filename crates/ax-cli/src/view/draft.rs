//! Reconciles the tokens that were shown as they streamed with later attempts, and with the reply that was logged.

/// The text to print next.
#[derive(Debug, PartialEq)]
pub(super) enum Addition {
    /// Text that continues what was shown.
    More(String),
    /// The reply from its start, because it differs from what was shown.
    Restart(String),
}

#[derive(Default)]
pub(super) struct Draft {
    shown: String,
    /// How many bytes of `shown` the current attempt has produced.
    produced: usize,
}

impl Draft {
    pub(super) fn start_attempt(&mut self) {
        self.produced = 0;
    }

    pub(super) fn push(&mut self, piece: &str) -> Addition {
        let ahead = &self.shown[self.produced..];
        if ahead.starts_with(piece) {
            self.produced += piece.len();
            return Addition::More(String::new());
        }
        let more = piece.strip_prefix(ahead);
        self.shown.replace_range(self.produced.., piece);
        self.produced = self.shown.len();
        more.map_or_else(|| Addition::Restart(self.shown.clone()), |more| Addition::More(more.into()))
    }

    pub(super) fn finish(&mut self, whole: &str) -> Addition {
        let Self { shown, .. } = std::mem::take(self);
        whole.strip_prefix(&shown).map_or_else(|| Addition::Restart(whole.into()), |more| Addition::More(more.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::Addition::{More, Restart};
    use super::*;

    #[test]
    fn a_reply_adds_only_what_did_not_stream() {
        let mut draft = Draft::default();
        assert_eq!(draft.push("one "), More("one ".into()));
        assert_eq!(draft.finish("one two"), More("two".into()));
        assert_eq!(draft.finish("next"), More("next".into()));
    }

    #[test]
    fn a_retry_that_says_the_same_repeats_nothing() {
        let mut draft = Draft::default();
        draft.push("one tw");
        draft.start_attempt();
        assert_eq!(draft.push("one "), More(String::new()));
        assert_eq!(draft.push("two"), More("o".into()));
        assert_eq!(draft.finish("one two"), More(String::new()));
    }

    #[test]
    fn a_retry_that_differs_is_shown_from_its_start() {
        let mut draft = Draft::default();
        draft.push("one two");
        draft.start_attempt();
        draft.push("one ");
        assert_eq!(draft.push("six"), Restart("one six".into()));
        assert_eq!(draft.finish("one"), Restart("one".into()));
    }
}
