//! The clock, and ids that sort by time.

use std::time::Duration;

use ax_core::Timestamp;
use ax_core::id::RunId;

/// The longest single sleep towards a wall-clock time. The wall clock can jump, as it does when a laptop wakes.
pub(crate) const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// Returns the time in whole microseconds, which is the log's precision.
pub fn now() -> Timestamp {
    let now = wall_clock();
    Timestamp::from_microsecond(now.as_microsecond()).unwrap_or(now)
}

#[cfg(not(test))]
fn wall_clock() -> Timestamp {
    Timestamp::now()
}

/// In a test the wall clock follows tokio's, which is paused.
#[cfg(test)]
fn wall_clock() -> Timestamp {
    thread_local!(static START: (Timestamp, tokio::time::Instant) = (Timestamp::now(), tokio::time::Instant::now()));
    START.with(|(time, instant)| *time + instant.elapsed())
}

/// Returns a new id. Ids sort by creation time.
pub(crate) fn new_id() -> RunId {
    RunId(uuid::Uuid::now_v7())
}

pub(crate) fn time_until(time: Timestamp) -> Duration {
    time.duration_since(now()).try_into().unwrap_or_default()
}

/// Sleeps until `time`, or for ever if there is none.
pub(crate) async fn sleep_until(time: Option<Timestamp>) {
    let Some(time) = time else { return std::future::pending().await };
    while time > now() {
        tokio::time::sleep(time_until(time).min(LONGEST_SLEEP)).await;
    }
}
