//! The metrics. Every label's values come from an enum, so no user or agent can add a series.

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};

use ax_core::budget::Spend;
use ax_core::egress::Verdict;
use ax_core::event::ConversationEvent::{ToolFinished, TurnEnded};
use ax_core::event::JobEvent::{Ended, Started};
use ax_core::event::{BatchEvent, ConversationEvent, Entry, Event, JobEvent, Reason, SandboxEvent, TaskEvent};
use ax_core::model::Provider;
use ax_core::summary::Summary;
use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{
    Counter, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, Result,
    TextEncoder,
};

use crate::label;

const SHORT_BUCKETS: &[f64] = &[0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];
const LONG_BUCKETS: &[f64] = &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 300.0, 3600.0];

/// An event's type, which is cheaper to find than its name.
#[derive(PartialEq, Eq, Hash)]
enum Variant {
    Common(Discriminant<Event>),
    Job(Discriminant<JobEvent>),
    Task(Discriminant<TaskEvent>),
    Sandbox(Discriminant<SandboxEvent>),
    Batch(Discriminant<BatchEvent>),
    Conversation(Discriminant<ConversationEvent>),
}

impl Variant {
    fn of(event: &Event) -> Self {
        match event {
            Event::Job(event) => Self::Job(discriminant(event)),
            Event::Task(event) => Self::Task(discriminant(event)),
            Event::Sandbox(event) => Self::Sandbox(discriminant(event)),
            Event::Batch(event) => Self::Batch(discriminant(event)),
            Event::Conversation(event) => Self::Conversation(discriminant(event)),
            event => Self::Common(discriminant(event)),
        }
    }
}

pub struct Metrics {
    pub log_write: Histogram,
    pub log_failures: IntCounter,
    pub log_size: IntGauge,
    pub queue_depth: IntGauge,
    pub active_runs: IntGauge,
    /// By kind, phase and reason.
    pub runs: IntGaugeVec,
    pub disk_free: IntGauge,
    pub notice_failures: IntCounter,
    pub sandbox_start: Histogram,
    pub wake: Histogram,
    pub spans_dropped: IntCounter,
    queue_wait: Histogram,
    events: IntCounterVec,
    /// Caches the counter of each kind of event, so that its name is worked out only once.
    by_variant: Mutex<HashMap<Variant, IntCounter>>,
    ended: IntCounterVec,
    occurrences: IntCounterVec,
    model_calls: IntCounterVec,
    tokens: IntCounterVec,
    cost: Counter,
    tool_calls: IntCounterVec,
    denials: IntCounterVec,
    registry: Registry,
}

