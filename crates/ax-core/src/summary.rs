//! The small fold over a log that lists and schedulers read. The store keeps it beside the log, as a cache.

mod budget;
mod fold;
mod schedule;
mod status;

use serde::{Deserialize, Serialize};

pub use self::schedule::{CLOCK_CORRECTION, Occurrence, ScheduleStatus};
pub use self::status::{ForkPoint, PendingApproval, Phase, Progress, RunDocument, Status};
use crate::event::{Attempt, Creation, Memory, Parent, SavedMemory, StageId, WorkspaceDefaults};
use crate::id::{RunId, Seq};
use crate::manifest::McpEgress;
use crate::message::is_default;
use crate::resource::{Kind, Tags};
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

    /// The memory that a live fork at `seq` goes on from, if one can still be made.
    pub fn memory_saved_at(&self, seq: Seq, now: Timestamp) -> Option<Memory> {
        self.saved_memory.iter().find(|(at, saved)| *at == seq && now < saved.until).map(|(_, saved)| saved.memory)
    }

    /// The checkpoints that can still be restored. Garbage collection keeps no others.
    pub fn needed_memory(&self, now: Timestamp) -> Vec<Memory> {
        let for_forks = self.saved_memory.iter().filter(|(_, saved)| now < saved.until);
        for_forks.map(|(_, saved)| saved.memory).chain(self.memory).collect()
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
