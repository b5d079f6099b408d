//! Turns events into spans and sends those, without ever holding a run back.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ax_config::Otlp;
use ax_core::event::Entry;
use ax_core::id::{RunId, Seq};
use ax_core::summary::Need;
use ax_store::{Record, Store};
use ax_telemetry::{Collector, Delivery, Metrics, Span, Tracer};
use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use crate::error::Result;
use crate::paging;

const COMMITS_BACKLOG: usize = 4096;
const BACKLOG_BYTES: usize = 32 << 20;
const BATCH_BYTES: usize = 1 << 20;
const INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

enum Work {
    Fold(Record, Arc<[Entry]>),
    /// Answered once all that came before it is folded.
    Flush(oneshot::Sender<()>),
}

pub(super) struct Traces {
    collector: Collector,
    with_content: bool,
    work: mpsc::Sender<Work>,
    store: Arc<dyn Store>,
    metrics: Arc<Metrics>,
    /// The spans that the collector does not have yet, and their size.
    backlog: Mutex<(Vec<Span>, usize)>,
    sending: tokio::sync::Mutex<()>,
}

impl Traces {
    pub(super) fn start(
        config: &Otlp,
        confirmed: bool,
        store: Arc<dyn Store>,
        metrics: Arc<Metrics>,
    ) -> anyhow::Result<Arc<Self>> {
        let (work, receiver) = mpsc::channel(COMMITS_BACKLOG);
        let traces = Arc::new(Self {
            collector: Collector::new(config, confirmed, ax_agents::web::builder())?,
            with_content: config.capture_content,
            work,
            store,
            metrics,
            backlog: Mutex::default(),
            sending: Default::default(),
        });
        tokio::spawn(traces.clone().fold_forever(receiver));
        tokio::spawn(traces.clone().send_forever());
        Ok(traces)
    }

    /// Queues events for tracing. If the queue is full, they are read from the store with the run's next events.
    pub(super) fn appended(&self, record: &Record, entries: &Arc<[Entry]>) {
        let _ = self.work.try_send(Work::Fold(record.clone(), entries.clone()));
    }

    pub(super) async fn flush(&self) {
        let (done, folded) = oneshot::channel();
        if self.work.send(Work::Flush(done)).await.is_ok() && folded.await.is_ok() {
            let _ = self.send().await;
        }
    }

    async fn fold_forever(self: Arc<Self>, mut work: mpsc::Receiver<Work>) {
        // Only active runs keep a tracer. A waiting run's tracer is rebuilt from its log when it resumes.
        let mut tracers = HashMap::<RunId, Tracer>::new();
        while let Some(next) = work.recv().await {
            match next {
                Work::Flush(done) => _ = done.send(()),
                Work::Fold(record, entries) => {
                    let known = tracers.remove(&record.id);
                    let tracer = self.fold(known, &record, &entries).await.ok();
                    let is_deleted = record.summary.status.phase == ax_core::summary::Phase::Terminating;
                    let at_work = record.summary.need == Need::Driver && !is_deleted;
                    tracers.extend(tracer.filter(|_| at_work).map(|tracer| (record.id, tracer)));
                }
            }
        }
    }

    async fn fold(&self, known: Option<Tracer>, record: &Record, entries: &[Entry]) -> Result<Tracer> {
        let is_known = known.is_some();
        let mut tracer = known.unwrap_or_else(|| Tracer::new(record.id, record.name.clone(), self.with_content));
        let before = Seq(record.last_seq.0 - entries.len() as u64);
        let mut missed = paging::entries(&self.store, record.id, tracer.seq(), before);
        while let Some(entry) = missed.try_next().await? {
            // If the tracer is being rebuilt, these spans were sent earlier.
            self.keep(Some(tracer.apply(&entry)).filter(|_| is_known).unwrap_or_default());
        }
        entries.iter().for_each(|entry| self.keep(tracer.apply(entry)));
        Ok(tracer)
    }

    fn keep(&self, spans: Vec<Span>) {
        for span in spans {
            let (backlog, bytes) = &mut *self.backlog.lock();
            if *bytes > BACKLOG_BYTES {
                self.metrics.spans_dropped.inc();
            } else {
                *bytes += span.size();
                backlog.push(span);
            }
        }
    }

    async fn send_forever(self: Arc<Self>) {
        let mut pause = INTERVAL;
        loop {
            sleep(pause).await;
            pause = match self.send().await {
                Ok(()) => INTERVAL,
                Err(error) => {
                    if pause == INTERVAL {
                        tracing::warn!("cannot send traces, and will try again: {error:#}");
                    }
                    LONGEST_PAUSE.min(pause * 2)
                }
            };
        }
    }

    /// A batch leaves the backlog only once the collector has taken it, or refused it for good.
    async fn send(&self) -> anyhow::Result<()> {
        let _only_sender = self.sending.lock().await;
        loop {
            let mut size = 0;
            let fits = |span: &&Span| {
                let has_room = size < BATCH_BYTES;
                size += if has_room { span.size() } else { 0 };
                has_room
            };
            let batch: Vec<Span> = self.backlog.lock().0.iter().take_while(fits).cloned().collect();
            if batch.is_empty() {
                return Ok(());
            }
            if let Delivery::Rejected(count, why) = self.collector.send(&batch).await? {
                tracing::warn!("the OTLP collector refused {count} spans: {why}");
                self.metrics.spans_dropped.inc_by(count);
            }
            let (backlog, bytes) = &mut *self.backlog.lock();
            backlog.drain(..batch.len());
            *bytes -= size;
        }
    }
}
