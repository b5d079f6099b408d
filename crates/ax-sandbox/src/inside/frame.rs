//! The part of a plain sandbox's tree that no spec affects, which a spare builds while it waits for one.

use std::os::fd::OwnedFd;

use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, move_mount};

use super::host::{self, Graft, System};
use super::{privileges, root};
use crate::error::{Context, Error};

/// Only an attached mount takes others, and no spec can name anything here.
const PARKED_AT: &str = "/proc/fs";

pub(super) struct Frame {
    pub(super) root: OwnedFd,
    /// Still writable.
    pub(super) dev: OwnedFd,
    pub(super) proc: OwnedFd,
    pub(super) system: System,
}

impl Frame {
    pub(super) fn build() -> Result<Self, Error> {
        let proc = root::create_proc()?;
        root::open_ports(&proc)?;
        let (system, mut grafts) = System::open()?;
        let (root, dev) = privileges::with_agents_files(|| {
            let root = root::create_empty()?;
            move_mount(&root, "", CWD, PARKED_AT, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
                .context("mount the sandbox's root")?;
            root::furnish(&root, false)?;
            let dev = root::attach_kernel(&root, Some(&proc))?;
            for file in host::filtered().read() {
                grafts.push(Graft::cover(&root, &file)?);
            }
            root::attach_grafts(grafts, &root)?;
            Ok((root, dev))
        })?;
        Ok(Self { root, dev, proc, system })
    }
}
