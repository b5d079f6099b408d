//! Prepares the Workspaces that need more than their stored files: a clone, setup commands or a goal.
//!
//! The run that binds them waits as `Preparing`, outside the queue. Nothing here has to survive a crash: the next
//! server asks for the same stages again, and finds them by their names.

mod binding;
mod preparer;
mod stages;

use std::path::PathBuf;
use std::sync::Arc;

use ax_core::event::{Event, Preparation, Reason};
use ax_core::id::Seq;
use ax_core::manifest::{Body, Remote, WorkspaceSpec};
use ax_core::prepare::{StageContext, StageSandbox};
use ax_core::resource::{Condition, Kind};
use ax_core::spec::{Binding, HOME, Profile, ROOT};
use ax_core::summary::{Summary, WORKSPACE_READY};
use ax_host::{FileStore, Pin};
use ax_snapshot::empty;
use ax_store::Resource;
pub(crate) use preparer::Preparer;
pub(crate) use stages::{KEPT, SharedStage};

use self::stages::Stages;
use crate::error::{Error, Result};
use crate::images::{Catalog, Wanted};
use crate::models::Models;
use crate::run::{DeltaKind, Log, Run, Runs};

/// As in AX, this variable of a Task's replaces the time limit of its goals.
const GOAL_TIMEOUT: &str = "AX_BOOTSTRAP_TIMEOUT";

pub struct Preparations {
    runs: Arc<Runs>,
    models: Arc<Models>,
    files: Arc<FileStore>,
    images: Arc<Catalog>,
    pub(crate) stages: Arc<Stages>,
}

/// Whether any of the Workspaces, which come first and in the order of their bindings, needs a stage.
fn has_stages(bindings: &[Binding], named: &[Resource]) -> bool {
    let mut bound = bindings.iter().zip(named);
    bound.any(|(binding, resource)| {
        !binding.goal.is_empty() || matches!(&resource.manifest.body, Body::Workspace(spec) if spec.has_stages())
    })
}

impl Preparations {
    pub(crate) fn new(runs: Arc<Runs>, models: Arc<Models>, files: Arc<FileStore>, images: Arc<Catalog>) -> Self {
        Self { stages: Arc::new(Stages::new(runs.clone(), files.clone())), runs, models, files, images }
    }

    /// Marks the run as preparing, runs its stages in the background, and then logs the result. The caller keeps a hold
    /// on the file store.
    async fn start(
        self: &Arc<Self>,
        run: &Arc<Run>,
        log: Log,
        preparation: Preparation,
        named: Vec<Resource>,
    ) -> Result<()> {
        let pins = preparation.files.values().map(|files| self.files.pin(&run.name.atespace, *files)).collect();
        let mut summary = log.summary.clone();
        summary.defaults.clone_from(&preparation.defaults);
        let seq = log.append(vec![Event::waiting(Reason::Preparing, "preparing its Workspaces")]).await?.last_seq;
        let (digest, preparers) = Default::default();
        let job =
            Progress { all: self.clone(), run: run.clone(), seq, summary, preparation, digest, preparers, _pins: pins };
        let name = run.name.clone();
        tokio::spawn(async move {
            match job.finish(named).await {
                Ok(()) | Err(Error::Deleted(_) | Error::Stopping) => {}
                Err(error) => tracing::error!("cannot log the preparation of {name}: {error}"),
            }
        });
        Ok(())
    }
}

/// One run's progress through its stages.
struct Progress {
    all: Arc<Preparations>,
    run: Arc<Run>,
    /// The seq of the event with which the run began to wait.
    seq: Seq,
    summary: Summary,
    preparation: Preparation,
    /// The digest of the image that setup ran in.
    digest: String,
    preparers: Vec<Preparer>,
    _pins: Vec<Pin>,
}

