//! Finds the processes that a command has started, also those that left its session or outlived their parents.
//!
//! Each command gets a value of its own, its *mark*, for a resource limit that nothing enforces. Every descendant
//! inherits the value, and the seccomp filter ignores attempts to change it. So this needs no cgroup and no process
//! between PID 1 and the command, and adds nothing to a start.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Resource, Signal, getrlimit, kill_process};

use crate::inside::seccomp::OWN_CALL_KEY;
use crate::inside::{privileges, procfs};
use crate::sys::{checked, exit, fork};

/// A process that forks and exits at once can slip through one scan, so this many in a row must find nothing.
const EMPTY_SCANS: u32 = 3;
/// A process that waits for a disk dies only afterwards.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(crate) struct Mark {
    resource: Resource,
    value: u64,
}

impl Mark {
    /// Returns the mark that comes before the first command's.
    pub(crate) fn initial(resource: Resource) -> Self {
        Self { resource, value: getrlimit(resource).maximum.unwrap_or(1 << 62) }
    }

    /// Returns a mark for another command. Marks count down, because a process cannot raise a hard limit.
    pub(crate) fn next(&mut self) -> Self {
        self.value = self.value.saturating_sub(1);
        *self
    }

    /// Marks the calling process.
    pub(crate) fn apply(self) -> io::Result<()> {
        let (resource, limits, no_output) = (self.resource as u32, [self.value; 2], ptr::null_mut::<u8>());
        // SAFETY: the call reads the soft and the hard limit. Only the filter reads the last argument.
        checked(unsafe { libc::syscall(libc::SYS_prlimit64, 0, resource, limits.as_ptr(), no_output, OWN_CALL_KEY) })
            .map(drop)
    }

    fn is_on(self, pid: i32) -> bool {
        let (resource, mut limits) = (self.resource as u32, [0u64; 2]);
        // SAFETY: the call sets nothing, and writes the soft and the hard limit.
        let read = unsafe { libc::syscall(libc::SYS_prlimit64, pid, resource, ptr::null::<u8>(), limits.as_mut_ptr()) };
        read == 0 && limits[1] == self.value
    }

    /// Forks a process that kills all that have this mark, and exits once they are gone. PID 1 must not wait for that
    /// itself, and under gVisor may not read their limits.
    pub(crate) fn start_killer(self) -> Option<Pid> {
        // SAFETY: PID 1 has one thread.
        Some(unsafe { fork() }.ok()?.unwrap_or_else(|| exit(self.kill_all().is_err().into())))
    }

    fn kill_all(self) -> io::Result<()> {
        privileges::drop_real_id()?;
        // With an image's own init, this process is in another pid namespace than our PID 1.
        let proc: OwnedFd = rustix::fs::open("/proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let (deadline, mut empty_scans) = (Instant::now() + TIMEOUT, 0);
        while empty_scans < EMPTY_SCANS && Instant::now() < deadline {
            empty_scans += 1;
            for process in procfs::processes(&proc)?.iter().filter(|process| self.is_on(process.pid)) {
                // The process may have ended.
                let _ = Pid::from_raw(process.pid).map(|pid| kill_process(pid, Signal::KILL));
                empty_scans = 0;
            }
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}
