//! What runs spend on models, and whether the next call may start.

mod sharing;

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

pub use self::sharing::{Balance, BudgetHolder};
use crate::id::ParseError;
use crate::message::is_default;
use crate::model::Usage;
use crate::price::{Prices, rounded};
use crate::spec::Budget;

/// The length of an answer whose request sets no limit: the most that today's models write.
pub const LONGEST_ANSWER: u64 = 128_000;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spend {
    #[serde(flatten)]
    pub usage: Usage,
    pub model_calls: u64,
    /// The cost of those calls that had a price.
    #[serde(rename = "costUSD", default, skip_serializing_if = "is_default")]
    pub cost_usd: Option<f64>,
    /// Some calls used tokens and had no price, so the cost is too low.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cost_is_partial: bool,
}

impl Spend {
    pub fn of_call(usage: Usage, prices: Option<&Prices>) -> Self {
        Self { usage, model_calls: 1, cost_usd: prices.map(|prices| prices.cost(usage)), cost_is_partial: false }
    }

    /// Adds up `spends`. Returns None if there are none.
    pub fn sum(spends: impl IntoIterator<Item = Self>) -> Option<Self> {
        spends.into_iter().reduce(|mut sum, more| {
            sum += more;
            sum
        })
    }

    /// What was spent after `earlier`, which is part of this.
    #[must_use]
    pub fn since(self, earlier: Self) -> Self {
        let usage = Usage {
            prompt_tokens: self.usage.prompt_tokens.saturating_sub(earlier.usage.prompt_tokens),
            completion_tokens: self.usage.completion_tokens.saturating_sub(earlier.usage.completion_tokens),
        };
        let cost = self.cost_usd.map(|cost| rounded(cost - earlier.cost_usd.unwrap_or_default()).max(0.0));
        Self {
            usage,
            model_calls: self.model_calls.saturating_sub(earlier.model_calls),
            cost_usd: cost.filter(|cost| *cost > 0.0 || usage != Usage::default()),
            cost_is_partial: self.cost_is_partial && !earlier.cost_is_partial,
        }
    }

    pub fn tokens(&self) -> u64 {
        self.usage.prompt_tokens.saturating_add(self.usage.completion_tokens)
    }
}

impl AddAssign for Spend {
    fn add_assign(&mut self, other: Self) {
        let lacks_price = |spend: &Self| spend.cost_is_partial || (spend.cost_usd.is_none() && spend.tokens() > 0);
        self.cost_is_partial = self.cost_usd.or(other.cost_usd).is_some() && (lacks_price(self) || lacks_price(&other));
        self.usage += other.usage;
        self.model_calls = self.model_calls.saturating_add(other.model_calls);
        self.cost_usd = self.cost_usd.into_iter().chain(other.cost_usd).reduce(|one, other| rounded(one + other));
    }
}

impl Budget {
    /// Describes the limit that `spend` has reached, if it has reached one.
    pub fn exhausted_by(&self, spend: Spend) -> Option<String> {
        let count = |key, used, limit: Option<u64>| {
            limit.filter(|limit| used >= *limit).map(|limit| format!("{used} used of {key}={limit}"))
        };
        let cost = spend.cost_usd.unwrap_or_default();
        count("modelCalls", spend.model_calls, self.model_calls)
            .or_else(|| count("tokens", spend.tokens(), self.tokens))
            .or_else(|| {
                self.cost_usd.filter(|limit| cost >= *limit).map(|limit| format!("{cost} used of costUSD={limit}"))
            })
    }

