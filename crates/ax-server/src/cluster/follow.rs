//! Follows a run from server to server. Any server has its events, but only its holder has the deltas between them.

use std::time::Duration;

use ax_core::id::{RunId, Seq};
use ax_engine::error::Error;
use ax_engine::placement::Placement;
use ax_engine::run::Runs;
use ax_proto::v1::{FollowRequest, Update, update};
use ax_store::ServerId;
use tokio::sync::watch;

use super::{Cluster, ForwardedCaller};
use crate::error::Result;
use crate::replies::Outbox;

/// How soon a follower notices that another server has taken the run.
const LOOK_AGAIN: Duration = Duration::from_millis(500);

impl Cluster {
    /// Relays what the run's holder sends, and calls `here` while no other server holds it. `sent` is the last event
    /// that the client was sent.
    pub(crate) async fn follow<F: Future<Output = Result<()>>>(
        &self,
        runs: &Runs,
        caller: &ForwardedCaller,
        (run, request): (RunId, &FollowRequest),
        (outbox, sent): (&Outbox<Update>, &watch::Sender<Seq>),
        here: impl Fn() -> F,
    ) -> Result<()> {
        let holder = || async {
            let is_here = runs.in_memory(run).is_some_and(|run| run.is_claimed());
            if is_here { Ok(None) } else { self.holder(run).await }
        };
        let mut elsewhere = holder().await?;
        loop {
            if let Some(other) = elsewhere {
                // Only the server that the client talks to looks for the new holder.
                if caller.hops > 0 {
                    return Err(Error::Held(other).into());
                }
                let rest = FollowRequest { after: sent.borrow().0, ..request.clone() };
                let relaying = self.relay(other, caller, rest, outbox, sent);
                if self.node.stopping.run_until_cancelled(relaying).await.ok_or(Error::Stopping)?.is_some() {
                    return Ok(());
                }
            }
            let moved = async {
                loop {
                    tokio::time::sleep(LOOK_AGAIN).await;
                    if let Ok(Some(other)) = holder().await {
                        break other;
                    }
                }
            };
            tokio::select! {
                ended = here() => return ended,
                other = moved => elsewhere = Some(other),
            }
        }
    }

    /// Returns None if the stream broke off before its end.
    async fn relay(
        &self,
        holder: ServerId,
        caller: &ForwardedCaller,
        request: FollowRequest,
        outbox: &Outbox<Update>,
        sent: &watch::Sender<Seq>,
    ) -> Option<()> {
        let mut updates = self.client(holder, caller).await.ok()?.follow(request).await.ok()?.into_inner();
        loop {
            let update = updates.message().await.ok()??;
            match &update.update {
                Some(update::Update::End(_)) => return outbox.send(update).await.ok(),
                Some(update::Update::Event(event)) => drop(sent.send_replace(Seq(event.seq))),
                _ => {}
            }
            outbox.send(update).await.ok()?;
        }
    }
}
