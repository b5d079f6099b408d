//! Gives runs their hosts. Every sandbox of a server starts here, and only with a permit from the scheduler.

mod plan;

use std::sync::Arc;
use std::time::{Duration, Instant};

use ax_core::event::{Outcome, Reason};
use ax_core::id::RunId;
use ax_core::state::State;
use ax_host::{Launcher, Provision};
use tokio::net::TcpListener;
use tokio::sync::{OwnedMutexGuard, mpsc};
use tokio_util::sync::CancellationToken;

pub(crate) use self::plan::{Plan, provision_event, start_folder, volumes, working_folder};
use crate::admission::{Purpose, Scheduler};
use crate::capacity::Permit;
use crate::error::{Error, Result};
use crate::images::Catalog;
use crate::network::Networks;
use crate::run::{DeltaKind, Run, RunHost, Working, keep_saving};
use crate::settings::Settings;

/// Where a sandbox finds its metadata endpoint. It is not on AX's port 80, which is left to the command or to the
/// image's own runner.
pub(crate) const METADATA_ADDRESS: &str = "127.0.0.1:8493";
const METADATA_PORT: u16 = 8493;
const DEFAULT_SNAPSHOT_INTERVAL: Duration = Duration::from_secs(30);
/// How long a client's request waits for a sandbox.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// The metadata endpoint of one sandbox, for the server to answer. The socket lies in the sandbox's own network
/// namespace, so a connection proves which run is asking.
pub struct MetadataSocket {
    pub run: RunId,
    pub listener: TcpListener,
    /// The socket and its connections are to be closed once this is cancelled.
    pub closed: CancellationToken,
}

pub struct Hosts {
    launcher: Arc<Launcher>,
    pub(crate) images: Arc<Catalog>,
    scheduler: Arc<Scheduler>,
    networks: Arc<Networks>,
    settings: Arc<Settings>,
    metadata: mpsc::UnboundedSender<MetadataSocket>,
}

/// A conversation's host, with the lock for changing its files.
pub(crate) struct Workspace {
    pub(crate) host: Arc<RunHost>,
    _working: Working,
    _lock: OwnedMutexGuard<()>,
}

impl Hosts {
    pub(crate) fn new(
        launcher: Arc<Launcher>,
        images: Arc<Catalog>,
        scheduler: Arc<Scheduler>,
        networks: Arc<Networks>,
        settings: Arc<Settings>,
        metadata: mpsc::UnboundedSender<MetadataSocket>,
    ) -> Self {
        Self { launcher, images, scheduler, networks, settings, metadata }
    }

    /// The disk limit of a run's hosts, in bytes.
    pub(crate) fn disk_limit(&self, state: &State) -> u64 {
        self.disk_limit_for(state.summary.resources())
    }

    pub(crate) fn disk_limit_for(&self, resources: &ax_core::spec::Resources) -> u64 {
        self.launcher.disk_limit(&self.settings.config(), resources.limits.disk.as_ref())
    }

    /// Resolves a host's runtime, limits and image, and pulls the image if needed.
    pub(crate) async fn provision(&self, run: &Run, plan: &Plan) -> Result<Provision, Outcome> {
        let tell = |line: String| run.show(DeltaKind::Progress, line.as_bytes());
        let failed = |error: Error| error.into_outcome(Reason::ImagePullFailed);
        let image = async { self.images.for_host(&plan.host, tell).await.map_err(failed) };
        self.launcher.provision(&plan.host, &self.settings.config(), self.settings.home.confirmed, image, tell).await
    }

    pub(crate) async fn start(
        &self,
        run: &Arc<Run>,
        plan: Plan,
        provision: Provision,
        permit: Permit,
    ) -> Result<Arc<RunHost>, Outcome> {
        let began = Instant::now();
        let host =
            self.build(run, plan, provision, permit).await.inspect_err(|_| run.runs.node.sandbox_failed.notify_one());
        // The kernel's and the runtimes' errors do not all say that the disk is full.
        let host = host
            .map_err(|error| run.runs.free_space.check().err().unwrap_or(error).into_outcome(Reason::SandboxFailed))?;
        run.runs.telemetry.metrics.sandbox_start.observe(began.elapsed().as_secs_f64());
        Ok(Arc::new(host))
    }

