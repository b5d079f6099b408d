//! Tells people of runs that need them, in the server's log and at a webhook. A notice is stored in one commit with its
//! event and removed after its post, so a crash can repeat it and cannot lose it. In a cluster, the leader posts.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use ax_core::backoff::Backoff;
use ax_core::event::Reason;
use ax_core::id::{RunId, Seq};
use ax_core::later;
use ax_core::notice::{Notice, Topic};
use ax_gateway::{Post, PostError};
use ax_store::{PendingNotice, Record, Write};
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::clock::{LONGEST_SLEEP, now, time_until};
use crate::documents;
use crate::error::Result;
use crate::network::Networks;
use crate::run::Runs;
use crate::settings::Settings;

const AT_ONCE: usize = 256;
/// How often a server looks for the notices that others have stored, and how long it waits for a store that has failed.
const RECHECK: Duration = Duration::from_secs(1);

pub(crate) struct Notifier {
    pub(crate) runs: Arc<Runs>,
    pub(crate) networks: Arc<Networks>,
    pub(crate) settings: Arc<Settings>,
}

/// A webhook, and whether the owner chose it.
pub(crate) type Hook = (String, bool);

pub(crate) fn own_hook(run: &Record) -> Option<Hook> {
    run.summary.spec.notify.as_ref().map(|notify| (notify.url.clone(), run.summary.private_network))
}

/// Posts a notice once. The spec is not sent, because its variables may hold secrets.
pub(crate) async fn post(
    networks: &Networks,
    (url, owner): Hook,
    run: &Record,
    notice: &Notice,
    idempotency_key: String,
) -> Result<(), PostError> {
    let document = documents::document(run);
    let json = json!({
        "event": notice.topic, "reason": notice.reason, "text": notice.text(&run.name),
        "apiVersion": document.api_version, "kind": document.kind, "metadata": document.metadata, "status": notice.status,
    });
    let outside = networks.outside().await.map_err(|error| PostError::Failed(error.to_string()))?;
    outside.post(Post { url, json: json.to_string(), idempotency_key, owner }).await
}

impl Notifier {
    pub(crate) async fn post_forever(self: Arc<Self>) {
        let (runs, mut posting, mut under_way) = (&self.runs, JoinSet::new(), HashSet::<(RunId, Seq)>::new());
        loop {
            for run in runs.outbox.take_unlogged() {
                tokio::spawn(self.clone().tell_unlogged(run));
            }
            let mut wait = if runs.placement.holds_runs() { RECHECK } else { LONGEST_SLEEP };
            let stored = if runs.placement.is_leader() { runs.store.notices(AT_ONCE).await } else { Ok(Vec::new()) };
            let stored = stored.unwrap_or_else(|error| {
                tracing::warn!("cannot read the notices: {error}");
                wait = RECHECK;
                Vec::new()
            });
            for pending in stored {
                if pending.due_at > now() {
                    wait = wait.min(time_until(pending.due_at));
                } else if under_way.len() < AT_ONCE && under_way.insert((pending.run, pending.seq)) {
                    posting.spawn(self.clone().settle(pending));
                }
            }
            tokio::select! {
                () = runs.outbox.added.notified() => {}
                () = sleep(wait) => {}
                () = runs.node.stopping.cancelled() => return,
                Some(first) = posting.join_next() => {
                    for settled in std::iter::once(first).chain(std::iter::from_fn(|| posting.try_join_next())).flatten() {
                        under_way.remove(&settled);
                    }
                }
            }
        }
    }

    /// Tries a notice once, and stores what came of that. While the store fails, the notice is not posted again.
    async fn settle(self: Arc<Self>, pending: PendingNotice) -> (RunId, Seq) {
        let (run, seq) = (pending.run, pending.seq);
        let write = match self.try_once(&pending).await.unwrap_or(Some(RECHECK)) {
            Some(wait) => {
                let (due_at, tries) = (later(now(), wait), pending.tries + 1);
                Write::Notice(Arc::new(PendingNotice { due_at, tries, ..pending }))
            }
            None => Write::Noticed { run, seq },
        };
        while self.runs.store.commit(vec![write.clone()]).await.is_err() {
            sleep(RECHECK).await;
        }
        (run, seq)
    }

    /// Returns the time until the next try, if there is to be one.
    async fn try_once(&self, pending: &PendingNotice) -> Result<Option<Duration>> {
        let run = self.runs.store.get(pending.run).await?;
        let Some(run) = run.filter(|run| !pending.notice.is_outdated(&run.summary)) else { return Ok(None) };
        self.tell(&run, &pending.notice, pending.seq, pending.tries).await
    }

    async fn tell_unlogged(self: Arc<Self>, run: RunId) -> Result<()> {
        let Some(run) = self.runs.store.get(run).await? else { return Ok(()) };
        let notice =
            Notice { topic: Topic::Waiting, reason: Some(Reason::DiskFull), status: run.summary.status.clone() };
        let mut tries = 0;
        while let Some(wait) = self.tell(&run, &notice, run.last_seq, tries).await?
            && self.runs.free_space.check().is_err()
        {
            sleep(wait).await;
            tries += 1;
        }
        Ok(())
    }

    async fn tell(&self, run: &Record, notice: &Notice, seq: Seq, tries: u32) -> Result<Option<Duration>> {
        let (atespace, name) = (run.name.atespace.as_str(), run.name.to_string());
        if let (0, Some(reason)) = (tries, notice.reason) {
            tracing::warn!(atespace, run = name, uid = %run.id, seq = seq.0, %reason, "{}", notice.text(&run.name));
        }
        let Some(hook) = self.hook_of(run).await? else { return Ok(None) };
        // A notice that is not stored may have the seq of one that is.
        let key = format!("{}/{seq}/{}", run.id, notice.reason.map_or("Completed".into(), |reason| reason.to_string()));
        let (why, wait) = match post(&self.networks, hook, run, notice, key).await {
            Ok(()) => return Ok(None),
            Err(PostError::Denied(why)) => (why, None),
            Err(PostError::Failed(why)) => (why, Backoff::NOTIFY.after(tries)),
        };
        self.runs.telemetry.metrics.notice_failures.inc();
        if wait.is_none() {
            tracing::warn!(atespace, run = name, seq = seq.0, "a notification is given up: {why}");
        } else if tries == 0 {
            tracing::warn!(atespace, run = name, seq = seq.0, "a notification will be tried again: {why}");
        }
        Ok(wait)
    }

    /// The webhook of the run, or of the nearest parent or batch above it that has one, or else the server's.
    async fn hook_of(&self, run: &Record) -> Result<Option<Hook>> {
        let mut next = Some(run.clone());
        while let Some(run) = next {
            if let Some(hook) = own_hook(&run) {
                return Ok(Some(hook));
            }
            next = match run.summary.belongs_to() {
                Some(above) => self.runs.store.get(above).await?,
                None => None,
            };
        }
        Ok(self.settings.default_hook().map(|url| (url, true)))
    }
}
