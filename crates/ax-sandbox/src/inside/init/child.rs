//! A command that the server still has a handle on, as PID 1 sees it.

use std::os::fd::OwnedFd;

use rustix::process::Pid;

use crate::inside::command::descendants::Mark;
use crate::inside::procfs;
use crate::wire::{self, Signal};

pub(super) struct Child {
    pid: Pid,
    mark: Mark,
    pub(super) channel: OwnedFd,
    exit_code: Option<i32>,
    is_reported: bool,
    /// The process that is killing all that the command has started.
    killer: Option<Pid>,
}

impl Child {
    pub(super) fn new(pid: Pid, mark: Mark, channel: OwnedFd) -> Self {
        Self { pid, mark, channel, exit_code: None, is_reported: false, killer: None }
    }

    /// Handles the exit of any process, and reports the command's own once its killer, if it has one, is done.
    pub(super) fn reaped(&mut self, pid: Pid, code: i32) {
        self.killer.take_if(|killer| *killer == pid);
        if pid == self.pid {
            self.exit_code.get_or_insert(code);
        }
        if let (Some(code), None, false) = (self.exit_code, self.killer, self.is_reported) {
            self.is_reported = true;
            wire::answer_value(&self.channel, Ok(code));
        }
    }

    /// Delivers a signal from the server. Returns false once the server has dropped its handle.
    pub(super) fn pass_signal(&mut self, proc: &OwnedFd) -> bool {
        let own = self.pid.as_raw_pid();
        let (group, signal) = match wire::receive(&self.channel) {
            Ok(Some((Signal::ToGroup(signal), _))) => (own, signal),
            Ok(Some((Signal::ToForeground(signal), _))) => {
                let session = procfs::processes(proc).into_iter().flatten().filter(|process| process.session == own);
                (session.map(|process| process.group).max().unwrap_or(own), signal)
            }
            Ok(Some((Signal::KillAll, _))) => {
                // The group goes first, so that its shell does not start the next command when one is killed.
                signal_group(own, libc::SIGKILL);
                self.killer = self.killer.or_else(|| self.mark.start_killer());
                return true;
            }
            _ => return false,
        };
        signal_group(group, signal);
        true
    }
}

fn signal_group(group: i32, signal: i32) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(-group, signal) };
}
