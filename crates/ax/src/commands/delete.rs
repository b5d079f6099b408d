//! `ax delete`.

use anyhow::Result;

use crate::client::{Client, is_missing};
use crate::exit::Code;
use crate::reference::Many;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    targets: Many,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        super::act_on_each(client, &self.targets.explicit()?, async |target| {
            match client.call(async |ax| ax.delete(target.pinned()).await).await {
                // It was there a moment ago, so it went with its parent or with a request whose answer was lost.
                Err(error) if !is_missing(&error) => Err(error),
                _ => Ok("deleted".into()),
            }
        })
        .await
    }
}
