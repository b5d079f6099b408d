//! The process that becomes an image's own init. It is PID 1 of a second pid namespace inside the sandbox's, where
//! every command then runs. Our init stays outside of that, unseen, and still ends everything when the server dies.

use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::process::Pid;

use super::command::{Bounds, Streams, become_command};
use super::init::Role;
use super::{exit, gvisor, on_child_exit, privileges, root};
use crate::diagnose::namespaces_refused;
use crate::error::{Context, Error, checked};
use crate::spec::{Command, Spec};
use crate::wire;

pub(super) struct Heir {
    pub(super) pid: Pid,
    /// Until the heir has been given its command.
    socket: Option<OwnedFd>,
}

/// What only the heir can make.
pub(super) struct Bequest {
    /// A mount of the inner namespace's `/proc`.
    pub(super) proc: OwnedFd,
    pub(super) rename_listener: Option<OwnedFd>,
}

impl Heir {
    /// Must come before any host folder is opened, since the heir keeps the descriptors it is forked with.
    pub(super) fn fork(spec: &Spec, bounds: &Bounds, role: Role<'_>) -> Result<(Self, Bequest), Error> {
        const ACTION: &str = "start the image's PID 1";
        let (ours, theirs) = wire::pair().context(ACTION)?;
        // SAFETY: this affects only the pids of later children.
        checked(unsafe { libc::unshare(libc::CLONE_NEWPID) })
            .map_err(|cause| namespaces_refused("create a pid namespace", cause))?;
        // SAFETY: PID 1 has one thread, so the child inherits no held lock.
        let Some(pid) = Pid::from_raw(checked(unsafe { libc::fork() }).context(ACTION)?) else {
            drop(ours);
            await_command(&theirs, spec, bounds, role);
            exit(0);
        };
        drop(theirs);
        let (ready, fds) = wire::receive::<Result<(), Error>>(&ours).context(ACTION)?.ok_or(Error::Stopped)?;
        ready?;
        let mut fds = fds.into_iter();
        let proc = fds.next().ok_or(Errno::BADMSG).context(ACTION)?;
        Ok((Self { pid, socket: Some(ours) }, Bequest { proc, rename_listener: fds.next() }))
    }

    pub(super) fn execute(&mut self, command: &Command, streams: &Streams) -> Result<Pid, Error> {
        let socket = self.socket.take().ok_or(Error::InitNotReplaceable)?;
        wire::send(socket, command, &streams.each_ref().map(std::os::fd::AsFd::as_fd)).context("replace PID 1")?;
        Ok(self.pid)
    }
}

fn await_command(socket: &OwnedFd, spec: &Spec, bounds: &Bounds, role: Role<'_>) {
    let prepare = || {
        let proc = match role {
            Role::Gvisor => gvisor::mount_proc().and_then(|proc| gvisor::become_agent(&proc).map(|()| proc)),
            _ => privileges::become_agent().and_then(|()| root::create_proc()),
        }?;
        Ok(((), [proc].into_iter().chain(privileges::give_up(spec)?).collect()))
    };
    wire::answer(socket, prepare());
    // Orphans of commands that run meanwhile are reaped by the kernel.
    on_child_exit(libc::SIG_IGN);
    if let Ok(Some((command, fds))) = wire::receive(socket)
        && let Ok(streams) = Streams::try_from(fds)
    {
        on_child_exit(libc::SIG_DFL);
        become_command(&command, streams, bounds, None);
    }
}
