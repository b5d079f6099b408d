//! `ax run`, and the commands that read and control a Task.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;

use rustix::process::Signal;
use serde_json::json;

use crate::rig::{Rig, finish, is_running, signal};

#[test]
fn a_command_sees_the_folder_and_its_exit_code_is_recorded() {
    for rig in Rig::for_each_user() {
        rig.write("apple", "");
        rig.write("pear/seed", "");
        let done = rig.run(&["run", "--name", "job", "--dir", ".", "--", "sh", "-c", "ls; echo oops >&2; exit 42"]);
        assert_eq!((done.code, &*done.out, &*done.err), (42, "apple\npear", "oops"));
        let status = rig.status("job");
        assert_eq!((&status["phase"], &status["exitCode"]), (&json!("Failed"), &json!(42)));
        let table = rig.ax(&["get"]);
        assert!(table.contains("Failed") && table.contains("42"), "{table}");
        assert_eq!(rig.run(&["wait", "job"]).code, 1);
    }
}

#[test]
fn the_folder_is_copied_without_what_is_ignored_and_is_never_written() {
    let mut rig = Rig::new();
    rig.env.push(("AX_HOME", rig.work().join("state").display().to_string()));
    for (path, content) in [(".gitignore", "*.log\r\n"), (".axignore", "\u{feff}big\n"), (".git/HEAD", "")] {
        rig.write(path, content);
    }
    for path in ["kept", "a.log", "big/file"] {
        rig.write(path, "old");
    }
    symlink("/etc/shadow", rig.work().join("link")).unwrap();
    let script = "echo new > kept; mkdir out; ls -A; readlink link";
    let listing = rig.ax(&["run", "--name", "job", "--dir", ".", "--", "sh", "-c", script]);
    assert_eq!(listing, ".axignore\n.git\n.gitignore\nkept\nlink\nout\n/etc/shadow");
    assert_eq!(fs::read_to_string(rig.work().join("kept")).unwrap(), "old");
    assert!(!rig.work().join("out").exists());

    rig.ax(&["cp", "job:kept", "last"]);
    rig.ax(&["cp", "job:kept", "first", "--at", "1"]);
    assert_eq!(["first", "last"].map(|name| fs::read_to_string(rig.work().join(name)).unwrap()), ["old", "new\n"]);
}

#[test]
fn a_command_that_misses_the_network_is_told_the_flag() {
    assert!(Rig::new().refused(&["run", "--", "curl", "-sS", "http://site.test"]).contains("add --allow"));
}

#[test]
fn input_reaches_the_command_whole() {
    let done = Rig::new().run_with_input(&["run", "--", "wc", "-c"], vec![0xff; 3 << 20]);
    assert_eq!((done.code, done.out), (0, (3 << 20).to_string()));
}

#[test]
fn a_command_has_a_terminal_if_the_caller_has_one() {
    let rig = Rig::new();
    let outer = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))";
    let output = std::process::Command::new("python3")
        .args(["-c", outer, env!("CARGO_BIN_EXE_ax"), "run", "--", "sh", "-c", "tty; exit 7"])
        .envs(rig.env.clone())
        .stdin(std::process::Stdio::null())
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(7), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("/dev/pts/"), "{output:?}");
}

#[test]
fn ctrl_c_cancels_and_a_killed_client_does_not() {
    let rig = Rig::new();
    for (name, how) in [("interrupted", Signal::INT), ("orphan", Signal::KILL)] {
        let mut client = rig.spawn(&["run", "--name", name, "--", "sh", "-c", "echo up; sleep 1000"]);
        let mut stdout = BufReader::new(client.stdout.take().unwrap());
        assert_eq!(stdout.read_line(&mut String::new()).unwrap(), 3);
        signal(client.id(), how);
        assert_eq!(finish(client).code, 128 + how.as_raw());
    }
    assert_eq!(rig.status("interrupted")["reason"], "Cancelled");
    assert_eq!(rig.status("orphan")["phase"], "Running");
    rig.ax(&["cancel", "orphan"]);
    assert_eq!(rig.status("orphan")["reason"], "Cancelled");
}

#[test]
fn deleting_a_running_task_leaves_no_process_and_frees_its_name() {
    let rig = Rig::new();
    let marker = format!("1000.{}1", std::process::id());
    let script = format!("setsid sleep {marker} & echo up; wait");
    rig.ax(&["run", "-d", "--name", "job", "--", "sh", "-c", &script]);
    rig.until_printed("job", "up");
    assert!(rig.refused(&["run", "--name", "job", "--", "true"]).contains("already exists"));
    assert!(is_running(&marker));
    rig.ax(&["delete", "job"]);
    assert!(!is_running(&marker));
    assert_eq!(rig.ax(&["run", "--name", "job", "--", "echo", "again"]), "again");
}

#[test]
fn output_past_the_limit_of_the_log_is_followed_live() {
    let rig = Rig::new();
    let script = "seq -f %099.0f 350000; while echo; echo still here; do sleep 0.05; done";
    rig.ax(&["run", "-d", "--name", "long", "--timeout", "100s", "--", "sh", "-c", script]);
    let mut follower = rig.spawn(&["logs", "-f", "long"]);
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap() == "still here"));
    assert_eq!(rig.status("long")["phase"], "Running");
    drop(lines);
    assert_eq!(finish(follower).err, "");
}

#[test]
fn a_timeout_and_a_missing_command_are_named() {
    let rig = Rig::new();
    rig.refused(&["run", "--name", "slow", "--timeout", "200ms", "--", "sleep", "1000"]);
    assert_eq!(rig.status("slow")["reason"], "DeadlineExceeded");
    let done = rig.run(&["run", "--", "no-such-program"]);
    assert!(done.code == 127 && done.err.contains("no-such-program"), "{done:?}");
    let done = rig.run(&["run", "--dir", "missing", "--", "true"]);
    assert!(done.code == 2 && done.err.contains("missing"), "{done:?}");
}
