//! Merges a user's edits and commits into a Sandbox, or into a conversation that is between turns.

use std::collections::HashSet;
use std::path::PathBuf;

use ax_core::event::Event;
use ax_core::id::SnapshotId;
use ax_core::resource::Kind;
use ax_snapshot::{GitRef, GitUpdate, Merged, StoredChange, UserEdits, is_conflict_file};
use ax_store::Record;

use super::{Receipt, Workspace};
use crate::error::{Error, Result, blocking};
use crate::files::RunFiles;
use crate::sandboxes;

pub struct Push {
    pub folder: String,
    /// The folder as it is now.
    pub snapshot: SnapshotId,
    pub receipts: Vec<Receipt>,
    /// Paths that the folder has though the snapshot does not. They are left alone.
    pub kept: HashSet<PathBuf>,
    /// Commits of the agent's that the folder's repositories have.
    pub known_commits: Vec<String>,
}

/// What became of a user's edits.
#[derive(Default)]
pub struct Pushed {
    pub taken: Vec<PathBuf>,
    pub conflicts: Vec<PathBuf>,
    pub moved: Vec<GitRef>,
    pub diverged: Vec<GitRef>,
}

/// The user's changes since the last push.
pub struct Edits {
    pub files: Vec<StoredChange>,
    /// The repositories in which they have committed or moved a reference.
    pub committed: Vec<PathBuf>,
    /// The repositories whose `.git` differs from the base's.
    repositories: Vec<PathBuf>,
}

impl Workspace {
    /// Returns the user's edits. `snapshot` is the user's folder as it is now.
    pub async fn edits(&self, snapshot: SnapshotId) -> Result<Edits> {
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

    /// Returns the git references in `repositories` that the agent has moved since the user last sent them.
    pub async fn agents_commits(&self, repositories: Vec<PathBuf>) -> Result<Vec<GitRef>> {
        let (space, last_sent, now) = (self.space.clone(), self.last_sent(), self.now);
        blocking(move || {
            let found = repositories.iter().map(|top| space.references_not_in(top, last_sent, now));
            Ok::<_, Error>(found.collect::<Result<Vec<_>, _>>()?.concat())
        })
        .await
    }

    /// Those of `paths` that came neither with the first files nor with a push.
    pub async fn never_sent(&self, paths: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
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

impl RunFiles {
    pub async fn push(&self, record: &Record, push: Push) -> Result<Pushed> {
        let Push { folder, snapshot, receipts, kept, known_commits } = push;
        let run = self.runs.open(record);
        let is_busy = async || Ok::<_, Error>(run.lock().await?.open_turn().is_some());
        if record.name.kind == Kind::Task || is_busy().await? {
            return Ok(Pushed::default());
        }
        let (entered, locked);
        let host = if record.name.kind == Kind::Sandbox {
            entered = sandboxes::enter_without_id(&run).await?;
            &entered.host
        } else {
            locked = self.hosts.lock_for_client(&run).await?;
            &locked.host
        };
        let workspace =
            Workspace::as_logged(self, record, &folder).await?.with_receipts(self, record, &folder, receipts).await?;
        let Edits { mut files, committed, repositories } = workspace.edits(snapshot).await?;
        files.retain(|change| !kept.contains(&change.path));
        if (files.is_empty() && committed.is_empty()) || is_busy().await? {
            return Ok(Pushed::default());
        }
        let mut pushed = Pushed::default();
        for (change, fate) in host.files().merge(workspace.path.as_ref(), files.clone()).await? {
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
        let hold = self.store.hold();
        let (base, update) = blocking(move || {
            let mut update = GitUpdate::default();
            committed.iter().try_for_each(|top| space.plan_git_update(top, sides, &known_commits, &mut update))?;
            Ok::<_, Error>((
                space.with_repositories(space.with_changes(before, &files)?, snapshot, &repositories)?,
                update,
            ))
        })
        .await?;
        let fates = host.files().merge(workspace.path.as_ref(), update.changes).await?;
        let _pin = self.store.pin(&record.name.atespace, base);
        drop(hold);
        (pushed.moved, pushed.diverged) = (update.moved, update.diverged);
        let failed = fates.into_iter().filter(|(_, fate)| matches!(fate, Ok(Merged::Conflict(_)) | Err(_)));
        pushed.conflicts.extend(failed.map(|(change, _)| change.path));

        // One commit holds both events, so that no crash or fork keeps the edits without the record that the user made
        // them.
        let synced = Event::Synced {
            folder,
            workspace: workspace.path.clone(),
            base,
            before: Some(before),
            receipt: String::new(),
            pulled: None,
        };
        run.save_files_with(host, Some(synced)).await?;
        Ok(pushed)
    }
}
