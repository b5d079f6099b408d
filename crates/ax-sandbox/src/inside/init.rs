//! A sandbox's PID 1: builds the sandbox, gives up its privileges, then starts and reaps commands until the server's
//! control socket closes. It never waits for a process of the sandbox, so none can keep it from noticing that.

mod child;

use std::ops::ControlFlow;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::net::{AddressFamily, Shutdown, SocketFlags, SocketType, shutdown, socket, socket_with};
use rustix::process::{WaitOptions, wait};
use rustix::thread::set_name;

use self::child::Child;
use super::command::lineage::Marks;
use super::command::{self, Bounds};
use super::frame::Frame;
use super::heir::Heir;
use super::pause::Pauses;
use super::rename::Renames;
use super::{capture, census, gvisor, privileges, root, stage, zygote};
use crate::diagnose::namespaces_refused;
use crate::error::{Context, Error, checked};
use crate::oci::Stage;
use crate::spec::{Command, Spec};
use crate::wire::{self, Ahead, Plan, Request};

/// What a PID 1 is the first process of.
#[derive(Clone, Copy)]
pub(super) enum Role<'a> {
    Native,
    Stage(&'a Stage),
    /// A container on the host's kernel.
    Container,
    Gvisor,
}

pub(super) fn run(control: &OwnedFd, is_spare: bool) {
    // This overlaps with the zygote's writing of the id maps. The server sends nothing before that is done.
    let unshared = unshare();
    let (mut captured, mut frame) = (None, None);
    if is_spare {
        let Ok(Some((Ahead { network, is_plain }, _))) = wire::receive(control) else { return };
        captured = (network && unshared.is_ok()).then(capture::start);
        frame = (is_plain && unshared.is_ok()).then(Frame::build);
        let _ = set_name(c"ax-spare");
    }
    let Ok(Some((Plan { spec, stage }, cgroup_entrances))) = wire::receive(control) else { return };
    let _ = set_name(zygote::NAME);
    let frame = match frame {
        Some(Ok(frame)) if spec.is_plain() && frame.system.suits(&spec) => Some(frame),
        Some(_) => return wire::answer::<()>(control, Err(Error::UnsuitableSpare)),
        None => None,
    };
    let role = stage.as_ref().map_or(Role::Native, Role::Stage);
    let sockets = unshared.and_then(|()| {
        rustix::system::sethostname(spec.hostname.as_bytes()).context("set the host name")?;
        if spec.network { captured.unwrap_or_else(capture::start) } else { Ok(Vec::new()) }
    });
    serve(control, sockets.and_then(|sockets| Ok((build(control, &spec, cgroup_entrances, role, frame)?, sockets))));
}

/// For a PID 1 whose namespaces and network are made already.
pub(super) fn run_as_guest(control: &OwnedFd, role: Role<'_>) {
    if let Ok(Some((Plan { spec, .. }, cgroup_entrances))) = wire::receive(control) {
        serve(control, build(control, &spec, cgroup_entrances, role, None).map(|init| (init, Vec::new())));
    }
}

