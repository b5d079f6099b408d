//! The events of a run. Their JSON form is both the stored format and the public one, so it may only grow.

mod batch;
mod conversation;
mod creation;
mod job;
mod json;
mod outcome;
mod task;
mod turn;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::batch::BatchEvent;
pub use self::conversation::ConversationEvent;
pub use self::creation::{Console, Creation, Fork, Lent, Parent, Preparation};
pub use self::job::JobEvent;
pub use self::outcome::{CallOutcome, Outcome, Reason};
pub use self::task::TaskEvent;
pub use self::turn::{Agent, Asker, Delegate, ModelSettings, ModelSource, Omission, Question, TurnStart};
use crate::Timestamp;
use crate::budget::{Balance, BudgetHolder, Spend};
use crate::data::Data;
use crate::egress::{Decision, HeldRequest};
use crate::id::{RunId, Seq, SnapshotId};
use crate::message::is_default;
use crate::output::Chunk;
use crate::prepare::Stage;
use crate::resource::Tags;
use crate::spec::TaskSpec;

/// All the durable files of a sandbox: a snapshot for each path at which it has a volume.
pub type Files = BTreeMap<String, SnapshotId>;

/// The processes of a suspended Task, and its `/tmp`. Unlike files, they are stored only until it has gone on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub checkpoint: SnapshotId,
    pub tmp: SnapshotId,
}

impl Memory {
    pub fn snapshots(self) -> [SnapshotId; 2] {
        [self.checkpoint, self.tmp]
    }
}

/// An event at its place in a log.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub seq: Seq,
    pub time: Timestamp,
    /// The authenticated caller whose request caused it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub by: Option<String>,
    #[serde(flatten)]
    pub event: Event,
}

/// What a store keeps of an entry beside its `seq` and its time.
#[derive(Serialize, Deserialize)]
struct Body<By, Of> {
    by: By,
    #[serde(flatten)]
    event: Of,
}

impl Entry {
    pub fn body(&self) -> serde_json::Result<String> {
        match &self.by {
            Some(by) => serde_json::to_string(&Body { by, event: &self.event }),
            None => serde_json::to_string(&self.event),
        }
    }

    pub fn from_body(seq: Seq, time: Timestamp, body: &str) -> serde_json::Result<Self> {
        // Most events have no caller, and are read faster without looking for one.
        let Body { by, event } = match body.starts_with(r#"{"by":"#) {
            true => serde_json::from_str(body)?,
            false => Body { by: None, event: serde_json::from_str(body)? },
        };
        Ok(Self { seq, time, by, event })
    }
}

