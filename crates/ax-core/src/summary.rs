//! The small fold over a log that lists and schedulers read. The store keeps it beside the log, as a cache.

mod status;

use serde::{Deserialize, Serialize};

pub use self::status::{Condition, ForkPoint, PendingApproval, Phase, Status};
use crate::Timestamp;
use crate::event::BatchEvent::BatchPlanned;
use crate::event::ConversationEvent::{
    AgentCalled, AgentOutput, AgentReturned, CallFailed, ChildOutput, ChildStarted, ModelCalled, SkillsFound,
    SleepEnded, SleepStarted, StepFinished, StepStarted, ToolFinished, ToolImages, ToolStarted, ToolsListed, TurnEnded,
    TurnStarted,
};
use crate::event::JobEvent::{ChildrenEnded, Ended, ModelChosen, Notified, Started};
use crate::event::TaskEvent::{
    ChildCreated, ConnectionOpened, Exited, Frozen, MemoryKept, MemoryLost, Replayed, RequestAnswered, RequestSent,
    StdinUsed, Superseded, SuspendFailed, Thawed,
};
use crate::event::{Agent, Asker, Creation, Entry, Event, Lent, Memory, Parent, Reason};
use crate::id::{RunId, Seq};
use crate::manifest::Reach;
use crate::message::is_default;
use crate::prepare::Step;
use crate::resource::{Kind, Tags};
use crate::spec::{Profile, Resources, TaskSpec};

pub const WORKSPACE_READY: &str = "WorkspaceReady";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub kind: Kind,
    pub created: Timestamp,
    pub tags: Tags,
    pub spec: TaskSpec,
    pub status: Status,
    pub need: Need,
    /// As in [`Creation`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub private_network: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub by_owner: bool,
    /// It was given something of the host by way of a Workspace or a Model.
    #[serde(default, skip_serializing_if = "is_default")]
    pub granted: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub lent: Option<Lent>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reach: Reach,
    #[serde(default, skip_serializing_if = "is_default")]
    pub parent: Option<Parent>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub draws_on: Option<RunId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub step: Option<Step>,
    /// For a batch: how many of its cases run at once.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parallel: Option<u32>,
    /// What the next start restores. No other checkpoint is kept from collection.
    #[serde(default, skip_serializing_if = "is_default")]
    pub memory: Option<Memory>,
    /// The stored output of the events up to this one is gone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub output_released: Seq,
    /// It is an earlier try of a batch's case.
    #[serde(default, skip_serializing_if = "is_default")]
    pub superseded: bool,
    /// Of the request that made the run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub idempotency_key: String,
}

/// What a run needs from a server in order to go on. Start-up reads only the runs that need a driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Need {
    Nothing,
    Driver,
    /// Admission by the queue.
    Room,
    /// A Workspace or Gateway to be applied, or a Workspace to be prepared.
    Resource,
    /// A client to bring a key.
    Key,
    Time(Timestamp),
}

/// The condition that says why a Task could not be suspended.
const SUSPENDED: &str = "Suspended";
/// The condition that says why the latest snapshot failed.
const FILES_SAVED: &str = "FilesSaved";
const MEMORY_KEPT: &str = "MemoryKept";

impl Summary {
    pub fn new(creation: &Creation, time: Timestamp) -> Self {
        let parent = creation.parent.as_ref().map(|parent| parent.name().to_owned()).unwrap_or_default();
        let mut summary = Self {
            kind: creation.kind,
            created: time,
            tags: creation.tags.clone(),
            spec: creation.spec.clone(),
            status: Status { parent, ..Status::default() },
            need: Need::Nothing,
            private_network: creation.private_network,
            by_owner: creation.by_owner,
            granted: false,
            lent: None,
            reach: Reach::default(),
            parent: creation.parent.clone(),
            draws_on: creation.draws_on,
            step: creation.step.clone(),
            parallel: None,
            memory: None,
            output_released: Seq(0),
            superseded: false,
            idempotency_key: creation.idempotency_key.clone(),
        };
        if summary.kind == Kind::Task {
            summary.go_on();
            summary.set_ready(time);
        }
        summary
    }

    /// The spec's profile, with what a Workspace lent it.
    pub fn profile(&self) -> Profile {
        let mut profile = self.spec.profile.clone();
        if let Some(lent) = self.lent.clone() {
            (profile.image, profile.resources) = (lent.image, lent.resources);
        }
        profile
    }

    /// What it is deleted with: the run that started it, the Workspace that it prepares, or its batch.
    pub fn belongs_to(&self) -> Option<RunId> {
        self.parent
            .as_ref()
            .map(|parent| parent.run)
            .or(self.step.as_ref().map(|step| step.workspace))
            .or(self.draws_on)
    }

