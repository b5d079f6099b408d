//! Runs the cache of lower folders for a server: tells it where each snapshot came from, and does its upkeep.

use std::collections::{HashMap, VecDeque};
use std::ops::Deref;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ax_core::event::Files;
use ax_core::id::{Atespace, SnapshotId};
use ax_snapshot::{Lowers, Overlay, Snapshots, Space, Stack, Wanted};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::uppers::{Upper, Uppers};
use crate::error::{Result, blocking};

/// How much the folders that no host uses may take, unless the configuration says otherwise.
const DEFAULT_SIZE: u64 = 10 << 30;
/// For how many of the latest snapshots the origin is remembered.
const ORIGINS: usize = 16_384;
/// How many threads may write a large folder or wait for one.
const LARGE_WRITES: usize = 64;
/// Hosts end in bursts, and one trim serves a whole burst.
const BETWEEN_TRIMS: Duration = Duration::from_millis(100);
/// By this time the kernel has written most of a new folder to disk by itself.
const BETWEEN_SYNCS: Duration = Duration::from_secs(40);

pub(crate) struct LowerCache {
    lowers: Lowers,
    origins: Mutex<Origins>,
    most_bytes: AtomicU64,
    large_writes: Semaphore,
    wants_trim: Notify,
}

#[derive(Default)]
struct Origins {
    by_snapshot: HashMap<(Atespace, SnapshotId), Origin>,
    oldest_first: VecDeque<(Atespace, SnapshotId)>,
}

/// Where a snapshot was taken.
#[derive(Clone)]
struct Origin {
    /// What the overlay's lower folders showed.
    base: SnapshotId,
    uppers: Weak<Uppers>,
}

/// An overlay with the lease of its image, which work in the background reads after a host may have ended.
#[derive(Clone)]
pub(crate) struct LeasedOverlay {
    pub(crate) overlay: Overlay,
    pub(crate) _image: Option<ax_image::Lease>,
}

impl Deref for LeasedOverlay {
    type Target = Overlay;

    fn deref(&self) -> &Overlay {
        &self.overlay
    }
}

/// The cache only saves time, so a failure of its upkeep fails nothing else.
fn report<T>(action: &str, result: Result<T, impl std::fmt::Display>) {
    if let Err(error) = result {
        tracing::warn!("cannot {action} the cached layers: {error}");
    }
}

impl LowerCache {
    pub(super) fn open(folder: &Path) -> Result<Self> {
        Ok(Self {
            lowers: Lowers::open(folder)?,
            origins: Mutex::default(),
            most_bytes: u64::MAX.into(),
            large_writes: Semaphore::new(LARGE_WRITES),
            wants_trim: Notify::new(),
        })
    }

    pub(crate) fn set_size(&self, bytes: Option<u64>) {
        self.most_bytes.store(bytes.unwrap_or(DEFAULT_SIZE), Ordering::Relaxed);
    }

    /// Notes where the snapshots in `files` were taken.
    pub(crate) fn remember(&self, atespace: &Atespace, uppers: &Arc<Uppers>, by_path: &[Upper], files: &Files) {
        let mut origins = self.origins.lock();
        for upper in by_path {
            let base = upper.below.snapshot();
            let Some(&snapshot) = files.get(&upper.path).filter(|snapshot| **snapshot != base) else { continue };
            let key = (atespace.clone(), snapshot);
            if origins.by_snapshot.insert(key.clone(), Origin { base, uppers: Arc::downgrade(uppers) }).is_none() {
                origins.oldest_first.push_back(key);
            }
        }
        while origins.oldest_first.len() > ORIGINS
            && let Some(oldest) = origins.oldest_first.pop_front()
        {
            origins.by_snapshot.remove(&oldest);
        }
    }

    /// Returns lower folders that show `snapshot`, or none if it is small. `first` is what the volume's run started with.
    pub(crate) async fn lay_out(
        self: &Arc<Self>,
        overlay: &LeasedOverlay,
        snapshot: SnapshotId,
        first: SnapshotId,
    ) -> Result<Stack> {
        let stack = match self.lowers.find(overlay, snapshot) {
            Some(stack) => stack,
            None => self.add(overlay, snapshot, first).await?,
        };
        if stack.wants_merging() {
            let (cache, overlay, stack) = (self.clone(), overlay.clone(), stack.clone());
            spawn_blocking(move || {
                report("merge", cache.lowers.merge(&overlay, &stack));
                drop(stack);
                cache.trim_soon();
            });
        }
        Ok(stack)
    }

    async fn add(self: &Arc<Self>, overlay: &LeasedOverlay, snapshot: SnapshotId, first: SnapshotId) -> Result<Stack> {
        let origin = self.origins.lock().by_snapshot.get(&(overlay.space.atespace().clone(), snapshot)).cloned();
        let made_from = origin.as_ref().map_or(first, |origin| origin.base);
        let wanted = Wanted { snapshot, made_from, is_shared: snapshot == first };
        let (cache, quick) = (self.clone(), overlay.clone());
        if let Some(stack) = blocking(move || cache.lowers.lay_out_if_quick(&quick, wanted)).await? {
            return Ok(stack);
        }
        if let Some(uppers) = origin.and_then(|origin| origin.uppers.upgrade()) {
            uppers.ask_host_to_end().await;
            let cache = self.clone();
            spawn_blocking(move || cache.seal(&uppers)).await?;
        }
        let (_permit, cache, overlay) = (self.large_writes.acquire().await, self.clone(), overlay.clone());
        blocking(move || cache.lowers.lay_out(&overlay, wanted).inspect(|_| cache.trim_soon())).await
    }

    /// Moves the large upper folders of a host into the cache, if the host has taken its last snapshot. It blocks.
    pub(crate) fn seal(&self, uppers: &Uppers) {
        // Where renames cannot be held, no host takes lower folders from the cache.
        if uppers.last().is_some() && ax_sandbox::can_hold_renames() {
            // The lock stays held, so that nobody removes the folders meanwhile.
            let mut state = uppers.state.lock();
            for upper in state.give_up() {
                report("add to", self.lowers.seal(&upper.layer, &upper.below));
            }
            self.trim_soon();
        }
    }

    pub(crate) fn trim_soon(&self) {
        self.wants_trim.notify_one();
    }

    fn trim(&self) {
        report("remove some of", self.lowers.trim(self.most_bytes.load(Ordering::Relaxed)));
    }

    /// Removes the folders of the snapshots that `space` no longer has, but those in use only later. It blocks.
    pub(super) fn forget_collected(&self, space: &Space) {
        report("check", self.lowers.forget_collected(space));
        self.trim();
    }

    pub(super) async fn tend_forever(self: Arc<Self>, snapshots: Snapshots) {
        let cache = self.clone();
        // Snapshots may have been collected while no server ran here.
        spawn_blocking(move || {
            cache.lowers.atespaces().iter().for_each(|atespace| cache.forget_collected(&snapshots.space(atespace)));
            cache.trim();
        });
        let wants_sync = Notify::new();
        let trimming = async {
            loop {
                self.wants_trim.notified().await;
                wants_sync.notify_one();
                let cache = self.clone();
                report("trim", spawn_blocking(move || cache.trim()).await);
                sleep(BETWEEN_TRIMS).await;
            }
        };
        let syncing = async {
            loop {
                wants_sync.notified().await;
                sleep(BETWEEN_SYNCS).await;
                let cache = self.clone();
                report("sync", blocking(move || cache.lowers.sync_if_worthwhile()).await);
            }
        };
        tokio::join!(trimming, syncing);
    }

    pub(super) fn close(&self) {
        report("close", self.lowers.close());
    }
}
