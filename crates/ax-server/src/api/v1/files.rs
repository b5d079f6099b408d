//! Files on their way into and out of runs.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use ax_core::event::Files;
use ax_core::id::{Atespace, ObjectId, Seq};
use ax_core::resource::Kind;
use ax_core::spec::ROOT;
use ax_core::summary::Phase;
use ax_proto::v1::write_files_request::Request as Part;
use ax_proto::v1::{FileItem, ReadFilesRequest, SnapshotResponse, UploadRequest, UploadResponse, WriteFilesRequest};
use ax_snapshot::{Extractor, Item, Space};
use ax_store::Record;
use prost::Message;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use tokio::io::{AsyncSeekExt, AsyncWriteExt};
use tonic::Streaming;

use super::{first, run_of};
use crate::api::Outbox;
use crate::caller::Caller;
use crate::error::{Error, Result, blocking};
use crate::quota::Storage;
use crate::run::Run;
use crate::sandbox::{Logging, Plan, disk_limit};
use crate::server::Server;
use crate::{live_files, requests};

pub(super) async fn upload(
    server: &'static Server,
    mut requests: Streaming<UploadRequest>,
    outbox: Outbox<UploadResponse>,
) -> Result<()> {
    let mut request = first(&mut requests).await?;
    let atespace: Atespace = request.atespace.parse()?;
    let (space, mut storage) = (server.files.space(&atespace), Storage::left(server, &atespace).await?);
    let (_hold, mut batch) = (server.files.hold().await, space.batch());
    loop {
        if let Err(error) = storage.take(request.objects.iter().map(Vec::len).sum()) {
            return server.files.mark_garbage(&atespace).and(Err(error));
        }
        let space = space.clone();
        let missing;
        (batch, missing) = blocking(move || {
            request.objects.iter().try_for_each(|object| batch.put(object).map(drop))?;
            if request.commit {
                std::mem::replace(&mut batch, space.batch()).commit()?;
            }
            let id = |bytes: &Vec<u8>| {
                bytes
                    .as_slice()
                    .try_into()
                    .map(ObjectId)
                    .map_err(|_| Error::Invalid("an object's id has 32 bytes".into()))
            };
            let offered: Vec<ObjectId> = request.offered.iter().map(id).collect::<Result<_>>()?;
            Ok::<_, Error>((batch, space.missing(&offered)?))
        })
        .await?;
        outbox.send(UploadResponse { missing: missing.into_iter().map(|id| id.0.into()).collect() }).await?;
        let Some(next) = requests.message().await? else { return Ok(()) };
        request = next;
    }
}

/// `path` as the sandbox would take it from `cwd`, without looking at any file.
fn absolute(cwd: &str, path: &[u8]) -> PathBuf {
    let mut absolute = PathBuf::new();
    for part in Path::new(cwd).join(OsStr::from_bytes(path)).components() {
        match part {
            Component::ParentDir => drop(absolute.pop()),
            part => absolute.push(part),
        }
    }
    absolute
}

/// The innermost volume that holds `path`, and the path within it.
fn volume_of<'a>(files: &Files, path: &'a Path) -> Result<(ObjectId, &'a Path)> {
    files.iter().rev().find_map(|(volume, snapshot)| Some((*snapshot, path.strip_prefix(volume).ok()?))).ok_or_else(
        || {
            let kept: Vec<&str> = files.keys().map(String::as_str).collect();
            Error::Invalid(format!(
                "{} is not among the files that are kept, which are those in {}",
                path.display(),
                kept.join(", ")
            ))
        },
    )
}

pub(super) async fn snapshot(server: &'static Server, record: Record, transient: bool) -> Result<SnapshotResponse> {
    let logging = if transient { Logging::Transient } else { Logging::Logged };
    let (seq, state) = live_files::state_now(server, &record, logging).await?;
    live_files::check_saved(&record.name, &state)?;
    let files = state.files.into_iter().map(|(path, snapshot)| (path, snapshot.to_string())).collect();
    Ok(SnapshotResponse { seq: seq.0, files })
}

pub(super) async fn read(
    server: &'static Server,
    record: Record,
    request: ReadFilesRequest,
    outbox: Outbox<FileItem>,
) -> Result<()> {
    let state = live_files::state_at(server, &record, Seq(request.at)).await?;
    live_files::check_saved(&record.name, &state)?;
    let Plan { files, cwd, .. } = Plan::of(&state);
    let path = absolute(&cwd, &request.path);
    let _pins: Vec<_> = files.values().map(|snapshot| server.files.pin(&record.name.atespace, *snapshot)).collect();
    let (space, shown) = (server.files.space(&record.name.atespace), path.clone());
    match blocking(move || {
        if request.listing { list(&space, &files, &path, &outbox) } else { walk(&space, &files, &path, &outbox) }
    })
    .await
    {
        Err(Error::NotFound(_)) => Err(Error::NotFound(format!("{} has no file {}", record.name, shown.display()))),
        other => other,
    }
}

/// Whether `item` stands for something of the image that was removed. Only the volume `/` has such marks.
fn is_removal(item: &Item, path: &Path, within_volume: &Path) -> bool {
    path == Path::new(ROOT).join(within_volume) && item.marks_removal()
}

fn list(space: &Space, files: &Files, path: &Path, outbox: &Outbox<FileItem>) -> Result<()> {
    let (snapshot, within) = volume_of(files, path)?;
    Ok(space
        .list(snapshot, within)?
        .into_iter()
        .filter(|item| !is_removal(item, path, within))
        .try_for_each(|item| outbox.send_blocking(item.into()))?)
}

