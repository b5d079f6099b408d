//! What the gateway decided, as the log has it, and the counting that keeps a flood of decisions out of the log.

use std::collections::BTreeMap;
use std::mem;

use serde::{Deserialize, Serialize};

use super::policy::Attempt;
use crate::message::is_default;

const MAX_PATH_CHARS: usize = 200;
/// How many different decisions a [`Tally`] keeps whole, and how many more it keeps by host and port.
const DETAILED: usize = 100;
const BY_HOST: usize = 50;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Allowed,
    Denied,
    /// It was allowed, and the host could not be reached.
    Failed,
    /// It was open when the rules changed, and they no longer allow it.
    Closed,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Decision {
    pub verdict: Verdict,
    /// `*`, with port 0, stands for the hosts that a flood left no room to list.
    pub host: String,
    pub port: u16,
    #[serde(default, skip_serializing_if = "is_default")]
    pub method: String,
    /// Without the query, which often holds tokens.
    #[serde(default, skip_serializing_if = "is_default")]
    pub path: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: String,
}

impl Decision {
    pub fn new(verdict: Verdict, attempt: &Attempt, reason: impl Into<String>) -> Self {
        let (method, path) = attempt.request.clone().unwrap_or_default();
        let cut = |text: String| text.chars().take(MAX_PATH_CHARS).collect();
        let (host, port) = (attempt.target.host.to_string(), attempt.target.port);
        Self { verdict, host, port, method: cut(method), path: cut(path), reason: reason.into() }
    }
}

impl std::fmt::Display for Decision {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { verdict, host, port, method, path, reason } = self;
        let verb = match verdict {
            Verdict::Allowed => "allowed",
            Verdict::Denied => "denied",
            Verdict::Failed => "could not reach",
            Verdict::Closed => "closed",
        };
        let space = if method.is_empty() { "" } else { " " };
        let colon = if reason.is_empty() { "" } else { ": " };
        write!(f, "{verb} {method}{space}{host}:{port}{path}{colon}{reason}")
    }
}

/// Limits how many decisions are logged. It passes on the first of each distinct decision and counts the repeats. After
/// many distinct ones it drops the method and path from new ones, and then the host, so the number of events between
/// two drains is bounded.
#[derive(Debug, Default)]
pub struct Tally {
    repeats: BTreeMap<Decision, u64>,
}

impl Tally {
    /// Returns what to log now. The first decision with each verdict is never held back.
    pub fn note(&mut self, mut decision: Decision) -> Option<Decision> {
        if self.repeats.len() >= DETAILED && !self.repeats.contains_key(&decision) {
            if !decision.method.is_empty() {
                (decision.method, decision.path, decision.reason) = Default::default();
            }
            if self.repeats.len() >= DETAILED + BY_HOST && !self.repeats.contains_key(&decision) {
                (decision.host, decision.port, decision.reason) = ("*".into(), 0, String::new());
            }
        }
        let repeats = self.repeats.entry(decision.clone()).and_modify(|repeats| *repeats += 1).or_default();
        (*repeats == 0).then_some(decision)
    }

    /// Returns the decisions that were held back, with their counts, and starts afresh.
    pub fn drain(&mut self) -> Vec<(Decision, u64)> {
        mem::take(&mut self.repeats).into_iter().filter(|(_, repeats)| *repeats > 0).collect()
    }
}