fn add<T: Collector + Clone + 'static>(registry: &Registry, metric: Result<T>) -> Result<T> {
    let metric = metric?;
    registry.register(Box::new(metric.clone())).map(|()| metric)
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let registry = Registry::new_custom(Some("ax".into()), None)?;
        let seconds = |name: &str, help: &str, buckets: &[f64]| {
            add(&registry, Histogram::with_opts(HistogramOpts::new(name, help).buckets(buckets.into())))
        };
        let gauge = |name: &str, help: &str| add(&registry, IntGauge::new(name, help));
        let counter = |name: &str, help: &str| add(&registry, IntCounter::new(name, help));
        let counters =
            |name: &str, help: &str, labels: &[&str]| add(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let build = add(&registry, IntGaugeVec::new(Opts::new("build_info", "The version of ax."), &["version"]))?;
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        let metrics = Self {
            log_write: seconds("log_write_seconds", "How long a commit takes to become durable.", SHORT_BUCKETS)?,
            log_failures: counter("log_write_failures_total", "Commits that the store failed.")?,
            log_size: gauge("log_size_bytes", "The size of the log's database.")?,
            queue_depth: gauge("queue_depth", "Tasks that wait for room.")?,
            active_runs: gauge("active_runs", "Runs that this server drives now.")?,
            runs: add(
                &registry,
                IntGaugeVec::new(
                    Opts::new("runs", "The runs in the store, of all servers."),
                    &["kind", "phase", "reason"],
                ),
            )?,
            disk_free: gauge("disk_free_bytes", "The room that is left on this server's disk.")?,
            notice_failures: counter("notification_failures_total", "Notifications that a webhook did not take.")?,
            occurrences: counters(
                "occurrences_ended_total",
                "Occurrences of scheduled Tasks that ended.",
                &["outcome"],
            )?,
            sandbox_start: seconds(
                "sandbox_start_seconds",
                "How long a sandbox takes to start, with its files.",
                LONG_BUCKETS,
            )?,
            wake: seconds("wake_seconds", "How long a request waits for a Task that has no sandbox.", LONG_BUCKETS)?,
            spans_dropped: counter("spans_dropped_total", "Spans that the OTLP collector did not get.")?,
            queue_wait: seconds("queue_wait_seconds", "From a Task's creation to its first start.", LONG_BUCKETS)?,
            events: counters("log_events_total", "Events appended to the log.", &["type"])?,
            by_variant: Mutex::default(),
            ended: counters("runs_ended_total", "Tasks and turns that ended.", &["kind", "reason"])?,
            model_calls: counters("model_calls_total", "Calls of models.", &["provider"])?,
            tokens: counters("tokens_total", "Tokens that models counted.", &["provider", "type"])?,
            cost: add(&registry, Counter::new("cost_usd_total", "The cost of the model calls that had a price."))?,
            tool_calls: counters("tool_calls_total", "Calls of tools and sub-agents that ended.", &["outcome"])?,
            denials: counters("denials_total", "What egress rules, people and budgets refused.", &["by"])?,
            registry,
        };
        // Each series starts at zero, so that Prometheus sees its first increase.
        for provider in Provider::ALL {
            metrics.spend(provider, Spend::default());
        }
        for by in ["egress", "approval", "budget"] {
            metrics.deny(by, 0);
        }
        for outcome in ["completed", "failed"] {
            metrics.occurrences.with_label_values(&[outcome]).reset();
        }
        Ok(metrics)
    }

    /// Returns all metrics in Prometheus's text format.
    pub fn text(&self) -> Result<String> {
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }

    /// Counts an event of the run that `summary` describes.
    pub fn count(&self, summary: &Summary, Entry { event, time, .. }: &Entry) {
        let series = || self.events.with_label_values(&[label(serde_json::to_value(event))]);
        self.by_variant.lock().entry(Variant::of(event)).or_insert_with(series).inc();
        if let (Some(spend), Some(model)) = (Spend::of(event), &summary.status.model) {
            self.spend(model.provider, spend);
        }
        match event {
            Event::Job(Started) if summary.status.attempts == 1 && summary.spec.schedule.is_none() => {
                self.queue_wait.observe(time.duration_since(summary.created).as_secs_f64().max(0.0));
            }
            Event::Job(Ended(outcome)) | Event::Conversation(TurnEnded(outcome)) => {
                let reason = outcome.reason.map_or("Completed".into(), |reason| reason.to_string());
                self.ended.with_label_values(&[summary.kind.name(), &reason]).inc();
            }
            Event::Task(TaskEvent::OccurrenceEnded(outcome)) => {
                self.occurrences.with_label_values(&[outcome.reason.map_or("completed", |_| "failed")]).inc();
            }
            Event::Conversation(ToolFinished { outcome, .. }) => {
                self.tool_calls.with_label_values(&[label(serde_json::to_value(outcome))]).inc();
            }
            Event::Egress { decision, repeats } if decision.verdict == Verdict::Denied => {
                self.deny("egress", (*repeats).max(1));
            }
            // Every run above a sub-agent repeats its question, so a denial is counted only at the top.
            Event::ApprovalDecided { approved: false, .. } if summary.parent.is_none() => self.deny("approval", 1),
            Event::Waiting { reason: Reason::BudgetExceeded, .. } => self.deny("budget", 1),
            _ => {}
        }
    }

    fn spend(&self, provider: Provider, spend: Spend) {
        self.model_calls.with_label_values(&[provider.name()]).inc_by(spend.model_calls);
        self.tokens.with_label_values(&[provider.name(), "input"]).inc_by(spend.usage.prompt_tokens);
        self.tokens.with_label_values(&[provider.name(), "output"]).inc_by(spend.usage.completion_tokens);
        self.cost.inc_by(spend.cost_usd.unwrap_or_default().max(0.0));
    }

    fn deny(&self, by: &str, count: u64) {
        self.denials.with_label_values(&[by]).inc_by(count);
    }
}
