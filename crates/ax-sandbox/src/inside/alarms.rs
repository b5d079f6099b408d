//! Answers [`Request::ListWaits`](crate::wire::Request::ListWaits). `/proc` shows every timer except the one of
//! `alarm` and `setitimer`, so when it shows none, each process is made to ask the kernel for that one.

#[cfg_attr(not(target_arch = "x86_64"), path = "alarms/unsupported.rs")]
mod tracee;

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::process::{Pid, WaitStatus};

use self::tracee::Tracee;
use super::procfs;
use crate::error::Context;
use crate::load::Waits;
use crate::wire;

const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// How many intervals the processes get to fall asleep again. The server would otherwise take them for busy.
const MAX_POLLS: u32 = 100;

#[derive(Default)]
pub(super) struct AlarmCheck {
    requesters: Vec<OwnedFd>,
    tracees: Vec<Tracee>,
    /// Whether a timer was found, or a process could not be asked.
    has_timer: bool,
    polls: u32,
}

impl AlarmCheck {
    /// Starts a check, unless one is under way. Paused processes cannot be asked.
    pub(super) fn add(&mut self, requester: OwnedFd, proc: &OwnedFd, is_paused: bool) {
        self.requesters.push(requester);
        if self.requesters.len() > 1 {
            return;
        }
        (self.has_timer, self.polls) = (is_paused || procfs::shows_timer(proc).unwrap_or(true), 0);
        let filters = |pid| procfs::status_field(proc, pid, "Seccomp_filters");
        // A job that its shell has stopped would not act on an alarm.
        for process in procfs::processes(proc).into_iter().flatten().filter(|process| process.threads[0] != b'T') {
            // A seccomp filter of the process's own might kill it for a call that it never makes.
            let may_ask = !self.has_timer && filters(process.pid) == filters(1);
            match may_ask.then(|| Tracee::attach(process.pid)).flatten() {
                Some(tracee) => self.tracees.push(tracee),
                None => self.has_timer = true,
            }
        }
    }

    pub(super) fn is_tracing(&self) -> bool {
        !self.tracees.is_empty()
    }

    /// Handles a stop that `wait` has reported.
    pub(super) fn stopped(&mut self, pid: Pid, status: WaitStatus) {
        self.tracees.retain_mut(|tracee| {
            let result = if tracee.pid() == pid.as_raw_pid() { tracee.advance(status) } else { None };
            self.has_timer |= result == Some(true);
            result.is_none()
        });
    }

    /// Answers the requests if the check is done, and otherwise returns when to call this again.
    pub(super) fn advance(&mut self, proc: &OwnedFd) -> Option<Duration> {
        if self.requesters.is_empty() {
            return None;
        }
        // A process that has exited, or called `exec` from another thread, reports no further stop.
        let is_traced = |tracee: &Tracee| procfs::status_field(proc, tracee.pid(), "TracerPid").as_deref() == Some("1");
        self.has_timer |= self.tracees.extract_if(.., |tracee| !is_traced(tracee)).count() > 0;
        self.polls += u32::from(!self.is_tracing());
        let is_settling =
            || !self.has_timer && self.polls < MAX_POLLS && procfs::load(proc).is_ok_and(|load| load.runnable);
        if self.is_tracing() || is_settling() {
            return Some(POLL_INTERVAL);
        }
        // An alarm may have fired since the first look, and its process may now be in a timed wait.
        let has_timer = if self.has_timer { Ok(true) } else { procfs::shows_timer(proc) };
        let waits = has_timer.map(|has_timer| Waits { ports: procfs::listening_ports(proc), has_timer });
        let waits = waits.context("look at the sandbox's processes");
        self.requesters.drain(..).for_each(|requester| wire::answer_value(requester, waits.clone()));
        None
    }
}
