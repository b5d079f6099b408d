//! `ax.v1alpha1.AX`, the protocol of Google's AX orchestrator, on top of apply and the requests of `ax.v1`.

use std::collections::VecDeque;

use ax_compat::orchestrator::{self, ManifestMessage};
use ax_core::id::{Atespace, ParseError};
use ax_core::manifest::Manifest;
use ax_core::resource::{Kind, Name};
use ax_core::summary::Phase;
use ax_proto::orchestrator::ax_server::Ax;
use ax_proto::orchestrator::{self as wire, Gateway, Model, Task, Workspace};
use ax_store::{Filter, Record};
use futures::TryStreamExt;
use tonic::Request;

use super::{Answer, Outbox, Replies, next_change, reply, stream};
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::requests;
use crate::resources::{self, Applied};
use crate::run::Notice;
use crate::server::Server;

const DEFAULT_LIMIT: usize = 50;

pub(super) struct Orchestrator(pub(super) &'static Server);

/// The caller, and the name in a request that has `atespace` and `name`.
macro_rules! named {
    ($request:expr, $kind:ident) => {{
        let (caller, request) = (Caller::of(&$request), $request.into_inner());
        let atespace = request.atespace.parse().map_err(Error::from)?;
        (caller, Name { atespace, kind: Kind::$kind, name: request.name })
    }};
}

fn task(record: &Record) -> Result<Task> {
    Ok(orchestrator::task(&requests::document(record))?)
}

/// In a list, no atespace stands for all.
fn scope(atespace: &str) -> Result<Option<Atespace>> {
    Ok((!matches!(atespace, "" | "*")).then(|| atespace.parse()).transpose()?)
}

impl Orchestrator {
    async fn apply(&self, caller: Caller, kind: Kind, sent: Option<Result<Manifest, ParseError>>) -> Result<Applied> {
        let manifest = sent.ok_or_else(|| Error::Invalid(format!("{kind} is required")))??;
        Ok(resources::apply(self.0, caller, vec![manifest], false).await?.swap_remove(0))
    }

    async fn update<M: ManifestMessage>(&self, caller: Caller, kind: Kind, sent: Option<M>) -> Result<M> {
        match self.apply(caller, kind, sent.map(|sent| sent.to_manifest())).await? {
            Applied::Resource(_, resource) => Ok(M::from_manifest(&resource.manifest)?),
            Applied::Task(..) => Err(Error::Internal(format!("a {kind} was stored as a Task"))),
        }
    }

    async fn get<M: ManifestMessage>(&self, (caller, name): (Caller, Name)) -> Result<M> {
        Ok(M::from_manifest(&resources::get(self.0, caller, &name).await?.manifest)?)
    }

    /// Newest first.
    async fn list<M: ManifestMessage>(&self, caller: Caller, kind: Kind, atespace: &str) -> Result<Vec<M>> {
        let all = resources::all(self.0, caller, kind, scope(atespace)?.as_ref()).await?;
        all.iter().rev().map(|resource| Ok(M::from_manifest(&resource.manifest)?)).collect()
    }

    /// What is absent counts as deleted.
    async fn delete(&self, (caller, name): (Caller, Name)) -> Result<()> {
        match resources::delete(self.0, caller, name, String::new()).await {
            Err(Error::NotFound(_)) => Ok(()),
            other => other,
        }
    }
}

/// As in AX, a change to Running ends the watch. So does a Task that can change no more, where AX would wait for ever.
async fn watch(
    server: &'static Server,
    caller: Caller,
    name: Name,
    outbox: Outbox<wire::WatchTaskResponse>,
) -> Result<()> {
    let response = |action: &str, record: &Record| {
        task(record).map(|task| wire::WatchTaskResponse { task: Some(task), action: action.into() })
    };
    let mut notices = server.feeds.notices();
    let first = requests::find(server, caller, &name).await?;
    if let Some(record) = &first {
        outbox.send(response("INITIAL", record)?).await?;
        if record.summary.status.phase.is_ended() {
            return Ok(());
        }
    }
    loop {
        let Notice { record, deleted } = next_change(server, &mut notices).await?;
        if record.name != name {
            continue;
        }
        if deleted {
            return Ok(());
        }
        if first.as_ref().is_none_or(|first| first.id != record.id || first.last_seq < record.last_seq) {
            caller.may_touch(&record)?;
            outbox.send(response("MODIFIED", &record)?).await?;
            if matches!(record.summary.status.phase, Phase::Running | Phase::Completed | Phase::Failed) {
                return Ok(());
            }
        }
    }
}

#[tonic::async_trait]
impl Ax for Orchestrator {
    async fn get_task(&self, request: Request<wire::GetTaskRequest>) -> Answer<Task> {
        let (caller, name) = named!(request, Task);
        reply(task(&requests::get(self.0, caller, &name).await?)?)
    }

    async fn list_tasks(&self, request: Request<wire::ListTasksRequest>) -> Answer<wire::ListTasksResponse> {
        let (caller, request) = (Caller::of(&request), request.into_inner());
        let limit = usize::try_from(request.limit).ok().filter(|limit| *limit > 0).unwrap_or(DEFAULT_LIMIT);
        let offset = usize::try_from(request.offset).unwrap_or(0);
        // The store lists oldest first, and AX newest first.
        let (mut records, mut newest) =
            (self.0.records(Filter::Kind(Kind::Task, scope(&request.atespace)?)), VecDeque::new());
        while let Some(record) = records.try_next().await? {
            if caller.may_touch(&record).is_ok() && record.summary.step.is_none() {
                newest.push_front(record);
                newest.truncate(offset.saturating_add(limit));
            }
        }
        reply(wire::ListTasksResponse { tasks: newest.iter().skip(offset).map(task).collect::<Result<_>>()? })
    }

    async fn update_task(&self, request: Request<wire::UpdateTaskRequest>) -> Answer<Task> {
        let (caller, sent) = (Caller::of(&request), request.into_inner().task);
        match self.apply(caller, Kind::Task, sent.map(|sent| sent.to_manifest())).await? {
            Applied::Task(_, Some(record)) => reply(task(&record)?),
            _ => Err(Error::Internal("a Task was applied and has no record".into()).into()),
        }
    }

    async fn delete_task(&self, request: Request<wire::DeleteTaskRequest>) -> Answer<wire::DeleteTaskResponse> {
        let (caller, name) = named!(request, Task);
        let run = requests::open(self.0, &requests::get(self.0, caller, &name).await?);
        run.decide(|state| Ok(state.delete())).await?;
        reply(wire::DeleteTaskResponse {})
    }

    async fn suspend_task(&self, request: Request<wire::SuspendTaskRequest>) -> Answer<Task> {
        let (caller, name) = named!(request, Task);
        let record = requests::get(self.0, caller, &name).await?;
        reply(task(&requests::ask_to_suspend(self.0, &record).await?)?)
    }

    async fn resume_task(&self, request: Request<wire::ResumeTaskRequest>) -> Answer<Task> {
        let (caller, name) = named!(request, Task);
        let record = requests::get(self.0, caller, &name).await?;
        reply(task(&requests::resume(self.0, &record, self.0.keys.own.clone()).await?)?)
    }

    type WatchTaskStream = Replies<wire::WatchTaskResponse>;

    async fn watch_task(&self, request: Request<wire::WatchTaskRequest>) -> Answer<Self::WatchTaskStream> {
        let (caller, name) = named!(request, Task);
        stream(|outbox| watch(self.0, caller, name, outbox))
    }

    async fn get_gateway(&self, request: Request<wire::GetGatewayRequest>) -> Answer<Gateway> {
        reply(self.get(named!(request, Gateway)).await?)
    }

    async fn list_gateways(&self, request: Request<wire::ListGatewaysRequest>) -> Answer<wire::ListGatewaysResponse> {
        let gateways = self.list(Caller::of(&request), Kind::Gateway, &request.get_ref().atespace).await?;
        reply(wire::ListGatewaysResponse { gateways })
    }

    async fn update_gateway(&self, request: Request<wire::UpdateGatewayRequest>) -> Answer<Gateway> {
        reply(self.update::<Gateway>(Caller::of(&request), Kind::Gateway, request.into_inner().gateway).await?)
    }

    async fn delete_gateway(
        &self,
        request: Request<wire::DeleteGatewayRequest>,
    ) -> Answer<wire::DeleteGatewayResponse> {
        self.delete(named!(request, Gateway)).await?;
        reply(wire::DeleteGatewayResponse {})
    }

    async fn get_workspace(&self, request: Request<wire::GetWorkspaceRequest>) -> Answer<Workspace> {
        reply(self.get(named!(request, Workspace)).await?)
    }

    async fn list_workspaces(
        &self,
        request: Request<wire::ListWorkspacesRequest>,
    ) -> Answer<wire::ListWorkspacesResponse> {
        let workspaces = self.list(Caller::of(&request), Kind::Workspace, &request.get_ref().atespace).await?;
        reply(wire::ListWorkspacesResponse { workspaces })
    }

    async fn update_workspace(&self, request: Request<wire::UpdateWorkspaceRequest>) -> Answer<Workspace> {
        reply(self.update::<Workspace>(Caller::of(&request), Kind::Workspace, request.into_inner().workspace).await?)
    }

    async fn delete_workspace(
        &self,
        request: Request<wire::DeleteWorkspaceRequest>,
    ) -> Answer<wire::DeleteWorkspaceResponse> {
        self.delete(named!(request, Workspace)).await?;
        reply(wire::DeleteWorkspaceResponse {})
    }

    async fn get_model(&self, request: Request<wire::GetModelRequest>) -> Answer<Model> {
        reply(self.get(named!(request, Model)).await?)
    }

    async fn list_models(&self, request: Request<wire::ListModelsRequest>) -> Answer<wire::ListModelsResponse> {
        let models = self.list(Caller::of(&request), Kind::Model, &request.get_ref().atespace).await?;
        reply(wire::ListModelsResponse { models })
    }

    async fn update_model(&self, request: Request<wire::UpdateModelRequest>) -> Answer<Model> {
        reply(self.update::<Model>(Caller::of(&request), Kind::Model, request.into_inner().model).await?)
    }

    async fn delete_model(&self, request: Request<wire::DeleteModelRequest>) -> Answer<wire::DeleteModelResponse> {
        self.delete(named!(request, Model)).await?;
        reply(wire::DeleteModelResponse {})
    }
}
