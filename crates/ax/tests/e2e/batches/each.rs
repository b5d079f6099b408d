//! `ax run --each`.

use std::fs;

use ax_scripted::ModelServer;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::column;
use crate::egress::web::Web;
use crate::models::{agent, echo, rig_for, words};
use crate::prepared::{clones, host, serve_app, workspace};
use crate::rig::{Rig, finish, repository, signal, until};

fn cases(rig: &Rig, batch: &str) -> Vec<Value> {
    serde_json::from_value(rig.json(&["get", "tasks", "-l", &format!("batch={batch}")])["items"].take()).unwrap()
}

fn completed(rig: &Rig, batch: &str) -> Vec<Value> {
    cases(rig, batch).into_iter().filter(|case| case["status"]["phase"] == "Completed").collect()
}

#[test]
fn five_hundred_cases_in_a_virtualenv_share_one_clone_and_are_finished_by_the_same_command() {
    let web = Web::new();
    let (rig, repo) = (&web.rig, serve_app(&web, ""));
    workspace(rig, json!({"git": [{"repo": repo, "dir": "."}]}));
    host(rig, "/usr/bin/python3 -m venv --without-pip venv; seq -f 'case %g' 0 499 > cases");
    let (venv, python) = (rig.work().join("venv"), rig.work().join("venv/bin/python"));
    let code = "import os; open('result', 'w').write(f\"{os.environ['AX_INDEX']} {os.environ['AX_INPUT']} \" + open('a').read())";
    let flags =
        ["run", "--name", "b", "--each", "cases", "--parallel", "4", "-w", "w", "--mount", venv.to_str().unwrap()];
    let command = [&flags[..], &["--", python.to_str().unwrap(), "-c", code]].concat();

    let first = rig.spawn(&command);
    until(|| rig.run(&["get", "b-20", "-o", "json"]).out.contains("Completed").then_some(()));
    signal(first.id(), Signal::INT);
    assert_eq!(finish(first).code, 130);
    let before = completed(rig, "b");
    assert!(before.len() < 500 && cases(rig, "b").iter().all(|case| case["status"]["finishedAt"].is_string()));

    let second = rig.spawn(&command);
    for case in ["b-100", "b-200", "b-300", "b-400"] {
        until(|| rig.run(&["get", case, "-o", "json"]).out.contains("Completed").then_some(()));
        if case == "b-200" {
            rig.crash();
        }
    }
    let second = finish(second);
    assert_eq!((second.code, second.out.as_str()), (0, "500 completed"), "{second:?}");
    let after = completed(rig, "b");
    assert!(before.iter().all(|case| after.contains(case)));

    rig.ax(&["cp", "-l", "batch=b", "result", "out"]);
    for index in 0..500 {
        let result = fs::read_to_string(rig.work().join(format!("out/b-{index}/result"))).unwrap();
        assert_eq!(result, format!("{index} case {index} two\n"));
    }
    assert_eq!(clones(&web), 1);
}

