//! `ax gc`.

use anyhow::Result;
use ax_core::quantity::Span;
use ax_proto::v1::CollectRequest;
use indicatif::HumanBytes;
use serde_json::json;

use crate::client::Client;
use crate::exit::{self, Code};
use crate::output::{Structured, note, say};
use crate::text;

#[derive(clap::Args)]
#[command(after_help = "Prints each run that it archives. `ax import` brings one back. What a fork needs stays.")]
pub(super) struct Args {
    /// Archive and delete the runs that ended this long ago, such as 30d [default: retention.max_age, or else none]
    #[arg(long, value_name = "DURATION")]
    older_than: Option<Span>,
    /// Only those whose labels match
    #[arg(short = 'l', long, value_parser = crate::reference::selector)]
    selector: Option<String>,
    /// In every atespace
    #[arg(short = 'A', long)]
    all_atespaces: bool,
    /// Put the runs' files into the archives, even if retention.files is false
    #[arg(long)]
    files: bool,
    /// Archive only the logs; the runs' files are then lost
    #[arg(long, conflicts_with = "files")]
    drop_files: bool,
    /// Only print which runs would go
    #[arg(long)]
    dry_run: bool,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Structured>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let request = CollectRequest {
            atespace: if self.all_atespaces { "*".into() } else { client.atespace() },
            selector: self.selector.unwrap_or_default(),
            older_than: self.older_than.map(|age| age.to_string()).unwrap_or_default(),
            files: (self.files || self.drop_files).then_some(self.files),
            dry_run: self.dry_run,
        };
        let done = client.call(async |ax| ax.collect(request.clone()).await).await?;
        if let Some(form) = self.output {
            let runs = done.runs.iter();
            let items: Vec<_> = runs
                .map(|run| json!({"atespace": run.atespace, "kind": run.kind, "name": run.name, "uid": run.uid}))
                .collect();
            form.print(&json!({"items": items, "archive": done.archive, "freedBytes": done.freed_bytes}))?;
            return Ok(exit::DONE);
        }
        for run in &done.runs {
            let what = if self.dry_run { "would be archived" } else { "archived" };
            say!("{}/{} {what}", run.kind.to_lowercase(), text::line(&run.name))?;
        }
        if !self.dry_run {
            let is_shown = !done.runs.is_empty() && !done.archive.is_empty();
            let archive = if is_shown { format!(" The archives are in {}.", done.archive) } else { String::new() };
            note!("Freed {} of files.{archive}", HumanBytes(done.freed_bytes));
        } else if done.runs.is_empty() {
            note!("No run would be archived.");
        }
        Ok(exit::DONE)
    }
}