    /// Whether the MCP servers of its Workspaces may be at private addresses.
    pub fn trusts_lent_rules(&self) -> bool {
        self.by_owner && self.reach.by_owner
    }

    pub fn resources(&self) -> &Resources {
        self.lent.as_ref().map_or(&self.spec.profile.resources, |lent| &lent.resources)
    }

    /// Whether an update to `spec` voids what the Task was prepared with. It can only before the first start.
    pub(crate) fn is_redefined_by(&self, spec: &TaskSpec) -> bool {
        self.kind == Kind::Task && TaskSpec::check_change(&self.spec, spec, true).is_err()
    }

    /// Whether `event` can change a summary. The events that come in floods cannot.
    pub fn heeds(event: &Event) -> bool {
        !matches!(
            event,
            Event::Created(_)
                | Event::FilesChanged { .. }
                | Event::Synced { .. }
                | Event::Output { .. }
                | Event::OutputStored(_)
                | Event::OutputDropped { .. }
                | Event::Egress { .. }
                | Event::ApprovalUsed { .. }
                | Event::Task(
                    StdinUsed | RequestSent(_) | RequestAnswered { .. } | ConnectionOpened { .. } | Replayed { .. }
                )
                | Event::Conversation(
                    AgentOutput { .. }
                        | AgentReturned { .. }
                        | ToolsListed(_)
                        | SkillsFound(_)
                        | ToolImages { .. }
                        | ToolStarted { .. }
                        | ToolFinished { .. }
                        | ChildStarted { .. }
                        | ChildOutput { .. }
                        | StepStarted { .. }
                        | StepFinished { .. }
                )
        )
    }

