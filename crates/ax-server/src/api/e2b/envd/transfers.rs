//! `/files`, which uploads and downloads whole files.

use std::fs::File;
use std::io::{self, Seek, Write};

use ax_engine::error::Error;
use ax_engine::sandboxes::{Edit, file_error};
use ax_host::Access;
use axum::body::Body;
use axum::extract::RawQuery;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use flate2::write::MultiGzDecoder;
use futures::{Stream, TryStreamExt};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;

use super::{Call, Result};
use crate::api::e2b::access::FILE_PARAMETERS;
use crate::api::query::{json_response, parameters};
use crate::error::{blocking, invalid};
use crate::wire::e2b::{Failure, header};

const PIECE_BYTES: usize = 256 << 10;
/// An agent wrote the file, and the server's pages have the same origin. No browser may take it for a page.
const NOT_A_PAGE: [(&str, &str); 3] = [
    ("content-type", "application/octet-stream"),
    ("x-content-type-options", "nosniff"),
    ("content-security-policy", "sandbox"),
];

fn path_in(query: &RawQuery) -> Result<Option<String>> {
    let [path, ..] = parameters(query, FILE_PARAMETERS)?;
    Ok(path.into_iter().next().filter(|path| !path.is_empty()))
}

pub(super) async fn download(call: Call, query: RawQuery) -> Result<Response> {
    let files = call.files().await?;
    let path = files.resolve(&path_in(&query)?.unwrap_or_default());
    let file = files.api().open(&path, Access::Read, None).await.map_err(|error| file_error("read", &path, &error))?;
    // The open file is all that is needed, so a slow reader keeps no sandbox awake. One that grows is sent as it was.
    let size = file.metadata()?.len();
    let pieces = ReaderStream::with_capacity(tokio::fs::File::from_std(file).take(size), PIECE_BYTES);
    Ok((NOT_A_PAGE, if size == 0 { Body::empty() } else { Body::from_stream(pieces) }).into_response())
}

pub(super) async fn upload(call: Call, query: RawQuery, headers: HeaderMap, body: Body) -> Result<Response> {
    if headers.keys().any(|name| name.as_str().starts_with("x-metadata-")) {
        return Err(invalid("ax keeps no metadata for a file; leave it out").into());
    }
    let (path, pieces) = (path_in(&query)?, body.into_data_stream());
    let no_path = || invalid("the upload names no path");
    let encoding = header(&headers, CONTENT_ENCODING.as_str()).filter(|encoding| *encoding != "identity");
    let boundary = header(&headers, CONTENT_TYPE.as_str()).and_then(|kind| multer::parse_boundary(kind).ok());
    let mut written = Vec::new();
    match (boundary, encoding) {
        (None, None | Some("gzip")) => {
            written.push(write(&call, &path.ok_or_else(no_path)?, pieces, encoding.is_some()).await?);
        }
        (Some(boundary), None) => {
            let mut form = multer::Multipart::new(pieces, boundary);
            while let Some(field) = form.next_field().await.map_err(broke_off)? {
                if field.name() == Some("file") {
                    let path = path.clone().or_else(|| field.file_name().map(unescape)).ok_or_else(no_path)?;
                    written.push(write(&call, &path, field, false).await?);
                }
            }
        }
        _ => return Err(invalid("ax takes a form that is not compressed, or one file that may have gzip").into()),
    }
    Ok(json_response(&written.into()))
}

/// Undoes what HTML's rules for forms, and Python's client, do to a file's name.
fn unescape(name: &str) -> String {
    name.replace("%22", "\"").replace("%0A", "\n").replace("%0D", "\r").replace("\\\\", "\\")
}

fn broke_off(error: impl std::fmt::Display) -> Failure {
    invalid(format!("the upload cannot be read: {error}")).into()
}

/// The contents are kept in a file until all have come, so an upload that stalls or breaks off changes nothing.
async fn write(
    call: &Call,
    path: &str,
    pieces: impl Stream<Item = Result<Bytes, impl std::fmt::Display>>,
    is_gzip: bool,
) -> Result<Value> {
    let mut contents = tempfile::tempfile_in(&call.e2b.file_store.folder)?;
    let limited = Limited { file: contents.try_clone()?, room: call.e2b.files.room_to_write(&call.run).await? };
    let mut sink = if is_gzip { Sink::Gzip(MultiGzDecoder::new(limited).into()) } else { Sink::Plain(limited) };
    let mut pieces = std::pin::pin!(pieces.map_err(broke_off));
    loop {
        let piece = pieces.try_next().await?;
        let is_last = piece.is_none();
        sink = blocking(move || Ok(sink.take(piece).map(|()| sink))).await?.map_err(|error| match error.kind() {
            io::ErrorKind::StorageFull => {
                Failure::from(Error::Exhausted(error.to_string())).with_status(StatusCode::INSUFFICIENT_STORAGE)
            }
            _ => broke_off(error),
        })?;
        if is_last {
            break;
        }
    }
    contents.rewind()?;
    let files = call.files().await?;
    let path = files.resolve(path);
    files.edit(path.clone(), Edit::Write { contents, mode: None }).await?;
    Ok(
        json!({"name": path.file_name().unwrap_or_default().to_string_lossy(), "type": "file", "path": path.to_string_lossy()}),
    )
}

enum Sink {
    Plain(Limited),
    Gzip(Box<MultiGzDecoder<Limited>>),
}

impl Sink {
    /// None is the end.
    fn take(&mut self, piece: Option<Bytes>) -> io::Result<()> {
        match (self, piece) {
            (Self::Plain(file), piece) => file.write_all(&piece.unwrap_or_default()),
            (Self::Gzip(decoder), Some(piece)) => decoder.write_all(&piece),
            (Self::Gzip(decoder), None) => decoder.try_finish(),
        }
    }
}

struct Limited {
    file: File,
    room: u64,
}

impl Write for Limited {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let full = || io::Error::new(io::ErrorKind::StorageFull, "the file is larger than the sandbox's disk limit");
        self.room = self.room.checked_sub(bytes.len() as u64).ok_or_else(full)?;
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
