//! Forks that draw on another run's budget, and what becomes of that budget when its holder is deleted.

use serde::{Deserialize, Serialize};

use super::Spend;
use crate::id::RunId;
use crate::price::rounded;
use crate::spec::Budget;

/// The run whose budget a fork draws on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BudgetHolder {
    /// The run's name, as `KIND/NAME`.
    pub name: String,
    pub uid: RunId,
}

/// Limits, with what has been spent of them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Balance {
    pub budget: Budget,
    pub spent: Spend,
}

impl Budget {
    /// The limits on model calls. The timeout is each run's own, and is never shared.
    #[must_use]
    pub fn without_timeout(&self) -> Self {
        Self { timeout: None, ..self.clone() }
    }

    pub fn limits_calls(&self) -> bool {
        self.tokens.is_some() || self.model_calls.is_some() || self.cost_usd.is_some()
    }
}

impl Balance {
    /// Merges `balances` into one that leaves no more room than any of them. Each includes `own`, the run's own
    /// spending. The result excludes it, because the run already counts it.
    pub fn tightest(balances: &[Self], own: Spend) -> Self {
        let least_room = |room: fn(&Self) -> Option<f64>| {
            let limited = balances.iter().filter_map(|balance| Some((room(balance)?, balance)));
            limited.min_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, balance)| balance)
        };
        let mut tightest = Self::default();
        if let Some(Self { budget, spent }) = least_room(|of| Some(of.budget.tokens? as f64 - of.spent.tokens() as f64))
        {
            tightest.budget.tokens = budget.tokens;
            let usage = &mut tightest.spent.usage;
            usage.prompt_tokens = spent.usage.prompt_tokens.saturating_sub(own.usage.prompt_tokens);
            usage.completion_tokens = spent.usage.completion_tokens.saturating_sub(own.usage.completion_tokens);
        }
        if let Some(Self { budget, spent }) =
            least_room(|of| Some(of.budget.model_calls? as f64 - of.spent.model_calls as f64))
        {
            tightest.budget.model_calls = budget.model_calls;
            tightest.spent.model_calls = spent.model_calls.saturating_sub(own.model_calls);
        }
        if let Some(Self { budget, spent }) =
            least_room(|of| Some(of.budget.cost_usd? - of.spent.cost_usd.unwrap_or_default()))
        {
            tightest.budget.cost_usd = budget.cost_usd;
            tightest.spent.cost_usd =
                spent.cost_usd.map(|cost| rounded(cost - own.cost_usd.unwrap_or_default()).max(0.0));
        }
        tightest
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn calls(count: u64) -> Spend {
        let mut spend = Spend { model_calls: count, cost_usd: Some(count as f64 / 4.0), ..Spend::default() };
        spend.usage.prompt_tokens = 10 * count;
        spend
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn an_heir_runs_out_exactly_when_one_of_the_budgets_would_have(
            own in 0..10_u64,
            holders in prop::collection::vec((any::<[bool; 3]>(), [1..40_u64, 1..40, 1..40], 0..10_u64), 1..4),
            more in 0..30_u64,
        ) {
            let balances = Vec::from_iter(holders.into_iter().map(|(has, limits, others)| Balance {
                budget: Budget {
                    tokens: has[0].then_some(10 * limits[0]),
                    model_calls: has[1].then_some(limits[1]),
                    cost_usd: has[2].then_some(limits[2] as f64 / 4.0),
                    timeout: None,
                },
                spent: calls(own + others),
            }));
            let is_used_up = |balance: &Balance, added| {
                let mut spent = balance.spent;
                spent += calls(added);
                balance.budget.exhausted_by(spent).is_some()
            };
            prop_assert_eq!(
                is_used_up(&Balance::tightest(&balances, calls(own)), own + more),
                balances.iter().any(|balance| is_used_up(balance, more))
            );
        }
    }
}
