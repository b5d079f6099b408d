//! Diffs, pulls and pushes.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use ax_core::id::Seq;
use ax_proto::v1::diff_response::Summary;
use ax_proto::v1::pull_request::Scope;
use ax_proto::v1::pull_response::{Item, Start};
use ax_proto::v1::{
    DiffRequest, DiffResponse, PullRequest, PullResponse, PushRequest, PushResponse, SettleRequest, SettleResponse,
};
use ax_snapshot::{Comparison, GitRef, empty};
use ax_store::Record;

use super::{LONGEST_KEY, folder_key, run_of};
use crate::error::{Result, blocking, invalid};
use crate::replies::{Outbox, Replies, stream};
use ax_engine::caller::Caller;
use ax_engine::files::RunFiles;
use ax_engine::files::changes::{Push, Receipt, Workspace};
use ax_engine::requests::Requests;
use ax_engine::{actor, snapshots};
use ax_host::FileStore;

const PIECE_BYTES: usize = 1 << 20;
/// The most names to send, which is enough to recognise a folder.
const MOST_NAMES: usize = 1000;

#[derive(Clone)]
pub(super) struct ChangesApi {
    pub(super) requests: Arc<Requests>,
    pub(super) files: Arc<RunFiles>,
    pub(super) file_store: Arc<FileStore>,
}

fn receipts(sent: Vec<ax_proto::v1::Receipt>) -> Vec<Receipt> {
    let read = |ax_proto::v1::Receipt { id, workspace, history, paths, all_but, within }| Receipt {
        id,
        workspace,
        history,
        paths,
        all_but,
        within,
    };
    sent.into_iter().map(read).collect()
}

fn to_wire(paths: impl IntoIterator<Item = PathBuf>) -> Vec<Vec<u8>> {
    paths.into_iter().map(|path| path.into_os_string().into_vec()).collect()
}

fn from_wire<T: FromIterator<PathBuf>>(paths: Vec<Vec<u8>>) -> T {
    paths.into_iter().map(|path| OsString::from_vec(path).into()).collect()
}

fn refs_to_wire(refs: Vec<GitRef>) -> Vec<ax_proto::v1::GitRef> {
    refs.into_iter().map(Into::into).collect()
}

/// The paths that a request is limited to, without `.` and final slashes.
fn selection(paths: Vec<Vec<u8>>) -> Result<Vec<PathBuf>> {
    let plain = |path: PathBuf| match path
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
    {
        true => Ok(path.components().filter(|part| *part != Component::CurDir).collect()),
        false => Err(invalid(format!("{path:?} is outside the workspace: give a path from its top, without \"..\""))),
    };
    from_wire::<Vec<_>>(paths).into_iter().map(plain).collect()
}

impl ChangesApi {
    pub(super) async fn diff(self, caller: Caller, request: DiffRequest, outbox: Outbox<DiffResponse>) -> Result<()> {
        let record = run_of(&self.requests, caller, request.run.as_ref()).await?;
        let new =
            Workspace::to_compare(&self.files, &record, Seq(request.at), &request.workspace, &request.folder).await?;
        let new = new.with_receipts(&self.files, &record, &request.folder, receipts(request.receipts)).await?;
        let old = match &request.from {
            Some(from) => {
                let from = run_of(&self.requests, caller, Some(from)).await?;
                if from.name.atespace != record.name.atespace {
                    return Err(invalid("only runs of one atespace can be compared"));
                }
                Some(Workspace::to_compare(&self.files, &from, Seq(request.from_at), &request.workspace, "").await?)
            }
            None => None,
        };
        old.iter().chain([&new]).try_for_each(|workspace| workspace.saved.clone())?;
        let Comparison { mut changes, repositories, .. } =
            new.compare(old.as_ref(), new.now, selection(request.paths)?, request.everything).await?;
        if request.everything {
            let (workspace, files, repositories) = (new.path.clone(), changes.len() as u64, to_wire(repositories));
            let summary = Some(Summary { workspace, files, repositories });
            outbox.send(DiffResponse { summary, ..Default::default() }).await?;
        } else {
            changes.retain(|stored| stored.alters_contents());
        }
        let (space, folder) = (new.space.clone(), new.origin.clone());
        blocking(move || {
            for stored in changes {
                let patch = if request.names_only { Some(Vec::new()) } else { stored.patch(&space)? };
                let (too_large, patch) = (patch.is_none(), patch.unwrap_or_default());
                let mut pieces = patch.chunks(PIECE_BYTES).map(Vec::from);
                let (change, patch) = (Some(stored.change().into()), pieces.next().unwrap_or_default());
                let (folder, ignored, [old_mode, new_mode]) = (folder.clone(), stored.is_ignored, stored.modes());
                let summary = None;
                outbox.send_blocking(DiffResponse {
                    change,
                    patch,
                    too_large,
                    folder,
                    ignored,
                    old_mode,
                    new_mode,
                    summary,
                })?;
                pieces.try_for_each(|patch| outbox.send_blocking(DiffResponse { patch, ..Default::default() }))?;
            }
            Ok(())
        })
        .await
    }

    pub(super) async fn pull(&self, caller: Caller, request: PullRequest) -> Result<Replies<PullResponse>> {
        let record = run_of(&self.requests, caller, request.run.as_ref()).await?;
        Ok(stream(|outbox| self.clone().send_pull(record, request, outbox)))
    }

