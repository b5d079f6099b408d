//! The queue, and retries.

use serde_json::{Value, json};

use super::{apply, manifest, task, try_apply};
use crate::rig::{Rig, until};

/// A request for the whole server.
fn everything() -> Value {
    json!({"resources": {"requests": {"cpu": std::thread::available_parallelism().unwrap().to_string()}}})
}

#[test]
fn tasks_wait_for_room_and_atespaces_take_turns() {
    let rig = Rig::new();
    apply(&rig, &[], &[task("hog", "echo up; exec sleep 1000", everything())]);
    rig.until_printed("hog", "up");
    let names = ["a/a1", "a/a2", "a/a3", "b/b1", "b/b2"];
    apply(&rig, &[], &names.map(|name| task(name, "true", everything())));
    let status = rig.json(&["get", "a1", "-a", "a"])["status"].take();
    assert!(status["reason"] == "Queued" && status["message"].as_str().unwrap().contains("cpu"), "{status}");

    let done =
        try_apply(&rig, &["--wait"], &[task("huge", "true", json!({"resources": {"requests": {"memory": "999Ti"}}}))]);
    assert!(done.code == 1 && done.out.contains("Unschedulable") && done.out.contains("999Ti"), "{done:?}");
    apply(&rig, &["--wait"], &[task("small", "true", json!({}))]);

    rig.ax(&["delete", "huge", "small", "hog"]);
    rig.ax(&["wait", "--all", "-A"]);
    let mut tasks = rig.json(&["get", "-A"])["items"].take().as_array().unwrap().clone();
    tasks.sort_by_key(|task| task["status"]["startedAt"].as_str().unwrap().parse::<ax_core::Timestamp>().unwrap());
    let order: Vec<_> = tasks.iter().map(|task| task["metadata"]["name"].as_str().unwrap()).collect();
    assert!(order == ["a1", "b1", "a2", "b2", "a3"] || order == ["b1", "a1", "b2", "a2", "a3"], "{order:?}");
}

#[test]
fn a_queued_task_keeps_the_workspace_that_it_found_until_its_own_spec_changes() {
    let rig = Rig::new();
    let workspace = |name, content: &str| {
        let mut spec = everything();
        spec["files"] = json!([{"path": "a", "content": content}]);
        manifest("Workspace", name, spec)
    };
    let reader = |name, bound: &str| task(name, "cat a; ls ..", json!({"workspaces": [{"name": bound}]}));
    apply(&rig, &[], &[task("hog", "echo up; exec sleep 1000", everything())]);
    rig.until_printed("hog", "up");
    apply(&rig, &[], &[workspace("w", "old "), reader("kept", "w"), reader("changed", "w")]);
    until(|| ["kept", "changed"].iter().all(|name| !rig.events(name, "prepared").is_empty()).then_some(()));
    apply(&rig, &[], &[workspace("w", "new "), workspace("v", "other "), reader("changed", "v")]);
    rig.ax(&["delete", "hog"]);
    rig.ax(&["wait", "--all"]);
    assert_eq!([rig.ax(&["logs", "kept"]), rig.ax(&["logs", "changed"])], ["old w", "other v"]);
}

#[test]
fn no_task_starts_on_room_that_it_got_before_its_workspace_lent_it_a_request() {
    let rig = Rig::new();
    apply(
        &rig,
        &[],
        &[task("hog", "echo up; exec sleep 1000", everything()), manifest("Workspace", "w", everything())],
    );
    rig.until_printed("hog", "up");
    let names: Vec<_> = (0..60).map(|index| format!("t{index}")).collect();
    let bound = |name: &String| task(name, "true", json!({"workspaces": [{"name": "w"}]}));
    // Each Task that is turned away has the queue read, while others are being prepared.
    std::thread::scope(|scope| {
        for part in names.chunks(15) {
            scope.spawn(|| part.iter().for_each(|name| drop(apply(&rig, &[], &[bound(name)]))));
        }
    });
    until(|| names.iter().all(|name| !rig.events(name, "prepared").is_empty()).then_some(()));
    let started = Vec::from_iter(names.iter().filter(|name| !rig.events(name, "started").is_empty()));
    assert!(started.is_empty(), "{started:?}");
}

#[test]
fn a_retry_backs_off_on_the_files_that_were_left_and_gives_up_in_the_end() {
    let rig = Rig::new();
    let retry = |most: u32| json!({"retry": {"maxRetries": most, "initialBackoff": "100ms"}});
    let script = "echo >> tries; test $(wc -l < tries) = 3";
    let done = try_apply(&rig, &["--wait"], &[task("lucky", script, retry(5)), task("unlucky", script, retry(1))]);
    assert!(
        done.code == 1 && done.out.ends_with("1 completed, 1 failed\nError (1):\n  task/unlucky   exit code 1"),
        "{done:?}"
    );
    assert_eq!([&rig.status("lucky")["attempts"], &rig.status("unlucky")["attempts"]], [3, 2]);
    let time = |event: &Value| event["time"].as_str().unwrap().parse::<ax_core::Timestamp>().unwrap();
    let starts: Vec<_> = rig.events("lucky", "started").iter().map(time).collect();
    assert!(starts[2].duration_since(starts[1]).as_millis() >= 200, "{starts:?}");
}
