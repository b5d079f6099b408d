//! The stages that prepare a Workspace. Each stage is a run of its own, named by a hash of its inputs, so Tasks that
//! need the same stage share one run.

mod build;
mod git;
mod report;

use std::time::Duration;

pub use build::{BUILD_LABEL, BuildStep, build_steps_of};
pub use git::{CLONE, Repository, Revision};
pub use report::Report;
use serde_json::json;

use crate::event::{Creation, Event, Files, Preparation, Stage, StageId};
use crate::id::RunId;
use crate::quantity::Span;
use crate::resource::{Kind, Tags};
use crate::spec::{Binding, Profile, Reference, Resources, TaskSpec};
use crate::summary::Summary;

/// Each stage's run has this label, with its Workspace's name. A list shows these runs only if its selector names the
/// label.
pub const LABEL: &str = "ax.io/workspace";

/// How the planner starts its answer where it has given a goal up.
const GOAL_NOT_MET: &str = "Goal not met:";

const SETUP: &str = r#"exec 2>&1
for command do
  printf '+ %s\n' "$command"
  sh -c "$command" || { code=$?; printf 'exit code %s from: %s\n' "$code" "$command"; exit "$code"; }
done"#;

impl Stage {
    fn timeout(self) -> Duration {
        Duration::from_mins(match self {
            Self::Resolve => 5,
            Self::Clone | Self::Setup => 60,
            Self::Goal => 10,
            Self::Build => 360,
        })
    }
}

/// The Workspace that stages are run for, and the rights and limits that they get.
#[derive(Debug, Clone)]
pub struct StageContext {
    pub workspace: String,
    pub workspace_id: RunId,
    /// The server's owner wrote the Task. Nobody else may access its stages or reuse their results.
    pub by_owner: bool,
    /// The owner also wrote every other input of the stages, so they may reach private networks.
    pub trusted: bool,
    pub gateway: Option<Reference>,
    pub resources: Resources,
    pub timeout: Option<Span>,
}

/// The sandbox in which commands or a goal set up a workspace.
#[derive(Debug, Clone)]
pub struct StageSandbox {
    pub path: String,
    pub profile: Profile,
    pub files: Files,
    /// The image's digest, once a stage has pinned it.
    pub digest: String,
}

/// Everything needed to find or create the run of one stage.
#[derive(Debug, Clone)]
pub struct StagePlan {
    pub kind: Kind,
    pub name: String,
    pub id: StageId,
    /// What the stage does, for messages, such as "cloning URL".
    pub activity: String,
    /// The first events of its log. A conversation's turn follows them.
    pub events: Vec<Event>,
    /// What the planner is told.
    pub prompt: String,
    /// The stage may get access that only the server's owner may have.
    pub is_privileged: bool,
}

impl StageContext {
    pub fn setup(&self, sandbox: &StageSandbox, commands: &[String]) -> StagePlan {
        let command = ["sh", "-c", SETUP, "setup"].map(String::from).into_iter().chain(commands.iter().cloned());
        self.plan(Stage::Setup, "running its setup commands".into(), sandbox, command.collect(), String::new())
    }

    /// Plans the stage in which the planner works toward `goal`. Its model calls count against the budget of `waiter`,
    /// whose id is `run`. That id is not part of the stage's name, so other runs can share the stage. The planner also
    /// gets a copy of the waiter's limits, which still applies if the waiter is deleted.
    pub fn goal(&self, sandbox: &StageSandbox, goal: &str, run: RunId, waiter: &Summary) -> StagePlan {
        let prompt = format!(
            "Set up the workspace in {}, where your commands start, for an agent that comes after you. Files there and \
             in the home folder are kept; running processes are not. Nobody can answer questions. If you cannot meet \
             the goal, start your last answer with \"{GOAL_NOT_MET}\" and say why. The goal:\n\n{goal}",
            sandbox.path
        );
        let mut plan = self.plan(Stage::Goal, "working toward its goal".into(), sandbox, Vec::new(), prompt);
        if let Some(Event::Created(creation)) = plan.events.first_mut() {
            let (limits, budget) = (&mut creation.spec.profile.budget, &waiter.spec.profile.budget);
            creation.draws_on = (budget.limits_calls() || waiter.budget_above().is_some()).then_some(run);
            *limits = budget.clone().changed(limits);
        }
        plan
    }

