//! Markers are private messages that record the state of a remote task. Each is logged together with the messages that
//! it covers.

use std::collections::{BTreeMap, HashSet};

use ax_core::message::{Content, Message, is_default};
use serde::{Deserialize, Serialize};

use super::Call;
use crate::remote::{Code, Failure};

const ROLE: &str = "a2a_bridge";

/// A change in the task's state. It holds only what is new, so that a long task does not log its past again and again.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Marker {
    pub(super) exec: String,
    /// The A2A context in which a message is about to be sent.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) context: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(super) task: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(super) messages: Vec<String>,
    /// How many parts of each artifact are logged.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) artifacts: BTreeMap<String, usize>,
    /// The identity of the task status whose question is logged.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) asked: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(super) end: Option<End>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum End {
    Completed,
    Failed(String),
}

impl End {
    pub(super) fn outcome(&self) -> Result<(), Failure> {
        match self {
            Self::Completed => Ok(()),
            Self::Failed(why) => Err(Failure::fatal(Code::UNKNOWN, why)),
        }
    }
}

impl Marker {
    pub(super) fn into_message(self, call: &Call) -> Message {
        let text = serde_json::json!(Self { exec: call.exec_id.clone(), ..self }).to_string();
        Message { internal_only: true, ..Message::text(ROLE, text) }
    }

    fn read(message: &Message) -> Option<Self> {
        match &message.content {
            Content::Text { text } if message.internal_only && message.role == ROLE => serde_json::from_str(text).ok(),
            _ => None,
        }
    }
}

/// The state that a turn's markers add up to. Markers that a fork inherited belong to another turn, so the fork leaves
/// their task alone.
#[derive(Debug, Default)]
pub(super) struct LoggedState {
    pub(super) sent: bool,
    pub(super) task: Option<String>,
    pub(super) messages: HashSet<String>,
    pub(super) artifacts: BTreeMap<String, usize>,
    pub(super) asked: Option<String>,
    pub(super) questions: usize,
    pub(super) end: Option<End>,
    /// Whether the earlier turns were sent under another conversation's name, so that the agent does not know them
    /// here.
    pub(super) forked: bool,
}

impl LoggedState {
    pub(super) fn of(call: &Call) -> Self {
        let mut logged_state = Self::default();
        for marker in call.history.iter().filter_map(Marker::read) {
            if marker.exec != call.exec_id {
                logged_state.forked =
                    marker.context.map_or(logged_state.forked, |context| context != call.conversation);
                continue;
            }
            logged_state.sent |= marker.context.is_some();
            logged_state.task = marker.task.or(logged_state.task);
            logged_state.messages.extend(marker.messages);
            logged_state.artifacts.extend(marker.artifacts);
            logged_state.questions += usize::from(marker.asked.is_some());
            logged_state.asked = marker.asked.or(logged_state.asked);
            logged_state.end = marker.end;
        }
        logged_state
    }

    /// Returns the id of the turn's first message, or of the answer to its latest question. The id is the same in every
    /// attempt.
    pub(super) fn message_id(&self, call: &Call) -> String {
        format!("{}-{}", call.exec_id, self.questions)
    }
}
