//! The part of a sandbox's tree that a spare can build before it has a spec: `/dev`, `/proc` and the host's system.

use std::os::fd::OwnedFd;

use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, move_mount};

use super::host::{self, System};
use super::{privileges, root, sysfs};
use crate::error::{Context, Error};
use crate::spec::Spec;

/// Where the root is attached meanwhile, because only an attached mount takes others. No spec can name this path.
const PARKED_AT: &str = "/proc/fs";

pub(super) struct PreparedRoot {
    pub(super) root: OwnedFd,
    /// This is still writable.
    pub(super) dev: OwnedFd,
    pub(super) proc: OwnedFd,
    pub(super) system: System,
}

impl PreparedRoot {
    pub(super) fn build() -> Result<Self, Error> {
        let proc = root::create_proc()?;
        root::open_ports(&proc)?;
        let (system, mut pending_mounts, settings) = System::open()?;
        pending_mounts.extend(sysfs::hardware()?);
        let (root, dev) = privileges::create_as_agent(|| {
            let root = root::create_empty()?;
            move_mount(&root, "", CWD, PARKED_AT, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
                .context("mount the sandbox's root")?;
            root::populate(&root, &Spec::default())?;
            let dev = root::attach_kernel(&root, Some(&proc))?;
            host::add_filtered(&root, &settings, &[], &mut pending_mounts)?;
            root::attach_mounts(pending_mounts, &root)?;
            Ok((root, dev))
        })?;
        Ok(Self { root, dev, proc, system })
    }
}
