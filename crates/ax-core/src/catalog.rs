//! What ax knows of models by name: the size of their context, their prices, and whether they take a temperature.

mod call;
mod table;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

pub use self::call::CallPrices;
pub use self::table::AS_OF;

use crate::Timestamp;
use crate::bill::Bill;
use crate::model::ModelName;
use crate::price::Prices;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Facts {
    /// The most tokens in a prompt.
    pub context_tokens: Option<u32>,
    pub takes_temperature: Option<bool>,
    pub prices: Option<Prices>,
}

/// The built-in table of models, with the overrides from `ax.yaml`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Catalog {
    /// By `PROVIDER/NAME`.
    pub overrides: HashMap<String, Facts>,
}

impl Catalog {
    pub fn facts(&self, model: &ModelName, now: Timestamp) -> Facts {
        let name = model.name.strip_prefix("models/").unwrap_or(&model.name);
        // Bedrock writes `REGION.anthropic.NAME`, and charges the list price only in the region `global`.
        let (region, name) = name.split_once("anthropic.").unwrap_or(("global.", name));
        let name = without_date(name);
        let mut built_in = table::facts(model.provider, name, now);
        built_in.prices.take_if(|_| region != "global.");
        let own = self.overrides.get(&model.to_string());
        let own = own.or_else(|| self.overrides.get(&format!("{}/{name}", model.provider)));
        let own = own.cloned().unwrap_or_default();
        Facts {
            context_tokens: own.context_tokens.or(built_in.context_tokens),
            takes_temperature: own.takes_temperature.or(built_in.takes_temperature),
            prices: own.prices.or(built_in.prices),
        }
    }

    /// A model to which the overrides give other prices than the table has for it.
    pub fn repriced(&self, now: Timestamp) -> Option<&str> {
        let is_in_table =
            |name: &str| name.parse().is_ok_and(|model| Self::default().facts(&model, now).prices.is_some());
        let priced = self.overrides.iter().filter(|(_, own)| own.prices.is_some());
        priced.map(|(name, _)| name.as_str()).find(|name| is_in_table(name))
    }

    /// The cost of a call to `model` at `prices`. If the provider ran other models within the call, their own prices
    /// apply.
    pub fn cost(&self, model: &ModelName, prices: &Prices, bill: &Bill, now: Timestamp) -> f64 {
        prices.cost_of(bill, |name| {
            let other = ModelName { provider: model.provider, name: name.into() };
            self.facts(&other, now).prices.filter(|_| other != *model)
        })
    }
}

/// A snapshot such as `gpt-5.5-2026-04-23` or `claude-haiku-4-5-20251001` is priced as its model is.
fn without_date(name: &str) -> &str {
    let ending_in = |shape: &str| {
        let (model, end) = name.split_at_checked(name.len().checked_sub(shape.len())?)?;
        end.chars().map(|char| if char.is_ascii_digit() { '0' } else { char }).eq(shape.chars()).then_some(model)
    };
    ending_in("-0000-00-00").or_else(|| ending_in("-00000000")).unwrap_or(name)
}
