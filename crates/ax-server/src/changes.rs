//! Compares the workspaces of runs, and keeps a run and a user's folder in step.

use std::collections::HashSet;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use ax_api::v1::pull_response::Item;
use ax_core::event::Event;
use ax_core::id::{Seq, SnapshotId};
use ax_core::resource::Kind;
use ax_core::spec::ROOT;
use ax_snapshot::{Fate, Merged, Merger, OnConflict, Space, StoredChange, empty};
use ax_store::Record;
use rustix::fs::{Mode, OFlags};
use tokio::sync::mpsc;

use crate::error::{Error, Result, blocking};
use crate::files::Pin;
use crate::requests;
use crate::run::fold;
use crate::sandbox::{Plan, root};
use crate::server::Server;

/// One workspace of a run, or a folder in one, at one point of its log.
pub(crate) struct Workspace {
    pub(crate) space: Space,
    /// Where it is in the sandbox.
    pub(crate) path: String,
    pub(crate) first: SnapshotId,
    pub(crate) now: SnapshotId,
    /// What it last had in common with the folder that was asked about, and otherwise `first`.
    pub(crate) base: SnapshotId,
    pub(crate) linked: bool,
    pub(crate) belongs: Option<bool>,
    _pin: Pin,
}

impl Workspace {
    /// `at` is zero for now. An empty `path` means the workspace in which commands start, and `folder` may be empty.
    pub(crate) async fn of(
        server: &'static Server,
        record: &Record,
        at: Seq,
        path: &str,
        folder: &str,
    ) -> Result<Self> {
        let run = requests::open(server, record);
        // A conversation logs its files with every step, and a Task only now and then.
        let live = match run.live_sandbox().filter(|_| at == Seq(0) && record.name.kind == Kind::Task) {
            Some(live) => live.snapshot(&run).await.ok().filter(|_| run.live_sandbox().is_some()),
            None => None,
        };
        let last_seq = server.store.get(record.id).await?.ok_or_else(|| Error::not_found(&record.name))?.last_seq;
        if at > last_seq {
            return Err(Error::OutOfRange(format!(
                "seq {at} not found: the log of {} ends at {last_seq}",
                record.name
            )));
        }
        let state = fold(server, record.id, if at == Seq(0) { last_seq } else { at }).await?;
        let plan = Plan::of(&state);
        let path = if path.is_empty() { plan.cwd.clone() } else { format!("/{}", path.trim_matches('/')) };
        let mut files = live.unwrap_or(plan.files);
        // A Workspace that is not bound yet has no changes.
        files.entry(plan.cwd).or_insert_with(empty);
        // That volume lacks the image's own files, so there is nothing to compare with.
        files.remove(ROOT);
        let holder = files.iter().rfind(|(volume, _)| Path::new(&path).starts_with(volume));
        let Some((volume, &whole)) = holder else {
            let known = files.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            return Err(Error::NotFound(format!(
                "{} has no workspace at {path}; its files are in {known}",
                record.name
            )));
        };
        let (space, _pin) = (server.files.space(&record.name.atespace), server.files.pin(&record.name.atespace, whole));
        let (first, below) =
            (state.first_files.get(volume).copied().unwrap_or_else(empty), path[volume.len()..].to_owned());
        let reader = space.clone();
        let (first, now) =
            blocking(move || Ok::<_, Error>((part(&reader, first, &below)?, part(&reader, whole, &below)?))).await?;
        if first.is_none() && now.is_none() {
            return Err(Error::NotFound(format!("{} has no folder {path}", record.name)));
        }
        let (first, now) = (first.unwrap_or_else(empty), now.unwrap_or_else(empty));
        Ok(Self {
            space,
            base: state.folders.base(folder, &path).unwrap_or(first),
            linked: state.folders.is_linked(folder),
            belongs: state.folders.belong_in(folder),
            _pin,
            path,
            first,
            now,
        })
    }

    /// What leads from `old`, a snapshot of the same atespace, to `new`.
    pub(crate) async fn changes(&self, old: SnapshotId, new: SnapshotId) -> Result<Vec<StoredChange>> {
        let space = self.space.clone();
        blocking(move || space.changes(old, new)).await
    }

