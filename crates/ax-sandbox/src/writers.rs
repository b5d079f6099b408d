//! Finds out whether a file can still be written through a descriptor or a mapping, under any runtime.

use std::fs::File;
use std::os::fd::AsRawFd;

const F_SETSIG: i32 = 10;

/// Returns false only if no process has the file open or mapped for writing. `file` is open for reading.
///
/// The kernel grants a read lease on just that condition. It also refuses one to a root server without `CAP_LEASE`.
pub fn may_be_open_for_writing(file: &File) -> bool {
    // SAFETY: these commands take their argument by value.
    let control = |command, argument: i32| unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } == 0;
    // A writer that arrives during the lease is announced by a signal. SIGIO would end the server; SIGURG is ignored.
    !(control(F_SETSIG, libc::SIGURG)
        && control(libc::F_SETLEASE, libc::F_RDLCK)
        && control(libc::F_SETLEASE, libc::F_UNLCK))
}
