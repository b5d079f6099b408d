//! Who a sandbox is on the host, and how the server gets at its files.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::OnceLock;
use std::{fs, io};

use rustix::process::{Gid, Uid, WaitOptions, getegid, geteuid, waitpid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::sys::{checked, exit, fork};

/// Ids that neither `useradd`, its subordinate ranges nor systemd hand out. A container often maps only the second.
const UNUSED_IDS: [Range<u32>; 2] = [1_900_000_000..1_900_000_100, 60_600..61_000];

/// The host uid and gid that own sandboxes' files: our own, or for root an id that no account uses.
///
/// A sandbox must not run as root, because it could then read every root-only file that it is shown.
pub fn host_owner() -> (u32, u32) {
    static UNUSED: OnceLock<Option<u32>> = OnceLock::new();
    let unused = if geteuid().is_root() { *UNUSED.get_or_init(unused_id) } else { None };
    unused.map_or_else(own_ids, |id| (id, id))
}

/// The ids that a sandbox with several users has on this host. Its root is [`host_owner`].
pub fn id_map() -> ax_core::owner::IdMap {
    let (uid, gid) = host_owner();
    ax_core::owner::IdMap::single(uid, gid)
}

pub(crate) fn own_ids() -> (u32, u32) {
    (geteuid().as_raw(), getegid().as_raw())
}

fn unused_id() -> Option<u32> {
    let accounts = ["/etc/passwd", "/etc/group"].map(|path| fs::read_to_string(path).unwrap_or_default());
    let taken: HashSet<u32> =
        accounts.iter().flat_map(|text| text.lines()).filter_map(|line| line.split(':').nth(2)?.parse().ok()).collect();
    let maps = ["uid_map", "gid_map"].map(read_map);
    let mapped = |id: u32| maps.iter().all(|map| outer_id(map, id).is_some());
    UNUSED_IDS.into_iter().flatten().chain(1..60_000).find(|id| !taken.contains(id) && mapped(*id))
}

fn read_map(name: &str) -> Vec<u32> {
    let text = fs::read_to_string(format!("/proc/self/{name}")).unwrap_or_default();
    text.split_whitespace().filter_map(|number| number.parse().ok()).collect()
}

/// Translates an id to the parent user namespace. A map is made of triples: first inner id, first outer id, count.
fn outer_id(map: &[u32], id: u32) -> Option<u32> {
    map.as_chunks().0.iter().find_map(|&[inner, outer, count]| {
        id.checked_sub(inner).filter(|offset| *offset < count).map(|offset| outer + offset)
    })
}

/// Whether sandboxes would act as root, because our user namespace has no other id.
pub(crate) fn owner_is_root() -> bool {
    host_owner().0 == 0 && outer_id(&read_map("uid_map"), 0) == Some(0)
}

/// Gives the new user namespace of `process` (a pid, or `self`) one user and one group.
pub(crate) fn write_id_maps(process: &str, inner: (u32, u32), outer: (u32, u32)) -> io::Result<()> {
    fs::write(format!("/proc/{process}/setgroups"), "deny")?;
    fs::write(format!("/proc/{process}/uid_map"), format!("{} {} 1", inner.0, outer.0))?;
    fs::write(format!("/proc/{process}/gid_map"), format!("{} {} 1", inner.1, outer.1))
}

/// Lets a server that is not root read and remove what sandboxes made with mode 000, by entering a user namespace
/// that maps its ids to themselves. Does nothing as root, or where that would not work.
///
/// # Panics
///
/// If the process has started a thread.
pub fn gain_file_access() {
    if geteuid().is_root() {
        return;
    }
    let Ok(threads) = fs::read_dir("/proc/self/task") else { return };
    assert_eq!(threads.count(), 1, "gain_file_access must be called before any thread starts");
    // There is no way back out of a namespace, and AppArmor may grant one only to refuse its id maps: try in a child.
    // SAFETY: the process has one thread, as was checked above.
    let Ok(child) = (unsafe { fork() }) else { return };
    let Some(child) = child else { exit(enter_own_namespace().is_err().into()) };
    let status = rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
    if matches!(status, Ok(Some((_, status))) if status.exit_status() == Some(0)) {
        // This fails only if a limit on namespaces has been reached since, and the first sandbox then reports that.
        let _ = enter_own_namespace();
    }
}

fn enter_own_namespace() -> io::Result<()> {
    let ids = own_ids();
    // SAFETY: a new user namespace affects neither memory nor descriptors.
    checked(unsafe { libc::unshare(libc::CLONE_NEWUSER) })?;
    write_id_maps("self", ids, ids)
}

/// Makes the calling thread, and no other, act as [`host_owner`] from now on.
pub(crate) fn act_as_owner() -> io::Result<()> {
    let (uid, gid) = host_owner();
    if (uid, gid) != own_ids() {
        set_thread_groups(&[])?;
        set_thread_res_gid(None, Gid::from_raw(gid), None)?;
        set_thread_res_uid(None, Uid::from_raw(uid), None)?;
    }
    Ok(())
}
