//! Builds the sandbox's file tree and makes it the root.
//!
//! Host paths are opened first, with the server's uid. Everything is made afterwards, as the sandbox's user, who
//! under a root server could not reach those paths.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, StatVfsMountFlags, chmodat, fgetxattr, mkdirat, openat, statvfs, symlinkat};
use rustix::io::Errno;
use rustix::mount::{
    MountAttrFlags, MountPropagationFlags, MoveMountFlags, UnmountFlags, mount_change, move_mount, unmount,
};
use rustix::process::{Gid, Uid, chdir, fchdir, pivot_root};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};

use super::etc;
use super::mount::{self, FOLDER_MODE, READ_ONLY, WRITABLE};
use crate::diagnose::{namespaces_refused, overlay_refused, proc_refused};
use crate::error::{Context, Error};
use crate::spec::{AGENT_ID, HOME, Spec, Volume};

/// Each is a symlink into `/usr` on most hosts, and a folder on older ones.
const BESIDE_USR: [&str; 6] = ["/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_FLAGS: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NOEXEC);
const SYSCTLS: [(&str, &str); 2] =
    [("sys/user/max_user_namespaces", "0"), ("sys/net/ipv4/ip_unprivileged_port_start", "0")];

/// A mount that waits for its place in the tree.
struct Graft {
    path: PathBuf,
    mount: OwnedFd,
    /// Folders to cover, relative to the mount.
    hidden: Vec<PathBuf>,
}

impl Graft {
    fn new(path: impl Into<PathBuf>, mount: OwnedFd) -> Self {
        Self { path: path.into(), mount, hidden: Vec::new() }
    }

    /// Shows a host path read-only. `hidden` holds resolved paths.
    fn from_host(path: &Path, hidden: &[PathBuf]) -> io::Result<Self> {
        let real = fs::canonicalize(path)?;
        if let Some(folder) = hidden.iter().find(|folder| real.starts_with(folder)) {
            let cause = format!("{folder:?} is ax's own, and no sandbox may see it");
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, cause));
        }
        let mut hidden: Vec<PathBuf> = hidden.iter().filter_map(|f| Some(f.strip_prefix(&real).ok()?.into())).collect();
        hidden.sort();
        hidden.dedup_by(|inner, outer| inner.starts_with(outer));
        Ok(Self { path: path.into(), mount: mount::bind(CWD, real, READ_ONLY)?, hidden })
    }

    fn attach(&self, root: &OwnedFd) -> Result<(), Error> {
        mount::attach(&self.mount, root, &self.path).map_err(|cause| match cause {
            Errno::ROFS => Error::bad_path(&self.path, "it would lie in a read-only folder; choose another path"),
            _ => Error::bad_path(&self.path, cause),
        })?;
        for folder in &self.hidden {
            mount::create("tmpfs", &["mode=0555"], READ_ONLY)
                .and_then(|cover| mount::attach(&cover, &self.mount, folder))
                .context(format_args!("hide {:?}", self.path.join(folder)))?;
        }
        Ok(())
    }
}

/// The opened layers of an overlay.
struct Layers<'a> {
    volume: &'a Volume,
    lower: OwnedFd,
    upper: OwnedFd,
}

pub(super) fn enter(spec: &Spec) -> Result<(), Error> {
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .map_err(|cause| namespaces_refused("change mounts", cause))?;
    let scratch = open_folder(&spec.dir)?;
    let mut grafts = host_grafts(spec)?;
    let mut overlays = Vec::new();
    for volume in &spec.volumes {
        if let Some(lower) = &volume.lower {
            overlays.push(Layers { volume, lower: open_folder(lower)?, upper: open_folder(&volume.upper)? });
        } else {
            let bound = mount::bind(CWD, &volume.upper, WRITABLE).context(format_args!("open {:?}", volume.upper))?;
            grafts.push(Graft::new(&volume.path, bound));
        }
    }

    become_agent().context("become the sandbox's user")?;
    for (index, layers) in overlays.iter().enumerate() {
        grafts.push(Graft::new(&layers.volume.path, layers.mount(&scratch, &format!("work-{index}"))?));
    }
    for (path, name, mode) in [("/tmp", "tmp", 0o1777), (HOME, "home", 0o700)] {
        if !grafts.iter().any(|graft| graft.path == Path::new(path)) {
            let folder = private_folder(&scratch, name, mode).context(format_args!("make the sandbox's {path}"))?;
            grafts.push(Graft::new(path, folder));
        }
    }
    let proc = create_proc()?;

    let root = mount::create("tmpfs", &["mode=0755"], WRITABLE).context("make the sandbox's root")?;
    // Absolute paths still lead into the host's tree: a lookup does not enter a mount on top of its starting point.
    move_mount(&root, "", CWD, "/", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH).context("mount the sandbox's root")?;
    lay_out(&root, &spec.hostname).context("lay out the sandbox's root")?;
    let dev = attach_dev(&root).context("make the sandbox's /dev")?;
    attach_proc(&proc, &root).context("make the sandbox's /proc")?;
    // Parents sort before their children.
    grafts.sort_by(|a, b| a.path.cmp(&b.path));
    grafts.iter().try_for_each(|graft| graft.attach(&root))?;
    mount::seal(&dev).and_then(|()| mount::seal(&root)).context("make the sandbox's root read-only")?;
    switch_to(&root).context("switch to the sandbox's root")
}

fn open_folder(path: &Path) -> Result<OwnedFd, Error> {
    rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
        .context(format_args!("open {path:?}"))
}

