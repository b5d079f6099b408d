//! Which run each RPC is about, and what it needs of the server that answers. Any server answers those not listed.

use ax_core::id::RunId;
use ax_core::resource::{Kind, Name};
use ax_proto::{executor, orchestrator, v1};
use bytes::Bytes;

use ax_engine::run::Session;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// Reads files, which are more recent in a live sandbox than in the log.
    Read,
    /// Logs something that needs no worker.
    Control,
    /// Makes a run for the queue. A worker is asked, because it keeps the keys that the request brings.
    Create,
    /// Starts or resumes a run. If there is no worker, the request is still logged, and the run waits for one.
    Work,
    /// Needs the run's sandbox or its driver.
    Live,
}

pub(super) enum Target {
    Named(Name),
    Id(RunId),
    /// The source of a fork, or else the batch whose budget the fork is to share.
    Forked(Name),
    /// The run has no name yet.
    New,
}

/// Returns None if the request is not valid. Its handler then says why.
pub(super) type Reader = fn(Bytes) -> Option<Target>;

/// Whether an RPC streams both ways. Its client may hold the first message back until the response has begun.
pub(super) fn is_two_way(path: &str) -> bool {
    matches!(path.strip_prefix("/ax.v1.Ax/"), Some("Attach" | "Shell" | "Forward" | "Steps"))
}

fn run(reference: Option<v1::Ref>) -> Option<Target> {
    Name::try_from(&reference?).ok().filter(|name| name.kind.is_run()).map(Target::Named)
}

fn named(atespace: &str, kind: Kind, name: String) -> Option<Target> {
    Some(if name.is_empty() {
        Target::New
    } else {
        Target::Named(Name { atespace: atespace.parse().ok()?, kind, name })
    })
}

/// Returns a conversation's target. An empty name is derived from the idempotency key, so a retry finds the same run.
fn conversation(atespace: &str, name: String, key: &str) -> Option<Target> {
    ax_engine::requests::new_name(atespace.parse().ok()?, Kind::Conversation, name, key).ok().map(Target::Named)
}

macro_rules! about {
    ($purpose:ident, $type:ty, |$message:ident| $target:expr) => {{
        let read: Reader = |bytes| {
            let $message = <$type as prost::Message>::decode(bytes).ok()?;
            $target
        };
        (Purpose::$purpose, read)
    }};
    ($purpose:ident, $type:ty) => {
        about!($purpose, $type, |message| run(message.run))
    };
    ($purpose:ident, $type:ty, $opening:path) => {
        about!($purpose, $type, |message| match message.request? {
            $opening(open) => run(open.run),
            _ => None,
        })
    };
}

pub(super) fn find(path: &str) -> Option<(Purpose, Reader)> {
    Some(match path.strip_prefix('/')?.split_once('/')? {
        ("ax.v1.Ax", method) => own(method)?,
        ("ax.v1.Sandboxes", method) => sandboxes(method)?,
        // A build reads the unpacked layers of its base, which only a worker has.
        ("ax.v1.Builds", "Build") => (Purpose::Live, (|_| Some(Target::New)) as Reader),
        ("ax.v1alpha1.AX", "DeleteTask") => {
            about!(Control, orchestrator::DeleteTaskRequest, |task| named(&task.atespace, Kind::Task, task.name))
        }
        ("ax.v1alpha1.AX", "SuspendTask") => {
            about!(Control, orchestrator::SuspendTaskRequest, |task| named(&task.atespace, Kind::Task, task.name))
        }
        ("ax.v1alpha1.AX", "ResumeTask") => {
            about!(Work, orchestrator::ResumeTaskRequest, |task| named(&task.atespace, Kind::Task, task.name))
        }
        ("ax.ControllerService" | "ax.ExecutionService", "Exec") => {
            about!(Work, executor::ExecRequest, |exec| named("", Kind::Conversation, exec.conversation_id))
        }
        ("ax.ConversationService", "ForkConversation") => {
            about!(Work, executor::ForkConversationRequest, |fork| named(
                "",
                Kind::Conversation,
                fork.src_conversation_id
            ))
        }
        _ => return None,
    })
}

