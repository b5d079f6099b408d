//! An adapter for the protocol of Google's AX executor. It sends whole messages, numbered with ax's own seq.

use std::sync::Arc;

use ax_core::conversation::{check_sizes, question_in, result_message};
use ax_core::event::ConversationEvent::{
    AgentOutput, AskedAgain, ChildOutput, ModelReplied, ToolFinished, TurnEnded, TurnStarted,
};
use ax_core::event::{Agent, Asker, Entry, Event, Outcome, Reason};
use ax_core::id::Seq;
use ax_core::message::{Content, MODEL, Message};
use ax_core::resource::{Kind, Name};
use ax_proto::executor::controller_service_server::ControllerService;
use ax_proto::executor::conversation_service_server::ConversationService;
use ax_proto::executor::execution_service_server::ExecutionService;
use ax_proto::executor::{
    DeleteConversationRequest, DeleteConversationResponse, ExecRequest, ExecResponse, ForkConversationRequest,
    ForkConversationResponse,
};
use ax_store::Record;
use tonic::{Code, Request};

use super::split;
use crate::error::{ApiError, Result, invalid};
use crate::replies::{Answer, Outbox, Replies, answer, stream};
use ax_engine::caller::Caller;
use ax_engine::control;
use ax_engine::error::Error;
use ax_engine::models::Choice;
use ax_engine::requests::{Decision, Fork, NewTurn, Requests};
use ax_engine::run::{Follower, Seen};

#[derive(Clone)]
pub(super) struct Executor {
    pub(super) requests: Arc<Requests>,
}

#[tonic::async_trait]
impl ControllerService for Executor {
    type ExecStream = Replies<ExecResponse>;

    async fn exec(&self, mut request: Request<ExecRequest>) -> Answer<Self::ExecStream> {
        // In ControllerService an empty agent means the planner. In ExecutionService it means the conversation's agent.
        if request.get_ref().agent_id.is_empty() {
            request.get_mut().agent_id = Agent::PLANNER.into();
        }
        ExecutionService::exec(self, request).await
    }
}

#[tonic::async_trait]
impl ExecutionService for Executor {
    type ExecStream = Replies<ExecResponse>;

    async fn exec(&self, request: Request<ExecRequest>) -> Answer<Self::ExecStream> {
        let ((caller, request), requests) = (split(request), self.requests.clone());
        answer(async {
            let last_seq = u64::try_from(request.last_seq)
                .map_err(|_| Error::OutOfRange(format!("last_seq {} not found", request.last_seq)))?;
            let spoke = !request.inputs.is_empty();
            let (record, own) = act(&requests, caller, request, Seq(last_seq)).await?;
            let follower =
                Follower::new(&requests.runs, record.id, if last_seq == 0 { own } else { Seq(last_seq) }).await?;
            Ok(stream(move |outbox| relay(requests, follower, own, spoke, outbox)))
        })
        .await
    }
}

#[tonic::async_trait]
impl ConversationService for Executor {
    async fn delete_conversation(
        &self,
        request: Request<DeleteConversationRequest>,
    ) -> Answer<DeleteConversationResponse> {
        let (caller, request) = split(request);
        answer(async {
            if let Some(record) =
                self.requests.find(caller, &conversation("conversation_id", &request.conversation_id)?).await?
            {
                control::delete(&self.requests.runs, &record).await?;
            }
            Ok(DeleteConversationResponse {})
        })
        .await
    }

    async fn fork_conversation(&self, request: Request<ForkConversationRequest>) -> Answer<ForkConversationResponse> {
        let (caller, request) = split(request);
        let fork = Fork {
            live: false,
            drop_pending: false,
            seq: Seq(request.src_seq.try_into().unwrap_or(0)),
            name: request.dest_conversation_id,
            choice: Choice::default(),
            credentials: self.requests.own_keys(),
            idempotency_key: String::new(),
            command: Vec::new(),
            env: Default::default(),
            labels: Default::default(),
            copies: Vec::new(),
            budget: Default::default(),
            ttl: None,
        };
        answer(async {
            let source =
                self.requests.get(caller, &conversation("src_conversation_id", &request.src_conversation_id)?).await?;
            Ok(ForkConversationResponse { conversation_id: self.requests.fork(caller, source, fork).await?.name.name })
        })
        .await
    }
}

