//! `ax.v1alpha1.AX`, the protocol of Google's AX orchestrator, on top of apply and the requests of `ax.v1`.

use std::collections::VecDeque;
use std::sync::Arc;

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

use super::split;
use crate::error::{ApiError, Result, invalid};
use crate::replies::{Answer, Outbox, Replies, answer, next_change, stream};
use ax_engine::apply::{Applied, Applier};
use ax_engine::caller::Caller;
use ax_engine::error::Error;
use ax_engine::requests::Requests;
use ax_engine::resources::Resources;
use ax_engine::run::Notice;
use ax_engine::{control, documents};

const DEFAULT_LIMIT: usize = 50;

pub(super) struct Orchestrator {
    pub(super) requests: Arc<Requests>,
    pub(super) applier: Arc<Applier>,
    pub(super) resources: Arc<Resources>,
}

/// The caller, and the name in a request that has `atespace` and `name`.
macro_rules! named {
    ($request:expr, $kind:ident) => {{
        let (caller, request) = split($request);
        let atespace = request.atespace.parse().map_err(ApiError::from)?;
        (caller, Name { atespace, kind: Kind::$kind, name: request.name })
    }};
}

fn task(record: &Record) -> Result<Task> {
    Ok(orchestrator::task(&documents::document(record))?)
}

/// Parses the atespace of a list request. An empty one, or `*`, means all atespaces.
fn scope(atespace: &str) -> Result<Option<Atespace>> {
    Ok((!matches!(atespace, "" | "*")).then(|| atespace.parse()).transpose()?)
}

impl Orchestrator {
    async fn apply(&self, caller: Caller, kind: Kind, sent: Option<Result<Manifest, ParseError>>) -> Result<Applied> {
        let manifest = sent.ok_or_else(|| invalid(format!("{kind} is required")))??;
        Ok(self.applier.apply(caller, vec![manifest], false).await?.swap_remove(0))
    }

    async fn update<M: ManifestMessage>(&self, caller: Caller, kind: Kind, sent: Option<M>) -> Result<M> {
        match self.apply(caller, kind, sent.map(|sent| sent.to_manifest())).await? {
            Applied::Resource(_, resource) => Ok(M::from_manifest(&resource.manifest)?),
            Applied::Task(..) => Err(Error::Internal(format!("a {kind} was stored as a Task")).into()),
        }
    }

    async fn get<M: ManifestMessage>(&self, (caller, name): (Caller, Name)) -> Result<M> {
        Ok(M::from_manifest(&self.resources.get(caller, &name).await?.manifest)?)
    }

    /// Lists the resources of a kind, newest first.
    async fn list<M: ManifestMessage>(&self, caller: Caller, kind: Kind, atespace: &str) -> Result<Vec<M>> {
        let all = self.resources.all(caller, kind, scope(atespace)?.as_ref()).await?;
        all.iter().rev().map(|resource| Ok(M::from_manifest(&resource.manifest)?)).collect()
    }

    async fn tasks(&self, caller: Caller, request: wire::ListTasksRequest) -> Result<wire::ListTasksResponse> {
        let limit = usize::try_from(request.limit).ok().filter(|limit| *limit > 0).unwrap_or(DEFAULT_LIMIT);
        let offset = usize::try_from(request.offset).unwrap_or(0);
        // The store lists oldest first, and AX newest first.
        let (mut records, mut newest) =
            (self.requests.runs.records(Filter::Kind(Kind::Task, scope(&request.atespace)?)), VecDeque::new());
        while let Some(record) = records.try_next().await? {
            if caller.may_touch(&record).is_ok() && record.summary.stage.is_none() {
                newest.push_front(record);
                newest.truncate(offset.saturating_add(limit));
            }
        }
        Ok(wire::ListTasksResponse { tasks: newest.iter().skip(offset).map(task).collect::<Result<_>>()? })
    }

    /// Deletes a resource. It succeeds if the resource does not exist.
    async fn delete(&self, (caller, name): (Caller, Name)) -> Result<()> {
        match self.applier.delete(caller, name, String::new()).await {
            Err(Error::NotFound(_)) => Ok(()),
            other => Ok(other?),
        }
    }
}

