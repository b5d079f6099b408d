//! `/v1/children`: a Task's way to its child Tasks, and to no other run.

use std::sync::Arc;
use std::time::Duration;

use ax_core::child::Wish;
use ax_core::event::{Entry, Event, Stream};
use ax_core::id::Seq;
use ax_core::quantity::Span;
use ax_proto::v1::ax_server::Ax;
use ax_proto::v1::{ReadFilesRequest, Ref};
use ax_snapshot::Item;
use ax_store::{Filter, Record};
use axum::Router;
use axum::body::Body;
use axum::extract::{Path, RawQuery};
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tonic::Code;

use super::query::{json_response, parameters};
use super::v1::{Api, parse_spec};
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::metadata::Inside;
use crate::run::Run;
use crate::server::Server;
use crate::{children, requests};

const BYTES: &str = "application/octet-stream";
static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

pub(crate) fn routes() -> Router {
    Router::new()
        .route("/v1/children", get(list).post(async || Error::Invalid("name the child: /v1/children/NAME".into())))
        .route("/v1/children/{name}", get(read).put(create).post(create).delete(delete))
        .route("/v1/children/{name}/cancel", post(cancel))
        .route("/v1/children/{name}/stdout", get(|inside, name| output(inside, name, Stream::Stdout)))
        .route("/v1/children/{name}/stderr", get(|inside, name| output(inside, name, Stream::Stderr)))
        .route("/v1/children/{name}/files/{*path}", get(file))
}

/// As `ax get` has it, with the name by which its parent knows it.
fn document(child: &Record) -> Value {
    let mut document = json!(requests::document(child));
    document["name"] = json!(child.summary.parent_task().and_then(|parent| parent.lineage.last()));
    document
}

/// `wait` alone has no end.
fn patience(wait: &[String]) -> Result<Option<Duration>> {
    Ok(match wait.last().map(String::as_str) {
        None => None,
        Some("" | "true") => Some(Duration::MAX),
        Some(span) => Some(span.parse::<Span>()?.duration()),
    })
}

async fn answer(run: &Arc<Run>, child: Record, patience: Option<Duration>) -> Result<Response> {
    let child = match patience {
        Some(patience) => children::wait(run, child, patience).await?,
        None => child,
    };
    Ok(json_response(&document(&child)))
}

async fn list(Inside(run): Inside, query: RawQuery) -> Result<Response> {
    let [] = parameters(&query, [])?;
    children::check_task(&run)?;
    let all = run.server.records(Filter::ChildrenOf(run.id)).map_ok(|child| document(&child));
    Ok(json_response(&json!({"items": all.try_collect::<Vec<_>>().await?})))
}

async fn create(Inside(run): Inside, Path(name): Path<String>, query: RawQuery, body: String) -> Result<Response> {
    let [wait, files] = parameters(&query, ["wait", "files"])?;
    let copies_files = match files.last().map(String::as_str) {
        None | Some("copy") => true,
        Some("none") => false,
        Some(other) => return Err(Error::Invalid(format!("files is copy or none, not {other:?}"))),
    };
    let body = body.trim_start_matches('\u{feff}');
    if let Err(error) = serde_json::from_str::<serde_json::Map<String, Value>>(body) {
        return Err(Error::Invalid(format!(r#"send a Task's spec in JSON, such as {{"command": ["ls"]}}: {error}"#)));
    }
    let (wish, patience, parent) =
        (Wish { name, spec: parse_spec(body)?, copies_files }, patience(&wait)?, run.clone());
    // What takes the log's lock runs in a task of its own, because a client can stall the one that serves it.
    let (child, is_new) = tokio::spawn(async move { children::create(&parent, &wish).await }).await??;
    let status = if is_new { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, answer(&run, child, patience).await?).into_response())
}

async fn read(Inside(run): Inside, Path(name): Path<String>, query: RawQuery) -> Result<Response> {
    let [wait] = parameters(&query, ["wait"])?;
    answer(&run, children::get(&run, &name).await?, patience(&wait)?).await
}

async fn cancel(Inside(run): Inside, Path(name): Path<String>) -> Result<Response> {
    let cancelling = async move { requests::cancel(run.server, &children::get(&run, &name).await?).await };
    Ok(json_response(&document(&tokio::spawn(cancelling).await??)))
}

async fn delete(Inside(run): Inside, Path(name): Path<String>) -> Result<StatusCode> {
    let deleting = async move { requests::delete(run.server, &children::get(&run, &name).await?).await };
    tokio::spawn(deleting).await?.map(|()| StatusCode::NO_CONTENT)
}

fn events(server: &'static Server, child: &Record, after: Seq) -> impl futures::Stream<Item = Result<Entry>> + use<> {
    let (id, last) = (child.id, child.last_seq);
    let pages = stream::try_unfold(after, move |after| async move {
        let page = if after < last { server.store.read(id, after).await? } else { Vec::new() };
        let next = page.last().map(|entry| entry.seq);
        Ok::<_, Error>(next.map(|next| (stream::iter(page).map(Ok), next)))
    });
    pages.try_flatten()
}

/// Of the latest attempt alone, so that a child which started again does not say things twice.
async fn output(Inside(run): Inside, Path(name): Path<String>, wanted: Stream) -> Result<Response> {
    let (child, mut start) = (children::get(&run, &name).await?, Seq(0));
    if child.summary.status.attempts > 1 {
        let latest =
            |start, Entry { seq, event, .. }| std::future::ready(Ok(if event == Event::Started { seq } else { start }));
        start = events(run.server, &child, start).try_fold(start, latest).await?;
    }
    let (server, child) = (run.server, std::sync::Arc::new(child));
    let pieces = events(server, &child, start).try_filter_map(move |mut entry| {
        let child = child.clone();
        async move {
            crate::output::fetch(&server.files, &child, &mut entry).await?;
            match entry.event {
                Event::Output { stream, data, .. } if stream == wanted => {
                    Ok(Some(Bytes::copy_from_slice(data.bytes())))
                }
                // The answer breaks off, so that nobody takes it for the whole.
                Event::OutputDropped { bytes: 1.. } => Err(Error::OutOfRange("output was past the disk limit".into())),
                _ => Ok(None),
            }
        }
    });
    Ok(([(CONTENT_TYPE, BYTES)], Body::from_stream(pieces)).into_response())
}

async fn file(Inside(run): Inside, Path((name, path)): Path<(String, String)>) -> Result<Response> {
    let child = children::get(&run, &name).await?;
    let turn = run.server.families.of(run.id).turn_to_read().await;
    let reference = Ref { uid: child.id.to_string(), ..Ref::from(&child.name) };
    let mut request =
        tonic::Request::new(ReadFilesRequest { run: Some(reference), path: path.clone().into(), ..Default::default() });
    // All that a child was given, its parent has too.
    request.extensions_mut().insert(Caller::Owner);
    let refusal = |status: tonic::Status| match status.code() {
        Code::NotFound => Error::NotFound(status.message().into()),
        Code::InvalidArgument => Error::Invalid(status.message().into()),
        _ => Error::Internal(status.message().into()),
    };
    let items = Api(run.server).read_files(request).await.map_err(refusal)?.into_inner();
    let mut items = items.map(move |item| Ok::<_, Error>(Item::try_from(item.map_err(refusal)?)?));
    let Some(Item::File { size, .. }) = items.try_next().await? else {
        return Err(Error::Invalid(format!("{path:?} is a folder or a link; only a file can be read")));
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
