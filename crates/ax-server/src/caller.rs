//! Who made a request, and what that allows.

use ax_core::spec::Profile;
use ax_store::Record;

use crate::error::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    /// The server's own user, on its Unix socket.
    Owner,
    /// Anyone who can reach its port.
    User,
}

impl Caller {
    pub(crate) fn of<T>(request: &tonic::Request<T>) -> Self {
        request.extensions().get().copied().unwrap_or(Self::User)
    }

    pub(crate) fn require_owner(self, what: &str) -> Result<()> {
        match self {
            Self::Owner => Ok(()),
            Self::User => Err(Error::Denied(format!(
                "only the server's owner may {what}; use ax on its machine, without --server"
            ))),
        }
    }

    pub(crate) fn may_ask_for(self, profile: &Profile) -> Result<()> {
        if names_host(profile) { self.require_owner("name a path of the host") } else { Ok(()) }
    }

    /// Whether the rules in a profile of this caller's may name private addresses.
    pub(crate) fn grants_private_network(self, profile: &Profile) -> bool {
        self == Self::Owner && profile.has_network()
    }

    pub(crate) fn may_touch(self, record: &Record) -> Result<()> {
        if record.summary.private_network {
            self.require_owner("touch a run whose rules may reach private networks")?;
        }
        if names_host(&record.summary.spec.profile) {
            self.require_owner("touch a run that was given a path of the host")
        } else {
            Ok(())
        }
    }
}

fn names_host(profile: &Profile) -> bool {
    !profile.mounts.is_empty()
}
