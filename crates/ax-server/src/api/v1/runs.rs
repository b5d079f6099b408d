//! The RPCs that start, steer and end runs.

use std::sync::Arc;

use ax_config::manifest;
use ax_core::event::Console;
use ax_core::id::Seq;
use ax_core::message::USER;
use ax_core::resource::Kind;
use ax_core::summary::Phase;
use ax_engine::caller::Caller;
use ax_engine::control;
use ax_engine::models::Choice;
use ax_engine::requests::{Decision, Fork, NewTask, NewTurn, Requests, new_name};
use ax_host::Pin;
use ax_proto::v1::{
    CreateTaskRequest, DecideRequest, DecideResponse, DeleteResponse, ForkRequest, Ref, Resource, ResumeRequest,
    StartTurnRequest, StartTurnResponse,
};

use super::{new_conversation, new_run, optional, resource, run_of, sent_keys, size};
use crate::error::{Result, invalid};

pub(super) struct RunsApi {
    pub(super) requests: Arc<Requests>,
}

impl RunsApi {
    /// The pins keep the Task's files until it is committed.
    pub(super) async fn new_task(
        &self,
        caller: Caller,
        kind: Kind,
        request: CreateTaskRequest,
    ) -> Result<(NewTask, Vec<Pin>)> {
        let name = new_name(request.atespace.parse()?, kind, request.name, &request.idempotency_key)?;
        let new = new_run(manifest::task_spec(&request.spec_json)?, request.labels, &request.snapshot, request.folder)?;
        let (mut creation, pins) = self.requests.creation(caller, &name, new).await?;
        creation.idempotency_key = request.idempotency_key;
        creation.console = match request.terminal.map(size) {
            Some((rows, cols)) => Console::Terminal { rows, cols },
            None if request.stdin => Console::Pipe,
            None => Console::None,
        };
        let credentials = self.requests.credentials(caller, sent_keys(request.credentials)).await?;
        let recorded = match request.replay.map(|run| Ref { atespace: name.atespace.to_string(), ..run }) {
            Some(run) => Some(run_of(&self.requests, caller, Some(&run)).await?),
            None => None,
        };
        Ok((NewTask { name, creation, credentials, recorded }, pins))
    }

    pub(super) async fn create_task(&self, caller: Caller, request: CreateTaskRequest) -> Result<Resource> {
        let (task, _pins) = self.new_task(caller, Kind::Task, request).await?;
        resource(&self.requests.create_task(caller, task).await?)
    }

    pub(super) async fn start_turn(&self, caller: Caller, request: StartTurnRequest) -> Result<StartTurnResponse> {
        let name =
            new_name(request.atespace.parse()?, Kind::Conversation, request.conversation, &request.idempotency_key)?;
        let (creation, _pins) = match request.create {
            Some(new) => Some(self.requests.creation(caller, &name, new_conversation(new)?).await?).unzip(),
            None => (None, None),
        };
        let turn = NewTurn {
            name,
            creation,
            choice: Choice { agent: request.agent, config: request.agent_config, model: request.model },
            inputs: request.inputs.into_iter().map(|input| input.parse(USER)).collect::<Result<_, _>>()?,
            approve_all: request.approve_all,
            credentials: self.requests.credentials(caller, sent_keys(request.credentials)).await?,
            idempotency_key: request.idempotency_key,
        };
        let (record, seq) = self.requests.start_turn(caller, turn).await?;
        Ok(StartTurnResponse { conversation: Some(resource(&record)?), seq: seq.0 })
    }

    pub(super) async fn fork(&self, caller: Caller, request: ForkRequest) -> Result<Resource> {
        let source = run_of(&self.requests, caller, request.source.as_ref()).await?;

        let fork = Fork {
            seq: Seq(request.seq),
            live: request.live,
            drop_pending: request.drop_pending,
            name: request.name,
            choice: Choice { agent: request.agent, config: Vec::new(), model: request.model },
            credentials: self.requests.credentials(caller, sent_keys(request.credentials)).await?,
            idempotency_key: request.idempotency_key,
            command: request.command,
            env: request.env.into_iter().collect(),
            labels: request.labels.into_iter().collect(),
            copies: manifest::copies(&request.copies_json)?,
            budget: manifest::budget(&request.budget_json)?,
            ttl: None,
        };
        resource(&self.requests.fork(caller, source, fork).await?)
    }

    pub(super) async fn get(&self, caller: Caller, run: Ref) -> Result<Resource> {
        let mut record = run_of(&self.requests, caller, Some(&run)).await?;
        if record.summary.status.phase == Phase::Running {
            Arc::make_mut(&mut record.summary).status.worker =
                self.requests.runs.placement.holder_name(record.id).await?;
        }
        resource(&record)
    }

    pub(super) async fn cancel(&self, caller: Caller, run: Ref) -> Result<Resource> {
        resource(&control::cancel(&self.requests.runs, &run_of(&self.requests, caller, Some(&run)).await?).await?)
    }

    pub(super) async fn suspend(&self, caller: Caller, run: Ref) -> Result<Resource> {
        resource(&control::suspend(&self.requests.runs, &run_of(&self.requests, caller, Some(&run)).await?).await?)
    }

    pub(super) async fn resume(&self, caller: Caller, request: ResumeRequest) -> Result<Resource> {
        let record = run_of(&self.requests, caller, request.run.as_ref()).await?;
        let credentials = self.requests.credentials(caller, sent_keys(request.credentials)).await?;
        resource(&self.requests.resume(caller, &record, credentials, &manifest::budget(&request.budget_json)?).await?)
    }

    pub(super) async fn decide(&self, caller: Caller, request: DecideRequest) -> Result<DecideResponse> {
        let DecideRequest { run, credentials, id, approved, always, comment, requested_at } = request;
        let record = run_of(&self.requests, caller, run.as_ref()).await?;
        let credentials = self.requests.credentials(caller, sent_keys(credentials)).await?;
        let requested_at = optional(&requested_at).map_err(|error| invalid(format!("requested_at: {error}")))?;
        let decision = Decision { id, requested_at, approved, always, comment };
        let (record, question) = self.requests.decide(&record, decision, credentials).await?;
        Ok(DecideResponse { run: Some(resource(&record)?), question })
    }

    pub(super) async fn delete(&self, caller: Caller, run: Ref) -> Result<DeleteResponse> {
        control::delete(&self.requests.runs, &run_of(&self.requests, caller, Some(&run)).await?).await?;
        Ok(DeleteResponse {})
    }
}
