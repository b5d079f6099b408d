//! The RPCs that copy files into and out of runs.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, Read as _};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Arc;

use ax_core::id::{Atespace, ObjectId, Seq};
use ax_core::resource::Kind;
use ax_engine::caller::Caller;
use ax_engine::error::Error;
use ax_engine::files::{Read, RunFiles};
use ax_engine::placement::Logging;
use ax_engine::quota::Quotas;
use ax_engine::requests::Requests;
use ax_engine::sandboxes::{self, Edit};
use ax_engine::{actor, snapshots};
use ax_host::FileStore;
use ax_proto::v1::write_files_request::Request as Part;
use ax_proto::v1::{
    FileItem, ReadFilesRequest, SnapshotRequest, SnapshotResponse, UploadRequest, UploadResponse, WriteFilesRequest,
    WriteFilesResponse,
};
use ax_snapshot::Item;
use prost::Message;
use tokio::io::{AsyncSeekExt, AsyncWriteExt};
use tonic::Streaming;

use super::{first, new_call_id, run_of};
use crate::error::{Result, blocking, invalid};
use crate::replies::{Outbox, Replies, stream};

#[derive(Clone)]
pub(super) struct FilesApi {
    pub(super) requests: Arc<Requests>,
    pub(super) files: Arc<RunFiles>,
    pub(super) file_store: Arc<FileStore>,
    pub(super) quotas: Arc<Quotas>,
}

impl FilesApi {
    pub(super) async fn upload(
        self,
        mut requests: Streaming<UploadRequest>,
        outbox: Outbox<UploadResponse>,
    ) -> Result<()> {
        let mut request = first(&mut requests).await?;
        let atespace: Atespace = request.atespace.parse()?;
        let (space, mut storage) = (self.file_store.space(&atespace), self.quotas.storage_left(&atespace).await?);
        // A client can be arbitrarily slow, so its objects are pinned. A hold would delay collection.
        let pin = space.lease([]);
        let (mut batch, mut uncommitted) = (space.leased_batch(&pin), MarkOnDrop(None));
        loop {
            if !request.objects.is_empty() {
                uncommitted.0 = Some((self.file_store.clone(), atespace.clone()));
            }
            storage.take(request.objects.iter().map(Vec::len).sum())?;
            let (space, pin) = (space.clone(), pin.clone());
            let missing;
            (batch, missing) = blocking(move || {
                request.objects.iter().try_for_each(|object| batch.put(object).map(drop))?;
                if request.commit {
                    std::mem::replace(&mut batch, space.leased_batch(&pin)).commit()?;
                }
                let id = |bytes: &Vec<u8>| {
                    bytes[..].try_into().map(ObjectId).map_err(|_| invalid("an object's id has 32 bytes"))
                };
                let offered: Vec<ObjectId> = request.offered.iter().map(id).collect::<Result<_>>()?;
                Ok(batch.missing(&offered).map(|missing| (batch, missing))?)
            })
            .await?;
            uncommitted.0.take_if(|_| request.commit);
            outbox.send(UploadResponse { missing: missing.into_iter().map(|id| id.0.into()).collect() }).await?;
            let Some(next) = requests.message().await? else { return Ok(()) };
            request = next;
        }
    }

    pub(super) async fn snapshot(&self, caller: Caller, request: SnapshotRequest) -> Result<SnapshotResponse> {
        let record = run_of(&self.requests, caller, request.run.as_ref()).await?;

        let logging = if request.transient { Logging::Transient } else { Logging::Logged };
        let runs = &self.requests.runs;
        let (seq, state) = if request.memory {
            ax_engine::sandboxes::state_with_memory(&runs.open(&record)).await?
        } else {
            snapshots::state_now(runs, &record, logging).await?
        };
        snapshots::check_saved(&record.name, &state)?;
        let files = state.files.into_iter().map(|(path, snapshot)| (path, snapshot.to_string())).collect();
        Ok(SnapshotResponse { seq: seq.0, files })
    }

