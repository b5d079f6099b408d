//! The events that only a batch has.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum BatchEvent {
    /// The Task is a batch, which has this many cases and is to run those that have not ended.
    BatchPlanned { cases: u64, parallel: u32 },
}
