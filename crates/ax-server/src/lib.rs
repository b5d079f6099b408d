//! Serves the engine: `ax.v1`, an adapter for each protocol of Google's AX, access control, and a cluster's coordination.
#![cfg(target_os = "linux")]
#![forbid(unsafe_code)]

mod api;
mod auth;
mod cluster;
mod connection;
mod error;
mod folder_lock;
mod lifetime;
mod listen;
mod logs;
mod migrate;
mod replies;
mod storage;
mod wire;

pub use ax_host::diagnose_runtimes;
pub use cluster::Membership;
pub use lifetime::Options;
pub use logs::Logging;
pub use migrate::{Migrated, migrate};

/// Serves until it is told to stop. The process must have no other thread yet.
pub fn serve(options: Options) -> anyhow::Result<()> {
    lifetime::prepare_process(options.on_demand)?;
    logs::start(options.logging);
    // An unoptimised build of the deepest drivers needs all of the usual 2 MiB.
    let runtime = tokio::runtime::Builder::new_multi_thread().thread_stack_size(8 << 20).enable_all().build()?;
    let result = runtime.block_on(lifetime::live(options));
    runtime.shutdown_background();
    result
}