/// Streams a Task's changes. As in AX, a change to Running ends the watch. Unlike in AX, so does the Task's end.
async fn watch(
    requests: Arc<Requests>,
    caller: Caller,
    name: Name,
    outbox: Outbox<wire::WatchTaskResponse>,
) -> Result<()> {
    let response = |action: &str, record: &Record| {
        task(record).map(|task| wire::WatchTaskResponse { task: Some(task), action: action.into() })
    };
    let mut notices = requests.runs.feeds.notices();
    let first = requests.find(caller, &name).await?;
    if let Some(record) = &first {
        outbox.send(response("INITIAL", record)?).await?;
        if record.summary.status.phase.is_ended() {
            return Ok(());
        }
    }
    loop {
        let Notice { record, deleted } = next_change(&requests.runs.node, &mut notices).await?;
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
        answer(async { task(&self.requests.get(caller, &name).await?) }).await
    }

    async fn list_tasks(&self, request: Request<wire::ListTasksRequest>) -> Answer<wire::ListTasksResponse> {
        let (caller, request) = split(request);
        answer(self.tasks(caller, request)).await
    }

    async fn update_task(&self, request: Request<wire::UpdateTaskRequest>) -> Answer<Task> {
        let (caller, request) = split(request);
        answer(async {
            match self.apply(caller, Kind::Task, request.task.map(|sent| sent.to_manifest())).await? {
                Applied::Task(_, Some(record)) => task(&record),
                _ => Err(Error::Internal("a Task was applied and has no record".into()).into()),
            }
        })
        .await
    }

    async fn delete_task(&self, request: Request<wire::DeleteTaskRequest>) -> Answer<wire::DeleteTaskResponse> {
        let (caller, name) = named!(request, Task);
        answer(async {
            let run = self.requests.runs.open(&self.requests.get(caller, &name).await?);
            run.decide(|state| Ok(state.delete())).await?;
            Ok(wire::DeleteTaskResponse {})
        })
        .await
    }

    async fn suspend_task(&self, request: Request<wire::SuspendTaskRequest>) -> Answer<Task> {
        let (caller, name) = named!(request, Task);
        answer(async {
            task(&control::ask_to_suspend(&self.requests.runs, &self.requests.get(caller, &name).await?).await?)
        })
        .await
    }

    async fn resume_task(&self, request: Request<wire::ResumeTaskRequest>) -> Answer<Task> {
        let (caller, name) = named!(request, Task);
        answer(async {
            let (record, keys) = (self.requests.get(caller, &name).await?, self.requests.own_keys());
            task(&self.requests.resume(caller, &record, keys, &Default::default()).await?)
        })
        .await
    }

    type WatchTaskStream = Replies<wire::WatchTaskResponse>;

    async fn watch_task(&self, request: Request<wire::WatchTaskRequest>) -> Answer<Self::WatchTaskStream> {
        let (caller, name) = named!(request, Task);
        Ok(stream(|outbox| watch(self.requests.clone(), caller, name, outbox)).into())
    }

    async fn get_gateway(&self, request: Request<wire::GetGatewayRequest>) -> Answer<Gateway> {
        answer(self.get(named!(request, Gateway))).await
    }

    async fn list_gateways(&self, request: Request<wire::ListGatewaysRequest>) -> Answer<wire::ListGatewaysResponse> {
        let (caller, request) = split(request);
        let gateways = self.list(caller, Kind::Gateway, &request.atespace).await?;
        Ok(wire::ListGatewaysResponse { gateways }.into())
    }

    async fn update_gateway(&self, request: Request<wire::UpdateGatewayRequest>) -> Answer<Gateway> {
        let (caller, request) = split(request);
        answer(self.update(caller, Kind::Gateway, request.gateway)).await
    }

    async fn delete_gateway(
        &self,
        request: Request<wire::DeleteGatewayRequest>,
    ) -> Answer<wire::DeleteGatewayResponse> {
        self.delete(named!(request, Gateway)).await?;
        Ok(wire::DeleteGatewayResponse {}.into())
    }

    async fn get_workspace(&self, request: Request<wire::GetWorkspaceRequest>) -> Answer<Workspace> {
        answer(self.get(named!(request, Workspace))).await
    }

    async fn list_workspaces(
        &self,
        request: Request<wire::ListWorkspacesRequest>,
    ) -> Answer<wire::ListWorkspacesResponse> {
        let (caller, request) = split(request);
        let workspaces = self.list(caller, Kind::Workspace, &request.atespace).await?;
        Ok(wire::ListWorkspacesResponse { workspaces }.into())
    }

    async fn update_workspace(&self, request: Request<wire::UpdateWorkspaceRequest>) -> Answer<Workspace> {
        let (caller, request) = split(request);
        answer(self.update(caller, Kind::Workspace, request.workspace)).await
    }

    async fn delete_workspace(
        &self,
        request: Request<wire::DeleteWorkspaceRequest>,
    ) -> Answer<wire::DeleteWorkspaceResponse> {
        self.delete(named!(request, Workspace)).await?;
        Ok(wire::DeleteWorkspaceResponse {}.into())
    }

    async fn get_model(&self, request: Request<wire::GetModelRequest>) -> Answer<Model> {
        answer(self.get(named!(request, Model))).await
    }

    async fn list_models(&self, request: Request<wire::ListModelsRequest>) -> Answer<wire::ListModelsResponse> {
        let (caller, request) = split(request);
        let models = self.list(caller, Kind::Model, &request.atespace).await?;
        Ok(wire::ListModelsResponse { models }.into())
    }

    async fn update_model(&self, request: Request<wire::UpdateModelRequest>) -> Answer<Model> {
        let (caller, request) = split(request);
        answer(self.update(caller, Kind::Model, request.model)).await
    }

    async fn delete_model(&self, request: Request<wire::DeleteModelRequest>) -> Answer<wire::DeleteModelResponse> {
        self.delete(named!(request, Model)).await?;
        Ok(wire::DeleteModelResponse {}.into())
    }
}