    pub fn apply(&mut self, entry: &Entry) {
        if !Self::heeds(&entry.event) {
            return;
        }
        self.note_grants(&entry.event);
        self.note_sharing(&entry.event);
        self.note_memory(&entry.event, entry.time);
        let (status, time) = (&mut self.status, entry.time);
        status.charge(&entry.event);
        status.note_approval(self.kind, entry);
        status.note_snapshots(&entry.event, time);
        status.note_preparation(&entry.event, time);
        // A step starts over, with all of its time.
        status
            .started_at
            .take_if(|_| self.step.is_some() && self.kind == Kind::Task && entry.event == Event::Interrupted);
        match &entry.event {
            Event::Forked(fork) => {
                let (agent, model, mut conditions) = (status.agent.clone(), status.model.take(), Vec::new());
                if self.kind == Kind::Task {
                    conditions = std::mem::take(&mut status.conditions);
                    conditions.retain(|condition| condition.kind != "Notified");
                }
                *status = Status { agent, model, conditions, ..Status::default() };
                status.forked_from = Some(ForkPoint { name: fork.source.clone(), seq: Seq(entry.seq.0 - 1) });
                if let Some(agent) = &fork.agent {
                    status.set_agent(agent);
                }
                status.enter(Phase::Completed, None, "");
                (self.created, self.tags, self.parent, self.need) = (time, fork.tags.clone(), None, Need::Nothing);
                (self.draws_on, self.step, self.parallel) = (None, None, None);
                self.idempotency_key.clone_from(&fork.idempotency_key);
                if let Some(spec) = &fork.spec {
                    self.spec.clone_from(spec);
                }
                if self.kind == Kind::Task {
                    self.go_on();
                } else if fork.mid_turn {
                    self.wait(Reason::Forked, "forked within a turn; resume it, or start another turn", None);
                }
            }
            Event::Imported if status.phase.is_ended() => self.need = Need::Nothing,
            Event::Imported => {
                (status.phase, status.pending_approval, status.children) = (Phase::Pending, None, 0);
                self.wait(Reason::Imported, "imported unfinished; resume it to go on", None);
            }
            Event::Updated { tags, spec } => {
                (self.tags, self.spec) = (tags.clone(), (**spec).clone());
                match (status.phase, status.reason) {
                    (Phase::Suspended, Some(Reason::BudgetExceeded))
                        if self.kind == Kind::Task && spec.profile.budget.exhausted_by(status.spend()).is_none() =>
                    {
                        self.go_on();
                    }
                    (Phase::Suspended, Some(Reason::Idle | Reason::Sleeping)) if spec.suspend => self.go_on(),
                    (Phase::Pending, Some(Reason::BackOff)) if !spec.suspend => {}
                    (Phase::Pending, _) | (Phase::Suspended, Some(Reason::TaskSuspended)) => self.go_on(),
                    _ => {}
                }
            }
            Event::Waiting { reason, message, until } => self.wait(*reason, message, *until),
            Event::Conversation(AgentCalled { .. }) | Event::Interrupted if status.reason == Some(Reason::Sleeping) => {
            }
            Event::Resumed
            | Event::Interrupted
            | Event::Conversation(SleepEnded | ModelCalled | AgentCalled { .. }) => {
                self.go_on();
            }
            Event::OutputReleased { through, .. } => self.output_released = *through,
            Event::Task(Superseded) => self.supersede(),
            Event::CancelRequested => self.need = Need::Driver,
            Event::DeleteRequested => status.enter(Phase::Terminating, None, ""),
            Event::Prepared(preparation) => {
                preparation.conditions.iter().for_each(|condition| status.set_condition(condition.clone(), time));
            }
            Event::Job(Started) => {
                status.enter_running();
                status.conditions.retain(|condition| condition.kind != SUSPENDED);
                status.started_at.get_or_insert(time);
                (status.attempts, status.exit_code, self.need) = (status.attempts + 1, None, Need::Driver);
            }
            Event::Task(Frozen { waiting }) if (status.phase, status.reason) == (Phase::Running, None) => {
                let why = if *waiting { "it waits for an answer at its gateway" } else { "it is idle" };
                status.enter(Phase::Running, Some(Reason::Frozen), why);
            }
            Event::Task(Thawed) if status.reason == Some(Reason::Frozen) => status.enter(Phase::Running, None, ""),
            Event::Task(SuspendFailed { message }) => {
                status.set_condition(Condition::new(SUSPENDED, false, Reason::SnapshotFailed, message), time);
                self.spec.suspend = false;
            }
            Event::Task(Exited { exit_code }) => status.exit_code = Some(*exit_code),
            Event::Job(Ended(outcome)) | Event::Conversation(TurnEnded(outcome)) => {
                status.end(outcome, time);
                self.need =
                    if self.spec.notify.is_some() || status.children > 0 { Need::Driver } else { Need::Nothing };
            }
            Event::Task(ChildCreated { .. }) => status.children += 1,
            Event::Batch(BatchPlanned { cases, parallel }) => {
                (status.children, status.finished_at, self.parallel) = (*cases, None, Some(*parallel));
                self.go_on();
            }
            Event::Job(ChildrenEnded) if self.spec.notify.is_none() => self.need = Need::Nothing,
            Event::Job(Notified { error, retry_at }) => {
                let reason = if error.is_some() { "PostFailed" } else { "Posted" };
                let message = error.clone().unwrap_or_default();
                status.set_condition(Condition::new("Notified", error.is_none(), reason, message), time);
                self.need = retry_at.map_or(Need::Nothing, Need::Time);
            }
            Event::Conversation(TurnStarted(start)) => {
                status.set_agent(&start.agent);
                (status.started_at, status.finished_at, status.pending_approval) = (Some(time), None, None);
                self.go_on();
            }
            Event::Job(ModelChosen(settings)) => status.model = Some(settings.model.clone()),
            Event::Conversation(CallFailed { error, .. }) if status.phase == Phase::Running => {
                status.enter(Phase::Running, Some(Reason::BackOff), error);
            }
            Event::ApprovalRequested(_) if self.kind == Kind::Task => status.enter_running(),
            Event::ApprovalRequested(question) => {
                self.wait(Reason::AwaitingApproval, &question.question, None);
                // A command waits for the answer, so after a crash a driver has to log that it is gone.
                if matches!(question.asker, Asker::Request { .. }) {
                    self.need = Need::Driver;
                }
            }
            Event::ApprovalDecided { .. } => {
                status.pending_approval = None;
                if self.kind != Kind::Task {
                    self.go_on();
                } else if status.phase == Phase::Running {
                    status.enter(Phase::Running, None, "");
                }
            }
            Event::Conversation(SleepStarted { until, .. }) => {
                self.wait(Reason::Sleeping, &format!("until {until:.0}"), Some(*until))
            }
            _ => {}
        }
        if self.status.phase == Phase::Terminating {
            self.need = Need::Driver;
        }
        if self.kind == Kind::Task {
            self.set_ready(time);
        }
    }

