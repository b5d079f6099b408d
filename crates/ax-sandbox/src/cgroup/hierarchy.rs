//! Finds the cgroup below which the server may make its own, and on v2 readies it for that.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};

use rustix::fs::{Access, access, getxattr};
use rustix::process::geteuid;

use crate::error::{Context, Error};
use crate::wire::LAUNCHER_ARGV;

const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
/// A v2 cgroup cannot both hold processes and give controllers to its children, so the server moves into this child.
const SERVER_LEAF: &str = "ax-server";
/// Each round moves the processes that were forked during the one before.
const MOVE_ROUNDS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Version {
    One,
    Two,
}

/// A cgroup in a mounted hierarchy.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Hierarchy {
    pub(super) version: Version,
    pub(super) folder: PathBuf,
}

impl Hierarchy {
    /// The server's own cgroup, given that of one of its sandboxes.
    pub(super) fn of_server(&self) -> Self {
        let parent = self.folder.parent().unwrap_or(&self.folder);
        let leaf = Some(parent.join(SERVER_LEAF)).filter(|leaf| self.version == Version::Two && leaf.exists());
        Self { version: self.version, folder: leaf.unwrap_or_else(|| parent.into()) }
    }
}

/// The server's cgroups on v1, for the controllers that programs look for.
pub(super) fn on_version_one() -> Vec<(&'static str, Hierarchy)> {
    let (memberships, mount_table) = (read_proc("cgroup").unwrap_or_default(), cgroup_mounts().unwrap_or_default());
    let own = |controller| Some((controller, locate(controller, &memberships, mount_table)?));
    let found = ["cpu", "cpuacct", "cpuset", "memory", "pids"].into_iter().filter_map(own);
    found.filter(|(_, own)| own.version == Version::One).collect()
}

pub(super) fn refused(controller: &str, cause: impl Display) -> Error {
    let scope = if geteuid().is_root() { "--scope" } else { "--user --scope" };
    Error::unavailable(
        format!("cannot enforce a {controller} limit: {cause}"),
        format!(
            "give the server a cgroup of its own: run `ax daemon install`, or else `ax daemon stop` and then \
             `systemd-run {scope} -p Delegate=yes ax serve` (cgroup v1 needs root, and a container a writable \
             /sys/fs/cgroup)"
        ),
    )
}

/// Writes a cgroup's file, which is never created.
pub(super) fn write(path: &Path, value: &str) -> io::Result<()> {
    File::options()
        .write(true)
        .open(path)
        .and_then(|mut file| file.write_all(value.as_bytes()))
        .map_err(|cause| io::Error::new(cause.kind(), format!("cannot write {value:?} to {path:?}: {cause}")))
}

/// Returns the cgroup whose new children get `controller`.
pub(super) fn parent_for(controller: &str) -> Result<Hierarchy, Error> {
    static MOVING: Mutex<()> = Mutex::new(());
    let _guard = MOVING.lock().unwrap_or_else(PoisonError::into_inner);
    let mut own = locate(controller, &read_proc("cgroup")?, cgroup_mounts()?)
        .ok_or_else(|| refused(controller, "the server's cgroup is not mounted"))?;
    if own.version == Version::Two {
        if own.folder.ends_with(SERVER_LEAF) {
            own.folder.pop();
        }
        enable_for_children(&own.folder, controller).map_err(|cause| refused(controller, cause))?;
    }
    Ok(own)
}

/// Returns the mount points of the hierarchies that may hold our cgroups.
pub(super) fn mount_points() -> Result<Vec<PathBuf>, Error> {
    let relevant = |mount: &Mount| mount.version == Version::Two || CONTROLLERS.iter().any(|c| lists(mount.options, c));
    Ok(mounts(cgroup_mounts()?).filter(relevant).map(|mount| mount.point.into()).collect())
}

/// The lines of the mount table that are cgroups. They are kept once there are any, because the whole table is slow to read.
fn cgroup_mounts() -> Result<&'static str, Error> {
    static KEPT: OnceLock<String> = OnceLock::new();
    if let Some(kept) = KEPT.get() {
        return Ok(kept);
    }
    let lines: String =
        read_proc("mountinfo")?.split_inclusive('\n').filter(|line| line.contains(" - cgroup")).collect();
    Ok(if lines.is_empty() { "" } else { KEPT.get_or_init(|| lines) })
}

fn read_proc(name: &str) -> Result<String, Error> {
    let bytes = fs::read(format!("/proc/self/{name}")).context("find the server's cgroup")?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

fn lists(list: &str, name: &str) -> bool {
    list.split([',', ' ', '\n']).any(|item| item == name)
}

struct Mount<'a> {
    version: Version,
    /// The cgroup that is mounted, which in a container is not the hierarchy's root.
    top: &'a str,
    point: &'a str,
    options: &'a str,
}

