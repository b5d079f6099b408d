//! A run's sandbox together with its files. The folders are only a cache: all that counts is in snapshots.

use std::path::PathBuf;
use std::sync::Arc;

use ax_core::event::{Event, Files, Outcome, Reason};
use ax_core::resource::Kind;
use ax_core::spec::{Profile, WORKSPACE};
use ax_core::state::State;
use ax_sandbox::{Command, Sandbox, Spec, Stdio, Volume};
use ax_snapshot::{Layer, empty};
use parking_lot::Mutex;

use crate::error::{Error, Result, blocking};
use crate::files::{Lower, Pin};
use crate::metadata::Endpoint;
use crate::network::{Grant, Network};
use crate::run::Run;

/// What a sandbox is started from.
pub(crate) struct Plan {
    pub(crate) profile: Profile,
    pub(crate) files: Files,
    first_files: Files,
    grant: Option<Grant>,
    pub(crate) cwd: String,
}

impl Plan {
    pub(crate) fn of(state: &State) -> Self {
        let spec = &state.summary.spec;
        let mut files = state.files.clone();
        // A conversation outlives many sandboxes, so all that it can write is kept.
        let kept: &[&str] = if state.summary.kind == Kind::Conversation {
            &[WORKSPACE, ax_sandbox::HOME, "/tmp"]
        } else {
            &[WORKSPACE]
        };
        for path in kept {
            files.entry((*path).into()).or_insert_with(empty);
        }
        let cwd = spec.workspaces.first().map_or(WORKSPACE.into(), |binding| binding.effective_path());
        Self {
            profile: state.summary.profile(),
            files,
            first_files: state.first_files.clone(),
            grant: Grant::of(&state.summary),
            cwd,
        }
    }
}

pub(crate) struct RunSandbox {
    pub(crate) sandbox: Sandbox,
    pub(crate) network: Option<Network>,
    env: Vec<(String, String)>,
    cwd: PathBuf,
    volumes: Arc<Mutex<Volumes>>,
    _endpoint: Endpoint,
    _lowers: Vec<Arc<Lower>>,
    folder: Scratch,
}

struct Volumes {
    layers: Vec<(String, Layer)>,
    /// A layer remembers the objects of its latest snapshot, whether an event names that or not.
    pins: Vec<Pin>,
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
    pub(crate) async fn start(run: &Run, plan: Plan) -> Result<Arc<Self>, Outcome> {
        Self::build(run, plan)
            .await
            .map(Arc::new)
            .map_err(|error| Outcome::failed(Reason::SandboxFailed, error.to_string()))
    }

    async fn build(run: &Run, plan: Plan) -> Result<Self> {
        let (server, atespace) = (run.server, &run.name.atespace);
        let folder = Scratch(server.files.scratch_path());
        let (mut lowers, mut volumes, mut wanted) = (Vec::new(), Vec::new(), Vec::new());
        for (index, (path, snapshot)) in plan.files.into_iter().enumerate() {
            let base = plan.first_files.get(&path).copied().unwrap_or_else(empty);
            let lower = if base == empty() { None } else { Some(server.files.lower(atespace, base).await?) };
            let upper = folder.0.join(format!("upper{index}"));
            volumes.push(Volume {
                path: path.clone().into(),
                lower: lower.as_ref().map(|lower| lower.path.clone()),
                upper: upper.clone(),
            });
            wanted.push((path, base, snapshot, upper));
            lowers.extend(lower);
        }
        let (space, owner) = (server.files.space(atespace), server.files.owner);
        let (folder, layers) = blocking(move || {
            std::fs::create_dir(&folder.0)?;
            let restore = |(path, base, snapshot, upper): (_, _, _, PathBuf)| {
                Ok((path, Layer::restore(&space, base, snapshot, &upper, owner)?))
            };
            wanted.into_iter().map(restore).collect::<Result<Vec<_>>>().map(|layers| (folder, layers))
        })
        .await?;
        let mut spec = Spec {
            dir: folder.0.clone(),
            hostname: run.name.name.clone(),
            volumes,
            mounts: plan.profile.mounts.into_iter().map(|mount| mount.path).collect(),
            hidden: server.private_paths.clone(),
            ..Spec::default()
        };
        let mut env = if plan.grant.is_some() { Network::prepare(server, &mut spec).await? } else { Vec::new() };
        let mut sandbox = server.launcher.start(spec).await?;
        let network = match plan.grant {
            Some(grant) => Some(Network::start(run, grant, &mut sandbox).await?),
            None => None,
        };
        let endpoint = Endpoint::start(run, &sandbox).await?;
        env.push(Endpoint::variable());
        env.extend(plan.profile.env.into_iter().map(|variable| (variable.name, variable.value)));
        let volumes = Arc::new(Mutex::new(Volumes { layers, pins: Vec::new() }));
        Ok(Self { sandbox, network, env, cwd: plan.cwd.into(), volumes, _endpoint: endpoint, _lowers: lowers, folder })
    }

