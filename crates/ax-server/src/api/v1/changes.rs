//! Diffs, pulls and pushes.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use ax_api::v1::pull_request::Scope;
use ax_api::v1::pull_response::{Item, Start};
use ax_api::v1::{
    DiffRequest, DiffResponse, PullRequest, PullResponse, PushRequest, PushResponse, SettleRequest, SettleResponse,
};
use ax_core::id::Seq;
use ax_snapshot::empty;
use ax_store::Record;

use super::run_of;
use crate::api::Outbox;
use crate::caller::Caller;
use crate::changes::{self, Workspace};
use crate::error::{Error, Result, blocking};
use crate::server::Server;

const PIECE_BYTES: usize = 1 << 20;
/// Enough to recognise a folder by.
const MOST_NAMES: usize = 1000;
const LONGEST_KEY: usize = 128;

fn to_wire(paths: impl IntoIterator<Item = PathBuf>) -> Vec<Vec<u8>> {
    paths.into_iter().map(|path| path.into_os_string().into_vec()).collect()
}

fn from_wire(paths: Vec<Vec<u8>>) -> HashSet<PathBuf> {
    paths.into_iter().map(|path| OsString::from_vec(path).into()).collect()
}

/// The key of the folder that a new run's files are from, which may be empty.
pub(super) fn origin(folder: String) -> Result<String> {
    if folder.is_empty() { Ok(folder) } else { key(&folder).map(Into::into) }
}

fn key(folder: &str) -> Result<&str> {
    let fits = (1..=LONGEST_KEY).contains(&folder.len());
    fits.then_some(folder).ok_or_else(|| Error::Invalid(format!("a folder's key has 1 to {LONGEST_KEY} bytes")))
}

pub(super) async fn diff(
    server: &'static Server,
    caller: Caller,
    request: DiffRequest,
    outbox: Outbox<DiffResponse>,
) -> Result<()> {
    let record = run_of(server, caller, request.run.as_ref()).await?;
    let new = Workspace::of(server, &record, Seq(request.at), &request.workspace, &request.folder).await?;
    let old = match &request.from {
        Some(from) => {
            let from = run_of(server, caller, Some(from)).await?;
            if from.name.atespace != record.name.atespace {
                return Err(Error::Invalid("only runs of one atespace can be compared".into()));
            }
            Some(Workspace::of(server, &from, Seq(request.from_at), &request.workspace, "").await?)
        }
        None => None,
    };
    let changes = new.changes(old.as_ref().map_or(new.base, |old| old.now), new.now).await?;
    let space = new.space.clone();
    blocking(move || {
        for stored in changes {
            let patch = if request.names_only { Some(Vec::new()) } else { stored.patch(&space)? };
            let (too_large, patch) = (patch.is_none(), patch.unwrap_or_default());
            let mut pieces = patch.chunks(PIECE_BYTES).map(Vec::from);
            let (change, patch) = (Some(stored.change().into()), pieces.next().unwrap_or_default());
            outbox.send_blocking(DiffResponse { change, patch, too_large })?;
            pieces.try_for_each(|patch| outbox.send_blocking(DiffResponse { patch, ..Default::default() }))?;
        }
        Ok::<_, Error>(())
    })
    .await
}

pub(super) async fn pull(
    server: &'static Server,
    record: Record,
    request: PullRequest,
    outbox: Outbox<PullResponse>,
) -> Result<()> {
    let workspace = Workspace::of(server, &record, Seq(0), &request.workspace, key(&request.folder)?).await?;
    blocking(move || {
        let Workspace { space, first, base, now, belongs, .. } = &workspace;
        let send = |item| outbox.send_blocking(PullResponse { item: Some(item) });
        let (head, first_head) = (space.git_head(*now)?, space.git_head(*first)?);
        send(Item::Start(Start {
            snapshot: now.to_string(),
            foreign: *belongs == Some(false),
            names: to_wire(space.names(*base)?.into_iter().take(if belongs.is_none() { MOST_NAMES } else { 0 })),
            commit: head.filter(|head| Some(head) != first_head.as_ref()).unwrap_or_default(),
            ..Start::default()
        }))?;
        let changes = match request.scope() {
            Scope::Files => space.changes(*base, *now)?,
            Scope::NewGitObjects => space.git_objects(*first, *now)?,
            Scope::AllGitObjects => space.git_objects(empty(), *now)?,
            Scope::NewLfsObjects => return Err(Error::Invalid("this server does not send LFS objects".into())),
        };
        Ok::<_, Error>(space.send(changes, send)?)
    })
    .await
}

pub(super) async fn settle(server: &'static Server, record: Record, request: SettleRequest) -> Result<SettleResponse> {
    let (snapshot, _pin) = server.files.uploaded(&record.name.atespace, &request.snapshot).await?;
    let workspace = Workspace::of(server, &record, record.last_seq, &request.workspace, key(&request.folder)?).await?;
    let (mut shared, left_out) = (workspace.changes(workspace.base, snapshot).await?, from_wire(request.left_out));
    shared.retain(|change| !left_out.contains(&change.path));
    workspace.settle(server, &record, &request.folder, shared).await?;
    Ok(SettleResponse {})
}

pub(super) async fn push(server: &'static Server, record: Record, request: PushRequest) -> Result<PushResponse> {
    let workspace = Workspace::of(server, &record, record.last_seq, "", key(&request.folder)?).await?;
    let mut response = PushResponse { linked: workspace.linked, ..Default::default() };
    if !workspace.linked || request.snapshot.is_empty() {
        return Ok(response);
    }
    let (snapshot, _pin) = server.files.uploaded(&record.name.atespace, &request.snapshot).await?;
    if !request.deletions_checked {
        let changes = workspace.changes(workspace.base, snapshot).await?;
        if changes.is_empty() {
            return Ok(response);
        }
        response.missing = to_wire(changes.into_iter().filter(|change| change.is_deletion()).map(|change| change.path));
    }
    if response.missing.is_empty() {
        let pushed = changes::push(server, &record, &request.folder, snapshot, &from_wire(request.kept)).await?;
        (response.taken, response.conflicts) = (to_wire(pushed.taken), to_wire(pushed.conflicts));
    }
    Ok(response)
}
