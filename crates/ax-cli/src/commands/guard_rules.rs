//! `ax guard-rules`, for SDKs: keeps an ignore file that a program has read from a run from widening what a folder sends.

use anyhow::Result;

use crate::changes::withheld;
use crate::client::Client;
use crate::exit::{self, Code};

#[derive(clap::Args)]
pub(super) struct Args {}

impl Args {
    pub(super) async fn execute(self, _: &Client) -> Result<Code> {
        withheld::guard_all()?;
        Ok(exit::DONE)
    }
}
