//! The `models` section, which adds to the built-in table of models or corrects it.

use ax_core::catalog::{Catalog, Facts};
use ax_core::model::ModelName;
use ax_core::price::{LongPrompt, Prices, TIERS};

use crate::yaml::Field;

pub(super) fn read(section: &Field<'_>) -> Catalog {
    let entry = |(name, entry): (&str, Field<'_>)| {
        if name.parse::<ModelName>().is_err() {
            entry.error("is not PROVIDER/NAME, where the provider is google, anthropic or openai");
        }
        let [context_tokens, takes_temperature, prices] = entry.keys(["context_tokens", "takes_temperature", "prices"]);
        let facts = Facts {
            context_tokens: context_tokens.integer(1000..=u32::MAX),
            takes_temperature: takes_temperature.flag(),
            prices: prices.is_set().then(|| read_prices(&prices)),
        };
        (name.to_owned(), facts)
    };
    Catalog { overrides: section.entries().into_iter().map(entry).collect() }
}

fn read_prices(prices: &Field<'_>) -> Prices {
    let [input, output, cache_read, cache_write, long_cache_write, search, long_prompt, tier_factors] = prices.keys([
        "input_per_million",
        "output_per_million",
        "cache_read_per_million",
        "cache_write_per_million",
        "long_cache_write_per_million",
        "per_search",
        "long_prompt",
        "tier_factors",
    ]);
    let [above, input_factor, output_factor] = long_prompt.keys(["above_tokens", "input_factor", "output_factor"]);
    let tiers = TIERS.into_iter().zip(tier_factors.keys(TIERS));
    Prices {
        input_per_million: amount(input.required()).unwrap_or_default(),
        output_per_million: amount(output.required()).unwrap_or_default(),
        cache_read_per_million: amount(&cache_read),
        cache_write_per_million: amount(&cache_write),
        long_cache_write_per_million: amount(&long_cache_write),
        per_search: amount(&search).unwrap_or_default(),
        long_prompt: long_prompt.is_set().then(|| LongPrompt {
            above_tokens: above.required().integer(0..=u32::MAX).unwrap_or_default().into(),
            input_factor: amount(&input_factor).unwrap_or(1.0),
            output_factor: amount(&output_factor).unwrap_or(1.0),
        }),
        tier_factors: tiers.filter_map(|(tier, factor)| Some((tier.into(), amount(&factor)?))).collect(),
    }
}

fn amount(field: &Field<'_>) -> Option<f64> {
    field.number(0.0..=1e6)
}
