//! A read-only `/sys` with what programs size themselves by: the processors, and the sandbox's own cgroups.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::CWD;

use super::host::PendingMount;
use super::mount::{self, READ_ONLY};
use crate::error::{Context, Error};
use crate::sys::checked;
use crate::wire::Shown;

const ACTION: &str = "make the sandbox's /sys";
const OF_HOST: [&str; 3] =
    ["/sys/devices/system/cpu", "/sys/devices/system/node", "/sys/kernel/mm/transparent_hugepage"];

/// The parts that are the same for every sandbox.
pub(super) fn hardware() -> Result<Vec<PendingMount>, Error> {
    let mut mounts = Vec::new();
    for path in OF_HOST {
        match mount::bind(CWD, path, READ_ONLY) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) => {}
            other => mounts.push(PendingMount::new(path, other.context(ACTION)?)),
        }
    }
    Ok(mounts)
}

pub(super) fn cgroups(shown: &[Shown]) -> Result<Vec<PendingMount>, Error> {
    let mut mounts = Vec::new();
    for Shown { path, folder, is_own } in shown {
        mounts.push(PendingMount::new(path, mount::bind(CWD, folder, READ_ONLY).context(ACTION)?));
        if !is_own {
            mounts.push(PendingMount::new(path, mount::create("tmpfs", &["mode=0555"], READ_ONLY).context(ACTION)?));
        }
    }
    Ok(mounts)
}

/// Makes the commands' cgroups the top of their cgroup namespace, as programs expect in a container. Only a member can
/// do that, so the caller joins them through the first half of `files`, and leaves again through the second.
pub(super) fn enter_cgroup_namespace(files: &[OwnedFd]) -> Result<(), Error> {
    let (join, leave) = files.split_at(files.len() / 2);
    let move_to = |files: &[OwnedFd]| files.iter().try_for_each(|file| rustix::io::write(file, b"0").map(drop));
    let enter = || {
        move_to(join)?;
        // SAFETY: this namespace affects neither memory nor descriptors.
        checked(unsafe { libc::unshare(libc::CLONE_NEWCGROUP) })?;
        io::Result::Ok(move_to(leave)?)
    };
    if files.is_empty() { Ok(()) } else { enter().context("enter the sandbox's cgroups") }
}
