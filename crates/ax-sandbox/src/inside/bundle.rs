//! Builds the bundle for an OCI runtime, with the sandbox's tree in it.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::CWD;
use rustix::mount::{MountAttrFlags, MoveMountFlags, move_mount};

use super::etc;
use super::host::PendingMount;
use super::mount::{self, READ_ONLY, WRITABLE};
use super::{root, sysfs};
use crate::bundle::{BUNDLE, Bundle, MEMORY, ROOT, TMP, TREE};
use crate::error::{Context, Error};
use crate::spec::{AGENT_ID, Spec, USER};
use crate::wire::Shown;

const ACTION: &str = "make the runtime's bundle";

/// Returns the sandbox's tree.
pub(super) fn build(spec: &Spec, cgroups: &[Shown], layout: &Bundle, proc: &OwnedFd) -> Result<OwnedFd, Error> {
    let open = |(path, inside): &(_, _)| {
        Ok(PendingMount::new(inside, mount::bind(CWD, path, READ_ONLY).context(format_args!("open {path:?}"))?))
    };
    let program = layout.program.iter().map(open).collect::<Result<Vec<_>, Error>>()?;
    let memory = spec.memory.as_ref().map(|folder| mount::bind(CWD, folder, WRITABLE)).transpose().context(ACTION)?;
    let (mut in_tree, beside) = if layout.is_gvisor { (program, Vec::new()) } else { (Vec::new(), program) };
    in_tree.extend(sysfs::cgroups(cgroups)?);

    let mut made = None;
    let place = |tree: &OwnedFd| {
        let bundle = mount::create("tmpfs", &["mode=0755"], WRITABLE)?;
        cover(BUNDLE, &bundle)?;
        let path = if layout.is_gvisor { ROOT.into() } else { format!("{ROOT}{TREE}") };
        mount::attach(tree, made.insert(bundle), path)
    };
    let tree = root::build(spec, None, in_tree, None, place)?;
    let bundle = made.ok_or(Error::Stopped)?;
    let rootfs = mount::make_path(bundle.as_fd(), Path::new(ROOT), true).context(ACTION)?;
    let mut attacher = mount::Attacher::new(&rootfs);
    beside.iter().try_for_each(|pending| pending.attach(&mut attacher))?;

    let populate = || {
        memory.iter().try_for_each(|memory| mount::attach(memory, &bundle, MEMORY))?;
        // The runtime would follow an image's link at /tmp on the host.
        let tmp = mount::make_path(tree.as_fd(), Path::new("tmp"), true)?;
        mount::attach(&mount::bind(tmp, ".", MountAttrFlags::empty())?, &bundle, TMP)?;
        etc::replace(&bundle, "config.json", layout.config.as_bytes())?;
        // `newuidmap`, which runsc calls, wants its caller to have a name.
        etc::replace(&bundle, "passwd", format!("{USER}:x:{AGENT_ID}:{AGENT_ID}::/:/bin/sh\n").as_bytes())?;
        cover("/etc/passwd", &mount::bind(&bundle, "passwd", READ_ONLY)?)?;
        // With file capabilities, as on Fedora, these start only from a mount that ignores those.
        for program in ["/usr/bin/newuidmap", "/usr/bin/newgidmap"].into_iter().filter(|path| Path::new(path).exists())
        {
            cover(program, &mount::bind(CWD, program, READ_ONLY)?)?;
        }
        // A runtime makes cgroups where it can, and would leave them behind.
        cover("/sys", &mount::bind(CWD, "/sys", READ_ONLY)?)?;
        std::io::Result::Ok(cover("/proc", proc)?)
    };
    root::open_ports(proc)?;
    populate().context(ACTION)?;
    Ok(tree)
}

fn cover(path: &str, mount: &OwnedFd) -> rustix::io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    move_mount(mount, "", CWD, path, flags)
}
