//! A run's sandbox together with its files. The folders are only a cache: all that counts is in snapshots.

mod disk;
mod editable;
mod guests;
mod memory;
mod mirror;
mod mounts;
mod presence;
mod provision;
pub(crate) mod root;
mod runtime;
mod saving;

use std::path::PathBuf;
use std::sync::Arc;

use ax_core::event::{Files, Memory, Outcome, Reason};
use ax_core::folders::Folders;
use ax_core::resource::Kind;
use ax_core::spec::{Profile, ROOT, WORKSPACE};
use ax_core::state::State;
use ax_sandbox::{Command, Sandbox, Spec, Stdio, Volume};
use ax_snapshot::{Layer, empty};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use self::disk::Allowance;
pub(crate) use self::disk::{Gauge, disk_limit};
use self::guests::Guests;
pub(crate) use self::guests::{Guest, until_exit};
use self::memory::Keep;
use self::presence::Presence;
pub(crate) use self::presence::{Stay, Use};
pub(crate) use self::provision::Provision;
pub use self::runtime::diagnose_runtimes;
use self::saving::Volumes;
pub(crate) use self::saving::{Capture, Logging, changed, snapshot_events};
use crate::error::{Error, Result, blocking};
use crate::files::Lower;
use crate::metadata::Endpoint;
use crate::network::{Grant, Network};
use crate::run::Run;

/// What a sandbox is started from.
pub(crate) struct Plan {
    pub(crate) profile: Profile,
    pub(crate) files: Files,
    lower_files: Files,
    /// Whether it is the run's own sandbox, and not a copy that somebody looks at.
    is_own: bool,
    grant: Option<Grant>,
    pub(crate) cwd: String,
    /// Whether an image's `WorkingDir` comes before `cwd`, because the run was given no files to work on.
    starts_in_image: bool,
    /// Of the image, once the log has pinned it.
    digest: Option<String>,
    /// Whether the image may come from a private network, a login or a path of the host.
    owners_image: bool,
    has_runner: bool,
    program: Option<String>,
    folders: Folders,
    /// Whether a suspension is to keep its processes, where the runtime can.
    keeps_memory: bool,
    pub(crate) memory: Option<Memory>,
}

impl Plan {
    /// For a Task's next attempt, which under replay goes back to the files of its first.
    pub(crate) fn of_attempt(state: &State) -> Self {
        let (mut plan, files) = (Self::of(state), state.files_to_start_on());
        plan.files.iter_mut().for_each(|(path, snapshot)| *snapshot = files.get(path).copied().unwrap_or_else(empty));
        // A replay starts over anyway, and so does a step.
        plan.keeps_memory = !plan.profile.sandbox.files_only && !state.replays() && state.summary.step.is_none();
        plan.memory = state.summary.memory;
        plan
    }

    /// For a look at past files. Such a sandbox can reach nothing, not even its run.
    pub(crate) fn of_past(state: &State) -> Self {
        Self { is_own: false, grant: None, has_runner: false, ..Self::of(state) }
    }

    pub(crate) fn of(state: &State) -> Self {
        let spec = &state.summary.spec;
        let mut files = state.files.clone();
        // A conversation does not know when it gets a new sandbox. A Task's command starts again, as after a reboot.
        let kept: &[&str] = if state.summary.kind == Kind::Conversation {
            &[WORKSPACE, ax_sandbox::HOME, "/tmp"]
        } else {
            &[WORKSPACE, ax_sandbox::HOME]
        };
        let profile = state.summary.profile();
        for path in kept.iter().chain((!profile.image.is_empty()).then_some(&ROOT)) {
            files.entry((*path).into()).or_insert_with(empty);
        }
        let cwd = spec.workspaces.first().map_or(WORKSPACE.into(), |binding| binding.effective_path());
        Self {
            profile,
            files,
            lower_files: state.lower_files(),
            is_own: true,
            grant: Grant::of(&state.summary),
            cwd,
            starts_in_image: state.summary.kind == Kind::Task
                && spec.workspaces.is_empty()
                && state.first_files.get(WORKSPACE).is_none_or(|snapshot| *snapshot == empty()),
            digest: state.prepared.clone().filter(|digest| !digest.is_empty()),
            owners_image: match &state.summary.lent {
                Some(lent) if spec.profile.image.is_empty() => lent.owners_image,
                _ => state.summary.private_network,
            },
            has_runner: !spec.profile.sandbox.runner.is_empty(),
            program: spec.command.first().cloned(),
            folders: state.folders.clone(),
            keeps_memory: false,
            memory: None,
        }
    }

