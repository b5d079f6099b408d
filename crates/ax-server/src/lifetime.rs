//! A server from its start, through recovery, to its drain.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use ax_config::home::Home;
use ax_config::{Config, Log};
use ax_store::Filter;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::auth::{Gatekeeper, Guard, Policy};
use crate::cluster::routing::Routing;
use crate::cluster::{self, Cluster, Membership, Subscribers};
use crate::listen::Listeners;
use crate::logs::Logging;
use crate::{api, folder_lock, storage};
use ax_engine::capacity::Capacity;
use ax_engine::placement::{Alone, Placement};
use ax_engine::run::Runs;
use ax_engine::settings::{Settings, load_config};
use ax_engine::{Engine, Foundation};
use ax_host::FileStore;
use ax_host::backend::Linux;

/// How long a server that was started on demand stays with nothing to do.
const IDLE: Duration = Duration::from_secs(60);
/// Counted from the start of a drain: until when turns may finish, and until when their last tool calls may.
const TURNS: [Duration; 2] = [Duration::from_secs(25), Duration::from_secs(55)];
/// Somebody is waiting for `ax daemon stop`.
const TURNS_ON_DEMAND: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(10)];
/// The longest drain, with its checkpoints and last snapshots. The chart's grace period and systemd's are longer.
const DRAIN: Duration = Duration::from_secs(80);

pub struct Options {
    pub home: Home,
    /// A command started this server: it opens no port, and leaves when there is nothing to do.
    pub on_demand: bool,
    /// systemd has started this server. It opens a port only if ax.yaml names one.
    pub is_service: bool,
    /// Takes the place of `server.address`.
    pub address: Option<String>,
    pub logging: Logging,
    /// Allows an address beyond loopback without authentication or TLS.
    pub insecure: bool,
    pub membership: Membership,
}

pub(crate) fn prepare_process(on_demand: bool) -> anyhow::Result<()> {
    if on_demand {
        ax_sandbox::close_inherited();
        rustix::process::setsid().context("cannot leave the terminal's session")?;
    }
    ax_sandbox::gain_file_access();
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .context("cannot raise the limit on open files")?;
    Ok(())
}

