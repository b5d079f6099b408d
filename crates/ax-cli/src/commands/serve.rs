//! `ax serve`.

use anyhow::{Result, bail};
use ax_config::home::Home;
use ax_core::worker::Role;

use crate::backend::{Backend, ServeOptions};
use crate::client::{Globals, local};
use crate::exit::{self, Code, usage};
use crate::output::note;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The TCP address to listen on, such as :8494 [default: server.address in ax.yaml]
    #[arg(long, value_name = "ADDRESS")]
    addr: Option<String>,
    /// Without authentication, admit every user and machine; without TLS, listen beyond loopback anyway
    #[arg(long)]
    insecure: bool,
    /// The form of the server's own log, on standard error
    #[arg(long, env = "AX_LOG_FORMAT", value_name = "FORMAT", value_parser = ["text", "json"], default_value = "text")]
    log_format: String,
    /// The least that is logged; `debug` adds every run's start and end
    #[arg(long, env = "AX_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    #[arg(value_parser = ["error", "warn", "info", "debug"])]
    log_level: String,
    /// What this server does in its cluster [default: cluster.role in ax.yaml, or both]
    #[arg(long, env = "AX_ROLE", value_name = "ROLE", value_parser = Role::ALL.map(|(name, _)| name))]
    role: Option<String>,
    /// Its name in `ax get workers` [default: the host's name]
    #[arg(long, env = "AX_WORKER_NAME", value_name = "NAME")]
    name: Option<String>,
    /// Where it listens for other servers [default: cluster.address in ax.yaml, or :8495]
    #[arg(long, value_name = "ADDRESS")]
    cluster_addr: Option<String>,
    /// How other servers reach it, as HOST or HOST:PORT [default: where it listens, or the host's name]
    #[arg(long, env = "AX_ADVERTISE", value_name = "ADDRESS")]
    advertise: Option<String>,
    /// How another command starts the local server
    #[arg(long, hide = true, conflicts_with = "addr")]
    on_demand: bool,
    /// How the unit of `ax daemon install` starts the local server
    #[arg(long, hide = true, conflicts_with = "on_demand")]
    service: bool,
}

impl Args {
    pub(super) fn execute(self, globals: &Globals, backend: &dyn Backend) -> Result<Code> {
        if globals.server.is_some() || globals.context.is_some() || globals.atespace.is_some() {
            return Err(usage(
                "--server, --context and --atespace are for clients; a server's address is set with --addr",
            ));
        }
        let home = globals.home()?;
        if !self.on_demand {
            // The file is checked first, so that a working server is not stopped for one that cannot start.
            local::config(&home)?;
            super::block_on(take_over(&home))?;
        }
        let role = Role::ALL.into_iter().find(|(name, _)| Some(*name) == self.role.as_deref()).map(|(_, role)| role);
        backend.serve(ServeOptions {
            home,
            on_demand: self.on_demand,
            is_service: self.service,
            address: self.addr,
            insecure: self.insecure,
            log_json: self.log_format == "json",
            log_level: self.log_level,
            role,
            name: self.name,
            cluster_address: self.cluster_addr,
            advertise: self.advertise,
        })?;
        Ok(exit::DONE)
    }
}

async fn take_over(home: &Home) -> Result<()> {
    match local::say_hello(home, None).await? {
        None => Ok(()),
        Some(server) if server.hello.on_demand => {
            note!("Taking over from the server that was started on demand (pid {}).", server.hello.pid);
            server.stop(home).await
        }
        Some(server) => bail!(
            "a server already runs for {} (pid {}): stop it with `ax daemon stop`, or set another AX_HOME",
            home.folder.display(),
            server.hello.pid
        ),
    }
}