    /// For another sandbox, which has nothing of this one but, if it `shares` them, a copy of the files in `cwd`.
    pub(crate) fn beside(mut self, mut profile: Profile, grant: Option<Grant>, shares: bool) -> Self {
        profile.sandbox.runtime.clone_from(&self.profile.sandbox.runtime);
        let start = self.files.get(&self.cwd).copied().filter(|_| shares).unwrap_or_else(empty);
        self.lower_files.retain(|_, _| shares);
        Self { files: [(self.cwd.clone(), start)].into(), profile, grant, is_own: false, ..self }
    }

    /// Its profile's image is not the one that the run is pinned to.
    pub(crate) fn with_own_image(self, owners_image: bool) -> Self {
        Self { digest: None, owners_image, ..self }
    }
}

pub(crate) struct RunSandbox {
    pub(crate) sandbox: Arc<Sandbox>,
    pub(crate) network: Option<Network>,
    env: Vec<(String, String)>,
    pub(crate) cwd: PathBuf,
    /// The image's `Entrypoint` and `Cmd`.
    pub(crate) image_command: Vec<String>,
    /// Whether its command runs already, and is to be resumed.
    pub(crate) is_restored: bool,
    keep: Option<Keep>,
    allowance: Arc<Allowance>,
    _guarding: AbortOnDropHandle<()>,
    guests: Guests,
    volumes: Arc<Mutex<Volumes>>,
    /// The latest snapshot, unless that failed. The lock is held while one is taken.
    latest: tokio::sync::Mutex<Option<Files>>,
    /// Held from a snapshot until it is logged, so that snapshots are logged in their order.
    saving: tokio::sync::Mutex<()>,
    _saving_periodically: Option<AbortOnDropHandle<()>>,
    pub(crate) presence: Presence,
    _endpoint: Option<Endpoint>,
    _lowers: Vec<Arc<Lower>>,
    folder: Scratch,
}

/// A folder that goes when this does.
struct Scratch(PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.0);
        tokio::task::spawn_blocking(move || crate::files::remove(&path));
    }
}

impl RunSandbox {
    /// A failure is the outcome for the Task or the turn.
    pub(crate) async fn start(run: &Run, plan: Plan, provision: Provision) -> Result<Arc<Self>, Outcome> {
        let began = std::time::Instant::now();
        Self::build(run, plan, provision)
            .await
            .inspect(|_| run.server.telemetry.metrics.sandbox_start.observe(began.elapsed().as_secs_f64()))
            .map(Arc::new)
            .map_err(|error| Outcome::failed(Reason::SandboxFailed, error.to_string()))
    }

