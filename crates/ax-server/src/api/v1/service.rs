//! Says which handler answers each RPC.

use std::sync::Arc;

use ax_engine::Engine;
use ax_proto::v1::ax_server::Ax;
use ax_proto::v1::*;
use tonic::{Request, Streaming};

use super::batches::BatchesApi;
use super::census::Census;
use super::changes::ChangesApi;
use super::disk::DiskApi;
use super::files::FilesApi;
use super::follow::FollowApi;
use super::list::ListApi;
use super::resources::ResourcesApi;
use super::runs::RunsApi;
use super::server::ServerApi;
use super::transfer::TransferApi;
use super::{forward, overview, search, shell, steps};
use crate::api::inside::Origin;
use crate::api::split;
use crate::cluster::{Cluster, ForwardedCaller};
use crate::error::ApiError;
use crate::replies::{Answer, Replies, answer, stream};

pub(in crate::api) struct Service {
    server: ServerApi,
    disk: DiskApi,
    runs: RunsApi,
    batches: BatchesApi,
    resources: ResourcesApi,
    list: ListApi,
    census: Arc<Census>,
    follow: FollowApi,
    files: FilesApi,
    changes: ChangesApi,
    transfer: TransferApi,
    ingress: Arc<ax_engine::ingress::Ingress>,
    steps: Arc<ax_engine::steps::Steps>,
}

/// Builds a group of handlers from the parts of the engine that are named.
macro_rules! with {
    ($engine:ident, $group:ident { $($part:ident),* $(; $other:ident)? }) => {
        $group { $($part: $engine.$part.clone(),)* $($other)? }
    };
}

impl Service {
    pub(in crate::api) fn new(engine: &Engine, cluster: Option<Arc<Cluster>>) -> Self {
        Self {
            server: with!(engine, ServerApi { requests, settings, capacity }),
            disk: with!(engine, DiskApi { settings, retention, collector, file_store, disk, backups }),
            runs: with!(engine, RunsApi { requests }),
            batches: with!(engine, BatchesApi { requests, batches }),
            resources: with!(engine, ResourcesApi { requests, resources, applier, images }),
            list: with!(engine, ListApi { runs }),
            census: Census::start(engine.runs.clone()),
            follow: with!(engine, FollowApi { requests, file_store; cluster }),
            files: with!(engine, FilesApi { requests, files, file_store, quotas }),
            changes: with!(engine, ChangesApi { requests, files, file_store }),
            transfer: with!(engine, TransferApi { requests, transfers }),
            ingress: engine.ingress.clone(),
            steps: engine.steps.clone(),
        }
    }
}

/// Answers with what a handler makes of the caller and the request's message.
macro_rules! call {
    ($request:ident, $($handler:tt)+) => {{
        let (caller, message) = split($request);
        answer($($handler)+(caller, message)).await
    }};
}

/// Begins the response before the handler has read anything, since the client may wait for that.
macro_rules! call_streaming {
    ($request:ident, $handler:expr $(, $part:expr)*) => {{
        let (caller, message) = split($request);
        Ok(stream(|outbox| $handler($($part.clone(),)* caller, message, outbox)).into())
    }};
}

fn is_run(reference: &Request<Ref>) -> Result<bool, ApiError> {
    Ok(ax_core::resource::Name::try_from(reference.get_ref())?.kind.is_run())
}

fn lists_runs(request: &Request<ListRequest>) -> Result<bool, ApiError> {
    Ok(request.get_ref().kind.parse::<ax_core::resource::Kind>()?.is_run())
}

#[tonic::async_trait]
impl Ax for Service {
    async fn hello(&self, request: Request<HelloRequest>) -> Answer<HelloResponse> {
        call!(request, self.server.hello)
    }

    async fn stop(&self, request: Request<StopRequest>) -> Answer<StopResponse> {
        call!(request, self.server.stop)
    }

