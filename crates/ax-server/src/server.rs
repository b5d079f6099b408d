//! The parts of a server. There is one in a process, and it lives as long as the process does.

use std::path::PathBuf;
use std::sync::Arc;

use ax_agents::model::Models;
use ax_config::Config;
use ax_config::home::Home;
use ax_core::id::RunId;
use ax_sandbox::Launcher;
use ax_store::{Filter, Record, Store};
use futures::{Stream, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::budget::Reservations;
use crate::error::{Error, Result};
use crate::files::Files;
use crate::keys::Keys;
use crate::network::Networks;
use crate::resources::Resources;
use crate::run::{Feeds, Runs};
use crate::scheduler::Scheduler;

const PAGE: usize = 256;

pub(crate) type Server = crate::opaque::Opaque<Parts>;

pub(crate) struct Parts {
    pub(crate) home: Home,
    pub(crate) on_demand: bool,
    /// The TCP address, if there is one.
    pub(crate) address: Option<String>,
    pub(crate) gatekeeper: crate::auth::Gatekeeper,
    /// As it was last read without an error.
    pub(crate) config: Mutex<Arc<Config>>,
    /// What no sandbox may see, even below a mount.
    pub(crate) private_paths: Vec<PathBuf>,
    pub(crate) store: Box<dyn Store>,
    /// Set where the store is PostgreSQL.
    pub(crate) cluster: Option<crate::cluster::Cluster>,
    pub(crate) card: crate::cluster::Card,
    pub(crate) files: Files,
    pub(crate) launcher: Launcher,
    pub(crate) images: ax_image::Images,
    pub(crate) gauge: crate::sandbox::Gauge,
    pub(crate) models: Models,
    pub(crate) cards: crate::driver::Cards,
    pub(crate) census: crate::census::Census,
    pub(crate) telemetry: crate::telemetry::Telemetry,
    pub(crate) keys: Keys,
    pub(crate) identities: crate::identity::Identities,
    pub(crate) families: crate::children::Families,
    pub(crate) quota_locks: crate::quota::Locks,
    pub(crate) reservations: Reservations,
    pub(crate) networks: Networks,
    pub(crate) resources: Resources,
    pub(crate) steps: crate::prepare::Steps,
    pub(crate) runs: Runs,
    pub(crate) feeds: Feeds,
    pub(crate) scheduler: Scheduler,
    /// A run began to wait for a time.
    pub(crate) timer_set: Notify,
    pub(crate) drivers: TaskTracker,
    /// No new work starts, and commands are asked to end.
    pub(crate) draining: CancellationToken,
    /// Whatever still runs is cut off.
    pub(crate) stopping: CancellationToken,
}

impl Server {
    pub(crate) fn config(&self) -> Arc<Config> {
        self.config.lock().clone()
    }

    /// Where an agent that ax calls can call back.
    pub(crate) fn url(&self) -> Option<String> {
        let (address, config) = (self.address.as_ref()?.parse::<std::net::SocketAddr>().ok()?, self.config());
        config.url.clone().or(Some(match (&config.tls, address.port()) {
            (Some(_), port) if address.ip().is_loopback() || address.ip().is_unspecified() => {
                format!("https://localhost:{port}")
            }
            (Some(_), _) => format!("https://{address}"),
            (None, port) if address.ip().is_unspecified() => format!("127.0.0.1:{port}"),
            (None, _) => address.to_string(),
        }))
    }

    /// Reads ax.yaml again, so that an edit holds from the next turn on.
    pub(crate) fn reload_config(&self) -> Result<Arc<Config>> {
        let Some(path) = &self.home.config else { return Ok(self.config()) };
        let config = Arc::new(load_config(&self.home)?);
        let old = self.config();
        let fixed = [
            ("eventlog", config.log == old.log),
            ("snapshots", config.bucket == old.bucket),
            ("telemetry", config.otlp == old.otlp),
        ];
        if let Some((section, _)) = fixed.iter().find(|(_, is_same)| !is_same) {
            let path = path.display();
            return Err(Error::Conflict(format!(
                "the {section} in {path} changed while its server ran; run `ax daemon stop` first"
            )));
        }
        // Servers are restarted one by one for such an edit, and must take turns until then.
        if config.cluster != old.cluster {
            tracing::warn!("the cluster section in {} has changed, and holds from the next start", path.display());
        }
        *self.config.lock() = config.clone();
        Ok(config)
    }

    /// Every run that `filter` lets through, read a page at a time.
    pub(crate) fn records(&'static self, filter: Filter) -> impl Stream<Item = Result<Record>> + Send + Unpin {
        records(&*self.store, filter)
    }
}

/// A file that was only found may have come with a repository, so it cannot make calls look cheaper to a budget.
pub(crate) fn load_config(home: &Home) -> Result<Config> {
    let config = home.config.as_deref().map(Config::load).transpose();
    let config = config.map_err(|error| Error::Conflict(error.to_string()))?.unwrap_or_default();
    match config.models.repriced(ax_core::Timestamp::now()).filter(|_| !home.confirmed) {
        Some(model) => Err(Error::Conflict(format!(
            "an ax.yaml that was only found changes the prices of {model}; if you trust that file, run `ax daemon stop` \
             and pass --config ax.yaml"
        ))),
        None => Ok(config),
    }
}

pub(crate) fn records(store: &dyn Store, filter: Filter) -> impl Stream<Item = Result<Record>> + Send + Unpin {
    let pages = stream::try_unfold(Some(None), move |after: Option<Option<RunId>>| {
        let filter = filter.clone();
        async move {
            let Some(after) = after else { return Ok::<_, Error>(None) };
            let page = store.list(filter, after, PAGE).await?;
            let next = page.get(PAGE - 1).map(|last| Some(last.id));
            Ok(Some((stream::iter(page.into_iter().map(Ok)), next)))
        }
    });
    Box::pin(pages.try_flatten())
}
