//! The small fold over a log that lists and schedulers read. The store keeps it beside the log, as a cache.

mod budget;
mod schedule;
mod status;

use serde::{Deserialize, Serialize};

pub use self::schedule::{CLOCK_CORRECTION, Occurrence, ScheduleStatus};
pub use self::status::{ForkPoint, PendingApproval, Phase, Progress, RunDocument, Status};
use crate::event::BatchEvent::BatchPlanned;
use crate::event::ConversationEvent::{
    AgentCalled, AgentOutput, AgentReturned, CallFailed, ChildOutput, ChildStarted, ModelCalled, SkillsFound,
    SleepEnded, SleepStarted, StepFinished, StepStarted, ToolFinished, ToolImages, ToolStarted, ToolsListed, TurnEnded,
    TurnStarted,
};
use crate::event::JobEvent::{ChildrenEnded, Ended, ModelChosen, Notified, Started};
use crate::event::SandboxEvent::{
    CommandFinished, CommandStarted, Extended, FilesEdited, MemorySaved, ProcessesLost, ProcessesStopped, Rewound,
};
use crate::event::TaskEvent::{
    ChildCreated, ConnectionOpened, Exited, Frozen, MemoryKept, MemoryLost, OccurrenceEnded, OccurrencePlanned,
    OccurrenceStarted, Replayed, RequestAnswered, RequestSent, StdinUsed, Superseded, SuspendFailed, Thawed,
};
use crate::event::{
    Agent, Asker, Attempt, Creation, Entry, Event, Memory, Parent, Reason, SavedMemory, StageId, WorkspaceDefaults,
};
use crate::id::{RunId, Seq};
use crate::manifest::McpEgress;
use crate::message::is_default;
use crate::resource::{Condition, Kind, Tags};
use crate::spec::{Profile, Resources, TaskSpec};
use crate::{Timestamp, later};

/// The label of each case of a batch. Its value is the batch's name.
pub const BATCH_LABEL: &str = "batch";
/// The label of each verifier. Its value is the batch's name.
pub const VERIFIER_LABEL: &str = "verifier-in";
/// The label that replaces one of those two on a Task whose place another has taken.
pub const SUPERSEDED_LABEL: &str = "superseded-in";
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
    /// This and `by_owner` mean the same as in [`Creation`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub private_network: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub by_owner: bool,
    /// The run got access to something on the host through a Workspace or a Model.
    #[serde(default, skip_serializing_if = "is_default")]
    pub granted: bool,
    #[serde(rename = "lent", default, skip_serializing_if = "is_default")]
    pub defaults: Option<WorkspaceDefaults>,
    #[serde(rename = "reach", default, skip_serializing_if = "is_default")]
    pub mcp_egress: McpEgress,
    #[serde(default, skip_serializing_if = "is_default")]
    pub parent: Option<Parent>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub draws_on: Option<RunId>,
    #[serde(rename = "step", default, skip_serializing_if = "is_default")]
    pub stage: Option<StageId>,
    /// The pin of its image, once it has one. Earlier versions left this out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub image_digest: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempt: Option<Box<Attempt>>,
    /// For a batch: how many of its cases run at once.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parallel: Option<u32>,
    /// The checkpoint that the next start restores.
    #[serde(default, skip_serializing_if = "is_default")]
    pub memory: Option<Memory>,
    /// The checkpoints for live forks, each with the event that it was logged by. Some may have expired.
    #[serde(default, skip_serializing_if = "is_default")]
    pub saved_memory: Vec<(Seq, SavedMemory)>,
    /// The stored output of the events up to this one is gone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub output_released: Seq,
    /// The run is an earlier attempt at a batch's case.
    #[serde(default, skip_serializing_if = "is_default")]
    pub superseded: bool,
    /// For a fork, the same as in [`Fork`](crate::event::Fork).
    #[serde(default, skip_serializing_if = "is_default")]
    pub lineage: Vec<RunId>,
    /// The idempotency key of the request that created the run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub idempotency_key: String,
}

