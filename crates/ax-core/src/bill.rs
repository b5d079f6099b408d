//! What a model call used, read from the provider's answer in enough detail to price it.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

use crate::model::Usage;

/// Where each API reports a count, within its usage object. The fields of one inner list add up.
type Places = &'static [&'static [&'static str]];

const PROMPT: Places = &[
    &["/prompt_tokens"],
    // Anthropic's `input_tokens` leaves out what is cached. The Responses API has only that field, and includes it.
    &["/input_tokens", "/cache_creation_input_tokens", "/cache_read_input_tokens"],
    &["/promptTokenCount", "/toolUsePromptTokenCount"],
    &["/total_input_tokens", "/total_tool_use_tokens"],
];
const COMPLETION: Places = &[
    &["/completion_tokens"],
    &["/output_tokens"],
    &["/candidatesTokenCount", "/thoughtsTokenCount"],
    &["/total_output_tokens", "/total_thought_tokens"],
];
const CACHE_READ: Places = &[
    &["/prompt_tokens_details/cached_tokens"],
    &["/prompt_cache_hit_tokens"],
    &["/input_tokens_details/cached_tokens"],
    &["/cache_read_input_tokens"],
    &["/cachedContentTokenCount"],
    &["/total_cached_tokens"],
];
const CACHE_WRITE: Places = &[
    &["/prompt_tokens_details/cache_write_tokens"],
    &["/input_tokens_details/cache_write_tokens"],
    &["/cache_creation_input_tokens"],
];
const LONG_CACHE_WRITE: Places = &[
    &["/cache_creation/ephemeral_1h_input_tokens"],
    &["/input_tokens_details/cache_write_tokens_details/ttl_12h_tokens"],
];
const TIER_FIELDS: [&str; 4] = ["service_tier", "serviceTier", "speed", "inference_geo"];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Bill {
    /// There is usually one pass. Anthropic reports several if it ran a model more than once to answer.
    pub passes: Vec<Pass>,
    /// How the provider says that it served the call. See [`crate::price::TIERS`].
    pub tiers: Vec<String>,
    /// Searches of the web that the provider made, which have a fee of their own.
    pub searches: u64,
    /// The model that the answer names, which may be a fallback for the one that was called.
    pub answered_by: Option<String>,
}

/// One run of a model.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pass {
    /// The model, if the provider names it. It may differ from the model that was called.
    pub model: Option<String>,
    pub usage: Usage,
    /// `cache_read` and `cache_write` are both included in the prompt's tokens.
    pub cache_read: u64,
    pub cache_write: u64,
    /// The part of `cache_write` that is kept for an hour or more.
    pub long_cache_write: u64,
}

impl Bill {
    pub fn usage(&self) -> Usage {
        let mut total = Usage::default();
        self.passes.iter().for_each(|pass| total += pass.usage);
        total
    }

    /// Raises the usage to at least `least`, for a call whose provider did not report all that it used.
    pub fn raise_to(&mut self, least: Usage) {
        let known = self.usage();
        let missing = Usage {
            prompt_tokens: least.prompt_tokens.saturating_sub(known.prompt_tokens),
            completion_tokens: least.completion_tokens.saturating_sub(known.completion_tokens),
        };
        match self.passes.last_mut() {
            Some(pass) => pass.usage += missing,
            None => *self = missing.into(),
        }
    }
}

impl From<Usage> for Bill {
    fn from(usage: Usage) -> Self {
        Self { passes: vec![Pass { usage, ..Pass::default() }], ..Self::default() }
    }
}

/// Gathers a [`Bill`] from an answer, or from the events of a stream, of any provider.
#[derive(Debug, Clone, Default)]
pub struct Meter {
    counts: Counts,
    iterations: Vec<Pass>,
    tiers: BTreeMap<&'static str, String>,
    searches: u64,
    answered_by: Option<String>,
}

