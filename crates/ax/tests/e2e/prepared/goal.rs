//! A binding's `goal`.

use ax_scripted::{Answer, Hold, ModelServer, Provider};
use serde_json::{Value, json};

use super::workspace;
use crate::manifests::{apply, manifest, task, try_apply};
use crate::rig::{Rig, until};

fn with_goal(name: &str, goal: &str, env: &Value) -> Value {
    task(name, "cat a", json!({"workspaces": [{"name": "w", "goal": goal}], "env": env}))
}

fn model(server: &ModelServer) -> [Value; 2] {
    let (url, key) = (server.base_url(Provider::Anthropic), json!({"name": "s", "key": "k"}));
    let spec = json!({"provider": "anthropic", "model": "m", "baseUrl": url, "secretKey": key});
    [manifest("Secret", "s", json!({"k": ax_scripted::KEY})), manifest("Model", "default", spec)]
}

#[test]
fn the_planner_works_on_a_goal_once_after_setup_unasked_and_through_a_crash() {
    let hold = Hold::new();
    let server = ModelServer::script(vec![Answer::bash("pwd >> a"), Answer::hold(&hold), Answer::text("ready")]);
    let rig = &Rig::new();
    workspace(rig, json!({"setup": {"commands": ["echo setup > a"]}}));
    let tasks = ["a", "b"].map(|name| with_goal(name, "note the folder", &json!([])));
    apply(rig, &[], &[tasks.clone(), model(&server)].concat());
    hold.wait_until_reached();
    rig.crash();
    apply(rig, &["--wait"], &[&tasks[..], &[with_goal("c", "note the folder", &json!([]))]].concat());
    for name in ["a", "b", "c"] {
        assert_eq!(rig.ax(&["logs", name]), "setup\n/workspace/w");
    }
    let requests = server.requests();
    assert!(requests.len() == 3 && requests[0].user_texts[0].ends_with("note the folder"));
    assert_eq!(rig.json(&["get", "conversations"])["items"], json!([]));
    let step = rig.json(&["get", "conversations", "-l", "ax.io/workspace=w"])["items"][0].take();
    assert_eq!(step["spec"]["budget"]["timeout"], "10m");
}

#[test]
fn a_goal_without_a_model_or_past_its_time_fails_the_task() {
    let (rig, hold) = (&Rig::new(), Hold::new());
    let server = ModelServer::script(vec![Answer::hold(&hold)]);
    workspace(rig, json!({}));
    let failure = |name, env| {
        assert_eq!(try_apply(rig, &["--wait"], &[with_goal(name, "anything", &env)]).code, 1);
        rig.status(name)["message"].as_str().unwrap().to_owned()
    };
    assert!(failure("a", json!([])).contains("its goal needs a model"));
    apply(rig, &[], &model(&server));
    assert!(
        failure("b", json!([{"name": "AX_BOOTSTRAP_TIMEOUT", "value": "200ms"}]))
            .contains("not done within its timeout")
    );
}

#[test]
fn a_goal_that_the_planner_gives_up_fails_the_task_and_is_tried_again_for_the_next() {
    let answers =
        [Answer::text("**Goal not met:** no compiler"), Answer::bash("echo set up > a"), Answer::text("ready")];
    let (rig, server) = (&Rig::new(), ModelServer::script(answers.into()));
    workspace(rig, json!({}));
    apply(rig, &[], &model(&server));
    assert_eq!(try_apply(rig, &["--wait"], &[with_goal("a", "build", &json!([]))]).code, 1);
    assert!(rig.status("a")["message"].as_str().unwrap().contains("the planner says: no compiler"));
    apply(rig, &["--wait"], &[with_goal("b", "build", &json!([]))]);
    assert_eq!(rig.ax(&["logs", "b"]), "set up");
}

#[test]
fn a_goal_stops_at_the_limits_of_its_tasks_budget() {
    let (rig, server) = (&Rig::new(), ModelServer::start(|_| Answer::bash("true")));
    workspace(rig, json!({}));
    apply(rig, &[], &model(&server));
    let mut limited = with_goal("a", "go on for ever", &json!([]));
    limited["spec"]["budget"] = json!({"modelCalls": 2});
    try_apply(rig, &["--wait"], &[limited]);
    assert_eq!((server.requests().len(), rig.status("a")["reason"].as_str()), (2, Some("WorkspaceFailed")));
}

#[test]
fn a_goal_and_its_task_spend_one_budget() {
    let (rig, server) = (&Rig::new(), ModelServer::script(vec![Answer::bash("echo done > a"), Answer::text("ready")]));
    workspace(rig, json!({}));
    apply(rig, &[], &model(&server));
    let mut limited = with_goal("a", "write a", &json!([]));
    let call = r#"curl -s "$ANTHROPIC_BASE_URL/v1/messages" -d '{"model": "m", "max_tokens": 9, "messages": []}'"#;
    limited["spec"]["command"] = json!(["sh", "-c", call]);
    (limited["spec"]["model"], limited["spec"]["budget"]) = (json!({"name": "default"}), json!({"modelCalls": 2}));
    apply(rig, &[], &[limited]);
    until(|| (rig.status("a")["reason"] == "BudgetExceeded").then_some(()));
    assert_eq!(server.requests().len(), 2);
}
