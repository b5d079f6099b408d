//! The OCI bundle that the outer sandbox holds for a runtime: its layout, and how ax starts in the container.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// Where the bundle is. A file system of its own covers this folder of the host.
pub(crate) const BUNDLE: &str = "/tmp";
/// The container's root, relative to the bundle.
pub(crate) const ROOT: &str = "rootfs";
/// The folder for checkpoints, relative to the bundle.
pub(crate) const MEMORY: &str = "memory";
/// The sandbox's `/tmp`, relative to the bundle.
pub(crate) const TMP: &str = "tmp";
/// Where the guest finds the sandbox's files under runc. It starts outside of them, so that an image cannot put code
/// into it before it has dropped its privileges.
pub(crate) const TREE: &str = "/sandbox";

/// The path of ax's program in the container, and the argument that it gets under each runtime.
pub(crate) const GUEST_PROGRAM: &str = "/.ax/ax-sandbox";
pub(crate) const CONTAINER_GUEST: &str = "--internal-container";
pub(crate) const GVISOR_GUEST: &str = "--internal-gvisor";

/// What PID 1 needs, besides a `Spec`, to make the bundle.
#[derive(Serialize, Deserialize)]
pub(crate) struct Bundle {
    pub(crate) is_gvisor: bool,
    /// The host paths of ax's program and libraries, each with its path in the container.
    pub(crate) program: Vec<(PathBuf, PathBuf)>,
    /// The text of `config.json`.
    pub(crate) config: String,
}
