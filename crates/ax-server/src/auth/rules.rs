//! What each RPC and route needs. Whatever is not listed here is for the owner alone.

use ax_compat::orchestrator::ManifestMessage;
use ax_core::access::{Grant, Role};
use ax_core::manifest::Manifest;
use ax_core::resource::Kind;
use ax_proto::{orchestrator, v1};
use axum::extract::Request;
use bytes::Bytes;

use crate::error::{Result, invalid};
use crate::wire::{self, GUEST_SERVICES, TASK_HEADER};

/// Says what a request needs from its first message. It decodes that with the handler's own type.
pub(super) type Reader = fn(Bytes) -> Result<Vec<Grant>>;

pub(super) enum Rule {
    /// The route reveals nothing about any atespace, or checks a token itself.
    Public,
    /// Any authenticated caller is admitted.
    Known,
    Needs(Result<Grant>),
    /// The first message decides. A caller who has the role `least` in no atespace is refused before it is read.
    Message {
        least: Option<Role>,
        read: Reader,
    },
}

fn decode<M: prost::Message + Default>(bytes: Bytes) -> Result<M> {
    M::decode(bytes).map_err(|error| invalid(format!("the message cannot be read: {error}")))
}

fn one(role: Role, atespace: &str) -> Result<Grant> {
    Ok(Grant { role, atespace: (atespace != "*").then(|| atespace.parse()).transpose()? })
}

/// `role` in the atespace that a message of the given type names. One that names none means `default`.
macro_rules! within {
    ($role:ident, $type:ty, |$message:ident| $atespace:expr) => {
        Rule::Message {
            least: Some(Role::$role),
            read: |bytes| {
                let $message: $type = decode(bytes)?;
                Ok(vec![one(Role::$role, &$atespace)?])
            },
        }
    };
    ($role:ident, $type:ty) => {
        within!($role, $type, |message| message.atespace)
    };
}

/// The first message of a stream, which opens it.
macro_rules! opening {
    ($type:ty, $variant:path, |$open:ident| $atespace:expr) => {
        within!(User, $type, |message| match message.request {
            Some($variant($open)) => $atespace,
            _ => return Err(invalid("the first request of this stream must open it")),
        })
    };
}

fn of(run: Option<v1::Ref>) -> String {
    run.unwrap_or_default().atespace
}

pub(super) fn find(request: &Request) -> Rule {
    let path = request.uri().path();
    // The router and the guest services.
    if request.headers().contains_key(TASK_HEADER) || path.starts_with(GUEST_SERVICES) {
        let task = wire::named_task(request.headers());
        return Rule::Needs(task.map(|task| Grant { role: Role::User, atespace: Some(task.atespace) }));
    }
    let listed = match path.strip_prefix('/').and_then(|path| path.split_once('/')) {
        Some(("ax.v1.Ax", method)) => own(method),
        Some(("ax.v1.Sandboxes", method)) => sandboxes(method),
        Some(("ax.v1.Builds", "Build")) => Some(within!(User, v1::BuildRequest)),
        Some(("ax.v1.Builds", "Save")) => Some(within!(Viewer, v1::Ref)),
        Some(("ax.v1alpha1.AX", method)) => orchestrator(method),
        // AX's executor knows no atespaces.
        Some(("ax.ControllerService" | "ax.ExecutionService", "Exec"))
        | Some(("ax.ConversationService", "DeleteConversation" | "ForkConversation")) => {
            Some(Rule::Needs(one(Role::User, "")))
        }
        Some(("grpc.health.v1.Health", _)) => Some(Rule::Public),
        Some(("grpc.reflection.v1.ServerReflection" | "grpc.reflection.v1alpha.ServerReflection", _)) => {
            Some(Rule::Known)
        }
        _ => route(path),
    };
    listed.unwrap_or(Rule::Needs(Ok(Grant::OWNER)))
}

fn route(path: &str) -> Option<Rule> {
    Some(match path {
        "/healthz" | "/readyz" => Rule::Public,
        "/.well-known/openid-configuration" | "/.well-known/jwks.json" | "/.well-known/spiffe-bundle.pem" => {
            Rule::Public
        }
        "/metrics" => Rule::Needs(one(Role::Viewer, "*")),
        // The pages hold no data, and each of their calls is checked here again as an RPC.
        _ if path == "/" || path.starts_with("/ui/") => Rule::Public,
        // These routes check a run's token themselves, and accept no other.
        _ if path == "/v1/children" || path.starts_with("/v1/children/") => Rule::Public,
        _ => return None,
    })
}

