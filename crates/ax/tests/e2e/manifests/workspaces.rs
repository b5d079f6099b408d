//! Workspaces, and the Tasks that bind them.

use std::fs;

use serde_json::{Value, json};

use super::{apply, manifest, task, try_apply};
use crate::rig::{Rig, is_running, until};

fn workspace(name: &str, content: &str) -> Value {
    manifest("Workspace", name, json!({"files": [{"path": "a", "content": content}]}))
}

fn binding(name: &str) -> Value {
    json!({"workspaces": [{"name": name}]})
}

#[test]
fn several_workspaces_are_bound_and_each_task_has_its_own_copy() {
    let rig = Rig::new();
    rig.write("app/main.txt", "local\n");
    rig.write("app/a", "replaced\n");
    let app =
        manifest("Workspace", "app", json!({"local": {"path": "app"}, "files": [{"path": "a", "content": "over\n"}]}));
    let bindings = json!({"workspaces": [{"name": "app"}, {"name": "notes", "path": "/workspace/app/notes"}]});
    let script = "pwd; cat main.txt a notes/a; echo changed > a; echo mine > notes/a";
    apply(&rig, &["--wait"], &[task("one", script, bindings.clone()), app, workspace("notes", "note\n")]);

    // The deletion sets off a collection, which the Workspaces must outlive, as they must their folder.
    let printed = rig.ax(&["get", "workspace/app", "-o", "yaml"]) + "\n";
    fs::remove_dir_all(rig.work().join("app")).unwrap();
    rig.ax(&["delete", "one"]);
    rig.ax(&["daemon", "stop"]);
    assert!(rig.run_with_input(&["apply", "-f", "-"], printed).out.ends_with("unchanged"));
    apply(&rig, &["--wait"], &[task("two", script, bindings)]);
    assert_eq!(rig.ax(&["logs", "two"]), "/workspace/app\nlocal\nover\nnote");
    rig.ax(&["cp", "task/two:notes/a", "copied"]);
    assert_eq!(fs::read(rig.work().join("copied")).unwrap(), b"mine\n");
}

#[test]
fn what_is_missing_is_waited_for_by_name_across_a_crash() {
    let rig = Rig::new();
    apply(&rig, &[], &[task("t", "cat a", json!({"workspaces": [{"name": "w"}], "gateway": {"name": "g"}}))]);
    let waits = |reason: &str| until(|| Some(rig.status("t")).filter(|status| status["reason"] == reason));
    assert!(waits("WorkspaceMissing")["message"].as_str().unwrap().contains("workspace \"w\""));
    rig.crash();
    apply(&rig, &[], &[workspace("elsewhere/w", "theirs"), workspace("w", "ours")]);
    assert_eq!(waits("GatewayMissing")["phase"], "Pending");
    apply(&rig, &[], &[manifest("Gateway", "g", json!({}))]);
    rig.ax(&["wait", "t"]);
    assert_eq!(rig.ax(&["logs", "t"]), "ours");
}

#[test]
fn a_workspace_that_comes_while_its_tasks_begin_to_wait_wakes_them_all() {
    let rig = Rig::new();
    // They fail as soon as they are woken, on the Workspace's request, and so cost no sandbox.
    let tasks: Vec<_> = (0..200).map(|number| task(&format!("t{number}"), "true", binding("w"))).collect();
    apply(&rig, &[], &tasks);
    apply(&rig, &[], &[manifest("Workspace", "w", json!({"resources": {"requests": {"cpu": "9999"}}}))]);
    assert!(rig.run(&["wait", "--all"]).out.starts_with("0 completed, 200 failed\nUnschedulable (200)"));
}

#[test]
fn a_thousand_tasks_reach_their_outcomes_through_a_crash_and_leave_nothing() {
    let (rig, marker) = (Rig::new(), format!("thousand-{}", std::process::id()));
    let script = |number| {
        format!("read word < a; test $word = shared && echo {marker} > b && exit {}", u8::from(number % 100 == 0))
    };
    let mut all: Vec<_> = (0..1000).map(|number| task(&format!("t{number}"), &script(number), binding("w"))).collect();
    all.push(workspace("w", "shared\n"));
    apply(&rig, &[], &all);
    rig.ax(&["wait", "t301"]);
    rig.crash();
    let done = try_apply(&rig, &["--wait"], &all);
    assert_eq!((done.code, done.out.matches(" unchanged\n").count()), (1, 1001));
    assert!(done.out.contains("990 completed, 10 failed\nError (10):\n  task/t0   exit code 1"), "{}", done.out);
    let tasks = rig.json(&["get", "tasks"])["items"].take();
    for (number, task) in tasks.as_array().unwrap().iter().enumerate() {
        assert_eq!(task["status"]["exitCode"], u8::from(number % 100 == 0), "{task}");
    }

    rig.ax(&["delete", "tasks", "--all"]);
    rig.ax(&["delete", "workspace/w"]);
    until(|| (!rig.has_snapshots()).then_some(()));
    until(|| rig.is_scratch_empty().then_some(()));
    assert!(!is_running(&marker) && !rig.server_folder().join("scratch.old").exists());
    assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains(rig.home().to_str().unwrap()));
}
