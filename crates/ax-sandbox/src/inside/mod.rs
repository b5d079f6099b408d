//! The zygote and the processes forked from it. Each has a single thread, which is what makes forking sound.

mod capture;
mod census;
mod command;
mod container;
mod copy_up;
mod etc;
mod frame;
mod gvisor;
mod heir;
mod host;
mod init;
mod mount;
mod netlink;
mod pause;
mod privileges;
mod rename;
mod root;
mod seccomp;
mod stage;
mod trust;
mod zygote;

pub(crate) const LAUNCHER_ARGV: [&str; 2] = ["ax-sandbox", "--internal-launcher"];

pub(crate) const GUEST_PROGRAM: &str = "/.ax/ax-sandbox";
pub(crate) const CONTAINER_GUEST: &str = "--internal-container";
pub(crate) const GVISOR_GUEST: &str = "--internal-gvisor";

/// Must be the first call in `main`. In a process that was started as the launcher or a guest, it never returns.
pub fn become_launcher_if_asked() {
    if std::env::args_os().eq(LAUNCHER_ARGV) {
        zygote::run();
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

/// Ends a forked process without running the exit handlers of the one it was copied from.
pub(crate) fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// gVisor answers with 0, which rustix takes for impossible.
fn start_session() -> std::io::Result<()> {
    // SAFETY: `setsid` has no preconditions.
    crate::error::checked(unsafe { libc::setsid() }).map(drop)
}

fn on_child_exit(action: libc::sighandler_t) {
    // SAFETY: callers pass SIG_IGN or SIG_DFL, so no handler is installed.
    unsafe { libc::signal(libc::SIGCHLD, action) };
}
