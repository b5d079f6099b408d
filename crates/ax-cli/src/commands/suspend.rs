//! `ax suspend`.

use anyhow::Result;
use ax_core::summary::Phase;

use crate::client::{Client, Document};
use crate::exit::Code;
use crate::reference::Many;

#[derive(clap::Args)]
#[command(after_help = "The command is stopped and its files are kept. `ax resume` starts it again on those files.")]
pub(super) struct Args {
    #[command(flatten)]
    tasks: Many,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        super::act_on_each(client, &self.tasks.explicit()?.of_runs()?, async |task| {
            let suspended = client.call(async |ax| ax.suspend(task.pinned()).await).await?;
            Ok(match Document::try_from(suspended)?.run()?.status.phase {
                Phase::Suspended => "suspended".into(),
                phase @ (Phase::Pending | Phase::Running) => format!("suspended, and woken again ({phase})"),
                phase => format!("unchanged ({phase})"),
            })
        })
        .await
    }
}
