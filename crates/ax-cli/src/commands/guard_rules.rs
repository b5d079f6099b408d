//! `ax guard-rules`, for SDKs: keeps the ignore files that a run has changed from widening what its folder sends.

use anyhow::Result;

use crate::changes::diff;
use crate::client::Client;
use crate::exit::{self, Code};
use crate::reference::Reference;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The run, as KIND/NAME
    run: String,
    /// Its files after this event. Zero means now
    #[arg(long, default_value_t = 0)]
    at: u64,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        diff::guard_origin(client, &Reference::parse(&self.run)?.to_ref(client), self.at).await?;
        Ok(exit::DONE)
    }
}
