//! Who a sandbox is on the host, and how the server gets at its files.

mod subordinate;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::OnceLock;
use std::{fs, io};

use ax_core::owner::{ID_COUNT, IdMap};
use rustix::process::{Gid, Uid, WaitOptions, getegid, geteuid, waitpid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::error::Error;
use crate::namespace;
use crate::spec::AGENT_ID;
use crate::sys::{checked, exit, fork};

/// Ids that neither `useradd`, its subordinate ranges nor systemd hand out. A container often maps only the second.
const UNUSED_IDS: [Range<u32>; 2] = [1_900_000_000..1_900_000_100, 60_600..61_000];
const RANGES_TRIED: u32 = 1024;

static RANGE: OnceLock<Result<IdMap, Error>> = OnceLock::new();

/// The host uid and gid that own sandboxes' files: our own, or for root an id that no account uses.
///
/// A sandbox must not run as root, because it could then read every root-only file that it is shown.
pub fn host_owner() -> (u32, u32) {
    static UNUSED: OnceLock<Option<u32>> = OnceLock::new();
    let unused = if geteuid().is_root() { *UNUSED.get_or_init(unused_id) } else { None };
    unused.map_or_else(own_ids, |id| (id, id))
}

/// The ids that a sandbox with [users](crate::Users) has on this host. Its root is [`host_owner`].
pub fn id_map() -> IdMap {
    let (uid, gid) = host_owner();
    id_range().unwrap_or(IdMap::single(uid, gid))
}

/// The same if there is more than one id. The error says how to get more.
pub(crate) fn id_range() -> Result<IdMap, Error> {
    let unasked = || Err(Error::unavailable("/etc/subuid was not read", "call gain_file_access first"));
    if geteuid().is_root() {
        RANGE.get_or_init(unused_range).clone()
    } else {
        RANGE.get().cloned().unwrap_or_else(unasked)
    }
}

/// The ids that a sandbox's users have in the user namespace of its PID 1. Root is `agent` there, and no id is 0. So one
/// kind of PID 1 serves all sandboxes, and keeps its capabilities when it changes its ids.
pub(crate) fn init_ids() -> IdMap {
    IdMap::range((AGENT_ID, AGENT_ID), (ID_COUNT + 1, ID_COUNT + 1))
}

pub(crate) fn own_ids() -> (u32, u32) {
    (geteuid().as_raw(), getegid().as_raw())
}

fn ids_of_accounts() -> HashSet<u32> {
    let accounts = ["/etc/passwd", "/etc/group"].map(|path| fs::read_to_string(path).unwrap_or_default());
    accounts.iter().flat_map(|text| text.lines()).filter_map(|line| line.split(':').nth(2)?.parse().ok()).collect()
}

fn unused_id() -> Option<u32> {
    let (taken, maps) = (ids_of_accounts(), ["uid_map", "gid_map"].map(read_map));
    let mapped = |id: u32| maps.iter().all(|map| outer_id(map, id).is_some());
    UNUSED_IDS.into_iter().flatten().chain(1..60_000).find(|id| !taken.contains(id) && mapped(*id))
}

/// Finds ids for a root server: after [`host_owner`], in our user namespace, and no account's own or subordinate ones.
fn unused_range() -> Result<IdMap, Error> {
    let (owner, maps) = (host_owner(), ["uid_map", "gid_map"].map(read_map));
    let granted = ["/etc/subuid", "/etc/subgid"].map(|path| fs::read_to_string(path).unwrap_or_default());
    let granted = granted.iter().flat_map(|text| subordinate::ranges(text));
    let granted = granted.map(|(_, first, count)| first..first.saturating_add(count));
    let taken: Vec<_> = granted.chain(ids_of_accounts().into_iter().map(|id| id..id.saturating_add(1))).collect();
    let is_usable = |first: &u32| {
        let last = first + (ID_COUNT - 2);
        let holds = |&[inner, _, count]: &[u32; 3]| inner <= *first && last - inner < count;
        maps.iter().all(|map| map.as_chunks().0.iter().any(holds))
            && taken.iter().all(|range| range.end <= *first || last < range.start)
    };
    let first = (0..RANGES_TRIED).map(|number| owner.0 + 1 + number * ID_COUNT).find(is_usable);
    first.map(|first| IdMap::range(owner, (first, first))).ok_or_else(|| {
        Error::unavailable(
            format_args!("ax's user namespace has no {ID_COUNT} ids beside those of its accounts"),
            "run ax outside the container's user namespace, or map 200000 ids into it",
        )
    })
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

/// Lets a server that is not root read, give away and remove any file of its sandboxes, by entering a user namespace that
/// maps its ids, and its subordinate ones if it has any, to themselves. Does nothing as root, or where that would not work.
///
/// # Panics
///
/// If the process has started a thread.
pub fn gain_file_access() {
    if geteuid().is_root() {
        // This reads files, which later callers on the async runtime must not.
        id_map();
        return;
    }
    let Ok(threads) = fs::read_dir("/proc/self/task") else { return };
    assert_eq!(threads.count(), 1, "gain_file_access must be called before any thread starts");
    // SAFETY: the process has one thread, as was checked above.
    if RANGE.get_or_init(|| unsafe { subordinate::enter() }).is_ok() {
        return;
    }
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
    let (uid, gid) = own_ids();
    // SAFETY: a new user namespace affects neither memory nor descriptors.
    checked(unsafe { libc::unshare(libc::CLONE_NEWUSER) })?;
    namespace::write_maps(namespace::folder_of("self")?, IdMap::single(uid, gid), IdMap::single(uid, gid))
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
