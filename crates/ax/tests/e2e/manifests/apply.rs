//! Applying, reading back and deleting.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Command;

use ax_scripted::registry::{Registry, TestImage};
use serde_json::{Value, json};

use super::{apply, contents, manifest, task, try_apply};
use crate::rig::Rig;

const TOKEN: &str = "t0ken-that-stays-hidden";
const KINDS: [&str; 5] = ["task", "workspace", "gateway", "model", "secret"];

fn every_kind() -> Vec<Value> {
    vec![
        task("it", "cat a", json!({"workspaces": [{"name": "it"}], "gateway": {"name": "it"}})),
        manifest("Workspace", "it", json!({"files": [{"path": "a", "content": "no: 1\n"}], "skills": {"path": "/s"}})),
        manifest("Gateway", "it", json!({"egress": {"allowlist": {"hosts": [{"host": "*.site.test", "port": 443}]}}})),
        manifest("Model", "it", json!({"secretKey": {"name": "it", "key": "token"}, "parameters": {"topP": 0.5}})),
        manifest("Secret", "it", json!({"token": TOKEN})),
    ]
}

fn each(verb: &str) -> String {
    KINDS.map(|kind| format!("{kind}.ax.io/it {verb}")).join("\n")
}

#[test]
fn applying_again_or_applying_what_get_printed_changes_nothing() {
    let rig = Rig::new();
    assert_eq!(apply(&rig, &["--dry-run"], &every_kind()), each("created (dry run)"));
    assert!(KINDS.iter().all(|kind| rig.ax(&["get", kind, "-o", "name"]).is_empty()));
    let done = try_apply(&rig, &["--wait"], &every_kind());
    assert_eq!((done.code, done.out), (0, format!("{}\n1 completed", each("created"))));
    assert!(done.err.contains("workspace/it: spec.skills.path"), "{}", done.err);
    assert_eq!(apply(&rig, &[], &every_kind()), each("unchanged"));
    for kind in KINDS {
        for form in ["yaml", "json"] {
            let printed = rig.ax(&["get", kind, "-o", form]) + "\n";
            assert_eq!(rig.run_with_input(&["apply", "-f", "-"], printed).out, format!("{kind}.ax.io/it unchanged"));
        }
    }
    assert_eq!((rig.ax(&["logs", "it"]).as_str(), &rig.status("it")["attempts"]), ("no: 1", &json!(1)));
    for shown in ["task/it", "workspace/it"] {
        assert!(rig.ax(&["describe", shown]).contains("SkillsNotInstalled"));
    }
    assert!(rig.ax(&["get", "gateways"]).contains("*.site.test:443"));
    let names = KINDS.map(|kind| format!("{kind}/it"));
    assert_eq!(rig.ax(&[&["delete"], &names.each_ref().map(String::as_str)[..]].concat()), each("deleted"));
    assert!(rig.refused(&["get", "model/it"]).contains("not found"));
}

#[test]
fn all_five_kinds_and_an_image_from_a_registry_run_to_completed_as_each_user() {
    let registry = Registry::start();
    let mut manifests = every_kind();
    let script = "cat a; busybox true && echo \"$AX_WORKSPACES_YAML\"";
    manifests[0]["spec"]["command"][2] = script.into();
    manifests[0]["spec"]["image"] = registry.push("tools:1", &TestImage::busybox()).into();
    for rig in Rig::for_each_user() {
        assert!(apply(&rig, &["--wait"], &manifests).ends_with("1 completed"));
        let out = rig.ax(&["logs", "it"]);
        assert!(out.starts_with("no: 1\n") && out.contains("kind: Workspace") && !out.contains("content"), "{out}");
    }
}

#[test]
fn bash_completes_commands_and_their_flags() {
    let script = Rig::new().ax(&["completion", "bash"])
        + "\ntry() { COMP_WORDS=(ax \"$@\") COMP_CWORD=$#; _ax ax \"${COMP_WORDS[-1]}\" \"${COMP_WORDS[-2]}\"; echo $COMPREPLY; }
           try appl; try apply --dr";
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, script).unwrap();
    assert_eq!(Command::new("bash").arg(file.path()).output().unwrap().stdout, b"apply\n--dry-run\n");
}

