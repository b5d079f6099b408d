//! The events of a run. Their JSON form is both the stored format and the public one, so it may only grow.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::budget::Spend;
use crate::conversation::{SkillList, ToolList};
use crate::data::Data;
use crate::egress::Decision;
use crate::id::{RunId, Seq, SnapshotId};
use crate::manifest::Prices;
use crate::message::{Blob, Media, Message, is_default};
use crate::model::{ModelName, Usage};
use crate::prepare::{Stage, Step};
use crate::quantity::Span;
use crate::replay::{ModelAnswer, Piece, Reply, Request, Source};
use crate::resource::{Kind, Tags};
use crate::spec::{Resources, TaskSpec};
use crate::summary::Condition;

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
    /// After a pull or a push, a user's folder and a workspace have `base` in common.
    Synced {
        folder: String,
        workspace: String,
        base: SnapshotId,
    },
    /// What a Task's command printed; or, with `call`, a tool's output that was too long for the model.
    Output {
        stream: Stream,
        #[serde(default, skip_serializing_if = "is_default")]
        call: Option<String>,
        #[serde(flatten)]
        data: Data,
    },
    /// Output past the log's limit, which was not kept.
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
    /// The same for the first connection of an attempt to `HOST:PORT` that the gateway cannot read.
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
    /// The Task's processes stand still, because it is idle or, with `waiting`, awaits an answer at its gateway.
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
    },
    /// The provider refused the call as too long, so the history is compacted before the next.
    ContextExceeded {
        error: String,
    },
    /// The model's reply was a summary. From here on it is shown that, in place of the history's first `kept_from`
    /// messages other than this turn's inputs.
    Compacted {
        summary: String,
        kept_from: usize,
        usage: Usage,
        #[serde(rename = "costUSD", default, skip_serializing_if = "is_default")]
        cost_usd: Option<f64>,
    },
    /// The intent to call a remote agent, or a client's arrival as the agent.
    AgentCalled,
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
    },
    ApprovalRequested(Box<Question>),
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
        let base = if let Self::Synced { base, .. } = self { Some(base) } else { None };
        self.files().into_iter().flat_map(Files::values).chain(base).copied()
    }

    pub fn snapshots_mut(&mut self) -> Vec<&mut SnapshotId> {
        match self {
            Self::Created(creation) => creation.files.values_mut().collect(),
            Self::Prepared(preparation) => preparation.files.values_mut().collect(),
            Self::FilesChanged { files } | Self::ToolFinished { files: Some(files), .. } => {
                files.values_mut().collect()
            }
            Self::Synced { base, .. } => vec![base],
            _ => Vec::new(),
        }
    }

    pub fn waiting(reason: Reason, message: impl Into<String>) -> Self {
        Self::Waiting { reason, message: message.into(), until: None }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Creation {
    pub kind: Kind,
    #[serde(flatten)]
    pub tags: Tags,
    /// For a conversation, only the profile is set.
    pub spec: TaskSpec,
    #[serde(default, skip_serializing_if = "is_default")]
    pub files: Files,
    /// The key of the user's folder that the files were copied from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub folder: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub console: Console,
    /// The owner wrote its spec, so it may use what only the owner may.
    #[serde(default, skip_serializing_if = "is_default")]
    pub by_owner: bool,
    /// The owner gave it rules, which may therefore name private addresses.
    #[serde(default, skip_serializing_if = "is_default")]
    pub private_network: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub parent: Option<Parent>,
    /// The run whose budget its model calls count against too, and so against whatever that draws on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub draws_on: Option<RunId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub step: Option<Step>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub idempotency_key: String,
}

impl Creation {
    pub fn new(kind: Kind, tags: Tags, spec: TaskSpec) -> Self {
        let (files, folder, console, private_network, parent, idempotency_key) = Default::default();
        Self {
            kind,
            tags,
            spec,
            files,
            folder,
            console,
            by_owner: false,
            private_network,
            parent,
            draws_on: None,
            step: None,
            idempotency_key,
        }
    }
}

/// What a Task's command has as its standard input.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Console {
    #[default]
    None,
    Pipe,
    Terminal {
        rows: u16,
        cols: u16,
    },
}

/// The conversation that started a sub-agent, or the Task that created a Task.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parent {
    pub run: RunId,
    #[serde(default, skip_serializing_if = "is_default")]
    pub conversation: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub task: String,
    /// The name of the topmost Task, and then what each Task calls the next, down to this one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lineage: Vec<String>,
    /// 1 for the child of a run that has no parent.
    pub depth: u32,
    /// Whether the planner called it as a tool, in which case it is also told the parent's history.
    pub delegated: bool,
    /// The span that this run's spans are below.
    #[serde(default, skip_serializing_if = "is_default")]
    pub trace: Option<crate::trace::Context>,
}

impl Parent {
    pub fn conversation(run: RunId, conversation: String, depth: u32, delegated: bool) -> Self {
        Self { run, conversation, task: String::new(), lineage: Vec::new(), depth, delegated, trace: None }
    }

