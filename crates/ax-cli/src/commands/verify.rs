//! `ax verify`.

use anyhow::Result;
use ax_proto::v1::VerifyBatchRequest;

use crate::batch::{self, VerifierFlags, upload_for_regrading};
use crate::client::{Client, Document};
use crate::exit::{Code, usage};
use crate::reference::Reference;

#[derive(clap::Args)]
#[command(
    after_help = "Without --verify-copy, the batch's earlier copies are used again. Exits 0 if every attempt has \
                        a score, 1 if one has none, and 125 where ax itself failed."
)]
pub(super) struct Args {
    /// The batch's name
    batch: String,
    #[command(flatten)]
    verifier: VerifierFlags,
    /// How many verifiers run at once [default: as in the batch]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    parallel: Option<u32>,
    /// Print the batch's name and leave it running
    #[arg(short, long)]
    detach: bool,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let verifier = self.verifier.request().ok_or_else(|| usage("give the verifier's command with --verify"))?;
        let run = Reference::parse(&self.batch)?.get_run(client).await?.pinned();
        let (cases, uploads) = upload_for_regrading(client, &run, &self.verifier).await?;
        let parallel = self.parallel.unwrap_or(0);
        let request = VerifyBatchRequest { run: Some(run), verifier: Some(verifier), cases, parallel };
        let start = async move {
            let started = client.call(async |ax| ax.verify_batch(request.clone()).await).await;
            drop(uploads);
            Document::try_from(started?)
        };
        batch::start_and_follow(client, start, self.detach).await
    }
}
