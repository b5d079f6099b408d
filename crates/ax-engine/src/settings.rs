//! What the operator has set for this server: ax.yaml, its home folder and its address.

use std::path::PathBuf;
use std::sync::Arc;

use ax_config::home::Home;
use ax_config::{Config, Quotas, notify_url_variable};
use parking_lot::Mutex;

use crate::error::{Error, Result};

pub struct Settings {
    pub home: Home,
    /// A command started this server, so it has no port, and leaves when there is nothing to do.
    pub on_demand: bool,
    /// The TCP address, if there is one.
    pub address: Option<String>,
    /// Paths that no sandbox may see, even below a mount.
    pub(crate) private_paths: Vec<PathBuf>,
    /// The last configuration that was read without an error.
    config: Mutex<Arc<Config>>,
    tenancy: Mutex<Arc<Tenancy>>,
}

/// The part of ax.yaml that takes effect as soon as it is edited. The server's watcher of the file sets it.
#[derive(Default)]
pub struct Tenancy {
    /// Callers authenticate, so atespaces belong to different tenants.
    pub has_auth: bool,
    pub quotas: Quotas,
}

impl Settings {
    pub fn new(home: Home, config: Config, on_demand: bool, address: Option<String>) -> Self {
        let private_paths = home.private_paths(&config).into_iter().filter(|path| path.is_dir()).collect();
        let tenancy = Arc::new(Tenancy { has_auth: config.auth.is_some(), quotas: config.quotas.clone() }).into();
        Self { home, on_demand, address, private_paths, config: Arc::new(config).into(), tenancy }
    }

    pub(crate) fn tenancy(&self) -> Arc<Tenancy> {
        self.tenancy.lock().clone()
    }

    pub fn set_tenancy(&self, tenancy: Tenancy) {
        *self.tenancy.lock() = Arc::new(tenancy);
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.lock().clone()
    }

    /// The webhook for runs that have none of their own.
    pub(crate) fn default_hook(&self) -> Option<String> {
        let config = self.reload_config().unwrap_or_else(|_| self.config());
        config.notify_url.clone().or_else(|| notify_url_variable().ok().flatten())
    }

    /// Returns the address at which a remote agent can reach this server, or None if there is no port.
    pub fn url(&self) -> Option<String> {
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

    /// Reads ax.yaml again, so that an edit takes effect from the next turn.
    pub fn reload_config(&self) -> Result<Arc<Config>> {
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
        // This is only a warning, because servers restart one by one for such an edit, and must keep serving until
        // then.
        if config.cluster != old.cluster {
            tracing::warn!("the cluster section in {} has changed, and holds from the next start", path.display());
        }
        *self.config.lock() = config.clone();
        Ok(config)
    }
}

/// Loads ax.yaml. A file that was found, not named, may have come with a repository, so it may not change prices,
/// what a well-known image holds, or who hears of runs.
pub fn load_config(home: &Home) -> Result<Config> {
    let config = home.config.as_deref().map(Config::load).transpose();
    let mut config = config.map_err(|error| Error::Conflict(error.to_string()))?.unwrap_or_default();
    if let Some(size) = std::env::var("AX_HOME_SIZE").ok().filter(|size| !size.is_empty()) {
        let size = size.parse().map_err(|error| Error::Conflict(format!("AX_HOME_SIZE: {error}")))?;
        config.fit_into(&size).map_err(Error::Conflict)?;
    }
    if !config.sandbox.registry_mirrors.is_empty() && !home.confirmed {
        return Err(Error::Conflict(
            "an ax.yaml that was only found sets sandbox.registry_mirrors; if you trust that file, run `ax daemon stop` \
             and pass --config ax.yaml"
                .into(),
        ));
    }
    notify_url_variable().map_err(Error::Conflict)?;
    if config.notify_url.is_some() && !home.confirmed {
        return Err(Error::Conflict(
            "an ax.yaml that was only found sets notify.url; if you trust that file, run `ax daemon stop` and pass \
             --config ax.yaml"
                .into(),
        ));
    }
    match config.models.repriced(crate::clock::now()).filter(|_| !home.confirmed) {
        Some(model) => Err(Error::Conflict(format!(
            "an ax.yaml that was only found changes the prices of {model}; if you trust that file, run `ax daemon stop` \
             and pass --config ax.yaml"
        ))),
        None => Ok(config),
    }
}
