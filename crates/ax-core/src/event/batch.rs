//! The events that only a batch has, and what marks a Task as part of one.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::budget::Spend;
use crate::id::{RunId, SnapshotId};
use crate::message::is_default;
use crate::quantity::Span;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum BatchEvent {
    /// The Task is a batch, which has this many cases and is to go through them from the first. Earlier versions
    /// logged no `plan`, and created a Task for every case in the same commit.
    BatchPlanned {
        cases: u64,
        parallel: u32,
        #[serde(default, skip_serializing_if = "is_default")]
        plan: Option<Box<Plan>>,
    },
    /// Files that the cases of the next plan name, and that have to be kept.
    CaseFilesAdded { snapshots: Vec<SnapshotId> },
    /// The attempt with this place in the batch has its result. It `failed` if it has no score or, in a batch with no
    /// verifier, if it did not complete.
    AttemptEnded {
        slot: u64,
        task: String,
        index: u64,
        attempt: u32,
        #[serde(default, skip_serializing_if = "is_default")]
        failed: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        score: Option<f64>,
    },
    /// The Task `run` was created in the same commit, and may spend of the batch's budget.
    AccountOpened { run: RunId },
    /// The Task `run` has spent `added` more, and its calls under way may cost up to `reserved`.
    AccountDrawn {
        run: RunId,
        stamp: Stamp,
        spent: Box<Spend>,
        added: Box<Spend>,
        #[serde(default, skip_serializing_if = "is_default")]
        reserved: Option<Box<Spend>>,
    },
    /// The Task `run` has ended, having spent `added` more than it had reported.
    AccountClosed { run: RunId, added: Box<Spend> },
}

/// Orders the reports of one attempt: its log's epoch, and then a count that its server keeps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stamp(pub u64, pub u64);

/// What a batch is to do with its cases.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    /// Counts the times that the batch was submitted, from 1.
    pub round: u32,
    /// How often each case is run.
    pub attempts: u32,
    /// Holds the cases, and what their Tasks are made from.
    pub snapshot: SnapshotId,
    #[serde(default, skip_serializing_if = "is_default")]
    pub verifier: Option<Verifier>,
    /// It grades the attempts that exist, and starts no other.
    #[serde(default, skip_serializing_if = "is_default")]
    pub only_verifies: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Verifier {
    /// A line for `sh -c`.
    pub command: String,
    pub timeout: Span,
    /// The round in which it was chosen. Scores from before then do not count.
    pub round: u32,
}

/// A file or folder that only a verifier gets.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HiddenCopy {
    /// Its absolute path in the sandbox.
    pub to: String,
    /// A folder that holds only the file or folder.
    pub snapshot: SnapshotId,
}

/// Marks a Task as an attempt at a batch's case, or as the verifier of one. Only the server sets it, and the Task's
/// own command cannot read it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Attempt {
    pub index: u64,
    /// From 1.
    pub number: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub id: Option<String>,
    /// The digest of the case's record.
    pub digest: String,
    /// The round in which the Task was created.
    pub round: u32,
    /// How many Tasks a fault has ended in its place, in that round.
    #[serde(skip_serializing_if = "is_default")]
    pub faults: u32,
    /// The server of a cluster that is offered the Task first.
    #[serde(skip_serializing_if = "is_default")]
    pub worker: Option<Uuid>,
    /// For a verifier, the digest of all that its score depends on.
    #[serde(skip_serializing_if = "is_default")]
    pub verifies: Option<String>,
    /// For a verifier, the copies that go among its image's files once its sandbox has started.
    #[serde(skip_serializing_if = "is_default")]
    pub copies: Vec<HiddenCopy>,
}
