//! `ax pull`.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::changes::Folder;
use crate::changes::pull::Pull;
use crate::client::Client;
use crate::exit::Code;
use crate::reference::One;

#[derive(clap::Args)]
#[command(
    after_help = "Where you and the agent changed the same lines, your file stays as it is, FILE.ax-conflict gets \
    both sides, and the exit code is 1. The agent's commits become the branch ax/NAME."
)]
pub(super) struct Args {
    #[command(flatten)]
    run: One,
    /// The folder to merge into [default: the current one]
    #[arg(long, value_name = "PATH")]
    dir: Option<PathBuf>,
    /// The workspace or a folder in one, by its path in the sandbox [default: the one in which commands start]
    #[arg(long, value_name = "PATH")]
    workspace: Option<String>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let folder = &Folder::open(self.dir.as_deref().unwrap_or(Path::new(".")))?;
        let run = &self.run.parse()?.get_run(client).await?.pinned();
        Pull { run, folder, workspace: &self.workspace.unwrap_or_default(), named: self.dir.is_some() }
            .perform(client)
            .await
    }
}
