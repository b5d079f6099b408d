//! Stops all other processes for as long as the server asks. It uses signals, because a freezer would need a cgroup.
//!
//! A parent is stopped before its children and continued after them. Otherwise a shell would see its job stop, and put
//! it in the background. A process that was stopped already stays so.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use super::procfs::{self, Process};
use crate::wire;

const FIRST_WAIT: Duration = Duration::from_micros(50);
const LONGEST_WAIT: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Pauses {
    /// The sockets of the requests, each with whether it was answered. The pause lasts until all are closed.
    holders: Vec<(OwnedFd, bool)>,
    /// The processes that we have stopped, in that order.
    stopped: Vec<i32>,
    wait: Duration,
}

impl Pauses {
    pub(super) fn add(&mut self, holder: OwnedFd) {
        self.holders.push((holder, false));
        self.wait = FIRST_WAIT;
    }

    pub(super) fn holders(&self) -> impl ExactSizeIterator<Item = &OwnedFd> {
        self.holders.iter().map(|(holder, _)| holder)
    }

    /// Drops the holders that are `closed`, and resumes the processes after the last one.
    pub(super) fn release(&mut self, mut closed: impl Iterator<Item = bool>) {
        self.holders.retain(|_| closed.next() != Some(true));
        if self.holders.is_empty() {
            self.stopped.drain(..).rev().for_each(|pid| signal(pid, Signal::CONT));
        }
    }

    /// Does what can be done without waiting, and returns when to call it again. It lets `worker` finish.
    pub(super) fn advance(&mut self, proc: &OwnedFd, worker: Option<Pid>) -> Option<Duration> {
        if self.holders.iter().all(|(_, answered)| *answered) {
            return None;
        }
        let mut is_empty = false;
        let are_stopped = procfs::processes(proc).is_ok_and(|mut all| {
            is_empty = all.is_empty() && procfs::is_alone();
            all.retain(|process| Pid::from_raw(process.pid) != worker);
            self.stop(&all)
        });
        if worker.is_some() || !are_stopped {
            self.wait = LONGEST_WAIT.min(self.wait * 3 / 2);
            return Some(self.wait);
        }
        for (holder, answered) in self.holders.iter_mut().filter(|(_, answered)| !answered) {
            wire::answer_value(holder, Ok(is_empty));
            *answered = true;
        }
        None
    }

    /// Signals the processes whose turn it is, and returns whether all have stopped.
    fn stop(&mut self, all: &[Process]) -> bool {
        let within = |process: &Process, states: &[u8]| process.threads.iter().all(|state| states.contains(state));
        // A process that cannot be interrupted may be waiting for its child, after a vfork. It stops before it runs again.
        let is_held = |process: &Process| {
            within(process, b"Tt") || (within(process, b"TtD") && self.stopped.contains(&process.pid))
        };
        let held: HashMap<i32, bool> = all.iter().map(|process| (process.pid, is_held(process))).collect();
        let next = all.iter().filter(|process| !held[&process.pid] && held.get(&process.parent) != Some(&false));
        for process in next {
            signal(process.pid, Signal::STOP);
            if !self.stopped.contains(&process.pid) {
                self.stopped.push(process.pid);
            }
        }
        // Any other such process may be in the middle of a write, which has to end first.
        let awaits_child = |parent: &Process| {
            self.wait == LONGEST_WAIT && all.iter().any(|child| child.parent == parent.pid && child.may_precede_exec)
        };
        held.values().all(|held| *held) && all.iter().all(|one| within(one, b"Tt") || awaits_child(one))
    }
}

fn signal(pid: i32, signal: Signal) {
    // The process may have ended.
    let _ = Pid::from_raw(pid).map(|pid| kill_process(pid, signal));
}
