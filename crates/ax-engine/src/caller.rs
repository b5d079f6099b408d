//! Who made a request, and what that allows.

use ax_core::event::Creation;
use ax_core::manifest::Manifest;
use ax_core::spec::{Profile, TaskSpec};
use ax_store::{Record, Resource};

use crate::error::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// The server's own user on its Unix socket, or an authenticated admin of all atespaces.
    Owner,
    /// Anyone else whom the server admitted. Their role in the request's atespace has been checked.
    User,
}

impl Caller {
    /// Converts the `by_owner` flag of a run or a turn into a caller.
    pub fn owner_if(by_owner: bool) -> Self {
        if by_owner { Self::Owner } else { Self::User }
    }

    pub fn require_owner(self, what: &str) -> Result<()> {
        match self {
            Self::Owner => Ok(()),
            Self::User => Err(Error::Denied(format!(
                "only the server's owner may {what}; use ax on its machine, without --server, or as an admin of all atespaces"
            ))),
        }
    }

    pub(crate) fn may_ask_for(self, profile: &Profile) -> Result<()> {
        if !profile.image.is_empty() {
            ax_image::check_reference(&profile.image).map_err(|error| Error::Invalid(error.to_string()))?;
        }
        profile.host_key().map_or(Ok(()), |key| self.require_owner(&format!("name a path of the host, as {key} does")))
    }

    pub(crate) fn may_write(self, manifest: &Manifest) -> Result<()> {
        manifest.host_key().map_or(Ok(()), |key| self.require_owner(&format!("set {key} as {} does", manifest.name())))
    }

    /// Whether the caller may read a resource, or give it to a run.
    pub fn may_use(self, Resource { manifest, .. }: &Resource) -> Result<()> {
        manifest
            .host_key()
            .map_or(Ok(()), |key| self.require_owner(&format!("use {}, which has {key}", manifest.name())))
    }

    pub(crate) fn may_edit(self, resource: &Resource) -> Result<()> {
        if resource.by_owner && resource.manifest.gains_from_owner() {
            self.require_owner(&format!("change {}, which the owner applied", resource.manifest.name()))?;
        }
        self.may_use(resource)
    }

    /// Records this caller as the author of a new run.
    pub(crate) fn sign(self, creation: &mut Creation) {
        creation.by_owner = self == Self::Owner;
        creation.private_network = self.grants_private_network(&creation.spec);
    }

    /// Whether the rules, the image and the hook in a spec of this caller's may name private addresses. Such an image
    /// is also pulled with the server's logins.
    pub(crate) fn grants_private_network(self, spec: &TaskSpec) -> bool {
        self == Self::Owner && (spec.profile.has_network() || !spec.profile.image.is_empty() || spec.notify.is_some())
    }

    pub fn may_touch(self, record: &Record) -> Result<()> {
        if record.summary.private_network {
            self.require_owner("touch a run whose rules, image or hook may reach private networks")?;
        }
        if record.summary.granted || record.summary.spec.profile.host_key().is_some() {
            self.require_owner("touch a run that was given something of the host")
        } else {
            Ok(())
        }
    }
}
