//! The server's snapshots, and the freeing of those that nothing names any more.

pub(crate) mod bucket;
mod lowers;
mod pins;
mod shared;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ax_core::event::Memory;
use ax_core::id::{Atespace, SnapshotId};
use ax_core::resource::Kind;
use ax_snapshot::{Owner, Snapshots, Space, remove_tree};
use ax_store::{Filter, Store};
pub(crate) use bucket::Bucket;
use futures::TryStreamExt;
pub(crate) use lowers::Lower;
use lowers::Lowers;
pub(crate) use pins::Pin;
use pins::Pins;
use tokio::sync::{Notify, OwnedRwLockReadGuard, RwLock};

use crate::error::{Error, Result, blocking};
use crate::server::{Server, records};

/// Deletions come in bursts, and one collection serves a whole burst.
const SETTLE: Duration = Duration::from_millis(200);
/// A collection in a bucket holds up the snapshots of all servers.
const SETTLE_IN_BUCKET: Duration = Duration::from_secs(600);
/// Lets them all catch up after a collection that did not get its turn.
const RETRY_IN_BUCKET: Duration = Duration::from_secs(3);

pub(crate) struct Files {
    /// Holds all that must last as long as the log.
    pub(crate) folder: PathBuf,
    snapshots: Snapshots,
    is_in_bucket: bool,
    scratch: PathBuf,
    /// Holds a file for each atespace that has garbage, so that a crash does not forget it.
    marks: PathBuf,
    pub(crate) owner: Owner,
    lowers: Lowers,
    /// Read by whoever writes objects that nothing names yet, and written by the collector.
    gate: Arc<RwLock<()>>,
    pins: Pins,
    marked: Notify,
}

impl Files {
    /// Moves aside what an earlier server left, and removes it while this one starts.
    pub(crate) fn discard_scratch(scratch: &Path) -> io::Result<()> {
        let trash = scratch.with_extension("old");
        if scratch.exists() {
            std::fs::create_dir_all(&trash)?;
            std::fs::rename(scratch, trash.join(uuid::Uuid::new_v4().to_string()))?;
        }
        if trash.exists() {
            tokio::task::spawn_blocking(move || remove(&trash));
        }
        Ok(())
    }

    pub(crate) fn open(folder: &Path, scratch: PathBuf, bucket: Option<Bucket>) -> anyhow::Result<Self> {
        let marks = folder.join("garbage");
        [&marks, &scratch].into_iter().try_for_each(|folder| ax_config::home::create_private(folder))?;
        let (uid, gid) = ax_sandbox::host_owner();
        let (lowers, gate, pins, marked) = Default::default();
        Ok(Self {
            folder: folder.into(),
            is_in_bucket: bucket.is_some(),
            snapshots: match bucket.map(|bucket| (bucket.cache_bytes, Box::new(bucket))) {
                Some((cache_bytes, bucket)) => Snapshots::remote(bucket, &scratch.join("snapshots"), cache_bytes)?,
                None => Snapshots::open(&folder.join("snapshots"))?,
            },
            scratch,
            marks,
            owner: Owner { uid, gid },
            lowers,
            gate,
            pins,
            marked,
        })
    }

    pub(crate) fn space(&self, atespace: &Atespace) -> Space {
        self.snapshots.space(atespace)
    }

    /// A path for a folder that does not outlive the server.
    pub(crate) fn scratch_path(&self) -> PathBuf {
        self.scratch.join(uuid::Uuid::new_v4().simple().to_string())
    }

    /// Nothing is collected while this is held.
    pub(crate) async fn hold(&self) -> OwnedRwLockReadGuard<()> {
        self.gate.clone().read_owned().await
    }

    /// Pins a snapshot that a client says it has uploaded. The empty text stands for the empty tree.
    pub(crate) async fn uploaded(&'static self, atespace: &Atespace, text: &str) -> Result<(SnapshotId, Option<Pin>)> {
        if text.is_empty() {
            return Ok((ax_snapshot::empty(), None));
        }
        let (snapshot, space, _hold) = (text.parse()?, self.space(atespace), self.hold().await);
        if !blocking(move || space.contains(snapshot)).await? {
            return Err(Error::Conflict(format!("the server does not have snapshot {snapshot}; upload it first")));
        }
        Ok((snapshot, Some(self.pin(atespace, snapshot))))
    }

