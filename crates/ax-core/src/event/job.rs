//! The events that both a Task and a batch have.

use serde::{Deserialize, Serialize};

use super::{ModelSettings, Outcome};
use crate::Timestamp;
use crate::message::is_default;
use crate::replay::Source;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum JobEvent {
    /// A Task's command is about to start, or a batch is about to let its cases run.
    Started,
    /// The model that the Task's model calls go to from now on.
    ModelChosen(Box<ModelSettings>),
    /// This Task's requests are answered from another Task's log, and none of them is sent.
    RecordingChosen(Source),
    /// A model call was refused because a budget is used up, so the work must stop.
    BudgetExhausted { message: String },
    /// The children that still ran when the Task ended have been cancelled.
    ChildrenEnded,
    /// The Task or the batch has ended.
    Ended(Outcome),
    /// ax tried to post the outcome to the webhook. Without `retry_at` there is no further attempt.
    Notified {
        #[serde(default, skip_serializing_if = "is_default")]
        error: Option<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        retry_at: Option<Timestamp>,
    },
}
