//! Makes a run wait, where people can see it, until the disk has room for what it must write.

use std::sync::Arc;
use std::time::Duration;

use ax_core::event::{Event, Files, Reason};
use ax_core::state::State;
use ax_store::Record;
use tokio::time::{Instant, sleep};

use super::{Run, RunHost};
use crate::clock::now;
use crate::error::{Error, Result};
use crate::free_space::LEAST_BYTES;

const LOOK: Duration = Duration::from_millis(250);
/// How long a run waits before it tries again although no room was seen to come free, as under a quota. The time
/// grows, because each try fills the disk for a moment.
const PATIENCE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(1800));

/// The waits of one run for one piece of work.
#[derive(Default)]
pub(crate) struct DiskWait {
    waits: u32,
    has_told: bool,
}

impl DiskWait {
    /// Returns true when it is time to try again, and false if the work is no longer wanted.
    pub(crate) async fn wait(&mut self, run: &Arc<Run>) -> Result<bool> {
        let (runs, space) = (&run.runs, &run.runs.free_space);
        let is_unwanted = async || run.lock().await.is_ok_and(|log| log.stops_waiting_for_disk(now()));
        space.release_reserve();
        if is_unwanted().await {
            return Ok(false);
        }
        let logged = run.decide(|state| Ok(state.disk_full())).await;
        let is_shown = logged.is_ok_and(|record| record.summary.status.reason == Some(Reason::DiskFull));
        if !std::mem::replace(&mut self.has_told, true) && !is_shown {
            runs.outbox.add_unlogged(run.id);
        }
        let patience = PATIENCE.0.saturating_mul(4_u32.saturating_pow(self.waits)).min(PATIENCE.1);
        let (enough, began) = (space.bytes().saturating_add(LEAST_BYTES / 2).max(LEAST_BYTES), Instant::now());
        self.waits += 1;
        while space.bytes() < enough && began.elapsed() < patience {
            runs.node.stopping.run_until_cancelled(sleep(LOOK)).await.ok_or(Error::Stopping)?;
            if is_unwanted().await {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Run {
    /// Does `work` again for as long as it finds the disk full. The caller must not hold the log's lock.
    pub(crate) async fn when_room<T, F: Future<Output = Result<T>>>(
        self: &Arc<Self>,
        work: impl Fn() -> F,
    ) -> Result<T> {
        let mut waiting = DiskWait::default();
        loop {
            let done = work().await;
            if matches!(done, Err(Error::DiskFull(_))) && Box::pin(waiting.wait(self)).await? {
                continue;
            }
            if waiting.waits > 0 && done.is_ok() {
                // What was done must not be done again, and the run's next step clears the reason too.
                let _ = self.decide(|state| Ok(state.disk_freed())).await;
            }
            return done;
        }
    }

    /// Appends the events that `decide` makes of the state, once the log has room for them.
    pub(crate) async fn log_when_room(self: &Arc<Self>, decide: impl Fn(&State) -> Vec<Event>) -> Result<Record> {
        self.when_room(|| self.decide(|state| Ok(decide(state)))).await
    }

    /// Takes a snapshot once the disk has room for it. The outer error says that the server is stopping.
    pub(crate) async fn snapshot_when_room(self: &Arc<Self>, host: &RunHost) -> Result<Result<Files, ax_host::Error>> {
        let snapshot = || async move {
            match host.snapshot().await {
                Err(ax_host::Error::DiskFull(cause)) => Err(Error::DiskFull(cause)),
                other => Ok(other),
            }
        };
        match self.when_room(snapshot).await {
            Err(Error::DiskFull(cause)) => Ok(Err(ax_host::Error::DiskFull(cause))),
            other => other,
        }
    }
}
