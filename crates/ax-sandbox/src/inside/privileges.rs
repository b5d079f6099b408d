//! Changes a process in the new namespaces to the sandbox's user, and drops its privileges.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Uid, set_dumpable_behavior};
use rustix::thread::{
    CapabilitySet, CapabilitySets, remove_capability_from_bounding_set, set_capabilities, set_no_new_privs,
    set_thread_res_gid, set_thread_res_uid,
};

use super::role::Role;
use super::seccomp;
use crate::error::{Context, Error};
use crate::requirements::seccomp_refused;
use crate::spec::{AGENT_ID, Spec};
use crate::sys::checked;

/// Takes the ids of the sandbox's user. Capabilities stay, because the namespace has no uid 0 to change away from.
pub(super) fn become_agent() -> Result<(), Error> {
    let (uid, gid) = (Uid::from_raw(AGENT_ID), Gid::from_raw(AGENT_ID));
    set_thread_res_gid(gid, gid, gid)
        .and_then(|()| set_thread_res_uid(uid, uid, uid))
        .context("become the sandbox's user")
}

/// Runs `make` so that the sandbox's user owns what it creates. Host paths are opened with the server's ids again afterwards.
pub(super) fn create_as_agent<T>(make: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    // SAFETY: these calls take no pointers. If they have no effect, `make` fails, because the owner is not mapped.
    unsafe { (libc::setfsgid(AGENT_ID), libc::setfsuid(AGENT_ID)) };
    let made = make();
    // A root server's ids have no number in this namespace, but these calls go back to the effective ones.
    for call in [libc::SYS_setregid, libc::SYS_setreuid] {
        // SAFETY: as above.
        checked(unsafe { libc::syscall(call, -1, -1) }).context("become the server's user again")?;
    }
    made
}

/// Drops every capability and installs the seccomp filter. If the sandbox has an overlay, this returns the descriptor
/// on which renames now wait for an answer.
pub(super) fn drop_all(spec: &Spec, role: Role<'_>) -> Result<Option<OwnedFd>, Error> {
    // A PID 1 that the zygote has forked did this before it had a spec.
    if matches!(role, Role::Container | Role::Gvisor) {
        drop_bounding_set().context("drop privileges")?;
    }
    drop_capabilities().context("drop privileges")?;
    let listener = match role {
        // A runtime needs the calls that make a container. gVisor renames on behalf of its guest, so its renames are
        // held here. Any other guest holds its own.
        Role::Outer(bundle) if bundle.is_gvisor && has_overlay(spec) => seccomp::only_hold_renames(),
        Role::Outer(_) => Ok(None),
        _ => seccomp::install(has_overlay(spec), role.mark_resource()),
    };
    listener.map_err(seccomp_refused)
}

fn has_overlay(spec: &Spec) -> bool {
    spec.has_image() || spec.volumes.iter().any(|volume| !volume.lowers.is_empty())
}

fn drop_capabilities() -> io::Result<()> {
    // Commands have our uid, so this alone keeps them from tracing us or taking our descriptors.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    Ok(set_no_new_privs(true)?)
}

/// Keeps any later `exec` from granting a capability. The process keeps those that it has.
pub(super) fn drop_bounding_set() -> io::Result<()> {
    for bit in 0..u64::BITS {
        match remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            // This is past the last capability that this kernel knows.
            Err(Errno::INVAL) => break,
            other => other?,
        }
    }
    Ok(())
}