    async fn workers(&self, request: Request<WorkersRequest>) -> Answer<WorkersResponse> {
        call!(request, self.server.workers)
    }

    async fn collect(&self, request: Request<CollectRequest>) -> Answer<CollectResponse> {
        call!(request, self.disk.collect)
    }

    async fn disk_usage(&self, request: Request<DiskUsageRequest>) -> Answer<DiskUsageResponse> {
        call!(request, self.disk.usage)
    }

    type BackupStream = Replies<BackupPiece>;

    async fn backup(&self, request: Request<BackupRequest>) -> Answer<Self::BackupStream> {
        call!(request, self.disk.backup)
    }

    async fn apply(&self, request: Request<ApplyRequest>) -> Answer<ApplyResponse> {
        call!(request, self.resources.apply)
    }

    async fn create_task(&self, request: Request<CreateTaskRequest>) -> Answer<Resource> {
        call!(request, self.runs.create_task)
    }

    async fn start_batch(&self, request: Request<StartBatchRequest>) -> Answer<Resource> {
        call!(request, self.batches.start)
    }

    async fn verify_batch(&self, request: Request<VerifyBatchRequest>) -> Answer<Resource> {
        call!(request, self.batches.verify)
    }

    type ResultsStream = Replies<ResultsResponse>;

    async fn results(&self, request: Request<ResultsRequest>) -> Answer<Self::ResultsStream> {
        call_streaming!(request, BatchesApi::results, self.batches)
    }

    type ReadCasesStream = Replies<ReadCasesResponse>;

    async fn read_cases(&self, request: Request<Ref>) -> Answer<Self::ReadCasesStream> {
        call_streaming!(request, BatchesApi::read_cases, self.batches)
    }

    async fn ask_peer(&self, request: Request<PeerMessage>) -> Answer<PeerMessage> {
        call!(request, self.batches.ask_peer)
    }

    async fn start_turn(&self, request: Request<StartTurnRequest>) -> Answer<StartTurnResponse> {
        call!(request, self.runs.start_turn)
    }

    async fn fork(&self, request: Request<ForkRequest>) -> Answer<Resource> {
        call!(request, self.runs.fork)
    }

    async fn cancel(&self, request: Request<Ref>) -> Answer<Resource> {
        call!(request, self.runs.cancel)
    }

    async fn suspend(&self, request: Request<Ref>) -> Answer<Resource> {
        call!(request, self.runs.suspend)
    }

    async fn resume(&self, request: Request<ResumeRequest>) -> Answer<Resource> {
        call!(request, self.runs.resume)
    }

    async fn decide(&self, request: Request<DecideRequest>) -> Answer<DecideResponse> {
        call!(request, self.runs.decide)
    }

    async fn get(&self, request: Request<Ref>) -> Answer<Resource> {
        if is_run(&request)? { call!(request, self.runs.get) } else { call!(request, self.resources.get) }
    }

    async fn delete(&self, request: Request<Ref>) -> Answer<DeleteResponse> {
        if is_run(&request)? { call!(request, self.runs.delete) } else { call!(request, self.resources.delete) }
    }

    async fn list(&self, request: Request<ListRequest>) -> Answer<ListResponse> {
        if lists_runs(&request)? { call!(request, self.list.list) } else { call!(request, self.resources.list) }
    }

    type WatchStream = Replies<Change>;

    async fn watch(&self, request: Request<ListRequest>) -> Answer<Replies<Change>> {
        if lists_runs(&request)? { call!(request, self.list.watch) } else { call!(request, self.resources.watch) }
    }

    async fn overview(&self, request: Request<OverviewRequest>) -> Answer<OverviewResponse> {
        let (principal, (caller, message)) = (request.extensions().get().cloned(), split(request));
        answer(overview::overview(&self.census, caller, principal, message)).await
    }

    async fn forks(&self, request: Request<Ref>) -> Answer<ForksResponse> {
        let (caller, message) = split(request);
        answer(overview::forks(&self.runs.requests, &self.census, caller, message)).await
    }

