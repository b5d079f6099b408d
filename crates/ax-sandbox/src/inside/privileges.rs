//! Changes a process in the new namespaces to the sandbox's user, and drops its privileges.

use std::io;
use std::os::fd::OwnedFd;

use ax_core::owner::Ids;
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Uid, geteuid, set_dumpable_behavior};
use rustix::thread::{
    CapabilitySet, CapabilitySets, remove_capability_from_bounding_set, set_capabilities, set_no_new_privs,
    set_thread_res_gid, set_thread_res_uid,
};

use super::role::Role;
use super::seccomp::{self, Rules};
use crate::error::{Context, Error};
use crate::requirements::seccomp_refused;
use crate::spec::{AGENT_ID, Spec};
use crate::sys::checked;

/// Docker's default set. The network and the devices are not root's, so `NET_RAW` and `MKNOD` allow nothing. But a program
/// whose file asks for a capability cannot even start without it.
pub(super) const ROOT_CAPABILITIES: CapabilitySet = CapabilitySet::AUDIT_WRITE
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::MKNOD)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_CHROOT);

/// Takes the ids of `agent`, which are also root's. Capabilities stay, because the namespace has no uid 0 to change away from.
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

/// Makes the effective uid the real and the saved one. They differ only in a PID 1 under gVisor.
pub(super) fn drop_real_id() -> io::Result<()> {
    let uid = geteuid().as_raw();
    // SAFETY: the call takes no pointers. Only the filter reads the last two arguments.
    checked(unsafe { libc::syscall(libc::SYS_setresuid, uid, uid, uid, 0, seccomp::OWN_CALL_KEY) }).map(drop)
}

/// The ids of the one user that a sandbox under gVisor has, unless it has a root.
pub(super) fn only_user(spec: &Spec) -> Option<Ids> {
    let Some(users) = &spec.users else { return Some((AGENT_ID, AGENT_ID)) };
    (users.has_single_id && users.account.uid != 0).then(|| users.account.ids())
}

/// Installs the seccomp filter, and drops every capability that is not needed to look after the commands. If the sandbox
/// has an overlay, this returns the descriptor on which renames now wait for an answer.
pub(super) fn drop_all(spec: &Spec, role: Role<'_>) -> Result<Option<OwnedFd>, Error> {
    const ACTION: &str = "drop privileges";
    let is_beside_root = matches!(role, Role::Gvisor) && only_user(spec).is_none();
    let (bounding, kept) = if is_beside_root {
        // Under gVisor, a raw socket would let root change the network's rules.
        let of_root = ROOT_CAPABILITIES - CapabilitySet::NET_RAW;
        (of_root, of_root | CapabilitySet::SYS_PTRACE | CapabilitySet::SYS_RESOURCE)
    } else if spec.has_id_range() {
        // PID 1 reads the files of other users' processes in `/proc`, and follows the paths that they rename.
        (CapabilitySet::empty(), CapabilitySet::DAC_READ_SEARCH)
    } else if matches!(role, Role::Gvisor) {
        (CapabilitySet::empty(), CapabilitySet::empty())
    } else {
        // This allows nothing in a user namespace. But nobody may lower the priority of a process that has more than they do.
        (CapabilitySet::empty(), CapabilitySet::WAKE_ALARM)
    };
    // A PID 1 that the zygote has forked did this before it had a spec.
    if matches!(role, Role::Container | Role::Gvisor) {
        limit_bounding_set(bounding).context(ACTION)?;
    }
    // Commands have our uid, so this alone keeps them from tracing us or taking our descriptors.
    set_dumpable_behavior(DumpableBehavior::NotDumpable).context(ACTION)?;
    // `sudo` needs its setuid bit to count.
    if !spec.has_id_range() {
        set_no_new_privs(true).context(ACTION)?;
    }
    let rules = Rules {
        mark: role.mark_resource(),
        has_users: spec.users.is_some(),
        fakes_ids: spec.users.is_some() && !spec.has_id_range(),
        shields_init: is_beside_root && !spec.replaceable_init,
    };
    let listener = match role {
        // A runtime needs the calls that make a container. gVisor renames on behalf of its guest, so its renames are
        // held here. Any other guest holds its own.
        Role::Outer(bundle) if bundle.is_gvisor => seccomp::only_hold(has_overlay(spec)),
        Role::Outer(_) => Ok(None),
        Role::Gvisor => seccomp::only_forbid(rules),
        _ => seccomp::install(has_overlay(spec), rules),
    };
    let listener = listener.map_err(seccomp_refused)?;
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    set_capabilities(None, sets).context(ACTION).map(|()| listener)
}

fn has_overlay(spec: &Spec) -> bool {
    spec.has_image() || !spec.root_lowers.is_empty() || spec.volumes.iter().any(|volume| !volume.lowers.is_empty())
}

/// Keeps any later `exec` from granting a capability that is not in `allowed`. The process keeps those that it has.
pub(super) fn limit_bounding_set(allowed: CapabilitySet) -> io::Result<()> {
    let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in all.filter(|capability| !allowed.contains(*capability)) {
        match remove_capability_from_bounding_set(capability) {
            // This is past the last capability that this kernel knows.
            Err(Errno::INVAL) => break,
            other => other?,
        }
    }
    Ok(())
}
