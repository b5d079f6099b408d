//! The events of a run. Their JSON form is both the stored format and the public one, so it may only grow.

mod creation;
mod outcome;
mod turn;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::creation::{Console, Creation, Fork, Lent, Parent, Preparation};
pub use self::outcome::{CallOutcome, Outcome, Reason};
pub use self::turn::{Agent, Asker, Delegate, ModelSettings, ModelSource, Omission, Question, TurnStart};
use crate::Timestamp;
use crate::budget::{Balance, BudgetHolder, Spend};
use crate::conversation::{SkillList, ToolList};
use crate::data::Data;
use crate::egress::{Decision, HeldRequest};
use crate::id::{RunId, Seq, SnapshotId};
use crate::message::{Media, Message, is_default};
use crate::model::Usage;
use crate::output::Chunk;
use crate::prepare::Stage;
use crate::replay::{ModelAnswer, Piece, Reply, Request, Source};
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

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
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

    /// The intent to start a Task's command.
    Started,
    /// Where a Task's model calls go, from now on.
    ModelChosen(Box<ModelSettings>),
    /// Another Task's log answers this one's requests, and none is sent.
    RecordingChosen(Source),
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
    /// The command asked for a call that a budget has no room for, and is to be stopped.
    BudgetExhausted {
        message: String,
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
    /// The Task is a batch, which has this many cases and is to run those that have not ended.
    BatchPlanned {
        cases: u64,
        parallel: u32,
    },
    /// The case failed, and another has taken its place in the batch.
    Superseded,
    /// The children that still ran when the Task ended have been cancelled.
    ChildrenEnded,
    /// The command is about to get input that the log does not hold.
    StdinUsed,
    Exited {
        exit_code: i32,
    },
    /// The outcome of a Task.
    Ended(Outcome),
    /// An attempt to post the outcome. Without `retry_at` it was the last.
    Notified {
        #[serde(default, skip_serializing_if = "is_default")]
        error: Option<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        retry_at: Option<Timestamp>,
    },

    TurnStarted(Box<TurnStart>),
    /// The intent to call the model.
    ModelCalled,
    ModelReplied {
        messages: Vec<Message>,
        usage: Usage,
        #[serde(rename = "costUSD", default, skip_serializing_if = "is_default")]
        cost_usd: Option<f64>,
        /// The reply hit the model's output limit.
        #[serde(default, skip_serializing_if = "is_default")]
        truncated: bool,
        /// The provider paused in the work of its own tools, so the model is called again.
        #[serde(default, skip_serializing_if = "is_default")]
        paused: bool,
    },
    /// The call was cancelled or broke off, and is charged this much. It is an estimate unless the reply had arrived.
    ModelCutOff {
        usage: Usage,
        #[serde(rename = "costUSD", default, skip_serializing_if = "is_default")]
        cost_usd: Option<f64>,
    },
    /// The provider refused the call as too long, so the history is compacted before the next.
    ContextExceeded {
        error: String,
    },
    /// The provider refused the call, so it is made again without a part of the history. The model is not shown that
    /// part any more if a call then succeeds, and is shown it again if the turn ends first.
    ContextReduced {
        error: String,
        omitted: Omission,
    },
    /// The model's reply was a summary. From here on it is shown that, in place of the history's first `kept_from`
    /// messages other than this turn's inputs. That is undone if the turn fails on its model before any reply.
    Compacted {
        summary: String,
        kept_from: usize,
        usage: Usage,
        #[serde(rename = "costUSD", default, skip_serializing_if = "is_default")]
        cost_usd: Option<f64>,
    },
    /// The intent to call a remote agent, or a client's arrival as the agent.
    AgentCalled {
        /// The client is the one that was there before, and only lost its connection.
        #[serde(default, skip_serializing_if = "is_default")]
        reconnected: bool,
    },
    AgentOutput {
        messages: Vec<Message>,
        /// Set where the output is a durable step.
        #[serde(default, skip_serializing_if = "is_default")]
        step: Option<String>,
    },
    /// The agent let go, with its turn still open.
    AgentReturned {
        /// The sub-agent call that it waits for.
        #[serde(default, skip_serializing_if = "is_default")]
        joining: Option<String>,
    },
    /// A call of the model or the agent failed, and is made again at `retry_at`.
    CallFailed {
        error: String,
        retry_at: Timestamp,
        /// The model's provider is down or overloaded, which is waited out for much longer than other failures.
        #[serde(default, skip_serializing_if = "is_default")]
        outage: bool,
    },
    ApprovalRequested(Box<Question>),
    /// All of the request that the question before this event is about.
    RequestHeld(Box<HeldRequest>),
    /// The client of the request that is being asked about has hung up, or is back.
    RequestWaiting {
        waiting: bool,
    },
    /// The pending question was put again, to a client that came without an answer and perhaps with `inputs`.
    AskedAgain {
        id: String,
        question: String,
        #[serde(default, skip_serializing_if = "is_default")]
        inputs: Vec<Message>,
    },
    ApprovalDecided {
        id: String,
        approved: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        comment: String,
    },
    /// Calls of these tools need no approval in this conversation any more.
    ApprovedAlways {
        tools: Vec<String>,
    },
    /// The intent to send or deny the request that an approval was decided for.
    ApprovalUsed {
        id: String,
    },
    /// The tools of MCP servers that the model is offered from now on.
    ToolsListed(ToolList),
    /// The same for skills.
    SkillsFound(SkillList),
    /// Part of the result that follows.
    ToolImages {
        call: String,
        images: Vec<Media>,
    },
    /// The intent to run a tool in the sandbox.
    ToolStarted {
        call: String,
        /// Whether rolling the files back undoes all that the call can do.
        repeatable: bool,
    },
    /// The result of a tool or a sub-agent, as the model sees it.
    ToolFinished {
        call: String,
        /// Of the tool or the agent.
        name: String,
        outcome: CallOutcome,
        output: String,
        #[serde(default, skip_serializing_if = "is_default")]
        exit_code: Option<i32>,
        /// Set where the call changed them.
        #[serde(default, skip_serializing_if = "is_default")]
        files: Option<Files>,
    },
    /// A sub-agent's conversation was created, together with this event.
    ChildStarted {
        call: String,
        agent: String,
        conversation: String,
        run: RunId,
        #[serde(default, skip_serializing_if = "is_default")]
        step: Option<String>,
    },
    /// What a sub-agent said, up to `child_seq` of its own log.
    ChildOutput {
        call: String,
        agent: String,
        child_seq: Seq,
        messages: Vec<Message>,
    },
    /// The intent to run a durable step that must not run twice.
    StepStarted {
        name: String,
    },
    StepFinished {
        name: String,
        #[serde(flatten)]
        result: Data,
    },
    SleepStarted {
        name: String,
        until: Timestamp,
    },
    SleepEnded,
    TurnEnded(Outcome),
}

impl Event {
    /// The run's files after this event, where it sets them.
    pub fn files(&self) -> Option<&Files> {
        match self {
            Self::Created(creation) => Some(&creation.files),
            Self::Prepared(preparation) => Some(&preparation.files),
            Self::FilesChanged { files } => Some(files),
            Self::ToolFinished { files, .. } => files.as_ref(),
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
            | Self::ToolFinished { files: Some(files), .. } => files.values_mut().collect(),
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
