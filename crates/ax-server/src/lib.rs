//! Drives runs and serves the APIs. The decisions are ax-core's; this crate performs them.
#![cfg(target_os = "linux")]
#![forbid(unsafe_code)]

mod agents;
mod api;
mod auth;
mod budget;
mod caller;
mod census;
mod changes;
mod children;
mod cluster;
mod copies;
mod driver;
mod error;
mod files;
mod identity;
mod ingress;
mod keys;
mod lifetime;
mod listen;
mod live_files;
mod mcp;
mod metadata;
mod migrate;
mod network;
mod opaque;
mod output;
mod prepare;
mod quota;
mod requests;
mod resources;
mod retention;
mod run;
mod sandbox;
mod scheduler;
mod server;
mod skills;
mod storage;
mod task_model;
mod telemetry;
mod timers;
mod transfer;
mod workspaces;

use ax_config::home::Home;
pub use cluster::Membership;
pub use migrate::{Migrated, migrate};
pub use sandbox::diagnose_runtimes;
pub use telemetry::logs::Logging;

pub struct Options {
    pub home: Home,
    /// A command started this server: it opens no port, and leaves when there is nothing to do.
    pub on_demand: bool,
    /// Takes the place of `server.address`.
    pub address: Option<String>,
    pub logging: Logging,
    /// Allows an address beyond loopback without authentication or TLS.
    pub insecure: bool,
    pub membership: Membership,
}

/// Serves until it is told to stop. The process must have no other thread yet.
pub fn serve(options: Options) -> anyhow::Result<()> {
    lifetime::prepare_process(options.on_demand)?;
    telemetry::logs::start(options.logging);
    // An unoptimised build of the deepest drivers needs all of the usual 2 MiB.
    let runtime = tokio::runtime::Builder::new_multi_thread().thread_stack_size(8 << 20).enable_all().build()?;
    let result = runtime.block_on(lifetime::live(options));
    runtime.shutdown_background();
    result
}
