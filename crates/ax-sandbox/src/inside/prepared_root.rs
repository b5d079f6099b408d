//! The part of a sandbox's tree that a spare can build before it has a spec: `/dev`, `/proc`, `/sys`, and either the
//! host's system or the namespace for users.

use std::os::fd::OwnedFd;

use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, move_mount};

use super::host::{self, System};
use super::identities::Identities;
use super::role::Role;
use super::{privileges, root, sysfs};
use crate::error::{Context, Error};
use crate::spec::Spec;
use crate::wire::{RootKind, Shown};

/// Where the root is attached meanwhile, because only an attached mount takes others. No spec can name this path.
const PARKED_AT: &str = "/proc/fs";

pub(super) struct PreparedRoot {
    /// This is still writable.
    pub(super) dev: OwnedFd,
    pub(super) proc: OwnedFd,
    pub(super) identities: Identities,
    pub(super) rest: Rest,
}

pub(super) enum Rest {
    /// The sandbox's root, with all mounts in their places.
    OfHost { root: OwnedFd, system: System },
    /// The sandbox brings its own root, into which this `/sys` is moved with `/dev` and `/proc`.
    Own { sys: OwnedFd },
}

impl PreparedRoot {
    pub(super) fn build(
        kind: &RootKind,
        pids: Option<u64>,
        (cgroup_files, cgroups): (&[OwnedFd], &[Shown]),
    ) -> Result<Self, Error> {
        sysfs::enter_cgroup_namespace(cgroup_files)?;
        let (identities, system) = match kind {
            // No namespace can be made once `/proc` is attached.
            RootKind::Own(users) => (Identities::create(users.as_ref(), pids, Role::Native)?, None),
            RootKind::OfHost => (Identities::default(), Some(System::open()?)),
        };
        let proc = root::create_proc()?;
        root::open_ports(&proc)?;
        let mut pending_mounts = sysfs::hardware()?;
        pending_mounts.extend(sysfs::cgroups(cgroups)?);
        let (dev, rest) = privileges::create_as_agent(|| {
            let root = root::create_empty()?;
            move_mount(&root, "", CWD, PARKED_AT, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
                .context("mount the sandbox's root")?;
            let dev = root::attach_kernel(&root, Some(&proc))?;
            let Some((system, of_system, settings)) = system else {
                let sys = root::attach_sys(&root, None)?;
                return root::attach_mounts(pending_mounts, &root).map(|()| (dev, Rest::Own { sys }));
            };
            root::populate(&root, &Spec::default())?;
            pending_mounts.extend(of_system);
            host::add_filtered(&root, &settings, &[], &mut pending_mounts)?;
            root::attach_mounts(pending_mounts, &root).map(|()| (dev, Rest::OfHost { root, system }))
        })?;
        Ok(Self { dev, proc, identities, rest })
    }

    /// Whether the tree for `spec` comes out the same from this as from nothing. The server has checked its kind.
    pub(super) fn suits(&self, spec: &Spec) -> bool {
        let mut targets = spec.volumes.iter().map(|volume| &volume.path).chain(&spec.mounts);
        !targets.any(|path| path.starts_with("/sys"))
            && match &self.rest {
                Rest::OfHost { system, .. } => system.matches(spec),
                Rest::Own { .. } => true,
            }
    }
}
