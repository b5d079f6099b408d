//! The events that only a Task has.

use serde::{Deserialize, Serialize};

use super::{Memory, Outcome};
use crate::Timestamp;
use crate::id::{RunId, Seq};
use crate::message::is_default;
use crate::replay::{ModelAnswer, Piece, Reply, Request};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum TaskEvent {
    /// The gateway is about to forward the sandbox's request to the model.
    ModelRequested {
        #[serde(flatten)]
        request: Box<Request>,
        #[serde(default, skip_serializing_if = "is_default")]
        body: Vec<Piece>,
    },
    ModelAnswered(Box<ModelAnswer>),
    /// The gateway is about to send a request that may have side effects. Only a Task that recovers by replay logs
    /// this.
    RequestSent(Box<Request>),
    RequestAnswered {
        request: Seq,
        reply: Box<Reply>,
    },
    /// Somebody approved sending a request that may repeat the one at that `seq` of the recording.
    RequestRepeated {
        request: Seq,
        /// Whether the new request has the recorded one's method and URL, and not only its host.
        same_url: bool,
    },
    /// Like `RequestSent`, for the first connection of an attempt to `HOST:PORT` that the gateway cannot read.
    ConnectionOpened {
        target: String,
    },
    /// A request got the answer that was recorded for the request at this `seq`.
    Replayed {
        request: Seq,
        #[serde(default, skip_serializing_if = "is_default")]
        model: String,
    },
    /// This attempt made its first request that is not in the recording. `expected` is the recorded request that was
    /// due.
    ReplayDiverged {
        #[serde(default, skip_serializing_if = "is_default")]
        expected: Option<Seq>,
        difference: String,
    },
    /// The Task's processes were frozen, and other runs may use what it has reserved. The Task is idle or, with
    /// `waiting`, waits for an answer from its gateway.
    Frozen {
        #[serde(default, skip_serializing_if = "is_default")]
        waiting: bool,
    },
    Thawed,
    /// The Task's files could not be saved, so it was not suspended and runs on.
    SuspendFailed {
        message: String,
    },
    /// The command's memory was checkpointed, so the next start continues where the command stopped.
    MemoryKept(Memory),
    /// A checkpoint or a restore failed, so the command starts anew on its files.
    MemoryLost {
        message: String,
    },
    /// A child Task was created in the same transaction. `name` is the parent's name for it, and `task` is its name in
    /// the atespace.
    ChildCreated {
        name: String,
        task: String,
        run: RunId,
    },
    /// This Task is a failed case of a batch, and a new attempt at the case has replaced it.
    Superseded,
    /// The provider has refused a call of this attempt as too many, and the gateway sends it again at `until`. The wait
    /// does not count against the Task's timeout.
    Throttled {
        until: Timestamp,
    },
    /// A call that was throttled has been answered.
    ThrottlingEnded,
    /// This Task is a verifier, and has exited. It gave `score`, or `error` says why it gave none.
    Scored {
        #[serde(default, skip_serializing_if = "is_default")]
        score: Option<f64>,
        #[serde(default, skip_serializing_if = "is_default")]
        error: String,
    },
    /// The Task's schedule is next due at this time.
    OccurrencePlanned {
        at: Timestamp,
    },
    /// The schedule runs the command for one of its times. With `missed_since`, the times from that one on have passed
    /// while the Task could not run, and this occurrence catches up on all of them.
    OccurrenceStarted {
        scheduled_at: Timestamp,
        #[serde(default, skip_serializing_if = "is_default")]
        missed_since: Option<Timestamp>,
    },
    /// The occurrence has ended as a Task without a schedule would have, and the schedule goes on.
    OccurrenceEnded(Outcome),
    /// The command is about to get input that the log does not hold.
    StdinUsed,
    Exited {
        exit_code: i32,
    },
}
