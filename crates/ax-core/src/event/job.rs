//! The events that both a Task and a batch have.

use serde::{Deserialize, Serialize};

use super::{ModelSettings, Outcome};
use crate::Timestamp;
use crate::message::is_default;
use crate::replay::Source;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum JobEvent {
    /// The intent to start a Task's command.
    Started,
    /// Where a Task's model calls go, from now on.
    ModelChosen(Box<ModelSettings>),
    /// Another Task's log answers this one's requests, and none is sent.
    RecordingChosen(Source),
    /// The command asked for a call that a budget has no room for, and is to be stopped.
    BudgetExhausted { message: String },
    /// The children that still ran when the Task ended have been cancelled.
    ChildrenEnded,
    /// The outcome of a Task.
    Ended(Outcome),
    /// An attempt to post the outcome. Without `retry_at` it was the last.
    Notified {
        #[serde(default, skip_serializing_if = "is_default")]
        error: Option<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        retry_at: Option<Timestamp>,
    },
}