    /// Notes that an atespace has, or is about to have, objects that nothing names.
    pub(crate) fn mark_garbage(&self, atespace: &Atespace) -> Result<()> {
        std::fs::File::create(self.marks.join(atespace.as_str()))?;
        self.marked.notify_one();
        Ok(())
    }

    pub(crate) async fn collect_forever(&'static self, server: &'static Server) {
        loop {
            match self.collect(server).await {
                Ok(true) => self.marked.notified().await,
                Ok(false) => {}
                Err(error) => {
                    tracing::error!("cannot free unused snapshots: {error}");
                    self.marked.notified().await;
                }
            }
            tokio::time::sleep(if self.is_in_bucket { SETTLE_IN_BUCKET } else { SETTLE }).await;
        }
    }

    /// Those that have ever stored a file.
    pub(crate) async fn atespaces(&self, server: &Server) -> Result<Vec<Atespace>> {
        Ok(match server.cluster.as_ref().filter(|_| self.is_in_bucket) {
            Some(cluster) => cluster.database.atespaces_with_packs().await?,
            None => self.snapshots.atespaces()?,
        })
    }

    pub(crate) async fn stored_bytes(&self, atespaces: &[Atespace]) -> Result<u64> {
        let spaces: Vec<Space> = atespaces.iter().map(|atespace| self.space(atespace)).collect();
        blocking(move || spaces.iter().map(Space::stored_bytes).sum::<Result<u64, _>>()).await
    }

    /// Returns once their garbage is gone, also where another collection has taken it on.
    pub(crate) async fn collect_now(&'static self, server: &'static Server, atespaces: &[Atespace]) -> Result<()> {
        atespaces.iter().try_for_each(|atespace| self.mark_garbage(atespace))?;
        while !self.collect(server).await? {
            tokio::time::sleep(if self.is_in_bucket { RETRY_IN_BUCKET } else { SETTLE / 10 }).await;
        }
        drop(self.hold().await);
        Ok(())
    }

    /// Says whether it got its turn. It never queues for the gate, since that would stop all snapshots behind an upload.
    async fn collect(&'static self, server: &'static Server) -> Result<bool> {
        for mark in std::fs::read_dir(&self.marks)? {
            let atespace: Atespace = mark?.file_name().to_string_lossy().parse()?;
            if let Some(cluster) = server.cluster.as_ref().filter(|_| self.is_in_bucket) {
                if !self.collect_shared(server, cluster, atespace).await? {
                    return Ok(false);
                }
            } else {
                let Ok(gate) = self.gate.clone().try_write_owned() else { return Ok(false) };
                self.collect_one(server, &atespace, Vec::new(), gate).await?;
            }
        }
        Ok(true)
    }

    /// Nothing writes until `gate` is dropped. `roots` are spared beside what this server knows of.
    async fn collect_one(
        &self,
        server: &'static Server,
        atespace: &Atespace,
        mut roots: Vec<SnapshotId>,
        gate: impl Send + 'static,
    ) -> Result<()> {
        // Pins are read first: one that is dropped meanwhile has made way for an event.
        let pinned = self.pinned(atespace);
        // Another collection may have served it since the folder was read.
        if std::fs::remove_file(self.marks.join(atespace.as_str()))
            .is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        {
            return Ok(());
        }
        let named = kept_snapshots(&*server.store, atespace, self.space(atespace)).await?;
        self.spare(atespace, &pinned, &named)?;
        roots.extend(pinned.into_iter().chain(named));
        self.lowers.retain(atespace, &roots);
        let space = self.space(atespace);
        blocking(move || space.collect(&roots).map(|_| drop(gate))).await
    }

    pub(crate) async fn close(&'static self, server: &'static Server) {
        if !self.is_in_bucket
            && let Err(error) = self.collect(server).await
        {
            tracing::error!("cannot free unused snapshots: {error}");
        }
        remove(&self.scratch);
        remove(&self.scratch.with_extension("old"));
    }
}

/// What events and resources name, and the memory of suspended Tasks. One that is lost already is left out, or else
/// nothing could ever be freed again.
pub(crate) async fn kept_snapshots(store: &dyn Store, atespace: &Atespace, space: Space) -> Result<Vec<SnapshotId>> {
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

/// Removes a scratch folder. What cannot be removed now is removed at the next start.
pub(crate) fn remove(folder: &Path) {
    if let Err(error) = remove_tree(folder) {
        tracing::warn!("cannot remove {}: {error}", folder.display());
    }
}
