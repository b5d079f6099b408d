//! Builds the sandbox's file tree and makes it the root.
//!
//! Host paths are opened first, with the server's uid. Everything is made afterwards, as the sandbox's user, who
//! under a root server could not reach those paths.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, StatVfsMountFlags, fchmod, fgetxattr, mkdirat, openat, statat, statvfs, symlinkat,
    unlinkat,
};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, MoveMountFlags, UnmountFlags, move_mount, unmount};
use rustix::process::{chdir, fchdir, pivot_root};

use super::host::{self, PendingMount};
use super::mount::{self, FOLDER_MODE, READ_ONLY, WRITABLE};
use super::prepared_root::{PreparedRoot, Rest};
use super::trust::Trust;
use super::{etc, privileges, sudo, sysfs};
use crate::bundle::TREE;
use crate::error::{Context, Error};
use crate::requirements::{overlay_refused, proc_refused};
use crate::spec::{HOME, Spec, USR_SIBLINGS};
use crate::wire::Shown;

const OWN_FOLDERS: [&str; 3] = ["proc", "dev", "dev/pts"];
const TMP_MODE: Mode = Mode::from_raw_mode(0o1777);
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_FLAGS: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NOEXEC);
const NO_NAMESPACES: (&str, &str) = ("sys/user/max_user_namespaces", "0");
const OPEN_PORTS: (&str, &str) = ("sys/net/ipv4/ip_unprivileged_port_start", "0");

/// Builds the tree and makes it the root. If there is a `prepared` root, `proc` is its `/proc`.
pub(super) fn enter(
    spec: &Spec,
    cgroups: &[Shown],
    proc: &OwnedFd,
    prepared: Option<PreparedRoot>,
) -> Result<(), Error> {
    let cgroups = match prepared {
        Some(_) => Vec::new(),
        None => open_ports(proc).and_then(|()| sysfs::cgroups(cgroups))?,
    };
    switch_to(&build(spec, prepared, cgroups, Some(proc), mount_over_root)?).context("switch to the sandbox's root")
}

pub(super) fn open_ports(proc: &OwnedFd) -> Result<(), Error> {
    set_sysctl(proc, OPEN_PORTS).context("open the sandbox's low ports")
}

/// In a container, enters the tree that was built in the outer sandbox.
pub(super) fn enter_built(spec: &Spec, proc: &OwnedFd) -> Result<(), Error> {
    let enter = || {
        let root = mount::bind(CWD, TREE, MountAttrFlags::empty())?;
        mount_over_root(&root)?;
        attach_proc(proc, &root)?;
        if !spec.replaceable_init {
            // In a container, the files of our PID 1 belong to the commands' own uid.
            mount::attach(&mount::bind(proc.as_fd(), "1", READ_ONLY)?, proc, "1")?;
        }
        io::Result::Ok(switch_to(&root)?)
    };
    enter().context("switch to the sandbox's root")
}

