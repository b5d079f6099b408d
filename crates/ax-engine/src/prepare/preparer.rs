//! Gets the results of one Workspace's stages: a repository's files, and what setup makes of a tree.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ax_core::Timestamp;
use ax_core::conversation::Conversation;
use ax_core::event::{Agent, Event, Files, Stage, TurnStart};
use ax_core::id::{Atespace, Seq, SnapshotId};
use ax_core::manifest::{GitRepo, Remote};
use ax_core::message::{Message, USER};
use ax_core::prepare::{CLONE, Report, Repository, StageContext, StagePlan};
use ax_core::spec::{Mount, Profile};
use ax_core::summary::Phase;
use ax_host::Pin;

use super::Preparations;
use super::stages::SharedStage;
use crate::caller::Caller;
use crate::error::{Error, Result, blocking};
use crate::models::Choice;
use crate::run::Run;

/// Runs the stages of one Workspace. A failed stage gives `Conflict`, and a deleted one gives `Deleted`. The snapshots
/// that it returns stay pinned until it is dropped. Dropping it also cancels stages that no other run waits for.
pub(crate) struct Preparer {
    all: Arc<Preparations>,
    atespace: Atespace,
    pub(super) context: StageContext,
    /// A branch's commit must have been looked up at this time or later.
    since: Timestamp,
    /// The run in whose log each stage is announced, and the seq at which that run began to wait.
    pub(super) waiter: Option<(Arc<Run>, Seq)>,
    /// The model for a goal in an atespace that has none.
    pub(super) fallback_model: String,
    /// Whether a result depends on something that only the owner may use.
    pub is_privileged: bool,
    /// Whether it waited for a stage that stores files, so that old stages should be pruned.
    pub(super) has_added: bool,
    shares: Vec<Arc<SharedStage>>,
    pins: Vec<Pin>,
}

pub(crate) struct Checkout {
    pub commit: String,
    /// The working tree, with `.git`.
    pub files: SnapshotId,
}

impl Preparer {
    pub(crate) fn new(all: &Arc<Preparations>, atespace: &Atespace, context: StageContext, since: Timestamp) -> Self {
        let (waiter, fallback_model, is_privileged, has_added, shares, pins) = Default::default();
        let atespace = atespace.clone();
        Self {
            all: all.clone(),
            atespace,
            context,
            since,
            waiter,
            fallback_model,
            is_privileged,
            has_added,
            shares,
            pins,
        }
    }

    /// Clones a repository, unless that was done for its commit before.
    pub(crate) async fn checkout(&mut self, spec: &GitRepo) -> Result<Checkout> {
        let (url, profile) = match spec.remote()? {
            Remote::Host(rule) => (spec.repo.clone(), Profile { allow: vec![rule], ..Profile::default() }),
            Remote::Local(path) => {
                Caller::owner_if(self.context.by_owner).require_owner("clone a folder of the host")?;
                let (own, common) = blocking(move || git_folders(&path)).await?;
                (own.to_string_lossy().into(), Profile { mounts: vec![Mount { path: common }], ..Profile::default() })
            }
        };
        let repository = Repository { spec, url, profile, files: Files::from([(CLONE.into(), ax_snapshot::empty())]) };
        let revision = match repository.pinned() {
            Some(revision) => revision,
            None => {
                let listing = self.perform(repository.resolve(&self.context)).await?.printed();
                repository.revision(&listing).map_err(Error::Conflict)?
            }
        };
        let report = self.perform(repository.fetch(&self.context, &revision)).await?;
        let commit = report.printed().split_whitespace().next_back().unwrap_or_default().into();
        Ok(Checkout { commit, files: report.files.get(CLONE).copied().unwrap_or_else(ax_snapshot::empty) })
    }

    /// `base`, with `top` laid over it in the folder `at`.
    pub(crate) async fn lay(&mut self, base: SnapshotId, at: PathBuf, top: SnapshotId) -> Result<SnapshotId> {
        if top == ax_snapshot::empty() {
            return Ok(base);
        }
        let (space, _hold) = (self.all.files.space(&self.atespace), self.all.files.hold());
        let laid = blocking(move || space.lay(base, &at, top)).await?;
        self.pins.push(self.all.files.pin(&self.atespace, laid));
        Ok(laid)
    }

