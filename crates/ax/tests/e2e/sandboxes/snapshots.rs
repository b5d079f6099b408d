//! Named snapshots, the history of `/tmp`, and what a fork can be given.

use ax_scripted::registry::{Layer, Registry, TestImage};
use ax_scripted::{Answer, ModelServer};
use serde_json::{Value, json};

use crate::models::rig_for;
use crate::rig::{Rig, until};

const WRITE: &str = "echo w > w; echo h > ~/h; echo t > /tmp/t";
const READ: &str = "echo $(cat w ~/h /tmp/t)";

/// Runs ax with `words`, followed by a script as the command.
#[track_caller]
fn sh(rig: &Rig, words: &str, script: &str) -> String {
    rig.ax(&words.split(' ').chain(["--", "sh", "-c", script]).collect::<Vec<_>>())
}

#[track_caller]
fn ax(rig: &Rig, words: &str) -> String {
    rig.ax(&words.split(' ').collect::<Vec<_>>())
}

#[track_caller]
fn assert_refused(rig: &Rig, words: &str, cause: &str) {
    let error = rig.refused(&words.split(' ').collect::<Vec<_>>());
    assert!(error.contains(cause), "{words}: {error}");
}

fn last_seq(rig: &Rig, run: &str) -> Value {
    rig.log(run).pop().unwrap()["seq"].take()
}

/// Writes `NAME.json`, for `ax apply`.
fn write_manifest(rig: &Rig, kind: &str, name: &str, spec: Value) {
    rig.write(&format!("{name}.json"), json!({"kind": kind, "metadata": {"name": name}, "spec": spec}).to_string());
}

/// A model that runs each input as a command, and answers with its output.
fn obedient_model() -> ModelServer {
    ModelServer::start(|seen| {
        let last = seen.body["messages"].as_array().unwrap().last().unwrap();
        match last["role"].as_str() {
            Some("tool") => Answer::text(last["content"].as_str().unwrap()),
            _ => Answer::bash(seen.user_texts.last().unwrap()),
        }
    })
}

#[test]
fn a_snapshot_outlives_its_run_and_starts_every_kind_of_run() {
    let model = obedient_model();
    let rig = rig_for(&model);
    ax(&rig, "create sandbox source");
    sh(&rig, "ssh sandbox/source", WRITE);
    let at = last_seq(&rig, "sandbox/source");
    sh(&rig, "ssh sandbox/source", "echo later > w");
    ax(&rig, &format!("snapshot sandbox/source base --at {at}"));
    ax(&rig, "delete sandbox/source");
    ax(&rig, "gc");
    rig.crash();

    let spec = rig.json(&["get", "snapshot/base"])["spec"].take();
    assert_eq!((&spec["source"], &spec["seq"]), (&json!("sandbox/source"), &at));
    assert!(ax(&rig, "get snapshots").contains("sandbox/source"));
    assert!(ax(&rig, "describe snapshot/base").contains("/tmp"));

    assert_eq!(sh(&rig, "run --snapshot base", &format!("{READ}; echo spoilt > w")), "w h t");
    rig.write("cases", "a\nb\n");
    sh(&rig, "run --snapshot base --name batch --each cases", READ);
    assert_eq!(ax(&rig, "logs batch-1"), "w h t");
    assert!(rig.ax(&["exec", "--snapshot", "base", "--yes", "--input", READ]).contains("w h t"));
    ax(&rig, "create sandbox box --snapshot base");
    let copies = json!([{"text": "c", "to": "/home/agent/c"}]);
    let command = ["sh", "-c", &format!("{READ} $(cat ~/c)")].map(String::from);
    write_manifest(&rig, "Task", "applied", json!({"snapshot": "base", "copies": copies, "command": command}));
    ax(&rig, "apply --wait -f applied.json");
    assert_eq!(ax(&rig, "logs applied"), "w h t c");

    ax(&rig, "delete snapshot/base");
    ax(&rig, "gc");
    rig.crash();
    assert_eq!(sh(&rig, "ssh sandbox/box", READ), "w h t");
    assert!(ax(&rig, "apply -f applied.json").contains("unchanged"));
}

