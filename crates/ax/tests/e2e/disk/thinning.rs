//! Rules for history, what they leave, and what readers are told.

use std::{fs, thread};

use super::{OVERWRITE, SIZE, bytes_in, last_seq, step, step_at, stored_copies};
use crate::rig::{Rig, until};

fn steps(rig: &Rig, sandbox: &str, count: u32) -> Vec<String> {
    (0..count).map(|number| step(rig, sandbox, &format!("{OVERWRITE}; echo {number} > step"))).collect()
}

#[test]
fn thinning_keeps_the_latest_files_named_snapshots_and_forks_and_every_reader_says_what_is_gone() {
    let rig = Rig::new();
    rig.ax(&["create", "sandbox", "s"]);
    let at = steps(&rig, "s", 8);
    rig.ax(&["snapshot", "s", "named", "--at", &at[1]]);
    rig.ax(&["fork", "s", "--at", &at[3], "--name", "fork"]);
    let usage = rig.json(&["df"]);
    let copies = |key: &str| usage["items"][0][key].as_u64().unwrap() / SIZE;
    assert_eq!((&usage["items"][0]["name"], copies("bytes"), copies("historyBytes")), (&"s".into(), 6, 5), "{usage}");
    assert_eq!(usage["snapshots"]["sharedBytes"].as_u64().unwrap() / SIZE, 2);
    assert!(rig.ax(&["df"]).contains("ax gc sandbox/s --keep-history 1"));

    assert_eq!(rig.ax(&["gc", "s", "--keep-history", "2", "--dry-run"]), "sandbox/s would be thinned by 4 steps");
    assert_eq!(step_at(&rig, "s", &at[2]), "2");
    assert_eq!(rig.ax(&["gc", "s", "--keep-history", "2"]), "sandbox/s thinned by 4 steps");
    until(|| (rig.ax(&["gc"]).is_empty() && stored_copies(&rig) == 4).then_some(()));
    assert_eq!([1, 3, 6, 7].map(|index| step_at(&rig, "s", &at[index])), ["1", "3", "6", "7"]);
    assert_eq!(rig.ax(&["ssh", "fork", "--", "cat", "step"]), "3");

    // The event after a step has that step's files.
    let gone = (at[4].parse::<u64>().unwrap() + 1).to_string();
    let told = format!(
        "event {gone}, because its history was thinned; the nearest files are at event {} and at event {}",
        at[3], at[6]
    );
    for reader in [
        &["ssh", "s", "--at", &gone, "--", "true"][..],
        &["cp", "sandbox/s:step", "copied", "--at", &gone],
        &["diff", "s", "--at", &gone],
        &["fork", "s", "--at", &gone],
        &["rewind", "s", "--to", &gone],
        &["snapshot", "s", "late", "--at", &gone],
    ] {
        let error = rig.refused(reader);
        assert!(error.contains(&told), "{reader:?}: {error}");
    }
    assert!(rig.refused(&["diff", "fork", "--at", &at[2]]).contains("history was thinned"));

    let export = rig.run(&["export", "s", "--files"]);
    assert!(export.err.contains("the files of 4 of its steps are left out"), "{}", export.err);
    assert_eq!(rig.run_with_input(&["import", "-", "--name", "copy"], export.out).code, 0);
    assert!(rig.refused(&["diff", "copy", "--at", &gone]).contains(&told));
    assert_eq!(step_at(&rig, "copy", &at[6]), "6");

    // A fork that is the last to share its source's events thins them too.
    rig.ax(&["delete", "sandbox/s", "sandbox/copy", "snapshot/named"]);
    rig.ax(&["gc", "--keep-history", "1"]);
    until(|| (rig.ax(&["gc"]).is_empty() && stored_copies(&rig) == 1).then_some(()));
    assert_eq!(step_at(&rig, "fork", &last_seq(&rig, "fork")), "3");
}

#[test]
fn a_rule_levels_off_a_live_run_by_itself_and_a_runs_own_rule_comes_before_the_servers() {
    let mut rig = Rig::on_sqlite();
    rig.configure("retention: {keep_history: 2}");
    rig.ax(&["create", "sandbox", "by-server"]);
    rig.ax(&["create", "sandbox", "own", "--keep-history", "1"]);
    rig.ax(&["create", "sandbox", "all", "--keep-history", "all"]);
    let [_, own, all] = ["by-server", "own", "all"].map(|sandbox| steps(&rig, sandbox, 4));
    let packs = rig.server_folder().join("snapshots/packs");
    until(|| (bytes_in(&packs) / SIZE == 2 + 1 + 4).then_some(()));
    assert_eq!(rig.ax(&["gc", "all", "--keep-history", "1"]), "");
    rig.crash();
    assert_eq!([step_at(&rig, "own", &own[3]), step_at(&rig, "all", &all[0])], ["3", "0"]);
    assert_eq!(rig.ax(&["ssh", "own", "--", "cat", "step"]), "3");
    assert!(rig.refused(&["run", "--keep-history", "weekly=2", "--", "true"]).contains("is not a rule for history"));
}

