//! The stream on which an agent in another process records durable steps.

use std::sync::Arc;
use std::time::Duration;

use ax_core::conversation::{StepReply, StepRequest};
use ax_core::message::USER;
use ax_core::resource::Kind;
use ax_engine::caller::Caller;
use ax_engine::error::Error;
use ax_engine::models::Choice;
use ax_engine::node::Node;
use ax_engine::requests::new_name;
use ax_engine::steps::{Open, Step, StepCommand, StepStream, Steps};
use ax_proto::v1;
use ax_proto::v1::step_reply::{self, Empty, Reply};
use ax_proto::v1::step_request::Request as Part;
use tonic::Streaming;

use super::{first, new_conversation};
use crate::error::{Result, invalid};
use crate::replies::Outbox;

/// The role of an agent's plain text.
const ASSISTANT: &str = "assistant";

/// A request from a sandbox has no `caller`, and needs a token.
pub(super) async fn serve(
    steps: Arc<Steps>,
    node: Arc<Node>,
    caller: Option<Caller>,
    mut requests: Streaming<v1::StepRequest>,
    outbox: Outbox<v1::StepReply>,
) -> Result<()> {
    let Some(Part::Open(open)) = first(&mut requests).await?.request else {
        return Err(invalid("the first request of a stream of steps is `open`"));
    };
    let mut stream = match caller.filter(|_| open.token.is_empty()) {
        Some(caller) => {
            let name = new_name(open.atespace.parse()?, Kind::Conversation, open.conversation, &open.idempotency_key)?;
            let (new, idempotency_key) = (new_conversation(open.create.unwrap_or_default())?, open.idempotency_key);
            steps
                .open_for_client(caller, Open { name, idempotency_key, new, turn: open.turn, attempt: open.attempt })
                .await?
        }
        None => steps.open_for_agent(&open.token).await?,
    };
    let opened = stream.pass_over(open.skip, open.skip_emitted).await?;
    let mut reply = Some(Reply::Opened(step_reply::Opened {
        conversation: opened.conversation,
        recorded: opened.recorded as u64,
        turn: opened.turn.0,
        attempt: opened.attempt,
        skipped: opened.skipped as u64,
        inputs: opened.inputs as u64,
        said: opened.said as u64,
    }));
    while reply.is_some() {
        outbox.send(v1::StepReply { reply }).await?;
        reply = node
            .stopping
            .run_until_cancelled(answer_next(&mut requests, &mut stream))
            .await
            .ok_or(Error::Stopping)??;
    }
    Ok(())
}

/// Returns None once the agent has closed its stream.
async fn answer_next(requests: &mut Streaming<v1::StepRequest>, stream: &mut StepStream) -> Result<Option<Reply>> {
    let reply = match requests.message().await? {
        Some(v1::StepRequest { request: Some(Part::Command(command)), .. }) => {
            let v1::step_request::Command { name, argv, stdin, timeout_milliseconds, idempotent } = command;
            let timeout = super::limit(timeout_milliseconds);
            stream.command(StepCommand { name, argv, stdin, timeout, idempotent }).await?
        }
        Some(request) => stream.answer(parse(request)?).await?,
        None => return Ok(None),
    };
    Ok(Some(match reply {
        StepReply::Result(result) => Reply::Result(result.bytes().into()),
        StepReply::Run => Reply::Run(Empty {}),
        StepReply::Unknown => Reply::Unknown(Empty {}),
        StepReply::Done | StepReply::End => Reply::Done(Empty {}),
        StepReply::Waiting => Reply::Waiting(Empty {}),
        StepReply::Decision { approved, comment } => Reply::Decision(step_reply::Decision { approved, comment }),
        StepReply::Child { call, conversation } => Reply::Child(step_reply::Child { call, conversation }),
        StepReply::Joined { succeeded, output } => Reply::Joined(step_reply::Joined { succeeded, output }),
        StepReply::Again | StepReply::StartChild(_) => {
            return Err(Error::Internal("a step was left half done".into()).into());
        }
    }))
}

fn parse(sent: v1::StepRequest) -> Result<Step> {
    let messages = |sent: Vec<v1::Message>, role| {
        sent.into_iter().map(|message| message.parse(role)).collect::<Result<Vec<_>, _>>()
    };
    let (mut child, mut error) = (None, String::new());
    let request = match sent.request {
        Some(Part::Begin(begin)) => StepRequest::Begin { name: begin.name, idempotent: begin.idempotent },
        Some(Part::Record(record)) => StepRequest::Record { name: record.name, result: record.result.into() },
        Some(Part::Sleep(sleep)) => {
            StepRequest::Sleep { name: sleep.name, duration: Duration::from_millis(sleep.milliseconds) }
        }
        Some(Part::Approve(approve)) => StepRequest::Approve { name: approve.name, question: approve.question },
        Some(Part::Join(join)) => StepRequest::Join { call: join.call },
        Some(Part::Emit(emit)) => StepRequest::Emit { name: emit.name, messages: messages(emit.messages, ASSISTANT)? },
        Some(Part::Call(call)) => {
            let choice = Choice { agent: call.agent, config: call.agent_config, model: String::new() };
            child = Some((choice, messages(call.inputs, USER)?));
            StepRequest::Call { name: call.name }
        }
        Some(Part::Finish(finish)) => {
            error = finish.error;
            StepRequest::Finish
        }
        Some(Part::Open(_) | Part::Command(_)) | None => return Err(invalid("after `open`, each request is one step")),
    };
    Ok(Step { request, child, error, block: sent.block })
}