    async fn send_pull(self, record: Record, request: PullRequest, outbox: Outbox<PullResponse>) -> Result<()> {
        // Log the files first, or a crash could roll the run back behind what the user's folder has received.
        let record = snapshots::save(&self.requests.runs, &record).await?;
        let workspace =
            Workspace::of(&self.files, &record, record.last_seq, &request.workspace, folder_key(&request.folder)?)
                .await?;
        workspace.caught_up.clone().and(workspace.holds_work.clone())?;
        let (scope, repository) = (request.scope(), PathBuf::from(OsString::from_vec(request.repository)));
        let workspace =
            workspace.with_receipts(&self.files, &record, &request.folder, receipts(request.receipts)).await?;
        let mut found = match scope {
            Scope::Files => workspace.changes(None, workspace.now, selection(request.paths)?).await?,
            _ => Default::default(),
        };
        blocking(move || {
            let Workspace { space, first, base, now, belongs, .. } = &workspace;
            let send = |item| outbox.send_blocking(PullResponse { item: Some(item) });
            let mut refs = Vec::<GitRef>::new();
            for top in &found.repositories {
                refs.extend(space.agents_references(top, [*first, workspace.last_sent()], *now)?);
            }
            let head = refs.iter().find(|found| found.name == "HEAD" && found.repository == Path::new(""));
            send(Item::Start(Start {
                snapshot: now.to_string(),
                foreign: *belongs == Some(false),
                names: to_wire(space.names(*base)?.into_iter().take(if belongs.is_none() { MOST_NAMES } else { 0 })),
                commit: head.map(|head| head.id.clone()).unwrap_or_default(),
                workspace: workspace.path.clone(),
                history: workspace.marks.clone(),
                refs: refs_to_wire(refs),
                newly_ignored: to_wire(found.newly_ignored.into_iter().take(MOST_NAMES)),
            }))?;
            let changes = match scope {
                Scope::Files => {
                    workspace.protect_users_work(&mut found.changes)?;
                    found.changes
                }
                Scope::NewGitObjects => space.new_files(&repository.join(".git/objects"), *first, *now)?,
                Scope::AllGitObjects => space.new_files(&repository.join(".git/objects"), empty(), *now)?,
                Scope::NewLfsObjects => space.new_files(&repository.join(".git/lfs/objects"), *first, *now)?,
            };
            Ok(space.send(changes, send)?)
        })
        .await
    }

    pub(super) async fn settle(&self, caller: Caller, request: SettleRequest) -> Result<SettleResponse> {
        let record = run_of(&self.requests, caller, request.run.as_ref()).await?;
        if request.receipt.len() > LONGEST_KEY {
            return Err(invalid(format!("a receipt's id has at most {LONGEST_KEY} bytes")));
        }
        let snapshot = super::optional(&request.snapshot)?.unwrap_or_else(empty);
        let _pin = self.file_store.pin_uploaded(&record.name.atespace, snapshot).await?;
        let workspace =
            Workspace::of(&self.files, &record, record.last_seq, &request.workspace, folder_key(&request.folder)?)
                .await?;
        let workspace =
            workspace.with_receipts(&self.files, &record, &request.folder, receipts(request.receipts)).await?;
        let mut shared = workspace.changes(None, snapshot, selection(request.paths)?).await?.changes;
        let left_out: HashSet<_> = from_wire(request.left_out);
        shared.retain(|change| !left_out.contains(&change.path));
        workspace.settle(&self.files, &record, &request.folder, (snapshot, shared), request.receipt).await?;
        Ok(SettleResponse {})
    }

    pub(super) async fn push(&self, caller: Caller, request: PushRequest) -> Result<PushResponse> {
        let record = run_of(&self.requests, caller, request.run.as_ref()).await?;
        // This runs in its own task, so that the merge is logged even if the client disconnects.
        tokio::spawn(actor::inherit(self.clone().take_push(record, request))).await?
    }

    async fn take_push(self, record: Record, request: PushRequest) -> Result<PushResponse> {
        let workspace = Workspace::of(&self.files, &record, record.last_seq, "", folder_key(&request.folder)?).await?;
        let mut response = PushResponse { linked: workspace.linked, ..Default::default() };
        if !workspace.linked || (request.snapshot.is_empty() && request.withheld.is_empty()) {
            return Ok(response);
        }
        let workspace =
            workspace.with_receipts(&self.files, &record, &request.folder, receipts(request.receipts.clone())).await?;
        if request.snapshot.is_empty() {
            response.never_sent = to_wire(workspace.never_sent(from_wire(request.withheld)).await?);
            return Ok(response);
        }
        let snapshot = super::optional(&request.snapshot)?.unwrap_or_else(empty);
        let _pin = self.file_store.pin_uploaded(&record.name.atespace, snapshot).await?;
        if !request.deletions_checked {
            let edits = workspace.edits(snapshot).await?;
            if edits.files.is_empty() && edits.committed.is_empty() {
                return Ok(response);
            }
            response.missing =
                to_wire(edits.files.into_iter().filter(|change| change.is_deletion()).map(|change| change.path));
            response.refs = refs_to_wire(workspace.agents_commits(edits.committed).await?);
        }
        if response.missing.is_empty() && response.refs.is_empty() {
            let PushRequest { folder, receipts: sent, kept, known_commits, .. } = request;
            let push = Push { folder, snapshot, receipts: receipts(sent), kept: from_wire(kept), known_commits };
            let pushed = self.files.push(&record, push).await?;
            (response.taken, response.conflicts) = (to_wire(pushed.taken), to_wire(pushed.conflicts));
            (response.moved, response.diverged) = (refs_to_wire(pushed.moved), refs_to_wire(pushed.diverged));
        }
        Ok(response)
    }
}