    /// Memory is restored at most once, and only by the run that it came from.
    fn note_memory(&mut self, event: &Event, time: Timestamp) {
        match event {
            Event::Task(MemoryKept(memory)) => {
                self.memory = Some(*memory);
                self.status.set_condition(Condition::new(MEMORY_KEPT, true, "Checkpointed", ""), time);
            }
            Event::Task(MemoryLost { message }) => {
                self.memory = None;
                self.status.set_condition(Condition::new(MEMORY_KEPT, false, "FilesOnly", message), time);
            }
            Event::Forked(_) | Event::Imported => {
                self.memory = None;
                self.status.conditions.retain(|condition| condition.kind != MEMORY_KEPT);
            }
            // The command starts anew, so what the condition says of an earlier suspension no longer holds.
            Event::Job(Started) if self.memory.is_none() => {
                self.status.conditions.retain(|condition| condition.kind != MEMORY_KEPT || condition.status != "True");
            }
            Event::Job(Started | Ended(_)) => self.memory = None,
            _ => {}
        }
    }

    /// Keeps track of who wrote the run, and of what it got from the resources that it names.
    fn note_grants(&mut self, event: &Event) {
        let names_host = |agent: &Agent| {
            agent.settings().and_then(|model| model.source.as_ref()).is_some_and(|source| source.names_host)
        };
        match event {
            Event::Authored { by_owner, private_network } => {
                (self.by_owner, self.private_network) = (*by_owner, *private_network);
            }
            Event::Updated { spec, .. } if self.is_redefined_by(spec) => {
                (self.lent, self.reach, self.status.model) = Default::default();
                self.status.conditions.retain(|condition| condition.kind == "Ready");
            }
            Event::Prepared(preparation) if preparation.bound => {
                self.granted |= preparation.names_host;
                self.lent.clone_from(&preparation.lent);
                self.reach.clone_from(&preparation.reach);
            }
            Event::Job(ModelChosen(model)) => {
                self.granted |= model.source.as_ref().is_some_and(|source| source.names_host)
            }
            Event::Conversation(TurnStarted(start)) => self.granted |= names_host(&start.agent),
            Event::Forked(fork) => self.granted |= fork.agent.as_ref().is_some_and(names_host),
            _ => {}
        }
    }

    /// Nothing holds the run back any more: a turn runs, and a Task joins the queue.
    fn go_on(&mut self) {
        if let Some(PendingApproval { action, .. }) = self.status.pending_approval.clone()
            && self.kind != Kind::Task
        {
            self.wait(Reason::AwaitingApproval, &action, None);
        } else if self.kind == Kind::Conversation {
            self.status.enter(Phase::Running, None, "");
            self.need = Need::Driver;
        } else if self.spec.suspend {
            self.wait(Reason::TaskSuspended, "", None);
        } else {
            let reserved = self.resources().reserved();
            let amounts = [("cpu", reserved.cpu), ("memory", reserved.memory)];
            let amounts = amounts.into_iter().filter_map(|(name, amount)| Some(format!(" and {name} {}", amount?)));
            let amounts: String = amounts.collect();
            self.wait(
                Reason::Queued,
                &format!("waiting for a free slot{amounts}, on the server or under a quota"),
                None,
            );
        }
    }

    fn wait(&mut self, reason: Reason, message: &str, until: Option<Timestamp>) {
        let (phase, need) = match reason {
            Reason::Queued | Reason::PullingImage if self.kind == Kind::Task => (Phase::Pending, Need::Room),
            Reason::PullingImage => (Phase::Running, Need::Driver),
            Reason::Preparing | Reason::WorkspaceMissing | Reason::GatewayMissing | Reason::ModelMissing => {
                (Phase::Pending, Need::Resource)
            }
            Reason::BackOff | Reason::Batched => (Phase::Pending, Need::Nothing),
            Reason::CredentialMissing => (Phase::Suspended, Need::Key),
            _ => (Phase::Suspended, Need::Nothing),
        };
        self.status.enter(phase, Some(reason), message);
        self.need = until.map_or(need, Need::Time);
    }

    fn set_ready(&mut self, time: Timestamp) {
        let Status { phase, reason, .. } = self.status;
        let reason = reason.map_or_else(|| format!("Task{phase}"), |reason| reason.to_string());
        self.status.set_condition(Condition::new("Ready", phase == Phase::Running, reason, ""), time);
    }
}

/// `reason` is always there in JSON, and is empty where there is none.
mod empty_for_none {
    use serde::de::IntoDeserializer;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use crate::event::Reason;

    pub(super) fn serialize<S: Serializer>(reason: &Option<Reason>, serializer: S) -> Result<S::Ok, S::Error> {
        match reason {
            Some(reason) => reason.serialize(serializer),
            None => serializer.serialize_str(""),
        }
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Reason>, D::Error> {
        let text = String::deserialize(deserializer)?;
        (!text.is_empty()).then(|| Reason::deserialize(text.into_deserializer())).transpose()
    }
}
