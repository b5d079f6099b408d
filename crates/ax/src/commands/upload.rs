//! `ax upload`, for SDKs: prints the id of a folder's snapshot, which the server keeps until standard input ends.

use std::path::PathBuf;

use anyhow::Result;

use crate::client::Client;
use crate::exit::{self, Code};
use crate::output::say;
use crate::upload::upload;

#[derive(clap::Args)]
pub(super) struct Args {
    dir: PathBuf,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let held = upload(client, Some(&self.dir.canonicalize()?)).await?;
        say!("{}", held.snapshot)?;
        tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await?;
        Ok(exit::DONE)
    }
}
