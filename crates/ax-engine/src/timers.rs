//! Wakes the runs that wait for a time. The times are in the store, so a run that waits holds no timer.

use std::sync::Arc;
use std::time::Duration;

use ax_core::summary::Need;
use ax_store::Filter;

use crate::clock::{LONGEST_SLEEP, now, time_until};
use crate::run::Runs;

/// The pause after waking runs, which stay due until their drivers have logged the wake.
const SETTLE: Duration = Duration::from_millis(20);

pub(crate) async fn wake_forever(runs: Arc<Runs>) {
    while runs.node.takes_runs() {
        let mut wait = LONGEST_SLEEP;
        match runs.store.list(Filter::Timers, None, 64).await {
            Ok(records) => {
                for record in records {
                    let Need::Time(time) = record.summary.need else { continue };
                    if time > now() {
                        wait = wait.min(time_until(time));
                        break;
                    }
                    runs.open(&record).kick();
                    wait = SETTLE;
                }
            }
            Err(error) => {
                tracing::error!("cannot read the timers: {error}");
                wait = Duration::from_secs(1);
            }
        }
        let _ = tokio::time::timeout(wait, runs.timer_set.notified()).await;
    }
}
