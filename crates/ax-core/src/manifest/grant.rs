//! What in a manifest refers to the server's host, which only its owner may do.

use super::{Body, GitRepo, Manifest, Remote};
use crate::spec::{Profile, TaskSpec};

/// An image with one of these prefixes is read from the host's files.
const HOST_IMAGES: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];

fn is_on_host(image: &str) -> bool {
    HOST_IMAGES.iter().any(|prefix| image.starts_with(prefix))
}

fn is_local(repository: &GitRepo) -> bool {
    matches!(repository.remote(), Ok(Remote::Local(_)))
}

impl Profile {
    /// The first key that names a path of the host.
    pub fn host_key(&self) -> Option<&'static str> {
        let keys = [
            (!self.mounts.is_empty(), "spec.mounts"),
            (self.copies.iter().any(|copy| copy.text.is_none()), "spec.copies"),
            (is_on_host(&self.image), "spec.image"),
        ];
        keys.into_iter().find_map(|(is_set, key)| is_set.then_some(key))
    }
}

impl TaskSpec {
    /// The key that names a repository on the host, if one does.
    pub fn local_repository_key(&self) -> Option<&'static str> {
        self.workspaces.iter().flat_map(|binding| &binding.git).any(is_local).then_some("spec.workspaces.git")
    }
}

impl Manifest {
    /// The first key that names a path of the host, or an address that the server itself would dial unchecked.
    pub fn host_key(&self) -> Option<&'static str> {
        match &self.body {
            Body::Task(task) | Body::Sandbox(task) => task.profile.host_key().or_else(|| task.local_repository_key()),
            Body::Workspace(workspace) if workspace.local.is_some() => Some("spec.local"),
            Body::Workspace(workspace) if workspace.git.iter().any(is_local) => Some("a folder in spec.git"),
            Body::Workspace(workspace) => is_on_host(&workspace.image).then_some("spec.image"),
            Body::Model(model) => (!model.base_url.is_empty()).then_some("spec.baseUrl"),
            Body::Snapshot(snapshot) => snapshot.settings.owner_only.then_some("spec.ownerOnly"),
            Body::Image(image) => image.owner_only.then_some("spec.ownerOnly"),
            Body::Gateway(_) | Body::Secret(_) => None,
        }
    }

    /// Whether the manifest grants more if the server's owner wrote it: access to private networks, or to one of the
    /// owner's environment variables.
    pub fn gains_from_owner(&self) -> bool {
        match &self.body {
            Body::Gateway(gateway) => !gateway.egress.allowlist.hosts.is_empty(),
            Body::Model(model) => model.secret_key.is_some(),
            Body::Workspace(workspace) => workspace.has_stages() || !workspace.mcp.servers.is_empty(),
            // The owner's runs give it what they would refuse to an image of somebody else's.
            Body::Image(_) => true,
            Body::Task(_) | Body::Sandbox(_) | Body::Secret(_) | Body::Snapshot(_) => false,
        }
    }
}