fn serve(control: &OwnedFd, built: Result<(Init<'_>, Vec<OwnedFd>), Error>) {
    match built {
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

fn build<'a>(
    control: &'a OwnedFd,
    spec: &Spec,
    cgroup_entrances: Vec<OwnedFd>,
    role: Role<'_>,
    frame: Option<Frame>,
) -> Result<Init<'a>, Error> {
    let bounds = Bounds { cgroup_entrances, pids: spec.limits.pids, file_bytes: spec.limits.file_bytes };
    super::start_session().context("leave the server's session")?;
    // gVisor has no detached mounts, so there the heir's must come second, to lie on top.
    let mounted = matches!(role, Role::Gvisor).then(gvisor::mount_proc).transpose()?;
    let (heir, bequest) = spec.replaceable_init.then(|| Heir::fork(spec, &bounds, role)).transpose()?.unzip();
    let framed = frame.as_ref().map(|frame| frame.proc.try_clone()).transpose().context("open /proc")?;
    let own_proc = mounted.or(framed).map_or_else(root::create_proc, Ok)?;
    let (shown, mut tree) = (bequest.as_ref().map_or(&own_proc, |bequest| &bequest.proc), None);
    match role {
        Role::Native => root::enter(spec, shown, frame)?,
        Role::Stage(stage) => tree = Some(stage::set(spec, stage, shown)?),
        Role::Container => root::enter_built(shown)?,
        Role::Gvisor => gvisor::become_agent(&own_proc)?,
    }
    let listener = match role {
        Role::Stage(stage) => privileges::give_up_on_stage(spec, stage.is_gvisor),
        _ => privileges::give_up(spec),
    };
    let listeners = listener?.into_iter().chain(bequest.and_then(|bequest| bequest.rename_listener));
    let renames = Renames::new(listeners.collect(), own_proc.try_clone().context("open /proc")?);
    let exits = watch_exits().context("watch for exits")?;
    let (pauses, children) = Default::default();
    let marks = Marks::new(matches!(role, Role::Gvisor));
    Ok(Init { control, exits, bounds, marks, heir, renames, proc: own_proc, tree, pauses, children, deadline: None })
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

/// Whether no other process, not even one that has yet to be reaped, is in this pid namespace.
fn is_alone() -> bool {
    // SAFETY: `kill` touches no memory, and signal 0 is not sent.
    checked(unsafe { libc::kill(-1, 0) }).is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH))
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
    marks: Marks,
    heir: Option<Heir>,
    renames: Renames,
    /// The `/proc` of our own namespace.
    proc: OwnedFd,
    /// The sandbox's files, where they are not our root.
    tree: Option<OwnedFd>,
    pauses: Pauses,
    children: Vec<Child>,
    /// When the latest heartbeat runs out.
    deadline: Option<Instant>,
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
            self.children
                .retain_mut(|child| channels.next().is_none_or(PollFlags::is_empty) || child.pass_signal(&self.proc));
            for (listener, _) in listeners.iter().enumerate().filter(|(_, events)| events.contains(PollFlags::IN)) {
                self.renames.receive(listener, &self.bounds);
            }
            if !events[1].is_empty() && self.reap()?.is_break() {
                return Ok(());
            }
            if !events[0].is_empty() {
                match wire::receive(self.control) {
                    Ok(Some((Request::Leave, mut fds))) if is_alone() => {
                        // Descriptors close only after the mounts are gone, and nobody is to wait for that.
                        shutdown(self.control, Shutdown::Both)?;
                        wire::answer(fds.pop().ok_or(Errno::BADMSG)?, Ok(((), Vec::new())));
                        return Ok(());
                    }
                    Ok(Some((request, mut fds))) => self.handle(request, fds.pop().ok_or(Errno::BADMSG)?, fds.pop()),
                    Ok(None) => return Ok(()),
                    // Out of descriptors: that request fails, and the commands that run go on.
                    Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {}
                    Err(error) => return Err(error),
                }
            }
        }
    }

    fn handle(&mut self, request: Request, channel: OwnedFd, stdin: Option<OwnedFd>) {
        let open_socket = |ipv6: bool, kind| {
            let family = if ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
            let socket = socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None);
            socket.map(|socket| ((), vec![socket])).context("open a socket in the sandbox")
        };
        match request {
            Request::Spawn(command) => self.start(&command, false, channel, stdin),
            Request::ReplaceInit(command) => self.start(&command, true, channel, stdin),
            Request::OpenSocket { ipv6 } => wire::answer(channel, open_socket(ipv6, SocketType::STREAM)),
            Request::OpenDatagramSocket => wire::answer(channel, open_socket(false, SocketType::DGRAM)),
            Request::Measure => {
                let load = census::load(&self.proc).context("look at the sandbox's processes");
                wire::answer(channel, load.map(|load| (load, Vec::new())));
            }
            Request::ListWaits => {
                let waits = census::waits(&self.proc).context("look at the sandbox's processes");
                wire::answer(channel, waits.map(|waits| (waits, Vec::new())));
            }
            Request::EndRenames => self.renames.end(channel, &self.bounds),
            Request::Pause => self.pauses.add(channel),
            Request::Leave => {}
            Request::Heartbeat(time) => self.deadline = self.deadline.max(Instant::now().checked_add(time)),
            Request::OpenRoot => {
                let (from, path) = self.tree.as_ref().map_or((CWD, "/"), |tree| (tree.as_fd(), "."));
                let root = openat(from, path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
                wire::answer(channel, root.map(|root| ((), vec![root])).context("open the sandbox's root"));
            }
        }
    }

    fn start(&mut self, command: &Command, as_init: bool, channel: OwnedFd, stdin: Option<OwnedFd>) {
        let mark = self.marks.next();
        let started = command::prepare(command.stdio).and_then(|([report, own_stdin, stdout, stderr], for_server)| {
            let streams = [report, stdin.unwrap_or(own_stdin), stdout, stderr];
            let pid = if as_init {
                self.heir.as_mut().ok_or(Error::InitNotReplaceable)?.execute(command, &streams)
            } else {
                command::fork(command, streams, &self.bounds, mark)
            };
            Ok((pid?, for_server))
        });
        match started {
            Ok((pid, for_server)) => {
                wire::answer(&channel, Ok((pid.as_raw_pid(), for_server)));
                self.children.push(Child::new(pid, mark, channel));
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
            self.children.iter_mut().for_each(|child| child.reaped(pid, code));
            if self.heir.as_ref().is_some_and(|heir| heir.pid == pid) {
                return Ok(ControlFlow::Break(()));
            }
            self.renames.reaped(pid, &self.bounds);
        }
        Ok(ControlFlow::Continue(()))
    }
}