pub(crate) async fn live(
    Options { home, on_demand, is_service, address, insecure, membership, .. }: Options,
) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    cluster::stop_signals::watch()?;
    let config = load_config(&home)?;
    let policy = Policy::at_start(&home, &config, on_demand)?;
    let (node, capacity) = (Arc::new(membership.node(&config)?), Arc::new(Capacity::new(&config)));
    ax_engine::free_space::make_room_to_start(&home.folder);
    // A server that is started on demand waits for one that is leaving.
    let _lock =
        folder_lock::lock(&home, if on_demand { DRAIN + Duration::from_secs(10) } else { Duration::from_secs(1) })
            .await?;
    let scratch = home.folder.join(storage::SCRATCH);
    FileStore::discard_scratch(&scratch).with_context(|| format!("cannot clear {}", scratch.display()))?;
    let mut signalled = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    let storage = tokio::select! {
        biased;
        storage = open_storage(&home, &config, on_demand) => storage?,
        () = signalled() => return Ok(()),
    };
    let _log_lock = storage.lock;
    let cluster = match storage.database {
        Some(database) => Some(Arc::new(
            Cluster::new(database, storage.keyring, node.clone(), capacity.clone(), &config, &membership, on_demand)
                .await?,
        )),
        None => None,
    };
    let address = address.or_else(|| config.address.clone());
    let address = address.as_deref().or((!is_service).then_some(":8494")).filter(|_| !on_demand);
    let listeners = Listeners::bind(&home, address, &config, insecure).await?;
    let images = ax_image::Images::open(&home.folder.join("images")).context("cannot open the image cache")?;
    let leaves_when_idle = on_demand && config.log != Log::Memory;
    let (engine, sandboxes) = Engine::start(Foundation {
        images: images.with_registries(config.sandbox.open_registries.clone(), config.sandbox.registry_mirrors.clone()),
        backend: Linux::new(&folder_lock::folder_name(&home)?),
        settings: Arc::new(Settings::new(home, config, on_demand, listeners.address())),
        node: node.clone(),
        capacity,
        placement: cluster.clone().map_or(Arc::new(Alone) as Arc<dyn Placement>, |cluster| cluster),
        store: storage.store,
        folder: storage.folder,
        bucket: storage.bucket,
        scratch,
    })?;
    if let Some((cluster, section)) = cluster.as_ref().zip(engine.settings.config().cluster.as_ref()) {
        cluster.keep_keys(section.key_file.clone(), engine.resources.clone(), engine.identities.clone())?;
    }
    if let Some(old) = storage.legacy {
        storage::copy_legacy(&engine.transfers, old).await?;
    }
    let Engine { settings, runs, identities, .. } = &engine;
    let guard =
        Guard { gatekeeper: Arc::new(Gatekeeper::new(policy, settings.clone())), identities: identities.clone() };
    let routing = cluster.clone().filter(|cluster| cluster.has_peers());
    let routing = routing.map(|cluster| Routing { cluster, runs: runs.clone(), identities: identities.clone() });
    let routers = api::routers(&engine, &guard, routing).await?;
    tokio::spawn(api::answer_sandboxes(sandboxes, runs.clone(), routers.sandboxes));
    // Nobody probes a server that a command started, and that command should not wait for a trial.
    if !on_demand {
        engine.sandbox_trial.clone().begin().await;
    }
    recover(&engine, cluster.as_ref(), &routers.clients).await?;
    let connections = listeners.serve(&guard, routers.clients, settings, &node);

    if on_demand {
        // Holding the caller's folder would keep its file system busy. The caller may be gone, and is not needed.
        std::env::set_current_dir("/")?;
        let _ = writeln!(std::io::stdout(), "ready");
    }

    tokio::select! {
        () = signalled() => {}
        () = node.draining.cancelled() => {}
        () = idle(runs, &connections), if leaves_when_idle => {}
    }
    tracing::info!("draining");
    node.draining.cancel();
    let (start, [for_turns, for_tools]) = (Instant::now(), if on_demand { TURNS_ON_DEMAND } else { TURNS });
    node.drivers.close();
    let winding_down = async {
        if timeout(for_turns, drained(runs)).await.is_err() {
            node.handing_on.cancel();
            let _ = timeout_at(start + for_tools, node.drivers.wait()).await;
        }
    };
    tokio::select! {
        () = signalled() => {}
        () = winding_down => {}
    }
    node.handing_on.cancel();
    let _ = std::fs::remove_file(settings.home.socket());
    node.stopping.cancel();
    connections.close();
    let _ = tokio::join!(
        timeout_at(start + DRAIN, node.drivers.wait()),
        timeout(Duration::from_secs(1), connections.wait())
    );
    engine.close().await;
    if let Some(cluster) = cluster {
        // A sandbox may still be running, so the lease is left to expire.
        if !node.drivers.is_empty() {
            return Ok(());
        }
        cluster.lease.stop_renewing();
    }
    Ok(runs.store.close().await?)
}

/// A server that has lost its lease waits for the database or the bucket to come back.
async fn open_storage(home: &Home, config: &Config, on_demand: bool) -> anyhow::Result<storage::Storage> {
    loop {
        match storage::open(home, config, on_demand).await {
            Err(error) if cluster::is_rejoining() => tracing::warn!("{error:#}; trying again"),
            opened => return opened.inspect(|_| cluster::reap_orphans()),
        }
        sleep(Duration::from_secs(1)).await;
    }
}

/// Joins the other servers, if there are any, and takes up the runs that were at work.
async fn recover(engine: &Engine, cluster: Option<&Arc<Cluster>>, router: &axum::Router) -> anyhow::Result<()> {
    let Some(cluster) = cluster else { return Ok(engine.recover().await?) };
    let notifications = cluster.join(&folder_lock::instance(&engine.settings.home)?).await?;
    engine.recover().await?;
    let (runs, applier, collector) = (engine.runs.clone(), engine.applier.clone(), engine.collector.clone());
    cluster.act_on(notifications, Subscribers { runs, applier, collector });
    cluster.serve_peers(router.clone());
    Ok(())
}

async fn idle(runs: &Runs, connections: &tokio_util::task::TaskTracker) {
    loop {
        let seen = runs.feeds.commits();
        sleep(IDLE).await;
        let no_deadline = runs.store.list(Filter::Timers, None, 1).await.is_ok_and(|timers| timers.is_empty());
        let has_told_all = runs.store.notices(1).await.is_ok_and(|notices| notices.is_empty());
        if no_deadline
            && has_told_all
            && runs.node.drivers.is_empty()
            && connections.is_empty()
            && runs.feeds.commits() == seen
        {
            return;
        }
    }
}

async fn drained(runs: &Runs) {
    while runs.store.list(Filter::Driven, None, 1).await.is_ok_and(|runs| !runs.is_empty()) {
        sleep(Duration::from_millis(20)).await;
    }
}