/// Mounts `root` on `/`. Absolute paths still lead into the old tree, because a lookup does not enter a mount on top
/// of its starting point.
fn mount_over_root(root: &OwnedFd) -> Result<(), Errno> {
    move_mount(root, "", CWD, "/", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
}

/// Builds and returns the tree. `place` attaches it somewhere, once every host path is open.
pub(super) fn build(
    spec: &Spec,
    prepared: Option<PreparedRoot>,
    mut pending_mounts: Vec<PendingMount>,
    proc: Option<&OwnedFd>,
    place: impl FnOnce(&OwnedFd) -> Result<(), Errno>,
) -> Result<OwnedFd, Error> {
    let scratch = open_folder(&spec.dir)?;
    let (dev, rest) = prepared.map(|prepared| (prepared.dev, prepared.rest)).unzip();
    let (root, sys) = match rest {
        Some(Rest::OfHost { root, .. }) => (Some(root), None),
        Some(Rest::Own { sys }) => (None, Some(sys)),
        None => (None, None),
    };
    let is_populated = root.is_some();
    let system = (spec.shows_host_system() && !is_populated).then(host::settings);
    pending_mounts.extend(host::pending_mounts(spec, system.as_ref())?);
    if dev.is_none() {
        pending_mounts.extend(sysfs::hardware()?);
    }
    // Setuid programs count only in what users of the sandbox have made, and give only ids of the sandbox.
    let flags = if spec.has_id_range() { WRITABLE - MountAttrFlags::MOUNT_ATTR_NOSUID } else { WRITABLE };
    let image = spec.has_own_root().then(|| open_folders(spec.root_lowers.iter().chain(&spec.image))).transpose()?;
    let image_upper = spec.image_upper.as_deref().map(open_folder).transpose()?;
    let mut overlays = Vec::new();
    for volume in &spec.volumes {
        if !volume.lowers.is_empty() {
            overlays.push((volume, open_folders(&volume.lowers)?, open_folder(&volume.upper)?));
        } else {
            let bound = mount::bind(CWD, &volume.upper, flags).context(format_args!("open {:?}", volume.upper))?;
            pending_mounts.push(PendingMount::new(&volume.path, bound));
        }
    }

    privileges::become_agent()?;
    for (index, (volume, lowers, upper)) in overlays.iter().enumerate() {
        let overlay = overlay(lowers, upper, &scratch, &format!("work-{index}"), flags);
        pending_mounts
            .push(PendingMount::new(&volume.path, overlay.map_err(|cause| overlay_refused(&volume.upper, cause))?));
    }
    let root = match &image {
        Some(image) => image_upper
            .map_or_else(|| make_folder(&scratch, "root", FOLDER_MODE), Ok)
            .and_then(|upper| match image.as_slice() {
                [] => mount::bind(&upper, "", flags).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO)),
                layers => overlay(layers, &upper, &scratch, "work-root", flags),
            })
            .map_err(|cause| overlay_refused(&spec.dir, cause))?,
        None => root.map_or_else(create_empty, Ok)?,
    };
    place(&root).context("mount the sandbox's root")?;
    if !is_populated {
        populate(&root, spec)?;
    }
    let sys = image.is_some().then(|| attach_sys(&root, sys)).transpose()?;
    if image.is_none() {
        add_private_folders(&scratch, &mut pending_mounts).context("make the sandbox's /tmp and home")?;
    }
    etc::write_hostname(&root, &spec.hostname).context("write the sandbox's /etc")?;
    for (path, text) in &spec.files {
        etc::put(&root, path, text).map_err(|cause| Error::bad_path(path, cause))?;
    }
    if let Some(settings) = &system {
        // What the user mounts there is shown whole.
        host::add_filtered(&root, settings, &spec.mounts, &mut pending_mounts)?;
    }
    if let Some(users) = spec.users.as_ref().filter(|users| users.on_host_system) {
        pending_mounts.extend(sudo::prepare(users).context("make the sandbox's sudo")?);
    }
    for file in &spec.covers {
        pending_mounts.push(PendingMount::cover(&root, file)?);
    }
    let dev = match dev {
        Some(dev) if is_populated => dev,
        Some(dev) => {
            mount::attach(&dev, &root, "dev").context("make the sandbox's /dev")?;
            proc.map_or(Ok(()), |proc| mount::attach(proc, &root, "proc")).context("make the sandbox's /proc")?;
            dev
        }
        None => attach_kernel(&root, proc)?,
    };
    let trust = Trust::prepare(spec, &root).context("add to the sandbox's trust stores")?;
    attach_mounts(pending_mounts, &root)?;
    trust.map_or(Ok(()), |trust| trust.extend_stores(&root)).context("add to the sandbox's trust stores")?;
    mount::seal(&dev).context("make the sandbox's /dev read-only")?;
    mount::seal(sys.as_ref().unwrap_or(&root)).context("make the sandbox's root or its /sys read-only")?;
    Ok(root)
}

pub(super) fn create_empty() -> Result<OwnedFd, Error> {
    mount::create("tmpfs", &["mode=0755"], WRITABLE).context("make the sandbox's root")
}

/// Adds the folders and files that every sandbox has.
pub(super) fn populate(root: &OwnedFd, spec: &Spec) -> Result<(), Error> {
    if spec.has_own_root() {
        complete_image(root, spec).context("add /dev, /proc, /tmp and a home to the image")?;
    }
    if spec.shows_host_system() {
        lay_out(root).context("lay out the sandbox's root")?;
    }
    etc::write(root, spec.users.as_ref()).context("write the sandbox's /etc")
}

/// Adds `/proc` and `/dev`, and returns the latter.
pub(super) fn attach_kernel(root: &OwnedFd, proc: Option<&OwnedFd>) -> Result<OwnedFd, Error> {
    let dev = attach_dev(root).context("make the sandbox's /dev")?;
    mount::make_path(root.as_fd(), Path::new("proc"), true).context("make the sandbox's /proc")?;
    proc.iter().try_for_each(|proc| attach_proc(proc, root)).context("make the sandbox's /proc")?;
    Ok(dev)
}

pub(super) fn attach_mounts(mut pending_mounts: Vec<PendingMount>, root: &OwnedFd) -> Result<(), Error> {
    // PID 1 opens files in these, and would hang on a FIFO if a symlink had led a volume there.
    let devices = || OWN_FOLDERS.map(|path| statat(root, path, AtFlags::empty()).map(|stat| stat.st_dev));
    let before = devices();
    // Parents sort before their children.
    pending_mounts.sort_by(|a, b| a.path.cmp(&b.path));
    let mut attacher = mount::Attacher::new(root);
    pending_mounts.iter().try_for_each(|pending| pending.attach(&mut attacher))?;
    match OWN_FOLDERS.iter().zip(before.iter().zip(devices())).find(|(_, (before, after))| *before != after) {
        Some((path, _)) => Err(Error::bad_path(&Path::new("/").join(path), "a volume or a mount would cover it")),
        None => Ok(()),
    }
}

