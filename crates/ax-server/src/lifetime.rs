//! A server from its start, through recovery, to its drain.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use ax_config::home::Home;
use ax_config::{Config, Log};
use ax_store::Filter;
use futures::TryStreamExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, timeout};

use crate::cluster::{self, Card, Cluster};
use crate::files::Files;
use crate::keys::Keys;
use crate::listen::Listeners;
use crate::scheduler::Scheduler;
use crate::server::Server;
use crate::{Options, requests, storage, timers};

/// How long a server that was started on demand stays with nothing to do.
const IDLE: Duration = Duration::from_secs(60);
/// How long turns get to finish. The first is within the 30 seconds that Kubernetes allows.
const DRAIN: Duration = Duration::from_secs(25);
const DRAIN_ON_DEMAND: Duration = Duration::from_secs(3);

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
    Options { home, on_demand, address, insecure, membership, .. }: Options,
) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let config = crate::server::load_config(&home)?;
    let gatekeeper = crate::auth::Gatekeeper::open(&home, &config, on_demand)?;
    let card = Card::new(&config, &membership)?;
    let _lock = lock(&home, on_demand).await?;
    let scratch = home.folder.join(storage::SCRATCH);
    Files::discard_scratch(&scratch).with_context(|| format!("cannot clear {}", scratch.display()))?;
    let mut signalled = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    let storage = tokio::select! {
        biased;
        storage = open_storage(&home, &config, on_demand) => storage?,
        () = signalled() => return Ok(()),
    };
    let _log_lock = storage.lock;
    let cluster = match storage.database {
        Some(database) => Some(Cluster::new(database, &config, &membership).await?),
        None => None,
    };
    let address = address.or_else(|| config.address.clone());
    let address = (!on_demand).then_some(address.as_deref().unwrap_or(":8494"));
    let listeners = Listeners::bind(&home, address, &config, insecure).await?;
    let images = ax_image::Images::open(&home.folder.join("images"), ax_sandbox::host_owner())
        .context("cannot open the image cache")?;
    let server: &'static Server = Box::leak(Box::new(Server::from(crate::server::Parts {
        on_demand,
        address: listeners.address(),
        gatekeeper,
        private_paths: home.private_paths(&config).into_iter().filter(|path| path.is_dir()).collect(),
        store: storage.store,
        cluster,
        card,
        gauge: crate::sandbox::Gauge::new(&scratch),
        files: Files::open(&storage.folder, scratch, storage.bucket)?,
        launcher: ax_sandbox::Launcher::with_name(&launcher_name(&home)?),
        images: images.with_open_registries(config.sandbox.open_registries.clone()),
        models: Default::default(),
        cards: Default::default(),
        census: Default::default(),
        telemetry: crate::telemetry::Telemetry::new(&config, &home)?,
        keys: Keys::from_environment(home.confirmed),
        identities: crate::identity::Identities::new(&storage.keys),
        families: Default::default(),
        quota_locks: Default::default(),
        reservations: Default::default(),
        networks: Default::default(),
        resources: crate::resources::Resources::new(&storage.keys),
        steps: Default::default(),
        runs: Default::default(),
        feeds: Default::default(),
        scheduler: Scheduler::new(&config),
        timer_set: Default::default(),
        drivers: Default::default(),
        draining: Default::default(),
        stopping: Default::default(),
        config: Arc::new(config).into(),
        home,
    })));
    if let Some(old) = storage.legacy {
        storage::copy_legacy(server, old).await?;
    }
    if let Some(cluster) = &server.cluster {
        cluster.join(server, &instance(&server.home)?).await?;
    }
    recover(server).await?;
    let connections = listeners.serve(server)?;
    if on_demand {
        // Holding the caller's folder would keep its file system busy. The caller may be gone, and is not needed.
        std::env::set_current_dir("/")?;
        let _ = writeln!(std::io::stdout(), "ready");
    }

    tokio::select! {
        () = signalled() => {}
        () = server.draining.cancelled() => {}
        () = idle(server, &connections), if on_demand && server.config().log != Log::Memory => {}
    }
    tracing::info!("draining");
    server.draining.cancel();
    tokio::select! {
        () = signalled() => {}
        _ = timeout(if on_demand { DRAIN_ON_DEMAND } else { DRAIN }, drained(server)) => {}
    }
    let _ = std::fs::remove_file(server.home.socket());
    server.stopping.cancel();
    server.drivers.close();
    connections.close();
    let _ = tokio::join!(timeout(DRAIN, server.drivers.wait()), timeout(Duration::from_secs(1), connections.wait()));
    server.telemetry.flush(server).await;
    server.files.close(server).await;
    if let Some(cluster) = &server.cluster {
        // A sandbox may still be there, so the lease is left to run out.
        if !server.drivers.is_empty() {
            return Ok(());
        }
        cluster.lease.stop_renewing();
    }
    Ok(server.store.close().await?)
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

