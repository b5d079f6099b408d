//! The RPCs of `ax.v1.Sandboxes` that read, change and watch single paths.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use ax_core::id::Seq;
use ax_core::resource::Kind;
use ax_engine::caller::Caller;
use ax_engine::error::Error;
use ax_engine::ingress::Visit;
use ax_engine::sandboxes::{self, Edit, file_error};
use ax_engine::snapshots;
use ax_host::{Access, FileChange, FileKind, Watcher};
use ax_proto::v1::write_file_request::Request as Part;
use ax_proto::v1::{
    Done, EditFilesRequest, FileChanges, FileInfo, PathRequest, Piece, Ref, StatRequest, StatResponse,
    WriteFileRequest, edit_files_request, file_changes, file_info,
};
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};
use tonic::Streaming;

use super::files::take_room;
use super::sandboxes::{SandboxesApi, done};
use super::{first, run_of};
use crate::error::{Result, invalid};
use crate::replies::{Replies, stream};

const PIECE_BYTES: usize = 1 << 20;
const CHANGES_IN_MESSAGE: usize = 512;

fn path_of(bytes: Vec<u8>) -> PathBuf {
    OsString::from_vec(bytes).into()
}

/// An empty path would stand for the whole working folder.
fn path_to_change(bytes: Vec<u8>) -> Result<PathBuf> {
    if bytes.is_empty() { Err(invalid("the path is empty")) } else { Ok(path_of(bytes)) }
}

fn describe(ax_host::FileInfo { name, kind, size, mode, mtime_ns, uid, gid, .. }: ax_host::FileInfo) -> FileInfo {
    let (kind, target) = match kind {
        FileKind::File => (file_info::Kind::File, Vec::new()),
        FileKind::Folder => (file_info::Kind::Folder, Vec::new()),
        FileKind::Link(target) => (file_info::Kind::Link, target.into_vec()),
        FileKind::Other => (file_info::Kind::Other, Vec::new()),
    };
    FileInfo { name: name.into_vec(), kind: kind.into(), size, mode, mtime_ns, target, uid, gid }
}

impl SandboxesApi {
    /// A Sandbox itself, or else a copy of a run's files. Links and an image's own files are then as a command sees them.
    async fn visit(&self, caller: Caller, run: Option<&Ref>, at: u64) -> Result<Visit> {
        let (mut record, mut at) = (run_of(&self.requests, caller, run).await?, Seq(at));
        if at == Seq(0) && record.name.kind != Kind::Sandbox {
            record = snapshots::save(&self.requests.runs, &record).await?;
            at = record.last_seq;
        }
        match self.ingress.visit(&record, at).await {
            // A Sandbox that has ended, or is out of budget, cannot be woken. It still has its last files.
            Err(Error::Conflict(_)) if at == Seq(0) => {
                let record = run_of(&self.requests, caller, run).await?;
                Ok(self.ingress.visit(&record, record.last_seq).await?)
            }
            visit => Ok(visit?),
        }
    }

    pub(super) async fn read_file(&self, caller: Caller, request: PathRequest) -> Result<Replies<Piece>> {
        let (visit, path) = (self.visit(caller, request.run.as_ref(), request.at).await?, path_of(request.path));
        let file = visit.host().files_as(&request.user).open(&path, Access::Read, None).await;
        // The open file is all that is needed, so a slow reader keeps no sandbox.
        let mut file = tokio::fs::File::from_std(file.map_err(|error| file_error("read", &path, &error))?);
        Ok(stream(|outbox| async move {
            loop {
                let mut data = Vec::with_capacity(PIECE_BYTES);
                if file.read_buf(&mut data).await? == 0 {
                    return Ok(());
                }
                outbox.send(Piece { data }).await?;
            }
        }))
    }

    pub(super) async fn stat(&self, caller: Caller, request: StatRequest) -> Result<StatResponse> {
        let (visit, path) = (self.visit(caller, request.run.as_ref(), request.at).await?, path_of(request.path));
        let found = match request.list {
            true => visit
                .host()
                .files_as(&request.user)
                .entries(&path)
                .await
                .map_err(|error| file_error("list", &path, &error))?,
            false => {
                vec![
                    visit
                        .host()
                        .files_as(&request.user)
                        .stat(&path)
                        .await
                        .map_err(|error| file_error("describe", &path, &error))?,
                ]
            }
        };
        Ok(StatResponse { files: found.into_iter().map(describe).collect() })
    }

