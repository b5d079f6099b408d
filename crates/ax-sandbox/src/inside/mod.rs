//! The zygote and the processes forked from it. Each has a single thread, which is what makes forking sound.

mod alarms;
mod bundle;
mod capture;
mod command;
mod container;
mod copy_up;
mod etc;
mod gvisor;
mod host;
mod identities;
mod image_init;
mod init;
mod mount;
mod netlink;
mod pause;
mod prepared_root;
mod privileges;
mod procfs;
mod rename;
mod role;
mod root;
mod seccomp;
mod sudo;
mod sysfs;
mod trust;
mod zygote;

use std::{io, mem, ptr};

pub use self::seccomp::can_hold_renames;
use crate::bundle::{CONTAINER_GUEST, GUEST_PROGRAM, GVISOR_GUEST};
use crate::sys::{checked, exit};
use crate::wire::{ID_TRIAL_ARGV, LAUNCHER_ARGV};

/// This must be the first call in `main`. In a process that was started as the launcher or a guest, it never returns.
pub fn become_launcher_if_asked() {
    if std::env::args_os().eq(LAUNCHER_ARGV) {
        zygote::run();
    }
    if std::env::args_os().eq(ID_TRIAL_ARGV) {
        crate::identity::gain_file_access();
        exit(serde_json::to_writer(io::stderr(), &crate::identity::id_range()).is_err().into());
    }
    for (flag, run) in [(CONTAINER_GUEST, container::run as fn() -> _), (GVISOR_GUEST, gvisor::run)] {
        if std::env::args_os().eq([GUEST_PROGRAM, flag]) {
            exit(run().inspect_err(|error| eprintln!("ax's process in the container failed: {error}")).is_err().into());
        }
    }
}

/// Closes every descriptor above 2. It is for a daemon's start-up, before the process has opened anything itself.
pub fn close_inherited() {
    // SAFETY: at start-up no Rust value owns a descriptor above 2.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

/// Calls `setsid` through libc, because gVisor returns 0, which rustix takes for impossible.
fn start_session() -> io::Result<()> {
    // SAFETY: `setsid` has no preconditions.
    checked(unsafe { libc::setsid() }).map(drop)
}

fn on_child_exit(action: libc::sighandler_t) {
    // SAFETY: callers pass SIG_IGN or SIG_DFL, so no handler is installed.
    unsafe { libc::signal(libc::SIGCHLD, action) };
}

/// Blocks exactly `signals`, and returns them as a set.
fn block_only(signals: &[i32]) -> io::Result<libc::sigset_t> {
    // SAFETY: the set is initialised before use and outlives each call.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&raw mut set);
        for signal in signals {
            libc::sigaddset(&raw mut set, *signal);
        }
        checked(libc::sigprocmask(libc::SIG_SETMASK, &raw const set, ptr::null_mut()))?;
        Ok(set)
    }
}
