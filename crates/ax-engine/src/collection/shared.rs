//! Collects in a bucket that servers share. A snapshot leaves out what its server believes to be stored, so all of
//! them stop writing for a collection, and read the list of packs anew afterwards.

use std::sync::Arc;
use std::time::Duration;

use ax_core::id::Atespace;
use ax_store::{Collection, Postgres};
use tokio::sync::OwnedRwLockWriteGuard;
use tokio::time::{Instant, sleep, timeout};

use super::Collector;
use crate::error::Result;

/// How long snapshots are held up for the sake of a collection that may not get its turn.
const PATIENCE: Duration = Duration::from_secs(2);
const LOOK_AGAIN: Duration = Duration::from_secs(1);

impl Collector {
    async fn close_gate(&self) -> Option<OwnedRwLockWriteGuard<()>> {
        timeout(PATIENCE, self.files.gate.clone().write_owned()).await.ok()
    }

    /// Says whether it got its turn. It must not be cancelled, since the other servers wait for its end.
    pub(super) async fn collect_shared(self: Arc<Self>, database: Postgres, atespace: Atespace) -> Result<bool> {
        let Some(gate) = self.close_gate().await else { return Ok(false) };
        let Some(collection) = database.begin_collection(&atespace).await? else { return Ok(false) };
        let collected = async {
            let patience = Instant::now() + PATIENCE;
            loop {
                match database.paused(&collection).await? {
                    Some(pins) => break self.collect_one(&atespace, pins, ()).await.map(|()| true),
                    None if Instant::now() > patience => break Ok(false),
                    None => sleep(Duration::from_millis(20)).await,
                }
            }
        };
        let collected = collected.await;
        self.forget_index(atespace.clone(), gate).await;
        database.end_collection(&collection).await?;
        collected
    }

    async fn forget_index(&self, atespace: Atespace, gate: OwnedRwLockWriteGuard<()>) {
        let space = self.files.space(&atespace);
        let _ = tokio::task::spawn_blocking(move || (space.forget_index(), drop(gate))).await;
    }

    /// For a server that has just joined, which a collection under way may know nothing of.
    pub(crate) async fn heed_others(self: Arc<Self>) {
        let Some(database) = self.pack_list.clone() else { return };
        let mut gate = Some(self.files.gate.clone().write_owned().await);
        tokio::spawn(async move {
            loop {
                match database.collection().await {
                    Ok(Some(collection)) if !collection.is_own => {
                        let closed = if gate.is_some() { gate.take() } else { self.close_gate().await };
                        if let Some(gate) = closed {
                            self.stand_by(&database, &collection).await;
                            self.forget_index(collection.atespace, gate).await;
                        }
                        continue;
                    }
                    Ok(_) => gate = None,
                    Err(error) => tracing::warn!("cannot tell whether snapshots are being collected: {error}"),
                }
                let _ = timeout(LOOK_AGAIN, self.changed_elsewhere.notified()).await;
            }
        });
    }

    /// Returns once the collection is known to have ended.
    async fn stand_by(&self, database: &Postgres, collection: &Collection) {
        if let Err(error) = database.pause_for(collection, &self.files.pinned(&collection.atespace)).await {
            tracing::warn!("cannot make way for a collection of snapshots: {error}");
        }
        while !database.collection().await.is_ok_and(|now| now.as_ref() != Some(collection)) {
            let _ = timeout(LOOK_AGAIN, self.changed_elsewhere.notified()).await;
        }
    }
}
