//! `ax cancel`.

use anyhow::Result;
use ax_core::event::Reason;

use crate::client::Client;
use crate::exit::Code;
use crate::reference::Many;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    runs: Many,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        super::act_on_each(client, &self.runs.explicit()?.of_runs()?, async |run| {
            let status = client.cancel(&run.pinned()).await?.run()?.status;
            Ok(match status.reason {
                Some(Reason::Cancelled) => "cancelled".into(),
                _ => format!("unchanged ({})", status.phase),
            })
        })
        .await
    }
}
