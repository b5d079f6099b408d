//! The steps that prepare a Workspace. Each is a run of its own, named by all that decides its result, so Tasks that
//! need the same step find the same run.

mod git;
mod report;

use std::time::Duration;

pub use git::{CLONE, Repository, Revision};
pub use report::Report;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::event::{Creation, Event, Files, Preparation};
use crate::id::RunId;
use crate::quantity::Span;
use crate::resource::{Kind, Tags};
use crate::spec::{Binding, Profile, Reference, Resources, TaskSpec};
use crate::summary::Summary;

/// Each step has this label, with its Workspace's name. A list shows steps only if its selector names it.
pub const LABEL: &str = "ax.io/workspace";

/// How the planner starts its answer where it has given a goal up.
const GOAL_NOT_MET: &str = "Goal not met:";

const SETUP: &str = r#"exec 2>&1
for command do
  printf '+ %s\n' "$command"
  sh -c "$command" || { code=$?; printf 'exit code %s from: %s\n' "$code" "$command"; exit "$code"; }
done"#;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Resolve,
    Clone,
    Setup,
    Goal,
}

impl Stage {
    fn timeout(self) -> Duration {
        Duration::from_mins(match self {
            Self::Resolve => 5,
            Self::Clone | Self::Setup => 60,
            Self::Goal => 10,
        })
    }
}

impl std::fmt::Display for Stage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// Marks a run as a step. Only the server sets it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    /// The `uid` of the Workspace that it belongs to.
    pub workspace: RunId,
    pub stage: Stage,
    /// The hash of all that decides its result.
    pub key: String,
}

/// For whom steps are made, and what they may do.
#[derive(Debug, Clone)]
pub struct Terms {
    pub workspace: String,
    pub workspace_id: RunId,
    /// The owner wrote the Task. Nobody else may touch its steps, or gets their results.
    pub by_owner: bool,
    /// The owner also wrote all else that a step is made of, so it may reach private networks.
    pub trusted: bool,
    pub gateway: Option<Reference>,
    pub resources: Resources,
    pub timeout: Option<Span>,
}

/// The sandbox in which commands or a goal set up a workspace.
#[derive(Debug, Clone)]
pub struct Bench {
    pub path: String,
    pub profile: Profile,
    pub files: Files,
    /// Of the image, once a step has pinned it.
    pub digest: String,
}

/// A step that is wanted.
#[derive(Debug, Clone)]
pub struct Order {
    pub kind: Kind,
    pub name: String,
    pub step: Step,
    /// Such as "cloning URL".
    pub activity: String,
    /// The first events of its log. A conversation's turn follows them.
    pub events: Vec<Event>,
    /// What the planner is told.
    pub prompt: String,
    /// It may get something that only the owner may have.
    pub is_privileged: bool,
}

impl Terms {
    pub fn setup(&self, bench: &Bench, commands: &[String]) -> Order {
        let command = ["sh", "-c", SETUP, "setup"].map(String::from).into_iter().chain(commands.iter().cloned());
        self.order(Stage::Setup, "running its setup commands".into(), bench, command.collect(), String::new())
    }

    /// The planner's calls draw on the budget of `waiter`, the run with the id `run`, which is no part of the name. The
    /// planner also gets a copy of that run's limits, which still holds if the run is deleted while others wait.
    pub fn goal(&self, bench: &Bench, goal: &str, run: RunId, waiter: &Summary) -> Order {
        let prompt = format!(
            "Set up the workspace in {}, where your commands start, for an agent that comes after you. Files there and \
             in the home folder are kept; running processes are not. Nobody can answer questions. If you cannot meet \
             the goal, start your last answer with \"{GOAL_NOT_MET}\" and say why. The goal:\n\n{goal}",
            bench.path
        );
        let mut order = self.order(Stage::Goal, "working toward its goal".into(), bench, Vec::new(), prompt);
        if let Some(Event::Created(creation)) = order.events.first_mut() {
            let (limits, budget) = (&mut creation.spec.profile.budget, &waiter.spec.profile.budget);
            creation.draws_on = (budget.limits_calls() || waiter.budget_above().is_some()).then_some(run);
            *limits = budget.clone().changed(limits);
        }
        order
    }

