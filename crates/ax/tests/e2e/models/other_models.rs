//! Models that a request names in its tools or as fallbacks.

use ax_scripted::{Answer, ModelServer};
use serde_json::json;

use super::{agent, apply, apply_priced, echo, exec, rig_for, words};

const CALLS: &str = "
print(ask('a', tools=[{'type': 'advisor_20260301', 'name': 'advisor', 'model': 'other'}]))
print(ask('a', fallbacks=[{'model': 'other'}]))
print(ask('a', models=['m', 'other']))";

#[test]
fn a_pin_and_a_cost_budget_cover_every_model_that_a_request_names() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    for (name, pinned, flags, why) in
        [("a", true, "", "pinned"), ("b", false, "--budget costUSD=1", "other has no prices")]
    {
        apply_priced(&rig, pinned);
        let answers = rig.ax(&words(&agent(name, &format!("--model priced {flags}"), CALLS)));
        assert_eq!(
            answers.lines().filter(|line| line.starts_with("403") && line.contains(why)).count(),
            3,
            "{answers}"
        );
    }
    let parameters = json!({"models": ["other"]});
    apply(&rig, "Model", "routed", json!({"provider": "openai", "parameters": parameters}));
    let refusal = rig.refused(&[&exec("go")[..], &["--model", "routed", "--budget", "costUSD=1"]].concat());
    assert!(refusal.contains("other has no prices"), "{refusal}");
    assert!(model.requests().is_empty());
}

#[test]
fn another_model_is_never_charged_at_the_price_of_the_one_that_was_called() {
    let usage = json!({"prompt_tokens": 1_000_000, "completion_tokens": 0});
    let advised = json!({"iterations": [{"input_tokens": 10}, {"model": "other", "input_tokens": 10}]});
    let answers = [json!({"model": "gpt-5.1", "usage": usage}), json!({"model": "m", "usage": advised})];
    let whole = |body: serde_json::Value| Answer::raw(200, body.to_string()).header("content-type", "application/json");
    let model = ModelServer::script(answers.map(whole).into());
    let rig = rig_for(&model);
    apply_priced(&rig, false);
    let calls = "[send('a', stream=False, models=[name]).read() for name in ['gpt-5.1', 'other']]";
    rig.ax(&words(&agent("a", "--model priced", calls)));
    let costs: Vec<_> = rig.events("a", "model_answered").iter().map(|answer| answer["costUSD"].as_f64()).collect();
    assert_eq!(costs, [Some(1.25), None]);
}
