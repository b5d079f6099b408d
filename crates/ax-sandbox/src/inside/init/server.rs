//! PID 1's event loop, which starts and reaps commands until the server's control socket closes. It never waits for a
//! process of the sandbox, so none can keep it from noticing that.

use std::io;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::io::Errno;
use rustix::net::{AddressFamily, Shutdown, SocketFlags, SocketType, shutdown, socket_with};
use rustix::process::{WaitOptions, wait};

use super::child::Child;
use crate::error::{Context, Error};
use crate::inside::alarms::AlarmCheck;
use crate::inside::command::descendants::Mark;
use crate::inside::command::{self, CommandLimits};
use crate::inside::image_init::ImageInit;
use crate::inside::pause::Pauses;
use crate::inside::rename::Renames;
use crate::inside::{block_only, procfs};
use crate::spec::Command;
use crate::sys::checked;
use crate::wire::{self, Request};

fn watch_exits() -> io::Result<OwnedFd> {
    let set = block_only(&[libc::SIGCHLD])?;
    // Under gVisor, a descriptor that a command has given to PID 1 could end it with any signal.
    block_only(&Vec::from_iter(1..=libc::SIGRTMAX()))?;
    // SAFETY: the set is valid, and the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(checked(libc::signalfd(-1, &raw const set, libc::SFD_CLOEXEC))?) })
}

pub(super) struct Init {
    /// This is readable when a child has exited.
    exits: OwnedFd,
    limits: CommandLimits,
    /// The mark of the latest command.
    mark: Mark,
    image_init: Option<ImageInit>,
    renames: Renames,
    /// The `/proc` of our own namespace.
    proc: OwnedFd,
    /// The sandbox's files, if they are not our root.
    tree: Option<OwnedFd>,
    pauses: Pauses,
    alarms: AlarmCheck,
    children: Vec<Child>,
    /// The time at which the latest heartbeat runs out.
    deadline: Option<Instant>,
}

impl Init {
    pub(super) fn new(
        proc: OwnedFd,
        tree: Option<OwnedFd>,
        limits: CommandLimits,
        mark: Mark,
        image_init: Option<ImageInit>,
        renames: Renames,
    ) -> io::Result<Self> {
        let (exits, (pauses, alarms, children, deadline)) = (watch_exits()?, Default::default());
        Ok(Self { exits, limits, mark, image_init, renames, proc, tree, pauses, alarms, children, deadline })
    }

    pub(super) fn serve(mut self, control: &OwnedFd) -> io::Result<()> {
        loop {
            let mut wait = self.alarms.advance(&self.proc);
            // A process that is being traced looks stopped, but will go on.
            if !self.alarms.is_tracing() {
                wait = wait.into_iter().chain(self.pauses.advance(&self.proc, self.renames.worker())).min();
            }
            let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let wait = wait.into_iter().chain(left).min().and_then(|wait| Timespec::try_from(wait).ok());
            let channels = self.pauses.holders().chain(self.children.iter().map(|child| &child.channel));
            let watched = [control, &self.exits].into_iter().chain(self.renames.listeners()).chain(channels);
            let mut fds: Vec<_> = watched.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
            rustix::io::retry_on_intr(|| poll(&mut fds, wait.as_ref()))?;
            let events: Vec<_> = fds.iter().map(PollFd::revents).collect();
            // A heartbeat that came in time counts, even if it is read late.
            if left == Some(Duration::ZERO) && events[0].is_empty() {
                return Ok(());
            }
            let (listeners, channels) = events[2..].split_at(self.renames.listeners().len());
            let (holders, channels) = channels.split_at(self.pauses.holders().len());
            self.pauses.release(holders.iter().map(|events| !events.is_empty()));
            let mut channels = channels.iter();
            self.children
                .retain_mut(|child| channels.next().is_none_or(PollFlags::is_empty) || child.pass_signal(&self.proc));
            for (listener, _) in listeners.iter().enumerate().filter(|(_, events)| events.contains(PollFlags::IN)) {
                self.renames.receive(listener, &self.limits);
            }
            if !events[1].is_empty() && self.reap()?.is_break() {
                return Ok(());
            }
            if !events[0].is_empty() {
                match wire::receive(control) {
                    Ok(Some((Request::ExitIfEmpty, mut fds))) if procfs::is_alone() => {
                        // Descriptors close only after the mounts are gone, and the server must not wait for that.
                        shutdown(control, Shutdown::Both)?;
                        wire::answer_value(fds.pop().ok_or(Errno::BADMSG)?, Ok(()));
                        return Ok(());
                    }
                    Ok(Some((request, mut fds))) => self.handle(request, fds.pop().ok_or(Errno::BADMSG)?, fds.pop()),
                    Ok(None) => return Ok(()),
                    // PID 1 is out of descriptors. That request fails, and the commands that run go on.
                    Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {}
                    Err(error) => return Err(error),
                }
            }
        }
    }

