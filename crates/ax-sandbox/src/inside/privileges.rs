//! The two steps by which a process in the new namespaces becomes as powerless as a command.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Uid, set_dumpable_behavior};
use rustix::thread::{
    CapabilitySet, CapabilitySets, remove_capability_from_bounding_set, set_capabilities, set_no_new_privs,
    set_thread_res_gid, set_thread_res_uid,
};

use super::seccomp;
use crate::diagnose::seccomp_refused;
use crate::error::{Context, Error, checked};
use crate::spec::{AGENT_ID, Spec};

/// Capabilities stay, because the namespace has no uid 0 to change away from.
pub(super) fn become_agent() -> Result<(), Error> {
    let (uid, gid) = (Uid::from_raw(AGENT_ID), Gid::from_raw(AGENT_ID));
    set_thread_res_gid(gid, gid, gid)
        .and_then(|()| set_thread_res_uid(uid, uid, uid))
        .context("become the sandbox's user")
}

/// Has what `make` creates belong to the sandbox's user. Host paths are opened with the server's ids again afterwards.
pub(super) fn with_agents_files<T>(make: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    // SAFETY: these calls take no pointers. If they have no effect, `make` fails for want of a mapped owner.
    unsafe { (libc::setfsgid(AGENT_ID), libc::setfsuid(AGENT_ID)) };
    let made = make();
    // A root server's ids have no number in this namespace, but these calls go back to the effective ones.
    for call in [libc::SYS_setregid, libc::SYS_setreuid] {
        // SAFETY: as above.
        checked(unsafe { libc::syscall(call, -1, -1) }).context("become the server's user again")?;
    }
    made
}

/// Where the sandbox has an overlay, returns the descriptor on which renames now wait for an answer.
pub(super) fn give_up(spec: &Spec) -> Result<Option<OwnedFd>, Error> {
    drop_capabilities().context("drop privileges")?;
    seccomp::install(has_overlay(spec)).map_err(seccomp_refused)
}

/// The same on a stage, where the runtime needs the calls that make a container. gVisor renames on behalf of its
/// guest; any other guest holds its own renames.
pub(super) fn give_up_on_stage(spec: &Spec, is_gvisor: bool) -> Result<Option<OwnedFd>, Error> {
    drop_capabilities().context("drop privileges")?;
    if is_gvisor && has_overlay(spec) { seccomp::only_hold_renames().map_err(seccomp_refused) } else { Ok(None) }
}

fn has_overlay(spec: &Spec) -> bool {
    spec.image.is_some() || spec.volumes.iter().any(|volume| volume.lower.is_some())
}

fn drop_capabilities() -> io::Result<()> {
    // Commands have our uid, so this alone keeps them from tracing us or taking our descriptors.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    for bit in 0..u64::BITS {
        match remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            // Past the last capability that this kernel knows.
            Err(Errno::INVAL) => break,
            other => other?,
        }
    }
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    Ok(set_no_new_privs(true)?)
}
