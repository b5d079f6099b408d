//! Forks a PID 1 for each control socket that the server sends. It never sees a spec or a command, so no sandbox
//! inherits another one's data.

use std::os::fd::{FromRawFd, OwnedFd};
use std::{io, ptr};

use ax_core::owner::{IdMap, ROOT_IDS};
use rustix::fs::Mode;
use rustix::process::{Signal, pidfd_send_signal, umask};
use rustix::stdio::{dup2_stdin, stdin, stdout};
use rustix::thread::{set_name, set_thread_groups};

use super::{close_inherited, init, on_child_exit};
use crate::error::{Context, Error};
use crate::identity::{host_owner, init_ids, own_ids};
use crate::namespace::{folder_of, write_maps};
use crate::requirements::{kernel, namespaces_refused};
use crate::sys::{checked, exit};
use crate::wire;

pub(super) const NAME: &std::ffi::CStr = c"ax-sandbox";
const SIGNALS: i32 = 64;

/// Resets the descriptors, signals and umask that commands would otherwise inherit.
pub(super) fn reset_process() {
    close_inherited();
    reset_signals();
    umask(Mode::WGRP | Mode::WOTH);
    let _ = set_name(NAME);
}

pub(super) fn run() -> ! {
    reset_process();
    // The kernel then reaps each PID 1; the server watches them through pidfds.
    on_child_exit(libc::SIG_IGN);
    let owner = host_owner();
    // Every sandbox inherits this, so a host that runs out of memory kills their processes first, the largest of them first.
    let raise_oom_score = || std::fs::write("/proc/self/oom_score_adj", "1000").context("set the sandboxes' OOM score");
    let ready = kernel().and_then(|_| drop_groups(owner)).and_then(|()| raise_oom_score());
    while let Ok(Some(((is_spare, ids), mut fds))) = wire::receive(stdin()) {
        let Some(control) = fds.pop() else { break };
        let forked = ready.clone().and_then(|()| fork_init(&control, ids, is_spare));
        wire::answer(&control, forked.map(|pidfd| ((), vec![pidfd])));
    }
    exit(0)
}

/// Drops the supplementary groups, which only root can do.
fn drop_groups(owner: (u32, u32)) -> Result<(), Error> {
    if owner == own_ids() {
        return Ok(());
    }
    set_thread_groups(&[]).map_err(|cause| ids_refused(cause.into()))
}

fn ids_refused(cause: io::Error) -> Error {
    Error::unavailable(
        format!("root cannot give the sandbox an unprivileged user: {cause}"),
        "grant ax CAP_SETUID and CAP_SETGID, or run it as an ordinary user",
    )
}

/// Forks a PID 1 and returns its pidfd. Only the two namespaces that need a parent are made here. The costly ones are
/// left to the child, so that starts run in parallel.
fn fork_init(control: &OwnedFd, ids: IdMap, is_spare: bool) -> Result<OwnedFd, Error> {
    let flags = libc::c_long::from(libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_PIDFD | libc::SIGCHLD);
    let mut pidfd: libc::c_int = -1;
    // SAFETY: without a stack or CLONE_VM this is a fork of a single thread. `pidfd` outlives the call.
    let pid = checked(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, &raw mut pidfd, 0usize, 0usize) })
        .map_err(|cause| namespaces_refused("create a user namespace", cause))?;
    if pid == 0 {
        on_child_exit(libc::SIG_DFL);
        // Standard output is /dev/null. The zygote's socket must not stay open in a sandbox.
        if dup2_stdin(stdout()).is_ok() {
            init::run(control, is_spare);
        }
        exit(0);
    }
    // SAFETY: the kernel has just made this descriptor for us.
    let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd) };
    if let Err(cause) = folder_of(&pid.to_string()).and_then(|folder| write_maps(folder, init_ids(), ids)) {
        let _ = pidfd_send_signal(&pidfd, Signal::KILL);
        return Err(if ids.to_host(ROOT_IDS) == own_ids() {
            namespaces_refused("map the sandbox's user", cause)
        } else {
            ids_refused(cause)
        });
    }
    Ok(pidfd)
}

/// Gives every signal its default action. Ignored signals survive exec, so commands would inherit them. And a PID 1
/// without handlers is immune to every signal from its own namespace.
fn reset_signals() {
    let default_action = [0u64; 4];
    for signal in 1..=SIGNALS {
        // SAFETY: all zeros is the kernel's sigaction for SIG_DFL. libc's wrapper would skip the signals it reserves.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &raw const default_action, ptr::null::<u8>(), 8usize) };
    }
}
