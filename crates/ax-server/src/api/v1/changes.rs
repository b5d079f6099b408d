//! Diffs, pulls and pushes.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use ax_core::id::Seq;
use ax_proto::v1::pull_request::Scope;
use ax_proto::v1::pull_response::{Item, Start};
use ax_proto::v1::{
    DiffRequest, DiffResponse, PullRequest, PullResponse, PushRequest, PushResponse, SettleRequest, SettleResponse,
};
use ax_snapshot::{GitRef, empty};
use ax_store::Record;

use super::run_of;
use crate::api::Outbox;
use crate::caller::Caller;
use crate::changes::{self, Push, Workspace};
use crate::error::{Error, Result, blocking};
use crate::server::Server;

const PIECE_BYTES: usize = 1 << 20;
/// Enough to recognise a folder by.
const MOST_NAMES: usize = 1000;
const LONGEST_KEY: usize = 128;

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
    let plain =
        |path: PathBuf| match path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            true => Ok(path.components().filter(|part| *part != Component::CurDir).collect()),
            false => Err(Error::Invalid(format!(
                "{path:?} is outside the workspace: give a path from its top, without \"..\""
            ))),
        };
    from_wire::<Vec<_>>(paths).into_iter().map(plain).collect()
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
    let new = new.with_receipts(server, &record, &request.folder, request.receipts).await?;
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
    old.iter().chain([&new]).try_for_each(|workspace| workspace.saved.clone())?;
    let changes = new.changes(old.as_ref(), new.now, selection(request.paths)?).await?.changes;
    let (space, folder) = (new.space.clone(), new.origin.clone());
    blocking(move || {
        for stored in changes.into_iter().filter(|stored| stored.alters_contents()) {
            let patch = if request.names_only { Some(Vec::new()) } else { stored.patch(&space)? };
            let (too_large, patch) = (patch.is_none(), patch.unwrap_or_default());
            let mut pieces = patch.chunks(PIECE_BYTES).map(Vec::from);
            let (change, patch) = (Some(stored.change().into()), pieces.next().unwrap_or_default());
            outbox.send_blocking(DiffResponse { change, patch, too_large, folder: folder.clone() })?;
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
    // Logged first, or a crash could take from the run what the folder already has.
    let record = crate::live_files::save(server, &record).await?;
    let workspace = Workspace::of(server, &record, record.last_seq, &request.workspace, key(&request.folder)?).await?;
    workspace.caught_up.clone()?;
    let (scope, repository) = (request.scope(), PathBuf::from(OsString::from_vec(request.repository)));
    let workspace = workspace.with_receipts(server, &record, &request.folder, request.receipts).await?;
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
        Ok::<_, Error>(space.send(changes, send)?)
    })
    .await
}

pub(super) async fn settle(server: &'static Server, record: Record, request: SettleRequest) -> Result<SettleResponse> {
    if request.receipt.len() > LONGEST_KEY {
        return Err(Error::Invalid(format!("a receipt's id has at most {LONGEST_KEY} bytes")));
    }
    let (snapshot, _pin) = server.files.uploaded(&record.name.atespace, &request.snapshot).await?;
    let workspace = Workspace::of(server, &record, record.last_seq, &request.workspace, key(&request.folder)?).await?;
    let workspace = workspace.with_receipts(server, &record, &request.folder, request.receipts).await?;
    let mut shared = workspace.changes(None, snapshot, selection(request.paths)?).await?.changes;
    let left_out: HashSet<_> = from_wire(request.left_out);
    shared.retain(|change| !left_out.contains(&change.path));
    workspace.settle(server, &record, &request.folder, shared, request.receipt).await?;
    Ok(SettleResponse {})
}

pub(super) async fn push(server: &'static Server, record: Record, request: PushRequest) -> Result<PushResponse> {
    let workspace = Workspace::of(server, &record, record.last_seq, "", key(&request.folder)?).await?;
    let mut response = PushResponse { linked: workspace.linked, ..Default::default() };
    if !workspace.linked || (request.snapshot.is_empty() && request.withheld.is_empty()) {
        return Ok(response);
    }
    let workspace = workspace.with_receipts(server, &record, &request.folder, request.receipts.clone()).await?;
    if request.snapshot.is_empty() {
        response.never_sent = to_wire(workspace.never_sent(from_wire(request.withheld)).await?);
        return Ok(response);
    }
    let (snapshot, _pin) = server.files.uploaded(&record.name.atespace, &request.snapshot).await?;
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
        let PushRequest { folder, receipts, kept, known_commits, .. } = request;
        let pushed =
            changes::push(server, &record, Push { folder, snapshot, receipts, kept: from_wire(kept), known_commits })
                .await?;
        (response.taken, response.conflicts) = (to_wire(pushed.taken), to_wire(pushed.conflicts));
        (response.moved, response.diverged) = (refs_to_wire(pushed.moved), refs_to_wire(pushed.diverged));
    }
    Ok(response)
}
