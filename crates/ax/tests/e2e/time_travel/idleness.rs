//! Suspension, freezing and sleep.

use ax_scripted::{Answer, Hold, ModelServer};
use serde_json::json;

use super::{last_seq, look, until_reason};
use crate::manifests::{apply, manifest, task};
use crate::models::{agent, rig_for};
use crate::rig::{Rig, is_running, until};
use crate::runtimes::on_each_runtime;

on_each_runtime!(a_task_that_only_sleeps_is_frozen_but_not_suspended_and_wakes_by_itself, |runtime| {
    let rig = Rig::new();
    let spec = json!({"idle": {"freezeAfter": "200ms", "suspendAfter": "500ms"}, "sandbox": {"runtime": runtime}});
    let sleeps = [
        ("sleep", "sleep 4"),
        ("select", "python3 -c 'import select; select.select([], [], [], 4)'"),
        ("asyncio", "python3 -c 'import asyncio; asyncio.run(asyncio.sleep(4))'"),
        ("timeout", "timeout 4 sleep infinity"),
        ("alarm", "perl -e '$SIG{ALRM} = sub {}; alarm 4; sleep'"),
    ];
    apply(&rig, &[], &sleeps.map(|(name, sleep)| task(name, &format!("{sleep}; echo awake"), spec.clone())));
    for (name, _) in sleeps {
        rig.ax(&["wait", name]);
        assert_eq!((rig.ax(&["logs", name]), rig.events(name, "started").len()), ("awake".into(), 1), "{name}");
    }
    assert!(!rig.events("sleep", "frozen").is_empty());
});

#[test]
fn a_task_that_would_never_go_on_by_itself_is_suspended() {
    let rig = Rig::new();
    apply(&rig, &[], &[task("t", "sleep infinity & wait", json!({"idle": {"suspendAfter": "200ms"}}))]);
    until_reason(&rig, "t", "Idle");
}

#[test]
fn a_suspended_task_holds_nothing_and_resumes_with_its_files_and_its_home() {
    for rig in Rig::for_each_user() {
        let marker = format!("held-{}", rig.folder.path().display());
        let script = format!("echo run >> file; echo run >> ~/file; cat file ~/file | wc -l; sleep 1000 # {marker}");
        rig.ax(&["run", "-d", "--name", "t", "--", "sh", "-c", &script]);
        rig.until_printed("t", "2");
        assert_eq!(rig.ax(&["suspend", "t"]), "task.ax.io/t suspended");
        until(|| (!is_running(&marker) && rig.is_scratch_empty()).then_some(()));
        rig.crash();
        rig.ax(&["resume", "t"]);
        rig.until_printed("t", "4");
    }
}

#[test]
fn a_failed_snapshot_leaves_the_task_running_and_says_why() {
    let rig = Rig::new();
    let script = "mkdir -p $(printf 'd/%.0s' $(seq 300)); echo made; sleep 1000";
    rig.ax(&["run", "-d", "--debug", "--name", "t", "--", "sh", "-c", script]);
    rig.until_printed("t", "made");
    assert!(rig.refused(&["suspend", "t"]).contains("nested more than 256 deep"));
    assert!(rig.ax(&["describe", "t"]).contains("SnapshotFailed"));
    rig.ax(&["ssh", "t", "--", "rm", "-r", "d"]);
    assert_eq!(rig.status("t")["attempts"], 1);
    assert_eq!(rig.ax(&["suspend", "t"]), "task.ax.io/t suspended");
}

#[test]
fn a_frozen_task_lends_its_cpu_and_a_busy_one_is_never_frozen() {
    let rig = Rig::new();
    let idle = json!({"freezeAfter": "300ms", "suspendAfter": "600ms"});
    let all = json!({"requests": {"cpu": std::thread::available_parallelism().unwrap().get()}});
    let tasks = [
        task("a", "sleep 1000", json!({"idle": {"freezeAfter": "100ms"}, "resources": all, "debug": true})),
        task("b", "true", json!({"resources": all})),
        task("computes", "timeout 2 sh -c 'while :; do :; done'; true", json!({"idle": idle})),
        task("forks", "for _ in $(seq 20); do sleep 0.1; done", json!({"idle": idle})),
        task("sleeps", "sleep 1", json!({})),
    ];
    apply(&rig, &[], &tasks);
    rig.ax(&["wait", "b", "computes", "forks", "sleeps"]);
    for name in ["computes", "forks", "sleeps"] {
        assert_eq!((rig.events(name, "frozen").len(), rig.events(name, "started").len()), (0, 1), "{name}");
    }
    until_reason(&rig, "a", "Frozen");
    rig.ax(&["ssh", "a", "--", "true"]);
    until(|| rig.events("a", "thawed").pop());
    until_reason(&rig, "a", "Frozen");
    rig.ax(&["cancel", "a"]);
    assert_eq!(rig.status("a")["exitCode"], 143);
}

#[test]
fn a_task_that_waits_for_its_model_is_frozen_at_once_and_thawed_by_the_answer() {
    let hold = Hold::new();
    let model = ModelServer::script(vec![Answer::hold(&hold).then(Answer::text("late"))]);
    let rig = rig_for(&model);
    let idle = json!({"freezeAfter": "1h", "suspendAfter": "1h"});
    let spec = json!({"command": &agent("", "", "print(ask('hi'))")[4..], "model": {"name": "openai/m"}, "idle": idle});
    apply(&rig, &[], &[manifest("Task", "t", spec)]);
    assert!(until_reason(&rig, "t", "Frozen")["message"].as_str().unwrap().contains("gateway"));
    hold.release();
    rig.ax(&["wait", "t"]);
    assert_eq!(rig.ax(&["logs", "t"]), "late");
}

#[test]
fn a_task_sleeps_until_a_time_across_a_crash_and_an_empty_one_until_a_shell() {
    let rig = Rig::new();
    apply(&rig, &[], &[manifest("Task", "empty", json!({"debug": true}))]);
    rig.ax(&["ssh", "empty", "--", "touch", "kept"]);
    let script = r#"test -e time || date -u -d '3 seconds' +%FT%TZ > time; echo awake >> log
        curl -fsS -X POST "$AX_METADATA_URL/metadata/v1alpha1/ax/sleep?until=$(cat time)"; cat log"#;
    rig.ax(&["run", "-d", "--name", "t", "--", "sh", "-ec", script]);
    until(|| (!rig.events("t", "waiting").is_empty()).then_some(()));
    assert_eq!(rig.events("t", "waiting")[0]["reason"], "Sleeping");
    rig.ax(&["suspend", "empty"]);
    rig.crash();
    rig.ax(&["wait", "t"]);
    assert_eq!(rig.ax(&["logs", "t"]), "that time has passed\nawake\nawake");

    rig.ax(&["resume", "empty"]);
    until_reason(&rig, "empty", "Idle");
    assert_eq!(look(&rig, "empty", &last_seq(&rig, "empty"), "ls"), "kept");
    assert_eq!(rig.ax(&["ssh", "empty", "--", "ls"]), "kept");
}

#[test]
fn a_pause_goes_unnoticed_by_a_shell_and_leaves_a_stopped_job_stopped() {
    let rig = Rig::new();
    let script = r#"set -m; sleep 1000 & kill -STOP $!; stopped=$!
        for _ in $(seq 30); do curl -fsS -X POST -o /dev/null $AX_METADATA_URL/metadata/v1alpha1/ax/snapshot || exit; done
        cut -d' ' -f3 /proc/$stopped/stat"#;
    assert_eq!(rig.ax(&["run", "--", "bash", "-c", script]), "T");
}
