//! Knows which processes a command has started, also those that left its session or outlived their parents.
//!
//! Each command gets a value of its own for a resource limit that nothing enforces. Every descendant inherits the value
//! and none can raise it, so this needs no cgroup and no process between PID 1 and the command.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use rustix::time::{ClockId, clock_gettime};

use crate::error::checked;
use crate::inside::{census, exit, privileges};

/// A process that forks and exits at once can slip through one look.
const CLEAN_LOOKS: u32 = 3;
/// A process that waits for a disk dies only afterwards.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(crate) struct Mark {
    resource: Resource,
    value: u64,
    /// When it was handed out, in the unit of a process's start.
    since: u64,
}

/// Hands out a new mark for each command.
pub(crate) struct Marks(Mark);

impl Marks {
    pub(crate) fn new(is_gvisor: bool) -> Self {
        // Neither limit is enforced. Scripts raise the one on locks less often, but gVisor does not let it be set.
        let resource = if is_gvisor { Resource::Rss } else { Resource::Locks };
        Self(Mark { resource, value: getrlimit(resource).maximum.unwrap_or(1 << 62), since: 0 })
    }

    pub(crate) fn next(&mut self) -> Mark {
        let now = clock_gettime(ClockId::Boottime);
        self.0.since = (now.tv_sec * 100 + now.tv_nsec / 10_000_000).unsigned_abs();
        self.0.value = self.0.value.saturating_sub(1);
        self.0
    }
}

impl Mark {
    pub(crate) fn put_on_self(self) -> io::Result<()> {
        Ok(setrlimit(self.resource, Rlimit { current: Some(self.value), maximum: Some(self.value) })?)
    }

    /// A process that has lowered the limit has lost its mark, and counts if it started after this one was handed out.
    fn is_on(self, process: &census::Process) -> bool {
        let pid = process.pid;
        let mut limits = [0u64; 2];
        // SAFETY: the call sets nothing, and writes the soft and the hard limit.
        let read = unsafe {
            libc::syscall(libc::SYS_prlimit64, pid, self.resource as u32, ptr::null::<u8>(), limits.as_mut_ptr())
        };
        read == 0 && (limits[1] == self.value || (limits[1] < self.value / 2 && process.started >= self.since))
    }

    /// Forks a process that kills all that have this mark, and exits once they are gone. PID 1 must not wait for that
    /// itself, and under gVisor may not read their limits.
    pub(crate) fn start_killer(self) -> Option<Pid> {
        // SAFETY: PID 1 has one thread, so the child inherits no held lock.
        let pid = checked(unsafe { libc::fork() }).ok()?;
        Some(Pid::from_raw(pid).unwrap_or_else(|| exit(self.kill_all().is_err().into())))
    }

    fn kill_all(self) -> io::Result<()> {
        privileges::become_agent().map_err(io::Error::other)?;
        // With an image's own init, this process is in another pid namespace than our PID 1.
        let proc: OwnedFd = rustix::fs::open("/proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let (deadline, mut clean) = (Instant::now() + PATIENCE, 0);
        while clean < CLEAN_LOOKS && Instant::now() < deadline {
            clean += 1;
            for process in census::processes(&proc)?.iter().filter(|process| self.is_on(process)) {
                // It may have ended.
                let _ = Pid::from_raw(process.pid).map(|pid| kill_process(pid, Signal::KILL));
                clean = 0;
            }
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}
