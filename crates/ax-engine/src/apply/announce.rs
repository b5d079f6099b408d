//! Tells watchers, running sandboxes and waiting runs of edits that are already stored. A failure here cannot undo the
//! edit, so it is never the caller's error: the work is repeated until it succeeds.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ax_core::resource::Kind;

use super::Applier;
use crate::actor;
use crate::error::Result;
use crate::resources::Edit;

const RETRY: Duration = Duration::from_secs(1);

impl Applier {
    /// Sends edits to watchers and to running sandboxes.
    pub async fn publish(&self, edits: Vec<Edit>) {
        for edit in edits {
            let name = edit.resource.manifest.name();
            self.resources.publish(edit);
            if name.kind == Kind::Gateway {
                self.retry_later(self.networks.refresh(&name).await);
            }
        }
    }

    /// Ends the watches and reloads all that depends on a resource, after this server may have missed an edit.
    pub fn after_missed_edits(&self) {
        self.resources.missed();
        self.behind.notify_one();
    }

    /// Rechecks all runs that wait for a resource or a key, or whose preparation a server has left unfinished.
    pub async fn wake_all(&self) -> Result<()> {
        tokio::try_join!(self.preparations.wake(None), self.requests.resume_with_keys()).map(drop)
    }

    /// Publishes this server's own edits, and wakes the runs that waited for them.
    pub(super) async fn announce(&self, edits: Vec<Edit>) {
        let (mut awaited, mut has_keys) = (BTreeSet::new(), false);
        for edit in &edits {
            let (name, deleted) = (edit.resource.manifest.name(), edit.deleted);
            actor::note(if deleted { "deleted" } else { "applied" }, &name);
            has_keys |= !deleted && matches!(name.kind, Kind::Model | Kind::Secret);
            if !deleted && name.kind != Kind::Secret {
                awaited.insert(name.atespace);
            }
        }
        self.publish(edits).await;
        for atespace in awaited {
            self.retry_later(self.preparations.wake(Some(atespace)).await);
        }
        if has_keys {
            self.retry_later(self.requests.resume_with_keys().await);
        }
    }

    pub(crate) async fn catch_up_forever(self: Arc<Self>) {
        loop {
            self.behind.notified().await;
            self.retry_later(self.networks.refresh_all().await);
            self.retry_later(self.wake_all().await);
            tokio::time::sleep(RETRY).await;
        }
    }

    fn retry_later(&self, result: Result<()>) {
        if let Err(error) = result {
            tracing::warn!("an edit has not reached all the runs that depend on it, and will be tried again: {error}");
            self.behind.notify_one();
        }
    }
}