    fn plan(
        &self,
        stage: Stage,
        activity: String,
        sandbox: &StageSandbox,
        command: Vec<String>,
        prompt: String,
    ) -> StagePlan {
        let kind = if stage == Stage::Goal { Kind::Conversation } else { Kind::Task };
        let binding = Binding { name: self.workspace.clone(), path: sandbox.path.clone(), ..Binding::default() };
        let profile = Profile { gateway: self.gateway.clone(), ..sandbox.profile.clone() };
        let private_network = self.trusted && (profile.has_network() || !profile.image.is_empty());
        let is_privileged = private_network || profile.host_key().is_some();
        let mut spec = TaskSpec { command, profile, workspaces: vec![binding], ..TaskSpec::default() };

        let mut decisive =
            json!([self.workspace_id, self.by_owner, self.trusted, spec, sandbox.files, sandbox.digest, prompt]);
        // What an earlier version set up in an image was made by `agent`, in a home folder of its own.
        if let Some(parts) = decisive.as_array_mut().filter(|_| !spec.profile.image.is_empty()) {
            parts.push("as the image's user".into());
        }
        let key = blake3::hash(decisive.to_string().as_bytes()).to_string();
        // No Task of a user's can have a dot in its name.
        let name = format!("{}.{stage}-{}", self.workspace, &key[..12]);
        let id = StageId { workspace: self.workspace_id, stage, key };

        match stage {
            Stage::Setup | Stage::Goal | Stage::Build => spec.profile.resources = self.resources.clone(),
            Stage::Resolve | Stage::Clone => spec.profile.resources.limits.disk = self.resources.limits.disk.clone(),
        }
        spec.profile.budget.timeout = Some(self.timeout.clone().unwrap_or_else(|| stage.timeout().into()));
        let tags = Tags { labels: [(LABEL.into(), self.workspace.clone())].into(), ..Tags::default() };
        let creation = Creation {
            files: sandbox.files.clone(),
            by_owner: self.by_owner,
            private_network,
            stage: Some(id.clone()),
            ..Creation::new(kind, tags, spec)
        };
        let bound = Preparation { files: sandbox.files.clone(), names_host: self.by_owner, ..Preparation::default() };
        let events = [vec![Event::Created(Box::new(creation))], bound.events(&sandbox.digest)].concat();
        StagePlan { kind, name, id, activity, events, prompt, is_privileged }
    }
}

impl Preparation {
    /// The events that give a run this preparation. A non-empty `digest` also pins the image that the files were set up
    /// in.
    pub fn events(self, digest: &str) -> Vec<Event> {
        let pinned = Self { files: self.files.clone(), image: digest.into(), ..Self::default() };
        let all = [Some(Self { bound: true, ..self }), (!digest.is_empty()).then_some(pinned)];
        all.into_iter().flatten().map(|preparation| Event::Prepared(Box::new(preparation))).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::id::ObjectId;

    #[test]
    fn a_stage_is_shared_only_where_its_inputs_and_its_rights_are_the_same() {
        let context = StageContext {
            workspace: "w".into(),
            workspace_id: RunId(uuid::Uuid::nil()),
            by_owner: true,
            trusted: true,
            gateway: None,
            resources: Resources::default(),
            timeout: None,
        };
        let sandbox =
            StageSandbox { path: "/w".into(), profile: Profile::default(), files: Files::new(), digest: String::new() };
        let name = |context: &StageContext, sandbox: &StageSandbox| context.setup(sandbox, &["make".into()]).name;
        let patient = StageContext { timeout: Some(Duration::from_secs(9).into()), ..context.clone() };
        assert_eq!(name(&context, &sandbox), name(&patient, &sandbox));
        let names = [
            name(&context, &sandbox),
            context.setup(&sandbox, &["make all".into()]).name,
            name(&StageContext { trusted: false, ..context.clone() }, &sandbox),
            name(&StageContext { trusted: false, by_owner: false, ..context.clone() }, &sandbox),
            name(&StageContext { gateway: Some(Reference { name: "g".into() }), ..context.clone() }, &sandbox),
            name(&StageContext { workspace_id: RunId(uuid::Uuid::max()), ..context.clone() }, &sandbox),
            name(&context, &StageSandbox { path: "/x".into(), ..sandbox.clone() }),
            name(&context, &StageSandbox { files: [("/w".into(), ObjectId([1; 32]))].into(), ..sandbox.clone() }),
            name(
                &context,
                &StageSandbox { profile: Profile { image: "a".into(), ..Profile::default() }, ..sandbox.clone() },
            ),
        ];
        assert_eq!(HashSet::<&String>::from_iter(&names).len(), names.len());
        assert!(Kind::Task.check_name(&names[0]).is_err());
    }
}
