//! `ax.v1`: parses each request at the edge, and hands it on.

mod changes;
mod collect;
mod files;
mod follow;
mod forward;
mod list;
mod overview;
mod resources;
mod shell;
mod steps;

use ax_core::event::{Console, Creation};
use ax_core::id::{Atespace, Seq};
use ax_core::manifest::Body;
use ax_core::message::USER;
use ax_core::resource::{API_VERSION, Kind, Name, Tags};
use ax_core::spec::{TaskSpec, WORKSPACE};
use ax_proto::v1::ax_server::Ax;
use ax_proto::v1::{self, Ref, Resource};
use ax_store::{Filter, Record};
use futures::{StreamExt, TryStreamExt};
use serde_json::value::RawValue;
use tonic::{Request, Streaming};

use super::{Answer, Replies, reply, stream};
use crate::agents::Choice;
use crate::auth::actor;
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::files::Pin;
use crate::requests::{self, Decision, Fork, NewTurn};
use crate::server::Server;
use crate::transfer;

pub(super) struct Api(pub(super) &'static Server);

fn split<T>(request: Request<T>) -> (Caller, T) {
    (Caller::of(&request), request.into_inner())
}

fn resource(record: &Record) -> Result<Resource> {
    Ok(Resource { json: serde_json::to_string(&requests::document(record))?, last_seq: record.last_seq.0 })
}

async fn run_of(server: &Server, caller: Caller, reference: Option<&Ref>) -> Result<Record> {
    let reference = reference.ok_or_else(|| Error::Invalid("the request names no run".into()))?;
    let name = Name::try_from(reference)?;
    if !name.kind.is_run() {
        return Err(Error::Invalid(format!("{name} is configuration; only a task or a conversation will do here")));
    }
    let record = requests::get(server, caller, &name).await?;
    if reference.uid.is_empty() || reference.uid == record.id.to_string() {
        Ok(record)
    } else {
        Err(Error::not_found(&name))
    }
}

/// The first request of a stream.
async fn first<T>(requests: &mut Streaming<T>) -> Result<T> {
    requests.message().await?.ok_or_else(|| Error::Invalid("the stream has no first request".into()))
}

/// Reads the `spec` of a Task as a manifest's is read.
pub(super) fn parse_spec(json: &str) -> Result<TaskSpec> {
    let spec: &RawValue = serde_json::from_str(if json.is_empty() { "{}" } else { json })
        .map_err(|error| Error::Invalid(format!("spec_json is not JSON: {error}")))?;
    let document =
        format!(r#"{{"apiVersion":"{API_VERSION}","kind":"Task","metadata":{{"name":"run"}},"spec":{spec}}}"#);
    match ax_config::manifest::from_json(&document)?.body {
        Body::Task(spec) => Ok(spec),
        _ => Err(Error::Internal("a Task was read as another kind".into())),
    }
}

/// Reads the keys of a `spec` that a conversation has too.
fn parse_profile(json: &str) -> Result<TaskSpec> {
    let spec = parse_spec(json)?;
    let rest = serde_json::to_value(TaskSpec { profile: Default::default(), workspaces: Vec::new(), ..spec.clone() })?;
    match rest.as_object().and_then(|rest| rest.keys().next()) {
        Some(key) => Err(Error::Invalid(format!("spec.{key} is for Tasks; a conversation has only a sandbox's keys"))),
        None => Ok(spec),
    }
}

impl Api {
    async fn creation(
        &self,
        caller: Caller,
        name: &Name,
        labels: impl IntoIterator<Item = (String, String)>,
        spec: TaskSpec,
        snapshot: &str,
    ) -> Result<(Creation, [Option<Pin>; 2])> {
        let (snapshot, pin) = self.0.files.uploaded(&name.atespace, snapshot).await?;
        let mut creation =
            Creation::new(name.kind, Tags { labels: labels.into_iter().collect(), ..Tags::default() }, spec);
        caller.sign(&mut creation);
        creation.files.extend(pin.is_some().then(|| (WORKSPACE.into(), snapshot)));
        caller.may_ask_for(&creation.spec.profile)?;
        let home = crate::copies::seed(self.0, name, &mut creation).await?;
        Ok((creation, [pin, home]))
    }

    async fn new_task(
        &self,
        caller: Caller,
        request: v1::CreateTaskRequest,
    ) -> Result<(requests::NewTask, [Option<Pin>; 2])> {
        let name =
            requests::new_name(atespace(&request.atespace)?, Kind::Task, request.name, &request.idempotency_key)?;
        let (mut creation, pins) =
            self.creation(caller, &name, request.labels, parse_spec(&request.spec_json)?, &request.snapshot).await?;
        (creation.idempotency_key, creation.folder) = (request.idempotency_key, changes::origin(request.folder)?);
        creation.console = match request.terminal.map(size) {
            Some((rows, cols)) => Console::Terminal { rows, cols },
            None if request.stdin => Console::Pipe,
            None => Console::None,
        };
        let credentials = requests::credentials(self.0, caller, request.credentials).await?;
        let recorded = match request.replay {
            Some(run) => Some(run_of(self.0, caller, Some(&Ref { atespace: name.atespace.to_string(), ..run })).await?),
            None => None,
        };
        Ok((requests::NewTask { name, creation, credentials, recorded }, pins))
    }
}

fn atespace(text: &str) -> Result<Atespace> {
    Ok(text.parse()?)
}

fn size(terminal: v1::Terminal) -> (u16, u16) {
    (terminal.rows.try_into().unwrap_or(u16::MAX), terminal.cols.try_into().unwrap_or(u16::MAX))
}

#[tonic::async_trait]
impl Ax for Api {
    async fn hello(&self, request: Request<v1::HelloRequest>) -> Answer<v1::HelloResponse> {
        let ((caller, request), server) = (split(request), self.0);
        let mut response = v1::HelloResponse { version: env!("CARGO_PKG_VERSION").into(), ..Default::default() };
        requests::credentials(server, caller, request.credentials).await?;
        if caller == Caller::Owner {
            (response.pid, response.on_demand) = (std::process::id(), server.on_demand);
            response.address = server.address.clone().unwrap_or_default();
            if !server.drivers.is_empty() {
                let active = server.store.list(Filter::Driven, None, 1).await.map_err(Error::from)?;
                response.active_runs =
                    if active.is_empty() { 0 } else { server.drivers.len().try_into().unwrap_or(u32::MAX) };
            }
        }
        reply(response)
    }

    async fn stop(&self, request: Request<v1::StopRequest>) -> Answer<v1::StopResponse> {
        Caller::of(&request).require_owner("stop it")?;
        self.0.draining.cancel();
        reply(v1::StopResponse {})
    }

    async fn workers(&self, _: Request<v1::WorkersRequest>) -> Answer<v1::WorkersResponse> {
        let items = self.0.workers().await?.iter().map(serde_json::to_string).collect::<Result<_, _>>();
        reply(v1::WorkersResponse { items_json: items.map_err(Error::from)? })
    }

    type UploadStream = Replies<v1::UploadResponse>;

    async fn upload(&self, request: Request<Streaming<v1::UploadRequest>>) -> Answer<Self::UploadStream> {
        stream(|outbox| files::upload(self.0, request.into_inner(), outbox))
    }

    async fn apply(&self, request: Request<v1::ApplyRequest>) -> Answer<v1::ApplyResponse> {
        let (caller, request) = split(request);
        reply(resources::apply(self.0, caller, request).await?)
    }

    async fn create_task(&self, request: Request<v1::CreateTaskRequest>) -> Answer<Resource> {
        let (caller, request) = split(request);
        let (task, _pins) = self.new_task(caller, request).await?;
        reply(resource(&requests::create_task(self.0, caller, task).await?)?)
    }

    async fn start_batch(&self, request: Request<v1::StartBatchRequest>) -> Answer<Resource> {
        let (caller, v1::StartBatchRequest { task, inputs, parallel }) = split(request);
        let task = task.filter(|task| !task.stdin && task.terminal.is_none());
        let task = task.ok_or_else(|| Error::Invalid("a batch needs a task, without stdin or a terminal".into()))?;
        let (task, _pins) = self.new_task(caller, task).await?;
        reply(resource(&requests::start_batch(self.0, caller, task, inputs, parallel).await?)?)
    }

    async fn start_turn(&self, request: Request<v1::StartTurnRequest>) -> Answer<v1::StartTurnResponse> {
        let (caller, request) = split(request);
        let name = requests::new_name(
            atespace(&request.atespace)?,
            Kind::Conversation,
            request.conversation,
            &request.idempotency_key,
        )?;
        let (creation, _pin) = match request.create {
            Some(new) => {
                let (spec, folder) = (parse_profile(&new.spec_json)?, changes::origin(new.folder)?);
                self.creation(caller, &name, new.labels, spec, &new.snapshot)
                    .await
                    .map(|(creation, pin)| (Some(Creation { folder, ..creation }), pin))?
            }
            None => Default::default(),
        };
        let turn = NewTurn {
            name,
            creation,
            choice: Choice { agent: request.agent, config: request.agent_config, model: request.model },
            inputs: request
                .inputs
                .into_iter()
                .map(|input| input.parse(USER))
                .collect::<Result<_, _>>()
                .map_err(Error::from)?,
            approve_all: request.approve_all,
            credentials: requests::credentials(self.0, caller, request.credentials).await?,
            idempotency_key: request.idempotency_key,
        };
        let (record, seq) = requests::start_turn(self.0, caller, turn).await?;
        reply(v1::StartTurnResponse { conversation: Some(resource(&record)?), seq: seq.0 })
    }

    async fn fork(&self, request: Request<v1::ForkRequest>) -> Answer<Resource> {
        let (caller, request) = split(request);
        let source = run_of(self.0, caller, request.source.as_ref()).await?;
        let fork = Fork {
            seq: Seq(request.seq),
            name: request.name,
            choice: Choice { agent: request.agent, config: Vec::new(), model: request.model },
            credentials: requests::credentials(self.0, caller, request.credentials).await?,
            idempotency_key: request.idempotency_key,
            command: request.command,
            env: request.env.into_iter().collect(),
            budget: parse_budget(&request.budget_json)?,
        };
        reply(resource(&requests::fork(self.0, caller, source, fork).await?)?)
    }

    async fn get(&self, request: Request<Ref>) -> Answer<Resource> {
        let name = Name::try_from(request.get_ref()).map_err(Error::from)?;
        if !name.kind.is_run() {
            return reply(resources::get(self.0, Caller::of(&request), &name, &request.get_ref().uid).await?);
        }
        let mut record = run_of(self.0, Caller::of(&request), Some(request.get_ref())).await?;
        if let Some(cluster) =
            self.0.peers().filter(|_| record.summary.status.phase == ax_core::summary::Phase::Running)
        {
            std::sync::Arc::make_mut(&mut record.summary).status.worker = cluster.holder_name(record.id).await?;
        }
        reply(resource(&record)?)
    }

    async fn list(&self, request: Request<v1::ListRequest>) -> Answer<v1::ListResponse> {
        reply(list::list(self.0, Caller::of(&request), request.get_ref()).await?)
    }

    type WatchStream = Replies<v1::Change>;

    async fn watch(&self, request: Request<v1::ListRequest>) -> Answer<Self::WatchStream> {
        let query = list::Query::new(Caller::of(&request), request.get_ref())?;
        if !query.kind.is_run() {
            return stream(|outbox| resources::watch(self.0, query, outbox));
        }
        stream(|outbox| list::watch(self.0, query, outbox))
    }

    async fn overview(&self, request: Request<v1::OverviewRequest>) -> Answer<v1::OverviewResponse> {
        let principal = request.extensions().get().cloned();
        let (caller, request) = split(request);
        reply(overview::overview(self.0, caller, principal, request).await?)
    }

    async fn forks(&self, request: Request<Ref>) -> Answer<v1::ForksResponse> {
        let (caller, request) = split(request);
        let record = run_of(self.0, caller, Some(&request)).await?;
        reply(overview::forks(self.0, caller, record).await?)
    }

    type FollowStream = Replies<v1::Update>;

    async fn follow(&self, request: Request<v1::FollowRequest>) -> Answer<Self::FollowStream> {
        let (errand, (caller, request)) = (crate::cluster::Errand::of(request.extensions()), split(request));
        let record = run_of(self.0, caller, request.run.as_ref()).await?;
        stream(|outbox| follow::follow(self.0, errand, record, request, outbox))
    }

    type AttachStream = Replies<v1::Update>;

    async fn attach(&self, request: Request<Streaming<v1::AttachRequest>>) -> Answer<Self::AttachStream> {
        let (caller, requests) = split(request);
        stream(|outbox| follow::attach(self.0, caller, requests, outbox))
    }

    type ShellStream = Replies<v1::ShellReply>;

    async fn shell(&self, request: Request<Streaming<v1::ShellRequest>>) -> Answer<Self::ShellStream> {
        let (caller, requests) = split(request);
        stream(|outbox| shell::serve(self.0, caller, requests, outbox))
    }

    type ForwardStream = Replies<v1::Piece>;

    async fn forward(&self, request: Request<Streaming<v1::ForwardRequest>>) -> Answer<Self::ForwardStream> {
        let (caller, requests) = split(request);
        stream(|outbox| forward::serve(self.0, caller, requests, outbox))
    }

    async fn collect(&self, request: Request<v1::CollectRequest>) -> Answer<v1::CollectResponse> {
        let (caller, request) = split(request);
        reply(collect::collect(self.0, caller, request).await?)
    }

    async fn cancel(&self, request: Request<Ref>) -> Answer<Resource> {
        let record = run_of(self.0, Caller::of(&request), Some(request.get_ref())).await?;
        reply(resource(&requests::cancel(self.0, &record).await?)?)
    }

    async fn suspend(&self, request: Request<Ref>) -> Answer<Resource> {
        let record = run_of(self.0, Caller::of(&request), Some(request.get_ref())).await?;
        reply(resource(&requests::suspend(self.0, &record).await?)?)
    }

    async fn resume(&self, request: Request<v1::ResumeRequest>) -> Answer<Resource> {
        let (caller, request) = split(request);
        let record = run_of(self.0, caller, request.run.as_ref()).await?;
        let credentials = requests::credentials(self.0, caller, request.credentials).await?;
        let change = parse_budget(&request.budget_json)?;
        reply(resource(&requests::resume_with(self.0, caller, &record, credentials, &change).await?)?)
    }

    async fn decide(&self, request: Request<v1::DecideRequest>) -> Answer<v1::DecideResponse> {
        let (caller, request) = split(request);
        let record = run_of(self.0, caller, request.run.as_ref()).await?;
        let credentials = requests::credentials(self.0, caller, request.credentials).await?;
        let v1::DecideRequest { id, approved, always, comment, requested_at, .. } = request;
        let requested_at = (!requested_at.is_empty()).then(|| requested_at.parse()).transpose();
        let requested_at = requested_at.map_err(|error| Error::Invalid(format!("requested_at: {error}")))?;
        let decision = Decision { id, requested_at, approved, always, comment };
        let (record, question) = requests::decide(self.0, &record, decision, credentials).await?;
        reply(v1::DecideResponse { run: Some(resource(&record)?), question })
    }

    async fn delete(&self, request: Request<Ref>) -> Answer<v1::DeleteResponse> {
        let name = Name::try_from(request.get_ref()).map_err(Error::from)?;
        if !name.kind.is_run() {
            crate::resources::delete(self.0, Caller::of(&request), name, request.into_inner().uid).await?;
            return reply(v1::DeleteResponse {});
        }
        let record = run_of(self.0, Caller::of(&request), Some(request.get_ref())).await?;
        requests::delete(self.0, &record).await?;
        reply(v1::DeleteResponse {})
    }

    async fn snapshot(&self, request: Request<v1::SnapshotRequest>) -> Answer<v1::SnapshotResponse> {
        let (caller, request) = split(request);
        reply(files::snapshot(self.0, run_of(self.0, caller, request.run.as_ref()).await?, request.transient).await?)
    }

    type ReadFilesStream = Replies<v1::FileItem>;

    async fn read_files(&self, request: Request<v1::ReadFilesRequest>) -> Answer<Self::ReadFilesStream> {
        let (caller, request) = split(request);
        let record = run_of(self.0, caller, request.run.as_ref()).await?;
        stream(|outbox| files::read(self.0, record, request, outbox))
    }

    async fn write_files(&self, request: Request<Streaming<v1::WriteFilesRequest>>) -> Answer<v1::WriteFilesResponse> {
        let (caller, requests) = split(request);
        // In a task of its own, so that what was written is logged even if the client goes away.
        tokio::spawn(actor::inherit(files::write(self.0, caller, requests))).await.map_err(Error::from)??;
        reply(v1::WriteFilesResponse {})
    }

    type DiffStream = Replies<v1::DiffResponse>;

    async fn diff(&self, request: Request<v1::DiffRequest>) -> Answer<Self::DiffStream> {
        let (caller, request) = split(request);
        stream(|outbox| changes::diff(self.0, caller, request, outbox))
    }

    type PullStream = Replies<v1::PullResponse>;

    async fn pull(&self, request: Request<v1::PullRequest>) -> Answer<Self::PullStream> {
        let (caller, request) = split(request);
        let record = run_of(self.0, caller, request.run.as_ref()).await?;
        stream(|outbox| changes::pull(self.0, record, request, outbox))
    }

    async fn settle(&self, request: Request<v1::SettleRequest>) -> Answer<v1::SettleResponse> {
        let (caller, request) = split(request);
        reply(changes::settle(self.0, run_of(self.0, caller, request.run.as_ref()).await?, request).await?)
    }

    async fn push(&self, request: Request<v1::PushRequest>) -> Answer<v1::PushResponse> {
        let (caller, request) = split(request);
        let record = run_of(self.0, caller, request.run.as_ref()).await?;
        reply(tokio::spawn(actor::inherit(changes::push(self.0, record, request))).await.map_err(Error::from)??)
    }

    type ExportStream = Replies<v1::Piece>;

    async fn export(&self, request: Request<v1::ExportRequest>) -> Answer<Self::ExportStream> {
        let ((caller, request), server) = (split(request), self.0);
        let mut record = run_of(server, caller, request.run.as_ref()).await?;
        // The log of a run that has ended is its whole history, a snapshot that failed included.
        if request.files && !(record.name.kind == Kind::Task && record.summary.status.phase.is_ended()) {
            record = crate::live_files::save(server, &record).await?;
        }
        stream(move |outbox| async move {
            let (sender, mut lines) = tokio::sync::mpsc::channel::<Vec<u8>>(4);
            let relay = async {
                while let Some(line) = lines.recv().await {
                    for piece in line.chunks(1 << 20) {
                        outbox.send(v1::Piece { data: piece.into() }).await?;
                    }
                }
                Ok(())
            };
            tokio::try_join!(transfer::export(server, record, request.files, sender), relay).map(drop)
        })
    }

    async fn import(&self, request: Request<Streaming<v1::ImportRequest>>) -> Answer<Resource> {
        use v1::import_request::Request as Part;
        let (caller, mut requests) = split(request);
        let Some(Part::Options(options)) = first(&mut requests).await?.request else {
            return Err(Error::Invalid("the first request of an import has its options".into()).into());
        };
        let pieces = requests.map_err(std::io::Error::other).map(|request| match request?.request {
            Some(Part::Data(data)) => Ok(bytes::Bytes::from(data)),
            _ => Err(std::io::Error::other("only the first request of an import has options")),
        });
        let text = tokio_util::io::StreamReader::new(pieces);
        reply(resource(&transfer::import(self.0, caller, atespace(&options.atespace)?, options.name, text).await?)?)
    }

    type StepsStream = Replies<v1::StepReply>;

    async fn steps(&self, request: Request<Streaming<v1::StepRequest>>) -> Answer<Self::StepsStream> {
        let is_inside = crate::metadata::Inside::is_origin_of(request.extensions());
        let (caller, requests) = split(request);
        let caller = (!is_inside).then_some(caller);
        stream(|outbox| steps::serve(self.0, caller, requests, outbox))
    }
}

fn parse_budget(json: &str) -> Result<ax_core::spec::Budget> {
    Ok(if json.is_empty() {
        Default::default()
    } else {
        parse_spec(&format!(r#"{{"budget":{json}}}"#))?.profile.budget
    })
}