fn host_grafts(spec: &Spec) -> Result<Vec<Graft>, Error> {
    let mut hidden = Vec::new();
    for folder in &spec.hidden {
        match fs::canonicalize(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            other => hidden.push(other.context(format_args!("hide {folder:?}"))?),
        }
    }
    let mut grafts = Vec::new();
    let folders = BESIDE_USR.into_iter().map(PathBuf::from).filter(|path| !path.is_symlink());
    for path in folders.chain(["/usr".into()]).chain(etc::host_paths()) {
        // What the user mounts there takes its place.
        if spec.mounts.iter().any(|mount| path.starts_with(mount)) {
            continue;
        }
        match Graft::from_host(&path, &hidden) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) => {}
            other => grafts.push(other.map_err(|cause| Error::bad_path(&path, cause))?),
        }
    }
    for path in &spec.mounts {
        grafts.push(Graft::from_host(path, &hidden).map_err(|cause| Error::bad_path(path, cause))?);
    }
    Ok(grafts)
}

/// Capabilities stay, because the namespace has no uid 0 to change away from.
fn become_agent() -> Result<(), Errno> {
    let (uid, gid) = (Uid::from_raw(AGENT_ID), Gid::from_raw(AGENT_ID));
    set_thread_res_gid(gid, gid, gid)?;
    set_thread_res_uid(uid, uid, uid)
}

impl Layers<'_> {
    fn mount(&self, scratch: &OwnedFd, work: &str) -> Result<OwnedFd, Error> {
        let work = mkdirat(scratch, work, Mode::RWXU)
            .and_then(|()| openat(scratch, work, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()))
            .context("make an overlay's work folder")?;
        match fgetxattr(&work, "user.overlay.opaque", &mut [0; 1]) {
            // The kernel would mount it, and fail later when a folder is replaced.
            Err(Errno::NOTSUP) => Err(Errno::NOTSUP),
            _ => mount::overlay(&self.lower, &self.upper, &work),
        }
        .map_err(|cause| overlay_refused(&self.volume.upper, cause))
    }
}

fn private_folder(scratch: &OwnedFd, name: &str, mode: u32) -> io::Result<OwnedFd> {
    mkdirat(scratch, name, Mode::RWXU)?;
    chmodat(scratch, name, Mode::from_raw_mode(mode), rustix::fs::AtFlags::empty())?;
    mount::bind(scratch, name, WRITABLE)
}

fn lay_out(root: &OwnedFd, hostname: &str) -> io::Result<()> {
    for path in BESIDE_USR {
        if let Ok(target) = fs::read_link(path) {
            symlinkat(target, root, &path[1..])?;
        }
    }
    mkdirat(root, "run", FOLDER_MODE)?;
    mkdirat(root, "var", FOLDER_MODE)?;
    symlinkat("/run", root, "var/run")?;
    symlinkat("/tmp", root, "var/tmp")?;
    etc::write(root, hostname)
}

fn attach_dev(root: &OwnedFd) -> io::Result<OwnedFd> {
    let dev = mount::create("tmpfs", &["mode=0755"], WRITABLE)?;
    mount::attach(&dev, root, "dev")?;
    for name in DEVICES {
        mount::attach(&device(name)?, &dev, name)?;
    }
    mount::attach(&mount::create("devpts", &["ptmxmode=0666", "mode=0620", "max=256"], DEVICE_FLAGS)?, &dev, "pts")?;
    mount::attach(&mount::create("tmpfs", &["mode=1777", "size=1g"], WRITABLE)?, &dev, "shm")?;
    for (name, target) in [
        ("ptmx", "pts/ptmx"),
        ("fd", "/proc/self/fd"),
        ("stdin", "/proc/self/fd/0"),
        ("stdout", "/proc/self/fd/1"),
        ("stderr", "/proc/self/fd/2"),
    ] {
        symlinkat(target, &dev, name)?;
    }
    Ok(dev)
}

/// A read-only mount protects the node's mode and times. The device can still be written.
fn device(name: &str) -> io::Result<OwnedFd> {
    mount::bind(CWD, Path::new("/dev").join(name), DEVICE_FLAGS | MountAttrFlags::MOUNT_ATTR_RDONLY)
}

fn create_proc() -> Result<OwnedFd, Error> {
    // The kernel wants the same treatment of access times as on the host's /proc.
    let host = statvfs("/proc").context("examine /proc")?.f_flag;
    let mut flags = WRITABLE | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    flags.set(MountAttrFlags::MOUNT_ATTR_NOATIME, host.contains(StatVfsMountFlags::NOATIME));
    flags.set(MountAttrFlags::MOUNT_ATTR_NODIRATIME, host.contains(StatVfsMountFlags::NODIRATIME));
    mount::create("proc", &[], flags).map_err(proc_refused)
}

fn attach_proc(proc: &OwnedFd, root: &OwnedFd) -> io::Result<()> {
    mount::attach(proc, root, "proc")?;
    for (name, value) in SYSCTLS {
        File::from(openat(proc, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?).write_all(value.as_bytes())?;
    }
    for name in ["sys", "sysrq-trigger", "irq", "bus"] {
        match mount::bind(proc.as_fd(), name, READ_ONLY) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            other => mount::attach(&other?, proc, name)?,
        }
    }
    // These would show the names of the user's keys and the host's boot parameters.
    for name in ["keys", "cmdline"] {
        match mount::attach(&device("null")?, proc, name) {
            Err(Errno::NOENT) => {}
            other => other?,
        }
    }
    Ok(())
}

fn switch_to(root: &OwnedFd) -> Result<(), Errno> {
    fchdir(root)?;
    // This stacks the old root on the new one, from where it is taken off.
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    chdir("/")
}
