//! The process that becomes an image's own init. It is PID 1 of a second pid namespace inside the sandbox's, where
//! every command then runs. Our init stays outside of that, unseen, and still ends everything when the server dies.

use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::process::Pid;

use super::command::{CommandLimits, Streams, become_command};
use super::role::Role;
use super::{gvisor, on_child_exit, privileges, root};
use crate::error::{Context, Error};
use crate::requirements::namespaces_refused;
use crate::spec::{Command, Spec};
use crate::sys::{checked, exit, fork};
use crate::wire;

pub(super) struct ImageInit {
    pub(super) pid: Pid,
    /// `None` once the process has been given its command.
    socket: Option<OwnedFd>,
}

/// The descriptors that only the image's init can make, which it passes to our PID 1.
pub(super) struct ImageInitFds {
    /// A mount of the inner namespace's `/proc`.
    pub(super) proc: OwnedFd,
    pub(super) rename_listener: Option<OwnedFd>,
}

impl ImageInit {
    /// This must come before any host folder is opened, since the child keeps the descriptors it is forked with.
    pub(super) fn fork(spec: &Spec, limits: &CommandLimits, role: Role<'_>) -> Result<(Self, ImageInitFds), Error> {
        const ACTION: &str = "start the image's PID 1";
        let (ours, theirs) = wire::pair().context(ACTION)?;
        // SAFETY: this affects only the pids of later children.
        checked(unsafe { libc::unshare(libc::CLONE_NEWPID) })
            .map_err(|cause| namespaces_refused("create a pid namespace", cause))?;
        // SAFETY: PID 1 has one thread.
        let Some(pid) = (unsafe { fork() }).context(ACTION)? else {
            drop(ours);
            await_command(&theirs, spec, limits, role);
            exit(0);
        };
        drop(theirs);
        let (ready, fds) = wire::receive::<Result<(), Error>>(&ours).context(ACTION)?.ok_or(Error::Stopped)?;
        ready?;
        let mut fds = fds.into_iter();
        let proc = fds.next().ok_or(Errno::BADMSG).context(ACTION)?;
        Ok((Self { pid, socket: Some(ours) }, ImageInitFds { proc, rename_listener: fds.next() }))
    }

    pub(super) fn execute(&mut self, command: &Command, streams: &Streams) -> Result<Pid, Error> {
        let socket = self.socket.take().ok_or(Error::InitNotReplaceable)?;
        wire::send(socket, command, &streams.each_ref().map(std::os::fd::AsFd::as_fd)).context("replace PID 1")?;
        Ok(self.pid)
    }
}

fn await_command(socket: &OwnedFd, spec: &Spec, limits: &CommandLimits, role: Role<'_>) {
    let prepare = || {
        let proc = match role {
            Role::Gvisor => gvisor::mount_proc().and_then(|proc| gvisor::become_only_user(spec, &proc).map(|()| proc)),
            _ => privileges::become_agent().and_then(|()| root::create_proc()),
        }?;
        Ok(((), [proc].into_iter().chain(privileges::drop_all(spec, role)?).collect()))
    };
    wire::answer(socket, prepare());
    // Orphans of commands that run meanwhile are reaped by the kernel.
    on_child_exit(libc::SIG_IGN);
    if let Ok(Some((command, fds))) = wire::receive(socket)
        && let Ok(streams) = Streams::try_from(fds)
    {
        on_child_exit(libc::SIG_DFL);
        become_command(&command, streams, limits, None);
    }
}