    /// Logs that the folder and the workspace now have `shared` in common too.
    pub(crate) async fn settle(
        &self,
        server: &'static Server,
        record: &Record,
        folder: &str,
        shared: Vec<StoredChange>,
    ) -> Result<()> {
        if shared.is_empty() && self.linked {
            return Ok(());
        }
        let (space, base, _hold) = (self.space.clone(), self.base, server.files.hold().await);
        let base = blocking(move || space.with_changes(base, &shared)).await?;
        let (folder, workspace) = (folder.into(), self.path.clone());
        let synced = Event::Synced { folder, workspace, base, before: None, receipt: String::new() };
        requests::open(server, record).decide(|state| state.check_alive().map(|()| vec![synced])).await.map(drop)
    }
}

/// The folder at `below` in a snapshot, as a snapshot.
fn part(space: &Space, whole: SnapshotId, below: &str) -> Result<Option<SnapshotId>> {
    let below = Path::new(below.trim_start_matches('/'));
    let (Some(parent), Some(name)) = (below.parent(), below.file_name()) else {
        return Ok((below == Path::new("")).then_some(whole));
    };
    Ok(space.subfolders(whole, parent)?.into_iter().find(|(found, _)| found == name).map(|(_, folder)| folder))
}

/// What became of a user's edits.
#[derive(Default)]
pub(crate) struct Pushed {
    pub(crate) taken: Vec<PathBuf>,
    pub(crate) conflicts: Vec<PathBuf>,
}

/// Merges what changed in the user's folder, which is now `snapshot`, into a conversation that is between turns. The
/// paths in `kept` are left alone.
pub(crate) async fn push(
    server: &'static Server,
    record: &Record,
    folder: &str,
    snapshot: SnapshotId,
    kept: &HashSet<PathBuf>,
) -> Result<Pushed> {
    let run = requests::open(server, record);
    let is_busy = async || Ok::<_, Error>(run.lock().await?.conversation.open_turn().is_some());
    if record.name.kind != Kind::Conversation || is_busy().await? {
        return Ok(Pushed::default());
    }
    let _workspace = run.workspace.lock().await;
    let workspace = Workspace::of(server, record, Seq(0), "", folder).await?;
    let mut changes = workspace.changes(workspace.base, snapshot).await?;
    let is_conflict_note = |path: &Path| path.extension().is_some_and(|extension| extension == "ax-conflict");
    changes.retain(|change| !kept.contains(&change.path) && !is_conflict_note(&change.path));
    if changes.is_empty() || is_busy().await? {
        return Ok(Pushed::default());
    }
    // The driver is what stops the sandbox again.
    let sandbox =
        run.ensure_sandbox().await.inspect(|_| run.kick())?.map_err(|outcome| Error::Internal(outcome.message))?;
    // The thread that may write in the sandbox is not one that may read the store.
    let (sender, items) = mpsc::channel(4);
    let (space, path, sent) = (workspace.space.clone(), workspace.path.clone(), changes.clone());
    tokio::task::spawn_blocking(move || {
        if let Err(error) = space.send(sent, |item| sender.blocking_send(Ok(item)).map_err(io::Error::other)) {
            let _ = sender.blocking_send(Err(error.into()));
        }
    });
    let fates = sandbox.sandbox.in_root(move |root| merge(root, &path, items)).await?;
    // If a crash comes between this and the next event, the same edits are pushed again and found to be there.
    run.save_files(&sandbox).await?;
    let mut pushed = Pushed::default();
    for (change, fate) in fates? {
        match fate {
            Ok(Merged::Present) => {}
            Ok(Merged::Taken | Merged::Combined) => pushed.taken.push(change.path),
            Ok(Merged::Conflict(_)) | Err(_) => pushed.conflicts.push(change.path),
        }
    }
    let conflicts: HashSet<_> = pushed.conflicts.iter().collect();
    changes.retain(|change| !conflicts.contains(&change.path));
    workspace.settle(server, record, folder, changes).await?;
    Ok(pushed)
}

fn merge(root: BorrowedFd<'_>, path: &str, mut items: mpsc::Receiver<Result<Item>>) -> Result<Vec<Fate>> {
    let top = root::open(root, path.as_ref(), OFlags::DIRECTORY, Mode::empty())?;
    Merger::new(top, &[], OnConflict::Skip).merge_all(|| items.blocking_recv().transpose(), |_| true)
}
