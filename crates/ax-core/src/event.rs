//! The events of a run. Their JSON form is both the stored format and the public one, so it may only grow.

mod batch;
mod conversation;
mod creation;
mod job;
mod json;
mod offer;
mod outcome;
mod sandbox;
mod task;
mod turn;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::batch::{Attempt, BatchEvent, HiddenCopy, Plan, Stamp, Verifier};
pub use self::conversation::ConversationEvent;
pub use self::creation::{Console, Creation, Fork, Parent, Preparation, Stage, StageId, WorkspaceDefaults};
pub use self::job::JobEvent;
pub use self::offer::{ServerTool, Skill, SkillList, ToolList};
pub use self::outcome::{CallOutcome, Outcome, Reason};
pub use self::sandbox::{Command, CommandEnd, CommandResult, FileAction, FileEdit, Rewind, SandboxEvent, SavedMemory};
pub use self::task::TaskEvent;
pub use self::turn::{Agent, Asker, Delegate, ModelSettings, ModelSource, Omission, Question, TurnStart};
use crate::Timestamp;
use crate::budget::{Balance, BudgetHolder, Spend};
use crate::data::Data;
use crate::egress::{Decision, HeldRequest};
use crate::id::{RunId, Seq, SnapshotId};
use crate::message::is_default;
use crate::resource::Tags;
use crate::spec::TaskSpec;

/// All the durable files of a sandbox: a snapshot for each path at which it has a volume.
pub type Files = BTreeMap<String, SnapshotId>;

/// Stands in an export for a snapshot that its run no longer had. No stored object has this id.
pub const GONE: SnapshotId = crate::id::ObjectId([0xff; 32]);

/// A checkpoint of a Task's or a Sandbox's processes. Unlike files, these are kept only while they can
/// still be restored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub checkpoint: SnapshotId,
    /// Empty, except in logs from before `/tmp` was among a Task's files.
    pub tmp: SnapshotId,
}

impl Memory {
    pub fn snapshots(self) -> [SnapshotId; 2] {
        [self.checkpoint, self.tmp]
    }
}

/// An event with its position in the log and its time.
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

