//! Merges what a run changed since the last pull into a folder.

use std::fs::File;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ax_api::v1::pull_response::{Item, Start};
use ax_api::v1::{PullRequest, PullResponse, Ref, SettleRequest};
use ax_snapshot::{Change, Fate, Merged, Merger, OnConflict};
use tokio::runtime::Handle;
use tonic::Streaming;

use super::{Folder, commits, diff, path_of, shown};
use crate::client::Client;
use crate::exit::{self, Code};
use crate::output::{note, say};
use crate::view::text;

pub(crate) struct Pull<'a> {
    pub(crate) run: &'a Ref,
    pub(crate) folder: &'a Folder,
    /// Empty for the one in which commands start.
    pub(crate) workspace: &'a str,
    /// The user named the folder, so it need not look like the run's.
    pub(crate) named: bool,
}

impl Pull<'_> {
    /// Prints what it did. The code says whether all of the run's work is now in place.
    pub(crate) async fn perform(&self, client: &Client) -> Result<Code> {
        let (run, folder) = (Some(self.run.clone()), &self.folder.path);
        let request = PullRequest {
            run,
            folder: self.folder.key.clone(),
            workspace: self.workspace.into(),
            ..Default::default()
        };
        let (start, items) = open(client, &request).await?;
        let known = start.names.iter().filter(|name| folder.join(path_of(name)).symlink_metadata().is_ok()).count();
        if !self.named && (start.foreign || (known * 2 <= start.names.len() && !start.names.is_empty())) {
            bail!(
                "{} is not the folder that {}/{} was given; pull from that one, or name this one with `--dir .`",
                folder.display(),
                self.run.kind,
                text::line(&self.run.name)
            );
        }
        let closed = commits::own_folders(folder).into_iter().chain(client.private_paths());
        let closed: Vec<PathBuf> = closed.filter_map(|path| Some(path.strip_prefix(folder).ok()?.into())).collect();
        let fates = receive(items, folder, &closed, |_| true).await?;

        let left_out = fates.iter().filter(|(_, fate)| fate.is_err());
        let settle = SettleRequest {
            run: request.run.clone(),
            folder: request.folder.clone(),
            workspace: request.workspace.clone(),
            snapshot: start.snapshot,
            left_out: left_out.map(|(change, _)| change.path.clone().into_os_string().into_vec()).collect(),
            ..Default::default()
        };
        let settled = client.call(async |ax| ax.settle(settle.clone()).await).await;
        let code = report(&fates)?;
        settled.context("the files were merged, but that could not be recorded; pull again")?;
        let branch = commits::bring(client, request, folder, &start.commit)
            .await
            .context("the agent's commits were not brought")?;
        match branch {
            Some(branch) => say!("{:<9} {branch}", "branch")?,
            None if fates.iter().all(|(_, fate)| matches!(fate, Ok(Merged::Present))) => note!("Nothing new to pull."),
            None => {}
        }
        Ok(code)
    }
}

pub(super) async fn open(client: &Client, request: &PullRequest) -> Result<(Start, Streaming<PullResponse>)> {
    let mut items = client.call(async |ax| ax.pull(request.clone()).await).await?;
    match items.message().await?.and_then(|response| response.item) {
        Some(Item::Start(start)) => Ok((start, items)),
        _ => bail!("the server's answer to a pull has no start"),
    }
}

/// Merges those of the changes in `items` that are `wanted` into `folder`.
pub(super) async fn receive(
    mut items: Streaming<PullResponse>,
    folder: &Path,
    closed: &[PathBuf],
    wanted: fn(&Change) -> bool,
) -> Result<Vec<Fate>> {
    let root = File::open(folder).with_context(|| format!("cannot write in {}", folder.display()))?;
    let (merger, runtime) = (Merger::new(root.into(), closed, OnConflict::WriteBeside), Handle::current());
    let work =
        move || merger.merge_all(|| anyhow::Ok(runtime.block_on(items.message())?.and_then(|next| next.item)), wanted);
    tokio::task::spawn_blocking(work).await?.context("the pull was cut off; pull again for the rest")
}

fn report(fates: &[Fate]) -> Result<Code> {
    let (mut conflicts, mut skipped) = (false, false);
    for (change, fate) in fates {
        let path = shown(&change.path);
        let (word, line) = match fate {
            Ok(Merged::Present) => continue,
            Ok(Merged::Taken) => (diff::verb(change), path),
            Ok(Merged::Combined) => ("merged", path),
            Ok(Merged::Conflict(Some(beside))) => {
                ("conflict", format!("{path}: yours is untouched, and the agent's changes are in {}", shown(beside)))
            }
            Ok(Merged::Conflict(None)) => ("conflict", format!("{path}: the agent deleted it, and yours is kept")),
            Err(error) => ("skipped", text::line(&error.to_string())),
        };
        (conflicts, skipped) = (conflicts || word == "conflict", skipped || fate.is_err());
        say!("{word:<9} {line}")?;
    }
    if conflicts {
        note!(
            "You and the agent changed the same files. Take what you want from each .ax-conflict file, then delete it."
        );
    }
    if skipped {
        note!("What was skipped stays in the run: the next pull tries it again, and `ax cp` copies it anywhere.");
    }
    Ok(if conflicts || skipped { exit::FAILED } else { exit::DONE })
}
