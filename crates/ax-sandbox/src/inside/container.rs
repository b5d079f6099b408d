//! The first process of a container on the host's kernel. It forks a PID 1 like a native sandbox's, and waits for it.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::stdio::{dup2_stdin, stdin};

use super::role::Role;
use super::{init, zygote};
use crate::identity::{own_ids, write_id_maps};
use crate::spec::AGENT_ID;
use crate::sys::{checked, exit};

/// Runs the first process. Its standard input is the control socket.
pub(super) fn run() -> io::Result<()> {
    zygote::reset_process();
    let (control, owner) = (stdin().as_fd().try_clone_to_owned()?, own_ids());
    dup2_stdin(File::open("/dev/null")?)?;
    let flags = libc::c_long::from(libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWNS | libc::SIGCHLD);
    // SAFETY: without a stack or CLONE_VM this is a fork of a single thread.
    let pid = checked(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) })?;
    let Some(pid) = Pid::from_raw(pid.try_into().map_err(io::Error::other)?) else {
        write_id_maps("self", (AGENT_ID, AGENT_ID), owner)?;
        init::run_as_guest(&control, Role::Container);
        exit(0);
    };
    drop(control);
    Ok(rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty())).map(drop)?)
}
