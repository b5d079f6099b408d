//! The four kinds of PID 1.

use rustix::process::Resource;

use crate::bundle::Bundle;

#[derive(Clone, Copy)]
pub(super) enum Role<'a> {
    /// The PID 1 of a native sandbox.
    Native,
    /// The PID 1 of the sandbox in which an OCI runtime runs.
    Outer(&'a Bundle),
    /// The guest's PID 1, in a container on the host's kernel.
    Container,
    /// The guest's PID 1 under gVisor.
    Gvisor,
}

impl Role<'_> {
    /// The unenforced limit that marks a command's descendants. gVisor does not let the one on file locks be set.
    pub(super) fn mark_resource(self) -> Resource {
        if matches!(self, Self::Gvisor) { Resource::Rss } else { Resource::Locks }
    }
}
