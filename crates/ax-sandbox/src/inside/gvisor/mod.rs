//! The first process under gVisor. It forks a PID 1 in a pid namespace of its own, and stays outside of that, unseen,
//! as the *relay* between it and the server.

pub(super) mod cgroups;
mod forward;
mod network;
mod redirect;
mod relay;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use ax_core::owner::IdMap;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxFlags, openat, statx};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::mount::{MountFlags, mount};
use rustix::process::{Pid, Uid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout, stdin, stdout};
use rustix::thread::set_thread_res_uid;

use super::privileges::only_user;
use super::role::Role;
use super::{init, zygote};
use crate::error::{Context, Error};
use crate::namespace::write_maps;
use crate::spec::Spec;
use crate::sys::{checked, exit};
use crate::wire;

/// gVisor lets a PID 1 be killed. With this as its real and saved id, no command of a sandbox without a root may
/// signal it.
const INIT_UID: u32 = 1;
/// Where `statx.c`'s library goes. This folder is in memory, so it is no part of the sandbox's files.
const PRELOAD: &str = "/dev/.statx.so";

/// Runs the first process. Its standard input and output are the link.
pub(super) fn run() -> io::Result<()> {
    zygote::reset_process();
    let pipes = [stdin().as_fd().try_clone_to_owned()?, stdout().as_fd().try_clone_to_owned()?];
    // Polling a pipe of the host's does not survive a checkpoint. A blocked read does.
    pipes.iter().try_for_each(|pipe| ioctl_fionbio(pipe, false))?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null).and_then(|()| dup2_stdout(&null))?;
    let is_early = is_early_release();
    if is_early {
        std::fs::write(PRELOAD, include_bytes!(concat!(env!("OUT_DIR"), "/statx.so")))?;
    }
    let init_uid = Uid::from_raw(INIT_UID);
    set_thread_res_uid(init_uid, None, init_uid)?;

    let (ours, theirs) = wire::pair()?;
    let flags = libc::c_long::from(libc::CLONE_NEWPID | libc::SIGCHLD);
    // SAFETY: without a stack or CLONE_VM this is a fork of a single thread.
    let pid = checked(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) })?;
    let Some(init) = Pid::from_raw(pid.try_into().map_err(io::Error::other)?) else {
        // A command can open what its PID 1 has open.
        dup2_stderr(&null)?;
        drop((pipes, ours, null));
        init::run_as_guest(&theirs, Role::Gvisor);
        exit(0);
    };
    drop(theirs);
    relay::serve(&ours, init, is_early, pipes.map(File::from))
}

/// Whether this is a release of 2022, as in Debian 12. Those refuse a flag that `ls` and `stat` pass, and their
/// terminals send no signals.
fn is_early_release() -> bool {
    matches!(statx(CWD, "/", AtFlags::NO_AUTOMOUNT, StatxFlags::TYPE), Err(Errno::INVAL))
}

/// Covers `/proc` with one for the caller's pid namespace.
pub(super) fn mount_proc() -> Result<OwnedFd, Error> {
    mount("proc", "/proc", "proc", MountFlags::empty(), None)
        .and_then(|()| rustix::fs::open("/proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()))
        .context("mount the sandbox's /proc")
}

/// Unless the sandbox has a root, enters a user namespace in which the owner of its files is its only user.
pub(super) fn become_only_user(spec: &Spec, proc: &OwnedFd) -> Result<(), Error> {
    let Some((uid, gid)) = only_user(spec) else { return Ok(()) };
    let enter = || {
        // SAFETY: a new user namespace affects neither memory nor descriptors.
        checked(unsafe { libc::unshare(libc::CLONE_NEWUSER) })?;
        let folder = openat(proc, "self", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        write_maps(folder, IdMap::single(uid, gid), IdMap::single(0, 0))
    };
    enter().context("become the sandbox's user")
}
