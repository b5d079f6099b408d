//! `ax delete`.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use ax_config::manifest;
use ax_core::id::Atespace;
use ax_proto::v1::Ref;
use futures::{StreamExt, stream};

use crate::client::{CONCURRENT_CALLS, Client};
use crate::exit::Code;
use crate::reference::Many;
use crate::status::is_missing;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    targets: Many,
    /// What these manifests describe: a file, a folder of them, or - for standard input
    #[arg(short, long, visible_alias = "filename", value_name = "FILE", conflicts_with = "Many")]
    file: Vec<PathBuf>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client, atespace: Option<&Atespace>) -> Result<Code> {
        let selected = if self.file.is_empty() {
            let mut selected = Vec::new();
            for selection in self.targets.explicit_kinds()? {
                selected.extend(selection.each(client).await?);
            }
            selected
        } else {
            let loaded =
                manifest::load(super::apply::sources(&self.file)?, atespace).map_err(|all| anyhow!("{all}"))?;
            let names = loaded
                .batches
                .iter()
                .map(|one| one.name())
                .chain(loaded.manifests.iter().map(|one| one.manifest.name()));
            let named = names.map(async |name| client.get(&Ref::from(&name)).await);
            stream::iter(named).buffered(CONCURRENT_CALLS).collect().await
        };
        super::act_on(selected, async |target| {
            match client.call(async |ax| ax.delete(target.pinned()).await).await {
                // NotFound is a success here. The target was just fetched, so it was deleted with its parent or by a
                // request whose answer was lost.
                Err(error) if !is_missing(&error) => Err(error),
                _ => Ok("deleted".into()),
            }
        })
        .await
    }
}
