//! Merges into a folder those of a run's changes that it does not have yet, and takes a pull back.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use anyhow::{Context, Result, bail};
use ax_proto::v1::pull_response::{Item, Start};
use ax_proto::v1::{PullRequest, PullResponse, Ref, SettleRequest};
use ax_snapshot::{Change, Destination, Fate, Journal, Merged, Merger};
use tokio::runtime::Handle;
use tonic::Streaming;

use super::ledger::Ledger;
use super::withheld::{self, RuleFiles};
use super::{Folder, bytes_of, commits, diff, git_paths, listed, path_of, shown};
use crate::client::Client;
use crate::exit::{self, Code};
use crate::output::{note, say};
use crate::reference::Reference;
use crate::text;

pub(crate) struct Pull<'a> {
    pub(crate) run: &'a Ref,
    pub(crate) folder: &'a Folder,
    /// The workspace's path in the sandbox. An empty one means the workspace in which commands start.
    pub(crate) workspace: &'a str,
    /// The user named the folder, so it need not look like the run's.
    pub(crate) named: bool,
    /// If there are any, only these files and folders are pulled, and no commits.
    pub(crate) paths: &'a [PathBuf],
}

/// How a report words what was not merged.
struct Wording {
    beside: &'static str,
    kept: &'static str,
    after_conflicts: &'static str,
    after_skips: &'static str,
}

const PULLING: Wording = Wording {
    beside: "yours is untouched, and the agent's changes are in",
    kept: "the agent deleted it, and yours is kept",
    after_conflicts: "You and the agent changed the same files, or the agent took back your uncommitted work.",
    after_skips: "What was skipped stays in the run: the next pull tries it again, and `ax cp` copies it anywhere.",
};
const UNDOING: Wording = Wording {
    beside: "it is untouched, and what you had before the pull is in",
    kept: "the pull added it, and what you have now is kept",
    after_conflicts: "You have changed these files since the pull.",
    after_skips: "What was skipped is still saved: `ax pull --undo` tries it again.",
};

impl Pull<'_> {
    /// Prints what it did. The code says whether all of the run's work is now in place.
    pub(crate) async fn perform(&self, client: &Client) -> Result<Code> {
        let mut ledger = Ledger::open(self.folder).await?;
        let request = PullRequest {
            run: Some(self.run.clone()),
            folder: self.folder.key.clone(),
            workspace: self.workspace.into(),
            receipts: ledger.receipts()?,
            paths: self.paths.iter().map(|path| bytes_of(path)).collect(),
            ..PullRequest::default()
        };
        let (start, items) = open(client, &request).await?;
        self.check_folder(&start)?;
        let uncertain = ledger.uncertain_paths(&start);
        let (receipt, journal) = ledger.begin(name_of(self.run), &start)?;
        let fates = self.merge(client, items, journal, uncertain.clone()).await?;
        let code = report(&fates, &PULLING);
        explain_uncertain(&fates, &uncertain);
        let (is_whole, paths) =
            (self.paths.is_empty(), fates.iter().map(|(change, fate)| (change.path.as_path(), fate)));
        // A conflict that could not be printed is offered again.
        let is_done = |fate: &Result<Merged, _>| {
            fate.as_ref().is_ok_and(|merged| code.is_ok() || !matches!(merged, Merged::Conflict(_)))
        };
        let written = paths.clone().filter(|(_, fate)| matches!(fate, Ok(Merged::Taken | Merged::Combined)));
        ledger.stamp(written.map(|(path, _)| path));
        ledger.finish(is_whole, paths.clone().filter(|(_, fate)| is_done(fate) != is_whole).map(|(path, _)| path))?;

        let settle = SettleRequest {
            run: request.run.clone(),
            folder: request.folder.clone(),
            workspace: request.workspace.clone(),
            snapshot: start.snapshot,
            left_out: paths.filter(|(_, fate)| !is_done(fate)).map(|(path, _)| bytes_of(path)).collect(),
            receipts: request.receipts.clone(),
            paths: request.paths.clone(),
            receipt,
        };
        let settled = client.call(async |ax| ax.settle(settle.clone()).await).await;
        let code = code?;
        settled.context("the files were merged, but that could not be recorded; pull again")?;
        let refs = if is_whole { &start.refs[..] } else { &[] };
        let branched = commits::bring(client, &request, &self.folder.path, refs)
            .await
            .context("the agent's commits were not brought")?;
        if !start.newly_ignored.is_empty() {
            let names = listed(start.newly_ignored.iter().map(|path| path_of(path)));
            note!("Left out because of ignore rules that the agent wrote: {names}. `ax cp` copies any file.");
        }
        if !branched && fates.iter().all(|(_, fate)| matches!(fate, Ok(Merged::Present))) {
            note!("Nothing new to pull.");
        }
        Ok(code)
    }

    fn check_folder(&self, start: &Start) -> Result<()> {
        let folder = &self.folder.path;
        let known = start.names.iter().filter(|name| folder.join(path_of(name)).symlink_metadata().is_ok()).count();
        if !self.named && (start.foreign || (known * 2 <= start.names.len() && !start.names.is_empty())) {
            bail!(
                "{} is not the folder that {} was given; pull from that one, or name this one with `--dir .`",
                folder.display(),
                text::line(&name_of(self.run))
            );
        }
        Ok(())
    }

    async fn merge(
        &self,
        client: &Client,
        items: Streaming<PullResponse>,
        journal: Journal,
        uncertain: HashSet<PathBuf>,
    ) -> Result<Vec<Fate>> {
        let folder = self.folder.path.clone();
        let protected = git_paths::own_folders(&folder).into_iter().chain(client.private_paths());
        let protected: Vec<PathBuf> =
            protected.filter_map(|path| Some(path.strip_prefix(&folder).ok()?.into())).collect();
        let root = File::open(&folder).with_context(|| format!("cannot write in {}", folder.display()))?;
        let merger =
            Merger::new(root.into(), &protected, Destination::User).with_journal(journal).with_uncertain(uncertain);

        let (rule_files, (sender, guarded)) = (RuleFiles::load()?, mpsc::channel());
        let guard_rules = move |change: &Change| {
            let path = folder.join(&change.path);
            if rule_files.contains(&path) {
                withheld::guard(&folder, &path)?;
                sender.send(change.path.clone())?;
            }
            Ok(true)
        };
        let fates = receive(items, merger, guard_rules).await?;
        // After a conflict, the agent's lines may yet be copied into the file.
        let is_settled = |path: &PathBuf| {
            !fates.iter().any(|(change, fate)| change.path == *path && matches!(fate, Ok(Merged::Conflict(_))))
        };
        guarded
            .try_iter()
            .filter(is_settled)
            .try_for_each(|path| withheld::mark_pulled(&self.folder.path, &self.folder.path.join(path)))?;
        Ok(fates)
    }
}

