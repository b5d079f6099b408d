//! What a Task's command can count on.

mod built_images;
mod debugging;
mod image_cache;
mod images;
mod limits;
mod notify;

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::rig::{Rig, finish, repository};

/// Runs a script, named from this folder, which must succeed.
pub(crate) fn python(rig: &Rig, script: &str, arguments: &[&str]) -> String {
    let child = Command::new(repository(".cache/python/bin/python"))
        .arg("-B")
        .arg(repository("crates/ax/tests/e2e/runner").join(script))
        .args(arguments)
        .envs(rig.env.clone())
        .env("AX", env!("CARGO_BIN_EXE_ax"))
        .current_dir(rig.work())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    let done = finish(child.unwrap());
    assert_eq!(done.code, 0, "{}\n{}", done.out, done.err);
    done.out
}

/// Creates a Task from a spec, as the owner or, at a server's `HOST:PORT`, as another user.
fn create(rig: &Rig, address: Option<&str>, name: &str, spec: Value) {
    let manifest = json!({"apiVersion": "ax.io/v1alpha1", "kind": "Task", "metadata": {"name": name}, "spec": spec});
    let server = address.map_or(Vec::new(), |address| vec!["--server", address]);
    let done = rig.run_with_input(&[&server[..], &["apply", "-f", "-"]].concat(), manifest.to_string());
    assert_eq!(done.code, 0, "{done:?}");
}

/// The status of a Task, once it has ended.
fn outcome(rig: &Rig, task: &str) -> Value {
    rig.run(&["wait", task]);
    rig.status(task)
}

#[test]
fn a_command_reads_its_task_from_a_variable_and_from_the_endpoint() {
    let rig = Rig::new();
    let script = r#"printf %s "$AX_TASK_YAML" > variable; cd /tmp
        curl -fsS --http2-prior-knowledge $AX_METADATA_URL/healthz && curl -fsS "$AX_METADATA_URL/readyz?check=workspace"
        curl -fsS -o task -w '%{content_type}\n' $AX_METADATA_URL/metadata/v1alpha1/ax/task && cmp task ~-/variable
        curl -s -o /dev/null -w "%{http_code} ${AX_WORKSPACES_YAML-unset}" $AX_METADATA_URL/metadata/v1alpha1/ax/workspaces"#;
    let out = rig.ax(&["run", "--name", "reader", "-l", "a=b", "--", "bash", "-ec", script]);
    assert_eq!(out, "ok\nok\napplication/yaml\n404 unset");
    rig.ax(&["cp", "task/reader:variable", "."]);
    let task = std::fs::read_to_string(rig.work().join("variable")).unwrap();
    for line in ["kind: Task", "  name: reader", "    a: b", "  phase: Running"] {
        assert!(task.lines().any(|found| found == line), "{task}");
    }
}

#[test]
fn a_cancel_asks_the_whole_group_to_end_and_kills_it_ten_seconds_later() {
    let rig = Rig::new();
    let script = "(trap 'echo child was asked; exit' TERM; echo ready; sleep 1000 & wait) &
        trap 'echo parent stays' TERM; while :; do sleep 1000 & wait; done";
    rig.ax(&["run", "-d", "--name", "deaf", "--", "sh", "-c", script]);
    rig.until_printed("deaf", "ready");
    let start = Instant::now();
    rig.ax(&["cancel", "deaf"]);
    assert!(start.elapsed() >= Duration::from_secs(10));
    assert!(rig.ax(&["logs", "deaf"]).contains("child was asked"));
    let status = rig.status("deaf");
    assert_eq!((&status["reason"], &status["exitCode"]), (&"Cancelled".into(), &137.into()));
}
