//! How a call, a turn or a Task ends.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::message::is_default;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallOutcome {
    Succeeded,
    Failed,
    Denied,
    /// It was cut off, and may or may not have had its effect.
    Unknown,
}

/// How a Task or a turn ended. Without a reason it completed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    #[serde(skip_serializing_if = "is_default")]
    pub reason: Option<Reason>,
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
    /// The gRPC status with which a remote agent failed.
    #[serde(skip_serializing_if = "is_default")]
    pub code: i32,
}

impl Outcome {
    pub fn failed(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason: Some(reason), message: message.into(), code: 0 }
    }
}

/// Why a run failed, or what it waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Reason {
    Error,
    #[serde(rename = "OOMKilled")]
    OomKilled,
    DiskLimitExceeded,
    DeadlineExceeded,
    Cancelled,
    ImagePullFailed,
    WorkspaceFailed,
    SandboxFailed,
    SnapshotFailed,
    Unschedulable,
    LimitUnenforceable,
    ModelFailed,
    AgentFailed,
    StepLimitExceeded,
    ReplayDiverged,
    /// ax itself met an error that no retry mends.
    InternalError,

    Queued,
    Preparing,
    PullingImage,
    WorkspaceMissing,
    GatewayMissing,
    ModelMissing,
    Batched,
    BackOff,
    TaskSuspended,
    Interrupted,
    AwaitingApproval,
    CredentialMissing,
    BudgetExceeded,
    Sleeping,
    Idle,
    Frozen,
    Paused,
    AgentDetached,
    Forked,
    Imported,
    /// A scheduled Task waits for its next occurrence.
    Scheduled,
    DiskFull,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