/// What a run needs from a server in order to go on. Start-up reads only the runs that need a driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Need {
    Nothing,
    Driver,
    /// The run waits in the queue.
    #[serde(rename = "room")]
    Admission,
    /// The run waits for a Workspace or a Gateway to be applied, or for a Workspace to be prepared.
    Resource,
    /// The run waits for a client to supply a model's key.
    Key,
    Time(Timestamp),
}

/// The condition that says why a Task could not be suspended.
const SUSPENDED: &str = "Suspended";
/// The condition that says why the latest snapshot failed.
const FILES_SAVED: &str = "FilesSaved";
const MEMORY_KEPT: &str = "MemoryKept";
const DISK_FULL: &str = "the server's disk is full, and the run goes on once there is room; see `ax df`";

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
            granted: creation.snapshot.as_ref().is_some_and(|snapshot| snapshot.owner_only),
            defaults: None,
            mcp_egress: McpEgress::default(),
            parent: creation.parent.clone(),
            draws_on: creation.draws_on,
            stage: creation.stage.clone(),
            image_digest: creation.snapshot.as_ref().map(|it| it.image_digest.clone()).unwrap_or_default(),
            attempt: creation.attempt.clone(),
            parallel: None,
            memory: None,
            saved_memory: Vec::new(),
            output_released: Seq(0),
            superseded: false,
            lineage: Vec::new(),
            idempotency_key: creation.idempotency_key.clone(),
        };
        if summary.kind.is_job() {
            summary.status.schedule = summary.spec.schedule.as_ref().map(|_| ScheduleStatus::new(time));
            summary.start_ttl();
            summary.proceed();
            summary.set_ready(time);
        }
        summary
    }

    /// The spec's profile, with the defaults that a Workspace supplied.
    pub fn profile(&self) -> Profile {
        let mut profile = self.spec.profile.clone();
        if let Some(defaults) = self.defaults.clone() {
            (profile.image, profile.resources) = (defaults.image, defaults.resources);
        }
        profile
    }

    /// The owner whose deletion also deletes this run: its parent, the Workspace that it prepares, or its batch.
    pub fn belongs_to(&self) -> Option<RunId> {
        self.parent
            .as_ref()
            .map(|parent| parent.run)
            .or(self.stage.as_ref().map(|stage| stage.workspace))
            .or(self.draws_on)
    }

    pub fn is_build_step(&self) -> bool {
        self.stage.as_ref().is_some_and(|id| id.stage == crate::event::Stage::Build)
    }

    /// Whether the MCP servers of its Workspaces may be at private addresses.
    pub fn trusts_mcp_egress(&self) -> bool {
        self.by_owner && self.mcp_egress.by_owner
    }

    pub fn resources(&self) -> &Resources {
        self.defaults.as_ref().map_or(&self.spec.profile.resources, |defaults| &defaults.resources)
    }

    /// Whether an update to `spec` invalidates the Task's preparation. Such an update is accepted only before the first
    /// start.
    pub(crate) fn is_redefined_by(&self, spec: &TaskSpec) -> bool {
        self.kind.is_job() && TaskSpec::check_change(&self.spec, spec, true).is_err()
    }

    /// When a job is ended: at its timeout, or when its time to live runs out.
    pub fn deadline(&self) -> Option<Timestamp> {
        let timeout = self.status.started_at.zip(self.spec.profile.budget.timeout.as_ref());
        let throttled = std::time::Duration::from_millis(self.status.throttled_milliseconds);
        let timeout = timeout.map(|(start, timeout)| later(start, timeout.duration().saturating_add(throttled)));
        timeout.into_iter().chain(self.status.expires_at).min()
    }

    /// When a timer has to wake the run. A Sandbox's time to live also runs out while it waits for something else.
    pub fn wake_at(&self) -> Option<Timestamp> {
        match self.need {
            Need::Time(time) => Some(time),
            Need::Admission | Need::Resource | Need::Key => self.status.expires_at,
            Need::Nothing | Need::Driver => None,
        }
    }

    /// Whether `event` can change a summary. The most frequent events cannot, which spares the store a write for each.
    pub fn is_affected_by(event: &Event) -> bool {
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
                | Event::Sandbox(CommandStarted(_) | CommandFinished(_) | FilesEdited(_))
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
        if !Self::is_affected_by(&entry.event) {
            return;
        }
        self.note_grants(&entry.event);
        self.note_sharing(&entry.event);
        self.note_schedule(entry);
        self.note_memory(&entry.event, entry.time);
        self.note_saved_memory(entry);
        let (status, time) = (&mut self.status, entry.time);
        status.charge(&entry.event);
        status.note_approval(self.kind, entry);
        status.note_snapshots(&entry.event, time);
        status.note_preparation(&entry.event, time);
        status.note_batch(&entry.event, time);
        // An interrupted preparation stage starts over with its full timeout. So does a batch's Task, whose score must not
        // depend on how long a server was away or a budget was used up.
        let starts_over = match entry.event {
            Event::Interrupted => self.attempt.is_some() || (self.stage.is_some() && self.kind.is_job()),
            Event::Waiting { reason: Reason::BudgetExceeded, .. } => self.attempt.is_some(),
            _ => false,
        };
        status.started_at.take_if(|_| starts_over);
        match &entry.event {
            Event::Forked(fork) => {
                let (agent, model, mut conditions) = (status.agent.clone(), status.model.take(), Vec::new());
                if self.kind.is_job() {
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
                (self.draws_on, self.stage, self.attempt, self.parallel) = (None, None, None, None);
                self.lineage.clone_from(&fork.lineage);
                self.idempotency_key.clone_from(&fork.idempotency_key);
                if let Some(spec) = &fork.spec {
                    self.spec.clone_from(spec);
                }
                self.start_ttl();
                if self.kind == Kind::Sandbox {
                    self.wait(Reason::Forked, "its first call starts it", None);
                } else if self.kind == Kind::Task {
                    self.proceed();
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
                self.set_paused(spec.paused, time);
                (self.tags, self.spec) = (tags.clone(), (**spec).clone());
                let status = &self.status;
                match (status.phase, status.reason) {
                    (Phase::Suspended, Some(Reason::BudgetExceeded))
                        if self.kind.is_job() && !self.is_out_of_own_budget() =>
                    {
                        self.proceed();
                    }
                    (Phase::Suspended, Some(Reason::Scheduled | Reason::BudgetExceeded))
                        if status.schedule.is_some() =>
                    {
                        self.wait_for_schedule();
                    }
                    (Phase::Suspended, Some(Reason::Idle | Reason::Sleeping)) if spec.suspend || spec.paused => {
                        self.proceed();
                    }
                    (Phase::Pending, Some(Reason::BackOff)) if !spec.suspend => {}
                    (Phase::Pending, _)
                    | (Phase::Suspended, Some(Reason::TaskSuspended | Reason::Paused | Reason::Scheduled)) => {
                        self.proceed()
                    }
                    _ => {}
                }
            }
            Event::Waiting { reason, message, until } => self.wait(*reason, message, *until),
            Event::Conversation(AgentCalled { .. }) | Event::Interrupted if status.reason == Some(Reason::Sleeping) => {
            }
            Event::Resumed
            | Event::Interrupted
            | Event::Conversation(SleepEnded | ModelCalled | AgentCalled { .. }) => {
                self.proceed();
            }
            Event::Task(OccurrencePlanned { .. }) => self.wait_for_schedule(),
            Event::Task(OccurrenceStarted { .. }) => self.proceed(),
            // Even a Task that is to be suspended needs a driver first, which ends its children.
            Event::Task(OccurrenceEnded(_)) => self.wait(Reason::Scheduled, "", None),
            Event::DiskFull => status.enter(status.phase, Some(Reason::DiskFull), DISK_FULL),
            Event::DiskFreed if status.phase == Phase::Running => status.enter_running(),
            Event::DiskFreed => self.proceed(),
            Event::OutputReleased { through, .. } => self.output_released = *through,
            Event::Task(Superseded) => self.supersede(),
            Event::Sandbox(ProcessesLost) => status.processes_lost_at = entry.seq,
            Event::Sandbox(Extended { until }) => self.expire_at(Some(*until)),
            Event::Sandbox(ProcessesStopped) => status.enter(Phase::Running, Some(Reason::Paused), ""),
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
                self.set_paused(false, time);
            }
            Event::Task(Exited { exit_code }) => status.exit_code = Some(*exit_code),
            Event::Job(Ended(outcome)) | Event::Conversation(TurnEnded(outcome)) => {
                status.end(outcome, time);
                self.need =
                    if self.spec.notify.is_some() || status.children > 0 { Need::Driver } else { Need::Nothing };
            }
            Event::Task(ChildCreated { .. }) => status.children += 1,
            Event::Batch(BatchPlanned { cases, parallel, .. }) => {
                (status.children, status.finished_at, self.parallel) = (*cases, None, Some(*parallel));
                self.proceed();
            }
            Event::Job(ChildrenEnded) if status.schedule.is_some() && !status.phase.is_ended() => {}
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
                self.proceed();
            }
            Event::Job(ModelChosen(settings)) => status.model = Some(settings.model.clone()),
            Event::Conversation(CallFailed { error, .. }) if status.phase == Phase::Running => {
                status.enter(Phase::Running, Some(Reason::BackOff), error);
            }
            Event::ApprovalRequested(_) if self.kind.is_job() => status.enter_running(),
            Event::ApprovalRequested(question) => {
                self.wait(Reason::AwaitingApproval, &question.question, None);
                // A command waits for the answer, so after a crash a driver has to log that it is gone.
                if matches!(question.asker, Asker::Request { .. }) {
                    self.need = Need::Driver;
                }
            }
            Event::ApprovalDecided { .. } => {
                status.pending_approval = None;
                if !self.kind.is_job() {
                    self.proceed();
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
        if self.kind.is_job() {
            self.set_ready(time);
        }
    }

    /// The memory that a live fork at `seq` goes on from, if one can still be made.
    pub fn memory_saved_at(&self, seq: Seq, now: Timestamp) -> Option<Memory> {
        self.saved_memory.iter().find(|(at, saved)| *at == seq && now < saved.until).map(|(_, saved)| saved.memory)
    }

    /// The checkpoints that can still be restored. Garbage collection keeps no others.
    pub fn needed_memory(&self, now: Timestamp) -> Vec<Memory> {
        let for_forks = self.saved_memory.iter().filter(|(_, saved)| now < saved.until);
        for_forks.map(|(_, saved)| saved.memory).chain(self.memory).collect()
    }

    fn note_saved_memory(&mut self, Entry { seq, time, event, .. }: &Entry) {
        self.saved_memory.retain(|(_, saved)| *time < saved.until);
        match event {
            Event::Sandbox(MemorySaved(saved)) => self.saved_memory.push((*seq, **saved)),
            Event::Forked(_) | Event::Imported => self.saved_memory.clear(),
            _ => {}
        }
    }

    /// A run restores its memory at most once. A fork inherits none: a live one is given its own.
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
            Event::Forked(_) | Event::Imported | Event::Sandbox(Rewound(_)) => {
                self.memory = None;
                self.status.conditions.retain(|condition| condition.kind != MEMORY_KEPT);
            }
            // The command starts from scratch, so the condition about an earlier checkpoint no longer applies.
            Event::Job(Started) if self.memory.is_none() => {
                self.status.conditions.retain(|condition| condition.kind != MEMORY_KEPT || condition.status != "True");
            }
            Event::Job(Started | Ended(_)) | Event::Task(OccurrenceEnded(_)) => self.memory = None,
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
                (self.defaults, self.mcp_egress, self.status.model, self.image_digest) = Default::default();
                self.status.conditions.retain(|condition| condition.kind == "Ready");
            }
            Event::Prepared(preparation) if preparation.bound => {
                self.granted |= preparation.names_host;
                self.defaults.clone_from(&preparation.defaults);
                self.mcp_egress.clone_from(&preparation.mcp_egress);
            }
            Event::Prepared(preparation) => self.image_digest.clone_from(&preparation.image),
            Event::Job(ModelChosen(model)) => {
                self.granted |= model.source.as_ref().is_some_and(|source| source.names_host)
            }
            Event::Conversation(TurnStarted(start)) => self.granted |= names_host(&start.agent),
            Event::Forked(fork) => self.granted |= fork.agent.as_ref().is_some_and(names_host),
            _ => {}
        }
    }

    /// Nothing holds the run back any more: a turn runs, and a Task joins the queue.
    fn proceed(&mut self) {
        if let Some(PendingApproval { action, .. }) = self.status.pending_approval.clone()
            && !self.kind.is_job()
        {
            self.wait(Reason::AwaitingApproval, &action, None);
        } else if self.kind == Kind::Conversation {
            self.status.enter(Phase::Running, None, "");
            self.need = Need::Driver;
        } else if self.spec.suspend {
            self.wait(Reason::TaskSuspended, "", None);
        } else if self.spec.paused {
            self.wait(Reason::Paused, "", None);
        } else if let Some(ScheduleStatus { current: None, next_at, .. }) = self.status.schedule.as_deref() {
            let message = next_at.map(|time| format!("until {time:.0}")).unwrap_or_default();
            self.wait(Reason::Scheduled, &message, None);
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
            Reason::Queued | Reason::PullingImage if self.kind.is_job() => (Phase::Pending, Need::Admission),
            Reason::PullingImage => (Phase::Running, Need::Driver),
            Reason::Preparing | Reason::WorkspaceMissing | Reason::GatewayMissing | Reason::ModelMissing => {
                (Phase::Pending, Need::Resource)
            }
            Reason::BackOff | Reason::Batched => (Phase::Pending, Need::Nothing),
            Reason::CredentialMissing => (Phase::Suspended, Need::Key),
            _ => (Phase::Suspended, Need::Nothing),
        };
        self.status.enter(phase, Some(reason), message);
        let expiry = self.status.expires_at.filter(|_| need == Need::Nothing);
        self.need =
            until.into_iter().chain(expiry).chain(self.schedule_ends_wait(reason)).min().map_or(need, Need::Time);
    }

    /// Goes on with the wait of a scheduled Task whose next time has changed.
    fn wait_for_schedule(&mut self) {
        match self.status.reason {
            Some(Reason::BudgetExceeded) => self.wait(Reason::BudgetExceeded, &self.status.message.clone(), None),
            _ => self.proceed(),
        }
    }

    fn start_ttl(&mut self) {
        self.status.expires_at = self.expiry_from(self.created);
    }

    fn expiry_from(&self, start: Timestamp) -> Option<Timestamp> {
        self.spec.ttl.as_ref().filter(|_| !self.spec.paused).map(|ttl| later(start, ttl.duration()))
    }

    fn expire_at(&mut self, expiry: Option<Timestamp>) {
        self.status.expires_at = expiry;
        if matches!(self.need, Need::Nothing | Need::Time(_)) {
            self.need = self.deadline().map_or(Need::Nothing, Need::Time);
        }
    }

    /// A paused Sandbox does not expire, and gets its whole time to live anew when it goes on.
    fn set_paused(&mut self, paused: bool, time: Timestamp) {
        if std::mem::replace(&mut self.spec.paused, paused) == paused || self.status.phase.is_ended() {
            return;
        }
        self.expire_at(self.expiry_from(time));
        if (self.status.phase, self.status.reason) == (Phase::Running, Some(Reason::Paused)) {
            self.status.enter(Phase::Running, None, "");
        }
    }

    fn supersede(&mut self) {
        self.superseded = true;
        let batch = self.tags.labels.remove(BATCH_LABEL).or_else(|| self.tags.labels.remove(VERIFIER_LABEL));
        self.tags.labels.extend(batch.map(|batch| (SUPERSEDED_LABEL.into(), batch)));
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