/// The same for a server and for the next that holds its lock, which shows that the first is dead.
pub(crate) fn instance(home: &Home) -> std::io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")? + &launcher_name(home)?)
}

/// A server that is started on demand waits for one that is leaving.
pub(crate) async fn lock(home: &Home, on_demand: bool) -> anyhow::Result<File> {
    let path = home.server_lock();
    let file = File::create(&path).with_context(|| format!("cannot create {}", path.display()))?;
    let patience = Instant::now() + if on_demand { 2 * DRAIN } else { Duration::from_secs(1) };
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) if Instant::now() < patience => sleep(Duration::from_millis(10)).await,
            Err(TryLockError::WouldBlock) => {
                bail!("another server is using {}; stop it with `ax daemon stop`", home.folder.display())
            }
            Err(TryLockError::Error(error)) => {
                return Err(error).with_context(|| format!("cannot lock {}", path.display()));
            }
        }
    }
}

/// Containers that share a cgroup hierarchy may each have a folder at the same path, but not the same folder.
fn launcher_name(home: &Home) -> std::io::Result<String> {
    use std::os::unix::fs::MetadataExt;
    let folder = home.folder.metadata()?;
    Ok(format!("{} {} {}", folder.dev(), folder.ino(), home.folder.display()))
}

/// Takes up the runs that were at work. Those that wait are not read.
async fn recover(server: &'static Server) -> anyhow::Result<()> {
    let mut unfinished = server.records(Filter::Undriven);
    while server.takes_runs()
        && let Some(record) = unfinished.try_next().await?
    {
        server.runs.open(server, record.id, &record.name).kick();
    }
    requests::resume_with_keys(server).await?;
    // A crash may have come between an apply and the waking of those who waited for it.
    tokio::spawn(async {
        if let Err(error) = crate::workspaces::wake(server, None).await {
            tracing::error!("cannot look at the Tasks that wait for a Workspace or Gateway: {error}");
        }
    });
    if !server.is_api_only() {
        tokio::spawn(server.scheduler.admit_forever(server));
        tokio::spawn(timers::wake_forever(server));
    }
    tokio::spawn(server.gauge.measure_forever());
    tokio::spawn(server.census.forget_when_unused());
    server.telemetry.start(server);
    tokio::task::spawn_blocking(|| server.launcher.sweep().inspect_err(|error| tracing::warn!("{error}")));
    tokio::spawn(server.files.collect_forever(server));
    tokio::spawn(crate::retention::sweep_forever(server));
    Ok(())
}

async fn idle(server: &'static Server, connections: &tokio_util::task::TaskTracker) {
    loop {
        let seen = server.feeds.commits();
        sleep(IDLE).await;
        let no_deadline = server.store.list(Filter::Timers, None, 1).await.is_ok_and(|timers| timers.is_empty());
        if no_deadline && server.drivers.is_empty() && connections.is_empty() && server.feeds.commits() == seen {
            return;
        }
    }
}

async fn drained(server: &'static Server) {
    while server.store.list(Filter::Driven, None, 1).await.is_ok_and(|runs| !runs.is_empty()) {
        sleep(Duration::from_millis(20)).await;
    }
}
