//! The prices of all the models that one call names.

use super::{Catalog, without_date};
use crate::Timestamp;
use crate::bill::Bill;
use crate::budget::Spend;
use crate::event::ModelSettings;
use crate::model::{ModelName, Usage};
use crate::price::Prices;

#[derive(Debug, Clone)]
pub struct CallPrices {
    called: Named,
    /// The models that the request names in its tools or as fallbacks.
    others: Vec<Named>,
}

#[derive(Debug, Clone)]
struct Named {
    model: ModelName,
    prices: Option<Prices>,
}

impl CallPrices {
    /// The run's own model has the prices in its `settings`, and any other has those of the `catalog`.
    pub fn new(catalog: &Catalog, settings: &ModelSettings, called: &str, others: &[String], now: Timestamp) -> Self {
        let named = |name: &str| {
            let model = ModelName { provider: settings.model.provider, name: name.into() };
            let chosen = settings.prices().filter(|_| model == settings.model).cloned();
            Named { prices: chosen.or_else(|| catalog.facts(&model, now).prices), model }
        };
        Self { called: named(called), others: others.iter().map(|name| named(name)).collect() }
    }

    fn all(&self) -> impl Iterator<Item = &Named> {
        [&self.called].into_iter().chain(&self.others)
    }

    /// The model that has no prices, for the error message when [`Self::worst`] has no cost.
    pub fn unpriced(&self) -> &ModelName {
        &self.all().find(|named| named.prices.is_none()).unwrap_or(&self.called).model
    }

    /// What to reserve for `usage`: its cost on the dearest of the models, or no cost if one of them has no prices.
    pub fn worst(&self, usage: Usage) -> Spend {
        let cost_usd = self.all().try_fold(0.0_f64, |most, named| Some(most.max(named.prices.as_ref()?.cost(usage))));
        Spend { cost_usd, ..Spend::of_call(usage, None) }
    }

    /// `None` if the call ran a model that it named and that has no prices.
    pub fn cost(&self, catalog: &Catalog, bill: &Bill, now: Timestamp) -> Option<f64> {
        let find = |name: &str| self.all().find(|named| without_date(&named.model.name) == without_date(name));
        let answering = bill.answered_by.as_deref().and_then(find).unwrap_or(&self.called);
        let mut ran = bill.passes.iter().filter_map(|pass| find(pass.model.as_deref()?));
        if ran.any(|named| named.prices.is_none()) {
            return None;
        }
        Some(answering.prices.as_ref()?.cost_of(bill, |name| match find(name) {
            Some(named) => named.prices.clone(),
            None => catalog.facts(&ModelName { provider: answering.model.provider, name: name.into() }, now).prices,
        }))
    }
}
