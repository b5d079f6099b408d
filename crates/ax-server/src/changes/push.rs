//! Merges a user's edits and commits into a conversation that is between turns.

use std::collections::HashSet;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use ax_core::event::Event;
use ax_core::id::SnapshotId;
use ax_core::resource::Kind;
use ax_proto::v1::Receipt;
use ax_proto::v1::pull_response::Item;
use ax_snapshot::{Destination, Fate, GitRef, GitUpdate, Merged, Merger, StoredChange, UserEdits, is_conflict_file};
use ax_store::Record;
use rustix::fs::{Mode, OFlags};
use tokio::sync::mpsc;

use super::Workspace;
use crate::error::{Error, Result, blocking};
use crate::requests;
use crate::sandbox::{RunSandbox, root};
use crate::server::Server;

pub(crate) struct Push {
    pub(crate) folder: String,
    /// The folder as it is now.
    pub(crate) snapshot: SnapshotId,
    pub(crate) receipts: Vec<Receipt>,
    /// Paths that the folder has though the snapshot does not. They are left alone.
    pub(crate) kept: HashSet<PathBuf>,
    /// Commits of the agent's that the folder's repositories have.
    pub(crate) known_commits: Vec<String>,
}

/// What became of a user's edits.
#[derive(Default)]
pub(crate) struct Pushed {
    pub(crate) taken: Vec<PathBuf>,
    pub(crate) conflicts: Vec<PathBuf>,
    pub(crate) moved: Vec<GitRef>,
    pub(crate) diverged: Vec<GitRef>,
}

/// What the user has done since the last push.
pub(crate) struct Edits {
    pub(crate) files: Vec<StoredChange>,
    /// The repositories in which they have committed or moved a reference.
    pub(crate) committed: Vec<PathBuf>,
    /// All whose `.git` differs from the base's.
    repositories: Vec<PathBuf>,
}

impl Workspace {
    /// `snapshot` is the folder as it is now.
    pub(crate) async fn edits(&self, snapshot: SnapshotId) -> Result<Edits> {
        let (space, base, last_sent) = (self.space.clone(), self.base, self.last_sent());
        blocking(move || {
            let (mut found, mut committed) = (space.compare(base, base, snapshot)?, Vec::new());
            found.changes.retain(|change| {
                !is_conflict_file(&change.path) && (change.alters_contents() || change.is_in_database())
            });
            for top in &found.repositories {
                committed.extend(space.references_differ(top, last_sent, snapshot)?.then(|| top.clone()));
            }
            Ok::<_, Error>(Edits { files: found.changes, committed, repositories: found.repositories })
        })
        .await
    }

    /// The references in these repositories that are not where the user last had them.
    pub(crate) async fn agents_commits(&self, repositories: Vec<PathBuf>) -> Result<Vec<GitRef>> {
        let (space, last_sent, now) = (self.space.clone(), self.last_sent(), self.now);
        blocking(move || {
            let found = repositories.iter().map(|top| space.references_not_in(top, last_sent, now));
            Ok::<_, Error>(found.collect::<Result<Vec<_>, _>>()?.concat())
        })
        .await
    }

    /// Those of `paths` that came neither with the first files nor with a push.
    pub(crate) async fn never_sent(&self, paths: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
        let (space, first, pushes) = (self.space.clone(), self.first, self.pushes.clone());
        blocking(move || {
            let (edits, mut never) = (UserEdits::of(&space, &pushes)?, Vec::new());
            for path in paths {
                if !edits.touch(&path) && !space.has(first, &path)? {
                    never.push(path);
                }
            }
            Ok::<_, Error>(never)
        })
        .await
    }
}

pub(crate) async fn push(server: &'static Server, record: &Record, push: Push) -> Result<Pushed> {
    let Push { folder, snapshot, receipts, kept, known_commits } = push;
    let run = requests::open(server, record);
    let is_busy = async || Ok::<_, Error>(run.lock().await?.conversation.open_turn().is_some());
    if record.name.kind != Kind::Conversation || is_busy().await? {
        return Ok(Pushed::default());
    }
    let _workspace = run.workspace.lock().await;
    let workspace =
        Workspace::as_logged(server, record, &folder).await?.with_receipts(server, record, &folder, receipts).await?;
    let Edits { mut files, committed, repositories } = workspace.edits(snapshot).await?;
    files.retain(|change| !kept.contains(&change.path));
    if (files.is_empty() && committed.is_empty()) || is_busy().await? {
        return Ok(Pushed::default());
    }
    // The driver is what stops the sandbox again.
    let sandbox =
        run.ensure_sandbox().await.inspect(|_| run.kick())?.map_err(|outcome| Error::Internal(outcome.message))?;
    let mut pushed = Pushed::default();
    for (change, fate) in merge_into(&sandbox, &workspace, files.clone()).await? {
        match fate {
            Ok(Merged::Present) => {}
            Ok(Merged::Taken | Merged::Combined) => pushed.taken.push(change.path),
            Ok(Merged::Conflict(_)) | Err(_) => pushed.conflicts.push(change.path),
        }
    }
    let conflicts: HashSet<_> = pushed.conflicts.iter().collect();
    files.retain(|change| !conflicts.contains(&change.path));

    let (space, before, sides) =
        (workspace.space.clone(), workspace.base, [workspace.last_sent(), snapshot, workspace.now]);
    let hold = server.files.hold().await;
    let (base, update) = blocking(move || {
        let mut update = GitUpdate::default();
        committed.iter().try_for_each(|top| space.plan_git_update(top, sides, &known_commits, &mut update))?;
        Ok::<_, Error>((space.with_repositories(space.with_changes(before, &files)?, snapshot, &repositories)?, update))
    })
    .await?;
    let fates = merge_into(&sandbox, &workspace, update.changes).await?;
    let _pin = server.files.pin(&record.name.atespace, base);
    drop(hold);
    (pushed.moved, pushed.diverged) = (update.moved, update.diverged);
    let failed = fates.into_iter().filter(|(_, fate)| matches!(fate, Ok(Merged::Conflict(_)) | Err(_)));
    pushed.conflicts.extend(failed.map(|(change, _)| change.path));

    // One commit holds both events, so that neither a crash nor a fork has the edits without knowing whose they are.
    let synced =
        Event::Synced { folder, workspace: workspace.path.clone(), base, before: Some(before), receipt: String::new() };
    run.save_files_with(&sandbox, Some(synced)).await?;
    Ok(pushed)
}

async fn merge_into(sandbox: &RunSandbox, workspace: &Workspace, changes: Vec<StoredChange>) -> Result<Vec<Fate>> {
    let (space, path) = (workspace.space.clone(), workspace.path.clone());
    // The thread that may write in the sandbox is not one that may read the store.
    let (sender, items) = mpsc::channel(4);
    tokio::task::spawn_blocking(move || {
        if let Err(error) = space.send(changes, |item| sender.blocking_send(Ok(item)).map_err(io::Error::other)) {
            let _ = sender.blocking_send(Err(error.into()));
        }
    });
    sandbox.sandbox.in_root(move |root| merge(root, &path, items)).await?
}

fn merge(root: BorrowedFd<'_>, path: &str, mut items: mpsc::Receiver<Result<Item>>) -> Result<Vec<Fate>> {
    let top = root::open(root, Path::new(path), OFlags::DIRECTORY, Mode::empty())?;
    Merger::new(top, &[], Destination::Sandbox).merge_all(|| items.blocking_recv().transpose(), |_| Ok(true))
}