/// Takes back the last pull into `folder` that wrote anything. If `run` is given, the pull must have been of that run.
pub(crate) async fn undo(folder: &Folder, run: Option<&Reference>) -> Result<Code> {
    let ledger = Ledger::open(folder).await?;
    let Some((index, last)) = ledger.last_undoable() else {
        bail!("there is no pull to undo in {}; name another folder with --dir", shown(&folder.path));
    };
    let (is_other, last) = (run.is_some_and(|run| !run.matches(last)), text::line(last));
    if is_other {
        bail!("the last pull into {} was of {last}; `ax pull --undo` takes that one back", shown(&folder.path));
    }
    let code = report(&ledger.undo(index).await?, &UNDOING)?;
    note!("Took back the pull of {last}.");
    Ok(code)
}

fn name_of(run: &Ref) -> String {
    format!("{}/{}", run.kind.to_lowercase(), run.name)
}

pub(super) async fn open(client: &Client, request: &PullRequest) -> Result<(Start, Streaming<PullResponse>)> {
    let mut items = client.call(async |ax| ax.pull(request.clone()).await).await?;
    match items.message().await?.and_then(|response| response.item) {
        Some(Item::Start(start)) => Ok((start, items)),
        _ => bail!("the server's answer to a pull has no start"),
    }
}

/// Merges those of the changes in `items` that are `wanted`.
pub(super) async fn receive(
    mut items: Streaming<PullResponse>,
    merger: Merger,
    wanted: impl FnMut(&Change) -> Result<bool> + Send + 'static,
) -> Result<Vec<Fate>> {
    let runtime = Handle::current();
    let work =
        move || merger.merge_all(|| anyhow::Ok(runtime.block_on(items.message())?.and_then(|next| next.item)), wanted);
    tokio::task::spawn_blocking(work).await?.context("the pull was cut off; pull again for the rest")
}

fn report(fates: &[Fate], wording: &Wording) -> Result<Code> {
    let (mut conflicts, mut skipped) = (false, false);
    for (change, fate) in fates {
        let path = shown(&change.path);
        let (word, line) = match fate {
            Ok(Merged::Present) => continue,
            Ok(Merged::Taken) => (diff::verb(change), path),
            Ok(Merged::Combined) => ("merged", path),
            Ok(Merged::Conflict(Some(beside))) => ("conflict", format!("{path}: {} {}", wording.beside, shown(beside))),
            Ok(Merged::Conflict(None)) => ("conflict", format!("{path}: {}", wording.kept)),
            Err(error) => ("skipped", text::line(&error.to_string())),
        };
        (conflicts, skipped) = (conflicts || word == "conflict", skipped || fate.is_err());
        say!("{word:<9} {line}")?;
    }
    if conflicts {
        let has_copies = fates.iter().any(|(_, fate)| matches!(fate, Ok(Merged::Conflict(Some(_)))));
        let advice = if has_copies { " Take what you want from each .ax-conflict file, then delete it." } else { "" };
        note!("{}{advice}", wording.after_conflicts);
    }
    if skipped {
        note!("{}", wording.after_skips);
    }
    Ok(if conflicts || skipped { exit::FAILED } else { exit::DONE })
}

fn explain_uncertain(fates: &[Fate], uncertain: &HashSet<PathBuf>) {
    let conflicts = fates.iter().filter(|(_, fate)| matches!(fate, Ok(Merged::Conflict(_))));
    let paths: Vec<_> = conflicts.map(|(change, _)| &*change.path).filter(|path| uncertain.contains(*path)).collect();
    if !paths.is_empty() {
        note!(
            "This folder has some files of an earlier pull, as a copy does. ax cannot tell whether it never had that \
             pull's changes to {}, or you took them back.",
            listed(paths.into_iter())
        );
    }
}

/// Makes a path that the user gave relative to the top of `folder`.
pub(crate) fn within(folder: &Path, path: &Path) -> PathBuf {
    path.strip_prefix(folder).unwrap_or(path).into()
}
