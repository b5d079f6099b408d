//! What `ax serve`, `ax migrate` and `ax doctor` need of the server. The binary supplies it, so that this crate does not
//! depend on the server.

use anyhow::Result;
use ax_config::Config;
use ax_config::home::Home;
use ax_core::worker::Role;
use futures::future::LocalBoxFuture;

/// The binary implements this with the server on Linux, and with refusals on any other system.
pub trait Backend {
    /// Runs a server until it is told to stop.
    fn serve(&self, options: ServeOptions) -> Result<()>;

    /// Copies the data of one server into the stores of another.
    fn migrate<'a>(&self, from: &'a Home, to: &'a Home) -> LocalBoxFuture<'a, Result<Migrated>>;

    /// Checks that this machine can run sandboxes, under each runtime in `config`.
    fn diagnose(&self, home: &Home, config: &Config) -> Vec<Finding>;
}

/// The flags of `ax serve`, whose help describes them.
pub struct ServeOptions {
    pub home: Home,
    pub on_demand: bool,
    pub is_service: bool,
    pub address: Option<String>,
    pub insecure: bool,
    pub log_json: bool,
    pub log_level: String,
    pub role: Option<Role>,
    pub name: Option<String>,
    pub cluster_address: Option<String>,
    pub advertise: Option<String>,
}

/// How much `ax migrate` copied.
pub struct Migrated {
    /// `None` if the log did not have to move.
    pub events: Option<u64>,
    pub snapshots: usize,
}

/// The result of one check of `ax doctor`.
#[derive(serde::Serialize)]
pub struct Finding {
    pub name: String,
    pub ok: bool,
    /// It is no failure, but something is missing.
    pub limited: bool,
    pub detail: String,
}
