//! A model's commands behave as they would in a terminal.

use ax_scripted::{Answer, ModelServer};
use serde_json::json;

use crate::models::rig_for;
use crate::runtimes::on_each_runtime;

/// What the model is told of each of its calls, which it makes one after another.
fn results(runtime: &str, calls: Vec<Answer>) -> Vec<String> {
    let model = ModelServer::script(calls.into_iter().chain([Answer::text("done")]).collect());
    let rig = rig_for(&model);
    rig.write("app/sub/f", "kept");
    rig.ax(&["exec", "--conversation", "c", "--runtime", runtime, "--dir", "app", "--yes", "--input", "go"]);
    let finished = rig.events("conversation/c", "tool_finished");
    finished.iter().map(|event| event["output"].as_str().unwrap().trim().into()).collect()
}

on_each_runtime!(a_timeout_ends_all_that_its_command_started_and_nothing_older, |runtime| {
    let escapes = "setsid sleep 1001 & (setsid env -i sh -c 'sleep 1002 &' &); (set -m; sleep 1003 &)
        (ulimit -x 100 2>/dev/null; setsid sleep 1004 &)
        timeout 60 sh -c 'while :; do echo x >>ticks; sleep .1; done' | tail";
    let calls = vec![
        Answer::bash("sleep 2001 & (ulimit -x 100; setsid sleep 2002 &); sleep .1"),
        Answer::call("bash", json!({"command": escapes, "timeout_seconds": 2})),
        Answer::bash(
            "for f in /proc/[0-9]*/cmdline; do tr '\\0' ' ' < $f; echo; done 2>&1 | grep '^sleep\\|^timeout\\|^sh' | sort",
        ),
    ];
    let results = results(runtime, calls);
    assert!(results[1].contains("killed after its timeout"), "{results:?}");
    assert_eq!(results[2], "sleep 2001 \nsleep 2002");
});

on_each_runtime!(a_command_can_repair_a_working_folder_that_cannot_be_entered, |runtime| {
    let calls = ["chmod -R 644 .", "chmod -R u+X .; pwd; cat sub/f", "chmod 0 .", "chmod 755 .; ls"];
    let results = results(runtime, calls.map(Answer::bash).into());
    assert_eq!((&*results[1], &*results[3]), ("/workspace\nkept", "sub"));
});

on_each_runtime!(a_command_of_any_size_runs, |runtime| {
    let line = format!("{}\n", "$'\"".repeat(33));
    let here = |lines| format!("cat > big <<'END'\n{}END\nwc -c < big; cat; echo $0; exit 3", line.repeat(lines));
    let calls = [here(2_000), here(30_000), "echo a\0b".into()];
    let results = results(runtime, calls.iter().map(|command| Answer::bash(command)).collect());
    assert_eq!(results, ["Exit code 3.\n200000\nbash", "Exit code 3.\n3000000\nbash", "ab"]);
});
