//! A sandbox's PID 1: builds the sandbox, gives up its privileges, then starts and reaps commands until the server's
//! control socket closes. It never waits for a process of the sandbox, so none can keep it from noticing that.

use std::ops::ControlFlow;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket, socket_with};
use rustix::process::{Pid, WaitOptions, setsid, wait};

use super::command::{self, Bounds};
use super::heir::Heir;
use super::pause::Pauses;
use super::rename::Renames;
use super::{capture, census, privileges, root};
use crate::diagnose::namespaces_refused;
use crate::error::{Context, Error, checked};
use crate::spec::{Command, Spec};
use crate::wire::{self, Request};

pub(super) fn run(control: &OwnedFd) {
    // This overlaps with the zygote's writing of the id maps. The server sends the spec only after that.
    let unshared = unshare();
    let Ok(Some((spec, cgroup_entrances))) = wire::receive::<Spec>(control) else { return };
    let bounds = Bounds { cgroup_entrances, pids: spec.limits.pids, file_bytes: spec.limits.file_bytes };
    let sockets = unshared.and_then(|()| if spec.network { capture::start() } else { Ok(Vec::new()) });
    match sockets.and_then(|sockets| Ok((build(control, &spec, bounds)?, sockets))) {
        Ok((init, sockets)) => {
            wire::answer(control, Ok(((), sockets)));
            // Whatever ends the loop ends the sandbox, and the server sees that.
            let _ = init.serve();
        }
        Err(error) => wire::answer::<()>(control, Err(error)),
    }
}

fn unshare() -> Result<(), Error> {
    let flags =
        libc::CLONE_NEWNS | libc::CLONE_NEWNET | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS | libc::CLONE_NEWCGROUP;
    // SAFETY: these namespaces affect neither memory nor descriptors.
    checked(unsafe { libc::unshare(flags) }).map_err(|cause| namespaces_refused("create namespaces", cause))?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .map_err(|cause| namespaces_refused("change mounts", cause))?;
    raise_loopback().map_err(|cause| namespaces_refused("bring up the sandbox's loopback", cause))
}

fn build<'a>(control: &'a OwnedFd, spec: &Spec, bounds: Bounds) -> Result<Init<'a>, Error> {
    setsid().context("leave the server's session")?;
    rustix::system::sethostname(spec.hostname.as_bytes()).context("set the host name")?;
    let (heir, bequest) = spec.replaceable_init.then(|| Heir::fork(spec, &bounds)).transpose()?.unzip();
    let own_proc = root::create_proc()?;
    root::enter(spec, bequest.as_ref().map_or(&own_proc, |bequest| &bequest.proc))?;
    let listeners = privileges::give_up(spec)?.into_iter().chain(bequest.and_then(|bequest| bequest.rename_listener));
    let renames = Renames::new(listeners.collect(), own_proc.try_clone().context("open /proc")?);
    let exits = watch_exits().context("watch for exits")?;
    Ok(Init {
        control,
        exits,
        bounds,
        heir,
        renames,
        proc: own_proc,
        pauses: Pauses::default(),
        children: Vec::new(),
        deadline: None,
    })
}

fn raise_loopback() -> io::Result<()> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: all zeros is a valid ifreq, and the ioctl reads no more than that struct.
    checked(unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP.try_into().map_err(io::Error::other)?;
        libc::syscall(libc::SYS_ioctl, socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request)
    })?;
    Ok(())
}

/// Blocks exactly `signals`, and returns them as a set.
pub(super) fn block_only(signals: &[i32]) -> io::Result<libc::sigset_t> {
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

fn watch_exits() -> io::Result<OwnedFd> {
    let set = block_only(&[libc::SIGCHLD])?;
    // SAFETY: the set is valid, and the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(checked(libc::signalfd(-1, &raw const set, libc::SFD_CLOEXEC))?) })
}

struct Init<'a> {
    control: &'a OwnedFd,
    /// Readable when a child has exited.
    exits: OwnedFd,
    bounds: Bounds,
    heir: Option<Heir>,
    renames: Renames,
    /// The `/proc` of our own namespace.
    proc: OwnedFd,
    pauses: Pauses,
    children: Vec<Child>,
    /// When the latest heartbeat runs out.
    deadline: Option<Instant>,
}

