//! Frees the snapshots that nothing names any more.

pub mod bucket;
mod shared;

use std::sync::Arc;
use std::time::Duration;

use ax_core::event::Memory;
use ax_core::id::{Atespace, SnapshotId};
use ax_core::resource::Kind;
use ax_host::FileStore;
use ax_snapshot::Space;
use ax_store::{Filter, Postgres, Store};
use futures::TryStreamExt;
use tokio::sync::Notify;

use crate::error::{Result, blocking};
use crate::paging::records;

/// Deletions come in bursts, and one collection serves a whole burst.
const SETTLE: Duration = Duration::from_millis(200);
/// A collection in a bucket holds up the snapshots of all servers.
const SETTLE_IN_BUCKET: Duration = Duration::from_secs(600);
/// Lets all servers catch up after a collection that did not get its turn.
const RETRY_IN_BUCKET: Duration = Duration::from_secs(3);

pub struct Collector {
    store: Arc<dyn Store>,
    files: Arc<FileStore>,
    /// The database that lists the packs, where those are in a bucket.
    pack_list: Option<Postgres>,
    /// Another server's collection may have begun or ended.
    pub changed_elsewhere: Notify,
}

impl Collector {
    pub(crate) fn new(store: Arc<dyn Store>, files: Arc<FileStore>, pack_list: Option<Postgres>) -> Self {
        Self { store, files, pack_list, changed_elsewhere: Notify::new() }
    }

    pub(crate) async fn collect_forever(self: Arc<Self>) {
        loop {
            match self.collect().await {
                Ok(true) => self.files.marked.notified().await,
                Ok(false) => {}
                Err(error) => {
                    tracing::error!("cannot free unused snapshots: {error}");
                    self.files.marked.notified().await;
                }
            }
            tokio::time::sleep(if self.pack_list.is_some() { SETTLE_IN_BUCKET } else { SETTLE }).await;
        }
    }

    /// The atespaces that have ever stored a file.
    pub async fn atespaces(&self) -> Result<Vec<Atespace>> {
        Ok(match &self.pack_list {
            Some(database) => database.atespaces_with_packs().await?,
            None => self.files.snapshots.atespaces()?,
        })
    }

    /// Returns once the garbage of `atespaces` is gone, also where another collection has taken it on.
    pub async fn collect_now(self: &Arc<Self>, atespaces: &[Atespace]) -> Result<()> {
        atespaces.iter().try_for_each(|atespace| self.files.mark_garbage(atespace))?;
        while !self.collect().await? {
            tokio::time::sleep(if self.pack_list.is_some() { RETRY_IN_BUCKET } else { SETTLE / 10 }).await;
        }
        drop(self.files.hold().await);
        Ok(())
    }

    /// Says whether it got its turn. It never queues for the gate, since that would stop all snapshots behind an upload.
    async fn collect(self: &Arc<Self>) -> Result<bool> {
        for atespace in self.files.marked_atespaces()? {
            if let Some(database) = &self.pack_list {
                if !tokio::spawn(self.clone().collect_shared(database.clone(), atespace)).await?? {
                    return Ok(false);
                }
            } else {
                let Ok(gate) = self.files.gate.clone().try_write_owned() else { return Ok(false) };
                self.collect_one(&atespace, Vec::new(), gate).await?;
            }
        }
        Ok(true)
    }

    async fn collect_one(&self, atespace: &Atespace, roots: Vec<SnapshotId>, gate: impl Send + 'static) -> Result<()> {
        let named = kept_snapshots(&self.store, atespace, self.files.space(atespace));
        self.files.collect(atespace, named, roots, gate).await
    }

    /// Collects for the last time, for a server that stops.
    pub(crate) async fn close(self: &Arc<Self>) {
        if self.pack_list.is_none()
            && let Err(error) = self.collect().await
        {
            tracing::error!("cannot free unused snapshots: {error}");
        }
        self.files.close();
    }
}

/// The snapshots that events and resources name, and the memory of suspended Tasks. One that is lost already is left
/// out, or else nothing could ever be freed again.
pub async fn kept_snapshots(store: &Arc<dyn Store>, atespace: &Atespace, space: Space) -> Result<Vec<SnapshotId>> {
    let tasks = records(store, Filter::Kind(Kind::Task, Some(atespace.clone())));
    let memories: Vec<_> =
        tasks.try_filter_map(|task| std::future::ready(Ok(task.summary.memory))).try_collect().await?;
    let mut named = store.snapshots(atespace).await?;
    named.extend(memories.into_iter().flat_map(Memory::snapshots));
    let (mut named, lost) = blocking(move || space.missing(&named).map(|lost| (named, lost))).await?;
    if let Some(first) = lost.first() {
        tracing::warn!("atespace {atespace} lacks {} snapshots that its runs name, such as {first}", lost.len());
        named.retain(|snapshot| !lost.contains(snapshot));
    }
    Ok(named)
}