fn mounts(table: &str) -> impl Iterator<Item = Mount<'_>> {
    table.lines().filter_map(|line| {
        let (mount, file_system) = line.split_once(" - ")?;
        let (mut mount, mut file_system) = (mount.split(' '), file_system.split(' '));
        let version = match file_system.next()? {
            "cgroup" => Version::One,
            "cgroup2" => Version::Two,
            _ => return None,
        };
        Some(Mount { version, top: mount.nth(3)?, point: mount.next()?, options: file_system.nth(1)? })
    })
}

/// Finds the server's own cgroup. A controller belongs to v2 unless a v1 hierarchy has it.
fn locate(controller: &str, memberships: &str, mount_table: &str) -> Option<Hierarchy> {
    let memberships = || memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let (version, path) = match memberships().find(|(controllers, _)| lists(controllers, controller)) {
        Some((_, path)) => (Version::One, path),
        None => (Version::Two, memberships().find(|(controllers, _)| controllers.is_empty())?.1),
    };
    mounts(mount_table)
        .filter(|mount| mount.version == version && (version == Version::Two || lists(mount.options, controller)))
        .find_map(|mount| Some(Path::new(mount.point).join(Path::new(path).strip_prefix(mount.top).ok()?)))
        .map(|folder| Hierarchy { version, folder })
}

/// Makes a v2 cgroup give `controller` to its children.
fn enable_for_children(folder: &Path, controller: &str) -> io::Result<()> {
    let refuse = |cause: &str| Err(io::Error::other(format!("the server's cgroup {folder:?} {cause}")));
    let control = folder.join("cgroup.subtree_control");
    if lists(&fs::read_to_string(&control)?, controller) {
        return Ok(());
    }
    if !is_delegated(folder) {
        return refuse("is not delegated to it");
    }
    if !lists(&fs::read_to_string(folder.join("cgroup.controllers"))?, controller) {
        return refuse("was not given that controller; for a user, add it to `Delegate=` of user@.service");
    }
    let leaf = folder.join(SERVER_LEAF);
    for _ in 0..MOVE_ROUNDS {
        let members = fs::read_to_string(folder.join("cgroup.procs"))?;
        if let Some(foreign) = members.lines().find(|pid| is_foreign(pid)) {
            return refuse(&format!("is shared with process {foreign}"));
        }
        fs::create_dir_all(&leaf)?;
        for pid in members.lines() {
            // It may have ended. One that stays behind makes the next write fail.
            let _ = write(&leaf.join("cgroup.procs"), pid);
        }
        match write(&control, &format!("+{controller}")) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            other => return other,
        }
    }
    refuse("holds processes that cannot be moved")
}

fn is_delegated(folder: &Path) -> bool {
    let writable = access(folder.join("cgroup.subtree_control"), Access::WRITE_OK).is_ok();
    // Root can write any cgroup, but systemd undoes changes to those that it has not marked.
    let marked = ["trusted.delegate", "user.delegate"].iter().any(|name| getxattr(folder, *name, &mut [0; 8]).is_ok());
    writable && (marked || !geteuid().is_root() || !Path::new("/run/systemd/system").exists())
}

/// Whether a process is other than the server, an ax client, or a descendant of the server or of a sandbox's PID 1.
fn is_foreign(pid: &str) -> bool {
    let own = std::process::id().to_string();
    let Some((name, _)) = name_and_parent(pid) else { return pid == "0" };
    if name_and_parent(&own).is_some_and(|(own_name, _)| own_name == name) {
        return false;
    }
    let mut ancestor = pid.to_owned();
    while let Some((name, parent)) = name_and_parent(&ancestor) {
        if ancestor == own || name == LAUNCHER_ARGV[0] {
            return false;
        }
        ancestor = parent;
    }
    // The chain ends at 0, unless an ancestor has just exited; the next round then decides.
    ancestor == "0"
}

fn name_and_parent(pid: &str) -> Option<(String, String)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
    Some((name.into(), rest.split_whitespace().nth(1)?.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIFIED: &str = "35 24 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate\n";
    const CONTAINER: &str = "1 0 0:1 /docker/c /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n\
        2 0 0:2 /docker/c /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
        3 0 0:3 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";

    fn place(version: Version, folder: &str) -> Option<Hierarchy> {
        Some(Hierarchy { version, folder: folder.into() })
    }

    #[test]
    fn the_own_cgroup_is_found_on_v2() {
        let found = locate("memory", "0::/user.slice/a:b.scope\n", UNIFIED);
        assert_eq!(found, place(Version::Two, "/sys/fs/cgroup/user.slice/a:b.scope"));
    }

    #[test]
    fn a_hybrid_host_is_searched_by_controller_below_the_mounted_cgroup() {
        let memberships = "3:cpuset:/docker/c\n2:cpu,cpuacct:/docker/c/sub\n1:pids:/docker/c\n0::/x\n";
        assert_eq!(locate("cpu", memberships, CONTAINER), place(Version::One, "/sys/fs/cgroup/cpu,cpuacct/sub"));
        assert_eq!(locate("memory", memberships, CONTAINER), place(Version::Two, "/sys/fs/cgroup/unified/x"));
        assert_eq!(locate("pids", memberships, CONTAINER), None);
    }
}