    type FollowStream = Replies<Update>;

    async fn follow(&self, request: Request<FollowRequest>) -> Answer<Replies<Update>> {
        let (forwarded, (caller, message)) = (ForwardedCaller::of(request.extensions()), split(request));
        answer(self.follow.follow(caller, forwarded, message)).await
    }

    type SearchOutputStream = Replies<OutputMatch>;

    async fn search_output(&self, request: Request<SearchOutputRequest>) -> Answer<Replies<OutputMatch>> {
        call_streaming!(request, search::serve, self.runs.requests, self.files.file_store)
    }

    type AttachStream = Replies<Update>;

    async fn attach(&self, request: Request<Streaming<AttachRequest>>) -> Answer<Replies<Update>> {
        call_streaming!(request, FollowApi::attach, self.follow)
    }

    type ShellStream = Replies<ShellReply>;

    async fn shell(&self, request: Request<Streaming<ShellRequest>>) -> Answer<Replies<ShellReply>> {
        call_streaming!(request, shell::serve, self.runs.requests, self.ingress, self.files.file_store)
    }

    type ForwardStream = Replies<Piece>;

    async fn forward(&self, request: Request<Streaming<ForwardRequest>>) -> Answer<Replies<Piece>> {
        call_streaming!(request, forward::serve, self.runs.requests, self.ingress)
    }

    type StepsStream = Replies<StepReply>;

    async fn steps(&self, request: Request<Streaming<StepRequest>>) -> Answer<Replies<StepReply>> {
        let (is_inside, (caller, messages)) = (request.extensions().get::<Origin>().is_some(), split(request));
        let (steps, node) = (self.steps.clone(), self.runs.requests.runs.node.clone());
        Ok(stream(|outbox| steps::serve(steps, node, (!is_inside).then_some(caller), messages, outbox)).into())
    }

    type UploadStream = Replies<UploadResponse>;

    async fn upload(&self, request: Request<Streaming<UploadRequest>>) -> Answer<Replies<UploadResponse>> {
        Ok(stream(|outbox| self.files.clone().upload(request.into_inner(), outbox)).into())
    }

    async fn name_snapshot(&self, request: Request<NameSnapshotRequest>) -> Answer<Resource> {
        call!(request, self.resources.name_snapshot)
    }

    async fn snapshot(&self, request: Request<SnapshotRequest>) -> Answer<SnapshotResponse> {
        call!(request, self.files.snapshot)
    }

    type ReadFilesStream = Replies<FileItem>;

    async fn read_files(&self, request: Request<ReadFilesRequest>) -> Answer<Replies<FileItem>> {
        call!(request, self.files.read_files)
    }

    async fn write_files(&self, request: Request<Streaming<WriteFilesRequest>>) -> Answer<WriteFilesResponse> {
        call!(request, self.files.write_files)
    }

    type DiffStream = Replies<DiffResponse>;

    async fn diff(&self, request: Request<DiffRequest>) -> Answer<Replies<DiffResponse>> {
        call_streaming!(request, ChangesApi::diff, self.changes)
    }

    type PullStream = Replies<PullResponse>;

    async fn pull(&self, request: Request<PullRequest>) -> Answer<Replies<PullResponse>> {
        call!(request, self.changes.pull)
    }

    async fn settle(&self, request: Request<SettleRequest>) -> Answer<SettleResponse> {
        call!(request, self.changes.settle)
    }

    async fn push(&self, request: Request<PushRequest>) -> Answer<PushResponse> {
        call!(request, self.changes.push)
    }

    type ExportStream = Replies<Piece>;

    async fn export(&self, request: Request<ExportRequest>) -> Answer<Replies<Piece>> {
        call!(request, self.transfer.export)
    }

    async fn import(&self, request: Request<Streaming<ImportRequest>>) -> Answer<Resource> {
        call!(request, self.transfer.import)
    }
}