    async fn build(run: &Run, plan: Plan, Provision { image, limits, runtime, .. }: Provision) -> Result<Self> {
        let (server, atespace) = (run.server, &run.name.atespace);
        if server.is_api_only() {
            return Err(Error::Unavailable("it needs a worker, and none takes runs; see `ax get workers`".into()));
        }
        let folder = Scratch(server.files.scratch_path());
        let (mut lowers, mut volumes, mut wanted) = (Vec::new(), Vec::new(), Vec::new());
        let mut image_upper = None;
        for (index, (path, snapshot)) in plan.files.into_iter().enumerate() {
            if path == ROOT && image.is_some() {
                wanted.push((path, None, snapshot, image_upper.insert(folder.0.join("root")).clone()));
                continue;
            }
            let base = plan.lower_files.get(&path).copied().unwrap_or_else(empty);
            let lower = if base == empty() { None } else { Some(server.files.lower(atespace, base).await?) };
            let upper = folder.0.join(format!("upper{index}"));
            volumes.push(Volume {
                path: path.clone().into(),
                lower: lower.as_ref().map(|lower| lower.path.clone()),
                upper: upper.clone(),
            });
            wanted.push((path, Some(base), snapshot, upper));
            lowers.extend(lower);
        }
        let (space, owner) = (server.files.space(atespace), server.files.owner);
        let (folder, layers) = blocking(move || {
            std::fs::create_dir(&folder.0)?;
            let restore = |(path, base, snapshot, upper): (_, _, _, PathBuf)| {
                let layer = match base {
                    Some(base) => Layer::restore(&space, base, snapshot, &upper, owner),
                    None => Layer::restore_changes(&space, snapshot, &upper, owner),
                };
                Ok((path, layer?))
            };
            wanted.into_iter().map(restore).collect::<Result<Vec<_>>>().map(|layers| (folder, layers))
        })
        .await?;
        let shown = mounts::gather(&plan.profile, plan.program, plan.folders).await?;
        let mut spec = Spec {
            dir: folder.0.clone(),
            hostname: run.name.name.clone(),
            volumes,
            mounts: shown.paths,
            covers: shown.covers,
            hidden: server.private_paths.clone(),
            image: image.as_ref().map(|image| image.root.clone()),
            image_upper,
            limits,
            replaceable_init: plan.has_runner,
            runtime,
            ..Spec::default()
        };
        let can_keep = plan.keeps_memory && spec.runtime.as_ref().is_some_and(|runtime| runtime.is_gvisor);
        let keep = if can_keep || plan.memory.is_some() {
            Some(Keep::prepare(run, plan.memory, &mut spec).await?)
        } else {
            None
        };
        let mut env = if plan.grant.is_some() { Network::prepare(server, &mut spec).await? } else { Vec::new() };
        let mut sandbox = server.launcher.start(spec).await?;
        if let Some(keep) = &keep {
            keep.clear().await?;
        }
        let network = match plan.grant {
            Some(grant) => Some(Network::start(run, grant, &mut sandbox).await?),
            None => None,
        };
        let endpoint = if plan.is_own { Some(Endpoint::start(run, &sandbox).await?) } else { None };
        env.extend(plan.is_own.then(Endpoint::variable));
        env.extend(network.iter().flat_map(Network::model_variables));
        env.extend(plan.profile.env.into_iter().map(|variable| (variable.name, variable.value)));
        let (mut cwd, mut image_command) = (PathBuf::from(plan.cwd), Vec::new());
        if let Some(image) = image {
            env.splice(0..0, image.env);
            image_command = [image.entrypoint, image.cmd].concat();
            if let Some(folder) = image.working_dir.filter(|_| plan.starts_in_image) {
                cwd.clone_from(&folder);
                // Docker makes it too. If that fails, the command's start names the folder.
                let _ = sandbox.in_root(move |root| root::make_folders(root, &folder)).await?;
            }
        }
        mounts::search_first(&plan.profile.search_path, &mut env);
        let sandbox = Arc::new(sandbox);
        if let Some(cluster) = &server.cluster {
            cluster.lease.cover(&sandbox).await?;
        }
        let allowance = Arc::new(Allowance::new(server, &folder.0, plan.profile.resources.limits.disk.as_ref()));
        let guarding = allowance.clone().guard(&server.gauge, sandbox.clone());
        let volumes = Arc::new(Mutex::new(Volumes::new(layers)));
        let interval = server.config().sandbox.snapshot_interval.unwrap_or(saving::DEFAULT_INTERVAL);
        Ok(Self {
            sandbox,
            network,
            env,
            cwd,
            image_command,
            is_restored: plan.memory.is_some(),
            keep,
            allowance,
            _guarding: guarding,
            guests: Guests::default(),
            volumes,
            latest: Default::default(),
            saving: Default::default(),
            _saving_periodically: plan.is_own.then(|| saving::keep_saving(&server.runs, run.id, interval)),
            presence: Presence::new(),
            _endpoint: endpoint,
            _lowers: lowers,
            folder,
        })
    }

