//! What runs spend on models, and whether the next call may start.

mod open_calls;
mod sharing;

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

pub(crate) use self::open_calls::OpenCalls;
pub use self::sharing::{Balance, BudgetHolder};
use crate::event::ConversationEvent::{Compacted, ModelCalled, ModelCutOff, ModelReplied};
use crate::event::JobEvent::BudgetExhausted;
use crate::event::TaskEvent::{ModelAnswered, ModelRequested};
use crate::event::{Agent, Event, Reason};
use crate::id::ParseError;
use crate::message::is_default;
use crate::model::Usage;
use crate::price::{Prices, rounded};
use crate::refusal::Refusal;
use crate::spec::Budget;
use crate::state::State;
use crate::summary::{Phase, Status, Summary};

/// The length of an answer whose request sets no limit: the most that today's models write.
pub const LONGEST_ANSWER: u64 = 128_000;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spend {
    #[serde(flatten)]
    pub usage: Usage,
    pub model_calls: u64,
    /// Of the calls that had a price.
    #[serde(rename = "costUSD", default, skip_serializing_if = "is_default")]
    pub cost_usd: Option<f64>,
    /// Other calls used tokens too, and had no price.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cost_is_partial: bool,
}

impl Spend {
    pub fn of_call(usage: Usage, prices: Option<&Prices>) -> Self {
        Self { usage, model_calls: 1, cost_usd: prices.map(|prices| prices.cost(usage)), cost_is_partial: false }
    }

    /// What a run's own event adds. A call counts from its intent, and its tokens from its result.
    pub fn of(event: &Event) -> Option<Self> {
        let call = Self { model_calls: 1, ..Self::default() };
        match event {
            Event::Conversation(ModelCalled) => Some(call),
            Event::Task(ModelRequested { request, .. }) if !request.model.is_empty() => Some(call),
            Event::Conversation(
                ModelReplied { usage, cost_usd, .. }
                | Compacted { usage, cost_usd, .. }
                | ModelCutOff { usage, cost_usd },
            ) => Some(Self { usage: *usage, cost_usd: *cost_usd, ..Self::default() }),
            Event::Task(ModelAnswered(answer)) => {
                Some(Self { usage: answer.usage, cost_usd: answer.cost_usd, ..Self::default() })
            }
            _ => None,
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

impl Status {
    pub fn own_spend(&self) -> Spend {
        Spend {
            usage: self.usage,
            model_calls: self.model_calls,
            cost_usd: self.cost_usd,
            cost_is_partial: self.cost_is_partial,
        }
    }

    /// All that counts against the run's budget.
    pub fn spend(&self) -> Spend {
        let mut spend = self.own_spend();
        spend += self.children_spend;
        spend
    }

    pub(crate) fn charge(&mut self, event: &Event) {
        if let Event::Charged { spend, .. } = event {
            self.children_spend += *spend;
        } else if let Some(mut spend) = Spend::of(event) {
            spend += self.own_spend();
            (self.usage, self.model_calls, self.cost_usd) = (spend.usage, spend.model_calls, spend.cost_usd);
            self.cost_is_partial = spend.cost_is_partial;
        }
    }
}

impl Budget {
    /// Which limit `spend` has reached, in words.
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

#[derive(Debug, PartialEq)]
pub enum Admission {
    Go,
    /// Ask again when a call under way has ended.
    Wait,
    Exhausted(String),
    /// The budget is one of cost, and the call has no price.
    Unpriced,
}

impl Account<'_> {
    /// A call starts only if the budget is not used up even where all that are under way cost their most. So only the
    /// last call to start can pass the limit.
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

impl Summary {
    pub fn is_out_of_own_budget(&self) -> bool {
        self.spec.profile.budget.exhausted_by(self.status.spend()).is_some()
    }
}

impl State {
    /// The events that let a run go on which was stopped by the budget of one above it.
    pub fn resume_for_shared_budget(&self) -> Vec<Event> {
        let waits = self.summary.status.reason == Some(Reason::BudgetExceeded) && !self.summary.is_out_of_own_budget();
        if waits { self.resume().unwrap_or_default() } else { Vec::new() }
    }

    /// The event that stops a run at work, because a budget that it draws on is used up.
    pub fn out_of_budget(&self, message: &str) -> Option<Event> {
        let status = &self.summary.status;
        match self.job() {
            _ if status.phase != Phase::Running => None,
            Some(job) => job.over_budget.is_none().then(|| Event::Job(BudgetExhausted { message: message.into() })),
            None => Some(Event::waiting(Reason::BudgetExceeded, message)),
        }
    }

    /// The events that change the limits which `change` sets, and let the run go on.
    pub fn resume_with(&self, change: &Budget) -> Result<Vec<Event>, Refusal> {
        let model = self.model.as_ref().or_else(|| self.conversation()?.agent().and_then(Agent::settings));
        if let Some(settings) = model.filter(|settings| change.cost_usd.is_some() && settings.prices().is_none()) {
            return Err(Refusal::Invalid(unpriced(&settings.model)));
        }
        let mut spec = self.summary.spec.clone();
        spec.profile.budget = spec.profile.budget.changed(change);
        if self.summary.status.reason == Some(Reason::BudgetExceeded)
            && let Some(what) = spec.profile.budget.exhausted_by(self.summary.status.spend())
        {
            return Err(Refusal::Conflict(format!(
                "its budget is used up, with {what}; raise it with `ax resume --budget`"
            )));
        }
        if let Some(problem) = spec.profile.validate().first().filter(|_| *change != Budget::default()) {
            return Err(Refusal::Invalid(problem.to_string()));
        }
        // A run that has ended still holds the budget of its forks.
        let status = &self.summary.status;
        let is_for_forks = status.phase.is_ended() && status.forks_on_budget > 0 && change.limits_calls();
        let mut events = if is_for_forks { Vec::new() } else { self.resume()? };
        if spec != self.summary.spec {
            // This takes the place of the update by which a resume clears `suspend`.
            events.retain(|event| !matches!(event, Event::Updated { .. }));
            spec.suspend = false;
            events.insert(0, Event::Updated { tags: self.summary.tags.clone(), spec: Box::new(spec) });
        }
        Ok(events)
    }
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

        /// Each step starts a call with its true cost and the slack in its reservation, or else ends one.
        #[test]
        fn concurrent_calls_pass_a_limit_by_less_than_one_call(
            limit in 1..500_u64,
            steps in prop::collection::vec((1..50_u64, 0..50_u64, any::<bool>()), 0..100),
        ) {
            let budget = Budget { tokens: Some(limit), ..Budget::default() };
            let (mut spent, mut under_way) = (0, Vec::<(u64, u64)>::new());
            for (cost, slack, starts) in steps {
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
