//! `ax extend`.

use anyhow::Result;
use ax_core::quantity::Span;

use crate::client::Client;
use crate::exit::Code;
use crate::output::Structured;
use crate::reference::One;
use crate::view::columns::cell;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    sandbox: One,
    /// The time from now after which it ends, such as 30m. It may be sooner than before
    #[arg(long, value_name = "DURATION")]
    ttl: Span,
    /// Print the Sandbox
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Structured>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let sandbox = self.sandbox.parse()?.get_sandbox(client).await?;
        let sandbox = client.extend(&sandbox.pinned(), &self.ttl).await?;
        let until = cell(sandbox.run()?.status.expires_at.map(|time| format!(" until {time:.0}")));
        super::report(&sandbox, &format!("extended{until}"), self.output)
    }
}
