//! `ax pull`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::changes::Folder;
use crate::changes::pull::{self, Pull};
use crate::client::Client;
use crate::exit::{Code, usage};
use crate::reference::Reference;

#[derive(clap::Args)]
#[command(
    after_help = "Where you and the agent changed the same lines, your file stays as it is, FILE.ax-conflict gets \
    both sides, and the exit code is 1. The agent's commits become the branch ax/NAME."
)]
pub(super) struct Args {
    /// task/NAME, sandbox/NAME, conversation/ID, KIND NAME or a bare name; then, to pull only those, files and folders
    #[arg(value_name = "REF [PATH]", required_unless_present = "undo")]
    words: Vec<OsString>,
    /// Take back the last pull into the folder, and put back what it replaced or deleted
    #[arg(long, conflicts_with = "workspace")]
    undo: bool,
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
        if self.words.is_empty() {
            return pull::undo(folder, None).await;
        }
        let words: Vec<String> = self.words.iter().map(|word| word.to_string_lossy().into()).collect();
        let (run, rest) = Reference::parse_first(&words)?;
        let paths = self.words[words.len() - rest.len()..].iter().map(|path| pull::within(&folder.path, path.as_ref()));
        let (paths, workspace) = (&paths.collect::<Vec<_>>(), &self.workspace.unwrap_or_default());
        match (self.undo, paths.is_empty()) {
            (true, true) => pull::undo(folder, Some(&run)).await,
            (true, false) => Err(usage("--undo takes back a whole pull, so it takes no paths")),
            (false, _) => {
                let run = &run.get_run(client).await?.pinned();
                Pull { run, folder, workspace, named: self.dir.is_some(), paths }.perform(client).await
            }
        }
    }
}
