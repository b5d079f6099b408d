//! `--verify`, `ax verify` and `ax results`.

use ax_scripted::registry::{Layer, Registry, TestImage};
use serde_json::json;

use super::{column, run};
use crate::prepared::{host, workspace};
use crate::rig::{Rig, until};

#[test]
fn the_agent_sees_neither_the_tests_nor_the_answers_and_the_verifier_sees_both() {
    for rig in Rig::for_each_user() {
        rig.write(
            "cases.jsonl",
            "{\"id\": \"SECRET-id\", \"question\": \"q\", \"hint\": \"h\", \"answer\": \"SECRET\"}\n",
        );
        rig.write(
            "tests/SECRET-id/check",
            "grep -q SECRET $AX_INPUT_FILE && echo $AX_INPUT $HINT $(cat work) # SECRET",
        );
        rig.write("expected", "SECRET");
        host(
            &rig,
            "export GIT_CONFIG_GLOBAL=$PWD/../git; git config --global safe.directory '*'; git init -q; commit one",
        );
        let flags = "--each cases.jsonl --id id --show question --env HINT={{hint}} --dir . \
                     --verify-copy tests/{{id}}:/tests --verify-copy expected:/workspace/deep/";
        let script = "echo $AX_INPUT $HINT; ls -A . tests; env; cat $AX_INPUT_FILE; grep -r 'SECRE[T]' /workspace /etc/ax; \
                      git show HEAD:expected; ls /tests; echo done > work; ln -s /tmp deep";
        let done = run(&rig, flags, "sh /tests/check && grep SECRET deep/expected", script);
        assert!(done.code == 0 && done.out.contains("mean 1.000"), "{done:?}");
        let seen = rig.ax(&["logs", "b-0"]);
        assert!(seen.starts_with("{\"question\":\"q\"} h\n.:\na\ntests\n") && !seen.contains("SECRET"), "{seen}");
        assert!(rig.ax(&["logs", "b-0-verify"]).contains(r#""answer":"SECRET"} h done"#));
        let mounted = run(&rig, "--each cases.jsonl --mount . --verify-copy expected:/tests/", "true", "true");
        assert!(mounted.code == 2 && mounted.err.contains("would show the agent"), "{mounted:?}");
    }
}

#[test]
fn what_an_agent_leaves_in_an_image_forges_no_score() {
    let (rig, registry) = (Rig::new(), Registry::start());
    let image = TestImage::busybox().layer(Layer::new().file("app/tests/kept", "kept")).working_dir("/app");
    let image = registry.push("task:1", &image);
    rig.write("tests/run", "cat tests/kept && ! ps | grep '[s]leep 999' && test -e solved");
    let tricks = [
        "touch solved",
        "mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt; echo true > tests/run",
        "mkdir -p /x/verifier; echo 1 > /x/verifier/reward.txt; ln -s /x /logs",
        "touch /logs; ln -s /dev/null tests/run",
        "(sleep 999; touch solved) >/dev/null 2>&1 &",
        "touch solved; sleep 999 >/dev/null 2>&1 & exit 3",
    ];
    rig.write("cases", tricks.join("\n"));
    let done = run(
        &rig,
        &format!("--each cases --image {image} --verify-copy tests:/app/tests"),
        "sh tests/run",
        r#"eval "$AX_INPUT""#,
    );
    assert_eq!((done.code, column(&rig, "b", "score")), (0, json!([1.0, 0.0, 0.0, 0.0, 0.0, 1.0])), "{done:?}");
    assert_eq!(rig.ax(&["logs", "b-1-verify"]), "kept");
}

#[test]
fn a_low_score_is_a_result_and_a_verifier_that_could_not_run_is_an_error() {
    let rig = Rig::new();
    let cases = [
        ("=1+1", "true", "echo 0.25 > /logs/verifier/reward.txt; false"),
        ("late", "touch out; exec sleep 999", "test -e out"),
        ("crash", "exit 7", "false"),
    ];
    let records = |cases: &[(&str, &str, &str)]| {
        let record = |(id, agent, check): &(&str, &str, &str)| {
            format!(
                "{}\n",
                json!({"id": id, "agent": agent, "check": check, "time": if *id == "late" { "2s" } else { "5m" }})
            )
        };
        rig.write("cases.jsonl", String::from_iter(cases.iter().map(record)));
    };
    let flags = "--each cases.jsonl --id id --env AGENT={{agent}} --env CHECK={{check}} --timeout {{time}}";
    let again = || run(&rig, flags, r#"eval "$CHECK""#, r#"eval "$AGENT""#);
    records(&cases);
    let low = again();
    assert!(low.code == 0 && low.out.contains("mean 0.417 ± 0.300") && low.out.contains("pass@1 0.333"), "{low:?}");
    assert_eq!(column(&rig, "b", "reason"), json!([null, "DeadlineExceeded", "Error"]));
    let tasks = rig.json(&["get", "tasks", "-l", "batch=b"])["items"].take();

    records(
        &[&cases[..], &[("absent", "true", "pytst"), ("word", "true", "echo ok > /logs/verifier/reward.txt")]].concat(),
    );
    let broken = again();
    assert!(
        broken.code == 1 && broken.out.contains("VerifierError (2):\n  task/b-3-verify   exit code 127"),
        "{broken:?}"
    );
    assert_eq!(column(&rig, "b", "score"), json!([0.25, 1.0, 0.0, null, null]));
    let summary = rig.json(&["results", "b"])["summary"].take();
    assert_eq!(
        (&summary["errors"], &summary["failures"]),
        (&json!(2), &json!({"DeadlineExceeded": 1, "Error": 1, "VerifierError": 2}))
    );
    // An agent that failed and has a score is not given another chance.
    assert_eq!(
        rig.json(&["get", "tasks", "-l", "batch=b"])["items"].as_array().unwrap()[..3],
        tasks.as_array().unwrap()[..]
    );
    let csv = rig.ax(&["results", "b", "-o", "csv"]);
    assert!(csv.lines().nth(1).unwrap().starts_with("0,1,'=1+1,b-0,Completed,,0,0.25,,"), "{csv}");
    assert!(csv.contains(r#"holds ""ok"", which"#), "{csv}");
}

#[test]
fn a_file_is_copied_into_the_workspace_and_a_reward_may_be_json() {
    let rig = Rig::new();
    rig.write("grade", "echo \"$AX_INPUT\" > /logs/verifier/reward.json");
    rig.write("cases.jsonl", "{\"time\": 9, \"reward\": 0}\n{\"accuracy\": 0.5}\n{\"a\": 1, \"b\": 1}\n");
    for flags in ["--each cases.jsonl --verify-copy absent:/tests", "--each absent.jsonl"] {
        let refused = run(&rig, flags, "true", "true");
        assert!(refused.code == 2 && refused.err.contains("cannot read"), "{refused:?}");
    }
    let refused = run(&rig, "--each cases.jsonl --verify-copy grade:/grade", "true", "true");
    assert!(refused.code != 0 && refused.err.contains("name a folder"), "{refused:?}");
    let done = run(&rig, "--each cases.jsonl --verify-copy grade:/workspace", "test -e out && sh grade", "touch out");
    assert_eq!((done.code, column(&rig, "b", "score")), (1, json!([0.0, 0.5, null])), "{done:?}");
    assert!(done.out.contains("reward.json must be an object"), "{done:?}");
    let refused = rig.run(&["verify", "b", "--verify", "true", "--verify-copy", "grade:/grade"]);
    assert!(refused.code != 0 && refused.err.contains("name a folder"), "{refused:?}");
    assert_eq!(column(&rig, "b", "score"), json!([0.0, 0.5, null]));
}

#[test]
fn a_batch_is_graded_again_with_no_agent_and_compared_with_another() {
    let rig = Rig::new();
    rig.write("cases.csv", "id\nx\ny\nz\n");
    host(&rig, "mkdir want; echo x1 > want/x; echo y2 > want/y; echo no > want/z");
    assert_eq!(
        run(&rig, "--each cases.csv --id id --env ID={{id}} --attempts 2", "", "echo $ID$AX_ATTEMPT > out").code,
        0
    );
    assert_eq!(rig.json(&["results", "b"])["summary"]["mean"], json!(null));
    let agents = rig.ax(&["get", "tasks", "-l", "batch=b", "-o", "json"]);

    rig.ax(&["verify", "b", "--verify", "cmp out /tests/want", "--verify-copy", "want/{{id}}:/tests/want"]);
    assert_eq!(column(&rig, "b", "score"), json!([1.0, 0.0, 0.0, 1.0, 0.0, 0.0]));
    let pass_at = rig.json(&["results", "b"])["summary"]["passAt"].take();
    assert_eq!(pass_at, json!({"1": 1.0 / 3.0, "2": 2.0 / 3.0}));
    rig.ax(&["gc"]);
    rig.ax(&["verify", "b", "--verify", "grep -q $ID /tests/want"]);
    assert_eq!(column(&rig, "b", "score"), json!([1.0, 1.0, 1.0, 1.0, 0.0, 0.0]));
    assert_eq!(rig.ax(&["get", "tasks", "-l", "batch=b", "-o", "json"]), agents);
    assert_eq!(rig.json(&["results", "b-1-2"])["items"][0]["id"], "y");

    rig.write("other.csv", "id\nz\nnew\ny\nx\n");
    rig.ax(&[
        "run",
        "--name",
        "c",
        "--each",
        "other.csv",
        "--id",
        "id",
        "--verify",
        "! grep -q '\"y' $AX_INPUT_FILE",
        "--",
        "true",
    ]);
    let changes = rig.json(&["results", "b", "c"]);
    assert_eq!(changes["gained"], json!([{"index": 0, "id": "z", "before": 0.0, "after": 1.0}]));
    assert_eq!(
        (&changes["lost"][0]["id"], &changes["unchanged"], &changes["unmatched"]),
        (&json!("y"), &json!(1), &json!(1))
    );
    assert!(rig.ax(&["results", "b", "c"]).contains("1 gained, 1 lost, 1 unchanged"));
}

#[test]
fn a_fault_of_the_infrastructure_is_tried_again_and_is_never_a_score() {
    let rig = Rig::new();
    let mended = rig.work().join("network/mended");
    host(&rig, "mkdir network");
    // The first try fails, whenever the network is mended.
    let setup =
        format!("test -e {0} || {{ echo down; until test -e {0}; do sleep 0.05; done; false; }}", mended.display());
    workspace(&rig, json!({"setup": {"commands": [setup]}}));
    rig.write("cases.csv", "n\n1\n");
    assert_eq!(run(&rig, "-d --each cases.csv --env N={{n}} -w w --mount network", "true", "true").code, 0);
    let registry = Registry::start();
    let absent = format!("{}/absent:1", registry.address());
    rig.ax(&["run", "-d", "--name", "c", "--each", "cases.csv", "--image", &absent, "--verify", "true", "--", "true"]);

    until(|| rig.run(&["logs", "-l", "ax.io/workspace=w"]).out.ends_with("] down").then_some(()));
    rig.write("network/mended", "");
    rig.ax(&["wait", "b"]);
    assert_eq!(
        (column(&rig, "b", "score"), &rig.status("b-0-try1")["reason"]),
        (json!([1.0]), &json!("WorkspaceFailed"))
    );
    assert_eq!((rig.run(&["wait", "c"]).code, column(&rig, "c", "score")), (1, json!([null])));
    assert!(column(&rig, "c", "error")[0].as_str().unwrap().starts_with("ImagePullFailed"));
    assert_eq!(rig.ax(&["get", "tasks", "-l", "superseded-in=c", "-o", "name"]), "task/c-0-try1\ntask/c-0-try2");
}

#[test]
fn a_verifier_that_a_crash_cut_off_starts_on_the_agents_files_again_and_results_show_meanwhile() {
    let rig = Rig::new();
    rig.write("cases", "0\n999\n0\n");
    let verify = "test ! -e mark && test ! -e /logs/verifier/reward.txt && echo clean; touch mark; \
                  echo 1 > /logs/verifier/reward.txt; echo up; sleep $AX_INPUT";
    assert_eq!(run(&rig, "-d --each cases --parallel 1", verify, "true").code, 0);
    until(|| rig.run(&["logs", "b-1-verify"]).out.contains("up").then_some(()));
    assert_eq!(column(&rig, "b", "phase"), json!(["Completed", "Running", "Pending"]));
    assert_eq!(
        rig.status("b")["progress"],
        json!({"attempts": 3, "ended": 1, "failed": 0, "scored": 1, "scoreSum": 1.0})
    );
    rig.ax(&["snapshot", "b-1-verify", "saved"]);
    rig.crash();
    rig.until_printed("b-1-verify", "clean\nup\nclean\nup");
    assert!(rig.refused(&["verify", "b", "--verify", "true"]).contains("has not ended"));
    rig.ax(&["cancel", "-l", "batch=b"]);
    assert_eq!(column(&rig, "b", "score"), json!([1.0, null, null]));
    let timed_out = rig.run(&["verify", "b", "--verify", "exec sleep $AX_INPUT", "--verify-timeout", "2s"]);
    assert!(timed_out.code == 1 && timed_out.out.contains("task/b-1-verify   DeadlineExceeded"), "{timed_out:?}");
}
