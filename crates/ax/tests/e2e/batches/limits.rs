//! A batch's size, its budget, and its provider's limits.

use ax_scripted::{Answer, ModelServer};
use serde_json::json;

use super::{column, run};
use crate::models::{agent, echo, rig_for, words};
use crate::rig::{Rig, until};

#[test]
fn of_a_million_attempts_only_those_that_run_exist() {
    let rig = Rig::new();
    rig.write("cases", String::from_iter((0..12_500).map(|case| format!("{case}\n"))));
    assert_eq!(run(&rig, "-d --each cases --attempts 80 --parallel 2", "", "exec sleep 999").code, 0);
    until(|| (rig.ax(&["get", "tasks", "-l", "batch=b"]).matches("Running").count() == 2).then_some(()));
    assert_eq!(rig.ax(&["get", "tasks", "-o", "name"]), "task/b\ntask/b-0\ntask/b-0-2");
    assert_eq!(rig.status("b")["progress"]["attempts"], 1_000_000);
    assert_eq!(rig.run(&["wait", "-l", "batch=b", "--timeout", "100ms"]).code, 1);
    rig.ax(&["delete", "b"]);
    assert_eq!(rig.ax(&["get", "tasks", "-o", "name"]), "");
}

#[test]
fn a_provider_that_has_too_many_calls_slows_the_batch_and_fails_no_case() {
    let mut calls = 0;
    let model = ModelServer::start(move |seen| {
        calls += 1;
        match calls {
            1 => Answer::error(429, "slow down").header("retry-after", "7"),
            3 | 4 => Answer::error(429, "slow down"),
            _ if seen.user_texts[0] == "poor" => Answer::error(429, "insufficient_quota"),
            _ => echo(seen),
        }
    });
    let rig = rig_for(&model);
    rig.write("cases", "a\nb\nc\nd\n");
    // The agent never retries, and the wait is longer than its timeout.
    let flags = "--each cases --parallel 2 --model openai/m --timeout 6s --verify true";
    let done = rig.run(&words(&agent("b", flags, "assert ask('hi') == 're hi'")));
    assert!(done.code == 0 && done.out.contains("4 completed"), "{done:?}");
    assert_eq!((model.requests().len(), column(&rig, "b", "modelCalls")), (7, json!([1, 1, 1, 1])));
    assert_eq!(rig.status("b")["childrenSpend"]["modelCalls"], 4);
    let time = |value: &serde_json::Value| value.as_str().unwrap().parse::<ax_core::Timestamp>().unwrap();
    let throttled =
        ["b-0", "b-1"].iter().flat_map(|task| rig.events(task, "throttled")).map(|event| time(&event["until"]));
    assert!(time(&rig.status("b-3")["startedAt"]) >= throttled.min().unwrap());

    // Waiting does not mend an empty account.
    rig.write("cases", "a\n");
    rig.ax(&words(&agent("c", "--each cases --model openai/m", "assert ask('poor').startswith('429')")));
}

#[test]
fn a_provider_that_fails_or_has_no_credit_costs_no_attempt_its_score() {
    let mut calls = 0;
    let model = ModelServer::start(move |seen| {
        calls += 1;
        match calls {
            1 => Answer::error(500, "oops"),
            2 => Answer::error(503, "down"),
            3 => Answer::error(402, "pay first"),
            _ => echo(seen),
        }
    });
    let rig = rig_for(&model);
    rig.write("cases", "a\n");
    let code = "assert ask('hi') == 're hi'; open('done', 'w')";
    let mut arguments = agent("b", "--each cases --model openai/m --verify CHECK", code);
    *arguments.iter_mut().find(|word| word.as_str() == "CHECK").unwrap() = "test -e done".into();
    rig.ax(&words(&arguments));
    assert_eq!((column(&rig, "b", "score"), model.requests().len()), (json!([1.0]), 4));
    assert_eq!(rig.status("b-0-try1")["phase"], "Failed");
}

#[test]
fn an_agent_whose_connection_to_its_provider_breaks_is_run_again_and_not_scored() {
    let mut calls = 0;
    let model = ModelServer::start(move |seen| {
        calls += 1;
        if calls == 1 { Answer::reset() } else { echo(seen) }
    });
    let rig = rig_for(&model);
    rig.write("cases", "a\n");
    let mut arguments =
        agent("b", "--each cases --model openai/m --verify CHECK", "assert ask('hi') == 're hi'; open('done', 'w')");
    *arguments.iter_mut().find(|word| word.as_str() == "CHECK").unwrap() = "test -e done".into();
    rig.ax(&words(&arguments));
    assert_eq!((column(&rig, "b", "score"), model.requests().len()), (json!([1.0]), 2));

    // Nothing listens there any more.
    drop(model);
    rig.ax(&words(&agent("c", "-d --each cases --model openai/m --verify false", "assert ask('hi') == 're hi'")));
    until(|| (rig.run(&["get", "task/c-0-try1"]).code == 0).then_some(()));
    assert_eq!(rig.json(&["results", "c"])["summary"]["scored"], 0);
}

#[test]
fn a_batch_that_has_used_up_its_budget_grades_what_has_ended_and_goes_on_when_resumed() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    rig.write("cases", "a\nb\nc\nd\ne\n");
    let flags = "--each cases --parallel 3 --model openai/m --budget modelCalls=2 --verify true";
    let stopped = rig.run(&words(&agent("b", flags, "assert ask('hi') == 're hi'")));
    assert!(stopped.code == 125 && stopped.err.contains("2 used of modelCalls=2"), "{stopped:?}");
    assert_eq!(rig.json(&["results", "b"])["summary"]["scored"], 2);
    let waiting = rig.json(&["results", "b"])["items"]
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row["reason"] == "BudgetExceeded")
        .cloned();
    let resumed = ax_core::Timestamp::now();
    rig.ax(&["resume", "b", "--budget", "modelCalls=5"]);
    rig.ax(&["wait", "b"]);
    // Its timeout counts from then, and not through the wait for more budget.
    let started = rig.status(waiting.unwrap()["task"].as_str().unwrap())["startedAt"].take();
    assert!(started.as_str().unwrap().parse::<ax_core::Timestamp>().unwrap() > resumed);
    assert_eq!((column(&rig, "b", "score"), model.requests().len()), (json!([1.0; 5].to_vec()), 5));
}
