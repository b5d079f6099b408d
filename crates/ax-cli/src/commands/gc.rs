//! `ax gc`.

use anyhow::Result;
use ax_core::keep_history::KeepHistory;
use ax_core::quantity::Span;
use ax_proto::v1::{CollectRequest, Ref};
use indicatif::HumanBytes;
use serde_json::json;

use crate::client::Client;
use crate::exit::{self, Code};
use crate::output::{Structured, note, say};
use crate::reference::Reference;
use crate::text;

#[derive(clap::Args)]
#[command(
    after_help = "Prints each run that it thins or archives. Thinning removes the files of a run's past steps for good. \
Its log, its latest files, its named snapshots and what its forks need all stay. `ax import` brings an archived run back.

Examples:
  ax gc task/agent --keep-history 10    keep the files of its last 10 steps
  ax gc --older-than 30d --dry-run      which runs would be archived"
)]
pub(super) struct Args {
    /// Only these runs [default: all]
    #[arg(value_name = "REF", conflicts_with_all = ["selector", "all_atespaces"])]
    runs: Vec<String>,
    /// Which past steps keep their files: 10, 7d or last=10,daily=30 [default: each run's own rule, or the server's]
    #[arg(long, value_name = "RULE")]
    keep_history: Option<KeepHistory>,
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
    /// Also free the shared files of the archives that you have removed from the archive folder
    #[arg(long, conflicts_with = "dry_run")]
    prune_archives: bool,
    /// Only print which runs would be thinned or archived
    #[arg(long)]
    dry_run: bool,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Structured>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let mut uids = Vec::new();
        for reference in Reference::parse_all(&self.runs)? {
            uids.push(reference.get_run(client).await?.pinned().uid);
        }
        let request = CollectRequest {
            uids,
            keep_history: self.keep_history.map(|rule| rule.to_string()).unwrap_or_default(),
            prune_archives: self.prune_archives,
            atespace: if self.all_atespaces { "*".into() } else { client.atespace() },
            selector: self.selector.unwrap_or_default(),
            older_than: self.older_than.map(|age| age.to_string()).unwrap_or_default(),
            files: (self.files || self.drop_files).then_some(self.files),
            dry_run: self.dry_run,
        };
        let done = client.call(async |ax| ax.collect(request.clone()).await).await?;
        let thinned = || done.thinned.iter().filter_map(|thinned| Some((thinned.run.as_ref()?, thinned.steps)));
        let code = if done.failures.is_empty() { exit::DONE } else { exit::FAILED };
        done.failures.iter().for_each(|failure| note!("Error: {}", text::line(failure)));
        if let Some(form) = self.output {
            let item =
                |run: &Ref| json!({"atespace": run.atespace, "kind": run.kind, "name": run.name, "uid": run.uid});
            let with_steps = |(run, steps)| {
                let mut item = item(run);
                item["steps"] = json!(steps);
                item
            };
            form.print(&json!({
                "items": Vec::from_iter(done.runs.iter().map(item)),
                "thinned": Vec::from_iter(thinned().map(with_steps)),
                "archive": done.archive,
                "freedBytes": done.freed_bytes,
                "prunedBytes": done.pruned_bytes,
            }))?;
            return Ok(code);
        }
        let name = |run: &Ref| format!("{}/{}", run.kind.to_lowercase(), text::line(&run.name));
        let would = if self.dry_run { "would be " } else { "" };
        for run in &done.runs {
            say!("{} {would}archived", name(run))?;
        }
        for (run, steps) in thinned() {
            say!("{} {would}thinned by {steps} {}", name(run), if steps == 1 { "step" } else { "steps" })?;
        }
        if !self.dry_run {
            let is_shown = !done.runs.is_empty() && !done.archive.is_empty();
            let archive = if is_shown { format!(" The archives are in {}.", done.archive) } else { String::new() };
            let pruned = self.prune_archives.then(|| format!(", and {} of archives", HumanBytes(done.pruned_bytes)));
            note!("Freed {} of files{}.{archive}", HumanBytes(done.freed_bytes), pruned.unwrap_or_default());
        } else if done.runs.is_empty() && done.thinned.is_empty() {
            note!("No run would be thinned or archived.");
        }
        Ok(code)
    }
}
