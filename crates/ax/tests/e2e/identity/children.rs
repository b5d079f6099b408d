//! The life of child Tasks.

use serde_json::{Value, json};

use super::{apply, run_script};
use crate::rig::{Rig, is_running, until};

/// The children of a Task, oldest first.
pub(super) fn children_of(rig: &Rig, task: &str) -> Vec<String> {
    rig.events(task, "child_created").iter().map(|event| event["task"].as_str().unwrap().into()).collect()
}

fn tasks(rig: &Rig) -> Vec<Value> {
    serde_json::from_value(rig.json(&["get", "tasks"])["items"].take()).unwrap()
}

#[test]
fn a_task_creates_awaits_and_reads_a_child_with_curl_and_no_network() {
    for rig in Rig::for_each_user() {
        rig.write("given", "given ");
        let text = r#"printf written > written
            child 'c?wait' 'cat given written; echo; api identity; echo oops >&2
                rm given; truncate -s 200000 sparse; echo end >> sparse; truncate -s 400000 sparse; cksum < sparse > sum; exit 3' |
                field '["status"]["exitCode"]'
            api children/c/stdout; api children/c/stderr; cat given
            [ "$(api children/c/files/sparse | cksum)" = "$(api children/c/files//workspace/sum)" ] && echo same
            api children/c/files/given; api children/c/files/%2e 2>&1 | grep -c 'is a folder'
            child 'bare?wait&files=none' 'ls -A; echo bare' > /dev/null; api children/bare/stdout
            api children/c -X DELETE; api children | field '["items"][0]["name"]'"#;
        let out = run_script(&rig, "p", "--dir .", text);
        let child = &children_of(&rig, "p")[0];
        let missing = format!("task/{child} has no file /workspace/given");
        let id = "spiffe://ax.local/atespace/default/task/p/child/c";
        assert_eq!(out, ["3", "given written", id, "oops", "given same", &missing, "1", "bare", "bare"].join("\n"));
        assert!(rig.ax(&["describe", "p"]).contains("└─ Completed   task/p-bare-"));
    }
}

#[test]
fn a_child_starts_where_its_parent_does_on_the_workspace_that_it_got() {
    let rig = Rig::new();
    apply(&rig, "Workspace", "w", "spec", json!({"files": [{"path": "work.sh", "content": "pwd; cat note"}]}));
    let text = r#"echo noted > note; U=$AX_METADATA_URL/v1/children/c
        curl -fsSo /dev/null "$U?wait" -d '{"command": ["sh", "work.sh"]}'; curl -fsS $U/stdout"#;
    apply(&rig, "Task", "p", "spec", json!({"command": ["sh", "-c", text], "workspaces": [{"name": "w"}]}));
    rig.ax(&["wait", "p"]);
    assert_eq!(rig.ax(&["logs", "p"]), "/workspace/w\nnoted");
}

#[test]
fn bad_requests_say_what_is_wrong_and_create_nothing() {
    let rig = Rig::new();
    run_script(&rig, "other", "", "child 'c?wait' true");
    let theirs = &children_of(&rig, "other")[0];
    let text = format!(
        r#"api children/c -d 'command: [ls]'; api children/c -d '{{"comand": ["ls"]}}'; api children/c -d '{{}}'
        child Upper true; child 'c?wiat' true; child 'c?wait=soon' true; api children -d '{{}}'
        api children/c; api children/{theirs}/stdout; api children/other -X DELETE; api children"#
    );
    let out = run_script(&rig, "p", "", &text);
    let expected = [
        "spec in JSON",
        r#"did you mean "command""#,
        "a child needs one",
        "lower-case",
        "unknown parameter",
        "soon",
        "name the child",
        "has no child",
        "has no child",
        "has no child",
        r#"{"items":[]}"#,
    ];
    assert!(out.lines().count() == expected.len() && out.lines().zip(expected).all(|(a, b)| a.contains(b)), "{out}");
}

#[test]
fn a_parent_that_starts_again_finds_its_child_and_the_child_says_things_once() {
    let rig = Rig::new();
    let text = r#"child 'c?wait' 'echo once; echo "$AX_TASK_YAML" | grep -qx " *attempts: 2" || sleep 1000' > /dev/null
        api children/c/stdout; child c 'echo another' || true"#;
    run_script(&rig, "p", "-d", text);
    rig.until_printed(&until(|| children_of(&rig, "p").pop()), "once");
    rig.crash();
    rig.ax(&["wait", "p"]);
    let out = rig.ax(&["logs", "p"]);
    assert!(out.starts_with("once\nthe child \"c\" exists with another spec"), "{out}");
    assert_eq!((tasks(&rig).len(), &rig.status("p")["attempts"]), (2, &json!(2)));
}

#[test]
fn children_at_any_depth_are_cancelled_with_their_parent_and_go_when_it_is_deleted() {
    let rig = Rig::new();
    let marker = format!("sleep 1000.{}", std::process::id());
    let family = format!("child c 'child g \"echo up; {marker}\"; sleep 1000'; sleep 1000");
    let start = |name: &str| {
        run_script(&rig, name, "-d", &family);
        let child = until(|| children_of(&rig, name).pop());
        let grandchild = until(|| children_of(&rig, &child).pop());
        rig.until_printed(&grandchild, "up");
    };
    start("cancelled");
    rig.ax(&["cancel", "cancelled"]);
    assert_eq!(tasks(&rig).iter().filter(|task| task["status"]["reason"] == "Cancelled").count(), 3);
    start("deleted");
    rig.ax(&["delete", "task", "cancelled", "deleted"]);
    assert!(tasks(&rig).is_empty() && !is_running(&marker));
}

#[test]
fn a_child_does_not_outlive_its_parent_which_can_also_cancel_it() {
    let rig = Rig::new();
    let text = r#"child 'a?wait=10ms' 'sleep 1000' | field '["status"]["reason"] != "Cancelled"'; child b 'sleep 1000' > /dev/null
        api children/a/cancel -X POST | field '["status"]["reason"]'"#;
    assert_eq!(run_script(&rig, "p", "", text), "True\nCancelled");
    let left = &children_of(&rig, "p")[1];
    rig.refused(&["wait", left]);
    assert_eq!(rig.status(left)["reason"], "Cancelled");
}

#[test]
fn a_parent_that_holds_all_the_room_still_gets_its_children_run() {
    let rig = Rig::new();
    let requests = json!({"resources": {"requests": {"cpu": std::thread::available_parallelism().unwrap()}}});
    let text = format!(
        r#"U=$AX_METADATA_URL/v1/children
        for n in 1 2 3; do curl -fsSo /dev/null $U/c$n -d '{{"command": ["echo", "ran"], "resources": {}}}'; done
        for n in 3 2 1; do curl -fsSo /dev/null $U/c$n?wait; curl -fsS $U/c$n/stdout; done"#,
        requests["resources"]
    );
    apply(&rig, "Task", "p", "spec", json!({"command": ["sh", "-c", text], "resources": requests["resources"]}));
    rig.ax(&["wait", "p"]);
    assert_eq!(rig.ax(&["logs", "p"]), "ran\nran\nran");
}
