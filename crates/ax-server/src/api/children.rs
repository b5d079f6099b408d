//! `/v1/children`: the routes through which a Task reaches its own child Tasks, and no other run.

use std::sync::Arc;
use std::time::Duration;

use ax_core::child::ChildRequest;
use ax_core::event::JobEvent::Started;
use ax_core::event::{Entry, Event, Stream};
use ax_core::id::Seq;
use ax_core::quantity::Span;

use ax_snapshot::Item;
use ax_store::Record;
use axum::Router;
use axum::body::Body;
use axum::extract::{Path, RawQuery, State};
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::inside::Inside;
use super::query::{json_response, parameters};
use crate::error::{Result, invalid};
use ax_engine::children::{self, Children};
use ax_engine::error::Error;
use ax_engine::files::{Read, RunFiles};
use ax_engine::run::Run;
use ax_engine::{control, documents, paging};
use ax_host::FileStore;
use tokio_stream::wrappers::ReceiverStream;

const BYTES: &str = "application/octet-stream";
static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

#[derive(Clone)]
struct Parts {
    children: Arc<Children>,
    files: Arc<RunFiles>,
    store: Arc<FileStore>,
}

pub(super) fn routes(children: Arc<Children>, files: Arc<RunFiles>, store: Arc<FileStore>) -> Router {
    Router::new()
        .route("/v1/children", get(list).post(async || invalid("name the child: /v1/children/NAME")))
        .route("/v1/children/{name}", get(read).put(create).post(create).delete(delete))
        .route("/v1/children/{name}/cancel", post(cancel))
        .route("/v1/children/{name}/stdout", get(|parts, inside, name| output(parts, inside, name, Stream::Stdout)))
        .route("/v1/children/{name}/stderr", get(|parts, inside, name| output(parts, inside, name, Stream::Stderr)))
        .route("/v1/children/{name}/files/{*path}", get(file))
        .with_state(Parts { children, files, store })
}

/// Returns the child's document as `ax get` shows it, plus the name that its parent gave it.
fn document(child: &Record) -> Value {
    let mut document = json!(documents::document(child));
    document["name"] = json!(child.summary.parent_task().and_then(|parent| parent.lineage.last()));
    document
}

/// Parses the `wait` parameter. Without a value it means no time limit.
fn patience(wait: &[String]) -> Result<Option<Duration>> {
    Ok(match wait.last().map(String::as_str) {
        None => None,
        Some("" | "true") => Some(Duration::MAX),
        Some(span) => Some(span.parse::<Span>()?.duration()),
    })
}

async fn answer(children: &Children, run: &Arc<Run>, child: Record, patience: Option<Duration>) -> Result<Response> {
    let child = match patience {
        Some(patience) => children.wait(run, child, patience).await?,
        None => child,
    };
    Ok(json_response(&document(&child)))
}

async fn list(Inside(run): Inside, query: RawQuery) -> Result<Response> {
    let [] = parameters(&query, [])?;
    Ok(json_response(&json!({"items": Vec::from_iter(children::list(&run).await?.iter().map(document))})))
}

