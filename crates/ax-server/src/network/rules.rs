//! A running sandbox's policy, which follows its Gateway.

use std::sync::{Arc, Weak};

use ax_core::egress::{Policy, Rule};
use ax_core::manifest::GatewaySpec;
use ax_core::resource::{Kind, Name};
use ax_core::summary::Summary;
use tokio::sync::{Mutex, watch};

use crate::error::Result;
use crate::resources::gateway;
use crate::run::Run;
use crate::server::Server;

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
        let has_model = summary.kind == Kind::Task && summary.status.model.is_some();
        (profile.has_network() || has_model).then(|| Self {
            allow: profile.allow.clone(),
            gateway,
            private: summary.private_network,
        })
    }

    /// A Gateway that does not exist allows nothing, and one that the owner did not write opens no private network.
    fn policy(&self, gateway: Option<&(GatewaySpec, bool)>) -> Result<Arc<Policy>> {
        let owner = self.private && gateway.is_none_or(|(_, by_owner)| *by_owner);
        let hosts = gateway.iter().flat_map(|(gateway, _)| &gateway.egress.allowlist.hosts);
        let rules = self.allow.iter().map(|rule| rule.parse()).chain(hosts.map(Rule::try_from));
        let rules = rules.collect::<Result<_, _>>()?;
        Ok(Arc::new(Policy { rules, owner, gateway: self.gateway.clone(), parent: None }))
    }
}

pub(super) struct Rules {
    grant: Grant,
    policy: watch::Sender<Arc<Policy>>,
}

/// The rules that come from a Gateway. It is locked while one is read, so that no edit is missed.
#[derive(Default)]
pub(super) struct Live(Mutex<Vec<(Name, Weak<Rules>)>>);

impl Rules {
    pub(super) async fn follow(run: &Run, grant: Grant) -> Result<Arc<Self>> {
        let Some(name) = grant.gateway.clone() else {
            return Ok(Arc::new(Self { policy: watch::Sender::new(grant.policy(None)?), grant }));
        };
        let name = Name { atespace: run.name.atespace.clone(), kind: Kind::Gateway, name };
        let mut live = run.server.networks.rules.0.lock().await;
        let policy = grant.policy(gateway(run.server, &name).await?.as_ref())?;
        let rules = Arc::new(Self { policy: watch::Sender::new(policy), grant });
        live.retain(|(_, rules)| rules.strong_count() > 0);
        live.push((name, Arc::downgrade(&rules)));
        Ok(rules)
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<Arc<Policy>> {
        self.policy.subscribe()
    }
}

/// Brings running sandboxes up to date with a Gateway that was applied or deleted.
pub(crate) async fn refresh(server: &Server, name: &Name) -> Result<()> {
    let live = server.networks.rules.0.lock().await;
    let gateway = gateway(server, name).await?;
    for rules in live.iter().filter(|(source, _)| source == name).filter_map(|(_, rules)| rules.upgrade()) {
        rules.policy.send_replace(rules.grant.policy(gateway.as_ref())?);
    }
    Ok(())
}
