//! `ax upload`, for SDKs: prints the id of a folder's snapshot, which the server keeps until standard input ends, and
//! on two more lines the folder's key and what was withheld.

use std::path::PathBuf;

use anyhow::Result;

use crate::changes::{Folder, listed};
use crate::client::Client;
use crate::exit::{self, Code};
use crate::output::say;
use crate::upload::{Consent, upload};

#[derive(clap::Args)]
pub(super) struct Args {
    dir: PathBuf,
    #[command(flatten)]
    consent: Consent,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let folder = Folder::open(&self.dir)?;
        let held = upload(client, client.atespace(), &folder.path, false, self.consent).await?;
        say!("{}\n{}\n{}", held.snapshot, folder.key, listed(held.withheld.iter().map(PathBuf::as_path)))?;
        tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await?;
        Ok(exit::DONE)
    }
}
