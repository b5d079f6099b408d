//! `ax resume`.

use anyhow::{Result, bail};
use ax_core::summary::Phase;

use crate::client::Client;
use crate::exit::Code;
use crate::reference::Many;
use crate::view::cause;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    runs: Many,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let selection = self.runs.explicit()?.of_runs()?;
        client.lend_variables().await?;
        super::act_on_each(client, &selection, async |run| {
            let resumed = client.resume(&run.pinned()).await?;
            let status = resumed.run()?.status;
            match status.phase {
                _ if resumed.last_seq > run.last_seq && run.run()?.status.phase != Phase::Running => {
                    Ok("resumed".into())
                }
                Phase::Suspended => bail!("{} still waits: {}", run.reference(), cause(status.reason, &status.message)),
                phase => Ok(format!("unchanged ({phase})")),
            }
        })
        .await
    }
}
