//! Collects in a bucket that servers share. It takes two rounds, and no server stops writing for either.
//!
//! First every server opens a barrier, which records the objects that it uses. The collector then marks what the log
//! names. In the second round every server seals its record and hands it over. Until the collection ends, a server
//! reuses only the objects in its record, and stores any other again.

use std::sync::Arc;
use std::time::Duration;

use ax_core::id::{Atespace, ObjectId};
use ax_snapshot::Barrier;
use ax_store::{Collection, Postgres};
use tokio::time::{Instant, sleep, timeout};

use super::{Collector, named_snapshots};
use crate::error::{Result, blocking};

/// How long the collector waits for the answers of one round.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);
const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// Asks until there is an answer, or returns None if that takes too long.
async fn round<T, F: Future<Output = Result<Option<T>, ax_store::Error>>>(ask: impl Fn() -> F) -> Result<Option<T>> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match ask().await? {
            None if Instant::now() < deadline => sleep(POLL).await,
            answer => return Ok(answer),
        }
    }
}

/// Dropping a sealed barrier reads the list of packs again, which blocks.
async fn close(barrier: Arc<Barrier>) {
    let _ = tokio::task::spawn_blocking(move || drop(barrier)).await;
}

impl Collector {
    /// Returns whether the collection got its turn, and all servers took part.
    pub(super) async fn collect_shared(&self, database: &Postgres, atespace: &Atespace) -> Result<bool> {
        let Some(shared) = database.begin_collection(atespace).await? else { return Ok(false) };
        let mut opened = None;
        let collected = async {
            let barrier = opened.insert(Arc::new(self.open_barrier(atespace).await?));
            if round(|| async { Ok(database.barriers_are_open(&shared).await?.then_some(())) }).await?.is_none() {
                return Ok(false);
            }
            let mut collection = self.mark(atespace).await?;
            let collection = blocking(move || collection.repack().map(|()| collection)).await?;
            database.ask_for_records(&shared).await?;
            let own = self.seal(barrier).await?;
            let Some(others) = round(|| database.sealed_records(&shared)).await? else { return Ok(false) };
            // A server that has left since the marking took its record with it. What it logged meanwhile is named by now.
            let named = named_snapshots(&self.store, atespace).await?;
            blocking(move || collection.remove_shared([own, others, named].concat())).await.map(|_| true)
        };
        let collected = collected.await;
        if let Some(barrier) = opened {
            close(barrier).await;
        }
        while let Err(error) = database.end_collection(&shared).await {
            tracing::warn!("cannot end a collection of snapshots: {error}");
            sleep(LOOK_AGAIN).await;
        }
        collected
    }

    async fn seal(&self, barrier: &Arc<Barrier>) -> Result<Vec<ObjectId>> {
        self.files.until_holds_end().await;
        let barrier = barrier.clone();
        Ok(tokio::task::spawn_blocking(move || barrier.seal()).await?)
    }

    /// Starts taking part in other servers' collections. One that is under way may not know of this server, so this
    /// reports to it before returning.
    pub(crate) async fn heed_others(self: Arc<Self>) -> Result<()> {
        let Some(database) = self.pack_list.clone() else { return Ok(()) };
        if let Some(shared) = database.collection().await? {
            let barrier = Arc::new(self.open_barrier(&shared.atespace).await?);
            // This server has used nothing yet, so it can answer both rounds at once.
            database.report_barrier(&shared, Some(&self.seal(&barrier).await?)).await?;
            let (this, database) = (self.clone(), database.clone());
            tokio::spawn(async move {
                this.until(&database, &shared, |_| false).await;
                close(barrier).await;
                this.take_part_forever(&database).await;
            });
        } else {
            tokio::spawn(async move { self.take_part_forever(&database).await });
        }
        Ok(())
    }

    async fn take_part_forever(&self, database: &Postgres) {
        loop {
            let taken_part = async {
                match database.collection().await?.filter(|shared| !shared.is_own) {
                    Some(shared) => self.take_part(database, &shared).await,
                    None => timeout(LOOK_AGAIN, self.changed_elsewhere.notified()).await.or(Ok(())),
                }
            };
            if let Err(error) = taken_part.await {
                tracing::warn!("cannot take part in a collection of snapshots: {error}");
                sleep(LOOK_AGAIN).await;
            }
        }
    }

    /// Takes part in one collection. It waits for the collection's end even after an error, because a report that
    /// failed may still have arrived.
    async fn take_part(&self, database: &Postgres, shared: &Collection) -> Result<()> {
        let barrier = Arc::new(self.open_barrier(&shared.atespace).await?);
        let answering = async {
            database.report_barrier(shared, None).await?;
            if self.until(database, shared, |now| now.is_sealing).await {
                database.report_barrier(shared, Some(&self.seal(&barrier).await?)).await?;
            }
            Ok(())
        };
        let answered = answering.await;
        self.until(database, shared, |_| false).await;
        close(barrier).await;
        self.files.forget_collected(&shared.atespace).await;
        answered
    }

    /// Returns true once `holds` is true of the collection, or false once it has ended.
    async fn until(&self, database: &Postgres, shared: &Collection, holds: impl Fn(&Collection) -> bool) -> bool {
        loop {
            match database.collection().await.map(|now| now.filter(|now| now.id == shared.id)) {
                Ok(None) => return false,
                Ok(Some(now)) if holds(&now) => return true,
                _ => drop(timeout(LOOK_AGAIN, self.changed_elsewhere.notified()).await),
            }
        }
    }
}
