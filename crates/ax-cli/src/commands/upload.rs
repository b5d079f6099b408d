//! `ax upload`, for SDKs: sends files, which the server keeps until standard input ends.
//!
//! For a folder it prints three lines: the id of its snapshot, the folder's key, and what was withheld. For `--copy` it
//! prints one line, the `spec.copies` in JSON.

use std::path::PathBuf;

use anyhow::Result;
use ax_core::spec::HostCopy;

use crate::changes::{Folder, listed};
use crate::client::Client;
use crate::exit::{self, Code};
use crate::output::say;
use crate::profile::{SandboxFlags, parse_copy};
use crate::upload::{Consent, upload};

#[derive(clap::Args)]
pub(super) struct Args {
    #[arg(required_unless_present = "copy", conflicts_with = "copy")]
    dir: Option<PathBuf>,
    #[arg(long, value_name = "SRC[:DEST]", value_parser = parse_copy)]
    copy: Vec<HostCopy>,
    #[command(flatten)]
    consent: Consent,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let Some(dir) = self.dir else {
            let held = SandboxFlags::of_copies(self.copy, self.consent).send(client, None).await?;
            say!("{}", serde_json::to_string(&held.profile.copies)?)?;
            return end_of_input().await;
        };
        let folder = Folder::open(&dir)?;
        let held = upload(client, client.atespace(), &folder.path, false, self.consent).await?;
        say!("{}\n{}\n{}", held.snapshot, folder.key, listed(held.withheld.iter().map(PathBuf::as_path)))?;
        end_of_input().await
    }
}

async fn end_of_input() -> Result<Code> {
    tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await?;
    Ok(exit::DONE)
}
