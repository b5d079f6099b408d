//! `ax export`.

mod atif;

use std::path::PathBuf;

use anyhow::Result;
use ax_core::export::Header;
use ax_proto::v1::ExportRequest;

use crate::client::Client;
use crate::exit::{self, Code, usage};
use crate::output::{self, note};
use crate::reference::One;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Format {
    /// The whole log, which `ax import` reads
    #[default]
    Log,
    /// The agent's messages, tool calls, usage and score in ATIF: one line, or one for each attempt of a batch
    Atif,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ax export task/fix --files > fix.ndjson       for `ax import`
  ax export task/fix --format atif > fix.json   the agent's trajectory
  ax export eval --format atif --to out         out/TASK.json for each attempt of a batch")]
pub(super) struct Args {
    #[command(flatten)]
    run: One,
    /// Include the run's files, at every step that still has them
    #[arg(long)]
    files: bool,
    /// What to write
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// With --format atif: write NAME.json for each trajectory into this folder
    #[arg(long, value_name = "FOLDER")]
    to: Option<PathBuf>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        match self.format {
            Format::Log if self.to.is_some() => return Err(usage("--to goes with --format atif; redirect the output")),
            Format::Atif if self.files => {
                return Err(usage("a trajectory has no files; drop --files or --format atif"));
            }
            _ => {}
        }
        let run = self.run.parse()?.get_run(client).await?;
        if self.format == Format::Atif {
            return atif::export(client, &run, self.to.as_deref()).await;
        }
        let request = ExportRequest { run: Some(run.pinned()), files: self.files };
        let mut pieces = client.call(async |ax| ax.export(request.clone()).await).await?;
        let mut is_first = true;
        while let Some(piece) = pieces.message().await? {
            if std::mem::take(&mut is_first)
                && let Ok(Header { thinned_steps: steps @ 1.., .. }) = serde_json::from_slice(&piece.data)
            {
                note!(
                    "The history of {} was thinned, so the files of {steps} of its steps are left out.",
                    run.reference()
                );
            }
            output::stdout(piece.data)?;
        }
        Ok(exit::DONE)
    }
}
