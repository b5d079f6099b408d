//! A running sandbox's policy.

use std::sync::Arc;

use ax_core::egress::Policy;
use ax_core::summary::Summary;
use tokio::sync::watch;

use crate::error::{Error, Result};

/// The network that a run was given.
pub(crate) struct Grant {
    allow: Vec<String>,
    gateway: Option<String>,
    private: bool,
}

impl Grant {
    pub(crate) fn of(summary: &Summary) -> Option<Self> {
        let profile = &summary.spec.profile;
        let gateway = profile.gateway.as_ref().map(|gateway| gateway.name.clone());
        profile.has_network().then(|| Self { allow: profile.allow.clone(), gateway, private: summary.private_network })
    }

    pub(super) fn policy(&self) -> Result<watch::Receiver<Arc<Policy>>> {
        if self.gateway.is_some() {
            return Err(Error::Invalid("this version of ax stores no Gateways; use --allow".into()));
        }
        let rules = self.allow.iter().map(|rule| rule.parse()).collect::<Result<_, _>>()?;
        Ok(watch::channel(Arc::new(Policy { rules, owner: self.private, ..Policy::default() })).1)
    }
}