fn conversation(field: &str, id: &str) -> Result<Name> {
    if id.is_empty() {
        return Err(invalid(format!("{field} is required")));
    }
    Kind::Conversation.check_name(id)?;
    Ok(Name { atespace: Default::default(), kind: Kind::Conversation, name: id.into() })
}

/// Does what an Exec asks for. Returns the conversation, and the seq after which its events answer this request.
async fn act(requests: &Requests, caller: Caller, request: ExecRequest, last_seq: Seq) -> Result<(Record, Seq)> {
    let name = conversation("conversation_id", &request.conversation_id)?;
    let inputs = request.inputs.into_iter().map(Message::try_from).collect::<Result<Vec<_>, _>>();
    let mut inputs = inputs.map_err(|error| invalid(format!("inputs: {error}")))?;
    check_sizes(&inputs).map_err(|refusal| Error::refused(&name, refusal))?;
    let record = requests.find(caller, &name).await?;
    if last_seq > record.as_ref().map_or(Seq(0), |record| record.last_seq) {
        let hint = if record.is_none() { "; to branch a conversation, fork it" } else { "" };
        return Err(Error::OutOfRange(format!("last_seq {last_seq} not found in {name}{hint}")).into());
    }
    let credentials = requests.own_keys();
    let (Some(record), last) = (record, inputs.last().map(|input| input.content.clone())) else {
        return start(requests, caller, name, request.agent_id, request.agent_config, inputs).await;
    };
    let (before, pending) = (record.last_seq, record.summary.status.pending_approval.is_some());
    match last {
        Some(Content::Confirmation { id, approved: Some(approved), .. }) => {
            inputs.pop();
            if !inputs.is_empty() {
                ask_again(requests, &record, inputs).await?;
            }
            let (record, _) = requests
                .decide(
                    &record,
                    Decision { always: false, id, requested_at: None, approved, comment: String::new() },
                    credentials,
                )
                .await?;
            let own = record.last_seq;
            Ok((record, own))
        }
        Some(_)
            if pending && record.summary.status.forked_from.as_ref().is_none_or(|fork| before.0 > fork.seq.0 + 2) =>
        {
            Ok((ask_again(requests, &record, inputs).await?, before))
        }
        Some(_) => start(requests, caller, name, request.agent_id, request.agent_config, inputs).await,
        None => Ok((requests.resume(Caller::User, &record, credentials, &Default::default()).await?, before)),
    }
}

async fn start(
    requests: &Requests,
    caller: Caller,
    name: Name,
    agent: String,
    config: Vec<u8>,
    inputs: Vec<Message>,
) -> Result<(Record, Seq)> {
    if inputs.is_empty() {
        return Err(invalid(format!("no inputs, and {name} does not exist")));
    }
    // AX's planner never reads a config, so its clients may send one by habit.
    let config = if agent == Agent::PLANNER { Vec::new() } else { config };
    let (choice, credentials) = (Choice { agent, config, model: String::new() }, requests.own_keys());
    let turn = NewTurn {
        name,
        creation: None,
        choice,
        inputs,
        approve_all: false,
        credentials,
        idempotency_key: String::new(),
    };
    Ok(requests.start_turn(caller, turn).await?)
}

