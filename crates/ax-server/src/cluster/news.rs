//! Acts on what other servers have done. News only makes things quick: a look at the tables finds the same.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use ax_store::{Filter, Notification};
use futures::TryStreamExt;
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};

use super::{Cluster, Errand, ServerId};
use crate::error::Result;
use crate::resources::{self, Edit};
use crate::server::Server;
use crate::{network, requests, workspaces};

const TICK: Duration = Duration::from_secs(1);
/// Bounds the queries of a busy cluster, where there is always news of work.
const SETTLE: Duration = Duration::from_millis(10);
const SWEEP: Duration = Duration::from_secs(30);
const NEWS_AT_ONCE: usize = 1024;

pub(super) fn start(
    server: &'static Server,
    cluster: &'static Cluster,
    mut news: mpsc::UnboundedReceiver<Notification>,
) {
    let (waiters, members) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
    tokio::spawn(watch_members(cluster, members.clone(), waiters.clone()));
    tokio::spawn(wake_waiters(server, waiters.clone()));
    if !server.is_api_only() {
        tokio::spawn(take_work(server, cluster));
    }
    tokio::spawn(async move {
        let mut batch = Vec::new();
        while news.recv_many(&mut batch, NEWS_AT_ONCE).await > 0 {
            let heard = hear(server, cluster, batch.drain(..).collect(), &members, &waiters).await;
            heard.unwrap_or_else(|error| tracing::error!("cannot follow the other servers: {error}"));
        }
    });
}

async fn hear(
    server: &'static Server,
    cluster: &Cluster,
    news: HashSet<Notification>,
    members: &Notify,
    waiters: &Notify,
) -> Result<()> {
    let (mut changed, mut edited, mut missed) = (Vec::new(), Vec::new(), false);
    for one in news {
        match one {
            Notification::Appended(run) => server.feeds.moved(run),
            Notification::Changed(run) => {
                server.feeds.moved(run);
                changed.push(run);
            }
            Notification::Edited(resource) => edited.push(resource),
            Notification::Work => cluster.work.notify_one(),
            Notification::Servers => members.notify_one(),
            Notification::Collection => cluster.collections.notify_one(),
            Notification::Missed => missed = true,
        }
    }
    if missed {
        server.feeds.missed();
        server.resources.missed();
        waiters.notify_one();
        network::refresh_all(server).await?;
    }
    if !changed.is_empty() && server.feeds.is_watched() {
        for (record, deleted) in cluster.database.changed_runs(&changed).await? {
            // This server may have taken the run since, and told of something later.
            if deleted || server.runs.in_memory(record.id).is_none_or(|run| run.last_seq() <= record.last_seq) {
                server.feeds.notify(record, deleted);
            }
        }
    }
    if !edited.is_empty() {
        let found = cluster.database.edited_resources(&edited).await?.into_iter();
        let edits = found.map(|(resource, deleted)| Edit { resource: resource.into(), deleted }).collect();
        waiters.notify_one();
        resources::publish(server, edits).await?;
    }
    Ok(())
}

/// Looking also ends the leases that have run out.
async fn watch_members(cluster: &'static Cluster, news: Arc<Notify>, waiters: Arc<Notify>) {
    let mut before = HashMap::new();
    loop {
        let now: HashMap<_, _> =
            cluster.members.borrow().iter().map(|member| (member.id, member.worker.name.clone())).collect();
        for (_, name) in before.iter().filter(|(id, _)| !now.contains_key(*id)) {
            tracing::info!("the server {name:?} has left, or its lease has ended");
            cluster.work.notify_one();
            waiters.notify_one();
        }
        for id in now.keys().filter(|id| !before.contains_key(*id) && **id != cluster.database.id()) {
            tokio::spawn(try_address(cluster, *id));
        }
        before = now;
        let _ = timeout(TICK, news.notified()).await;
        if let Err(error) = cluster.look_at_members().await {
            tracing::warn!("cannot list the servers: {error}");
        }
    }
}

/// A wrong address would otherwise show only when a request is passed on.
async fn try_address(cluster: &Cluster, other: ServerId) {
    if let Err(error) = cluster.connect(other, &Errand::own()).await {
        tracing::warn!("{error}; unless it has just stopped, check its --advertise");
    }
}

/// The runs that wait for a resource or a key, and those whose preparation a server has left unfinished.
async fn wake_waiters(server: &'static Server, news: Arc<Notify>) {
    loop {
        let _ = timeout(SWEEP, news.notified()).await;
        if server.draining.is_cancelled() {
            return;
        }
        let woken = tokio::try_join!(workspaces::wake(server, None), requests::resume_with_keys(server));
        if let Err(error) = woken {
            tracing::warn!("cannot look at the runs that wait: {error}");
        }
    }
}

/// All workers go for the same runs, and the database gives each to one.
async fn take_work(server: &'static Server, cluster: &Cluster) {
    while server.takes_runs() {
        server.scheduler.look_again();
        server.timer_set.notify_one();
        let taken = server.records(Filter::Undriven).try_for_each(|record| {
            requests::open(server, &record).kick();
            std::future::ready(Ok(()))
        });
        taken.await.unwrap_or_else(|error| tracing::warn!("cannot look for runs to take: {error}"));
        sleep(SETTLE).await;
        let _ = timeout(TICK, cluster.work.notified()).await;
    }
}
