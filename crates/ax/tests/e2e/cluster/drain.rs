//! A worker that is told to stop hands its runs on.

use ax_scripted::{Answer, Hold, ModelServer, Provider};
use rustix::process::Signal;
use serde_json::json;

use super::{Stores, start};
use crate::manifests::{apply, task};
use crate::rig::until;

#[test]
#[ignore = "needs runsc; scripts/test-cluster runs it"]
fn under_gvisor_a_task_and_a_sandbox_move_with_their_memory_and_a_model_call_is_waited_for() {
    let (stores, hold) = (Stores::new(), Hold::new());
    let model = ModelServer::script(vec![Answer::hold(&hold).then(Answer::text("whole"))]);
    let node = |name, role| {
        let mut node = stores.node(name, role);
        node.own.env.extend(model.env(Provider::OpenAi));
        node
    };
    let [api, mut first] = start([node("api", "api"), node("first", "worker")]);
    let script = r#"mine=kept; echo up
        curl -fsS $OPENAI_BASE_URL/chat/completions -H content-type:application/json \
            -d '{"model": "m", "messages": [{"role": "user", "content": "hi"}]}' | grep -o whole
        until test -e go; do sleep 0.1; done; echo $mine"#;
    let flags = "run -d --debug --name t --runtime gvisor --recovery manual --model openai/m -- sh -ec";
    api.ax(&Vec::from_iter(flags.split(' ').chain([script])));
    api.ax(&["create", "sandbox", "box", "--runtime", "gvisor"]);
    api.ax(&["ssh", "sandbox/box", "--", "sh", "-c", "setsid sleep 4321 <&- >&- 2>&- & echo $! > pid"]);
    hold.wait_until_reached();

    let _second = node("second", "worker").started();
    first.signal(Signal::TERM);
    until(|| (stores.holder("box") == "second").then_some(()));
    assert_eq!(stores.holder("t"), "first");
    hold.release();
    assert_eq!(first.end(), Some(0));

    api.ax(&["ssh", "t", "--", "touch", "go"]);
    api.ax(&["wait", "t"]);
    assert_eq!((api.ax(&["logs", "t"]).as_str(), model.requests().len()), ("up\nwhole\nkept", 1));
    assert!(api.ax(&["ssh", "sandbox/box", "--", "sh", "-c", "cat /proc/$(cat pid)/cmdline"]).contains("4321"));
    assert!(api.events("t", "interrupted").is_empty() && api.events("sandbox/box", "processes_lost").is_empty());
}

#[test]
fn a_draining_worker_takes_no_new_task_and_its_own_moves_without_a_retry() {
    let stores = Stores::new();
    let [api, mut first] = start([stores.node("api", "api"), stores.node("first", "worker")]);
    // The first attempt is slow to stop, and fails when it does. The second fails by itself, and needs the one retry.
    let script = "echo >> attempts; case $(wc -l < attempts) in
        1) trap 'echo stopping; sleep 1; exit 9' TERM; echo up; sleep 1000 & wait;; 2) exit 9;; esac";
    apply(&api, &[], &[task("t", script, json!({"retry": {"maxRetries": 1, "initialBackoff": "10ms"}}))]);
    api.until_printed("t", "up");
    first.signal(Signal::TERM);
    api.until_printed("t", "stopping");
    apply(&api, &[], &[task("late", "true", json!({}))]);
    assert_eq!(first.end(), Some(0));
    assert!(api.events("late", "started").is_empty());

    let _second = stores.node("second", "worker").started();
    api.ax(&["wait", "task", "t", "late"]);
    assert_eq!(api.events("t", "started").len(), 3);
}

#[test]
fn a_worker_that_is_told_to_stop_as_its_lease_ends_does_not_start_again() {
    let stores = Stores::new();
    let mut config = stores.config("late");
    config["cluster"]["lease"] = "2s".into();
    let mut worker = super::Node::new("late", &config).started();
    worker.signal(Signal::STOP);
    until(|| (stores.query("SELECT count(*) FROM ax.servers WHERE expires > now()") == "0").then_some(()));
    worker.signal(Signal::TERM);
    worker.signal(Signal::CONT);
    assert!(worker.end().is_some());
    assert!(!worker.messages().contains("starts again"), "{}", worker.messages());
}
