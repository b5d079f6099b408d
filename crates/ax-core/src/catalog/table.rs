//! The built-in table of hosted models. `docs/reference/providers.md` says where its figures come from.

use super::Facts;
use crate::Timestamp;
use crate::model::Provider;
use crate::price::{LongPrompt, Prices};

/// The day on which the figures were last checked.
pub const AS_OF: &str = "2026-12-31";

impl Provider {
    pub fn default_model(self) -> &'static str {
        match self {
            Self::Google => "gemini-3.5-flash",
            Self::Anthropic => "claude-opus-5",
            Self::OpenAi => "gpt-6.2-sol",
        }
    }
}

/// Marks a kind of token that has no price of its own.
const NONE: f64 = f64::NAN;

/// A name, the most tokens in a prompt, and US dollars for a million tokens of: input, output, cache reads, cache
/// writes, and cache writes that are kept for an hour or more.
struct Row(&'static str, u32, [f64; 5], &'static [Note]);

enum Note {
    /// The model refuses any temperature but its own.
    NoTemperature,
    /// Above this many tokens in the prompt, input and output cost these many times more.
    Long(u64, f64, f64),
    Tier(&'static str, f64),
    /// From this day on, these prices hold.
    Since(&'static str, [f64; 5]),
}

use Note::{Long, NoTemperature, Since, Tier};

const FAST: Note = Tier("fast", 2.0);
const FLEX: Note = Tier("flex", 0.5);
const US: Note = Tier("us", 1.1);
const GPT_LONG: Note = Long(272_000, 2.0, 1.5);
const GEMINI_FAST: Note = Tier("fast", 1.8);
const FLASH_IN_2027: Note = Since("2027-01-01", [1.5, 7.5, 0.15, NONE, NONE]);

#[rustfmt::skip]
const OPENAI: &[Row] = &[
    Row("gpt-6.3-astra", 922_000, [8.0,  40.0, 0.4,   10.0,  20.0], &[NoTemperature, GPT_LONG, FAST]),
    Row("gpt-6.2-astra", 922_000, [8.0,  40.0, 0.4,   10.0,  20.0], &[NoTemperature, GPT_LONG, FAST, Tier("ultrafast", 3.0)]),
    Row("gpt-6.2-sol",   922_000, [2.0,  10.0, 0.1,   2.5,   5.0],  &[NoTemperature, GPT_LONG, FAST, Tier("ultrafast", 3.0)]),
    Row("gpt-6.1-sol",   922_000, [2.0,  10.0, 0.1,   2.5,   5.0],  &[NoTemperature, GPT_LONG, FAST, FLEX, Tier("ultrafast", 6.0)]),
    Row("gpt-6.1-terra", 922_000, [1.0,  5.0,  0.05,  1.25,  2.5],  &[GPT_LONG, FAST, FLEX]),
    Row("gpt-6-astra",   922_000, [10.0, 50.0, 1.0,   12.5,  25.0], &[NoTemperature, GPT_LONG, FAST, FLEX, Tier("ultrafast", 6.0)]),
    Row("gpt-6-sol",     922_000, [2.0,  10.0, 0.2,   2.5,   5.0],  &[GPT_LONG, FAST, FLEX]),
    Row("gpt-6-luna",    922_000, [0.1,  0.5,  0.01,  0.125, 0.25], &[GPT_LONG, FAST, FLEX]),
    Row("gpt-5.6",       922_000, [5.0,  30.0, 0.5,   6.25,  12.5], &[GPT_LONG, FAST, FLEX]),
    Row("gpt-5.6-sol",   922_000, [5.0,  30.0, 0.5,   6.25,  12.5], &[GPT_LONG, FAST, FLEX]),
    Row("gpt-5.6-terra", 922_000, [2.0,  12.0, 0.2,   2.5,   5.0],  &[GPT_LONG, FAST, FLEX]),
    Row("gpt-5.6-luna",  922_000, [0.2,  1.2,  0.02,  0.25,  0.5],  &[GPT_LONG, FAST, FLEX]),
    Row("gpt-5.5",     1_000_000, [5.0,  30.0, 0.5,   NONE,  NONE], &[GPT_LONG, Tier("fast", 2.5), FLEX]),
    Row("gpt-5.5-pro", 1_050_000, [30.0, 180.0, NONE, NONE,  NONE], &[GPT_LONG, FLEX]),
    Row("gpt-5.4",     1_050_000, [2.5,  15.0, 0.25,  NONE,  NONE], &[GPT_LONG, FAST, FLEX]),
    Row("gpt-5.4-mini",  272_000, [0.75, 4.5,  0.075, NONE,  NONE], &[FAST, FLEX]),
    Row("gpt-5.4-nano",  272_000, [0.2,  1.25, 0.02,  NONE,  NONE], &[FLEX]),
    Row("gpt-5.3-codex", 272_000, [1.75, 14.0, 0.175, NONE,  NONE], &[FAST]),
    Row("gpt-5.2",       272_000, [1.75, 14.0, 0.175, NONE,  NONE], &[FAST, FLEX]),
    Row("gpt-5.1",       272_000, [1.25, 10.0, 0.125, NONE,  NONE], &[FAST, FLEX]),
    Row("gpt-4o",        128_000, [2.5,  10.0, 1.25,  NONE,  NONE], &[Tier("fast", 1.7)]),
    Row("text-embedding-3-large", 8192, [0.13, 0.0, NONE, NONE, NONE], &[]),
    Row("text-embedding-3-small", 8192, [0.02, 0.0, NONE, NONE, NONE], &[]),
];

#[rustfmt::skip]
const ANTHROPIC: &[Row] = &[
    Row("claude-fable-5-2",  1_000_000, [8.0,  40.0, 0.2,  10.0,  16.0], &[NoTemperature, US, FAST]),
    Row("claude-fable-5-1",  1_000_000, [10.0, 50.0, 0.25, 12.5,  20.0], &[NoTemperature, US]),
    Row("claude-fable-5",    1_000_000, [10.0, 50.0, 1.0,  12.5,  20.0], &[NoTemperature, US]),
    Row("claude-opus-5-6",   1_000_000, [4.0,  20.0, 0.2,  5.0,   8.0],  &[]),
    Row("claude-opus-5-5",   1_000_000, [4.0,  20.0, 0.2,  5.0,   8.0],  &[NoTemperature, US, FAST]),
    Row("claude-opus-5",     1_000_000, [5.0,  25.0, 0.5,  6.25,  10.0], &[NoTemperature, US, FAST]),
    Row("claude-opus-4-8",   1_000_000, [5.0,  25.0, 0.5,  6.25,  10.0], &[NoTemperature, US]),
    Row("claude-opus-4-7",   1_000_000, [5.0,  25.0, 0.5,  6.25,  10.0], &[NoTemperature, US]),
    Row("claude-opus-4-6",   1_000_000, [5.0,  25.0, 0.5,  6.25,  10.0], &[US]),
    Row("claude-opus-4-5",     200_000, [5.0,  25.0, 0.5,  6.25,  10.0], &[]),
    Row("claude-sonnet-5-6", 1_000_000, [2.0,  10.0, 0.1,  2.5,   4.0],  &[]),
    Row("claude-sonnet-5-5", 1_000_000, [2.0,  10.0, 0.1,  2.5,   4.0],  &[NoTemperature, US]),
    Row("claude-sonnet-5",   1_000_000, [2.0,  10.0, 0.2,  2.5,   4.0],  &[NoTemperature, US]),
    Row("claude-sonnet-4-6", 1_000_000, [3.0,  15.0, 0.3,  3.75,  6.0],  &[US]),
    Row("claude-haiku-5-5",  1_000_000, [0.1,  0.5,  0.01, 0.125, 0.2],  &[NoTemperature, US, Long(100_000, 5.0, 5.0)]),
    Row("claude-haiku-4-5",    200_000, [1.0,  5.0,  0.1,  1.25,  2.0],  &[]),
];

#[rustfmt::skip]
const GOOGLE: &[Row] = &[
    Row("gemini-4-carbon",        1_048_576, [4.0,  20.0, 0.2,   NONE, NONE], &[GEMINI_FAST, FLEX]),
    Row("gemini-4-neon",          1_048_576, [3.0,  15.0, 0.15,  NONE, NONE], &[GEMINI_FAST, FLEX]),
    Row("gemini-4-hydrogen",      1_048_576, [1.5,  7.5,  0.075, NONE, NONE], &[GEMINI_FAST, FLEX]),
    Row("gemini-3.8-flash",       1_048_576, [0.75, 3.75, 0.075, NONE, NONE], &[NoTemperature, GEMINI_FAST, FLEX, FLASH_IN_2027]),
    Row("gemini-3.7-flash",       1_048_576, [0.75, 3.75, 0.075, NONE, NONE], &[NoTemperature, GEMINI_FAST, FLEX, FLASH_IN_2027]),
    Row("gemini-3.6-flash",       1_048_576, [0.75, 3.75, 0.075, NONE, NONE], &[NoTemperature, GEMINI_FAST, FLEX, FLASH_IN_2027]),
    Row("gemini-3.5-flash",       1_048_576, [1.5,  9.0,  0.15,  NONE, NONE], &[GEMINI_FAST, FLEX]),
    Row("gemini-3.5-flash-lite",  1_048_576, [0.3,  2.5,  0.03,  NONE, NONE], &[NoTemperature, GEMINI_FAST, FLEX]),
    Row("gemini-3.1-flash-lite",  1_048_576, [0.25, 1.5,  0.025, NONE, NONE], &[GEMINI_FAST, FLEX]),
    Row("gemini-3.1-pro-preview", 1_048_576, [2.0,  12.0, 0.2,   NONE, NONE], &[GEMINI_FAST, FLEX, Long(200_000, 2.0, 1.5)]),
    Row("gemini-3.1-pro-preview-customtools", 1_048_576, [2.0, 12.0, 0.2, NONE, NONE], &[GEMINI_FAST, FLEX, Long(200_000, 2.0, 1.5)]),
    Row("gemini-3-flash-preview", 1_048_576, [0.5,  3.0,  0.05,  NONE, NONE], &[GEMINI_FAST, FLEX]),
    Row("gemini-flash-latest",    1_048_576, [0.75, 3.75, 0.075, NONE, NONE], &[GEMINI_FAST, FLEX, FLASH_IN_2027]),
    Row("gemini-embedding-001",        2048, [0.15, 0.0,  NONE,  NONE, NONE], &[]),
];

pub(super) fn facts(provider: Provider, name: &str, now: Timestamp) -> Facts {
    let rows = match provider {
        Provider::Google => GOOGLE,
        Provider::Anthropic => ANTHROPIC,
        Provider::OpenAi => OPENAI,
    };
    let Some(Row(_, context_tokens, listed, notes)) = rows.iter().find(|row| row.0 == name) else {
        return Facts::default();
    };
    let (mut dollars, mut prices, mut takes_temperature) = (*listed, Prices::default(), None);
    for note in *notes {
        match *note {
            NoTemperature => takes_temperature = Some(false),
            Long(above_tokens, input_factor, output_factor) => {
                prices.long_prompt = Some(LongPrompt { above_tokens, input_factor, output_factor });
            }
            Tier(tier, factor) => prices.tier_factors.extend([(tier.into(), factor)]),
            // A time in RFC 3339 sorts as its text does.
            Since(day, later) if now.to_string().as_str() >= day => dollars = later,
            Since(..) => {}
        }
    }
    prices.per_search = if provider == Provider::Google { 0.014 } else { 0.01 };
    let [input, output, cache @ ..] = dollars;
    (prices.input_per_million, prices.output_per_million) = (input, output);
    [prices.cache_read_per_million, prices.cache_write_per_million, prices.long_cache_write_per_million] =
        cache.map(|price| (!price.is_nan()).then_some(price));
    Facts { context_tokens: Some(*context_tokens), takes_temperature, prices: Some(prices) }
}
