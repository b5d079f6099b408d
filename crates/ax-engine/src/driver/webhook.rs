//! Posts a Task's outcome. The post comes before its event, so a crash between the two repeats it.

use std::sync::Arc;

use ax_core::event::Event;
use ax_core::event::JobEvent::Notified;
use ax_core::job::Job;
use ax_core::state::State;
use ax_gateway::{Post, PostError};
use serde_json::json;

use crate::clock::now;
use crate::documents;
use crate::error::{Error, Result};
use crate::network::Networks;
use crate::run::{Log, Run};

pub(super) async fn post(networks: &Arc<Networks>, run: &Arc<Run>, log: Log) -> Result<()> {
    let Some(url) = log.summary.spec.notify.as_ref().map(|notify| notify.url.clone()) else {
        return log.append(vec![Event::Job(Notified { error: None, retry_at: None })]).await.map(drop);
    };
    let (task, owner) = (documents::document(&log.record()), log.summary.private_network);
    drop(log);
    // The spec is not sent, because its variables may hold secrets.
    let json =
        json!({"apiVersion": task.api_version, "kind": task.kind, "metadata": task.metadata, "status": task.status});
    let post = Post { url, json: json.to_string(), idempotency_key: run.id.to_string(), owner };
    let posting =
        async { networks.outside().await.map_err(|error| PostError::Failed(error.to_string()))?.post(post).await };
    let posted = tokio::select! {
        posted = posting => posted,
        deleted = run.until(State::is_terminating) => return deleted,
        () = run.runs.node.stopping.cancelled() => return Err(Error::Stopping),
    };
    let event = |job: &Job| match posted {
        Ok(()) => job.notified(None, now()),
        Err(PostError::Failed(why)) => job.notified(Some(why), now()),
        Err(PostError::Denied(why)) => Event::Job(Notified { error: Some(why), retry_at: None }),
    };
    run.decide(|state| Ok(Vec::from_iter(state.job().map(event)))).await.map(drop)
}
