//! `ax rewind`.

use anyhow::Result;
use serde_json::json;

use crate::client::Client;
use crate::exit::{self, Code};
use crate::output::{Structured, say};
use crate::reference::One;

#[derive(clap::Args)]
#[command(
    after_help = "The log keeps what came between, so a later rewind can bring that back. `ax events` lists the seqs."
)]
pub(super) struct Args {
    #[command(flatten)]
    sandbox: One,
    /// The event whose files to put back
    #[arg(long, value_name = "SEQ", value_parser = clap::value_parser!(u64).range(1..))]
    to: u64,
    /// Print `to`, and the `seq` of the rewind's own event
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Structured>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let sandbox = self.sandbox.parse()?.get_sandbox(client).await?;
        let seq = client.rewind(&sandbox.pinned(), self.to).await?;
        match self.output {
            Some(form) => form.print(&json!({"seq": seq, "to": self.to}))?,
            None => say!("{} rewound to {}", sandbox.title(), self.to)?,
        }
        Ok(exit::DONE)
    }
}
