//! `ax diff`.

mod predictions;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ax_proto::v1::DiffRequest;
use serde_json::json;
use tonic::Code::InvalidArgument;

use crate::changes::{Folder, bytes_of, diff, pull, stat};
use crate::client::{Client, Document};
use crate::each::{Each, for_each};
use crate::exit::{self, Code, usage};
use crate::output::Structured;
use crate::reference::Reference;
use crate::status::{has_code, is_missing};

/// The number of diffs at once. For each, the server holds both sides of a file in memory.
const AT_ONCE: usize = 8;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ax diff task/fix | git apply        what the run changed
  ax diff task/fix --at 12            what it had changed by event 12
  ax diff task/fix --at 12 --at now   what it changed after that
  ax diff task/a task/b               from one run's files to the other's
  ax diff task/fix --stat src docs    how much it changed in two folders
  ax diff task/fix /testbed           what it changed in a folder of its image
  ax diff -l batch=nightly --to out   out/NAME.patch for each Task
  ax diff eval --predictions          SWE-bench's predictions file for a batch")]
pub(super) struct Args {
    /// One run, or two to compare: task/NAME, sandbox/NAME, conversation/ID, KIND NAME or a bare name. Paths may follow
    #[arg(value_name = "REF", required_unless_present = "selector", conflicts_with = "selector")]
    words: Vec<String>,
    /// Only these files and folders, relative to the workspace
    #[arg(value_name = "PATH", last = true)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    each: Each,
    /// Count the changed lines of each file, in place of the patch
    #[arg(long, conflicts_with_all = ["output", "selector"])]
    stat: bool,
    /// With -l: the folder to write a TASK.patch for each Task into
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["words", "at", "output"])]
    to: Option<PathBuf>,
    /// The files after this event, or "now". Given twice: the old side, then the new
    #[arg(long, value_name = "SEQ", value_parser = parse_seq)]
    at: Vec<u64>,
    /// Only what has not yet been pulled into the current folder
    #[arg(long, conflicts_with = "at")]
    unpulled: bool,
    /// The workspace, or a folder in one or in the image, by its path in the sandbox [default: the one in which commands start]
    #[arg(long, value_name = "PATH")]
    workspace: Option<String>,
    /// List the files that changed, in place of the patch
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Structured>,
    /// Write a line of SWE-bench's predictions file for the run, or for each case of a batch
    #[arg(long, conflicts_with_all = ["output", "stat", "to", "at", "unpulled"])]
    predictions: bool,
    /// With --predictions: which attempt at each case [default: 1]
    #[arg(long, value_name = "N", requires = "predictions", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: Option<u32>,
}

/// Parses a seq. It returns zero for "now".
fn parse_seq(text: &str) -> Result<u64, &'static str> {
    if text == "now" {
        Ok(0)
    } else {
        text.parse().ok().filter(|seq| *seq > 0).ok_or("give a seq, which counts from 1, or \"now\"")
    }
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let (references, paths) = match self.each.is_set() || !self.paths.is_empty() {
            true => (Reference::parse_all(&self.words)?, self.paths),
            false => split_words(client, &self.words).await?,
        };
        let here = std::env::current_dir().unwrap_or_default();
        let (workspace, paths) = match (self.workspace, &paths[..]) {
            (None, [folder]) if pull::within(&here, folder).is_absolute() => {
                (folder.to_string_lossy().into(), Vec::new())
            }
            (workspace, _) => (workspace.unwrap_or_default(), paths),
        };
        let request = DiffRequest {
            workspace,
            paths: paths.iter().map(|path| bytes_of(&pull::within(&here, path))).collect(),
            ..if self.unpulled { Folder::open(Path::new("."))?.unpulled().await? } else { DiffRequest::default() }
        };
        if self.predictions {
            let runs = match &references[..] {
                [] => self.each.tasks(client).await?,
                [run] => vec![run.get_run(client).await?],
                _ => return Err(usage("--predictions takes one run or batch, or -l")),
            };
            return predictions::print(client, &runs, &request, self.attempt).await;
        }
        if self.each.is_set() {
            let folder = self.to.ok_or_else(|| usage("with -l, name the folder for the patches: --to FOLDER"))?;
            return write_each(client, &self.each.tasks(client).await?, &request, &folder).await;
        }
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
        let request = DiffRequest { run: Some(run.get_run(client).await?.pinned()), at, from, from_at, ..request };
        match self.output {
            None if self.stat => stat::print(client, request).await?,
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

/// Tells the one or two runs from the paths after them. As in git, a word names a run if there is such a run.
async fn split_words(client: &Client, words: &[String]) -> Result<(Vec<Reference>, Vec<PathBuf>)> {
    let (first, mut rest) = Reference::parse_first(words)?;
    let mut references = vec![first];
    if !rest.is_empty()
        && let Ok(second) = Reference::parse_all(&words[..=words.len() - rest.len()])
        && let Some(second) = second.last()
        && second.is_run()
    {
        match second.find(client).await {
            Err(error) if is_missing(&error) || has_code(&error, InvalidArgument) => {}
            found => {
                references.push(found.map(|_| second.clone())?);
                rest = &rest[1..];
            }
        }
    }
    if references.len() == 2 && rest.first().is_some_and(|word| words[..words.len() - rest.len()].contains(word)) {
        return Err(usage("name one run, or two to compare; put -- before a path that is named like a run"));
    }
    Ok((references, rest.iter().map(PathBuf::from).collect()))
}

/// Writes a patch file for each Task. A Task that changed nothing gets an empty file, and one whose patch is incomplete
/// gets none.
async fn write_each(client: &Client, tasks: &[Document], request: &DiffRequest, folder: &Path) -> Result<Code> {
    fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
    let here = std::env::current_dir().ok();
    let write = async |task: &Document| {
        let path = folder.join(format!("{}.patch", task.metadata.name));
        let cannot = || format!("cannot write {}", path.display());
        let mut file = File::create(&path).with_context(cannot)?;
        let request = DiffRequest { run: Some(task.pinned()), ..request.clone() };
        let written =
            diff::patch(client, request, here.as_deref(), |bytes| file.write_all(bytes).with_context(cannot)).await;
        written.inspect_err(|_| drop(fs::remove_file(&path)))
    };
    Ok(for_each(tasks, AT_ONCE, write).await)
}
