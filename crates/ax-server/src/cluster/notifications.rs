//! Reacts to what other servers have done. Notifications only make this faster: polling the tables finds the same.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use ax_engine::apply::Applier;
use ax_engine::caller::Caller;
use ax_engine::collection::Collector;
use ax_engine::error::Result;
use ax_engine::resources::Edit;
use ax_engine::run::Runs;
use ax_store::{Filter, Notification};
use futures::TryStreamExt;
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};

use super::{Cluster, ForwardedCaller, ServerId};

const TICK: Duration = Duration::from_secs(1);
/// Bounds the queries of a busy cluster, where there is always a notification of work.
const SETTLE: Duration = Duration::from_millis(10);
const SWEEP: Duration = Duration::from_secs(30);
const AT_ONCE: usize = 1024;

/// The parts of the engine that need to hear of other servers.
pub(crate) struct Subscribers {
    pub(crate) runs: Arc<Runs>,
    pub(crate) applier: Arc<Applier>,
    pub(crate) collector: Arc<Collector>,
}

struct Listener {
    cluster: Arc<Cluster>,
    engine: Subscribers,
    /// A server may have joined or left.
    members: Notify,
    /// A run that waits may be able to go on.
    waiters: Notify,
    /// A run may be free to claim.
    work: Notify,
}

impl Cluster {
    pub(crate) fn act_on(
        self: &Arc<Self>,
        mut notifications: mpsc::UnboundedReceiver<Notification>,
        engine: Subscribers,
    ) {
        let (members, waiters, work) = Default::default();
        let listener = Arc::new(Listener { cluster: self.clone(), engine, members, waiters, work });
        tokio::spawn(listener.clone().watch_members());
        tokio::spawn(listener.clone().wake_waiters());
        tokio::spawn(listener.clone().take_work());
        tokio::spawn(async move {
            let mut batch = Vec::new();
            while notifications.recv_many(&mut batch, AT_ONCE).await > 0 {
                if let Err(error) = listener.hear(batch.drain(..).collect()).await {
                    tracing::error!("cannot follow the other servers: {error}");
                    listener.after_missed();
                }
            }
        });
    }

    /// Warns of a wrong address, which would otherwise show only when a request is passed on.
    async fn try_address(self: Arc<Self>, other: ServerId) {
        if let Err(error) = self.connect(other, &ForwardedCaller::new(Caller::Owner)).await {
            tracing::warn!("{error}; unless it has just stopped, check its --advertise");
        }
    }
}

impl Listener {
    async fn hear(&self, notifications: HashSet<Notification>) -> Result<()> {
        let (Subscribers { runs, applier, collector }, database) = (&self.engine, &self.cluster.database);
        let (mut changed, mut edited) = (Vec::new(), Vec::new());
        for notification in notifications {
            match notification {
                Notification::Appended(run) => runs.feeds.moved(run),
                Notification::Changed(run) => {
                    runs.feeds.moved(run);
                    changed.push(run);
                }
                Notification::Edited(resource) => edited.push(resource),
                Notification::Work => self.work.notify_one(),
                Notification::Servers => self.members.notify_one(),
                Notification::Collection => collector.changed_elsewhere.notify_one(),
                Notification::Missed => self.after_missed(),
            }
        }

        if !changed.is_empty() && runs.feeds.is_watched() {
            for (record, deleted) in database.changed_runs(&changed).await? {
                // This server may have claimed the run since, and already announced a later state.
                if deleted || runs.in_memory(record.id).is_none_or(|run| run.last_seq() <= record.last_seq) {
                    runs.feeds.notify(record, deleted);
                }
            }
        }
        if !edited.is_empty() {
            let found = database.edited_resources(&edited).await?.into_iter();
            let edits = found.map(|(resource, deleted)| Edit { resource: resource.into(), deleted }).collect();
            self.waiters.notify_one();
            applier.publish(edits).await;
        }
        Ok(())
    }

    fn after_missed(&self) {
        self.engine.runs.feeds.missed();
        self.engine.applier.after_missed_edits();
    }

    /// Reading the list of servers also ends the leases that have run out.
    async fn watch_members(self: Arc<Self>) {
        let (cluster, mut before) = (&self.cluster, HashMap::new());
        loop {
            let now: HashMap<_, _> =
                cluster.members.borrow().iter().map(|member| (member.id, member.worker.name.clone())).collect();
            for (_, name) in before.iter().filter(|(id, _)| !now.contains_key(*id)) {
                tracing::info!("the server {name:?} has left, or its lease has ended");
                self.work.notify_one();
                self.waiters.notify_one();
            }
            for id in now.keys().filter(|id| !before.contains_key(*id) && **id != cluster.database.id()) {
                tokio::spawn(cluster.clone().try_address(*id));
            }
            before = now;
            let _ = timeout(TICK, self.members.notified()).await;
            if let Err(error) = cluster.read_members().await {
                tracing::warn!("cannot list the servers: {error}");
            }
        }
    }

    async fn wake_waiters(self: Arc<Self>) {
        loop {
            let _ = timeout(SWEEP, self.waiters.notified()).await;
            if self.cluster.node.draining.is_cancelled() {
                return;
            }
            if let Err(error) = self.engine.applier.wake_all().await {
                tracing::warn!("cannot look at the runs that wait: {error}");
            }
        }
    }

    /// Kicks the runs that have no driver. All workers try the same runs, and the database gives each run to one of
    /// them.
    async fn take_work(self: Arc<Self>) {
        let runs = &self.engine.runs;
        while runs.node.wait_to_take_runs().await {
            self.cluster.capacity.note_queued();
            runs.timer_set.notify_one();
            let taken = runs.records(Filter::Undriven).try_for_each(|record| {
                runs.open(&record).kick();
                std::future::ready(Ok(()))
            });
            taken.await.unwrap_or_else(|error| tracing::warn!("cannot look for runs to take: {error}"));
            sleep(SETTLE).await;
            let _ = timeout(TICK, self.work.notified()).await;
        }
    }
}
