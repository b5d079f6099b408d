//! Makes a user namespace that no process is in, so that its maps can be written from outside before anyone enters.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ax_core::owner::{ID_COUNT, IdMap, Ids, ROOT_IDS};
use rustix::fs::{Mode, OFlags, open, openat};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Pid, WaitOptions, set_dumpable_behavior, waitpid};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::sys::{checked, exit, fork};
use crate::wire;

/// Forks a child that calls `prepare` and makes a user namespace, calls `map` with the child's pid and its folder in
/// `/proc`, and returns the namespace.
///
/// # Safety
///
/// The process must have one thread.
pub(crate) unsafe fn create(
    prepare: impl FnOnce() -> io::Result<()>,
    map: impl FnOnce(Pid, BorrowedFd<'_>) -> io::Result<()>,
) -> io::Result<OwnedFd> {
    let (ours, theirs) = wire::pair()?;
    // SAFETY: the caller has one thread.
    let Some(child) = (unsafe { fork() })? else {
        drop(ours);
        let _ = match prepare().and_then(|()| unshare()) {
            Ok(folder) => wire::send(&theirs, &0, &[folder.as_fd()]),
            Err(error) => wire::send(&theirs, &error.raw_os_error().unwrap_or(libc::EIO), &[]),
        };
        let _closed = wire::receive::<()>(&theirs);
        exit(0)
    };
    drop(theirs);
    let namespace = wire::receive(&ours).and_then(|answer| {
        let (errno, mut fds) = answer.ok_or(Errno::CHILD)?;
        let folder = fds.pop().ok_or_else(|| io::Error::from_raw_os_error(errno))?;
        map(child, folder.as_fd())?;
        Ok(openat(folder, "ns/user", OFlags::CLOEXEC, Mode::empty())?)
    });
    drop(ours);
    rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()))?;
    namespace
}

fn unshare() -> io::Result<OwnedFd> {
    // SAFETY: a new user namespace affects neither memory nor descriptors.
    checked(unsafe { libc::unshare(libc::CLONE_NEWUSER) })?;
    // After a change of ids, the files in `/proc` would belong to the host's root.
    set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    folder_of("self")
}

/// The folder in `/proc` of `process`, which is a pid or `self`.
pub(crate) fn folder_of(process: &str) -> io::Result<OwnedFd> {
    Ok(open(format!("/proc/{process}"), OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

/// The caller gets every capability in `namespace`, and loses those that it had.
pub(crate) fn enter(namespace: &OwnedFd) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))?)
}

/// Maps the ids that a sandbox has in `inner` to those that it has in `outer`, for the process whose `folder` in `/proc`
/// this is. If either has a single id, only that is mapped.
pub(crate) fn write_maps(folder: impl AsFd, inner: IdMap, outer: IdMap) -> io::Result<()> {
    let write = |name: &str, text: &str| {
        File::from(openat(&folder, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?).write_all(text.as_bytes())
    };
    if inner.is_single() || outer.is_single() {
        match write("setgroups", "deny") {
            // Early releases of gVisor lack this file.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            other => other?,
        }
    }
    let [users, groups] = map_texts(inner, outer);
    write("uid_map", &users).and_then(|()| write("gid_map", &groups))
}

/// The texts of `uid_map` and `gid_map`.
pub(crate) fn map_texts(inner: IdMap, outer: IdMap) -> [String; 2] {
    let ranges = [(ROOT_IDS, 1), ((1, 1), ID_COUNT - 1)];
    let ranges = &ranges[..if inner.is_single() || outer.is_single() { 1 } else { 2 }];
    let parts: [fn(Ids) -> u32; 2] = [|(uid, _)| uid, |(_, gid)| gid];
    parts.map(|part| {
        let line = |&(first, count)| format!("{} {} {count}\n", part(inner.to_host(first)), part(outer.to_host(first)));
        ranges.iter().map(line).collect()
    })
}
