//! `ax migrate`.

use std::path::PathBuf;

use anyhow::Result;
use ax_config::home::Home;

use crate::backend::{Backend, Migrated};
use crate::client::{Globals, local};
use crate::exit::{self, Code, usage};
use crate::output::say;
use crate::text;

#[derive(clap::Args)]
#[command(after_help = "Copies what the local server has, which --config chooses. That stays as it is.")]
pub(super) struct Args {
    /// The ax.yaml that sets eventlog.postgres and snapshots.s3
    #[arg(long, value_name = "FILE")]
    to: PathBuf,
}

impl Args {
    pub(super) async fn execute(self, globals: &Globals, backend: &dyn Backend) -> Result<Code> {
        if globals.server.is_some() || globals.atespace.is_some() {
            return Err(usage(
                "this moves all of the local server's data, so it takes neither --server nor --atespace",
            ));
        }
        let (from, to) = (globals.home()?, Home::open(Some(&self.to))?);
        if let Some(server) = local::say_hello(&from, None).await? {
            anyhow::bail!("the server still runs (pid {}); stop it with `ax daemon stop`", server.hello.pid);
        }
        let Migrated { events, snapshots } = backend.migrate(&from, &to).await?;
        let events = events.map_or(String::new(), |events| format!("{events} events and "));
        let file = text::word(&self.to.display().to_string());
        say!("Copied {events}{snapshots} snapshots. Go on with `ax serve --config {file}`.")?;
        Ok(exit::DONE)
    }
}
