//! Shares one pull among concurrent callers that want the same image. Each caller gets its progress, and its outcome is
//! kept for a while.

use std::collections::HashMap;
use std::hash::Hash;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use crate::Image;
use crate::error::{Cause, printable};

const REMEMBER_FAILURE: Duration = Duration::from_secs(3);
const BETWEEN_LINES: Duration = Duration::from_millis(400);

type Outcome = Result<Image, Cause>;

/// Publishes a line that says what a pull is doing now.
#[derive(Clone)]
pub(crate) struct Report(watch::Sender<String>);

impl Report {
    pub(crate) fn say(&self, line: &str) {
        self.0.send_replace(printable(line));
    }
}

#[derive(Clone)]
struct Flight {
    report: Report,
    outcome: watch::Sender<Option<Outcome>>,
}

#[derive(Clone)]
pub(crate) struct Flights<K>(Arc<Mutex<HashMap<K, Flight>>>);

impl<K> Default for Flights<K> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Clone + Eq + Hash + Send + Sync + 'static> Flights<K> {
    /// Waits for the pull of `key`, and starts `work` if none is running. Later callers get the same outcome for at
    /// most `remember`.
    pub(crate) async fn join<F: Future<Output = Outcome> + Send + 'static>(
        &self,
        key: K,
        remember: Duration,
        work: impl FnOnce(Report) -> F,
        progress: impl Fn(String),
    ) -> Outcome {
        let (mut lines, mut outcome) = {
            let mut flights = self.lock();
            let flight = flights.entry(key.clone()).or_insert_with(|| {
                let flight = Flight { report: Report(watch::Sender::default()), outcome: watch::Sender::default() };
                tokio::spawn(self.clone().fly(key, flight.clone(), remember, work(flight.report.clone())));
                flight
            });
            (flight.report.0.subscribe(), flight.outcome.subscribe())
        };
        lines.mark_changed();
        let mut quiet_until = Instant::now();
        loop {
            let next_line = async {
                sleep_until(quiet_until).await;
                lines.changed().await
            };
            tokio::select! {
                biased;
                ended = outcome.wait_for(Option::is_some) => {
                    let stopped = || Err(Cause::Refused("the server is stopping; try again".into()));
                    return ended.ok().and_then(|outcome| outcome.clone()).unwrap_or_else(stopped);
                }
                Ok(()) = next_line => {}
            }
            let line = lines.borrow_and_update().clone();
            if !line.is_empty() {
                progress(line);
                quiet_until = Instant::now() + BETWEEN_LINES;
            }
        }
    }

    async fn fly(self, key: K, flight: Flight, remember: Duration, work: impl Future<Output = Outcome>) {
        let abandoned = async {
            loop {
                flight.outcome.closed().await;
                // Callers join under this lock, so none can join between the count and the removal.
                let mut flights = self.lock();
                if flight.outcome.receiver_count() == 0 {
                    flights.remove(&key);
                    break;
                }
            }
        };
        // The first caller subscribes under the lock that `abandoned` takes, so it is never missed.
        let outcome = tokio::select! {
            outcome = AssertUnwindSafe(work).catch_unwind() => outcome,
            () = abandoned => return,
        };
        let outcome = outcome.unwrap_or_else(|_| Err(Cause::Refused("the pull crashed; report this as a bug".into())));
        let keep = if outcome.is_ok() { remember } else { remember.min(REMEMBER_FAILURE) };
        if keep.is_zero() {
            self.lock().remove(&key);
            flight.outcome.send_replace(Some(outcome));
        } else {
            flight.outcome.send_replace(Some(outcome));
            sleep(keep).await;
            self.lock().remove(&key);
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<K, Flight>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
