//! Wakes the runs that wait for a time. The times are in the store, so a run that waits holds no timer.

use std::sync::Arc;
use std::time::Duration;

use ax_core::summary::CLOCK_CORRECTION;
use ax_core::{Timestamp, later};
use ax_store::Filter;
use futures::TryStreamExt;

use crate::clock::{LONGEST_SLEEP, now, time_until};
use crate::run::Runs;

/// The pause after waking runs, which stay due until their drivers have logged the wake.
const SETTLE: Duration = Duration::from_millis(20);

pub(crate) async fn wake_forever(runs: Arc<Runs>) {
    // The clock may have been set back while no server ran.
    let mut looked_at = Timestamp::MAX;
    while runs.node.wait_to_take_runs().await {
        if later(now(), CLOCK_CORRECTION) < std::mem::replace(&mut looked_at, now()) {
            tokio::spawn(wake_those_planned_by_a_wrong_clock(runs.clone()));
        }
        let mut wait = LONGEST_SLEEP;
        match runs.store.list(Filter::Timers, None, 64).await {
            Ok(records) => {
                for record in records {
                    let Some(time) = record.summary.wake_at() else { continue };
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

async fn wake_those_planned_by_a_wrong_clock(runs: Arc<Runs>) {
    let woken = runs.records(Filter::TasksWakingAfter(later(now(), CLOCK_CORRECTION))).try_for_each(|task| {
        if task.summary.caught_up_by_a_wrong_clock(now()) {
            runs.open(&task).kick();
        }
        std::future::ready(Ok(()))
    });
    if let Err(error) = woken.await {
        tracing::error!("cannot check the schedules against the clock: {error}");
    }
}
