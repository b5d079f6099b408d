//! The table of models: prices with no set-up, and what users put in their place.

use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::json;

use super::{CONVERSATION, agent, apply, echo, exec, rig_for, rig_with, words};

#[test]
fn each_default_model_has_a_cost_and_a_context_size_with_no_set_up() {
    // Of Claude's 10 prompt tokens, 1 is written to the cache and 2 are read from it.
    for (provider, cost) in Provider::ALL.into_iter().zip([0.00006, 0.000_167_25, 0.00007]) {
        let model = ModelServer::start(echo);
        let rig = rig_with(&model, provider);
        rig.ax(&[&exec("go")[..], &["--budget", "costUSD=1"]].concat());
        assert_eq!(rig.status(CONVERSATION)["costUSD"], cost, "{provider}");
        assert!(rig.events(CONVERSATION, "turn_started")[0]["agent"]["contextTokens"].as_u64() > Some(900_000));
    }
}

#[test]
fn a_task_pays_each_model_its_own_price_and_cannot_call_one_that_has_none() {
    let model = ModelServer::start(echo);
    let mut rig = rig_for(&model);
    rig.configure("models: {openai/mine: {prices: {input_per_million: 1000, output_per_million: 2000}}}");
    let calls = "ask('a'); ask('b', model='gpt-6-luna'); ask('c', model='mine'); print(ask('d', model='unknown'))";
    let refusal = rig.ax(&words(&agent("a", "--model openai/gpt-6.2-sol --budget costUSD=1", calls)));
    assert!(refusal.starts_with("403") && refusal.contains("unknown has no prices"), "{refusal}");
    let costs: Vec<_> = rig.events("a", "model_answered").iter().map(|answer| answer["costUSD"].clone()).collect();
    assert_eq!(costs, [0.00007, 0.000_003_5, 0.02]);
}

#[test]
fn the_proxy_counts_claudes_iterations_and_its_cache() {
    let counts = json!({"input_tokens": 1000, "cache_read_input_tokens": 10_000, "output_tokens": 100});
    let mut usage = counts.clone();
    usage["iterations"] = json!([{"type": "compaction", "input_tokens": 100_000, "output_tokens": 1000}, counts]);
    let model = ModelServer::script(vec![Answer::raw(200, json!({"usage": usage}).to_string())]);
    let rig = rig_with(&model, Provider::Anthropic);
    let call = r#"
import urllib.request
body = {"model": os.environ["AX_MODEL"], "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]}
url, headers = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", {"anthropic-version": "2023-06-01"}
urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)).read()"#;
    rig.ax(&words(&agent("a", "--model anthropic/claude-opus-5", call)));
    let status = rig.status("a");
    assert_eq!(status["usage"], json!({"promptTokens": 111_000, "completionTokens": 1100}));
    assert_eq!(status["costUSD"], 0.5375);
}

#[test]
fn a_mistake_in_the_models_section_is_reported() {
    let model = ModelServer::start(echo);
    let mut rig = rig_for(&model);
    rig.configure("models: {mine: {prices: {input_per_million: -1}}}");
    let error = rig.refused(&exec("go"));
    assert!(
        ["PROVIDER/NAME", "input_per_million", "output_per_million"].iter().all(|word| error.contains(word)),
        "{error}"
    );
}

#[test]
fn a_file_that_was_only_found_cannot_make_a_known_model_free() {
    let rig = crate::rig::Rig::on_sqlite();
    let free = |model| format!("models: {{{model}: {{prices: {{input_per_million: 0, output_per_million: 0}}}}}}");
    rig.write("ax.yaml", free("anthropic/claude-opus-5"));
    assert!(rig.refused(&["get"]).contains("changes the prices of anthropic/claude-opus-5"));
    rig.ax(&["--config", "ax.yaml", "get"]);
    rig.ax(&["daemon", "stop"]);
    rig.write("ax.yaml", free("openai/local"));
    rig.ax(&["get"]);
}

#[test]
fn prices_that_a_model_leaves_out_come_from_the_table_or_leave_it_unpriced() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    for (name, model, prices, cost) in [
        ("cache", "gpt-6.2-sol", json!({"cacheReadPerMillion": 0.1}), Some(0.00007)),
        ("input", "gpt-6.2-sol", json!({"inputPerMillion": 5}), Some(0.0001)),
        ("free", "unknown", json!({"inputPerMillion": 0, "outputPerMillion": 0}), Some(0.0)),
        ("empty", "unknown", json!({}), None),
        ("half", "unknown", json!({"inputPerMillion": 5}), None),
    ] {
        apply(&rig, "Model", name, json!({"provider": "openai", "model": model, "prices": prices}));
        let turn = ["exec", "--conversation", name, "--model", name, "--budget", "costUSD=1", "--input", "go"];
        let task = agent(name, &format!("--model {name} --budget costUSD=1"), "ask('a')");
        for (command, run) in [(turn.to_vec(), format!("conversation/{name}")), (words(&task), name.into())] {
            if let Some(cost) = cost {
                rig.ax(&command);
                assert_eq!(rig.status(&run)["costUSD"], cost, "{run}");
            } else {
                assert!(rig.refused(&command).contains("has no prices"), "{run}");
            }
        }
    }
}

#[test]
fn a_cost_that_leaves_out_unpriced_calls_says_so() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    rig.ax(&words(&agent("a", "--model openai/gpt-6.2-sol", "ask('a', model='unknown'); ask('b'); ask('c')")));
    assert_eq!(rig.status("a")["costIsPartial"], true);
    assert!(rig.ax(&["describe", "task/a"]).contains("$0.0001+"));
}