#[test]
fn a_name_is_given_once_and_deleting_it_frees_the_files() {
    let rig = Rig::new();
    sh(&rig, "run --name t", WRITE);
    sh(&rig, "run --name other", WRITE);
    ax(&rig, "snapshot t base");
    ax(&rig, "snapshot t base");
    assert_refused(&rig, "snapshot t base --at 1", "already exists");
    assert_refused(&rig, "snapshot other base", "already exists");
    assert_refused(&rig, "snapshot t late --at 999", "ends at");
    assert_refused(&rig, "snapshot t Upper", "lower-case");

    rig.write("copy.json", ax(&rig, "get snapshot/base -o json").replace("\"base\"", "\"copy\""));
    assert_refused(&rig, "apply -f copy.json", "ax snapshot");
    assert_refused(&rig, "run --snapshot missing -- true", r#"snapshot "missing" not found"#);
    assert_refused(&rig, "run --snapshot base --image busybox -- true", "leave the image out");
    assert_refused(&rig, "run --snapshot base --dir . -- true", "--dir");
    write_manifest(&rig, "Task", "bound", json!({"snapshot": "base", "workspaces": [{"name": "w"}]}));
    assert_refused(&rig, "apply -f bound.json", "binds no Workspace");

    ax(&rig, "delete t");
    ax(&rig, "delete other");
    ax(&rig, "gc");
    assert!(rig.has_snapshots());
    ax(&rig, "delete snapshot/base");
    until(|| (!rig.has_snapshots()).then_some(()));
}

#[test]
fn a_snapshot_keeps_its_image_when_the_tag_moves() {
    let (rig, registry) = (Rig::new(), Registry::start());
    let edition = |text| TestImage::busybox().layer(Layer::new().file("tmp/edition", text)).working_dir("/srv");
    let image = registry.push("agent:1", &edition("one"));
    sh(&rig, &format!("run --name t --image {image}"), &format!("{WRITE}; echo > /workspace/more"));
    ax(&rig, "snapshot t base");
    registry.push("agent:1", &edition("two"));

    let look = format!("{READ} $(cat /tmp/edition) $(pwd)");
    write_manifest(&rig, "Task", "applied", json!({"snapshot": "base", "command": ["sh", "-c", look]}));
    ax(&rig, "apply --wait -f applied.json");
    assert_eq!(ax(&rig, "logs applied"), "w h t one /srv");
    assert!(ax(&rig, "apply -f applied.json").contains("unchanged"));
    ax(&rig, "create sandbox box --snapshot base");
    assert_eq!(sh(&rig, "ssh sandbox/box", &format!("cd /srv; {look}")), "w h t one /srv");
}

#[test]
fn a_snapshot_of_a_run_that_was_given_something_of_the_host_is_the_owners_only() {
    let rig = Rig::new();
    let (address, shown) = (rig.serve(), rig.write("shown", "private"));
    sh(&rig, &format!("run --name private --mount {}", shown.display()), &format!("cp {} w", shown.display()));
    sh(&rig, "run --name public", WRITE);
    ax(&rig, "snapshot private private");
    ax(&rig, "snapshot public public");
    assert_eq!(sh(&rig, "run --name heir --snapshot private", "cat w"), "private");

    assert_eq!(sh(&rig, &format!("--server {address} run --snapshot public"), READ), "w h t");
    assert!(!ax(&rig, &format!("--server {address} get snapshots")).contains("private"));
    for words in [
        "run --snapshot private -- true",
        "get snapshot/private",
        "delete snapshot/private",
        "snapshot private s",
        "logs heir",
    ] {
        assert_refused(&rig, &format!("--server {address} {words}"), "only the server's owner");
    }
}

#[test]
fn a_run_from_a_snapshot_starts_in_its_workspace_and_its_children_get_no_other_snapshot() {
    let rig = Rig::new();
    write_manifest(&rig, "Workspace", "code", json!({}));
    write_manifest(&rig, "Task", "t", json!({"workspaces": [{"name": "code"}], "command": ["sh", "-c", WRITE]}));
    ax(&rig, "apply --wait -f .");
    ax(&rig, "snapshot t base");
    assert_refused(&rig, "snapshot t early --at 1", "not prepared");
    let script = r#"C=$AX_METADATA_URL/v1/children; echo changed > w; echo changed > /tmp/t
        child() { curl -sS "$C/$1?wait&files=$2" -d "{$3 \"command\": [\"cat\", \"w\", \"/tmp/t\"]}"; }
        child a copy > /dev/null; child b none '"snapshot": "base",' > /dev/null
        echo $(pwd; curl -sS $C/a/stdout $C/b/stdout); child c copy '"snapshot": "other",'"#;
    let out = sh(&rig, "run --snapshot base", script);
    assert!(out.starts_with("/workspace/code changed t w t\n") && out.contains("spec.snapshot: a child has"), "{out}");
}

#[test]
fn a_tasks_tmp_has_a_history_but_is_empty_when_its_command_starts_again() {
    let rig = Rig::new();
    let script = r#"echo "found $(ls -A /tmp)$(stat -c %a /tmp)"; echo >> ~/starts; wc -l < ~/starts > /tmp/t
        curl -fsS -X POST $AX_METADATA_URL/metadata/v1alpha1/ax/snapshot > /dev/null; echo saved $(cat /tmp/t)
        [ $(cat /tmp/t) != 1 ] && sleep 1000"#;
    write_manifest(
        &rig,
        "Task",
        "t",
        json!({"command": ["sh", "-c", script], "retry": {"maxRetries": 1, "initialBackoff": "10ms"}}),
    );
    ax(&rig, "apply -f t.json");
    rig.until_printed("t", "saved 2");
    rig.crash();
    rig.until_printed("t", "saved 3");
    ax(&rig, "suspend t");
    ax(&rig, "resume t");
    rig.until_printed("t", "saved 4");
    assert_eq!(ax(&rig, "logs t").matches("found 1777").count(), 4);

    let first = rig.events("t", "files_changed").remove(0)["seq"].take();
    assert_eq!(sh(&rig, &format!("ssh t --at {first}"), "cat /tmp/t"), "1");
    ax(&rig, &format!("cp t:/tmp/t then --at {first}"));
    rig.write("sent", "sent\n");
    ax(&rig, "cp sent t:~/sent");
    ax(&rig, "cp t:~ home");
    let read = |path| std::fs::read_to_string(rig.work().join(path)).unwrap();
    assert_eq!([read("then"), read("home/sent")], ["1\n", "sent\n"]);
    sh(&rig, "fork t --name f", "echo $(cat /tmp/t ~/sent)");
    ax(&rig, "wait f");
    assert!(ax(&rig, "logs f").ends_with("\n4 sent"));
}

#[test]
fn a_fork_of_any_kind_takes_labels_copies_and_variables() {
    let model = obedient_model();
    let rig = rig_for(&model);
    let look = "echo $(cat ~/h ~/given) $X";
    let given = format!("-l new=yes --env X=x --copy {}:~/given", rig.write("given", "given").display());
    sh(&rig, "run --name t -l old=yes", WRITE);
    sh(&rig, &format!("fork t --name f {given}"), look);
    sh(&rig, "run --name r -l old=yes --recovery replay", &format!("echo h >> ~/h; touch ~/given; {look}"));
    ax(&rig, &format!("fork r --name replayed {given}"));
    ax(&rig, "wait --all");
    for fork in ["f", "replayed"] {
        assert_eq!(ax(&rig, &format!("logs {fork}")).lines().last(), Some("h given x"));
    }

    ax(&rig, "create sandbox s -l old=yes");
    sh(&rig, "ssh sandbox/s", WRITE);
    ax(&rig, &format!("fork sandbox/s --name f {given}"));
    rig.ax(&["exec", "--conversation", "c", "-l", "old=yes", "--yes", "--input", WRITE]);
    ax(&rig, &format!("fork conversation/c --name f {given}"));
    ax(&rig, "gc");
    assert_eq!(sh(&rig, "ssh sandbox/f", look), "h given x");
    assert_eq!(sh(&rig, "ssh sandbox/s", "ls ~"), "h");
    assert!(rig.ax(&["exec", "--conversation", "f", "--yes", "--input", look]).contains("h given x"));
    for fork in ["task/f", "sandbox/f", "conversation/f"] {
        assert_eq!(rig.json(&["get", fork])["metadata"]["labels"], json!({"old": "yes", "new": "yes"}));
    }
}
