//! Thin wrappers around system calls and tokio that several modules use.

use std::io;
use std::os::fd::OwnedFd;

use rustix::process::Pid;
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::error::{Context, Error};

/// Turns the -1 of a raw libc call into its error.
pub(crate) fn checked<T: PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Returns the child's pid in the parent, and `None` in the child.
///
/// # Safety
///
/// The process must have one thread, so that the child inherits no held lock.
pub(crate) unsafe fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: the caller has one thread.
    checked(unsafe { libc::fork() }).map(Pid::from_raw)
}

/// Ends a forked process without running the exit handlers of its parent.
pub(crate) fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

pub(crate) fn set_terminal_size(terminal: &OwnedFd, rows: u16, cols: u16) -> rustix::io::Result<()> {
    tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: cols, ws_xpixel: 0, ws_ypixel: 0 })
}

/// Makes `fd` non-blocking and registers it with the async runtime.
pub(crate) fn watch(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    // SAFETY: an `OwnedFd` keeps the same open descriptor for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// Runs `work` on tokio's pool of blocking threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.context("run a blocking task")?
}