    pub(crate) fn command(&self, argv: Vec<String>, stdio: Stdio) -> Command {
        Command { argv, env: self.env.clone(), cwd: self.cwd.clone(), stdio }
    }

    pub(crate) fn over_disk_limit(&self) -> Option<Outcome> {
        self.allowance.exceeded()
    }

    pub(crate) async fn disk_limit_passed(&self) -> Outcome {
        self.allowance.passed().await
    }

    /// Ends every command, and then the gateway. The caller does not hold the log.
    pub(crate) async fn vacate(&self) {
        self.presence.close();
        self.sandbox.vacate().await;
        if let Some(network) = &self.network
            && let Err(error) = network.close().await
        {
            tracing::warn!("the count of repeated connections is lost: {error}");
        }
    }

    /// The same, and nothing of the sandbox is left afterwards.
    pub(crate) async fn stop(&self) {
        self.presence.close();
        self.sandbox.stop().await;
        self.vacate().await;
    }

    /// Ends every process, and removes the folders before it returns.
    pub(crate) async fn discard(&self) {
        self.stop().await;
        let path = self.folder.0.clone();
        let _ = tokio::task::spawn_blocking(move || crate::files::remove(&path)).await;
    }
}

impl Run {
    pub(crate) fn live_sandbox(&self) -> Option<Arc<RunSandbox>> {
        self.sandbox.lock().clone()
    }

    /// While this is held, the sandbox counts as waiting at its gateway.
    pub(crate) fn awaits_answer(&self) -> Option<Stay> {
        self.live_sandbox()?.presence.enter(Use::Wait)
    }

    /// A conversation's sandbox, which is started from its latest files if it has none. The caller holds `workspace`.
    pub(crate) async fn ensure_sandbox(self: &Arc<Self>) -> Result<Result<Arc<RunSandbox>, Outcome>> {
        if let Some(live) = self.live_sandbox() {
            if live.sandbox.process_count().await.is_ok() {
                return Ok(Ok(live));
            }
            self.discard_sandbox().await;
        }
        let plan = Plan::of(&*self.lock().await?);
        let provision = match Provision::gather(self, &plan).await {
            Ok(provision) => provision,
            Err(outcome) => return Ok(Err(outcome)),
        };
        self.decide(|state| Ok(provision.event(state).into_iter().collect())).await?;
        Ok(RunSandbox::start(self, plan, provision)
            .await
            .inspect(|started| *self.sandbox.lock() = Some(started.clone())))
    }

    /// Stops the sandbox, and keeps what its background processes wrote, or logs why it cannot. The caller holds `workspace`.
    pub(crate) async fn put_sandbox_away(self: &Arc<Self>) -> Result<()> {
        let Some(live) = self.live_sandbox() else { return Ok(()) };
        live.stop().await;
        let saving = live.saving.lock().await;
        let snapshot = live.snapshot(self).await;
        let logged = self.decide(|state| Ok(snapshot_events(state, &snapshot))).await;
        drop(saving);
        self.discard_sandbox().await;
        logged.map(drop)
    }

    /// Whatever changed since the last logged snapshot is rolled back by this.
    pub(crate) async fn discard_sandbox(&self) {
        let sandbox = self.sandbox.lock().take();
        if let Some(sandbox) = sandbox {
            sandbox.discard().await;
        }
    }
}
