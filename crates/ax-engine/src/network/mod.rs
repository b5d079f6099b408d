//! Ties the gateway of a host to its run: the rules that it follows, and the log that it writes to.

mod hooks;
mod model;
mod replay;
mod rules;

use std::sync::Arc;

use ax_gateway::HostNetwork;
use ax_host::NetworkSpec;
use tokio::sync::OnceCell;

use self::hooks::RunHooks;
use self::replay::Replay;
pub(crate) use self::rules::Grant;
use crate::budget::Budgets;
use crate::error::{Error, Result, blocking};
use crate::identity::Identities;
use crate::models::Models;
use crate::resources::Resources;
use crate::run::Run;
use crate::settings::Settings;

pub struct Networks {
    settings: Arc<Settings>,
    resources: Arc<Resources>,
    identities: Arc<Identities>,
    models: Arc<Models>,
    budgets: Arc<Budgets>,
    /// Created for the first host that needs it, because creating it reads the machine's root certificates.
    outside: OnceCell<Arc<HostNetwork>>,
    rules: rules::Live,
}

impl Networks {
    pub(crate) fn new(identities: Arc<Identities>, models: Arc<Models>, budgets: Arc<Budgets>) -> Self {
        let (settings, resources) = (models.settings.clone(), models.resources.clone());
        Self { settings, resources, identities, models, budgets, outside: OnceCell::new(), rules: Default::default() }
    }

    /// The machine's own network, through which all gateways connect.
    pub(crate) async fn outside(&self) -> Result<Arc<HostNetwork>> {
        let settings = self.settings.clone();
        let make = move || {
            let egress = settings.config().egress.clone();
            // The nameserver in an untrusted ax.yaml could resolve an allowed name to a private address.
            if egress != Default::default() && !settings.home.confirmed {
                let fix = "run `ax daemon stop`, and name the file with --config";
                return Err(Error::Denied(format!(
                    "egress is set in an ax.yaml that was only found, not named; {fix}"
                )));
            }
            let port = settings.address.as_ref().and_then(|address| address.rsplit(':').next()?.parse().ok());
            let (nameserver, opened, server_ports) = (egress.nameserver, egress.private_networks, Vec::from_iter(port));
            let chosen = ax_gateway::Settings { nameserver, opened, server_ports, ..ax_gateway::Settings::of_host() };
            Ok::<_, Error>(Arc::new(HostNetwork::new(chosen)?))
        };
        self.outside.get_or_try_init(|| blocking(make)).await.cloned()
    }

    /// What the gateway of one of a run's hosts is started with.
    pub(crate) async fn for_host(&self, run: &Arc<Run>, grant: Grant) -> Result<NetworkSpec> {
        let (outside, replay) = (self.outside().await?, Arc::new(Replay::load(run).await?));
        let model = self.model_proxy(run, outside.clone(), replay.clone()).await?;
        let rules = self.follow_rules(run, grant).await?;
        let policy = rules.subscribe();
        let hooks = RunHooks::start(replay, rules, self.resources.clone(), self.identities.clone());
        Ok(NetworkSpec { outside, policy, hooks, model })
    }
}
