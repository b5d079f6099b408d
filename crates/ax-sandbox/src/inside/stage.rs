//! Sets the stage for an OCI runtime: a bundle with the sandbox's tree in it.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::CWD;
use rustix::mount::{MountAttrFlags, MoveMountFlags, move_mount};

use super::etc;
use super::host::Graft;
use super::mount::{self, READ_ONLY, WRITABLE};
use super::root;
use crate::error::{Context, Error};
use crate::oci::{BUNDLE, MEMORY, ROOT, Stage, TMP, TREE};
use crate::spec::{AGENT_ID, Spec, USER};

const ACTION: &str = "make the runtime's bundle";

/// Returns the sandbox's tree.
pub(super) fn set(spec: &Spec, stage: &Stage, proc: &OwnedFd) -> Result<OwnedFd, Error> {
    let show = |(path, inside): &(_, _)| {
        Ok(Graft::new(inside, mount::bind(CWD, path, READ_ONLY).context(format_args!("open {path:?}"))?))
    };
    let program = stage.program.iter().map(show).collect::<Result<Vec<_>, Error>>()?;
    let memory = spec.memory.as_ref().map(|folder| mount::bind(CWD, folder, WRITABLE)).transpose().context(ACTION)?;
    let (in_tree, beside) = if stage.is_gvisor { (program, Vec::new()) } else { (Vec::new(), program) };

    let mut made = None;
    let place = |tree: &OwnedFd| {
        let bundle = mount::create("tmpfs", &["mode=0755"], WRITABLE)?;
        cover(BUNDLE, &bundle)?;
        let path = if stage.is_gvisor { ROOT.into() } else { format!("{ROOT}{TREE}") };
        mount::attach(tree, made.insert(bundle), path)
    };
    let tree = root::build(spec, None, in_tree, None, place)?;
    let bundle = made.ok_or(Error::Stopped)?;
    let rootfs = mount::make_path(bundle.as_fd(), Path::new(ROOT), true).context(ACTION)?;
    beside.iter().try_for_each(|graft| graft.attach(&rootfs))?;

    let furnish = || {
        memory.iter().try_for_each(|memory| mount::attach(memory, &bundle, MEMORY))?;
        // The runtime would follow an image's link at /tmp on the host.
        let tmp = mount::make_path(tree.as_fd(), Path::new("tmp"), true)?;
        mount::attach(&mount::bind(tmp, ".", MountAttrFlags::empty())?, &bundle, TMP)?;
        etc::replace(&bundle, "config.json", stage.config.as_bytes())?;
        // `newuidmap`, which runsc calls, wants its caller to have a name.
        etc::replace(&bundle, "passwd", format!("{USER}:x:{AGENT_ID}:{AGENT_ID}::/:/bin/sh\n").as_bytes())?;
        cover("/etc/passwd", &mount::bind(&bundle, "passwd", READ_ONLY)?)?;
        // A runtime makes cgroups where it can, and would leave them behind.
        cover("/sys", &mount::bind(CWD, "/sys", READ_ONLY)?)?;
        std::io::Result::Ok(cover("/proc", proc)?)
    };
    root::open_ports(proc)?;
    furnish().context(ACTION)?;
    Ok(tree)
}

fn cover(path: &str, mount: &OwnedFd) -> rustix::io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    move_mount(mount, "", CWD, path, flags)
}
