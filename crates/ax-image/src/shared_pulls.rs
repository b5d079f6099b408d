//! Shares one pull among concurrent callers that want the same image. Each caller gets its progress, and its outcome is
//! kept for a while.

use std::collections::HashMap;
use std::hash::Hash;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use crate::error::{Cause, printable};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(400);

/// How long an outcome is given to later callers.
#[derive(Clone, Copy)]
pub(crate) struct Remember {
    pub(crate) success: Duration,
    pub(crate) failure: Duration,
}

/// Publishes a line that says what a pull is doing now.
#[derive(Clone, Default)]
pub(crate) struct ProgressReporter(watch::Sender<String>);

impl ProgressReporter {
    pub(crate) fn publish(&self, line: &str) {
        self.0.send_replace(printable(line));
    }
}

#[derive(Clone)]
struct SharedPull<T> {
    report: ProgressReporter,
    outcome: watch::Sender<Option<Result<T, Cause>>>,
}

#[derive(Clone)]
pub(crate) struct SharedPulls<K, T>(Arc<Mutex<HashMap<K, SharedPull<T>>>>);

impl<K, T> Default for SharedPulls<K, T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Clone + Eq + Hash + Send + Sync + 'static, T: Clone + Send + Sync + 'static> SharedPulls<K, T> {
    /// Waits for the pull of `key`, and starts `work` if none is running.
    pub(crate) async fn join<F: Future<Output = Result<T, Cause>> + Send + 'static>(
        &self,
        key: K,
        remember: Remember,
        work: impl FnOnce(ProgressReporter) -> F,
        progress: impl Fn(String),
    ) -> Result<T, Cause> {
        let (mut lines, mut outcome) = {
            let mut shared_pulls = self.0.lock();
            let shared_pull = shared_pulls.entry(key.clone()).or_insert_with(|| {
                let shared_pull = SharedPull { report: ProgressReporter::default(), outcome: watch::Sender::default() };
                tokio::spawn(self.clone().drive(key, shared_pull.clone(), remember, work(shared_pull.report.clone())));
                shared_pull
            });
            (shared_pull.report.0.subscribe(), shared_pull.outcome.subscribe())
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
                quiet_until = Instant::now() + PROGRESS_INTERVAL;
            }
        }
    }

    async fn drive(
        self,
        key: K,
        shared_pull: SharedPull<T>,
        remember: Remember,
        work: impl Future<Output = Result<T, Cause>>,
    ) {
        let abandoned = async {
            loop {
                shared_pull.outcome.closed().await;
                // Callers join under this lock, so none can join between the count and the removal.
                let mut shared_pulls = self.0.lock();
                if shared_pull.outcome.receiver_count() == 0 {
                    shared_pulls.remove(&key);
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
        let keep = if outcome.is_ok() { remember.success } else { remember.failure };
        if keep.is_zero() {
            self.0.lock().remove(&key);
            shared_pull.outcome.send_replace(Some(outcome));
        } else {
            shared_pull.outcome.send_replace(Some(outcome));
            sleep(keep).await;
            self.0.lock().remove(&key);
        }
    }
}