impl Progress {
    async fn finish(mut self, named: Vec<Resource>) -> Result<()> {
        let (run, seq) = (self.run.clone(), self.seq);
        // This needs its own task, because it takes the log's lock and would not be polled while a stage is announced.
        let watched = run.clone();
        let moved_on = tokio::spawn(async move { watched.until(|state| state.preparing != Some(seq)).await });
        let prepared = tokio::select! {
            prepared = self.bind_all(&named) => prepared,
            moved_on = moved_on => return moved_on?,
        };
        let events = match prepared {
            Ok(()) => [std::mem::take(&mut self.preparation).events(&self.digest), vec![Event::Resumed]].concat(),
            // A stage was deleted, perhaps with its Workspace.
            Err(Error::Deleted(_)) => vec![Event::Resumed],
            Err(Error::Stopping) => return Ok(()),
            Err(why) => vec![binding::failure(&self.summary, &why)],
        };
        run.decide(|state| Ok(if state.preparing == Some(seq) { events } else { Vec::new() })).await?;
        for Preparer { context, .. } in self.preparers.iter().filter(|preparer| preparer.has_added) {
            let (atespace, id) = (&run.name.atespace, context.workspace_id);
            let now = self.all.models.resources.find(atespace, Kind::Workspace, &context.workspace).await?;
            match now.into_iter().chain([binding::unnamed_workspace(atespace)]).any(|now| now.id == id) {
                true => self.all.stages.prune(id, KEPT).await?,
                false => self.all.stages.forget(id).await?,
            }
        }
        Ok(())
    }

    async fn bind_all(&mut self, named: &[Resource]) -> Result<()> {
        let mut commits = Vec::new();
        for (binding, resource) in self.summary.spec.workspaces.clone().iter().zip(named) {
            let Body::Workspace(spec) = &resource.manifest.body else { continue };
            let mut preparer = self.preparer(resource, spec);
            let bound = self.bind(&mut preparer, binding, spec, &mut commits).await;
            self.preparation.names_host |= preparer.is_privileged;
            self.preparers.push(preparer);
            bound.map_err(|error| match error {
                Error::Deleted(_) | Error::Stopping => error,
                why if binding.name.is_empty() => Error::Conflict(why.to_string()),
                why => Error::Conflict(format!("workspace/{}: {why}", binding.name)),
            })?;
        }
        self.preparation.conditions.push(Condition::new(WORKSPACE_READY, true, "SetupComplete", commits.join(", ")));
        let (run, _hold) = (&self.run, self.all.files.hold());
        self.all.add_mcp_file(run, &self.summary.spec, &mut self.preparation).await?;
        self._pins.extend(self.preparation.files.values().map(|files| self.all.files.pin(&run.name.atespace, *files)));
        Ok(())
    }

    fn preparer(&self, resource: &Resource, spec: &WorkspaceSpec) -> Preparer {
        let (summary, own) = (&self.summary, &self.summary.spec.profile);
        let others_image = own.image.is_empty()
            && summary.defaults.as_ref().is_some_and(|lent| !lent.image.is_empty() && !lent.owners_image);
        let context = StageContext {
            workspace: resource.manifest.metadata.name.clone(),
            workspace_id: resource.id,
            by_owner: summary.by_owner,
            trusted: summary.by_owner && (resource.by_owner || !spec.has_stages()) && !others_image,
            gateway: spec.setup.gateway.clone().or_else(|| own.gateway.clone()),
            resources: spec.resources.clone(),
            timeout: spec.setup.timeout.clone(),
        };
        let since = summary.status.started_at.unwrap_or(summary.created);
        let mut preparer = Preparer::new(&self.all, &self.run.name.atespace, context, since);
        preparer.waiter = Some((self.run.clone(), self.seq));
        preparer.fallback_model = own.model.as_ref().map(|model| model.name.clone()).unwrap_or_default();
        preparer
    }

