//! Posts a Task's outcome. The post comes before its event, so a crash between the two repeats it.

use std::sync::Arc;

use ax_core::event::Event;
use ax_core::event::JobEvent::Notified;
use ax_core::job::Job;
use ax_core::notice::{Notice, Topic};
use ax_core::state::State;
use ax_gateway::PostError;

use crate::clock::now;
use crate::error::{Error, Result};
use crate::network::Networks;
use crate::notices;
use crate::run::{Log, Run};

pub(super) async fn post(networks: &Arc<Networks>, run: &Arc<Run>, log: Log) -> Result<()> {
    let task = log.record();
    let Some(hook) = notices::own_hook(&task) else {
        return log.append(vec![Event::Job(Notified { error: None, retry_at: None })]).await.map(drop);
    };
    drop(log);
    let status = task.summary.status.clone();
    let notice = Notice { topic: Topic::Ended, reason: status.reason, status };
    let posting = notices::post(networks, hook, &task, &notice, run.id.to_string());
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
