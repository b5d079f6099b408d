//! `ax gc`, and the policy in ax.yaml.

use std::fs;
use std::io::Read;
use std::path::PathBuf;

use super::{last_seq, look};
use crate::rig::{Rig, finish, until};

const FILL: [&str; 4] = ["--", "sh", "-c", "head -c 1000000 /dev/urandom > data; sha256sum data > sum"];

fn archives(folder: PathBuf) -> Vec<PathBuf> {
    let all = fs::read_dir(folder.join("default")).into_iter().flatten().map(|entry| entry.unwrap().path());
    all.filter(|path| path.extension().is_some_and(|extension| extension == "zst")).collect()
}

#[test]
fn gc_archives_old_runs_and_frees_all_but_what_forks_and_live_runs_need() {
    let rig = Rig::new();
    for name in ["lone", "source"] {
        rig.ax(&[&["run", "--name", name], &FILL[..]].concat());
    }
    rig.ax(&["fork", "source", "--name", "live", "--", "sleep", "1000"]);
    assert_eq!(rig.ax(&["gc", "--older-than", "1h"]), "");
    assert_eq!(rig.ax(&["gc", "--older-than", "0s", "--dry-run"]).lines().count(), 2);
    let done = rig.json(&["gc", "--older-than", "0s"]);
    assert!((900_000..1_100_000).contains(&done["freedBytes"].as_u64().unwrap()), "{done}");
    assert_eq!(rig.ax(&["get", "-o", "name"]), "task/live");
    for archive in archives(done["archive"].as_str().unwrap().into()) {
        rig.ax(&["import", archive.to_str().unwrap()]);
    }
    for run in ["live", "lone", "source"] {
        assert_eq!(look(&rig, run, &last_seq(&rig, run), "sha256sum -c sum"), "data: OK");
    }
}

#[test]
fn files_that_a_reader_kept_through_a_collection_go_when_it_leaves() {
    let rig = Rig::new();
    let fill = "for n in $(seq 40); do head -c 600000 /dev/urandom | base64 > $n; done";
    rig.ax(&["run", "--name", "t", "--", "sh", "-c", fill]);
    // Nobody reads on, so the server is held up in the middle.
    let mut reader = rig.spawn(&["diff", "t"]);
    reader.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    rig.ax(&["delete", "task/t"]);
    rig.ax(&["gc", "--older-than", "1h"]);
    assert!(rig.has_snapshots());
    reader.kill().unwrap();
    finish(reader);
    until(|| (!rig.has_snapshots()).then_some(()));
}

#[test]
fn a_kill_during_gc_loses_no_run() {
    let rig = Rig::new();
    for _ in 0..40 {
        rig.ax(&[&["run", "-d"], &FILL[..]].concat());
    }
    rig.ax(&["wait", "--all"]);
    let client = rig.spawn(&["gc", "--older-than", "0s", "--files"]);
    until(|| archives(rig.server_folder().join("archive")).pop());
    rig.crash();
    assert_eq!(finish(client).code, 0);
    until(|| rig.ax(&["get", "-o", "name"]).is_empty().then_some(()));
    for archive in archives(rig.server_folder().join("archive")) {
        rig.ax(&["import", archive.to_str().unwrap()]);
    }
    assert_eq!(rig.ax(&["get", "-o", "name"]).lines().count(), 40);
}

#[test]
fn a_policy_archives_runs_by_itself() {
    let mut rig = Rig::new();
    rig.configure("retention: {max_age: 1s, archive: old}");
    rig.ax(&["run", "-d", "--name", "live", "--", "sleep", "1000"]);
    rig.ax(&["run", "--name", "t", "--", "sh", "-c", "echo remembered > file"]);
    until(|| (rig.ax(&["get", "-o", "name"]) == "task/live").then_some(()));
    let other = Rig::new();
    other.ax(&["import", archives(rig.folder.path().join("old"))[0].to_str().unwrap()]);
    assert!(other.ax(&["diff", "t"]).contains("+remembered"));
}

#[test]
fn files_are_left_out_of_an_archive_only_when_that_is_asked_for() {
    for (config, flag, is_kept) in [
        ("{}", "--drop-files", false),
        ("retention: {files: false}", "-A", false),
        ("retention: {files: false}", "--files", true),
    ] {
        let mut rig = Rig::new();
        rig.configure(config);
        rig.ax(&["run", "--name", "t", "--", "sh", "-c", "echo work > file"]);
        let done = rig.json(&["gc", "--older-than", "0s", flag]);
        rig.ax(&["import", archives(done["archive"].as_str().unwrap().into())[0].to_str().unwrap()]);
        assert_eq!(rig.ax(&["diff", "t"]).contains("+work"), is_kept, "{config} {flag}");
    }
}

#[test]
fn every_kind_of_run_that_gc_archives_can_be_imported() {
    let rig = Rig::new();
    rig.write("w.yaml", "kind: Workspace\nmetadata: {name: w}\nspec: {setup: {commands: ['echo set > up']}}");
    rig.ax(&["apply", "-f", "w.yaml"]);
    rig.write("cases", "true\nfalse\n");
    for _ in 0..2 {
        rig.refused(&["run", "--name", "b", "--each", "cases", "-w", "w", "--", "sh", "-c", "$AX_INPUT"]);
    }
    rig.ax(&["fork", "b-0", "--name", "fork"]);
    rig.ax(&["wait", "fork"]);
    let done = rig.json(&["gc", "--older-than", "0s"]);
    let imported = archives(done["archive"].as_str().unwrap().into());
    assert!(imported.len() >= 5 && imported.len() == done["items"].as_array().unwrap().len(), "{done}");
    let other = Rig::new();
    for archive in imported {
        other.ax(&["import", archive.to_str().unwrap()]);
    }
    assert_eq!(look(&other, "b-1-try1", &last_seq(&other, "b-1-try1"), "cat up"), "set");
}

#[test]
fn a_batch_that_was_archived_by_its_label_and_imported_goes_on_with_what_failed() {
    let rig = Rig::new();
    rig.write("cases", "0\n1\n");
    let run =
        |script| rig.run(&["run", "--name", "b", "-l", "team=a", "--each", "cases", "--", "sh", "-c", script]).code;
    assert_eq!(run("echo first; exit $AX_INPUT"), 1);
    assert_eq!(rig.ax(&["gc", "--older-than", "0s", "-l", "team!=a"]), "");
    let done = rig.json(&["gc", "--older-than", "0s", "-l", "team=a"]);
    for archive in archives(done["archive"].as_str().unwrap().into()) {
        rig.ax(&["import", archive.to_str().unwrap()]);
    }
    assert_eq!(run("echo second"), 0);
    assert_eq!(["b-0", "b-1-try1", "b-1"].map(|case| rig.ax(&["logs", case])), ["first", "first", "second"]);
}