    async fn bind(
        &mut self,
        preparer: &mut Preparer,
        binding: &Binding,
        spec: &WorkspaceSpec,
        commits: &mut Vec<String>,
    ) -> Result<()> {
        let (path, commands) = (binding.effective_path(), &spec.setup.commands);
        let has_grants = self.preparation.names_host || self.summary.spec.profile.host_key().is_some();
        if !(commands.is_empty() && binding.goal.is_empty()) && has_grants && !preparer.context.trusted {
            return Err(Error::Denied(
                "somebody else wrote its setup or its image, which would get what only the owner may give this Task; \
                 check the Workspace, and apply it yourself"
                    .into(),
            ));
        }
        let mut tree = empty();
        for repository in &spec.git {
            let checkout = preparer.checkout(repository).await?;
            tree = preparer.lay(tree, repository.folder(), checkout.files).await?;
            commits.push(format!("{} at {}", repository.repo, checkout.commit));
        }
        let stored = self.preparation.files.get(&path).copied().unwrap_or_else(empty);
        self.preparation.files.insert(path.clone(), preparer.lay(tree, PathBuf::new(), stored).await?);

        if !(commands.is_empty() && binding.goal.is_empty()) {
            self.pin_image(preparer.context.trusted).await?;
        }
        if !commands.is_empty() {
            let plan = preparer.context.setup(&self.sandbox(&path, spec), commands);
            self.take(&path, preparer.perform(plan).await?);
        }
        if !binding.goal.is_empty() {
            if let Some(limit) = self.summary.spec.profile.env.iter().rfind(|variable| variable.name == GOAL_TIMEOUT) {
                let parsed = limit.value.parse().map_err(|why| Error::Invalid(format!("{GOAL_TIMEOUT}: {why}")))?;
                preparer.context.timeout = Some(parsed);
            }
            let plan = preparer.context.goal(&self.sandbox(&path, spec), &binding.goal, self.run.id, &self.summary);
            self.take(&path, preparer.perform(plan).await?);
        }
        Ok(())
    }

    /// Resolves the image's tag to a digest. Stages are named by the digest, so a moved tag gets new stages.
    async fn pin_image(&mut self, owner: bool) -> Result<()> {
        let (run, image) = (&self.run, self.summary.profile().image);
        if image.is_empty() || !self.digest.is_empty() {
            return Ok(());
        }
        let own = &self.summary.spec.profile;
        let has_grants = self.preparation.names_host || own.host_key().is_some() || own.has_network();
        let wanted = Wanted { atespace: &run.name.atespace, reference: &image, pin: None, owner, has_grants };
        let tell = |line: String| run.show(DeltaKind::Progress, line.as_bytes());
        let (digest, pin) = self.all.images.pin(wanted, !run.runs.node.is_api_only(), tell).await?;
        self.digest = digest;
        self._pins.extend(pin);
        Ok(())
    }

    /// The volumes that setup gets, and whose changes the Task starts with.
    fn volumes<'a>(&self, path: &'a str) -> impl Iterator<Item = &'a str> + use<'a> {
        [path, HOME].into_iter().chain(self.summary.profile().has_own_root().then_some(ROOT))
    }

    /// Returns the sandbox for setup. It gets only `PATH` of the Task's variables, so that more Tasks can share a
    /// setup.
    fn sandbox(&self, path: &str, spec: &WorkspaceSpec) -> StageSandbox {
        let Profile { image, user, mut env, mounts, search_path, mut allow, sandbox, .. } = self.summary.profile();
        let sandbox = ax_core::spec::SandboxOptions { runtime: sandbox.runtime, ..Default::default() };
        env.retain(|variable| variable.name == "PATH");
        allow.retain(|_| spec.setup.gateway.is_none());
        allow.extend(spec.git.iter().filter_map(|repository| match repository.remote() {
            Ok(Remote::Host(rule)) => Some(rule),
            _ => None,
        }));
        let now = |volume: &str| (volume.into(), self.preparation.files.get(volume).copied().unwrap_or_else(empty));
        StageSandbox {
            path: path.into(),
            profile: Profile { image, user, env, mounts, search_path, allow, sandbox, ..Profile::default() },
            files: self.volumes(path).map(now).collect(),
            digest: self.digest.clone(),
        }
    }

    fn take(&mut self, path: &str, report: ax_core::prepare::Report) {
        for volume in self.volumes(path) {
            let files = report.files.get(volume).copied().unwrap_or_else(empty);
            if files != empty() || self.preparation.files.contains_key(volume) {
                self.preparation.files.insert(volume.into(), files);
            }
        }
        self.digest = report.digest;
    }
}
