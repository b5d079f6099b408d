//! `ax cancel`.

use anyhow::Result;
use ax_core::event::Reason;
use ax_core::resource::Kind;

use crate::batch;
use crate::client::Client;
use crate::exit::Code;
use crate::reference::{Many, Selection};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    runs: Many,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let selection = self.runs.explicit()?.of_runs()?;
        // A batch would go on to start the attempts that have no Task yet.
        if let Selection::Matching { kind: Kind::Task, selector, .. } = &selection
            && !selector.contains(',')
            && let Some(batch) = batch::unfinished(client, selector).await?
        {
            client.cancel(&batch.pinned()).await?;
        }
        super::act_on_each(client, &selection, async |run| {
            let status = client.cancel(&run.pinned()).await?.run()?.status;
            Ok(match status.reason {
                Some(Reason::Cancelled) => "cancelled".into(),
                _ => format!("unchanged ({})", status.phase),
            })
        })
        .await
    }
}