    /// Reads one `KEY=VALUE`.
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        let wrong = |what: &str| ParseError(format!("{text:?} is not a budget: {what}"));
        let (key, value) = text.split_once('=').ok_or_else(|| wrong("write it as KEY=VALUE, such as tokens=200000"))?;
        let count = || {
            value.parse().ok().filter(|count: &u64| *count > 0).ok_or_else(|| wrong("give a whole number above zero"))
        };
        let mut budget = Self::default();
        match key {
            "tokens" => budget.tokens = Some(count()?),
            "modelCalls" => budget.model_calls = Some(count()?),
            "costUSD" => {
                let cost = value.parse().ok().filter(|cost: &f64| cost.is_finite() && *cost > 0.0);
                budget.cost_usd = Some(cost.ok_or_else(|| wrong("give a number of US dollars above zero"))?);
            }
            "timeout" => budget.timeout = Some(value.parse()?),
            _ => return Err(wrong("the keys are tokens, modelCalls, costUSD and timeout")),
        }
        Ok(budget)
    }

    /// This budget, with the limits that `change` sets in place of its own.
    #[must_use]
    pub fn changed(self, change: &Self) -> Self {
        Self {
            tokens: change.tokens.or(self.tokens),
            model_calls: change.model_calls.or(self.model_calls),
            cost_usd: change.cost_usd.or(self.cost_usd),
            timeout: change.timeout.clone().or(self.timeout),
        }
    }
}

/// One of the budgets that a call draws on.
pub struct Account<'a> {
    pub budget: &'a Budget,
    pub spent: Spend,
    /// The most that the calls under way can still add, if there are any.
    pub reserved: Option<Spend>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Admission {
    Go,
    /// The call must wait until a call in progress has ended, and then ask again.
    Wait,
    Exhausted(String),
    /// The budget is one of cost, and the call has no price.
    Unpriced,
}

impl Account<'_> {
    /// Admits a call only if the budget would still have room after every call in progress has cost its maximum. So
    /// only the last call to start can overshoot the limit.
    pub fn admit(&self, priced: bool) -> Admission {
        let mut worst = self.spent;
        worst += self.reserved.unwrap_or_default();
        match self.budget.exhausted_by(worst) {
            _ if self.budget.cost_usd.is_some() && !priced => Admission::Unpriced,
            None => Admission::Go,
            Some(_) if self.reserved.is_some() => Admission::Wait,
            Some(what) => Admission::Exhausted(what),
        }
    }
}

pub fn unpriced(model: impl std::fmt::Display) -> String {
    format!(
        "the budget sets costUSD, and {model} has no prices; give them under `models` in ax.yaml or in a Model's \
         spec.prices, with both an input and an output price, or limit tokens or modelCalls"
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn tokens(completion_tokens: u64) -> Spend {
        Spend::of_call(Usage { prompt_tokens: 0, completion_tokens }, None)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        /// Each action starts a call with its true cost and the slack in its reservation, or else ends one.
        #[test]
        fn concurrent_calls_pass_a_limit_by_less_than_one_call(
            limit in 1..500_u64,
            actions in prop::collection::vec((1..50_u64, 0..50_u64, any::<bool>()), 0..100),
        ) {
            let budget = Budget { tokens: Some(limit), ..Budget::default() };
            let (mut spent, mut under_way) = (0, Vec::<(u64, u64)>::new());
            for (cost, slack, starts) in actions {
                let reserved = under_way.iter().map(|call| call.1).reduce(|one, other| one + other).map(tokens);
                match (Account { budget: &budget, spent: tokens(spent), reserved }).admit(false) {
                    Admission::Go if starts => under_way.push((cost, cost + slack)),
                    Admission::Exhausted(_) => prop_assert!(spent >= limit && under_way.is_empty()),
                    _ => spent += under_way.pop().map_or(0, |call| call.0),
                }
                prop_assert!(spent + under_way.iter().map(|call| call.0).sum::<u64>() < limit + 49);
            }
        }
    }

    #[test]
    fn decimal_prices_add_up_exactly() {
        let prices = Prices { input_per_million: 0.0, output_per_million: 100.0, ..Prices::default() };
        let mut spend = Spend::default();
        (0..10).for_each(|_| spend += Spend::of_call(tokens(1000).usage, Some(&prices)));
        assert_eq!(Budget::parse("costUSD=1").unwrap().exhausted_by(spend).unwrap(), "1 used of costUSD=1");
    }

    #[test]
    fn a_budget_that_cannot_be_meant_is_refused() {
        for bad in
            ["tokens", "tokens=0", "tokens=-1", "tokens=1.5", "costUSD=NaN", "costUSD=$5", "calls=1", "timeout=3"]
        {
            assert!(Budget::parse(bad).is_err(), "{bad}");
        }
    }
}
