//! Collects in a bucket that servers share. A snapshot leaves out what its server believes to be stored, so all of
//! them stop writing for a collection, and read the list of packs anew afterwards.

use std::time::Duration;

use ax_core::id::Atespace;
use ax_store::Collection;
use tokio::sync::OwnedRwLockWriteGuard;
use tokio::time::{Instant, sleep, timeout};

use super::Files;
use crate::cluster::Cluster;
use crate::error::Result;
use crate::server::Server;

/// How long snapshots are held up for the sake of a collection that may not get its turn.
const PATIENCE: Duration = Duration::from_secs(2);
const LOOK_AGAIN: Duration = Duration::from_secs(1);

impl Files {
    async fn close_gate(&self) -> Option<OwnedRwLockWriteGuard<()>> {
        timeout(PATIENCE, self.gate.clone().write_owned()).await.ok()
    }

    /// Says whether it got its turn.
    pub(super) async fn collect_shared(
        &'static self,
        server: &'static Server,
        cluster: &'static Cluster,
        atespace: Atespace,
    ) -> Result<bool> {
        // In a task of its own, since the others wait for its end.
        let collecting = tokio::spawn(async move {
            let Some(gate) = self.close_gate().await else { return Ok(false) };
            let Some(collection) = cluster.database.begin_collection(&atespace).await? else { return Ok(false) };
            let collected = async {
                let patience = Instant::now() + PATIENCE;
                loop {
                    match cluster.database.paused(&collection).await? {
                        Some(pins) => break self.collect_one(server, &atespace, pins, ()).await.map(|()| true),
                        None if Instant::now() > patience => break Ok(false),
                        None => sleep(Duration::from_millis(20)).await,
                    }
                }
            };
            let collected = collected.await;
            self.forget_index(atespace.clone(), gate).await;
            cluster.database.end_collection(&collection).await?;
            collected
        });
        collecting.await?
    }

    async fn forget_index(&self, atespace: Atespace, gate: OwnedRwLockWriteGuard<()>) {
        let space = self.space(&atespace);
        let _ = tokio::task::spawn_blocking(move || (space.forget_index(), drop(gate))).await;
    }

    /// For a server that has just joined, which a collection under way may know nothing of.
    pub(crate) async fn heed_collections(&'static self, cluster: &'static Cluster) {
        let mut gate = Some(self.gate.clone().write_owned().await);
        tokio::spawn(async move {
            loop {
                match cluster.database.collection().await {
                    Ok(Some(collection)) if !collection.is_own => {
                        let closed = if gate.is_some() { gate.take() } else { self.close_gate().await };
                        if let Some(gate) = closed {
                            self.stand_by(cluster, &collection).await;
                            self.forget_index(collection.atespace, gate).await;
                        }
                        continue;
                    }
                    Ok(_) => gate = None,
                    Err(error) => tracing::warn!("cannot tell whether snapshots are being collected: {error}"),
                }
                let _ = timeout(LOOK_AGAIN, cluster.collections.notified()).await;
            }
        });
    }

    /// Returns once the collection is known to have ended.
    async fn stand_by(&self, cluster: &Cluster, collection: &Collection) {
        if let Err(error) = cluster.database.pause_for(collection, &self.pinned(&collection.atespace)).await {
            tracing::warn!("cannot make way for a collection of snapshots: {error}");
        }
        while !cluster.database.collection().await.is_ok_and(|now| now.as_ref() != Some(collection)) {
            let _ = timeout(LOOK_AGAIN, cluster.collections.notified()).await;
        }
    }
}
