//! `ateenv.v1alpha.FileSystemService`.

use std::io::{self, ErrorKind, SeekFrom};
use std::os::fd::BorrowedFd;
use std::path::Path;

use ax_proto::guest::file_system_service_server::FileSystemService;
use ax_proto::guest::{ReadFileRequest, ReadFileResponse, WriteFileRequest, WriteFileResponse};
use rustix::fs::{Mode, OFlags, PROC_SUPER_MAGIC, fchmod, fstatfs};
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};
use tonic::{Request, Status, Streaming};

use super::{Guests, Visit};
use crate::api::{Answer, Replies, reply, stream};
use crate::error::{Error, Result};
use crate::sandbox::root;

const CHUNK: usize = 64 << 10;

/// With a mode, a file that is missing is made, along with its folders.
fn open_in(root: BorrowedFd<'_>, path: &Path, access: OFlags, mode: Option<Mode>) -> io::Result<std::fs::File> {
    // Opening a FIFO must not wait for its other end.
    let flags = access | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = std::fs::File::from(match (root::open(root, path, flags, Mode::empty()), mode) {
        (Err(error), Some(mode)) if error.kind() == ErrorKind::NotFound => {
            root::make_folders(root, path.parent().unwrap_or(path))?;
            let made = root::open(root, path, flags | OFlags::CREATE, mode)?;
            fchmod(&made, mode)?;
            made
        }
        (opened, _) => opened?,
    });
    // /proc would answer to the server's privileges, and not to the sandbox's.
    if !file.metadata()?.is_file() || fstatfs(&file)?.f_type == PROC_SUPER_MAGIC {
        return Err(io::Error::other("it is not a regular file"));
    }
    Ok(file)
}

async fn open(visit: &Visit, path: &str, access: OFlags, mode: u32) -> Result<File> {
    let (absolute, mode) = (visit.sandbox.cwd.join(path), (mode != 0).then(|| Mode::from_raw_mode(mode & 0o777)));
    let opened = visit.sandbox.sandbox.in_root(move |root| open_in(root, &absolute, access, mode)).await?;
    opened.map(File::from_std).map_err(|error| {
        let message = format!("cannot open {path:?}: {error}");
        match error.kind() {
            ErrorKind::NotFound => Error::NotFound(message),
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Error::Denied(message),
            _ => Error::Invalid(message),
        }
    })
}

#[tonic::async_trait]
impl FileSystemService for Guests {
    type ReadFileStream = Replies<ReadFileResponse>;

    async fn read_file(&self, request: Request<ReadFileRequest>) -> Answer<Self::ReadFileStream> {
        let (visit, request) = self.visit(request).await?;
        let mut file = open(&visit, &request.path, OFlags::RDONLY, request.mode).await?;
        stream(|outbox| async move {
            let _visit = visit;
            loop {
                let mut chunk = Vec::with_capacity(CHUNK);
                if file.read_buf(&mut chunk).await? == 0 {
                    return Ok::<_, Error>(());
                }
                outbox.send(ReadFileResponse { chunk }).await?;
            }
        })
    }

    async fn write_file(&self, request: Request<Streaming<WriteFileRequest>>) -> Answer<WriteFileResponse> {
        let (visit, mut requests) = self.visit(request).await?;
        let first = requests.message().await?.ok_or_else(|| Status::invalid_argument("the stream names no file"))?;
        let offset: u64 =
            first.seek_offset.try_into().map_err(|_| Status::invalid_argument("seek_offset is negative"))?;
        let mut file =
            open(&visit, &first.path, OFlags::WRONLY, if first.mode == 0 { 0o644 } else { first.mode }).await?;
        if offset == 0 {
            file.set_len(0).await?;
        }
        file.seek(SeekFrom::Start(offset)).await?;
        let (mut next, mut written) = (Some(first), 0);
        while let Some(request) = next {
            // The end of the sandbox does not stop the server's writes, so its disk limit has to.
            if let Some(outcome) = visit.sandbox.over_disk_limit() {
                return Err(Status::resource_exhausted(outcome.message));
            }
            file.write_all(&request.chunk).await?;
            written += request.chunk.len();
            next = requests.message().await?;
        }
        file.flush().await?;
        reply(WriteFileResponse { bytes_written: written.try_into().unwrap_or(i64::MAX) })
    }
}