/// A command that the server still has a handle on.
struct Child {
    pid: Pid,
    channel: OwnedFd,
    exited: bool,
}

impl Init<'_> {
    fn serve(mut self) -> io::Result<()> {
        loop {
            let wait = self.pauses.advance(&self.proc, self.renames.worker());
            let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let wait = wait.into_iter().chain(left).min().and_then(|wait| Timespec::try_from(wait).ok());
            let channels = self.pauses.holders().chain(self.children.iter().map(|child| &child.channel));
            let watched = [self.control, &self.exits].into_iter().chain(self.renames.listeners()).chain(channels);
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
            self.children.retain(|child| channels.next().is_none_or(PollFlags::is_empty) || child.pass_signal());
            for (listener, _) in listeners.iter().enumerate().filter(|(_, events)| events.contains(PollFlags::IN)) {
                self.renames.receive(listener, &self.bounds);
            }
            if !events[1].is_empty() && self.reap()?.is_break() {
                return Ok(());
            }
            if !events[0].is_empty() {
                match wire::receive(self.control) {
                    Ok(Some((request, mut fds))) => self.handle(request, fds.pop().ok_or(Errno::BADMSG)?),
                    Ok(None) => return Ok(()),
                    // Out of descriptors: that request fails, and the commands that run go on.
                    Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {}
                    Err(error) => return Err(error),
                }
            }
        }
    }

    fn handle(&mut self, request: Request, channel: OwnedFd) {
        match request {
            Request::Spawn(command) => self.start(&command, false, channel),
            Request::ReplaceInit(command) => self.start(&command, true, channel),
            Request::OpenSocket { ipv6 } => {
                let family = if ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
                let socket =
                    socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None);
                wire::answer(channel, socket.map(|socket| ((), vec![socket])).context("open a socket in the sandbox"));
            }
            Request::Measure => {
                let load = census::load(&self.proc).context("look at the sandbox's processes");
                wire::answer(channel, load.map(|load| (load, Vec::new())));
            }
            Request::Pause => self.pauses.add(channel),
            Request::Heartbeat(time) => self.deadline = self.deadline.max(Instant::now().checked_add(time)),
            Request::OpenRoot => {
                let root = rustix::fs::open("/", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
                wire::answer(channel, root.map(|root| ((), vec![root])).context("open the sandbox's root"));
            }
        }
    }

    fn start(&mut self, command: &Command, as_init: bool, channel: OwnedFd) {
        let started = command::prepare(command.stdio).and_then(|(streams, for_server)| {
            let pid = if as_init {
                self.heir.as_mut().ok_or(Error::InitNotReplaceable)?.execute(command, &streams)
            } else {
                command::fork(command, streams, &self.bounds)
            };
            Ok((pid?, for_server))
        });
        match started {
            Ok((pid, for_server)) => {
                wire::answer(&channel, Ok((pid.as_raw_pid(), for_server)));
                self.children.push(Child { pid, channel, exited: false });
            }
            Err(error) => wire::answer::<()>(channel, Err(error)),
        }
    }

    /// Breaks once the heir has ended, after which no command can run.
    fn reap(&mut self) -> io::Result<ControlFlow<()>> {
        rustix::io::read(&self.exits, &mut [0; 4 * size_of::<libc::signalfd_siginfo>()])?;
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            // A process that asked to be traced by us also reports its stops.
            let Some(code) = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)) else {
                continue;
            };
            if let Some(child) = self.children.iter_mut().find(|child| child.pid == pid && !child.exited) {
                child.exited = true;
                wire::answer(&child.channel, Ok((code, Vec::new())));
            }
            if self.heir.as_ref().is_some_and(|heir| heir.pid == pid) {
                return Ok(ControlFlow::Break(()));
            }
            self.renames.reaped(pid, &self.bounds);
        }
        Ok(ControlFlow::Continue(()))
    }
}

impl Child {
    /// Delivers a signal from the server. Returns false once the server has dropped its handle.
    fn pass_signal(&self) -> bool {
        let Ok(Some((signal, _))) = wire::receive(&self.channel) else { return false };
        // SAFETY: `kill` touches no memory.
        unsafe { libc::kill(-self.pid.as_raw_pid(), signal) };
        true
    }
}
