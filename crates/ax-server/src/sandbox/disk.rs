//! Bounds the disk that a sandbox fills. Quotas need root and a file system that was set up for them, so its folder is
//! measured instead: at once when the whole file system has grown by what the sandbox has left, and otherwise seldom.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ax_core::event::{Outcome, Reason};
use ax_core::quantity::Quantity;
use ax_sandbox::Sandbox;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::server::Server;

const DEFAULT_LIMIT: u64 = 20 << 30;
const TICK: Duration = Duration::from_millis(50);
/// Smaller growth is saved up, so that a busy host does not wake every idle sandbox's guard.
const STEP: u64 = 1 << 20;
/// What others delete can hide what a sandbox writes. The wait grows while its folder stays the same size.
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
    pub(crate) fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), growth: watch::Sender::default(), wanted: Notify::new() }
    }

    fn free(&self) -> Option<u64> {
        rustix::fs::statvfs(&self.folder).ok().map(|stat| stat.f_bavail.saturating_mul(stat.f_frsize))
    }

    pub(crate) async fn measure_forever(&self) {
        loop {
            self.wanted.notified().await;
            let (mut before, mut unsaid) = (self.free(), 0);
            while !self.growth.is_closed() {
                sleep(TICK).await;
                let now = self.free();
                unsaid += before.zip(now).map_or(0, |(before, now)| before.saturating_sub(now));
                before = now;
                if unsaid >= STEP {
                    self.growth.send_modify(|growth| *growth += std::mem::take(&mut unsaid));
                }
            }
        }
    }
}

/// In bytes, for a run that has `asked` for a limit or not.
pub(crate) fn disk_limit(server: &Server, asked: Option<&Quantity>) -> u64 {
    let limit = asked.or(server.config().sandbox.default_disk_limit.as_ref()).map(Quantity::whole);
    limit.unwrap_or_else(|| DEFAULT_LIMIT.min(server.gauge.free().unwrap_or(u64::MAX) / 2))
}

pub(super) struct Allowance {
    folder: PathBuf,
    limit: u64,
    exceeded: CancellationToken,
}

impl Allowance {
    pub(super) fn new(server: &Server, folder: &Path, asked: Option<&Quantity>) -> Self {
        Self { folder: folder.into(), limit: disk_limit(server, asked), exceeded: CancellationToken::new() }
    }

    /// The bytes that are left, unless the limit has been passed. It blocks.
    pub(super) fn measure(&self) -> Result<u64, Outcome> {
        let left = self.limit.checked_sub(ax_snapshot::disk_usage(&self.folder));
        if left.is_none() {
            self.exceeded.cancel();
        }
        self.exceeded().map_or(Ok(left.unwrap_or(0)), Err)
    }

    pub(super) fn exceeded(&self) -> Option<Outcome> {
        self.exceeded.is_cancelled().then(|| self.outcome())
    }

    pub(super) async fn passed(&self) -> Outcome {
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
    pub(super) fn guard(self: Arc<Self>, gauge: &Gauge, sandbox: Arc<Sandbox>) -> AbortOnDropHandle<()> {
        let mut growth = gauge.growth.subscribe();
        gauge.wanted.notify_one();
        let (mut due, mut patience, mut had) = (growth.borrow().saturating_add(self.limit), REMEASURE, self.limit);
        AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                drop(timeout(patience, growth.wait_for(|growth| *growth > due)).await);
                let (mark, start, allowance) = (*growth.borrow(), Instant::now(), self.clone());
                let Ok(measured) = tokio::task::spawn_blocking(move || allowance.measure()).await else { return };
                let Ok(left) = measured else { return sandbox.stop().await };
                let wait = if left == had { REMEASURE_IDLE.min(patience * 4) } else { REMEASURE };
                // A large tree is measured less often, so that measuring never takes a whole core.
                (due, patience, had) = (mark.saturating_add(left), wait.max(start.elapsed() * 50), left);
                sleep(start.elapsed()).await;
            }
        }))
    }
}
