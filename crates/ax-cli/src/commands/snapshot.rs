//! `ax snapshot`.

use anyhow::Result;
use ax_core::resource::Kind;
use ax_proto::v1::NameSnapshotRequest;

use crate::client::{Client, Document};
use crate::exit::{Code, usage};
use crate::output::Structured;
use crate::profile;
use crate::reference::One;

#[derive(clap::Args)]
#[command(after_help = "The Snapshot outlives the run. `--snapshot NAME` starts any kind of run from it.")]
pub(super) struct Args {
    /// task/NAME, sandbox/NAME, conversation/ID, KIND NAME, or the bare name of a Task or a Sandbox
    #[arg(value_name = "REF", required = true)]
    run: Vec<String>,
    /// The Snapshot's name
    name: String,
    /// The files after this event [default: as they are now]
    #[arg(long, value_name = "SEQ", value_parser = clap::value_parser!(u64).range(1..))]
    at: Option<u64>,
    /// A label, or several with commas between them
    #[arg(short, long, value_name = "K=V", value_parser = profile::label, value_delimiter = ',')]
    label: Vec<(String, String)>,
    /// Print the Snapshot
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Structured>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        Kind::Snapshot.check_name(&self.name).map_err(usage)?;
        let run = One::parse_words(&self.run)?.get_run(client).await?;
        let request = NameSnapshotRequest {
            run: Some(run.pinned()),
            at: self.at.unwrap_or_default(),
            name: self.name,
            labels: self.label.into_iter().collect(),
        };
        let snapshot = client.call(async |ax| ax.name_snapshot(request.clone()).await).await?;
        super::report(&Document::try_from(snapshot)?, "created", self.output)
    }
}
