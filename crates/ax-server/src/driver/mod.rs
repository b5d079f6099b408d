//! The driver of a run: it asks ax-core what comes next, does that, and leaves when there is nothing to do.

mod a2a;
mod bash;
mod batch;
mod cards;
mod children;
mod command;
mod conversation;
mod file_tools;
mod idleness;
mod model;
mod notify;
mod offer;
mod remote;
mod server_tool;
mod skill_tools;
mod task;
mod tool;

use std::sync::Arc;
use std::time::Duration;

use ax_core::resource::Kind;
use ax_store::Filter;
pub(crate) use cards::Cards;
pub(crate) use children::{Call, end_turn, start_child};
use futures::TryStreamExt;
pub(crate) use model::how_to_bring_key;

use crate::error::{Error, Result};
use crate::run::Run;
use crate::{budget, requests};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub(crate) async fn drive(run: Arc<Run>) {
    let mut pause = Duration::from_millis(250);
    loop {
        // In a task of its own, so that a panic is one more fault to recover from.
        let attempt = match run.name.kind {
            Kind::Task => tokio::spawn(task::drive(run.clone())),
            _ => tokio::spawn(conversation::drive(run.clone())),
        };
        let ended = attempt.await.unwrap_or_else(|panic| Err(panic.into()));
        run.servers.close_all().await;
        run.set_idle(ended.is_ok() && run.server.takes_runs());
        match ended {
            // Another server was quicker.
            Err(Error::Held(_)) if !run.is_claimed() => {
                if run.dismiss_driver() {
                    return;
                }
            }
            Ok(()) | Err(Error::Stopping | Error::NotFound(_)) => {
                run.discard_sandbox().await;
                if run.dismiss_driver() || run.server.stopping.is_cancelled() {
                    return;
                }
            }
            // Treated as a crash: the sandbox goes, and the run goes on from its log.
            Err(error) => {
                tracing::error!("{} is held up, and goes on in {pause:?}: {error}", run.name);
                run.discard_sandbox().await;
                if run.server.stopping.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() {
                    return;
                }
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        }
    }
}

/// Removes a run that is terminating, and its sub-agents first.
async fn delete(run: &Arc<Run>) -> Result<()> {
    let server = run.server;
    let _workspace = run.workspace.lock().await;
    run.discard_sandbox().await;
    run.servers.close_all().await;
    server
        .records(Filter::ChildrenOf(run.id))
        .try_for_each_concurrent(16, async |child| requests::delete(server, &child).await)
        .await?;
    let _hold = server.files.hold().await;
    server.files.mark_garbage(&run.name.atespace)?;
    budget::delete(run).await
}