fn open_folder(path: &Path) -> Result<OwnedFd, Error> {
    rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
        .context(format_args!("open {path:?}"))
}

fn open_folders<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Result<Vec<OwnedFd>, Error> {
    paths.into_iter().map(|path| open_folder(path)).collect()
}

fn make_folder(parent: &OwnedFd, name: &str, mode: Mode) -> Result<OwnedFd, Errno> {
    mkdirat(parent, name, Mode::RWXU)?;
    let folder = openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    fchmod(&folder, mode)?;
    Ok(folder)
}

fn overlay(
    lowers: &[OwnedFd],
    upper: &OwnedFd,
    scratch: &OwnedFd,
    work: &str,
    flags: MountAttrFlags,
) -> Result<OwnedFd, Errno> {
    match fgetxattr(make_folder(scratch, work, Mode::RWXU)?, "user.overlay.opaque", &mut [0; 1]) {
        // The kernel would mount it, and fail later when a folder is replaced.
        Err(Errno::NOTSUP) => Err(Errno::NOTSUP),
        _ => mount::overlay(lowers, upper, scratch, work, flags),
    }
}

fn add_private_folders(scratch: &OwnedFd, pending_mounts: &mut Vec<PendingMount>) -> io::Result<()> {
    for (path, name, mode) in [("/tmp", "tmp", TMP_MODE), (HOME, "home", Mode::RWXU)] {
        if !pending_mounts.iter().any(|pending| pending.path == Path::new(path)) {
            make_folder(scratch, name, mode)?;
            pending_mounts.push(PendingMount::new(path, mount::bind(scratch, name, WRITABLE)?));
        }
    }
    Ok(())
}

/// Adds the folders that an image lacks. Its root is private and on disk already, so its `/tmp` and home can stay.
fn complete_image(root: &OwnedFd, spec: &Spec) -> Result<(), Errno> {
    for name in ["dev", "proc", "sys"] {
        // A symlink in their place could later be pointed elsewhere.
        match unlinkat(root, name, AtFlags::empty()) {
            Err(Errno::NOENT | Errno::ISDIR) => {}
            other => other?,
        }
    }
    match make_folder(root, "tmp", TMP_MODE) {
        Err(Errno::EXIST) => mount::make_path(root.as_fd(), Path::new("tmp"), true),
        other => other,
    }?;
    if spec.users.is_none() {
        mount::make_path(root.as_fd(), Path::new(HOME), true)?;
    }
    Ok(())
}

/// Covers the `/sys` of a root that can be written, with the one that was `prepared` or else with an empty one.
pub(super) fn attach_sys(root: &OwnedFd, prepared: Option<OwnedFd>) -> Result<OwnedFd, Error> {
    let sys = prepared.map_or_else(|| mount::create("tmpfs", &["mode=0755"], WRITABLE), Ok);
    sys.and_then(|sys| mount::attach(&sys, root, "sys").map(|()| sys)).context("make the sandbox's /sys")
}

fn lay_out(root: &OwnedFd) -> Result<(), Errno> {
    // A root that is kept has these from its first start.
    let once = |made| if made == Err(Errno::EXIST) { Ok(()) } else { made };
    for path in USR_SIBLINGS {
        if let Ok(target) = fs::read_link(path) {
            once(symlinkat(target, root, &path[1..]))?;
        }
    }
    once(mkdirat(root, "run", FOLDER_MODE))?;
    let var = mount::make_path(root.as_fd(), Path::new("var"), true)?;
    once(symlinkat("/run", &var, "run"))?;
    once(symlinkat("/tmp", &var, "tmp"))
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

/// Binds a host's device. A read-only mount protects the node's mode and times. The device can still be written.
fn device(name: &str) -> io::Result<OwnedFd> {
    mount::bind(CWD, Path::new("/dev").join(name), DEVICE_FLAGS | MountAttrFlags::MOUNT_ATTR_RDONLY)
}

/// Creates a `/proc` for the caller's pid namespace. It must be made while the host's is still in sight.
pub(super) fn create_proc() -> Result<OwnedFd, Error> {
    // The kernel wants the same treatment of access times as on the host's /proc.
    let host = statvfs("/proc").context("examine /proc")?.f_flag;
    let mut flags = WRITABLE | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    flags.set(MountAttrFlags::MOUNT_ATTR_NOATIME, host.contains(StatVfsMountFlags::NOATIME));
    flags.set(MountAttrFlags::MOUNT_ATTR_NODIRATIME, host.contains(StatVfsMountFlags::NODIRATIME));
    mount::create("proc", &[], flags).map_err(proc_refused)
}

fn set_sysctl(proc: &OwnedFd, (name, value): (&str, &str)) -> io::Result<()> {
    File::from(openat(proc, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?).write_all(value.as_bytes())
}

fn attach_proc(proc: &OwnedFd, root: &OwnedFd) -> io::Result<()> {
    mount::attach(proc, root, "proc")?;
    set_sysctl(proc, NO_NAMESPACES)?;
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
