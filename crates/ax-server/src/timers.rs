//! Wakes the runs that wait for a time. The times are in the store, so a run that waits holds no timer.

use std::time::Duration;

use ax_core::Timestamp;
use ax_core::summary::Need;
use ax_store::Filter;

use crate::server::Server;

/// Runs that were woken stay due until their drivers have logged that.
const SETTLE: Duration = Duration::from_millis(20);
/// The wall clock may jump, as it does when a laptop wakes.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

pub(crate) async fn wake_forever(server: &'static Server) {
    // A draining server leaves them to the others.
    while server.takes_runs() || server.peers().is_none() {
        let mut wait = LONGEST_SLEEP;
        match server.store.list(Filter::Timers, None, 64).await {
            Ok(records) => {
                for record in records {
                    let Need::Time(time) = record.summary.need else { continue };
                    if time > Timestamp::now() {
                        wait = wait.min(time_until(time));
                        break;
                    }
                    server.runs.open(server, record.id, &record.name).kick();
                    wait = SETTLE;
                }
            }
            Err(error) => {
                tracing::error!("cannot read the timers: {error}");
                wait = Duration::from_secs(1);
            }
        }
        let _ = tokio::time::timeout(wait, server.timer_set.notified()).await;
    }
}

fn time_until(time: Timestamp) -> Duration {
    time.duration_since(Timestamp::now()).try_into().unwrap_or_default()
}

/// Sleeps until `time`, or for ever.
pub(crate) async fn sleep_until(time: Option<Timestamp>) {
    let Some(time) = time else { return std::future::pending().await };
    while time > Timestamp::now() {
        tokio::time::sleep(time_until(time).min(LONGEST_SLEEP)).await;
    }
}