    /// The contents are kept in a file until all have come, so that a stalled client holds up nothing.
    pub(super) async fn write_file(&self, caller: Caller, mut requests: Streaming<WriteFileRequest>) -> Result<Done> {
        let Some(Part::Open(open)) = first(&mut requests).await?.request else {
            return Err(invalid("the first request of a write is `open`"));
        };
        let (run, path) = (self.open(caller, open.run.as_ref()).await?, path_to_change(open.path)?);
        let mut room = self.files.room_to_write(&run).await?;
        let mut file = tokio::fs::File::from_std(tempfile::tempfile_in(&self.file_store.folder)?);
        loop {
            match requests.message().await?.and_then(|request| request.request) {
                Some(Part::Data(data)) => {
                    take_room(&mut room, &data)?;
                    file.write_all(&data).await?;
                }
                Some(Part::End(_)) => break,
                Some(Part::Open(_)) | None => return Err(invalid("a write has `data` after `open`, and then `end`")),
            }
        }
        file.flush().await?;
        file.rewind().await?;
        let edit = Edit::Write { contents: file.into_std().await, mode: Some(open.mode).filter(|mode| *mode != 0) };
        done(&run, sandboxes::edit(&run, open.id, open.user, path, edit).await?).await
    }

    pub(super) async fn edit_files(&self, caller: Caller, request: EditFilesRequest) -> Result<Done> {
        let edit = match request.edit.ok_or_else(|| invalid("the request has no edit"))? {
            edit_files_request::Edit::MoveTo(to) => Edit::Move { to: path_to_change(to)? },
            edit_files_request::Edit::Remove(remove) => Edit::Remove { recursive: remove.recursive },
            edit_files_request::Edit::MakeFolder(_) => Edit::MakeFolder,
        };
        let run = self.open(caller, request.run.as_ref()).await?;
        done(&run, sandboxes::edit(&run, request.id, request.user, path_to_change(request.path)?, edit).await?).await
    }

    pub(super) async fn watch_files(&self, caller: Caller, request: PathRequest) -> Result<Replies<FileChanges>> {
        let record = run_of(&self.requests, caller, request.run.as_ref()).await?;
        if request.at != 0 || record.name.kind != Kind::Sandbox {
            return Err(invalid("only the present files of a Sandbox can be watched"));
        }
        let (ingress, mut visit) = (self.ingress.clone(), self.ingress.visit(&record, Seq(0)).await?);
        let path = path_of(request.path);
        let watcher = Watcher::start(visit.host(), request.user, path.clone(), true).await;
        let mut watcher = watcher.map_err(|error| file_error("watch", &path, &error))?;
        Ok(stream(|outbox| async move {
            outbox.send(FileChanges::default()).await?;
            loop {
                tokio::time::sleep(watcher.pause).await;
                let changes = match sandboxes::look(&mut watcher, visit.host()).await {
                    // A rewind or a suspension has ended the host. The next one shows what that changed.
                    Err(Error::Aborted(_)) if visit.host().process_count().await.is_err() => {
                        visit.host().usage.close();
                        visit = ingress.visit(&record, Seq(0)).await?;
                        continue;
                    }
                    changes => changes?,
                };
                let changes = Vec::from_iter(changes.into_iter().map(|FileChange { path, before, after }| {
                    let kind = match (before, after) {
                        (None, _) => file_changes::change::Kind::Created,
                        (_, None) => file_changes::change::Kind::Removed,
                        _ => file_changes::change::Kind::Modified,
                    };
                    file_changes::Change { kind: kind.into(), path: path.into_os_string().into_vec() }
                }));
                for some in changes.chunks(CHANGES_IN_MESSAGE) {
                    outbox.send(FileChanges { changes: some.into() }).await?;
                }
            }
        }))
    }
}
