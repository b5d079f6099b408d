//! Work that git has no copy of survives a pull, on either side.

use super::{read, repository_with, sh, task};
use crate::rig::Rig;

#[test]
fn uncommitted_work_that_the_agent_threw_away_is_a_conflict_but_a_plain_deletion_arrives() {
    let dirty = "echo mine >> a; echo n > n; echo m > m";
    for (setup, agent, code, left) in [
        (dirty, "git checkout -q .; git clean -fdq", 1, "a mine m n"),
        (dirty, "git checkout -q .; rm n", 1, "a mine m n"),
        (dirty, "git clean -fdq", 1, "a mine m n"),
        ("echo mine >> a; echo n > n; git add -A", "git reset -q --hard", 1, "a mine n"),
        (dirty, "rm n; echo agent >> a", 0, "a mine agent m"),
        ("echo n > n", "git clean -fdq", 1, "a n"),
        ("echo n > n", "mv n m", 0, "a n"),
        ("echo n > n; echo m > m; rm -rf .git", "rm n m", 0, "a"),
    ] {
        let rig = repository_with("echo a > a");
        sh(&rig.work(), setup);
        task(&rig, "t", agent);
        let done = rig.run(&["pull", "t"]);
        let files = sh(&rig.work(), "cat ? | xargs");
        assert_eq!((done.code, files.as_str()), (code, left), "{agent}: {done:?}");
    }
}

#[test]
fn commits_left_on_a_detached_head_become_a_branch() {
    let rig = repository_with("echo a > a");
    task(&rig, "t", "git checkout -q --detach; echo d > d; git add d; git commit -qm work; git checkout -q main");
    assert_eq!(rig.ax(&["pull", "t"]), "branch    ax/t-detached");
    assert_eq!(sh(&rig.work(), "git show ax/t-detached:d"), "d");
}

#[test]
fn a_conflict_on_a_very_long_name_gets_a_shorter_copy() {
    let (rig, name) = (Rig::new(), "é".repeat(125));
    task(&rig, "t", &format!("echo agent > {name}"));
    rig.write(&name, "mine");
    assert!(rig.run(&["pull", "t"]).out.starts_with("conflict"));
    assert_eq!([read(&rig, &name), sh(&rig.work(), "cat *.ax-conflict")], ["mine", "agent"]);
}

#[test]
fn an_undo_points_to_no_conflict_file_that_it_did_not_write() {
    let rig = Rig::new();
    sh(&rig.work(), super::harmless::CREATE);
    task(&rig, "t", super::harmless::INSERT_AND_DIE);
    rig.ax(&["pull", "t"]);
    sh(&rig.work(), "sqlite3 app.db \"insert into t values ('user')\"");
    let done = rig.run(&["pull", "--undo"]);
    assert!(done.code == 1 && !format!("{done:?}").contains(".ax-conflict"), "{done:?}");
}