/// Sends the tree at `path`, and then the volumes that are mounted below it.
fn walk(space: &Space, files: &Files, path: &Path, outbox: &Outbox<FileItem>) -> Result<()> {
    let (snapshot, within) = volume_of(files, path)?;
    let mut is_there = false;
    space.walk(snapshot, within, |item| match is_removal(&item, path, within) {
        true => Ok(()),
        false => outbox.send_blocking(item.into()).inspect(|()| is_there = true),
    })?;
    if !is_there {
        return Err(ax_snapshot::Error::NotFound(path.into()).into());
    }
    for (volume, snapshot) in files {
        let Some(below) = Path::new(volume).strip_prefix(path).ok().filter(|below| !below.as_os_str().is_empty())
        else {
            continue;
        };
        space.walk(*snapshot, Path::new(""), |mut item| {
            if let Item::Folder { path, .. } | Item::File { path, .. } | Item::Link { path, .. } = &mut item {
                *path = below.components().chain(path.components()).collect();
            }
            outbox.send_blocking(item.into())
        })?;
    }
    Ok(())
}

pub(super) async fn write(
    server: &'static Server,
    caller: Caller,
    mut requests: Streaming<WriteFilesRequest>,
) -> Result<()> {
    let Some(Part::Target(target)) = first(&mut requests).await?.request else {
        return Err(Error::Invalid("the first request of a copy has its target".into()));
    };
    let run = requests::open(server, &run_of(server, caller, target.run.as_ref()).await?);
    until_writable(&run).await?;
    let limit = disk_limit(server, run.lock().await?.summary.profile().resources.limits.disk.as_ref());
    let items = receive(requests, &server.files.folder, limit).await?;
    until_writable(&run).await?;
    let _workspace = run.workspace.lock().await;
    let plan = Plan::of(&*run.lock().await?);
    let (path, name) = (absolute(&plan.cwd, &target.path), OsString::from_vec(target.name));
    let sandbox = match run.name.kind {
        Kind::Task => run
            .live_sandbox()
            .ok_or_else(|| Error::Conflict(format!("{} is not running, so its files cannot change", run.name)))?,
        _ => {
            volume_of(&plan.files, &path)?;
            // The driver is what stops the sandbox again.
            let sandbox = run.ensure_sandbox().await.inspect(|_| run.kick())?;
            sandbox.map_err(|outcome| Error::Internal(outcome.message))?
        }
    };

    let written = sandbox.sandbox.in_root(move |root| extract(root, &path, &name, items)).await;
    run.save_files(&sandbox).await?;
    written?
}

/// Keeps the items of a copy in a file until all have come, so that a stalled client holds no lock of the run.
async fn receive(mut requests: Streaming<WriteFilesRequest>, folder: &Path, mut room: u64) -> Result<File> {
    let mut file = tokio::io::BufWriter::new(tokio::fs::File::from_std(tempfile::tempfile_in(folder)?));
    while let Some(WriteFilesRequest { request: Some(Part::Item(item)) }) = requests.message().await? {
        let bytes = item.encode_to_vec();
        room = room.checked_sub(bytes.len() as u64).ok_or_else(|| {
            Error::Conflict("the copy is larger than the run's disk limit; raise resources.limits.disk (--disk)".into())
        })?;
        file.write_all(&bytes.len().to_ne_bytes()).await?;
        file.write_all(&bytes).await?;
    }
    file.flush().await?;
    file.rewind().await?;
    Ok(file.into_inner().into_std().await)
}

/// A Task shows as running a moment before it has its sandbox.
async fn until_writable(run: &Arc<Run>) -> Result<()> {
    let mut changes = run.changes();
    loop {
        changes.mark_unchanged();
        let log = run.lock().await?;
        if run.name.kind == Kind::Conversation && crate::workspaces::is_due(&log) {
            return Err(Error::Conflict(format!("{} has no files until a turn has prepared its Workspaces", run.name)));
        }
        let is_running = run.name.kind == Kind::Task && log.summary.status.phase == Phase::Running;
        if !is_running || run.live_sandbox().is_some() {
            return Ok(());
        }
        drop(log);
        run.server.draining.run_until_cancelled(changes.changed()).await.ok_or(Error::Stopping)?.ok();
    }
}

/// `items` is the file that [`receive`] wrote.
fn extract(root: BorrowedFd<'_>, path: &Path, name: &OsStr, items: File) -> Result<()> {
    let open = |folder: &Path| {
        openat2(
            root,
            folder,
            OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
            ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS,
        )
    };
    let (parent, name) = match (open(path), path.parent().zip(path.file_name())) {
        (Ok(folder), _) => (Ok(folder), name),
        (Err(_), Some((parent, name))) => (open(parent), name),
        (error, None) => (error, name),
    };
    let parent = parent.map_err(|error| Error::NotFound(format!("cannot write {}: {error}", path.display())))?;
    let mut extractor = Extractor::new(parent, name, None);
    let (mut items, mut length) = (BufReader::new(items), [0; size_of::<usize>()]);
    while !items.fill_buf()?.is_empty() {
        items.read_exact(&mut length)?;
        let mut bytes = vec![0; usize::from_ne_bytes(length)];
        items.read_exact(&mut bytes)?;
        extractor.push(FileItem::decode(&*bytes).map_err(std::io::Error::other)?.try_into()?)?;
    }
    Ok(extractor.finish()?)
}
