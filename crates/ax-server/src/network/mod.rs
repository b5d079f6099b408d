//! The network of a sandbox that has rules: its gateway, and what ties that to the run.

mod model;
mod overseer;
mod replay;
mod rules;

use std::sync::Arc;
use std::time::Duration;

use ax_gateway::{ActivityMeter, BUNDLE_PATH, Gateway, HostNetwork, Listeners, ModelProxy, Settings};
use ax_sandbox::{Egress, Sandbox, Spec};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use self::overseer::Journal;
use self::replay::Replay;
use self::rules::Rules;
pub(crate) use self::rules::{Grant, check_within, refresh, refresh_all};
use crate::error::{Error, Result, blocking};
use crate::run::Run;
use crate::server::Server;

/// How long what a command sent just before its end gets to leave.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// How often repeated decisions are logged.
const TALLY_PERIOD: Duration = Duration::from_secs(60);

/// What the gateways of a server share.
#[derive(Default)]
pub(crate) struct Networks {
    /// Made for the first sandbox that needs it, since that reads the host's roots.
    outside: OnceCell<Arc<HostNetwork>>,
    rules: rules::Live,
}

pub(crate) struct Network {
    gateway: Mutex<Option<Gateway>>,
    pub(crate) meter: Arc<ActivityMeter>,
    journal: Arc<Journal>,
    model: Option<Arc<ModelProxy>>,
    _rules: Arc<Rules>,
    _tallying: AbortOnDropHandle<()>,
}

pub(crate) async fn outside(server: &'static Server) -> Result<Arc<HostNetwork>> {
    let make = move || {
        let egress = server.config().egress.clone();
        // Its nameserver could lead an allowed name to a private address.
        if egress != Default::default() && !server.home.confirmed {
            let fix = "run `ax daemon stop`, and name the file with --config";
            return Err(Error::Denied(format!("egress is set in an ax.yaml that was only found, not named; {fix}")));
        }
        let port = server.address.as_ref().and_then(|address| address.rsplit(':').next()?.parse().ok());
        let (nameserver, opened, server_ports) = (egress.nameserver, egress.private_networks, Vec::from_iter(port));
        Ok::<_, Error>(Arc::new(HostNetwork::new(Settings {
            nameserver,
            opened,
            server_ports,
            ..Settings::of_host()
        })?))
    };
    server.networks.outside.get_or_try_init(|| blocking(make)).await.cloned()
}

impl Network {
    /// Readies a sandbox for a gateway, and returns the variables for its commands.
    pub(crate) async fn prepare(server: &'static Server, spec: &mut Spec) -> Result<Vec<(String, String)>> {
        (spec.network, spec.authorities) = (true, Some(BUNDLE_PATH.into()));
        spec.files.push((BUNDLE_PATH.into(), outside(server).await?.bundle().into()));
        Ok(ax_gateway::variables(ax_sandbox::PROXY, &spec.hostname))
    }

    pub(crate) async fn start(run: &Run, grant: Grant, sandbox: &mut Sandbox) -> Result<Self> {
        let Egress { proxy, dns, redirected } =
            sandbox.take_egress().ok_or_else(|| Error::Internal("the sandbox has no sockets for a gateway".into()))?;
        let run = &run.server.runs.open(run.server, run.id, &run.name);
        let replay = Arc::new(Replay::load(run).await?);
        let model = model::proxy(run, outside(run.server).await?, replay.clone()).await?;
        let (rules, journal) = (Rules::follow(run, grant).await?, Arc::new(Journal::new(replay)));
        let listeners = Listeners { proxy, dns, redirected };
        let gateway = Gateway::start(outside(run.server).await?, listeners, rules.subscribe(), journal.clone())?;
        model.iter().for_each(|model| gateway.serve_model(model.clone()));
        let tallied = journal.clone();
        let tallying = tokio::spawn(async move {
            loop {
                sleep(TALLY_PERIOD).await;
                // A log that cannot be written is the driver's to deal with.
                let _ = tallied.log_repeats().await;
            }
        });
        Ok(Self {
            meter: gateway.meter(),
            gateway: Some(gateway).into(),
            journal,
            model,
            _rules: rules,
            _tallying: AbortOnDropHandle::new(tallying),
        })
    }

    pub(crate) fn model_variables(&self) -> Vec<(String, String)> {
        self.model.iter().flat_map(|model| model.variables()).collect()
    }

    /// Logs the counts so far, after which the next connection is logged before it is dialled.
    pub(crate) async fn log_repeats(&self) -> Result<()> {
        self.journal.log_repeats().await
    }

    /// For a sandbox whose processes have ended. Nothing is logged after this.
    pub(crate) async fn close(&self) -> Result<()> {
        let patience = Instant::now() + LAST_WORDS;
        let is_busy = || self.gateway.lock().as_ref().is_some_and(|gateway| gateway.activity().open_connections > 0);
        while is_busy() && Instant::now() < patience {
            sleep(Duration::from_millis(2)).await;
        }
        self.gateway.lock().take();
        if let Some(model) = &self.model {
            model.close().await;
        }
        self.journal.close().await
    }
}