    async fn build(&self, run: &Arc<Run>, plan: Plan, provision: Provision, permit: Permit) -> Result<RunHost> {
        let (Plan { host, grant, is_own }, config) = (plan, self.settings.config());
        let outside = if grant.is_some() { Some(self.networks.outside().await?) } else { None };
        let mut host = self.launcher.start(host, provision, &config, outside.as_deref()).await?;
        let mut listeners = Vec::new();
        if let Some(grant) = grant {
            listeners = self.networks.listener_ports(&run.name.atespace, &grant).await?;
            host.start_gateway(self.networks.for_host(run, grant).await?)?;
        }
        let mut companions = None;
        if is_own {
            let (listener, closed) = (host.listen(METADATA_PORT).await?, CancellationToken::new());
            let interval = config.sandbox.snapshot_interval.unwrap_or(DEFAULT_SNAPSHOT_INTERVAL);
            companions = Some((closed.clone().drop_guard(), keep_saving(run, interval)));
            self.metadata.send(MetadataSocket { run: run.id, listener, closed }).map_err(|_| Error::Stopping)?;
            host.provide_variable("AX_METADATA_URL", format!("http://{METADATA_ADDRESS}"));
        }
        let host = Arc::new(host);
        run.runs.placement.fence(&host).await?;
        Ok(RunHost::new(host, permit, listeners, companions))
    }

    /// Waits for capacity for a host that is not a Task's own. Without `patience`, there is no time limit.
    async fn admit(&self, run: &Run, plan: &Plan, purpose: Purpose, patience: Option<Duration>) -> Result<Permit> {
        if run.runs.node.is_api_only() {
            let why = "it needs a worker, and none takes runs; see `ax get workers`";
            return Err(Error::Failed(Outcome::failed(Reason::SandboxFailed, why)));
        }
        let admitting = self.scheduler.admit(run, &plan.host.profile.resources, purpose);
        let admitting = tokio::time::timeout(patience.unwrap_or(Duration::MAX), admitting);
        run.runs.node.stopping.run_until_cancelled(admitting).await.ok_or(Error::Stopping)?.unwrap_or_else(|_| {
            let (name, seconds) = (&run.name, patience.unwrap_or_default().as_secs());
            Err(Error::Exhausted(format!(
                "{name}: there was no room for a sandbox within {seconds}s, on the server or under a quota; try again once other runs have ended"
            )))
        })
    }

    /// Starts a host that is not the run's own. The caller discards it.
    pub(crate) async fn start_beside(&self, run: &Arc<Run>, plan: Plan, purpose: Purpose) -> Result<Arc<RunHost>> {
        let permit = self.admit(run, &plan, purpose, (purpose == Purpose::Look).then_some(PATIENCE)).await?;
        let provision = self.provision(run, &plan).await.map_err(Error::not_started)?;
        self.start(run, plan, provision, permit).await.map_err(Error::not_started)
    }

    /// Locks a conversation's files, and starts its host from the latest of them if it has none. It waits for room with
    /// no lock held, so that a cancel or a deletion does not wait too.
    pub(crate) async fn lock_workspace(&self, run: &Arc<Run>, patience: Option<Duration>) -> Result<Workspace> {
        let mut permit = None;
        loop {
            let lock = run.workspace.clone().lock_owned().await;
            if let Some(host) = run.host() {
                if host.process_count().await.is_ok() {
                    return Ok(Workspace { _working: host.work(), host, _lock: lock });
                }
                run.discard_host().await;
            }
            let plan = Plan::of(&run.name, &*run.lock().await?);
            let Some(permit) = permit.take() else {
                drop(lock);
                permit = Some(self.admit(run, &plan, Purpose::Work, patience).await?);
                continue;
            };
            let provision = self.provision(run, &plan).await.map_err(Error::not_started)?;
            run.decide(|state| Ok(Vec::from_iter(provision_event(&provision, state)))).await?;
            let host = self.start(run, plan, provision, permit).await.map_err(Error::not_started)?;
            run.set_host(host.clone());
            return Ok(Workspace { _working: host.work(), host, _lock: lock });
        }
    }

    /// Like [`Hosts::lock_workspace`], but with a time limit, and with errors worded for a client.
    pub(crate) async fn lock_for_client(&self, run: &Arc<Run>) -> Result<Workspace> {
        let log = run.lock().await?;
        if log.is_terminating() {
            return Err(Error::Conflict(format!("{} is being deleted", run.name)));
        } else if log.needs_preparation() {
            return Err(Error::Conflict(format!("{} has no files until a turn has prepared its Workspaces", run.name)));
        }
        drop(log);
        self.lock_workspace(run, Some(PATIENCE)).await.map_err(|error| error.about(&run.name))
    }
}
