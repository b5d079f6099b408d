//! A client that stands still holds up nobody else.

use std::fs;
use std::process::Child;

use rustix::process::Signal;

use crate::rig::{Rig, finish, signal, until};

/// Stops a client once its count of bytes in /proc/PID/io has passed `bytes`. That should be more than a connection
/// buffers, so that the server is in the middle of the request.
fn stall(client: Child, count: &str, bytes: u64) -> Child {
    let read = || {
        let counts = fs::read_to_string(format!("/proc/{}/io", client.id())).ok()?;
        counts.lines().find_map(|line| line.strip_prefix(count)?.strip_prefix(": ")?.parse::<u64>().ok())
    };
    until(|| read().filter(|so_far| *so_far > bytes));
    signal(client.id(), Signal::STOP);
    client
}

#[test]
fn a_stalled_copy_into_a_task_holds_up_no_fork_cancel_or_delete() {
    let rig = Rig::new();
    rig.ax(&["run", "-d", "--name", "t", "--", "sh", "-c", "echo started; sleep 1000"]);
    rig.until_printed("t", "started");
    rig.write("large", vec![1; 256 << 20]);
    let copy = stall(rig.spawn(&["cp", "large", "t:large"]), "rchar", 32 << 20);
    rig.ax(&["fork", "t", "--name", "fork", "--", "ls"]);
    rig.ax(&["cancel", "t"]);
    rig.ax(&["delete", "t"]);
    signal(copy.id(), Signal::CONT);
    assert_eq!(finish(copy).code, 1);
    assert_eq!(rig.ax(&["logs", "-f", "fork"]), "started");
}

#[test]
fn a_stalled_copy_out_of_a_run_holds_up_no_delete_or_collection() {
    let rig = Rig::new();
    rig.ax(&["run", "--name", "t", "--", "sh", "-c", "yes | head -c 268435456 > large"]);
    let copy = stall(rig.spawn(&["cp", "t:large", "large"]), "wchar", 1 << 20);
    rig.ax(&["delete", "t"]);
    rig.ax(&["gc"]);
    signal(copy.id(), Signal::CONT);
    assert_eq!((finish(copy).code, fs::metadata(rig.work().join("large")).unwrap().len()), (0, 256 << 20));
    until(|| (!rig.has_snapshots()).then_some(()));
}

#[test]
fn a_stalled_upload_holds_up_no_collection_and_loses_nothing_to_one() {
    let rig = Rig::new();
    rig.ax(&["run", "--name", "old", "--", "sh", "-c", "head -c 3000000 /dev/urandom > unused"]);
    let mut noise = vec![0; 96 << 20];
    blake3::Hasher::new().finalize_xof().fill(&mut noise);
    rig.write("project/large", &noise);
    // The client reads the file once to hash it, and once more to send it.
    let upload = stall(rig.spawn(&["run", "--dir", "project", "--", "wc", "-c", "large"]), "rchar", 150 << 20);
    assert_eq!(rig.ax(&["get", "-o", "name"]), "task/old");
    rig.ax(&["gc", "--older-than", "0s", "--drop-files"]);
    assert_eq!(rig.ax(&["get", "-o", "name"]), "");
    signal(upload.id(), Signal::CONT);
    assert_eq!(finish(upload).out.trim(), format!("{} large", noise.len()));
}

#[test]
fn a_stalled_shell_or_follower_holds_up_no_cancel_or_delete() {
    let rig = Rig::new();
    rig.ax(&["run", "-d", "--debug", "--name", "t", "--", "sh", "-c", "yes | head -c 20000000; sleep 1000"]);
    let clients = [&["ssh", "t", "--", "yes"][..], &["logs", "-f", "t"]]
        .map(|arguments| stall(rig.spawn(arguments), "wchar", 4096));
    rig.ax(&["cancel", "t"]);
    rig.ax(&["delete", "t"]);
    for mut client in clients {
        client.kill().unwrap();
        client.wait().unwrap();
    }
}