/// Logs the pending question again. AX's clients notice a waiting turn only by getting its question under a new seq.
async fn ask_again(requests: &Requests, record: &Record, inputs: Vec<Message>) -> Result<Record> {
    let again = |pending: &ax_core::event::Question| {
        Event::Conversation(AskedAgain { id: pending.id.clone(), question: pending.question.clone(), inputs })
    };
    let asked = |state: &ax_core::state::State| state.conversation().and_then(|it| it.pending()).map(again);
    Ok(requests.runs.open(record).decide(|state| Ok(Vec::from_iter(asked(state)))).await?)
}

/// Sends the events up to `own` as a replay, and those after it until the turn ends or waits.
async fn relay(
    requests: Arc<Requests>,
    mut follower: Follower,
    own: Seq,
    spoke: bool,
    outbox: Outbox<ExecResponse>,
) -> Result<()> {
    // `missed` is the outcome of the latest turn, if that turn ended before this request.
    let (mut asked, mut missed) = (false, Outcome::default());
    loop {
        match follower.next().await? {
            Seen::Entry(Entry { seq, event: Event::Conversation(TurnEnded(outcome)), .. }) if seq > own => {
                return conclude(outcome);
            }
            Seen::Entry(Entry { seq, event: Event::Conversation(TurnEnded(outcome)), .. }) if seq == own => {
                missed = outcome
            }
            // The client's own inputs are not echoed back.
            Seen::Entry(Entry { seq, event: Event::Conversation(TurnStarted(_)), .. }) if seq == own && spoke => {}
            Seen::Entry(entry) => {
                asked &= !matches!(entry.event, Event::ApprovalDecided { .. });
                let messages: Vec<Message> =
                    messages_of(entry.event).into_iter().filter(|message| !message.internal_only).collect();
                if let Some(last) = messages.last() {
                    asked = question_in(last).is_some();
                    let seq =
                        entry.seq.0.try_into().map_err(|_| {
                            Error::OutOfRange("the log is too long for this protocol; use ax.v1".into())
                        })?;
                    outbox.send(ExecResponse { outputs: messages.iter().map(Into::into).collect(), seq }).await?;
                }
            }
            Seen::CaughtUp(record) if record.summary.status.is_settled() => {
                let status = &record.summary.status;
                match status.reason {
                    Some(Reason::AwaitingApproval) if !asked => drop(ask_again(&requests, &record, Vec::new()).await?),
                    Some(Reason::CredentialMissing) => return Err(Error::KeyMissing(status.message.clone()).into()),
                    _ => return conclude(missed),
                }
            }
            Seen::CaughtUp(_) | Seen::Delta(_) => {}
        }
    }
}

fn messages_of(event: Event) -> Vec<Message> {
    let confirmation = |id, question| vec![Message::new(MODEL, Content::Confirmation { id, question, approved: None })];
    match event {
        Event::Conversation(TurnStarted(start)) => start.inputs,
        Event::Conversation(
            ModelReplied { messages, .. } | AgentOutput { messages, .. } | ChildOutput { messages, .. },
        ) => messages,
        // A remote agent's question was its own last message.
        Event::ApprovalRequested(question) if question.asker != Asker::Agent => {
            confirmation(question.id, question.question)
        }
        Event::Conversation(AskedAgain { id, question, .. }) => confirmation(id, question),
        Event::Conversation(ToolFinished { call, name, outcome, output, .. }) => {
            vec![result_message(&call, &name, outcome, &output)]
        }
        _ => Vec::new(),
    }
}

fn conclude(outcome: Outcome) -> Result<()> {
    let Some(reason) = outcome.reason else { return Ok(()) };
    let code = match reason {
        _ if outcome.code != 0 => Code::from(outcome.code),
        Reason::Cancelled => Code::Cancelled,
        Reason::DeadlineExceeded => Code::DeadlineExceeded,
        Reason::StepLimitExceeded => Code::ResourceExhausted,
        Reason::SandboxFailed | Reason::ReplayDiverged => Code::FailedPrecondition,
        _ => Code::Unknown,
    };
    Err(ApiError { code, message: format!("{reason}: {}", outcome.message) })
}
