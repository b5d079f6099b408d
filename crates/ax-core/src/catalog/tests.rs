use serde_json::{Value, json};

use super::*;
use crate::bill::Meter;
use crate::model::Provider;

fn today() -> Timestamp {
    format!("{AS_OF}T12:00:00Z").parse().unwrap()
}

fn facts(model: &str) -> Facts {
    Catalog::default().facts(&model.parse().unwrap(), today())
}

fn cost(model: &str, events: &[Value]) -> f64 {
    let mut meter = Meter::default();
    events.iter().for_each(|event| meter.note(event));
    Catalog::default().cost(&model.parse().unwrap(), &facts(model).prices.unwrap(), &meter.bill(), today())
}

#[test]
fn every_default_model_has_prices_and_a_context_size() {
    for provider in Provider::ALL {
        let facts = facts(&format!("{provider}/{}", provider.default_model()));
        assert!(facts.prices.unwrap().is_valid() && facts.context_tokens > Some(900_000), "{provider}");
    }
}

#[test]
fn a_snapshot_is_its_model_but_a_longer_name_is_not() {
    assert_eq!(facts("openai/gpt-5.5-2026-04-23"), facts("openai/gpt-5.5"));
    assert_eq!(facts("anthropic/claude-haiku-4-5-20251001"), facts("anthropic/claude-haiku-4-5"));
    assert_eq!(facts("google/models/gemini-3.5-flash"), facts("google/gemini-3.5-flash"));
    for unknown in ["openai/gpt-5.5-other", "anthropic/claude-opus-5-9", "google/gpt-5.5", "openai/ééééééé"] {
        assert_eq!(facts(unknown), Facts::default(), "{unknown}");
    }
}

#[test]
fn bedrock_has_the_list_price_only_in_its_global_region() {
    let listed = facts("anthropic/claude-opus-5");
    assert_eq!(facts("anthropic/global.anthropic.claude-opus-5"), listed);
    assert_eq!(facts("anthropic/eu.anthropic.claude-opus-5"), Facts { prices: None, ..listed });
}

#[test]
fn an_announced_price_holds_from_its_day() {
    let input = |time: &str| {
        let facts = Catalog::default().facts(&"google/gemini-3.8-flash".parse().unwrap(), time.parse().unwrap());
        facts.prices.unwrap().input_per_million
    };
    assert_eq!([input("2026-12-31T23:59:59Z"), input("2027-01-01T00:00:00Z")], [0.75, 1.5]);
}

#[test]
fn an_override_replaces_only_what_it_sets() {
    let own = Facts { context_tokens: Some(5000), ..Facts::default() };
    let catalog = Catalog { overrides: [("openai/gpt-5.5".into(), own)].into() };
    let found = catalog.facts(&"openai/gpt-5.5-2026-04-23".parse().unwrap(), today());
    assert_eq!(found, Facts { context_tokens: Some(5000), ..facts("openai/gpt-5.5") });
}

#[test]
fn cache_reads_and_writes_have_their_own_prices_in_every_api() {
    let start = json!({"message": {"usage": {
        "input_tokens": 1000, "cache_read_input_tokens": 100_000, "cache_creation_input_tokens": 30_000,
        "cache_creation": {"ephemeral_1h_input_tokens": 10_000}, "output_tokens": 1, "service_tier": "priority",
    }}});
    // 0.005 of input, 0.05 read, 0.125 and 0.1 written, and 0.05 of output.
    assert_eq!(cost("anthropic/claude-opus-5", &[start, json!({"usage": {"output_tokens": 2000}})]), 0.33);

    let details = json!({"cached_tokens": 100_000, "cache_write_tokens": 20_000});
    let responses = json!({"input_tokens": 121_000, "input_tokens_details": details, "output_tokens": 1000});
    let chat = json!({"prompt_tokens": 121_000, "prompt_tokens_details": details, "completion_tokens": 1000});
    for event in [json!({"response": {"usage": responses}}), json!({"usage": chat})] {
        assert_eq!(cost("openai/gpt-6.2-sol", &[event]), 0.072);
    }

    let content = json!({"promptTokenCount": 110_000, "cachedContentTokenCount": 100_000, "thoughtsTokenCount": 1000});
    let steps = json!({"total_input_tokens": 110_000, "total_cached_tokens": 100_000, "total_thought_tokens": 1000});
    for event in [json!({"usageMetadata": content}), json!({"interaction": {"usage": steps}})] {
        assert_eq!(cost("google/gemini-3.5-flash", &[event]), 0.039);
    }
}

#[test]
fn a_long_prompt_and_a_faster_tier_cost_more() {
    let cost = |input: u64, tier: &str| {
        let usage = json!({"input_tokens": input, "output_tokens": 1000});
        cost("openai/gpt-6.2-sol", &[json!({"service_tier": "flex"}), json!({"service_tier": tier, "usage": usage})])
    };
    assert_eq!([cost(272_000, "default"), cost(300_000, "default"), cost(272_000, "priority")], [0.554, 1.215, 1.108]);
}

#[test]
fn every_iteration_counts_at_the_price_of_the_model_that_ran_it() {
    let iterations = json!([
        {"type": "compaction", "input_tokens": 100_000, "output_tokens": 1000},
        {"type": "advisor_message", "model": "claude-opus-5", "input_tokens": 10_000, "output_tokens": 1000},
        {"type": "message", "input_tokens": 1000, "output_tokens": 100},
    ]);
    let event = json!({"usage": {"input_tokens": 1000, "output_tokens": 100, "iterations": iterations}});
    assert_eq!(cost("anthropic/claude-sonnet-5", &[event]), 0.288);
}

#[test]
fn a_search_by_the_provider_has_a_fee() {
    let search = json!({"type": "web_search_call", "action": {"type": "search"}});
    for (model, event, fee) in [
        ("anthropic/claude-opus-5", json!({"usage": {"server_tool_use": {"web_search_requests": 2}}}), 0.02),
        ("openai/gpt-6.2-sol", json!({"response": {"output": [search, {"type": "message"}]}}), 0.01),
        ("google/gemini-3.5-flash", json!({"candidates": [{"groundingMetadata": {"webSearchQueries": ["a"]}}]}), 0.014),
    ] {
        assert_eq!(cost(model, &[event.clone(), event]), fee, "{model}");
    }
}

#[test]
fn aliases_and_older_models_that_are_still_served_have_prices() {
    assert_eq!(facts("openai/gpt-5.6"), facts("openai/gpt-5.6-sol"));
    let openai = ["openai/gpt-5.5-pro", "openai/gpt-5.3-codex", "openai/gpt-5.1", "openai/gpt-4o"];
    for name in openai.into_iter().chain(["google/gemini-flash-latest", "google/gemini-embedding-001"]) {
        assert!(facts(name).prices.is_some(), "{name}");
    }
}
