//! Decides whether a failed request to a registry is made again, and when.

use std::time::{Duration, SystemTime};

use reqwest::Response;
use reqwest::header::RETRY_AFTER;

use crate::error::Cause;

const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How long a registry is waited for if it says when to come back. Docker Hub counts pulls over six hours.
const LONGEST_ASKED_WAIT: Duration = Duration::from_secs(6 * 3600);
/// A registry that never answered is probably misspelled, so that error has to be quick.
const RETRIES_IF_SILENT: u32 = 2;
const RETRIES_IF_BROKEN: u32 = 7;

#[derive(Clone, Copy)]
pub(crate) struct Patience {
    /// Each pause is about twice as long as the one before.
    pub(crate) first_pause: Duration,
    /// How long a busy registry is waited for if it does not say when to come back.
    pub(crate) longest_wait: Duration,
}

/// The failures of one request since it last made progress.
#[derive(Default)]
pub(crate) struct Failures {
    count: u32,
    /// How many of them were no answer at all.
    broken: u32,
    /// The sum of the pauses that the registry asked for, and that of the others.
    asked: Duration,
    unasked: Duration,
}

impl Failures {
    /// Returns the pause before the next try, or `None` to give up. `has_answered` says whether the registry ever has.
    pub(crate) fn add(&mut self, cause: &Cause, has_answered: bool, patience: Patience) -> Option<Duration> {
        let usual = patience.first_pause.saturating_mul(1 << self.count.min(16)).min(LONGEST_PAUSE);
        // The pulls of a batch fail together, and must not all come back together.
        let usual = usual.mul_f64(0.75 + fastrand::f64() / 4.0);
        self.count += 1;
        let (pause, sum, limit) = match *cause {
            Cause::Busy { retry_after: Some(asked), .. } => (asked.max(usual), &mut self.asked, LONGEST_ASKED_WAIT),
            Cause::Busy { .. } => (usual, &mut self.unasked, patience.longest_wait),
            Cause::Unavailable(_) => {
                self.broken += 1;
                return (self.broken <= if has_answered { RETRIES_IF_BROKEN } else { RETRIES_IF_SILENT })
                    .then_some(usual);
            }
            _ => return None,
        };
        *sum = sum.saturating_add(pause);
        (*sum <= limit).then_some(pause)
    }
}

/// Returns how long the response asks to wait, in seconds or until a date.
pub(crate) fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?.trim();
    let until = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until)
}
