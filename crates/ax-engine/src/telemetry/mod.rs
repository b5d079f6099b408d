//! What operators see of a server: metrics, traces and its own log.

mod events;
mod traces;

use std::sync::Arc;
use std::time::{Duration, Instant};

use ax_config::Config;
use ax_config::home::Home;
use ax_core::event::Entry;
use ax_store::{Record, Store};
use ax_telemetry::Metrics;
use parking_lot::Mutex;

use self::traces::Traces;

pub struct Telemetry {
    pub metrics: Arc<Metrics>,
    traces: Option<Arc<Traces>>,
    /// When the latest commit failed in the store, or None if it succeeded.
    failure: Mutex<Option<Instant>>,
}

impl Telemetry {
    pub(crate) fn start(config: &Config, home: &Home, store: &Arc<dyn Store>) -> anyhow::Result<Self> {
        let metrics = Arc::new(Metrics::new()?);
        let traces =
            config.otlp.as_ref().map(|otlp| Traces::start(otlp, home.confirmed, store.clone(), metrics.clone()));
        Ok(Self { traces: traces.transpose()?, metrics, failure: Mutex::default() })
    }

    pub(crate) fn has_traces(&self) -> bool {
        self.traces.is_some()
    }

    /// When the store failed the latest commit, if it did.
    pub fn failed_at(&self) -> Option<Instant> {
        *self.failure.lock()
    }

    /// Gives the collector a moment to take the last spans.
    pub async fn flush(&self) {
        if let Some(traces) = &self.traces {
            let _ = tokio::time::timeout(Duration::from_secs(2), traces.flush()).await;
        }
    }

    pub fn committed(&self, began: Instant, result: &Result<(), ax_store::Error>) {
        match result {
            Ok(()) => {
                self.metrics.log_write.observe(began.elapsed().as_secs_f64());
                *self.failure.lock() = None;
            }
            Err(ax_store::Error::Storage(_) | ax_store::Error::Full) => {
                self.metrics.log_failures.inc();
                *self.failure.lock() = Some(Instant::now());
            }
            Err(_) => {}
        }
    }

    /// Updates the metrics, the server's log and the traces. `entries` are durable, and end with the last event of
    /// `record`.
    pub(crate) fn appended(&self, record: &Record, entries: &Arc<[Entry]>) {
        // Skip imports, whose events did not happen here. Only in an import do the times within one commit differ.
        if entries.first().zip(entries.last()).is_none_or(|(first, last)| first.time != last.time) {
            return;
        }
        for entry in entries.iter() {
            self.metrics.count(&record.summary, entry);
            events::tell(record, entry);
        }
        if let Some(traces) = &self.traces {
            traces.appended(record, entries);
        }
    }
}
