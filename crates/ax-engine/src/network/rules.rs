//! A running sandbox's policy, which follows its Gateway.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use ax_core::egress::{Policy, Rule};
use ax_core::id::{Atespace, RunId};
use ax_core::manifest::{GatewaySpec, HostRule};
use ax_core::resource::{Kind, Name};
use ax_core::spec::Profile;
use ax_core::summary::Summary;
use ax_store::Record;
use tokio::sync::{Mutex, watch};

use super::Networks;
use crate::error::{Error, Result};
use crate::resources::Resources;
use crate::run::Run;

/// The network that a run was given.
#[derive(Default)]
pub(crate) struct Grant {
    allow: Vec<String>,
    gateway: Option<String>,
    /// The rules that the MCP servers of a Task's Workspaces need.
    lent: Vec<HostRule>,
    private: bool,
    /// The Task whose network it may not exceed.
    parent: Option<RunId>,
    /// Whether this is for an MCP server, in which case a Gateway counts only if the owner wrote it.
    is_operators: bool,
    /// Whether this is read again from the run's spec whenever that changes.
    follows_spec: bool,
    /// That run, once it is known.
    source: Option<(RunId, Name)>,
}

impl Grant {
    pub(crate) fn of(summary: &Summary) -> Option<Self> {
        let profile = &summary.spec.profile;
        let gateway = profile.gateway.as_ref().map(|gateway| gateway.name.clone());
        let has_model = summary.kind.is_job() && summary.status.model.is_some();
        let lent = if summary.kind.is_job() { summary.mcp_egress.rules.clone() } else { Vec::new() };
        // A build step has a gateway even with no rules, so that each denial names the flag to add.
        (summary.is_build_step() || profile.has_network() || has_model || !lent.is_empty()).then(|| Self {
            allow: profile.allow.clone(),
            gateway,
            parent: summary.parent_task().map(|parent| parent.run),
            private: if lent.is_empty() { summary.private_network } else { summary.trusts_mcp_egress() },
            lent,
            is_operators: false,
            follows_spec: summary.kind.is_job() && summary.spec.command.is_empty(),
            source: None,
        })
    }

    /// Returns an MCP server's grant. A user who can write a Gateway must not be able to leak the server's variables.
    pub(crate) fn of_server(profile: &Profile, private: bool) -> Option<Self> {
        let (allow, gateway) = (profile.allow.clone(), profile.gateway.as_ref().map(|gateway| gateway.name.clone()));
        profile.has_network().then(|| Self { allow, gateway, private, is_operators: true, ..Self::default() })
    }

    /// A Gateway that does not exist allows nothing, and one that the owner did not write opens no private network.
    fn policy(&self, gateway: Option<&(GatewaySpec, bool)>) -> Result<Policy> {
        let gateway = gateway.filter(|(_, by_owner)| *by_owner || !self.is_operators);
        let owner = self.private && gateway.is_none_or(|(_, by_owner)| *by_owner);
        let hosts = gateway.iter().flat_map(|(gateway, _)| &gateway.egress.allowlist.hosts).chain(&self.lent);
        let rules = self.allow.iter().map(|rule| rule.parse()).chain(hosts.map(Rule::try_from));
        let rules = rules.collect::<Result<_, _>>()?;
        Ok(Policy { rules, owner, gateway: self.gateway.clone(), parent: None })
    }

    fn of_run(self, id: RunId, name: &Name) -> Self {
        Self { source: self.follows_spec.then(|| (id, name.clone())), ..self }
    }

    fn gateway_name(&self, atespace: &Atespace) -> Option<Name> {
        Some(Name { atespace: atespace.clone(), kind: Kind::Gateway, name: self.gateway.clone()? })
    }

    /// Builds the policy from the current version of the Gateway.
    async fn present_policy(&self, resources: &Resources, atespace: &Atespace) -> Result<Policy> {
        match self.gateway_name(atespace) {
            Some(name) => self.policy(resources.gateway(&name).await?.as_ref()),
            None => self.policy(None),
        }
    }

    /// The grants of the Tasks above, from the top, and then this one. A Task that is gone grants nothing.
    async fn with_ancestors(self, resources: &Resources) -> Result<Vec<Self>> {
        let mut grants = vec![self];
        while let Some(parent) = grants[0].parent {
            let task = resources.store.get(parent).await?;
            let grant = task.and_then(|task| Some(Self::of(&task.summary)?.of_run(task.id, &task.name)));
            grants.insert(0, grant.unwrap_or_default());
        }
        Ok(grants)
    }
}