    pub(super) async fn read_files(&self, caller: Caller, request: ReadFilesRequest) -> Result<Replies<FileItem>> {
        let (record, files) = (run_of(&self.requests, caller, request.run.as_ref()).await?, self.files.clone());
        let read = Read { at: Seq(request.at), path: request.path, listing: request.listing };
        Ok(stream(|outbox| async move {
            Ok(files.read(&record, read, move |item| outbox.send_blocking(item.into())).await?)
        }))
    }

    pub(super) async fn write_files(
        &self,
        caller: Caller,
        mut requests: Streaming<WriteFilesRequest>,
    ) -> Result<WriteFilesResponse> {
        let Some(Part::Target(target)) = first(&mut requests).await?.request else {
            return Err(invalid("the first request of a copy has its target"));
        };
        let run = self.requests.runs.open(&run_of(&self.requests, caller, target.run.as_ref()).await?);
        let items = receive(requests, &self.file_store.folder, self.files.room_to_write(&run).await?).await?;
        let (files, name) = (self.files.clone(), OsString::from_vec(target.name));
        if run.name.kind == Kind::Sandbox {
            let id = if target.id.is_empty() { new_call_id() } else { target.id };
            let (path, items) = (OsString::from_vec(target.path).into(), Box::new(read_back(items)));
            return Ok(WriteFilesResponse {
                seq: sandboxes::edit(&run, id, target.user, path, Edit::Copy { name, items }).await?.0,
            });
        }
        // This runs in its own task, so that the write is logged even if the client disconnects.
        let seq = tokio::spawn(actor::inherit(async move {
            files.write(&run, &target.user, &target.path, name, read_back(items)).await.map(|()| run.last_seq())
        }))
        .await??;
        Ok(WriteFilesResponse { seq: seq.0 })
    }
}

/// Marks an atespace as having garbage if an upload breaks off before its commit.
struct MarkOnDrop(Option<(Arc<FileStore>, Atespace)>);

impl Drop for MarkOnDrop {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.0.as_ref().map(|(store, atespace)| store.marks.add(atespace)) {
            tracing::warn!("a broken upload stays until the next collection: {error}");
        }
    }
}

/// Keeps the items of a copy in a file until all have come, so that a stalled client holds no lock of the run.
async fn receive(mut requests: Streaming<WriteFilesRequest>, folder: &Path, mut room: u64) -> Result<File> {
    let mut file = tokio::io::BufWriter::new(tokio::fs::File::from_std(tempfile::tempfile_in(folder)?));
    while let Some(request) = requests.message().await? {
        let Some(Part::Item(item)) = request.request else {
            return Err(invalid("after its target, each request of a copy has an item"));
        };
        let bytes = item.encode_to_vec();
        take_room(&mut room, &bytes)?;
        file.write_all(&bytes.len().to_ne_bytes()).await?;
        file.write_all(&bytes).await?;
    }
    file.flush().await?;
    file.rewind().await?;
    Ok(file.into_inner().into_std().await)
}

pub(super) fn take_room(room: &mut u64, bytes: &[u8]) -> Result<()> {
    let why = "the copy is larger than the run's disk limit; raise resources.limits.disk (--disk)";
    *room = room.checked_sub(bytes.len() as u64).ok_or_else(|| Error::Conflict(why.into()))?;
    Ok(())
}

/// The items in a file that [`receive`] wrote.
fn read_back(file: File) -> impl Iterator<Item = Result<Item, ax_host::Error>> {
    let (mut file, mut length) = (BufReader::new(file), [0; size_of::<usize>()]);
    let mut next = move || {
        if file.fill_buf()?.is_empty() {
            return Ok(None);
        }
        file.read_exact(&mut length)?;
        let mut bytes = vec![0; usize::from_ne_bytes(length)];
        file.read_exact(&mut bytes)?;
        Ok(Some(FileItem::decode(&*bytes).map_err(std::io::Error::other)?.try_into()?))
    };
    std::iter::from_fn(move || next().transpose())
}