/// The events that any kind of run can have, and a variant for the events of each kind.
///
/// The derives cover only the former. `remote = "Self"` makes them inherent functions, on which the `json` module builds
/// `Serialize` and `Deserialize`. Other code must call the traits, and never `Event::deserialize`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self", tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum Event {
    /// The first event of every log.
    Created(Box<Creation>),
    /// From here on this log is a fork's own.
    Forked(Box<Fork>),
    /// The events before this one came from an export, and left the run unfinished.
    Imported,
    Updated {
        #[serde(flatten)]
        tags: Tags,
        spec: Box<TaskSpec>,
    },
    /// The update that follows is by another author than the spec before it. The fields are as in [`Creation`].
    Authored {
        by_owner: bool,
        private_network: bool,
    },
    /// The run does nothing until `until`, or until something mends `reason`.
    Waiting {
        reason: Reason,
        message: String,
        #[serde(default, skip_serializing_if = "is_default")]
        until: Option<Timestamp>,
    },
    Resumed,
    /// The server stopped or crashed while the run was at work.
    Interrupted,
    /// Files changed outside a tool call.
    FilesChanged {
        files: Files,
    },
    /// The files at this moment, for readers and forks. A rollback does not return to them, so they may be logged in the
    /// middle of a tool call. It also ends a `SnapshotFailed`.
    SnapshotTaken {
        files: Files,
    },
    /// The sandbox's files could not be saved, so the log's latest are older than the sandbox's.
    SnapshotFailed {
        message: String,
    },
    /// After a pull or a push, a user's folder and a workspace have `base` in common.
    Synced {
        folder: String,
        workspace: String,
        base: SnapshotId,
        /// For a push, what they had in common before it. The difference is the user's edits.
        #[serde(default, skip_serializing_if = "is_default")]
        before: Option<SnapshotId>,
        /// For a pull, the id of the receipt that its client keeps.
        #[serde(default, skip_serializing_if = "is_default")]
        receipt: String,
    },
    /// What a Task's command printed; or, with `call`, a tool's output that was too long for the model.
    Output {
        stream: Stream,
        #[serde(default, skip_serializing_if = "is_default")]
        call: Option<String>,
        #[serde(flatten)]
        data: Data,
    },
    /// The same, past what the log itself holds. A follower is shown it as `output`, or as `output_dropped` once it is gone.
    OutputStored(Box<Chunk>),
    /// The stored output up to event `through` was given up, since the run has more than its disk limit.
    OutputReleased {
        through: Seq,
        bytes: u64,
        snapshots: Vec<SnapshotId>,
    },
    /// A gap in the output.
    OutputDropped {
        bytes: u64,
    },
    CancelRequested,
    DeleteRequested,
    /// The run waits for this step of a Workspace's preparation, which is `KIND/NAME`.
    Preparing {
        stage: Stage,
        step: String,
        run: RunId,
        message: String,
    },
    /// A Task's workspaces, or a run's image, were resolved, once and for all.
    Prepared(Box<Preparation>),
    /// What the gateway decided. With `repeats`, it decided the same that many more times since it was logged.
    Egress {
        #[serde(flatten)]
        decision: Box<Decision>,
        #[serde(default, skip_serializing_if = "is_default")]
        repeats: u64,
    },
    /// What another run spent that draws on this one's budget.
    Charged {
        run: RunId,
        #[serde(flatten)]
        spend: Spend,
    },
    /// From here on the fork draws on the budget of `holder`, or on none.
    BudgetShared {
        #[serde(default, skip_serializing_if = "is_default")]
        holder: Option<BudgetHolder>,
    },
    /// From here on the fork `run` draws on this one's budget.
    BudgetLent {
        run: RunId,
    },
    /// The run takes over the limits of one that it drew on, and what others had spent of them.
    BudgetInherited(Box<Balance>),
    ApprovalRequested(Box<Question>),
    /// All of the request that the question before this event is about.
    RequestHeld(Box<HeldRequest>),
    /// The client of the request that is being asked about has hung up, or is back.
    RequestWaiting {
        waiting: bool,
    },
    ApprovalDecided {
        id: String,
        approved: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        comment: String,
    },
    /// The intent to send or deny the request that an approval was decided for.
    ApprovalUsed {
        id: String,
    },

    #[serde(skip)]
    Job(JobEvent),
    #[serde(skip)]
    Task(TaskEvent),
    #[serde(skip)]
    Batch(BatchEvent),
    #[serde(skip)]
    Conversation(ConversationEvent),
}

impl Event {
    /// The run's files after this event, where it sets them.
    pub fn files(&self) -> Option<&Files> {
        match self {
            Self::Created(creation) => Some(&creation.files),
            Self::Prepared(preparation) => Some(&preparation.files),
            Self::FilesChanged { files } => Some(files),
            Self::Conversation(ConversationEvent::ToolFinished { files, .. }) => files.as_ref(),
            _ => None,
        }
    }

    /// Every snapshot that it names, and that therefore has to be kept.
    pub fn snapshots(&self) -> impl Iterator<Item = SnapshotId> {
        let synced = if let Self::Synced { base, before, .. } = self { [Some(*base), *before] } else { [None; 2] };
        let taken = if let Self::SnapshotTaken { files } = self { Some(files) } else { None };
        let output = if let Self::OutputStored(chunk) = self { Some(chunk.snapshot) } else { None };
        let files = self.files().or(taken).into_iter().flat_map(Files::values).copied();
        files.chain(synced.into_iter().flatten()).chain(output)
    }

    /// The snapshots that earlier events name, and that need not be kept from now on.
    pub fn released(&self) -> &[SnapshotId] {
        if let Self::OutputReleased { snapshots, .. } = self { snapshots } else { &[] }
    }

    pub fn snapshots_mut(&mut self) -> Vec<&mut SnapshotId> {
        match self {
            Self::Created(creation) => creation.files.values_mut().collect(),
            Self::Prepared(preparation) => preparation.files.values_mut().collect(),
            Self::FilesChanged { files }
            | Self::SnapshotTaken { files }
            | Self::Conversation(ConversationEvent::ToolFinished { files: Some(files), .. }) => {
                files.values_mut().collect()
            }
            Self::Synced { base, before, .. } => [base].into_iter().chain(before).collect(),
            Self::OutputStored(chunk) => vec![&mut chunk.snapshot],
            _ => Vec::new(),
        }
    }

    pub fn waiting(reason: Reason, message: impl Into<String>) -> Self {
        Self::Waiting { reason, message: message.into(), until: None }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Stdout,
    Stderr,
}