#[test]
fn a_scheduled_task_that_rewrites_a_file_levels_off_and_its_earlier_children_can_go() {
    let rig = Rig::on_sqlite();
    let child = r#"curl -fsSo /dev/null "$AX_METADATA_URL/v1/children/c?wait&files=none" -d '{"command": ["true"]}'"#;
    let script = format!("{child}; [ $(cat step | wc -l) -lt 3 ] || exec sleep 1000; {OVERWRITE}; echo night >> step");
    rig.ax(&[
        "run",
        "-d",
        "--name",
        "t",
        "--schedule",
        "* * * * * *",
        "--keep-history",
        "1",
        "--",
        "sh",
        "-c",
        &script,
    ]);
    let tasks = || rig.ax(&["get", "-o", "name"]).lines().count();
    until(|| (rig.ax(&["get"]).matches("Completed").count() == 4).then_some(()));
    until(|| (bytes_in(&rig.server_folder().join("snapshots/packs")) / SIZE == 1).then_some(()));
    assert_eq!(step_at(&rig, "t", &last_seq(&rig, "t")), "night\nnight\nnight");

    // The fourth occurrence still runs, and keeps its child.
    assert_eq!(rig.ax(&["delete", "--older-than", "0s", "--dry-run"]).lines().count(), 3);
    assert_eq!((rig.ax(&["gc", "--older-than", "0s"]).lines().count(), tasks()), (3, 2));
}

#[test]
fn the_timers_snapshots_are_thinned_by_default_and_one_that_was_asked_for_stays() {
    let mut rig = Rig::on_sqlite();
    rig.configure("sandbox: {snapshot_interval: 20ms}");
    let script = "echo asked > step; until [ -e ask ]; do sleep 0.02; done; \
                  curl -s -X POST $AX_METADATA_URL/metadata/v1alpha1/ax/snapshot; echo; \
                  until [ -e stop ]; do date +%N > step; sleep 0.02; done; sleep 1000";
    rig.ax(&["run", "-d", "--name", "t", "--", "sh", "-c", script]);
    let by_timer =
        || Vec::from_iter(rig.events("t", "files_changed").into_iter().filter(|event| event["timer"] == true));
    until(|| by_timer().pop());
    rig.ax(&["cp", rig.write("ask", "").to_str().unwrap(), "task/t:ask"]);
    until(|| (by_timer().len() > 20).then_some(()));
    rig.ax(&["cp", rig.write("stop", "").to_str().unwrap(), "task/t:stop"]);
    let taken = by_timer();
    let read = |at: &serde_json::Value| rig.run(&["ssh", "t", "--at", &at.to_string(), "--", "cat", "step"]);
    // The last snapshot of an hour stays, and that may be any one of them.
    until(|| taken[4..6].iter().any(|event| read(&event["seq"]).err.contains("history was thinned")).then_some(()));
    let asked: serde_json::Value = serde_json::from_str(&rig.ax(&["logs", "t"])).unwrap();
    assert_eq!(read(&asked["seq"]).out, "asked");
    assert_eq!(read(&by_timer().pop().unwrap()["seq"]).code, 0);
}

#[test]
fn a_fork_or_a_rewind_that_races_with_thinning_is_whole_or_refused() {
    let rig = Rig::new();
    rig.ax(&["create", "sandbox", "s"]);
    for round in 0..3 {
        let (at, fork) = (steps(&rig, "s", 3), format!("fork-{round}"));
        let (forked, rewound) = thread::scope(|scope| {
            let forking = scope.spawn(|| rig.run(&["fork", "s", "--at", &at[0], "--name", &fork]));
            let rewinding = scope.spawn(|| rig.run(&["rewind", "s", "--to", &at[1]]));
            rig.ax(&["gc", "s", "--keep-history", "1"]);
            (forking.join().unwrap(), rewinding.join().unwrap())
        });
        rig.ax(&["gc", "--keep-history", "1"]);
        for (done, run, expected) in [(forked, &*fork, "0"), (rewound, "s", "1")] {
            match done.code {
                0 => assert_eq!(step_at(&rig, run, &last_seq(&rig, run)), expected),
                _ => assert!(done.err.contains("history was thinned"), "{}", done.err),
            }
        }
    }
}

#[test]
fn a_pull_after_thinning_brings_only_what_is_new() {
    let rig = Rig::new();
    let (notes, folder) = (rig.write("project/notes", "mine\n"), ["--dir", "project"]);
    rig.ax(&[&["create", "sandbox", "s"], &folder[..]].concat());
    let pull = || rig.ax(&["pull", "sandbox/s", "--dir", "project"]);
    let thin = || rig.ax(&["gc", "s", "--keep-history", "1"]);
    step(&rig, "s", "echo theirs > notes; echo '*.log' > .gitignore");
    pull();
    // This pull merges nothing, and the folder's receipt still refers to its step.
    step(&rig, "s", "echo ignored > build.log");
    pull();
    fs::write(&notes, "mine\n").unwrap();
    step(&rig, "s", "echo 1 > new");
    step(&rig, "s", "echo 2 > new");
    assert_eq!(thin(), "sandbox/s thinned by 1 step");
    pull();
    assert_eq!(
        [notes.clone(), notes.with_file_name("new")].map(|path| fs::read_to_string(path).unwrap()),
        ["mine\n", "2\n"]
    );
}
