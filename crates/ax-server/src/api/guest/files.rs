//! `ateenv.v1alpha.FileSystemService`.

use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use ax_proto::guest::file_system_service_server::FileSystemService;
use ax_proto::guest::{ReadFileRequest, ReadFileResponse, WriteFileRequest, WriteFileResponse};

use tokio::fs::File;
use tokio::io::AsyncReadExt;
use tokio::task::spawn_blocking;
use tonic::{Request, Streaming};

use super::Guests;
use crate::error::{Result, invalid};
use crate::replies::{Answer, Replies, answer, stream};
use ax_engine::error::Error;
use ax_engine::ingress::Visit;
use ax_host::Access;

const CHUNK: usize = 64 << 10;

/// Opens a file in the sandbox. If `mode` is not zero, a missing file is created.
async fn open(visit: &Visit, path: &str, access: Access, mode: u32) -> Result<File> {
    let opened = visit.host().files().open(path.as_ref(), access, Some(mode).filter(|mode| *mode != 0)).await;
    opened.map(File::from_std).map_err(|error| {
        let message = format!("cannot open {path:?}: {error}");
        match error.kind() {
            ErrorKind::NotFound => Error::NotFound(message).into(),
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Error::Denied(message).into(),
            _ => invalid(message),
        }
    })
}

#[tonic::async_trait]
impl FileSystemService for Guests {
    type ReadFileStream = Replies<ReadFileResponse>;

    async fn read_file(&self, request: Request<ReadFileRequest>) -> Answer<Self::ReadFileStream> {
        let (visit, request) = self.visit(request).await?;
        let mut file = open(&visit, &request.path, Access::Read, request.mode).await?;
        Ok(stream(|outbox| async move {
            let _visit = visit;
            loop {
                let mut chunk = Vec::with_capacity(CHUNK);
                if file.read_buf(&mut chunk).await? == 0 {
                    return Ok(());
                }
                outbox.send(ReadFileResponse { chunk }).await?;
            }
        })
        .into())
    }

    async fn write_file(&self, request: Request<Streaming<WriteFileRequest>>) -> Answer<WriteFileResponse> {
        let (visit, requests) = self.visit(request).await?;
        answer(write(visit, requests)).await
    }
}

async fn write(visit: Visit, mut requests: Streaming<WriteFileRequest>) -> Result<WriteFileResponse> {
    let first = requests.message().await?.ok_or_else(|| invalid("the stream names no file"))?;
    let offset: u64 = first.seek_offset.try_into().map_err(|_| invalid("seek_offset is negative"))?;
    let guard = visit.host().files().write_guard();
    let file = open(&visit, &first.path, Access::Write, if first.mode == 0 { 0o644 } else { first.mode }).await?;
    if offset == 0 {
        file.set_len(0).await?;
    }
    let file = Arc::new((file.into_std().await, guard));
    let (mut next, mut written) = (Some(first), 0);
    while let Some(request) = next {
        // Ending the sandbox does not stop the server's own writes, so the disk limit is checked here.
        if let Some(outcome) = visit.host().over_disk_limit() {
            return Err(Error::Exhausted(outcome.message).into());
        }
        let (file, at) = (file.clone(), offset + written);
        written += request.chunk.len() as u64;
        // A write that has begun goes on if the client leaves, and keeps the guard until it ends.
        spawn_blocking(move || file.0.write_all_at(&request.chunk, at)).await.map_err(std::io::Error::other)??;
        next = requests.message().await?;
    }
    Ok(WriteFileResponse { bytes_written: written.try_into().unwrap_or(i64::MAX) })
}
