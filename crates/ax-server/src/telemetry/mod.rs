//! What operators see of a server: metrics, traces, its own log and its readiness.

pub(crate) mod logs;
mod probes;
mod traces;

use std::sync::Arc;
use std::time::{Duration, Instant};

use ax_config::Config;
use ax_config::home::Home;
use ax_core::event::Entry;
use ax_core::trace::Context;
use ax_store::Record;
use ax_telemetry::Metrics;
use parking_lot::Mutex;
pub(crate) use probes::{metrics, readiness};

use self::traces::Traces;
use crate::run::{Log, Run};
use crate::server::Server;

pub(crate) struct Telemetry {
    pub(crate) metrics: Metrics,
    traces: Option<Traces>,
    /// Set while the latest commit is one that the store failed.
    failure: Mutex<Option<Instant>>,
}

impl Run {
    /// What an agent is told, so that its own spans join the run's trace.
    pub(crate) fn traceparent(&self, log: &Log) -> Option<String> {
        self.server.telemetry.traces.as_ref().map(|_| Context::of(self.id, log).to_string())
    }
}

impl Telemetry {
    pub(crate) fn new(config: &Config, home: &Home) -> anyhow::Result<Self> {
        let traces = config.otlp.as_ref().map(|otlp| Traces::new(otlp, home.confirmed)).transpose()?;
        Ok(Self { metrics: Metrics::new()?, traces, failure: Mutex::default() })
    }

    pub(crate) fn start(&'static self, server: &'static Server) {
        if let Some(traces) = &self.traces {
            traces.start(server);
        }
    }

    /// Gives the collector a moment to take the last spans.
    pub(crate) async fn flush(&self, server: &Server) {
        if let Some(traces) = &self.traces {
            let _ = tokio::time::timeout(Duration::from_secs(2), traces.flush(server)).await;
        }
    }

    pub(crate) fn committed(&self, began: Instant, result: &Result<(), ax_store::Error>) {
        match result {
            Ok(()) => {
                self.metrics.log_write.observe(began.elapsed().as_secs_f64());
                *self.failure.lock() = None;
            }
            Err(ax_store::Error::Storage(_)) => {
                self.metrics.log_failures.inc();
                *self.failure.lock() = Some(Instant::now());
            }
            Err(_) => {}
        }
    }

    /// `entries` are durable, and end with the last event of `record`.
    pub(crate) fn appended(&self, record: &Record, entries: &Arc<[Entry]>) {
        // The events of a commit share their time, but for those of an import, which did not happen here.
        if entries.first().zip(entries.last()).is_none_or(|(first, last)| first.time != last.time) {
            return;
        }
        for entry in entries.iter() {
            self.metrics.count(&record.summary, entry);
            logs::tell(record, entry);
        }
        if let Some(traces) = &self.traces {
            traces.appended(record, entries);
        }
    }
}
