//! Watches of a folder, as a stream or for a client that polls.

use std::time::Duration;

use ax_engine::error::Error;
use ax_engine::sandboxes::Watch;
use ax_host::{FileChange, FileKind};
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Call, Result, new_id};
use crate::api::e2b::access::gone;
use crate::api::e2b::connect;
use crate::api::e2b::parse;
use crate::error::invalid;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WatchRequest {
    path: String,
    recursive: bool,
    include_entry: bool,
}

/// The id of a watch is a random part, a space, and the request that started it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct WatcherId {
    watcher_id: String,
}

async fn start(call: &Call, request: &WatchRequest) -> Result<Watch> {
    let files = call.files().await?;
    let path = files.resolve(&request.path);
    match files.followed(&path).await {
        Some(FileKind::Folder) => {}
        Some(_) => return Err(invalid(format!("{path:?} is not a folder")).into()),
        None => return Err(Error::NotFound(format!("the folder {path:?} does not exist")).into()),
    }
    Ok(Watch::start(
        &call.run,
        format!("{} {}", new_id(), json!(request)),
        files.acting.into(),
        path,
        request.recursive,
    )
    .await?)
}

/// A rename shows as a removal and a creation.
async fn events(call: &Call, request: &WatchRequest, changes: Vec<FileChange>) -> Result<Vec<Value>> {
    let files = if request.include_entry && !changes.is_empty() { Some(call.files().await?) } else { None };
    let mut events = Vec::new();
    for FileChange { path, before, after } in changes.into_iter().filter(|change| change.path.file_name().is_some()) {
        let kinds: &[&str] = match (&before, &after) {
            (_, None) => &["REMOVE"],
            (None, Some(new)) if new.kind == FileKind::File && new.size > 0 => &["CREATE", "WRITE"],
            (None, _) => &["CREATE"],
            (Some(old), Some(new)) if (old.size, old.mtime_ns) == (new.size, new.mtime_ns) => &["CHMOD"],
            (_, Some(new)) if new.kind == FileKind::Folder => &["CHMOD"],
            _ => &["WRITE"],
        };
        let entry = match (&files, &after) {
            (Some(files), Some(info)) => Some(files.describe(&files.resolve(&request.path).join(&path), info).await),
            _ => None,
        };
        for kind in kinds {
            let mut event = json!({"name": path.to_string_lossy(), "type": format!("EVENT_TYPE_{kind}")});
            entry.iter().for_each(|entry| event["entry"] = entry.clone());
            events.push(event);
        }
    }
    Ok(events)
}

/// Removes the watch of a stream, however that ends.
struct Removal(Watch);

impl Drop for Removal {
    fn drop(&mut self) {
        self.0.remove();
    }
}

pub(super) fn stream(call: Call, timeout: Option<Duration>, request: Result<WatchRequest>) -> Response {
    connect::streamed(json!({"keepalive": {}}), |outbox| {
        connect::within(timeout, async move {
            let request = request?;
            let watch = Removal(start(&call, &request).await?);
            outbox.send(json!({"start": {}})).await?;
            loop {
                let changes = match watch.0.next().await {
                    Err(Error::Aborted(why)) => return Err(gone(call.sandbox.id(), &why)),
                    changes => changes?,
                };
                for event in events(&call, &request, changes).await? {
                    outbox.send(json!({"filesystem": event})).await?;
                }
            }
        })
    })
}

pub(super) async fn create(call: &Call, request: WatchRequest) -> Result<Value> {
    Ok(json!({"watcherId": start(call, &request).await?.id}))
}

pub(super) async fn take(call: &Call, WatcherId { watcher_id }: WatcherId) -> Result<Value> {
    let changes = Watch::find(&call.run, &watcher_id)?.take().await?;
    let request = parse(watcher_id.split_once(' ').unwrap_or_default().1.as_bytes())?;
    Ok(json!({"events": events(call, &request, changes).await?}))
}

pub(super) fn remove(call: &Call, WatcherId { watcher_id }: WatcherId) -> Result<Value> {
    Watch::find(&call.run, &watcher_id)?.remove();
    Ok(json!({}))
}