/// The policy of the last of `grants`, to which each of the others must agree.
async fn policy(resources: &Resources, atespace: &Atespace, grants: &[Grant]) -> Result<Arc<Policy>> {
    let mut parent = None;
    for grant in grants {
        let present = match &grant.source {
            Some((id, _)) => {
                Some(resources.store.get(*id).await?.and_then(|run| Grant::of(&run.summary)).unwrap_or_default())
            }
            None => None,
        };
        let grant = present.as_ref().unwrap_or(grant);
        parent = Some(Arc::new(Policy { parent, ..grant.present_policy(resources, atespace).await? }));
    }
    Ok(parent.unwrap_or_default())
}

impl Networks {
    pub(crate) async fn listener_ports(&self, atespace: &Atespace, grant: &Grant) -> Result<Vec<u16>> {
        let Some(name) = grant.gateway_name(atespace) else { return Ok(Vec::new()) };
        let listeners = self.resources.gateway(&name).await?.into_iter().flat_map(|(gateway, _)| gateway.listeners);
        Ok(listeners.map(|listener| listener.port).collect())
    }

    /// Refuses a child whose rules allow more than its parent's do now.
    pub(crate) async fn check_within(&self, parent: &Record, child: &Profile) -> Result<()> {
        let atespace = &parent.name.atespace;
        let ours = Grant::of(&parent.summary).unwrap_or_default().present_policy(&self.resources, atespace).await?;
        let flags: Vec<Rule> = child.allow.iter().map(|rule| rule.parse()).collect::<Result<_, _>>()?;
        if let Some(rule) = ours.exceeded_by(&flags) {
            let why = "no rule of its parent allows all of it without conditions";
            return Err(Error::Denied(format!("spec.allow: a child cannot have {rule}, because {why}")));
        }
        let named = Grant { gateway: child.gateway.as_ref().map(|gateway| gateway.name.clone()), ..Grant::default() };
        let Some(name) = named.gateway_name(atespace) else { return Ok(()) };
        match self.resources.gateway(&name).await? {
            Some(found) if ours.exceeded_by(&named.policy(Some(&found))?.rules).is_none() => Ok(()),
            _ => Err(Error::Denied(format!("spec.gateway: {name} does not exist, or gives more than the parent has"))),
        }
    }

    /// Reloads the Gateways of all running sandboxes, after this server may have missed an edit.
    pub(crate) async fn refresh_all(&self) -> Result<()> {
        let names: BTreeSet<Name> = self.rules.0.lock().await.iter().map(|(name, _)| name.clone()).collect();
        let mut result = Ok(());
        for name in names {
            result = result.and(self.refresh(&name).await);
        }
        result
    }

    /// Brings running sandboxes up to date with a Gateway or a run that was applied or deleted. A sandbox whose rules cannot be
    /// read loses its network until they can, because the edit may have taken a host away.
    pub async fn refresh(&self, name: &Name) -> Result<()> {
        let live = self.rules.0.lock().await;
        let following: Vec<_> =
            live.iter().filter(|(source, _)| source == name).filter_map(|(_, rules)| rules.upgrade()).collect();
        let mut result = Ok(());
        for rules in following {
            let policy = policy(&self.resources, &name.atespace, &rules.grants).await;
            rules.policy.send_replace(policy.as_ref().cloned().unwrap_or_default());
            result = result.and(policy.map(drop));
        }
        result
    }
}

pub(super) struct Rules {
    grants: Vec<Grant>,
    policy: watch::Sender<Arc<Policy>>,
}

/// The live rules that depend on a Gateway or on a run's spec. The lock is held while those are read, so that no edit is missed.
#[derive(Default)]
pub(super) struct Live(Mutex<Vec<(Name, Weak<Rules>)>>);

impl Networks {
    pub(super) async fn follow_rules(&self, run: &Run, grant: Grant) -> Result<Arc<Rules>> {
        let (resources, atespace) = (&self.resources, &run.name.atespace);
        let grants = grant.of_run(run.id, &run.name).with_ancestors(resources).await?;
        let sources = grants.iter().filter_map(|grant| Some(grant.source.as_ref()?.1.clone()));
        let names: BTreeSet<Name> =
            grants.iter().filter_map(|grant| grant.gateway_name(atespace)).chain(sources).collect();
        let live = if names.is_empty() { None } else { Some(self.rules.0.lock().await) };
        let policy = watch::Sender::new(policy(resources, atespace, &grants).await?);
        let rules = Arc::new(Rules { policy, grants });
        if let Some(mut live) = live {
            live.retain(|(_, rules)| rules.strong_count() > 0);
            live.extend(names.into_iter().map(|name| (name, Arc::downgrade(&rules))));
        }
        Ok(rules)
    }
}

impl Rules {
    pub(super) fn subscribe(&self) -> watch::Receiver<Arc<Policy>> {
        self.policy.subscribe()
    }
}
