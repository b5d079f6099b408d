//! A client that stands still holds up nobody else.

use std::fs;

use rustix::process::Signal;

use crate::rig::{Rig, finish, signal, until};

#[test]
fn a_stalled_copy_into_a_task_holds_up_no_fork_cancel_or_delete() {
    let rig = Rig::new();
    rig.ax(&["run", "-d", "--name", "t", "--", "sh", "-c", "echo started; sleep 1000"]);
    rig.until_printed("t", "started");
    rig.write("large", vec![1; 256 << 20]);
    let copy = rig.spawn(&["cp", "large", "t:large"]);
    let bytes_read = || {
        let counts = fs::read_to_string(format!("/proc/{}/io", copy.id())).ok()?;
        counts.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse::<u64>().ok())
    };
    // This is more than the connection buffers, so the server has begun to take the copy.
    until(|| bytes_read().filter(|bytes| *bytes > 32 << 20));
    signal(copy.id(), Signal::STOP);
    rig.ax(&["fork", "t", "--name", "fork", "--", "ls"]);
    rig.ax(&["cancel", "t"]);
    rig.ax(&["delete", "t"]);
    signal(copy.id(), Signal::CONT);
    assert_eq!(finish(copy).code, 1);
    assert_eq!(rig.ax(&["logs", "-f", "fork"]), "started");
}
