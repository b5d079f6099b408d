//! What `ax delete` takes, and what it leaves.

use std::process::Command;

use super::{OVERWRITE, stored_copies};
use crate::rig::{Rig, until};

#[test]
fn deleting_by_age_takes_only_what_has_ended_and_all_leaves_named_snapshots() {
    let rig = Rig::new();
    rig.ax(&["run", "--name", "old", "-l", "batch=nightly", "--", "true"]);
    rig.ax(&["snapshot", "old", "named"]);
    rig.ax(&["apply", "-f", rig.write("w.yaml", "kind: Workspace\nmetadata: {name: w}\nspec: {}").to_str().unwrap()]);
    rig.write("cases", "0\n1000\n");
    rig.ax(&["run", "-d", "--name", "b", "--each", "cases", "--", "sh", "-c", "sleep $AX_INPUT"]);
    until(|| rig.run(&["get", "b-0"]).out.contains("Completed").then_some(()));

    assert_eq!(rig.ax(&["delete", "all", "--older-than", "1h"]), "");
    assert_eq!(rig.ax(&["delete", "all", "--older-than", "0s", "--dry-run"]), "task.ax.io/old would be deleted");
    assert_eq!(rig.ax(&["delete", "--older-than", "0s"]), "task.ax.io/old deleted");
    assert!(rig.run(&["delete", "all", "--all"]).err.contains("Named snapshots stay"));
    assert_eq!(rig.ax(&["get", "all", "-o", "name"]), "snapshot/named");
    assert_eq!(rig.ax(&["delete", "snapshots", "--older-than", "0s"]), "snapshot.ax.io/named deleted");
}

#[test]
fn a_run_with_an_event_that_cannot_be_read_stops_no_gc_and_can_be_deleted() {
    let rig = Rig::on_sqlite();
    rig.ax(&["run", "--name", "damaged", "--", "sh", "-c", &format!("{OVERWRITE}; echo damage-me")]);
    rig.ax(&["run", "--name", "sound", "--", "true"]);
    rig.ax(&["daemon", "stop"]);
    let damage = "import sqlite3, sys\nwith sqlite3.connect(sys.argv[1]) as log:\n  \
                  log.execute(\"UPDATE events SET body = '{' WHERE seq > 1 AND body LIKE '%damage-me%'\")";
    assert!(
        Command::new("python3").args(["-c", damage]).arg(rig.home().join("log.sqlite")).status().unwrap().success()
    );

    let swept = rig.run(&["gc", "--older-than", "0s"]);
    assert_eq!((swept.code, &*swept.out), (1, "task/sound archived"));
    assert!(swept.err.contains("damaged was not archived"), "{}", swept.err);
    assert_eq!(stored_copies(&rig), 1);
    assert_eq!(rig.ax(&["delete", "task/damaged"]), "task.ax.io/damaged deleted");
    until(|| (!rig.has_snapshots()).then_some(()));
    rig.ax(&["run", "--name", "damaged", "--", "true"]);
}
