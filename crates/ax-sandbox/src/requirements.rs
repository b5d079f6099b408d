//! What sandboxes need of the host, and errors that say how to fix a host that refuses it.

use std::path::Path;
use std::{fs, io};

use crate::error::Error;

const OLDEST_KERNEL: (u32, u32) = (5, 14);

/// Returns the kernel's version, or an error if it is too old.
pub(crate) fn kernel() -> Result<String, Error> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= OLDEST_KERNEL {
        return Ok(format!("Linux {release}"));
    }
    let (major, minor) = OLDEST_KERNEL;
    Err(Error::unavailable(
        format!("Linux {release} is too old for sandboxes"),
        format!("use {major}.{minor} or later"),
    ))
}

pub(crate) fn seccomp() -> Result<String, Error> {
    match status_field("Seccomp_filters") {
        Some(_) => Ok("system calls can be filtered".into()),
        None => Err(seccomp_refused(io::ErrorKind::Unsupported.into())),
    }
}

fn status_field(name: &str) -> Option<String> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

pub(crate) fn seccomp_refused(cause: io::Error) -> Error {
    Error::unavailable(format!("cannot filter system calls: {cause}"), "use a kernel built with CONFIG_SECCOMP_FILTER")
}

/// Explains why the kernel refused `action`, which is part of making or entering the namespaces.
pub(crate) fn namespaces_refused(action: &str, cause: impl Into<io::Error>) -> Error {
    let cause = cause.into();
    let is = |name: &str, value: &str| fs::read_to_string(format!("/proc/sys/{name}")).is_ok_and(|v| v.trim() == value);
    let fix = match cause.raw_os_error() {
        Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE) => {
            return Error::System { action: action.into(), cause: cause.to_string() };
        }
        _ if is("user/max_user_namespaces", "0") => {
            "user namespaces are turned off: run `sudo sysctl -w user.max_user_namespaces=65536`"
        }
        Some(libc::ENOSPC) => {
            "a limit on namespaces is reached: see `sysctl user`, and raise user.max_user_namespaces or its neighbours"
        }
        _ if is("kernel/unprivileged_userns_clone", "0") => {
            "user namespaces are kept from ordinary users: run `sudo sysctl -w kernel.unprivileged_userns_clone=1`"
        }
        _ if status_field("Seccomp").is_some_and(|mode| mode != "0") => {
            "a seccomp profile around ax forbids it, as Docker's default does: start the container with \
             `--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`"
        }
        _ if is("kernel/apparmor_restrict_unprivileged_userns", "1") => {
            "AppArmor restricts user namespaces, as on Ubuntu 24.04: install ax from its .deb, which has a profile, or run \
             `sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0`"
        }
        _ => {
            "ax needs a kernel with CONFIG_USER_NS, no chroot around it, and no AppArmor or SELinux policy against \
             namespaces (in Docker: `--security-opt apparmor=unconfined`)"
        }
    };
    Error::unavailable(format!("cannot {action}: {cause}"), fix)
}

pub(crate) fn proc_refused(cause: rustix::io::Errno) -> Error {
    Error::unavailable(
        format!("cannot mount the sandbox's /proc: {cause}"),
        "the kernel refuses while parts of the host's /proc are masked, as in most containers: use Docker's \
         `--security-opt systempaths=unconfined`, or `procMount: Unmasked` or a privileged pod in Kubernetes",
    )
}

pub(crate) fn overlay_refused(upper: &Path, cause: rustix::io::Errno) -> Error {
    Error::unavailable(
        format!("cannot mount an overlay that writes to {upper:?}: {cause}"),
        "load the module (`sudo modprobe overlay`), and keep AX_HOME on one local file system with extended \
         attributes, such as ext4, XFS or Btrfs; in a container that means a volume",
    )
}