#[test]
fn only_so_many_run_at_once_and_a_second_run_does_what_failed_or_is_new() {
    let rig = Rig::new();
    let run = |script| rig.run(&["run", "--name", "b", "--each", "cases", "--parallel", "2", "--", "sh", "-c", script]);
    rig.write("cases", "\u{feff}a\r\n\r\n$(b) 'x'\r\nc\r\nd");
    let first = run(r#"sleep 0.2; echo "$AX_INPUT"; test "$AX_INPUT" != c"#);
    assert!(first.code == 1 && first.out.starts_with("3 completed, 1 failed"), "{first:?}");
    assert_eq!(rig.status("b")["message"], "1 of 4 cases failed");
    let time = |case: &Value, key: &str| case["status"][key].as_str().unwrap().parse::<ax_core::Timestamp>().unwrap();
    let all = cases(&rig, "b");
    for start in all.iter().map(|case| time(case, "startedAt")) {
        let running = |case: &&Value| (time(case, "startedAt")..time(case, "finishedAt")).contains(&start);
        assert!(all.iter().filter(running).count() <= 2);
    }

    rig.write("cases", "z\n");
    assert!(run("true").err.contains("task/b-0 was started for another input"));
    rig.write("cases", "a\n$(b) 'x'\nc\nd\ne\n");
    assert_eq!(run(r#"echo "again $AX_INPUT""#).out, "5 completed");
    let logs = [0, 1, 2, 3, 4].map(|index| rig.ax(&["logs", &format!("b-{index}")]));
    assert_eq!(logs, ["a", "$(b) 'x'", "again c", "d", "again e"]);

    rig.ax(&["fork", "b-0", "--name", "apart", "--", "sleep", "1000"]);
    assert_eq!(run("false").out, "5 completed");

    rig.write("cases", "\n");
    assert_eq!(run("true").code, 2);
    until(|| rig.ax(&["gc", "-l", "batch=b", "--older-than", "1ms"]).contains("task/b ").then_some(()));
    assert_eq!(rig.ax(&["get", "tasks", "-o", "name"]), "task/apart");
}

#[test]
fn the_cases_share_one_budget_and_go_on_when_it_is_raised() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    rig.write("cases", "a\nb\nc\nd\ne\nf\n");
    let run = |calls| {
        let flags = format!("--each cases --parallel 3 --model openai/m --budget modelCalls={calls}");
        rig.run(&words(&agent("b", &flags, "assert ask(os.environ['AX_INPUT']).startswith('re ')")))
    };
    let stopped = run(2);
    assert!(stopped.code == 125 && stopped.err.contains("2 used of modelCalls=2"), "{stopped:?}");
    assert_eq!(model.requests().len(), 2);
    assert_eq!((run(6).out.as_str(), model.requests().len()), ("6 completed", 6));
}

#[test]
fn running_a_batch_again_keeps_its_failed_cases_until_it_is_deleted() {
    let rig = Rig::new();
    rig.write("cases", "0\n1\n");
    let run = |script| rig.run(&["run", "--name", "b", "--each", "cases", "--", "sh", "-c", script]).code;
    assert_eq!(run("echo first | tee file; exit $AX_INPUT"), 1);
    assert_eq!(run("echo second; exit $AX_INPUT"), 1);
    assert_eq!(run("echo third"), 0);
    assert_eq!(
        ["b-0", "b-1-try1", "b-1-try2", "b-1"].map(|case| rig.ax(&["logs", case])),
        ["first", "first", "second", "third"]
    );
    assert!(rig.ax(&["diff", "b-1-try1"]).contains("+first"));
    rig.crash();
    assert_eq!(rig.ax(&["get", "tasks", "-l", "batch=b", "-o", "name"]), "task/b-0\ntask/b-1");
    assert_eq!(rig.ax(&["get", "tasks", "-l", "superseded-in=b", "-o", "name"]).lines().count(), 2);
    rig.ax(&["delete", "b"]);
    assert_eq!(rig.ax(&["get", "tasks", "-o", "name"]), "");
}

#[test]
fn a_batch_that_an_earlier_version_left_unfinished_goes_on_and_can_be_graded_and_run_again() {
    let rig = Rig::on_sqlite();
    host(&rig, &format!("tar -xf {} -C ..", repository("crates/ax/tests/e2e/stored/batch-1.tar.gz").display()));
    assert_eq!(column(&rig, "b", "phase"), json!(["Completed", "Failed", "Completed", "Pending"]));
    rig.ax(&["resume", "b"]);
    assert!(rig.run(&["wait", "b"]).out.contains("1 of 4 cases failed"));
    assert_eq!(rig.ax(&["logs", "b-3"]), "last");

    rig.ax(&["verify", "b", "--verify", r#"test "$(cat out)" = "$AX_INPUT" && test "$AX_INPUT" != slow"#]);
    assert_eq!(column(&rig, "b", "score"), json!([1.0, 1.0, 0.0, 1.0]));
    rig.write("cases", "good\nbad\nslow\nlast\n");
    assert_eq!(super::run(&rig, "--each cases", "", "echo again").out, "4 completed");
    assert_eq!(["b-0", "b-1", "b-1-try1"].map(|case| rig.ax(&["logs", case])), ["good", "again", "bad"]);
}