fn own(method: &str) -> Option<Rule> {
    use v1::{attach_request, forward_request, import_request, shell_request, write_files_request};
    Some(match method {
        "Hello" => Rule::Known,
        "Workers" => Rule::Needs(one(Role::Viewer, "*")),
        "Get" | "Forks" => within!(Viewer, v1::Ref),
        "Overview" => Rule::Message { least: Some(Role::Viewer), read: overview },
        "Diff" => Rule::Message { least: Some(Role::Viewer), read: diff },
        "Pull" => within!(User, v1::PullRequest, |message| of(message.run)),
        "Snapshot" => within!(User, v1::SnapshotRequest, |message| of(message.run)),
        "NameSnapshot" => within!(User, v1::NameSnapshotRequest, |message| of(message.run)),
        "Settle" => within!(User, v1::SettleRequest, |message| of(message.run)),
        "Push" => within!(User, v1::PushRequest, |message| of(message.run)),
        "List" | "Watch" => within!(Viewer, v1::ListRequest),
        "Follow" => within!(Viewer, v1::FollowRequest, |message| of(message.run)),
        "SearchOutput" => within!(Viewer, v1::SearchOutputRequest, |message| of(message.run)),
        "ReadFiles" => within!(Viewer, v1::ReadFilesRequest, |message| of(message.run)),
        "Export" => within!(Viewer, v1::ExportRequest, |message| of(message.run)),
        "Upload" => within!(User, v1::UploadRequest),
        "CreateTask" => within!(User, v1::CreateTaskRequest),
        "StartBatch" => within!(User, v1::StartBatchRequest, |message| message.task.unwrap_or_default().atespace),
        "VerifyBatch" => within!(User, v1::VerifyBatchRequest, |message| of(message.run)),
        "Results" => within!(Viewer, v1::ResultsRequest, |message| of(message.run)),
        "ReadCases" => within!(Viewer, v1::Ref),
        "StartTurn" => within!(User, v1::StartTurnRequest),
        "Fork" => within!(User, v1::ForkRequest, |message| of(message.source)),
        "Cancel" | "Suspend" => within!(User, v1::Ref),
        "Resume" => within!(User, v1::ResumeRequest, |message| of(message.run)),
        "Decide" => within!(User, v1::DecideRequest, |message| of(message.run)),
        "Attach" => opening!(v1::AttachRequest, attach_request::Request::Open, |open| of(open.run)),
        "Shell" => opening!(v1::ShellRequest, shell_request::Request::Open, |open| of(open.run)),
        "Forward" => opening!(v1::ForwardRequest, forward_request::Request::Open, |open| of(open.run)),
        "WriteFiles" => opening!(v1::WriteFilesRequest, write_files_request::Request::Target, |target| of(target.run)),
        "Import" => opening!(v1::ImportRequest, import_request::Request::Options, |options| options.atespace),
        "Collect" => within!(Admin, v1::CollectRequest),
        "DiskUsage" => within!(Admin, v1::DiskUsageRequest),
        "Apply" => Rule::Message { least: Some(Role::User), read: apply },
        "Delete" => Rule::Message { least: Some(Role::User), read: delete },
        "Steps" => Rule::Message { least: None, read: steps },
        _ => return None,
    })
}

/// An overview of all atespaces covers those that the caller may read.
fn overview(bytes: Bytes) -> Result<Vec<Grant>> {
    let needed = one(Role::Viewer, &decode::<v1::OverviewRequest>(bytes)?.atespace)?;
    Ok(Vec::from_iter(needed.atespace.is_some().then_some(needed)))
}

fn diff(bytes: Bytes) -> Result<Vec<Grant>> {
    let v1::DiffRequest { run, from, .. } = decode(bytes)?;
    [run.unwrap_or_default()].into_iter().chain(from).map(|run| one(Role::Viewer, &run.atespace)).collect()
}

fn to_write(manifest: &Manifest) -> Grant {
    Grant { role: Role::to_write(manifest), atespace: Some(manifest.metadata.atespace.clone()) }
}

