//! Runs that use up their budgets.

use ax_scripted::{Answer, ModelServer};
use serde_json::json;

use super::{agent, apply, apply_priced, echo, rig_for, usage_of_calls, words};
use crate::rig::{Done, until};

/// Goes on from its file, and does not mind errors.
const LOOP: &str = r#"
while not os.path.exists("done") or len(open("done").readlines()) < 6:
    answer = ask("more")
    with open("done", "a") as file: print(answer, file=file)
print(open("done").read().count("re more"))"#;

#[test]
fn a_looping_agent_is_stopped_keeps_its_files_and_goes_on_once_its_budget_is_raised() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    let Done { code, err, .. } = rig.run(&words(&agent("a", "--model openai/m --budget tokens=40", LOOP)));
    assert!(code == 125 && err.contains("BudgetExceeded: 45 used of tokens=40"), "{code} {err}");
    assert_eq!((&rig.status("a")["phase"], model.requests().len()), (&json!("Suspended"), 3));
    assert!(rig.refused(&["resume", "a"]).contains("--budget"));
    assert!(rig.refused(&["resume", "a", "--budget", "tokens=45"]).contains("used up"));
    assert!(rig.refused(&["resume", "a", "--budget", "tokens=99,costUSD=1"]).contains("has no prices"));
    rig.ax(&["resume", "a", "--budget", "tokens=1000"]);
    rig.ax(&["wait", "a"]);
    assert_eq!((rig.ax(&["logs", "a"]), model.requests().len()), ("6".into(), 6));
}

#[test]
fn a_budget_of_cost_needs_prices_and_is_raised_by_apply() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    let unpriced = ["--model", "openai/m", "--budget", "costUSD=1"];
    assert!(rig.refused(&[&["run"], &unpriced[..], &["--", "true"]].concat()).contains("has no prices"));
    assert!(rig.refused(&[&["exec"], &unpriced[..], &["--input", "hi"]].concat()).contains("has no prices"));
    apply_priced(&rig, false);
    let command = &agent("", "", &format!("assert 'has no prices' in ask('a', model='other')\n{LOOP}"))[4..];
    let task = |cost| json!({"command": command, "model": {"name": "priced"}, "budget": {"costUSD": cost}});
    apply(&rig, "Task", "a", task(0.04));
    let status = until(|| Some(rig.status("a")).filter(|status| status["phase"] == "Suspended"));
    assert_eq!((&status["reason"], &status["costUSD"]), (&json!("BudgetExceeded"), &json!(0.04)));
    apply(&rig, "Task", "a", task(1.0));
    rig.ax(&["wait", "a"]);
    assert_eq!(rig.status("a")["costUSD"], 0.12);
}

#[test]
fn concurrent_calls_do_not_slip_past_a_budget() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    for (name, budget, calls) in [("a", "modelCalls=5", 5), ("b", "tokens=31", 3)] {
        let before = model.requests().len();
        rig.refused(&words(&agent(name, &format!("--model openai/m --budget {budget}"), "together('x' * 20)")));
        let status = rig.status(name);
        assert_eq!((&status["reason"], &status["usage"]), (&json!("BudgetExceeded"), &usage_of_calls(calls)));
        assert_eq!((model.requests().len() - before) as u64, calls);
    }
}

#[test]
fn a_conversation_waits_within_its_turn_until_its_budget_is_raised() {
    let model = ModelServer::start(|seen| {
        if seen.replies < 3 { Answer::bash("echo >> lines; wc -l lines") } else { Answer::text("done") }
    });
    let rig = rig_for(&model);
    apply_priced(&rig, false);
    let err = rig.refused(&[
        "exec",
        "--conversation",
        "c",
        "--model",
        "priced",
        "--budget",
        "costUSD=0.04",
        "-y",
        "--input",
        "go",
    ]);
    assert!(err.contains("BudgetExceeded") && model.requests().len() == 2, "{err}");
    rig.ax(&["resume", "conversation/c", "--budget", "costUSD=1"]);
    rig.ax(&["wait", "conversation/c"]);
    assert!(model.requests()[3].tool_results[2].text.contains("3 lines"));
    assert!(rig.ax(&["get", "conversation/c"]).contains("$0.0800"));
}