    pub(super) async fn perform(&mut self, plan: StagePlan) -> Result<Report> {
        let mut since = if plan.id.stage == Stage::Resolve { self.since } else { Timestamp::MIN };
        self.is_privileged |= plan.is_privileged;
        loop {
            let share = self.all.stages.join(&self.atespace, &plan, since, || self.turn(&plan)).await?;
            let is_stale = share.was_abandoned || share.record.summary.created < since;
            if share.is_under_way() && !is_stale {
                self.has_added |= plan.id.stage != Stage::Resolve;
                self.announce(&plan, &share).await?;
            }
            let report = share.report().await?.clone();
            // A goal that was not met still counts as a completed run, but a later Task must not reuse it.
            let earlier = &share.record.summary;
            if report.has_failed() && earlier.status.phase == Phase::Completed && earlier.created < self.since {
                since = self.since;
                continue;
            }
            // The goal may have used up the budget of another run that waited for it, so try again on this run's.
            if share.is_out_of_budget() && earlier.draws_on != self.waiter.as_ref().map(|(run, _)| run.id) {
                continue;
            }
            if is_stale && (report.has_failed() || share.record.summary.created < since) {
                continue;
            }
            self.shares.push(share);
            return if report.has_failed() { Err(Error::Conflict(report.failure(&plan))) } else { Ok(report) };
        }
    }

    async fn announce(&self, plan: &StagePlan, share: &SharedStage) -> Result<()> {
        let Some((run, seq)) = &self.waiter else { return Ok(()) };
        let event = Event::Preparing {
            stage: plan.id.stage,
            reference: share.record.name.to_string(),
            run: share.record.id,
            message: format!("workspace/{}: {}", self.context.workspace, plan.activity),
        };
        run.decide(|state| Ok(Vec::from_iter((state.preparing == Some(*seq)).then_some(event)))).await.map(drop)
    }

    /// Returns the events that start the planner on a goal.
    async fn turn(&self, plan: &StagePlan) -> Result<Vec<Event>> {
        if plan.id.stage != Stage::Goal {
            return Ok(Vec::new());
        }
        let (models, caller) = (&self.all.models, Caller::owner_if(self.context.by_owner));
        let brought = self.waiter.as_ref().and_then(|(run, _)| run.credentials());
        let environments = if self.context.by_owner { models.keys.all(brought) } else { Vec::new() };
        let credentials = environments.iter().find(|one| one.providers().next().is_some()).unwrap_or(&models.keys.own);
        let model = models.default_model(&self.atespace, caller).await?.unwrap_or(self.fallback_model.clone());
        let choice = Choice { model, ..Choice::default() };
        let mut agent = models
            .choose_agent(&self.atespace, caller, &choice, None, credentials)
            .await
            .map_err(|why| Error::Conflict(format!("its goal needs a model, such as a Model named default: {why}")))?;
        if let Agent::Planner { delegates, settings, .. } = &mut agent {
            (*delegates, settings.system_prompt) = Default::default();
        }
        let inputs = vec![Message::text(USER, plan.prompt.clone())];
        let start = TurnStart { agent, inputs, approve_all: true, idempotency_key: String::new() };
        Conversation::default().start_turn(start).map_err(|refusal| Error::Invalid(refusal.to_string()))
    }
}

/// Returns a local repository's git folder and its common git folder, which differ for a linked worktree. The sandbox
/// sees only these, and so no uncommitted file.
fn git_folders(repository: &Path) -> Result<(PathBuf, PathBuf)> {
    let pointed = |folder: &Path, file: &str| {
        let text = std::fs::read_to_string(folder.join(file)).ok()?;
        folder.join(text.trim().trim_start_matches("gitdir: ")).canonicalize().ok()
    };
    let candidates = [pointed(repository, ".git"), Some(repository.join(".git")), Some(repository.into())];
    let own = candidates.into_iter().flatten().find(|folder| folder.join("HEAD").is_file()).ok_or_else(|| {
        Error::Conflict(format!("{} is not a git repository on the server's machine", repository.display()))
    })?;
    let own = own.canonicalize()?;
    Ok((own.clone(), pointed(&own, "commondir").unwrap_or(own)))
}