fn apply(bytes: Bytes) -> Result<Vec<Grant>> {
    let read = |(index, json): (usize, &String)| match ax_config::manifest::from_json(json) {
        Ok(manifest) => Ok(to_write(&manifest)),
        Err(why) => Err(invalid(format!("manifests_json[{index}]: {why}"))),
    };
    decode::<v1::ApplyRequest>(bytes)?.manifests_json.iter().enumerate().map(read).collect()
}

fn delete(bytes: Bytes) -> Result<Vec<Grant>> {
    let target: v1::Ref = decode(bytes)?;
    Ok(vec![one(Role::to_change(target.kind.parse::<Kind>()?), &target.atespace)?])
}

/// An agent that ax called needs only the token of that call, which is good for nothing else.
fn steps(bytes: Bytes) -> Result<Vec<Grant>> {
    match decode::<v1::StepRequest>(bytes)?.request {
        Some(v1::step_request::Request::Open(open)) if !open.token.is_empty() => Ok(Vec::new()),
        Some(v1::step_request::Request::Open(open)) => Ok(vec![one(Role::User, &open.atespace)?]),
        _ => Err(invalid("the first request of a stream of steps is `open`")),
    }
}

fn sandboxes(method: &str) -> Option<Rule> {
    Some(match method {
        "Create" => within!(User, v1::CreateTaskRequest),
        "Extend" => within!(User, v1::ExtendRequest, |message| of(message.run)),
        "Rewind" => within!(User, v1::RewindRequest, |message| of(message.run)),
        "Exec" => within!(User, v1::ExecRequest, |message| of(message.run)),
        "Join" => within!(Viewer, v1::JoinRequest, |message| of(message.run)),
        "ListCommands" => within!(Viewer, v1::Ref),
        "Control" => within!(User, v1::ControlRequest, |message| of(message.run)),
        // These only read, but they start a sandbox to do so.
        "ReadFile" | "WatchFiles" => within!(User, v1::PathRequest, |message| of(message.run)),
        "Stat" => within!(User, v1::StatRequest, |message| of(message.run)),
        "WriteFile" => opening!(v1::WriteFileRequest, v1::write_file_request::Request::Open, |open| of(open.run)),
        "EditFiles" => within!(User, v1::EditFilesRequest, |message| of(message.run)),
        _ => return None,
    })
}

fn orchestrator(method: &str) -> Option<Rule> {
    use orchestrator as wire;
    /// In a list request, an empty atespace means all atespaces.
    macro_rules! list {
        ($type:ty) => {
            within!(Viewer, $type, |message| if message.atespace.is_empty() { "*".into() } else { message.atespace })
        };
    }
    macro_rules! update {
        ($type:ty, $field:ident) => {
            Rule::Message {
                least: Some(Role::User),
                read: |bytes| Ok(vec![to_write(&decode::<$type>(bytes)?.$field.unwrap_or_default().to_manifest()?)]),
            }
        };
    }
    Some(match method {
        "GetTask" => within!(Viewer, wire::GetTaskRequest),
        "WatchTask" => within!(Viewer, wire::WatchTaskRequest),
        "GetGateway" => within!(Viewer, wire::GetGatewayRequest),
        "GetWorkspace" => within!(Viewer, wire::GetWorkspaceRequest),
        "GetModel" => within!(Viewer, wire::GetModelRequest),
        "ListTasks" => list!(wire::ListTasksRequest),
        "ListGateways" => list!(wire::ListGatewaysRequest),
        "ListWorkspaces" => list!(wire::ListWorkspacesRequest),
        "ListModels" => list!(wire::ListModelsRequest),
        "UpdateTask" => update!(wire::UpdateTaskRequest, task),
        "UpdateGateway" => update!(wire::UpdateGatewayRequest, gateway),
        "UpdateWorkspace" => update!(wire::UpdateWorkspaceRequest, workspace),
        "UpdateModel" => update!(wire::UpdateModelRequest, model),
        "SuspendTask" => within!(User, wire::SuspendTaskRequest),
        "ResumeTask" => within!(User, wire::ResumeTaskRequest),
        "DeleteTask" => within!(User, wire::DeleteTaskRequest),
        "DeleteWorkspace" => within!(User, wire::DeleteWorkspaceRequest),
        "DeleteGateway" => within!(Admin, wire::DeleteGatewayRequest),
        "DeleteModel" => within!(Admin, wire::DeleteModelRequest),
        _ => return None,
    })
}
