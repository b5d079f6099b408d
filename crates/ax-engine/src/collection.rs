//! Frees the snapshots that nothing names any more, while runs go on taking new ones. ax-snapshot's `collect` module says
//! why that is safe.

pub mod bucket;
mod shared;

use std::sync::Arc;
use std::time::Duration;

use ax_core::event::Memory;
use ax_core::id::{Atespace, SnapshotId};
use ax_core::resource::Kind;
use ax_host::FileStore;
use ax_snapshot::{Barrier, Collection, Space};
use ax_store::{Filter, Postgres, Store};
use futures::TryStreamExt;
use tokio::sync::Notify;

use crate::clock::now;
use crate::error::{Result, blocking};
use crate::paging::records;

/// Deletions come in bursts, and one collection serves a whole burst.
const SETTLE: Duration = Duration::from_millis(200);
/// A collection in a bucket reads and writes whole packs, so it is done less often.
const SETTLE_IN_BUCKET: Duration = Duration::from_secs(600);
/// The pause before `collect_now` tries again, after another server was collecting or did not answer.
const RETRY_IN_BUCKET: Duration = Duration::from_secs(3);
/// The pause after a collection in the background that failed or did not get its turn.
const RETRY_LATER: Duration = Duration::from_secs(60);

/// How long a server that stops may go on collecting.
const LAST_COLLECTION: Duration = Duration::from_secs(10);

pub struct Collector {
    store: Arc<dyn Store>,
    files: Arc<FileStore>,
    /// The database that lists the packs, where those are in a bucket.
    pack_list: Option<Postgres>,
    /// Another server's collection may have begun or ended.
    pub changed_elsewhere: Notify,
    /// Held for the length of a collection.
    turn: tokio::sync::Mutex<()>,
}

impl Collector {
    pub(crate) fn new(store: Arc<dyn Store>, files: Arc<FileStore>, pack_list: Option<Postgres>) -> Self {
        Self { store, files, pack_list, changed_elsewhere: Notify::new(), turn: Default::default() }
    }

    pub(crate) async fn collect_forever(self: Arc<Self>) {
        tokio::spawn(self.files.tend_layers_forever());
        let settle = if self.pack_list.is_some() { SETTLE_IN_BUCKET } else { SETTLE };
        loop {
            let pause = match self.clone().collect().await {
                Ok(true) => {
                    self.files.marks.added.notified().await;
                    settle
                }
                Ok(false) => RETRY_LATER,
                Err(error) => {
                    tracing::error!("cannot free unused snapshots: {error}");
                    RETRY_LATER
                }
            };
            tokio::time::sleep(pause).await;
        }
    }

    /// The atespaces that have ever stored a file.
    pub async fn atespaces(&self) -> Result<Vec<Atespace>> {
        Ok(match &self.pack_list {
            Some(database) => database.atespaces_with_packs().await?,
            None => self.files.snapshots.atespaces()?,
        })
    }

    /// Returns once the garbage of `atespaces` is gone.
    pub async fn collect_now(self: &Arc<Self>, atespaces: &[Atespace]) -> Result<()> {
        atespaces.iter().try_for_each(|atespace| self.files.marks.add(atespace))?;
        // This runs in its own task, because other servers wait for the end of a collection that has begun.
        while !tokio::spawn(self.clone().collect()).await?? {
            tokio::time::sleep(RETRY_IN_BUCKET).await;
        }
        Ok(())
    }

    /// Collects in the marked atespaces now, unless the snapshots are in a bucket, where that is left for later.
    pub(crate) async fn collect_if_local(self: &Arc<Self>) -> Result<()> {
        if self.pack_list.is_none() { self.clone().collect().await.map(drop) } else { Ok(()) }
    }

    /// Waits for this server's collection to end, and keeps it from beginning another until the guard is dropped.
    pub(crate) async fn pause(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.turn.lock().await
    }

    /// Collects in every marked atespace. Returns false if a collection in a shared bucket must be retried.
    async fn collect(self: Arc<Self>) -> Result<bool> {
        let _turn = self.turn.lock().await;
        for atespace in self.files.marks.claim()? {
            // Whoever added the mark may still be making the garbage.
            self.files.until_holds_end().await;
            match &self.pack_list {
                Some(database) if !self.collect_shared(database, &atespace).await? => return Ok(false),
                Some(_) => {}
                None => {
                    let barrier = self.open_barrier(&atespace).await?;
                    let collection = self.mark(&atespace).await?;
                    self.files.until_holds_end().await;
                    blocking(move || collection.sweep(barrier)).await?;
                }
            }
            self.files.forget_collected(&atespace).await;
            self.files.marks.clear(&atespace)?;
        }
        Ok(true)
    }

    async fn open_barrier(&self, atespace: &Atespace) -> Result<Barrier> {
        let space = self.files.space(atespace);
        Ok(tokio::task::spawn_blocking(move || space.barrier()).await?)
    }

    /// Begins a collection, and marks all that the log names.
    async fn mark(&self, atespace: &Atespace) -> Result<Collection> {
        let space = self.files.space(atespace);
        let mut collection = blocking(move || space.begin_collection()).await?;
        let roots = kept_snapshots(&self.store, atespace, self.files.space(atespace)).await?;
        blocking(move || collection.mark(&roots).map(|()| collection)).await
    }

    /// Runs a last collection at shutdown. Garbage that is left stays marked for the next start.
    pub(crate) async fn close(self: &Arc<Self>) {
        if self.pack_list.is_none()
            && let Ok(Err(error)) = tokio::time::timeout(LAST_COLLECTION, self.clone().collect()).await
        {
            tracing::error!("cannot free unused snapshots: {error}");
        }
        self.files.close();
    }
}

/// Returns the snapshots that events and resources name, and the memory that can still be restored.
async fn named_snapshots(store: &Arc<dyn Store>, atespace: &Atespace) -> Result<Vec<SnapshotId>> {
    let of_kind = |kind| records(store, Filter::Kind(kind, Some(atespace.clone())));
    let tasks = futures::StreamExt::chain(of_kind(Kind::Task), of_kind(Kind::Sandbox));
    let memories = tasks.map_ok(|task| task.summary.needed_memory(now())).try_concat().await?;
    let mut named = store.snapshots(atespace).await?;
    named.extend(memories.into_iter().flat_map(Memory::snapshots));
    Ok(named)
}

/// Returns the named snapshots without the missing ones, which would make every collection fail.
pub async fn kept_snapshots(store: &Arc<dyn Store>, atespace: &Atespace, space: Space) -> Result<Vec<SnapshotId>> {
    let named = named_snapshots(store, atespace).await?;
    let (mut named, lost) = blocking(move || space.missing(&named).map(|lost| (named, lost))).await?;
    if let Some(first) = lost.first() {
        tracing::warn!("atespace {atespace} lacks {} snapshots that its runs name, such as {first}", lost.len());
        named.retain(|snapshot| !lost.contains(snapshot));
    }
    Ok(named)
}