/// The part of an entry that a store keeps as JSON. The `seq` and the time have columns of their own.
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
    /// The earlier events belong to the source run, and the later ones to the fork.
    Forked(Box<Fork>),
    /// The events before this one came from an export, and left the run unfinished.
    Imported,
    Updated {
        #[serde(flatten)]
        tags: Tags,
        spec: Box<TaskSpec>,
    },
    /// The `Updated` event that follows has a different author than the spec that it replaces. The fields mean the same
    /// as in [`Creation`].
    Authored {
        by_owner: bool,
        private_network: bool,
    },
    /// The run is paused until the time `until`, or until the cause given in `reason` is resolved.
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
        /// The timer took the snapshot, and nobody asked for it.
        #[serde(default, skip_serializing_if = "is_default")]
        timer: bool,
    },
    /// A snapshot for readers and forks. A rollback never returns to it, so it may be taken in the middle of a tool
    /// call. It also clears an earlier `SnapshotFailed`.
    SnapshotTaken {
        files: Files,
    },
    /// The sandbox's files could not be saved, so the log's latest are older than the sandbox's.
    SnapshotFailed {
        message: String,
    },
    /// The server's disk has no room for what the run must write, so the run waits and loses nothing.
    DiskFull,
    DiskFreed,
    /// A pull or a push finished, and `base` is now the merge base of the user's folder and the workspace.
    Synced {
        folder: String,
        workspace: String,
        base: SnapshotId,
        /// For a push, the merge base before it. The difference from `base` is the user's edits.
        #[serde(default, skip_serializing_if = "is_default")]
        before: Option<SnapshotId>,
        /// For a pull, the id of the receipt that its client keeps.
        #[serde(default, skip_serializing_if = "is_default")]
        receipt: String,
        /// For a pull, the snapshot of the volume that it merged, from which the next pull works out its base.
        #[serde(default, skip_serializing_if = "is_default")]
        pulled: Option<SnapshotId>,
    },
    /// What a Task's command printed; or, with `call`, a tool's output that was too long for the model.
    Output {
        stream: Stream,
        #[serde(default, skip_serializing_if = "is_default")]
        call: Option<String>,
        #[serde(flatten)]
        data: Data,
    },
    /// Output beyond the log's size limit, which is stored in a snapshot instead. A client that follows the log gets it
    /// as `output`, or as `output_dropped` once it has been deleted.
    OutputStored(Box<Chunk>),
    /// The stored output up to event `through` was deleted, because the run exceeded its disk limit.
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
    /// The run waits for a stage of a Workspace's preparation. The stage is a run of its own, and `reference` is its
    /// `KIND/NAME`.
    Preparing {
        stage: Stage,
        #[serde(rename = "step")]
        reference: String,
        run: RunId,
        message: String,
    },
    /// A Task's workspaces, or a run's image, were resolved, once and for all.
    Prepared(Box<Preparation>),
    /// The gateway allowed or denied a connection or a request. If `repeats` is not zero, this event only counts how
    /// many more times an already logged decision was made.
    Egress {
        #[serde(flatten)]
        decision: Box<Decision>,
        #[serde(default, skip_serializing_if = "is_default")]
        repeats: u64,
    },
    /// Another run that shares this run's budget has spent this much.
    Charged {
        run: RunId,
        #[serde(flatten)]
        spend: Spend,
    },
    /// From now on this fork's spending counts against the budget of `holder`, or against no other run's if that is
    /// None.
    BudgetShared {
        #[serde(default, skip_serializing_if = "is_default")]
        holder: Option<BudgetHolder>,
    },
    /// From now on the spending of the fork `run` counts against this run's budget.
    BudgetLent {
        run: RunId,
    },
    /// The run whose budget this run shared was deleted. This run takes over its limits, and what others had spent of
    /// them.
    BudgetInherited(Box<Balance>),
    ApprovalRequested(Box<Question>),
    /// The full request that the preceding `ApprovalRequested` asks about.
    RequestHeld(Box<HeldRequest>),
    /// The client whose request awaits approval has disconnected (false), or has sent the request again (true).
    RequestWaiting {
        waiting: bool,
    },
    ApprovalDecided {
        id: String,
        approved: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        comment: String,
    },
    /// The gateway is about to act on this approval's answer. Each answer covers one request, so it cannot be used
    /// again.
    ApprovalUsed {
        id: String,
    },

    #[serde(skip)]
    Job(JobEvent),
    #[serde(skip)]
    Task(TaskEvent),
    #[serde(skip)]
    Sandbox(SandboxEvent),
    #[serde(skip)]
    Batch(BatchEvent),
    #[serde(skip)]
    Conversation(ConversationEvent),
}

impl Event {
    /// The run's files after this event, or None if the event does not change them.
    pub fn files(&self) -> Option<&Files> {
        match self {
            Self::Created(creation) => Some(&creation.files),
            Self::Prepared(preparation) => Some(&preparation.files),
            Self::FilesChanged { files, .. } => Some(files),
            Self::Sandbox(SandboxEvent::Rewound(rewind)) => Some(&rewind.files),
            Self::Conversation(ConversationEvent::ToolFinished { files, .. }) => files.as_ref(),
            _ => None,
        }
    }

    /// Whether the event saves files that the run has made, and so begins a step of its history.
    pub fn is_step(&self) -> bool {
        matches!(self, Self::SnapshotTaken { .. })
            || (self.files().is_some() && !matches!(self, Self::Created(_) | Self::Prepared(_)))
    }