    pub fn name(&self) -> &str {
        if self.task.is_empty() { &self.conversation } else { &self.task }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fork {
    /// The name that the source had at the time.
    pub source: String,
    pub mid_turn: bool,
    #[serde(flatten)]
    pub tags: Tags,
    /// Takes the place of the source's agent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub agent: Option<Agent>,
    /// Takes the place of the source's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub spec: Option<TaskSpec>,
    /// A Task has another command, which starts on the files as they are here and replays nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub afresh: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub idempotency_key: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Preparation {
    pub files: Files,
    /// The Workspaces and the Gateway that the Task names were all found.
    #[serde(skip_serializing_if = "is_default")]
    pub bound: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub lent: Option<Lent>,
    #[serde(skip_serializing_if = "is_default")]
    pub reach: crate::manifest::Reach,
    /// One of the Workspaces names a path of the host.
    #[serde(skip_serializing_if = "is_default")]
    pub names_host: bool,
    /// The digest that the image's name stood for.
    #[serde(skip_serializing_if = "is_default")]
    pub image: String,
    /// The bound Workspaces as they were then, in the order of their bindings.
    #[serde(skip_serializing_if = "is_default")]
    pub workspaces: Vec<crate::manifest::Manifest>,
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Vec<Condition>,
}

/// What a Workspace gives a Task that states neither.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lent {
    #[serde(skip_serializing_if = "is_default")]
    pub image: String,
    /// The owner wrote both the Task and the Workspace that names the image, so the pull is the owner's.
    #[serde(skip_serializing_if = "is_default")]
    pub owners_image: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub resources: Resources,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TurnStart {
    pub agent: Agent,
    pub inputs: Vec<Message>,
    /// Every approval that the turn and its sub-agents ask for is granted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub approve_all: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub idempotency_key: String,
}

/// Who takes a turn.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum Agent {
    /// A model that may call tools, and the agents in `delegates`.
    Planner {
        #[serde(flatten)]
        settings: ModelSettings,
        max_steps: u32,
        /// It is the `coding` agent, which has instructions of its own and no delegates.
        #[serde(default, skip_serializing_if = "is_default")]
        coding: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        delegates: Vec<Delegate>,
    },
    /// AX's built-in agent: one model call, with no tools but the provider's own.
    Gemini {
        #[serde(flatten)]
        settings: ModelSettings,
        #[serde(default, skip_serializing_if = "is_default")]
        tools: Vec<String>,
    },
    /// An agent from the registry, which ax calls.
    Remote {
        id: String,
        #[serde(default, skip_serializing_if = "is_default")]
        config: Blob,
    },
    /// A program that calls ax, and records durable steps.
    Client,
}

impl Agent {
    pub const PLANNER: &str = "__planner";
    pub const CODING: &str = "coding";
    pub const GEMINI: &str = "gemini";
    pub const CLIENT: &str = "__client";

    pub fn id(&self) -> &str {
        match self {
            Self::Planner { coding: true, .. } => Self::CODING,
            Self::Planner { .. } => Self::PLANNER,
            Self::Gemini { .. } => Self::GEMINI,
            Self::Remote { id, .. } => id,
            Self::Client => Self::CLIENT,
        }
    }

    pub fn settings(&self) -> Option<&ModelSettings> {
        match self {
            Self::Planner { settings, .. } | Self::Gemini { settings, .. } => Some(settings),
            Self::Remote { .. } | Self::Client => None,
        }
    }
}

/// All that a model call needs, but for the key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ModelSettings {
    pub model: ModelName,
    pub base_url: String,
    /// Whether the turn began with a key, and so cannot go on without one.
    pub keyed: bool,
    /// Whether the user named the model, which then holds for later turns too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pinned: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub system_prompt: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub temperature: Option<f64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_tokens: Option<u32>,
    /// The size of the model's context. Without it, what is usual for the provider.
    #[serde(default, skip_serializing_if = "is_default")]
    pub context_tokens: Option<u32>,
    pub timeout: Span,
    #[serde(default, skip_serializing_if = "is_default")]
    pub source: Option<ModelSource>,
}

/// The Model that a turn's settings came from. Its key is looked up for each call.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ModelSource {
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub parameters: serde_json::Map<String, serde_json::Value>,
    /// The owner started the turn.
    #[serde(skip_serializing_if = "is_default")]
    pub by_owner: bool,
    /// The Model has a base URL, or its key may come from the owner's environment.
    #[serde(skip_serializing_if = "is_default")]
    pub names_host: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub prices: Option<Prices>,
    /// A sandbox may call none of the provider's other models.
    #[serde(skip_serializing_if = "is_default")]
    pub pinned: bool,
}

/// A registered agent, as the planner is told of it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delegate {
    pub id: String,
    pub description: String,
}

impl Delegate {
    pub fn tool_name(&self) -> String {
        self.id.replace('-', "_")
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    pub id: String,
    pub question: String,
    #[serde(flatten)]
    pub asker: Asker,
}

/// Who waits for an approval.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "asker", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum Asker {
    /// The tool call with the question's id.
    Tool,
    /// A remote agent, whose last message is the question.
    Agent,
    /// A durable step.
    Step { name: String },
    /// The sub-agent of `call`, which asked at `asked_at`.
    Child { call: String, asked_at: Timestamp },
    /// The gateway, for the request with this digest of its method, URL and body.
    Request { digest: String },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Stdout,
    Stderr,
}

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
    AgentDetached,
    Forked,
    Imported,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
