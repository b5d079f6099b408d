//! Limits a sandbox's disk use. File system quotas need root and special setup, so the sandbox's folder is measured
//! instead: at once when the whole file system has grown by the sandbox's remaining allowance, and otherwise rarely.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ax_core::event::{Outcome, Reason};
use ax_core::quantity::Quantity;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::backend::Sandbox;
use crate::earlier_writes::EarlierWrites;

const DEFAULT_LIMIT: u64 = 20 << 30;
const TICK: Duration = Duration::from_millis(50);
/// Growth is reported in amounts of at least this size, so that a busy machine does not wake every idle sandbox's
/// check.
const GRAIN: u64 = 1 << 20;
/// The time between measurements, which are needed because deletions elsewhere can hide a sandbox's writes. It grows
/// while the folder stays the same size.
const REMEASURE: Duration = Duration::from_secs(10);
const REMEASURE_IDLE: Duration = Duration::from_secs(160);

/// Watches the file system of the scratch folder, for all sandboxes together.
pub(crate) struct Gauge {
    folder: PathBuf,
    /// The sum of all drops in free space.
    growth: watch::Sender<u64>,
    wanted: Notify,
}

impl Gauge {
    pub(crate) fn start(folder: &Path) -> Arc<Self> {
        let gauge = Arc::new(Self { folder: folder.into(), growth: watch::Sender::default(), wanted: Notify::new() });
        tokio::spawn(gauge.clone().measure_forever());
        gauge
    }

    /// Returns the limit in bytes. The default limit is at most half of the free space.
    pub(crate) fn limit(&self, asked: Option<&Quantity>) -> u64 {
        asked.map_or_else(|| DEFAULT_LIMIT.min(self.free().unwrap_or(u64::MAX) / 2), Quantity::whole)
    }

    fn free(&self) -> Option<u64> {
        rustix::fs::statvfs(&self.folder).ok().map(|stat| stat.f_bavail.saturating_mul(stat.f_frsize))
    }

    async fn measure_forever(self: Arc<Self>) {
        loop {
            self.wanted.notified().await;
            let (mut before, mut unreported) = (self.free(), 0);
            while !self.growth.is_closed() {
                sleep(TICK).await;
                let now = self.free();
                unreported += before.zip(now).map_or(0, |(before, now)| before.saturating_sub(now));
                before = now;
                if unreported >= GRAIN {
                    self.growth.send_modify(|growth| *growth += std::mem::take(&mut unreported));
                }
            }
        }
    }
}

pub(crate) struct DiskLimit {
    folder: PathBuf,
    earlier: EarlierWrites,
    pub(crate) limit: u64,
    exceeded: CancellationToken,
    used: AtomicU64,
}

impl DiskLimit {
    pub(crate) fn new(folder: &Path, earlier: EarlierWrites, limit: u64) -> Self {
        Self { folder: folder.into(), earlier, limit, exceeded: CancellationToken::new(), used: AtomicU64::new(0) }
    }

    /// Returns the bytes that are left, or the failure to report if the limit has been passed. It blocks.
    pub(crate) fn measure(&self) -> Result<u64, Outcome> {
        self.check(ax_snapshot::disk_usage(&self.folder))
    }

    /// Returns the bytes in the sandbox's folder that are outside `uppers`, whose size a snapshot knows. It blocks.
    pub(crate) fn used_beside(&self, uppers: &[&Path]) -> u64 {
        let entries = std::fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        entries.filter(|path| !uppers.contains(&path.as_path())).map(|path| ax_snapshot::disk_usage(&path)).sum()
    }

    /// Like [`Self::measure`], for a folder that is known to hold `used` bytes.
    pub(crate) fn check(&self, used: u64) -> Result<u64, Outcome> {
        let left = self.limit.checked_sub(used);
        let left = left.and_then(|room| room.checked_sub(self.earlier.bytes(room)));
        self.used.store(self.limit - left.unwrap_or(0), Ordering::Relaxed);
        if left.is_none() {
            self.exceeded.cancel();
        }
        self.exceeded().map_or(Ok(left.unwrap_or(0)), Err)
    }

    /// The bytes that the latest measurement found.
    pub(crate) fn used(&self) -> u64 {
        self.used.load(Ordering::Relaxed)
    }

    pub(crate) fn exceeded(&self) -> Option<Outcome> {
        self.exceeded.is_cancelled().then(|| self.outcome())
    }

    pub(crate) async fn until_exceeded(&self) -> Outcome {
        self.exceeded.cancelled().await;
        self.outcome()
    }

    fn outcome(&self) -> Outcome {
        let limit = match self.limit >> 20 {
            0 => format!("{} bytes", self.limit),
            mebibytes => format!("{mebibytes}Mi"),
        };
        let message = format!("it wrote more than its disk limit of {limit}; raise resources.limits.disk (--disk)");
        Outcome::failed(Reason::DiskLimitExceeded, message)
    }

    /// Ends the sandbox once it is over the limit.
    pub(crate) fn enforce(self: Arc<Self>, gauge: &Gauge, sandbox: Arc<dyn Sandbox>) -> AbortOnDropHandle<()> {
        let mut growth = gauge.growth.subscribe();
        gauge.wanted.notify_one();
        let room = self.limit.saturating_sub(self.earlier.at_most());
        let (mut due, mut patience, mut had) = (growth.borrow().saturating_add(room), REMEASURE, room);
        AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                drop(timeout(patience, growth.wait_for(|growth| *growth > due)).await);
                let (mark, start, limit) = (*growth.borrow(), Instant::now(), self.clone());
                let Ok(measured) = tokio::task::spawn_blocking(move || limit.measure()).await else { return };
                let Ok(left) = measured else { return sandbox.stop().await };
                let wait = if left == had { REMEASURE_IDLE.min(patience * 4) } else { REMEASURE };
                // A large tree is measured less often, so that measuring never takes a whole core.
                (due, patience, had) = (mark.saturating_add(left), wait.max(start.elapsed() * 50), left);
                sleep(start.elapsed()).await;
            }
        }))
    }
}
