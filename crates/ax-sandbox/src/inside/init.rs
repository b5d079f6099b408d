//! A sandbox's PID 1, from its fork until it has built the sandbox and dropped its privileges.

mod child;
mod server;

use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, mem};

use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::net::{AddressFamily, SocketType, socket};
use rustix::thread::{CapabilitySet, set_name};

use self::server::Init;
use super::command::CommandLimits;
use super::command::descendants::Mark;
use super::identities::Identities;
use super::image_init::ImageInit;
use super::prepared_root::PreparedRoot;
use super::rename::Renames;
use super::role::Role;
use super::{bundle, capture, gvisor, privileges, root, sysfs, zygote};
use crate::error::{Context, Error};
use crate::requirements::namespaces_refused;
use crate::spec::Spec;
use crate::sys::checked;
use crate::wire::{self, BuildRequest, PrepareRequest, Shown};

/// Runs a PID 1 that the zygote has forked.
pub(super) fn run(control: &OwnedFd, is_spare: bool) {
    // This overlaps with the zygote's writing of the id maps. The server sends nothing before that is done.
    let unshared = unshare();
    let (mut captured, mut prepared, mut spare_cgroups) = (None, None, Vec::new());
    if is_spare {
        let Ok(Some((PrepareRequest { setup, cgroups, cgroup_folders }, files))) = wire::receive(control) else {
            return;
        };
        spare_cgroups = cgroup_folders;
        captured = (setup.network && unshared.is_ok()).then(capture::start);
        let root = setup.root.filter(|_| unshared.is_ok());
        prepared = root.map(|root| PreparedRoot::build(&root, setup.limits.pids, (&files, &cgroups)));
        let _ = set_name(c"ax-spare");
    }
    let Ok(Some((BuildRequest { spec, bundle, cgroups }, cgroup_files))) = wire::receive(control) else {
        // The server may have died, and then nobody else would remove them.
        return crate::cgroup::remove_all(&spare_cgroups);
    };
    let _ = set_name(zygote::NAME);
    let prepared = match prepared {
        Some(Ok(prepared)) if prepared.suits(&spec) => Some(prepared),
        Some(_) => return wire::answer_value::<()>(control, Err(Error::SpareMismatch)),
        None => None,
    };
    let role = bundle.as_ref().map_or(Role::Native, Role::Outer);
    let sockets = unshared.and_then(|()| {
        rustix::system::sethostname(spec.hostname.as_bytes()).context("set the host name")?;
        if spec.network { captured.unwrap_or_else(capture::start) } else { Ok(Vec::new()) }
    });
    serve(control, sockets.and_then(|sockets| Ok((build(&spec, (cgroup_files, &cgroups), role, prepared)?, sockets))));
}

/// Runs a PID 1 under an OCI runtime, which has made the namespaces and the network already.
pub(super) fn run_as_guest(control: &OwnedFd, role: Role<'_>) {
    if let Ok(Some((BuildRequest { spec, .. }, cgroup_files))) = wire::receive(control) {
        let session = super::start_session().context("leave the runtime's session");
        serve(control, session.and_then(|()| Ok((build(&spec, (cgroup_files, &[]), role, None)?, Vec::new()))));
    }
}

fn serve(control: &OwnedFd, built: Result<(Init, Vec<OwnedFd>), Error>) {
    match built {
        Ok((init, sockets)) => {
            wire::answer(control, Ok(((), sockets)));
            // Whatever ends the loop ends the sandbox, and the server sees that.
            let _ = init.serve(control);
        }
        Err(error) => wire::answer_value::<()>(control, Err(error)),
    }
}

/// Makes the namespaces, and does what else needs no spec.
fn unshare() -> Result<(), Error> {
    let flags =
        libc::CLONE_NEWNS | libc::CLONE_NEWNET | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS | libc::CLONE_NEWCGROUP;
    // SAFETY: these namespaces affect neither memory nor descriptors.
    checked(unsafe { libc::unshare(flags) }).map_err(|cause| namespaces_refused("create namespaces", cause))?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .map_err(|cause| namespaces_refused("change mounts", cause))?;
    raise_loopback().map_err(|cause| namespaces_refused("bring up the sandbox's loopback", cause))?;
    super::start_session().context("leave the server's session")?;
    privileges::limit_bounding_set(CapabilitySet::empty()).context("drop privileges")
}

fn build(
    spec: &Spec,
    (mut cgroup_files, shown): (Vec<OwnedFd>, &[Shown]),
    role: Role<'_>,
    mut prepared: Option<PreparedRoot>,
) -> Result<Init, Error> {
    let identities = match &mut prepared {
        Some(prepared) => mem::take(&mut prepared.identities),
        None => {
            sysfs::enter_cgroup_namespace(&cgroup_files)?;
            Identities::create(spec.users.as_ref(), spec.limits.pids, role)?
        }
    };
    // The other half leads back to the server's cgroups.
    cgroup_files.truncate(cgroup_files.len() / 2);
    let limits = CommandLimits { identities, cgroup_files, pids: spec.limits.pids, file_bytes: spec.limits.file_bytes };
    if matches!(role, Role::Gvisor) {
        gvisor::cgroups::show(spec.limits).context("show the sandbox's limits")?;
    }
    // gVisor has no detached mounts, so there the `/proc` of an image's init must come second, to lie on top of ours.
    let gvisor_proc = matches!(role, Role::Gvisor).then(gvisor::mount_proc).transpose()?;
    let (image_init, fds) = spec.replaceable_init.then(|| ImageInit::fork(spec, &limits, role)).transpose()?.unzip();
    let prepared_proc = prepared.as_ref().map(|root| root.proc.try_clone()).transpose().context("open /proc")?;
    let own_proc = gvisor_proc.or(prepared_proc).map_or_else(root::create_proc, Ok)?;
    let (visible_proc, mut tree) = (fds.as_ref().map_or(&own_proc, |fds| &fds.proc), None);
    match role {
        Role::Native => root::enter(spec, shown, visible_proc, prepared)?,
        Role::Outer(layout) => tree = Some(bundle::build(spec, shown, layout, visible_proc)?),
        Role::Container => root::enter_built(spec, visible_proc)?,
        Role::Gvisor => gvisor::become_only_user(spec, &own_proc)?,
    }
    let listeners = privileges::drop_all(spec, role)?.into_iter().chain(fds.and_then(|fds| fds.rename_listener));
    let renames = Renames::new(listeners.collect(), own_proc.try_clone().context("open /proc")?);
    Init::new(own_proc, tree, limits, Mark::initial(role.mark_resource()), image_init, renames)
        .context("watch for exits")
}

fn raise_loopback() -> io::Result<()> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: all zeros is a valid ifreq, and the ioctl reads no more than that struct.
    checked(unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP.try_into().map_err(io::Error::other)?;
        libc::syscall(libc::SYS_ioctl, socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request)
    })?;
    Ok(())
}
