//! `ax upload`, for SDKs: prints the id of a folder's snapshot, which the server keeps until standard input ends, and
//! on a second line the folder's key.

use std::path::PathBuf;

use anyhow::Result;

use crate::changes::Folder;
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
        let folder = Folder::open(&self.dir)?;
        let held = upload(client, Some(&folder.path)).await?;
        say!("{}\n{}", held.snapshot, folder.key)?;
        tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await?;
        Ok(exit::DONE)
    }
}