    /// The snapshots that the event refers to, which garbage collection must keep.
    pub fn snapshots(&self) -> impl Iterator<Item = SnapshotId> {
        let synced = match self {
            Self::Synced { base, before, pulled, .. } => [Some(*base), *before, *pulled],
            _ => [None; 3],
        };
        let taken = match self {
            Self::SnapshotTaken { files } => Some(files),
            Self::Sandbox(SandboxEvent::RewindRequested(rewind)) => Some(&rewind.files),
            _ => None,
        };
        let output = if let Self::OutputStored(chunk) = self { Some(chunk.snapshot) } else { None };
        let home = if let Self::Forked(fork) = self { fork.home } else { None };
        let (cases, listed) = match self {
            Self::Forked(fork) => (None, &fork.keeps[..]),
            Self::Batch(BatchEvent::BatchPlanned { plan, .. }) => (plan.as_ref().map(|plan| plan.snapshot), &[][..]),
            Self::Batch(BatchEvent::CaseFilesAdded { snapshots }) => (None, &snapshots[..]),
            _ => (None, &[][..]),
        };
        let image = self.image_pin().and_then(|pin| crate::manifest::split_pin(pin).1);
        let files = self.files().or(taken).into_iter().flat_map(Files::values).copied();
        files
            .chain(synced.into_iter().flatten())
            .chain(output)
            .chain(home)
            .chain(image)
            .chain(cases)
            .chain(listed.iter().copied())
            .filter(|snapshot| *snapshot != GONE)
    }

    /// The [pin](crate::manifest::ImageSpec::pin) of the image that the event gives the run.
    fn image_pin(&self) -> Option<&str> {
        match self {
            Self::Created(creation) => creation.snapshot.as_ref().map(|snapshot| snapshot.image_digest.as_str()),
            Self::Prepared(preparation) => Some(&preparation.image),
            _ => None,
        }
    }

    /// A pin may name a snapshot, which [`Self::snapshots_mut`] leaves out.
    pub fn image_pin_mut(&mut self) -> Option<&mut String> {
        match self {
            Self::Created(creation) => creation.snapshot.as_mut().map(|snapshot| &mut snapshot.image_digest),
            Self::Prepared(preparation) => Some(&mut preparation.image),
            _ => None,
        }
    }

    /// The snapshots that earlier events name, and that need not be kept from now on.
    pub fn released(&self) -> &[SnapshotId] {
        if let Self::OutputReleased { snapshots, .. } = self { snapshots } else { &[] }
    }

    pub fn snapshots_mut(&mut self) -> Vec<&mut SnapshotId> {
        match self {
            Self::Created(creation) => creation.files.values_mut().collect(),
            Self::Prepared(preparation) => preparation.files.values_mut().collect(),
            Self::FilesChanged { files, .. }
            | Self::SnapshotTaken { files }
            | Self::Conversation(ConversationEvent::ToolFinished { files: Some(files), .. }) => {
                files.values_mut().collect()
            }
            Self::Synced { base, before, pulled, .. } => [base].into_iter().chain(before).chain(pulled).collect(),
            Self::Sandbox(SandboxEvent::RewindRequested(rewind) | SandboxEvent::Rewound(rewind)) => {
                rewind.files.values_mut().collect()
            }
            Self::OutputStored(chunk) => vec![&mut chunk.snapshot],
            Self::Forked(fork) => fork.home.iter_mut().chain(&mut fork.keeps).collect(),
            Self::Batch(BatchEvent::BatchPlanned { plan: Some(plan), .. }) => vec![&mut plan.snapshot],
            Self::Batch(BatchEvent::CaseFilesAdded { snapshots }) => snapshots.iter_mut().collect(),
            _ => Vec::new(),
        }
    }

    pub fn files_changed(files: Files) -> Self {
        Self::FilesChanged { files, timer: false }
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

/// A piece of output that is stored as a file in a snapshot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    pub stream: Stream,
    #[serde(default, skip_serializing_if = "is_default")]
    pub call: Option<String>,
    /// Shared by the chunks that were written together.
    pub snapshot: SnapshotId,
    /// How many bytes the run had stored before this chunk. The number is also the name of the chunk's file.
    pub offset: u64,
    pub bytes: u64,
    pub newlines: u64,
}
