//! `ax df`.

use anyhow::Result;
use ax_core::disk_usage::{DiskUsage, Item};
use ax_proto::v1::DiskUsageRequest;
use indicatif::HumanBytes;

use crate::client::Client;
use crate::exit::{self, Code};
use crate::output::{self, Structured, say};
use crate::text;
use crate::view::table::{Table, row};

/// No command is suggested that would free less than this.
const WORTH_FREEING: u64 = 256 << 10;

#[derive(clap::Args)]
#[command(after_help = "SIZE is what deleting a run or a resource would free, and HISTORY what keeping only a run's \
latest files would. A run's size includes its children, and a batch's its cases. The server's own disk is shown only to \
its owner.")]
pub(super) struct Args {
    /// Count the snapshots of every atespace
    #[arg(short = 'A', long)]
    all_atespaces: bool,
    /// How many of the largest runs and resources to list
    #[arg(long, value_name = "COUNT", default_value_t = 10)]
    top: u32,
    /// The form of the output [default: text]
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Structured>,
}

fn size(bytes: u64) -> String {
    HumanBytes(bytes).to_string()
}

fn reference(item: &Item) -> String {
    format!("{}/{}", item.kind, item.name)
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let atespace = if self.all_atespaces { "*".into() } else { client.atespace() };
        let request = DiskUsageRequest { atespace, top: self.top };
        let json = client.call(async |ax| ax.disk_usage(request.clone()).await).await?.json;
        if let Some(form) = self.output {
            return form.print(&serde_json::from_str::<serde_json::Value>(&json)?).map(|()| exit::DONE);
        }
        let usage: DiskUsage = serde_json::from_str(&json)?;
        if let Some(server) = &usage.server {
            let (free, all) = (size(server.free_bytes), size(server.size_bytes));
            say!("{}: {free} free of {all}\n", text::line(&server.folder))?;
        }
        output::stdout(Table::default().render(&self.parts(&usage)))?;
        if !usage.items.is_empty() {
            output::stdout(format!("\n{}", Table::default().render(&self.items(&usage))))?;
        }
        let advice = self.advice(client, &usage);
        if !advice.is_empty() {
            output::stdout(format!("\nTo free space:\n{}", Table::default().render(&advice)))?;
        }
        Ok(exit::DONE)
    }

    fn parts(&self, DiskUsage { server, snapshots, .. }: &DiskUsage) -> Vec<Vec<String>> {
        let scope = if self.all_atespaces { "all atespaces" } else { "this atespace" };
        let shared = format!("the files of {scope}; {} belong to several runs", size(snapshots.shared_bytes));
        let mut parts = vec![("Snapshots", snapshots.bytes, shared)];
        if let Some(server) = server {
            let others = [
                ("Log", server.log_bytes, "events and output; a deleted run's room is used again"),
                ("Archives", server.archive_bytes, "remove old ones, then run `ax gc --prune-archives`"),
                ("Live sandboxes", server.sandbox_bytes, "freed when they end or are suspended"),
                ("Image cache", server.image_cache_bytes, "`ax get images`; limited by sandbox.image_cache_size"),
                ("Layer cache", server.layer_cache_bytes, "limited by sandbox.layer_cache_size"),
                ("Bucket cache", server.bucket_cache_bytes, "limited by snapshots.s3.cache_size"),
            ];
            parts.extend(
                others.into_iter().filter(|part| part.1 > 0).map(|(name, bytes, note)| (name, bytes, note.into())),
            );
        }
        let rows = parts.iter().map(|(name, bytes, note)| row(&[name, &size(*bytes), note]));
        [row(&["PART", "SIZE", "NOTE"])].into_iter().chain(rows).collect()
    }

    fn items(&self, usage: &DiskUsage) -> Vec<Vec<String>> {
        let rows = usage.items.iter().map(|item| {
            let (phase, history) =
                item.phase.map(|phase| (phase.to_string(), size(item.history_bytes))).unwrap_or_default();
            row(&[item.atespace.as_str(), &reference(item), &phase, &size(item.bytes), &history])
        });
        let all = [row(&["ATESPACE", "NAME", "PHASE", "SIZE", "HISTORY"])].into_iter().chain(rows);
        all.map(|row| row[usize::from(!self.all_atespaces)..].to_vec()).collect()
    }

    fn advice(&self, client: &Client, DiskUsage { snapshots, items, .. }: &DiskUsage) -> Vec<Vec<String>> {
        let everywhere = if self.all_atespaces { &["-A"][..] } else { &[] };
        let hint = |words: &[&str]| client.hint(&[words, everywhere].concat());
        let mut advice = vec![
            (snapshots.unused_bytes, hint(&["gc"]), "files that nothing needs"),
            (
                snapshots.ended_bytes,
                hint(&["delete", "all", "--older-than", "0s"]),
                "all runs that have ended; give a longer age to keep the latest",
            ),
        ];
        if let Some(item) = items.iter().max_by_key(|item| item.history_bytes) {
            let (name, elsewhere) = (reference(item), ["-a", item.atespace.as_str()]);
            let words =
                [&["gc", &name, "--keep-history", "1"], &elsewhere[..if self.all_atespaces { 2 } else { 0 }]].concat();
            advice.push((item.history_bytes, client.hint(&words), "the files of its past steps"));
        }
        advice.retain(|(bytes, ..)| *bytes >= WORTH_FREEING);
        advice.sort_by_key(|(bytes, ..)| std::cmp::Reverse(*bytes));
        advice.iter().map(|(bytes, command, what)| row(&[&format!("  {command}"), &size(*bytes), what])).collect()
    }
}