    fn order(&self, stage: Stage, activity: String, bench: &Bench, command: Vec<String>, prompt: String) -> Order {
        let kind = if stage == Stage::Goal { Kind::Conversation } else { Kind::Task };
        let binding = Binding { name: self.workspace.clone(), path: bench.path.clone(), ..Binding::default() };
        let profile = Profile { gateway: self.gateway.clone(), ..bench.profile.clone() };
        let private_network = self.trusted && (profile.has_network() || !profile.image.is_empty());
        let is_privileged = private_network || profile.host_key().is_some();
        let mut spec = TaskSpec { command, profile, workspaces: vec![binding], ..TaskSpec::default() };

        let decisive = json!([self.workspace_id, self.by_owner, self.trusted, spec, bench.files, bench.digest, prompt]);
        let key = blake3::hash(decisive.to_string().as_bytes()).to_string();
        // No Task of a user's can have a dot in its name.
        let name = format!("{}.{stage}-{}", self.workspace, &key[..12]);
        let step = Step { workspace: self.workspace_id, stage, key };

        match stage {
            Stage::Setup | Stage::Goal => spec.profile.resources = self.resources.clone(),
            Stage::Resolve | Stage::Clone => spec.profile.resources.limits.disk = self.resources.limits.disk.clone(),
        }
        spec.profile.budget.timeout = Some(self.timeout.clone().unwrap_or_else(|| stage.timeout().into()));
        let tags = Tags { labels: [(LABEL.into(), self.workspace.clone())].into(), ..Tags::default() };
        let creation = Creation {
            files: bench.files.clone(),
            by_owner: self.by_owner,
            private_network,
            step: Some(step.clone()),
            ..Creation::new(kind, tags, spec)
        };
        let bound = Preparation { files: bench.files.clone(), names_host: self.by_owner, ..Preparation::default() };
        let events = [vec![Event::Created(Box::new(creation))], bound.events(&bench.digest)].concat();
        Order { kind, name, step, activity, events, prompt, is_privileged }
    }
}

impl Preparation {
    /// The events that bind a run to this, and to the very image that its files were set up in, if there is one.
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
    fn a_step_is_shared_only_where_its_inputs_and_its_rights_are_the_same() {
        let terms = Terms {
            workspace: "w".into(),
            workspace_id: RunId(uuid::Uuid::nil()),
            by_owner: true,
            trusted: true,
            gateway: None,
            resources: Resources::default(),
            timeout: None,
        };
        let bench =
            Bench { path: "/w".into(), profile: Profile::default(), files: Files::new(), digest: String::new() };
        let name = |terms: &Terms, bench: &Bench| terms.setup(bench, &["make".into()]).name;
        let patient = Terms { timeout: Some(Duration::from_secs(9).into()), ..terms.clone() };
        assert_eq!(name(&terms, &bench), name(&patient, &bench));
        let names = [
            name(&terms, &bench),
            terms.setup(&bench, &["make all".into()]).name,
            name(&Terms { trusted: false, ..terms.clone() }, &bench),
            name(&Terms { trusted: false, by_owner: false, ..terms.clone() }, &bench),
            name(&Terms { gateway: Some(Reference { name: "g".into() }), ..terms.clone() }, &bench),
            name(&Terms { workspace_id: RunId(uuid::Uuid::max()), ..terms.clone() }, &bench),
            name(&terms, &Bench { path: "/x".into(), ..bench.clone() }),
            name(&terms, &Bench { files: [("/w".into(), ObjectId([1; 32]))].into(), ..bench.clone() }),
            name(&terms, &Bench { profile: Profile { image: "a".into(), ..Profile::default() }, ..bench.clone() }),
        ];
        assert_eq!(HashSet::<&String>::from_iter(&names).len(), names.len());
        assert!(Kind::Task.check_name(&names[0]).is_err());
    }
}
