//! What a model's tokens cost.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::bill::{Bill, Pass};
use crate::message::is_default;
use crate::model::Usage;

/// The ways of serving a call that change its price: faster, slower, or only within the United States.
pub const TIERS: [&str; 4] = ["fast", "ultrafast", "flex", "us"];

/// In US dollars for a million tokens.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Prices {
    pub input_per_million: f64,
    pub output_per_million: f64,
    /// The input price if not set.
    #[serde(skip_serializing_if = "is_default")]
    pub cache_read_per_million: Option<f64>,
    /// The input price if not set.
    #[serde(skip_serializing_if = "is_default")]
    pub cache_write_per_million: Option<f64>,
    /// For a cache entry that is kept for an hour or more. The price of other cache writes if not set.
    #[serde(skip_serializing_if = "is_default")]
    pub long_cache_write_per_million: Option<f64>,
    /// The fee for one search of the web by the provider's own tool.
    #[serde(skip_serializing_if = "is_default")]
    pub per_search: f64,
    #[serde(skip_serializing_if = "is_default")]
    pub long_prompt: Option<LongPrompt>,
    /// What each of the [`TIERS`] multiplies the cost by.
    #[serde(skip_serializing_if = "is_default")]
    pub tier_factors: BTreeMap<String, f64>,
}

/// The prices that a Model gives, which may be only some of them. The fields are those of [`Prices`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GivenPrices {
    #[serde(skip_serializing_if = "is_default")]
    pub input_per_million: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub output_per_million: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub cache_read_per_million: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub cache_write_per_million: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub long_cache_write_per_million: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub per_search: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub long_prompt: Option<LongPrompt>,
    #[serde(skip_serializing_if = "is_default")]
    pub tier_factors: BTreeMap<String, f64>,
}

impl GivenPrices {
    /// Returns the full prices. If both an input and an output price are given, `listed` is ignored. Otherwise the
    /// given prices amend `listed`, and without `listed` the model has no prices.
    pub fn complete(&self, listed: Option<&Prices>) -> Option<Prices> {
        let stands_alone = self.input_per_million.is_some() && self.output_per_million.is_some();
        Some(self.over(if stands_alone { Prices::default() } else { listed?.clone() }))
    }

    pub fn is_valid(&self) -> bool {
        self.over(Prices::default()).is_valid()
    }

    fn over(&self, base: Prices) -> Prices {
        Prices {
            input_per_million: self.input_per_million.unwrap_or(base.input_per_million),
            output_per_million: self.output_per_million.unwrap_or(base.output_per_million),
            cache_read_per_million: self.cache_read_per_million.or(base.cache_read_per_million),
            cache_write_per_million: self.cache_write_per_million.or(base.cache_write_per_million),
            long_cache_write_per_million: self.long_cache_write_per_million.or(base.long_cache_write_per_million),
            per_search: self.per_search.unwrap_or(base.per_search),
            long_prompt: self.long_prompt.or(base.long_prompt),
            tier_factors: base.tier_factors.into_iter().chain(self.tier_factors.clone()).collect(),
        }
    }
}

/// A surcharge on the whole of a call whose prompt has more than `above_tokens`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LongPrompt {
    pub above_tokens: u64,
    pub input_factor: f64,
    pub output_factor: f64,
}

impl Default for LongPrompt {
    fn default() -> Self {
        Self { above_tokens: 0, input_factor: 1.0, output_factor: 1.0 }
    }
}

impl Prices {
    /// The cost of a call in the standard tier that used no cache.
    pub fn cost(&self, usage: Usage) -> f64 {
        self.cost_of(&usage.into(), |_| None)
    }

    /// `prices_of` is asked about any other model that the provider ran within the call.
    pub fn cost_of(&self, bill: &Bill, prices_of: impl Fn(&str) -> Option<Self>) -> f64 {
        let cost = |pass: &Pass| {
            let other = pass.model.as_deref().and_then(&prices_of);
            let prices = other.as_ref().unwrap_or(self);
            let factor: f64 = bill.tiers.iter().filter_map(|tier| prices.tier_factors.get(tier)).product();
            prices.cost_of_pass(pass) * factor
        };
        rounded(bill.passes.iter().map(cost).fold(bill.searches as f64 * self.per_search, |sum, cost| sum + cost))
    }

    fn cost_of_pass(&self, pass: &Pass) -> f64 {
        let Usage { prompt_tokens, completion_tokens } = pass.usage;
        let read = pass.cache_read.min(prompt_tokens);
        let written = pass.cache_write.min(prompt_tokens - read);
        let written_for_long = pass.long_cache_write.min(written);
        let write_price = self.cache_write_per_million.unwrap_or(self.input_per_million);
        let input = (prompt_tokens - read - written) as f64 * self.input_per_million
            + read as f64 * self.cache_read_per_million.unwrap_or(self.input_per_million)
            + (written - written_for_long) as f64 * write_price
            + written_for_long as f64 * self.long_cache_write_per_million.unwrap_or(write_price);
        let output = completion_tokens as f64 * self.output_per_million;
        let long = self.long_prompt.filter(|long| prompt_tokens > long.above_tokens).unwrap_or_default();
        (input * long.input_factor + output * long.output_factor) / 1e6
    }

    /// Whether every price and factor is a number of zero or more.
    pub fn is_valid(&self) -> bool {
        let cache = [self.cache_read_per_million, self.cache_write_per_million, self.long_cache_write_per_million];
        let long = self.long_prompt.unwrap_or_default();
        [self.input_per_million, self.output_per_million, self.per_search, long.input_factor, long.output_factor]
            .into_iter()
            .chain(cache.into_iter().flatten())
            .chain(self.tier_factors.values().copied())
            .all(|number| number.is_finite() && number >= 0.0)
    }
}

/// Keeps sums of decimal prices decimal, so that ten calls at 0.1 use up a budget of 1.
pub(crate) fn rounded(dollars: f64) -> f64 {
    (dollars * 1e10).round() / 1e10
}