#[test]
fn one_refusal_applies_nothing_and_names_the_way_out() {
    let rig = Rig::new();
    apply(&rig, &["--wait"], &[task("old", "true", json!({}))]);
    let new = [manifest("Workspace", "w", json!({})), task("new", "true", json!({})), task("old", "false", json!({}))];
    let done = try_apply(&rig, &[], &new);
    assert!(
        done.code == 1 && done.err.contains("task/old: spec.command") && done.err.contains("delete the Task"),
        "{done:?}"
    );
    assert_eq!(rig.ax(&["get", "-o", "name"]) + &rig.ax(&["get", "workspaces", "-o", "name"]), "task/old");

    assert!(try_apply(&rig, &[], &[task("t", "true", json!({"image": "Python"}))]).err.contains("task/t: spec.image"));

    rig.write("folder/a.yaml", "apiVersion: ax.io/v1alpha1\nkind: Workspace\n");
    rig.write("folder/b.yaml", "apiVersion: ax.io/v1alpha1\nkind: Task\nspec:\n  comand: [ls]\n");
    assert!(rig.refused(&["apply", "-f", "folder"]).starts_with("folder/b.yaml:4:3: unknown key \"comand\""));
    assert_eq!(rig.ax(&["apply", "-f", "folder/a.yaml"]), "workspace.ax.io/default-workspace created");
    assert!(rig.refused(&["run", "--env", "AX_TASK_YAML=x", "--", "true"]).contains("ax sets AX_TASK_YAML itself"));
}

#[test]
fn a_secret_is_never_printed_or_stored_as_it_is() {
    let rig = Rig::new();
    let secret = |value: &str| [manifest("Secret", "s", json!({"token": value}))];
    apply(&rig, &[], &secret(TOKEN));
    for command in [&["get", "secrets", "-o", "wide"][..], &["get", "secret/s", "-o", "yaml"], &["describe", "secrets"]]
    {
        let shown = rig.ax(command);
        assert!(shown.contains("token") && !shown.contains(TOKEN), "{shown}");
    }
    rig.crash();
    assert!(!contents(&rig.home()).iter().any(|file| String::from_utf8_lossy(file).contains(TOKEN)));
    assert!(apply(&rig, &[], &secret(TOKEN)).ends_with("unchanged"));
    assert!(apply(&rig, &[], &secret("another")).ends_with("configured"));

    rig.crash();
    fs::remove_file(rig.server_folder().join("secrets.key")).unwrap();
    assert!(apply(&rig, &[], &secret("another")).ends_with("configured"));
}

#[test]
fn resources_are_selected_paged_and_watched() {
    let rig = Rig::new();
    let model = |number: usize, name: &str| {
        let mut model = manifest("Model", &format!("m{number}"), json!({"model": name}));
        model["metadata"]["labels"] = json!({"last": (number >= 1000).to_string()});
        model
    };
    apply(&rig, &[], &(0..1002).map(|number| model(number, "a")).collect::<Vec<_>>());
    assert_eq!(rig.ax(&["get", "models", "-o", "name"]).lines().count(), 1002);
    let mut watch = rig.spawn(&["watch", "models", "-l", "last=true", "-o", "json"]);
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut next = || {
        let seen: Value = serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap();
        json!([seen["metadata"]["name"], seen["spec"]["model"], seen["deleted"]])
    };
    assert_eq!([next(), next()], [json!(["m1000", "a", null]), json!(["m1001", "a", null])]);
    apply(&rig, &[], &[model(0, "b"), model(1000, "b")]);
    assert_eq!(next(), json!(["m1000", "b", null]));
    rig.ax(&["delete", "model", "m1001"]);
    assert_eq!(next(), json!(["m1001", "a", true]));
    watch.kill().and_then(|()| watch.wait()).unwrap();
}

#[test]
fn a_suspended_task_goes_on_from_its_files() {
    let rig = Rig::new();
    apply(&rig, &[], &[task("t", "test -e seen && exit; touch seen; echo first; exec sleep 1000", json!({}))]);
    rig.until_printed("t", "first");
    assert_eq!(rig.ax(&["suspend", "t"]), "task.ax.io/t suspended");
    assert_eq!(rig.status("t")["phase"], "Suspended");
    rig.ax(&["resume", "t"]);
    assert_eq!(rig.ax(&["wait", "t"]), "1 completed");
    assert_eq!(rig.ax(&["suspend", "t"]), "task.ax.io/t unchanged (Completed)");
}