/// Whether the request is one to save a Sandbox's memory, which unlike other snapshots has to wake it.
pub(super) fn saves_memory(path: &str, message: Option<&Bytes>) -> bool {
    let decode = |bytes: &Bytes| <v1::SnapshotRequest as prost::Message>::decode(bytes.clone()).ok();
    path == "/ax.v1.Ax/Snapshot" && message.and_then(decode).is_some_and(|request| request.memory)
}

fn sandboxes(method: &str) -> Option<(Purpose, Reader)> {
    Some(match method {
        "Create" => about!(Live, v1::CreateTaskRequest, |new| {
            let name = ax_engine::requests::new_name(
                new.atespace.parse().ok()?,
                Kind::Sandbox,
                new.name,
                &new.idempotency_key,
            );
            name.ok().map(Target::Named)
        }),
        "Extend" => about!(Control, v1::ExtendRequest),
        "Rewind" => about!(Control, v1::RewindRequest),
        "Exec" => about!(Live, v1::ExecRequest),
        "Join" => about!(Control, v1::JoinRequest),
        "ListCommands" => about!(Control, v1::Ref, |reference| run(Some(reference))),
        "Control" => about!(Control, v1::ControlRequest),
        "ReadFile" | "WatchFiles" => about!(Live, v1::PathRequest),
        "Stat" => about!(Live, v1::StatRequest),
        "WriteFile" => about!(Live, v1::WriteFileRequest, v1::write_file_request::Request::Open),
        "EditFiles" => about!(Live, v1::EditFilesRequest),
        _ => return None,
    })
}

fn own(method: &str) -> Option<(Purpose, Reader)> {
    Some(match method {
        "ReadFiles" => about!(Read, v1::ReadFilesRequest),
        "Snapshot" => about!(Read, v1::SnapshotRequest),
        "NameSnapshot" => about!(Read, v1::NameSnapshotRequest),
        "Diff" => about!(Read, v1::DiffRequest),
        "Pull" => about!(Read, v1::PullRequest),
        "Cancel" | "Suspend" | "Delete" => about!(Control, v1::Ref, |reference| run(Some(reference))),
        "Settle" => about!(Control, v1::SettleRequest),
        // A fork that draws on its source's budget is held by the same server.
        "Fork" => about!(Work, v1::ForkRequest, |fork| Name::try_from(&fork.source?)
            .ok()
            .filter(|name| name.kind.is_run())
            .map(Target::Forked)),
        "CreateTask" => (Purpose::Create, (|_| Some(Target::New)) as Reader),
        "StartTurn" => about!(Work, v1::StartTurnRequest, |turn| {
            conversation(&turn.atespace, turn.conversation, &turn.idempotency_key)
        }),
        "StartBatch" => about!(Work, v1::StartBatchRequest, |batch| {
            batch.task.and_then(|task| named(&task.atespace, Kind::Task, task.name))
        }),
        "VerifyBatch" => about!(Work, v1::VerifyBatchRequest),
        "Resume" => about!(Work, v1::ResumeRequest),
        "Decide" => about!(Work, v1::DecideRequest),
        "Push" => about!(Work, v1::PushRequest),
        "Attach" => about!(Live, v1::AttachRequest, v1::attach_request::Request::Open),
        "Shell" => about!(Live, v1::ShellRequest, v1::shell_request::Request::Open),
        "Forward" => about!(Live, v1::ForwardRequest, v1::forward_request::Request::Open),
        "WriteFiles" => about!(Live, v1::WriteFilesRequest, v1::write_files_request::Request::Target),
        "Steps" => about!(Live, v1::StepRequest, |step| match step.request? {
            v1::step_request::Request::Open(open) if open.token.is_empty() => {
                conversation(&open.atespace, open.conversation, &open.idempotency_key)
            }
            v1::step_request::Request::Open(open) => Session::run_of(&open.token).map(Target::Id),
            _ => None,
        }),
        _ => return None,
    })
}
