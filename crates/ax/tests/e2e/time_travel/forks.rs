//! Forks of Tasks, and looks at the past.

use ax_scripted::{Answer, ModelServer};
use serde_json::json;

use super::{last_seq, look};
use crate::models::{agent, echo, rig_for, words};
use crate::rig::Rig;

/// Writes each answer to a file, and names its model whatever its variables say.
const STEPS: &str = r#"
for step in "abc":
    with open("notes", "a") as notes:
        notes.write(ask(step, model="first") + "\n")
print(open("notes").read() + os.environ.get("AX_INPUT", "") + os.environ.get("MORE", ""), end="")"#;

#[test]
fn a_fork_has_the_files_of_its_step_and_outlives_its_source() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    rig.ax(&words(&agent("t", "--model openai/first", STEPS)));
    let third = &rig.events("t", "model_requested")[2]["seq"];
    assert_eq!(
        look(&rig, "t", third, "cat notes; echo spoilt > notes; echo ${AX_METADATA_URL-alone}"),
        "re a\nre b\nalone"
    );
    let at = third.to_string();
    assert_eq!(rig.ax(&["fork", "t", "--at", &at, "--name", "f", "--count", "2", "--", "cat", "notes"]), "f-1\nf-2");
    rig.ax(&["fork", "t", "--at", &at, "--name", "again", "--input", "in", "--env", "MORE=put"]);
    rig.ax(&["delete", "t"]);
    rig.ax(&["gc"]);
    rig.ax(&["wait", "--all"]);
    assert_eq!(rig.ax(&["logs", "f-2"]), "re a\nre b");
    assert_eq!(rig.ax(&["logs", "again"]), "re a\nre b\nre a\nre b\nre c\ninput");
    assert_eq!(rig.status("again")["forkedFrom"], json!({"name": "t", "seq": third}));
    assert_eq!(rig.status("again")["modelCalls"], 3);
    assert!(rig.refused(&["fork", "f-1", "--at", "999"]).contains("ends at"));
}

#[test]
fn a_fork_under_replay_goes_live_at_its_step_on_another_model() {
    let model = ModelServer::start(|seen| Answer::text(format!("{} {}", seen.model, seen.user_texts[0])));
    let rig = rig_for(&model);
    rig.ax(&words(&agent("t", "--model openai/first --recovery replay", STEPS)));
    let at = rig.events("t", "model_answered")[0]["seq"].to_string();
    rig.ax(&["fork", "t", "--at", &at, "--name", "f", "--model", "openai/second"]);
    rig.ax(&["wait", "f"]);
    assert_eq!(rig.ax(&["logs", "f"]), "first a\nsecond b\nsecond c");
    assert_eq!((model.requests().len(), rig.events("f", "replay_diverged").len()), (5, 0));

    let mut rig = rig;
    rig.env.push(("ANTHROPIC_API_KEY", "key".into()));
    assert!(rig.refused(&["fork", "t", "--model", "anthropic/m"]).contains("choose a model of openai"));
}

#[test]
fn a_running_task_is_forked_at_a_snapshot_that_it_asked_for_which_is_consistent() {
    let rig = Rig::new();
    // `a` is written first and read first, so only a scan of a tree that stands still finds it never behind `z`.
    let script = r#"head -c 3000000 /dev/urandom > m; touch a z
        while :; do echo >> a; echo >> z; touch m; done &
        for _ in 1 2 3 4 5; do curl -fsS -X POST $AX_METADATA_URL/metadata/v1alpha1/ax/snapshot; done; kill $!; echo done
        sleep 1000"#;
    rig.ax(&["run", "-d", "--name", "t", "--", "sh", "-c", script]);
    rig.until_printed("t", "done");
    for line in rig.ax(&["logs", "t"]).lines().take(5) {
        let seq = &serde_json::from_str::<serde_json::Value>(line).unwrap()["seq"];
        let ahead = look(&rig, "t", seq, "echo $(($(wc -c < a) - $(wc -c < z)))");
        assert!(ahead == "0" || ahead == "1", "{ahead}");
    }
    rig.ax(&["fork", "t", "--name", "f", "--", "ls"]);
    rig.ax(&["wait", "f"]);
    assert!(rig.ax(&["logs", "f"]).ends_with("done\na\nm\nz"));
    assert_eq!(rig.status("t")["phase"], "Running");
}

#[test]
fn a_conversation_is_forked_with_files_another_input_and_other_variables() {
    let model =
        ModelServer::start(|seen| match seen.body["messages"].as_array().unwrap().last().unwrap()["role"].as_str() {
            Some("tool") => Answer::text("ok"),
            _ => Answer::bash(seen.user_texts.last().unwrap()),
        });
    let rig = rig_for(&model);
    let say = |input| rig.ax(&["exec", "--conversation", "c", "--yes", "--input", input]);
    say("echo one > file");
    let at = last_seq(&rig, "conversation/c").to_string();
    say("echo two >> file");
    rig.ax(&[
        "fork",
        "conversation/c",
        "--at",
        &at,
        "--name",
        "f",
        "--env",
        "X=three",
        "--yes",
        "--input",
        "echo $X >> file",
    ]);
    rig.ax(&["wait", "conversation/f"]);
    for (run, content) in [("conversation/c", "one\ntwo"), ("conversation/f", "one\nthree")] {
        assert_eq!(look(&rig, run, &last_seq(&rig, run), "cat file"), content);
    }
}
