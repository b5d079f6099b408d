//! `ax export`.

use anyhow::Result;
use ax_proto::v1::ExportRequest;

use crate::client::Client;
use crate::exit::{self, Code};
use crate::output;
use crate::reference::One;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    run: One,
    /// Include the run's files, at every event
    #[arg(long)]
    files: bool,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let run = self.run.parse()?.get_run(client).await?;
        let request = ExportRequest { run: Some(run.pinned()), files: self.files };
        let mut pieces = client.call(async |ax| ax.export(request.clone()).await).await?;
        while let Some(piece) = pieces.message().await? {
            output::stdout(piece.data)?;
        }
        Ok(exit::DONE)
    }
}