    fn handle(&mut self, request: Request, channel: OwnedFd, stdin: Option<OwnedFd>) {
        const EXAMINE: &str = "look at the sandbox's processes";
        let open_socket = |ipv6: bool, kind| {
            let family = if ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
            let socket = socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None);
            socket.map(|socket| ((), vec![socket])).context("open a socket in the sandbox")
        };
        match request {
            Request::Spawn { command, as_init } => self.start(&command, as_init, channel, stdin),
            Request::OpenSocket { ipv6 } => wire::answer(channel, open_socket(ipv6, SocketType::STREAM)),
            Request::OpenDatagramSocket => wire::answer(channel, open_socket(false, SocketType::DGRAM)),
            Request::Measure => wire::answer_value(channel, procfs::load(&self.proc).context(EXAMINE)),
            Request::ListMappedFiles => wire::answer_value(channel, procfs::mapped_files(&self.proc).context(EXAMINE)),
            Request::ListWaits => self.alarms.add(channel, &self.proc, self.pauses.holders().len() > 0),
            Request::EndRenames => self.renames.end(channel, &self.limits),
            Request::CountLinkCalls => wire::answer_value(channel, Ok(self.renames.link_calls())),
            Request::Pause => self.pauses.add(channel),
            Request::ExitIfEmpty => {}
            Request::Heartbeat(time) => self.deadline = self.deadline.max(Instant::now().checked_add(time)),
            Request::OpenRoot => {
                let (from, path) = self.tree.as_ref().map_or((CWD, "/"), |tree| (tree.as_fd(), "."));
                let root = openat(from, path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
                let namespace = self.limits.identities.wide_namespace().map(OwnedFd::try_clone);
                let fds: io::Result<Vec<_>> = [root.map_err(Into::into)].into_iter().chain(namespace).collect();
                wire::answer(channel, fds.map(|fds| ((), fds)).context("open the sandbox's root"));
            }
        }
    }

    fn start(&mut self, command: &Command, as_init: bool, channel: OwnedFd, stdin: Option<OwnedFd>) {
        let mark = self.mark.next();
        let started = command::prepare(command.stdio).and_then(|([report, own_stdin, stdout, stderr], for_server)| {
            let streams = [report, stdin.unwrap_or(own_stdin), stdout, stderr];
            let pid = if as_init {
                self.image_init.as_mut().ok_or(Error::InitNotReplaceable)?.execute(command, &streams)
            } else {
                command::fork(command, streams, &self.limits, mark)
            };
            Ok((pid?, for_server))
        });
        match started {
            Ok((pid, for_server)) => {
                wire::answer(&channel, Ok((pid.as_raw_pid(), for_server)));
                self.children.push(Child::new(pid, mark, channel));
            }
            Err(error) => wire::answer_value::<()>(channel, Err(error)),
        }
    }

    /// Breaks once the image's init has ended, after which no command can run.
    fn reap(&mut self) -> io::Result<ControlFlow<()>> {
        rustix::io::read(&self.exits, &mut [0; 4 * size_of::<libc::signalfd_siginfo>()])?;
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let Some(code) = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)) else {
                self.alarms.stopped(pid, status);
                continue;
            };
            self.children.iter_mut().for_each(|child| child.reaped(pid, code));
            if self.image_init.as_ref().is_some_and(|image_init| image_init.pid == pid) {
                return Ok(ControlFlow::Break(()));
            }
            self.renames.reaped(pid, &self.limits);
        }
        Ok(ControlFlow::Continue(()))
    }
}
