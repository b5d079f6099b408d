//! `ax diff`.

use std::path::Path;

use anyhow::Result;
use ax_api::v1::DiffRequest;
use serde_json::json;

use crate::changes::{Folder, diff};
use crate::client::Client;
use crate::exit::{self, Code, usage};
use crate::output::Structured;
use crate::reference::Reference;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ax diff task/fix | git apply        what the run changed
  ax diff task/fix --at 12            what it had changed by event 12
  ax diff task/fix --at 12 --at now   what it changed after that
  ax diff task/a task/b               from one run's files to the other's")]
pub(super) struct Args {
    /// One run, or two to compare: task/NAME, conversation/ID, KIND NAME or a Task's bare name
    #[arg(value_name = "REF", required = true)]
    words: Vec<String>,
    /// The files after this event, or "now". Given twice: the old side, then the new
    #[arg(long, value_name = "SEQ", value_parser = parse_seq)]
    at: Vec<u64>,
    /// Only what has not yet been pulled into the current folder
    #[arg(long, conflicts_with = "at")]
    unpulled: bool,
    /// The workspace, by its path in the sandbox [default: the one in which commands start]
    #[arg(long, value_name = "PATH")]
    workspace: Option<String>,
    /// List the files that changed, in place of the patch
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Structured>,
}

/// Zero stands for now.
fn parse_seq(text: &str) -> Result<u64, &'static str> {
    if text == "now" {
        Ok(0)
    } else {
        text.parse().ok().filter(|seq| *seq > 0).ok_or("give a seq, which counts from 1, or \"now\"")
    }
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let references = Reference::parse_all(&self.words)?;
        let (from_at, at) = match self.at[..] {
            [] => (0, 0),
            [both] => (both, both),
            [old, new] => (old, new),
            _ => return Err(usage("give --at once, or twice for the old side and the new")),
        };
        let (from, run) = match &references[..] {
            [run] => ((self.at.len() == 2).then_some(run), run),
            [_, _] if self.unpulled => return Err(usage("--unpulled is for one run")),
            [from, run] => (Some(from), run),
            _ => return Err(usage("name one run, or two to compare")),
        };
        let from = match from {
            Some(from) => Some(from.get_run(client).await?.pinned()),
            None => None,
        };
        let request = DiffRequest {
            run: Some(run.get_run(client).await?.pinned()),
            at,
            from,
            from_at,
            workspace: self.workspace.unwrap_or_default(),
            folder: if self.unpulled { Folder::open(Path::new("."))?.key } else { String::new() },
            names_only: false,
        };
        match self.output {
            None => diff::print(client, request).await?,
            Some(format) => {
                let changes = diff::list(client, request).await?;
                let items = changes
                    .iter()
                    .map(|change| json!({"path": change.path.to_string_lossy(), "change": diff::verb(change)}));
                format.print(&json!({"items": items.collect::<Vec<_>>()}))?;
            }
        }
        Ok(exit::DONE)
    }
}