async fn create(
    State(parts): State<Parts>,
    Inside(run): Inside,
    Path(name): Path<String>,
    query: RawQuery,
    body: String,
) -> Result<Response> {
    let [wait, files] = parameters(&query, ["wait", "files"])?;
    let copies_files = match files.last().map(String::as_str) {
        None | Some("copy") => true,
        Some("none") => false,
        Some(other) => return Err(invalid(format!("files is copy or none, not {other:?}"))),
    };
    let body = body.trim_start_matches('\u{feff}');
    if let Err(error) = serde_json::from_str::<serde_json::Map<String, Value>>(body) {
        return Err(invalid(format!(r#"send a Task's spec in JSON, such as {{"command": ["ls"]}}: {error}"#)));
    }
    let request = ChildRequest { name, spec: ax_config::manifest::task_spec(body)?, copies_files };
    let (patience, children, parent) = (patience(&wait)?, parts.children.clone(), run.clone());
    // Work that locks the log runs in its own task, because a client can stall the task that serves it.
    let (child, is_new) = tokio::spawn(async move { children.create(&parent, &request).await }).await??;
    let status = if is_new { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, answer(&parts.children, &run, child, patience).await?).into_response())
}

async fn read(
    State(parts): State<Parts>,
    Inside(run): Inside,
    Path(name): Path<String>,
    query: RawQuery,
) -> Result<Response> {
    let [wait] = parameters(&query, ["wait"])?;
    answer(&parts.children, &run, children::get(&run, &name).await?, patience(&wait)?).await
}

async fn cancel(Inside(run): Inside, Path(name): Path<String>) -> Result<Response> {
    let cancelling = async move { control::cancel(&run.runs, &children::get(&run, &name).await?).await };
    Ok(json_response(&document(&tokio::spawn(cancelling).await??)))
}

async fn delete(Inside(run): Inside, Path(name): Path<String>) -> Result<StatusCode> {
    let deleting = async move { control::delete(&run.runs, &children::get(&run, &name).await?).await };
    tokio::spawn(deleting).await??;
    Ok(StatusCode::NO_CONTENT)
}

/// Only the latest attempt is read, so that a child which started again does not say things twice.
async fn output(
    State(parts): State<Parts>,
    Inside(run): Inside,
    Path(name): Path<String>,
    wanted: Stream,
) -> Result<Response> {
    let (child, mut start) = (children::get(&run, &name).await?, Seq(0));
    if child.summary.status.attempts > 1 {
        let latest = |start, Entry { seq, event, .. }| {
            std::future::ready(Ok(if event == Event::Job(Started) { seq } else { start }))
        };
        start = paging::entries(&run.runs.store, child.id, start, child.last_seq).try_fold(start, latest).await?;
    }
    let child = Arc::new(child);
    let pieces = paging::entries(&run.runs.store, child.id, start, child.last_seq).try_filter_map(move |mut entry| {
        let (child, store) = (child.clone(), parts.store.clone());
        async move {
            ax_engine::output::fetch(&store, &child, &mut entry).await?;
            match entry.event {
                Event::Output { stream, data, .. } if stream == wanted => {
                    Ok(Some(Bytes::copy_from_slice(data.bytes())))
                }
                // Abort the response, so that the client does not take partial output for all of it.
                Event::OutputDropped { bytes: 1.. } => Err(Error::OutOfRange("output was past the disk limit".into())),
                _ => Ok(None),
            }
        }
    });
    Ok(([(CONTENT_TYPE, BYTES)], Body::from_stream(pieces)).into_response())
}

async fn file(
    State(parts): State<Parts>,
    Inside(run): Inside,
    Path((name, path)): Path<(String, String)>,
) -> Result<Response> {
    let child = children::get(&run, &name).await?;
    let turn = parts.children.family(run.id).turn_to_read().await;
    let (sender, items) = tokio::sync::mpsc::channel(4);
    let read = Read { at: Seq(0), path: path.clone().into(), listing: false };
    tokio::spawn(async move {
        let errors = sender.clone();
        let send = move |item| sender.blocking_send(Ok(item)).map_err(|_| std::io::ErrorKind::BrokenPipe.into());
        if let Err(error) = parts.files.read(&child, read, send).await {
            let _ = errors.send(Err(error)).await;
        }
    });
    let mut items = ReceiverStream::new(items);
    let Some(Item::File { size, .. }) = items.try_next().await? else {
        return Err(invalid(format!("{path:?} is a folder or a link; only a file can be read")));
    };

    let (end, mut written) = (Item::Data { offset: size, bytes: Vec::new() }, 0);
    let pieces = items.chain(stream::iter([Ok(end)])).map_ok(move |item| {
        let _held = &turn;
        let (offset, bytes) =
            if let Item::Data { offset, bytes } = item { (offset, bytes) } else { (written, Vec::new()) };
        let hole = std::mem::replace(&mut written, offset + bytes.len() as u64)..offset;
        let length = move |at| usize::try_from(offset - at).unwrap_or(usize::MAX).min(ZEROS.len());
        let zeros = hole.step_by(ZEROS.len()).map(move |at| Bytes::from_static(&ZEROS[..length(at)]));
        stream::iter(zeros.chain([bytes.into()])).map(Ok::<_, Error>)
    });
    let headers = [(CONTENT_TYPE, BYTES.into()), (CONTENT_LENGTH, size.to_string())];
    Ok((headers, Body::from_stream(pieces.try_flatten())).into_response())
}
