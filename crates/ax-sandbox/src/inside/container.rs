//! The first process of a container on the host's kernel. It forks a PID 1 like a native sandbox's, and waits for it.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;

use ax_core::owner::{IdMap, ROOT_IDS};
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::stdio::{dup2_stdin, stdin};

use super::role::Role;
use super::{init, zygote};
use crate::identity::init_ids;
use crate::namespace::{folder_of, write_maps};
use crate::sys::{checked, exit};
use crate::wire;

/// Runs the first process. Its standard input is the control socket.
pub(super) fn run() -> io::Result<()> {
    zygote::reset_process();
    let (control, (mapped, mapping)) = (stdin().as_fd().try_clone_to_owned()?, wire::pair()?);
    let is_single = fs::read_to_string("/proc/self/uid_map")?.split_whitespace().last() == Some("1");
    let ids = if is_single { IdMap::single(0, 0) } else { IdMap::range(ROOT_IDS, (1, 1)) };
    dup2_stdin(File::open("/dev/null")?)?;
    let flags = libc::c_long::from(libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWNS | libc::SIGCHLD);
    // SAFETY: without a stack or CLONE_VM this is a fork of a single thread.
    let pid = checked(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) })?;
    let Some(pid) = Pid::from_raw(pid.try_into().map_err(io::Error::other)?) else {
        drop(mapping);
        wire::receive::<()>(mapped)?.ok_or(io::ErrorKind::UnexpectedEof)?;
        init::run_as_guest(&control, Role::Container);
        exit(0);
    };
    drop(control);
    write_maps(folder_of(&pid.as_raw_pid().to_string())?, init_ids(), ids)?;
    wire::send(mapping, &(), &[])?;
    Ok(rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty())).map(drop)?)
}
