//! `ax apply`, and the Workspaces, Gateways, Models and Secrets that it stores.

mod apply;
mod models;
mod owner;
mod queue;
mod workspaces;

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::rig::{Done, Rig, repository};

/// For a Secret, `spec` is its `stringData`.
pub(crate) fn manifest(kind: &str, name: &str, spec: Value) -> Value {
    let (atespace, name) = name.split_once('/').unwrap_or(("default", name));
    let key = if kind == "Secret" { "stringData" } else { "spec" };
    json!({"apiVersion": "ax.io/v1alpha1", "kind": kind, "metadata": {"name": name, "atespace": atespace}, key: spec})
}

/// A Task that runs `script`, with the keys of `more`.
pub(crate) fn task(name: &str, script: &str, mut more: Value) -> Value {
    more["command"] = json!(["sh", "-c", script]);
    manifest("Task", name, more)
}

pub(crate) fn try_apply(rig: &Rig, flags: &[&str], manifests: &[Value]) -> Done {
    rig.run_with_input(&[&["apply", "-f", "-"], flags].concat(), json!({"items": manifests}).to_string())
}

#[track_caller]
pub(crate) fn apply(rig: &Rig, flags: &[&str], manifests: &[Value]) -> String {
    let done = try_apply(rig, flags, manifests);
    assert_eq!(done.code, 0, "{done:?}");
    done.out
}

/// The content of every file below `folder`.
pub(crate) fn contents(folder: &Path) -> Vec<Vec<u8>> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| if path.is_dir() { contents(&path) } else { Vec::from_iter(fs::read(path)) }).collect()
}

#[test]
fn the_habits_of_kubectl_work() {
    let rig = Rig::new();
    let all = [manifest("Workspace", "w", json!({})), task("t", "true", json!({})), task("team/u", "true", json!({}))];
    apply(&rig, &["--wait"], &all);
    assert_eq!(rig.ax(&["get", "all", "-o", "name"]), "task/t\nworkspace/w");
    assert_eq!(rig.ax(&["get", "gateways,tasks", "-n", "team", "-o", "name"]), "task/u");
    rig.write("all.json", json!({"items": all}).to_string());
    assert_eq!(rig.run(&["delete", "-f", "all.json", "t"]).code, 2);
    assert_eq!(rig.ax(&["delete", "-f", "all.json"]).lines().count(), 3);
    assert_eq!(rig.ax(&["get", "all", "-A", "-o", "name"]), "");
    apply(&rig, &["--wait"], &all);
    assert!(rig.refused(&["delete", "all"]).contains("not found"));
    assert_eq!(rig.ax(&["delete", "all", "--all"]).lines().count(), 2);
    assert_eq!(rig.ax(&["get", "all", "-A", "-o", "name"]), "task/u");
}

#[test]
fn the_help_of_each_command_opens_with_what_the_command_does() {
    let rig = Rig::on_sqlite();
    let help = rig.ax(&["--help"]);
    let commands = Vec::from_iter(
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty()),
    );
    assert!(commands.len() > 30, "{help}");
    for line in commands.iter().filter(|line| !line.starts_with("   ") && !line.starts_with("  help")) {
        let (name, about) = line.trim().split_once(' ').unwrap();
        let own = rig.ax(&[name, "--help"]);
        assert!(own.starts_with(about.trim().split(" [").next().unwrap()), "{name}: {own}");
    }
}

#[test]
fn a_client_generated_from_generation_a_drives_every_rpc() {
    let (rig, here) = (Rig::new(), repository("crates/ax/tests/e2e/manifests"));
    let python = |arguments: &[&str]| {
        let mut command = Command::new(repository(".cache/python/bin/python"));
        let done =
            command.args(arguments).current_dir(&here).env_clear().env("PYTHONPATH", rig.work()).output().unwrap();
        assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
        done.stdout
    };
    let [messages, stubs] = ["python", "grpc_python"].map(|what| format!("--{what}_out={}", rig.work().display()));
    python(&["-m", "grpc_tools.protoc", "-I.", &messages, &stubs, "generation_a.proto"]);
    assert_eq!(python(&["generation_a.py", &rig.serve()]), b"19\n");
}
