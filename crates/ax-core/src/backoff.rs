//! How long to wait before trying again.

use std::time::Duration;

use crate::spec::Retry;

#[derive(Debug, Clone, Copy)]
pub struct Backoff {
    retries: u32,
    initial: Duration,
    longest: Duration,
    multiplier: f64,
}

impl Backoff {
    /// For models and remote agents: about half a minute in all.
    pub const CALLS: Self = Self::doubling(7, Duration::from_millis(250), Duration::from_secs(30));
    /// For a provider that is down or overloaded: about a day in all.
    pub const OUTAGE: Self = Self::doubling(1300, Duration::from_millis(250), Duration::from_secs(60));
    /// For a provider's own failures, which one request may cause each time: about a quarter of an hour in all.
    pub const SERVER_ERRORS: Self = Self::doubling(20, Duration::from_millis(250), Duration::from_secs(60));
    /// For replies that were paid for and cannot be used.
    pub const BAD_REPLIES: Self = Self::doubling(4, Duration::from_millis(100), Duration::from_secs(1));
    /// For an attempt's call that its provider has refused as one too many.
    pub const RATE_LIMITS: Self = Self::doubling(u32::MAX, Duration::from_millis(250), Duration::from_secs(60));
    /// For posting a Task's outcome: about a day in all.
    pub const NOTIFY: Self = Self::doubling(300, Duration::from_millis(500), Duration::from_secs(300));

    const fn doubling(retries: u32, initial: Duration, longest: Duration) -> Self {
        Self { retries, initial, longest, multiplier: 2.0 }
    }

    /// How long to wait after a failure that follows `earlier` other failures, or None if it is time to give up.
    pub fn after(self, earlier: u32) -> Option<Duration> {
        let seconds = self.initial.as_secs_f64() * self.multiplier.powf(f64::from(earlier));
        (earlier < self.retries).then(|| Duration::try_from_secs_f64(seconds).unwrap_or(self.longest).min(self.longest))
    }
}

impl From<&Retry> for Backoff {
    fn from(retry: &Retry) -> Self {
        Self {
            retries: retry.max_retries,
            initial: retry.initial_backoff.as_ref().map_or(Duration::from_secs(1), |span| span.duration()),
            longest: retry.max_backoff.as_ref().map_or(Duration::from_secs(300), |span| span.duration()),
            multiplier: retry.backoff_multiplier.unwrap_or(2.0),
        }
    }
}