    pub(crate) fn command(&self, argv: Vec<String>, stdio: Stdio) -> Command {
        Command { argv, env: self.env.clone(), cwd: self.cwd.clone(), stdio }
    }

    /// The files as they are now. They are durable, and safe from collection until the next snapshot.
    pub(crate) async fn snapshot(&self, run: &Run) -> Result<Files> {
        let (store, atespace, volumes) = (&run.server.files, run.name.atespace.clone(), self.volumes.clone());
        let hold = store.hold().await;
        blocking(move || {
            let (_hold, mut volumes) = (hold, volumes.lock());
            let files: Files = volumes
                .layers
                .iter_mut()
                .map(|(path, layer)| Ok((path.clone(), layer.snapshot()?)))
                .collect::<Result<_>>()?;
            volumes.pins = files.values().map(|snapshot| store.pin(&atespace, *snapshot)).collect();
            Ok::<_, Error>(files)
        })
        .await
    }

    /// Ends every process, and then the gateway. The caller does not hold the log.
    pub(crate) async fn stop(&self) {
        self.sandbox.stop().await;
        if let Some(network) = &self.network
            && let Err(error) = network.close().await
        {
            tracing::warn!("the count of repeated connections is lost: {error}");
        }
    }

    /// Ends every process, and removes the folders before it returns.
    pub(crate) async fn discard(&self) {
        self.stop().await;
        let path = self.folder.0.clone();
        let _ = tokio::task::spawn_blocking(move || crate::files::remove(&path)).await;
    }
}

/// `files`, unless they are what the log already has. A volume that is absent there is an empty one.
pub(crate) fn changed(state: &State, files: Files) -> Option<Files> {
    files
        .iter()
        .any(|(path, snapshot)| state.files.get(path).copied().unwrap_or_else(empty) != *snapshot)
        .then_some(files)
}

impl Run {
    pub(crate) fn live_sandbox(&self) -> Option<Arc<RunSandbox>> {
        self.sandbox.lock().clone()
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
        Ok(RunSandbox::start(self, plan).await.inspect(|started| *self.sandbox.lock() = Some(started.clone())))
    }

    /// Logs the sandbox's files if they have changed. The caller holds `workspace`.
    pub(crate) async fn save_files(self: &Arc<Self>, sandbox: &RunSandbox) -> Result<()> {
        let files = sandbox.snapshot(self).await?;
        self.decide(|state| Ok(changed(state, files).map(|files| Event::FilesChanged { files }).into_iter().collect()))
            .await?;
        Ok(())
    }

    /// Whatever changed since the last logged snapshot is rolled back by this.
    pub(crate) async fn discard_sandbox(&self) {
        let sandbox = self.sandbox.lock().take();
        if let Some(sandbox) = sandbox {
            sandbox.discard().await;
        }
    }
}
