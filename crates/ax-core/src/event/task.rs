//! The events that only a Task has.

use serde::{Deserialize, Serialize};

use super::Memory;
use crate::id::{RunId, Seq};
use crate::message::is_default;
use crate::replay::{ModelAnswer, Piece, Reply, Request};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum TaskEvent {
    /// The intent to pass on a sandbox's request to its model.
    ModelRequested {
        #[serde(flatten)]
        request: Box<Request>,
        #[serde(default, skip_serializing_if = "is_default")]
        body: Vec<Piece>,
    },
    ModelAnswered(Box<ModelAnswer>),
    /// The intent to send a request that may change something, in a Task that recovers by replay.
    RequestSent(Box<Request>),
    RequestAnswered {
        request: Seq,
        reply: Box<Reply>,
    },
    /// Somebody approved sending a request that may repeat the one at that `seq` of the recording.
    RequestRepeated {
        request: Seq,
        /// Whether it has that one's method and URL, and not only its host.
        same_url: bool,
    },
    /// Like `RequestSent`, for the first connection of an attempt to `HOST:PORT` that the gateway cannot read.
    ConnectionOpened {
        target: String,
    },
    /// A request was answered as the one at that `seq` of the recording had been.
    Replayed {
        request: Seq,
        #[serde(default, skip_serializing_if = "is_default")]
        model: String,
    },
    /// The first request of an attempt that is not in the recording, which had `expected` next.
    ReplayDiverged {
        #[serde(default, skip_serializing_if = "is_default")]
        expected: Option<Seq>,
        difference: String,
    },
    /// The Task lends out what it has reserved, because it is idle or, with `waiting`, awaits an answer at its gateway.
    Frozen {
        #[serde(default, skip_serializing_if = "is_default")]
        waiting: bool,
    },
    Thawed,
    /// The Task's files could not be saved, so it was not suspended and runs on.
    SuspendFailed {
        message: String,
    },
    /// At the next start, the command goes on where it was.
    MemoryKept(Memory),
    /// A checkpoint or a restore failed, so the command starts anew on its files.
    MemoryLost {
        message: String,
    },
    /// A child Task was created, together with this event. The Task calls it `name`, and the atespace `task`.
    ChildCreated {
        name: String,
        task: String,
        run: RunId,
    },
    /// The case failed, and another has taken its place in the batch.
    Superseded,
    /// The command is about to get input that the log does not hold.
    StdinUsed,
    Exited {
        exit_code: i32,
    },
}