impl Meter {
    pub fn note(&mut self, event: &Value) {
        for holder in [event, &event["message"], &event["response"], &event["interaction"]] {
            self.note_tiers(holder);
            if let Some(model) = holder["model"].as_str().filter(|model| self.answered_by.as_deref() != Some(*model)) {
                self.answered_by = Some(model.into());
            }
            self.searches = self.searches.max(searches(holder));
            for usage in [&holder["usage"], &holder["usageMetadata"]].into_iter().filter(|usage| usage.is_object()) {
                self.note_tiers(usage);
                self.counts.note(usage);
                if let Some(iterations) = usage["iterations"].as_array().filter(|list| !list.is_empty()) {
                    self.iterations = iterations.iter().map(iteration).collect();
                }
            }
        }
    }

    fn note_tiers(&mut self, holder: &Value) {
        for field in TIER_FIELDS {
            if let Some(tier) = holder[field].as_str().map(str::to_ascii_lowercase) {
                // Anthropic's priority tier is paid for by contract. For the others, it is a name of the fast tier.
                let is_fast = tier == "priority" && holder.get("input_tokens").is_none();
                self.tiers.insert(field, if is_fast { "fast".into() } else { tier });
            }
        }
    }

    /// Whether the provider has counted the prompt.
    pub fn has_prompt(&self) -> bool {
        self.counts.sum(PROMPT).is_some()
    }

    pub fn bill(&self) -> Bill {
        // The totals leave out compactions and other models' work, while the iterations list everything.
        let passes = if self.iterations.is_empty() { vec![self.counts.pass()] } else { self.iterations.clone() };
        Bill {
            passes,
            tiers: self.tiers.values().cloned().collect(),
            searches: self.searches,
            answered_by: self.answered_by.clone(),
        }
    }
}

/// Each API reports its searches so far in a place of its own.
fn searches(holder: &Value) -> u64 {
    fn list(value: &Value) -> impl Iterator<Item = &Value> {
        value.as_array().into_iter().flatten()
    }
    let usage = &holder["usage"];
    let calls =
        list(&holder["output"]).filter(|item| item["type"] == "web_search_call" && item["action"]["type"] == "search");
    let queries = list(&holder["candidates"][0]["groundingMetadata"]["webSearchQueries"]);
    let groundings = list(&usage["grounding_tool_count"]).filter(|tool| tool["type"] == "google_search");
    let counts = groundings.map(|tool| &tool["count"]).chain([&usage["server_tool_use"]["web_search_requests"]]);
    counts.filter_map(Value::as_u64).fold((calls.count() + queries.count()) as u64, u64::saturating_add)
}

fn iteration(usage: &Value) -> Pass {
    let mut counts = Counts::default();
    counts.note(usage);
    Pass { model: usage["model"].as_str().map(Into::into), ..counts.pass() }
}

#[derive(Debug, Clone, Default)]
struct Counts(HashMap<&'static str, u64>);

impl Counts {
    /// Counts are running totals, and an event may leave any of them out.
    fn note(&mut self, usage: &Value) {
        for place in [PROMPT, COMPLETION, CACHE_READ, CACHE_WRITE, LONG_CACHE_WRITE].into_iter().flatten() {
            for field in *place {
                if let Some(count) = usage.pointer(field).and_then(Value::as_u64) {
                    let known = self.0.entry(field).or_default();
                    *known = count.max(*known);
                }
            }
        }
    }

    fn sum(&self, places: Places) -> Option<u64> {
        let sum = |fields: &&[&str]| {
            fields.iter().filter_map(|field| self.0.get(*field).copied()).reduce(u64::saturating_add)
        };
        places.iter().filter_map(sum).max()
    }

    fn pass(&self) -> Pass {
        let count = |places| self.sum(places).unwrap_or_default();
        Pass {
            model: None,
            usage: Usage { prompt_tokens: count(PROMPT), completion_tokens: count(COMPLETION) },
            cache_read: count(CACHE_READ),
            cache_write: count(CACHE_WRITE),
            long_cache_write: count(LONG_CACHE_WRITE),
        }
    }
}
