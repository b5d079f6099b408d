//! Gives the command line the server and the sandbox checks.

use std::pin::Pin;

use anyhow::Result;
use ax_cli::{Backend, Finding, Migrated, ServeOptions};
use ax_config::Config;
use ax_config::home::Home;

pub(crate) struct Platform;

impl Backend for Platform {
    fn serve(&self, options: ServeOptions) -> Result<()> {
        let ServeOptions { home, on_demand, is_service, address, insecure, role, name, advertise, .. } = options;
        let logging = ax_server::Logging { json: options.log_json, level: options.log_level.parse()? };
        let membership = ax_server::Membership { role, name, address: options.cluster_address, advertise };
        ax_server::serve(ax_server::Options { home, on_demand, is_service, address, insecure, logging, membership })?;
        Ok(())
    }

    fn migrate<'a>(&self, from: &'a Home, to: &'a Home) -> Pin<Box<dyn Future<Output = Result<Migrated>> + 'a>> {
        Box::pin(async {
            let ax_server::Migrated { events, snapshots } = ax_server::migrate(from, to).await?;
            Ok(Migrated { events, snapshots })
        })
    }

    fn diagnose(&self, home: &Home, config: &Config) -> Vec<Finding> {
        let runtimes = ax_server::diagnose_runtimes(home, config);
        // Whether overlays work depends on the file system, so they are tried in the server's own folder.
        let checks = ax_sandbox::diagnose_in(&home.folder).into_iter().chain(runtimes);
        checks.map(|ax_sandbox::Check { name, ok, limited, detail }| Finding { name, ok, limited, detail }).collect()
    }
}
