//! One call of an A2A agent. What is logged of its task lets a later call rejoin it.

use std::sync::Arc;
use std::time::Duration;

use ax_agents::a2a::{self, Call};
use ax_agents::remote::{Code, Failure};
use ax_config::{Protocol, RemoteAgent};
use ax_core::conversation::check_sizes;
use ax_core::event::{Event, Outcome, Reason};
use ax_core::id::Seq;
use ax_core::message::Message;
use futures::FutureExt;

use super::remote::{add_from_parent, exec_id, outside_name};
use crate::error::Result;
use crate::run::{Run, now};

const CANCEL_PATIENCE: Duration = Duration::from_secs(3);

pub(super) async fn call(run: &Arc<Run>, turn: Seq, agent: RemoteAgent) -> Result<Option<Outcome>> {
    let call = match prepare(run, turn, agent.clone()).await? {
        Ok(call) => call,
        Err(why) => {
            return run.wait_for_variables(turn, why, &Vec::from_iter(agent.access.variables())).await.map(|()| None);
        }
    };
    let Some(log) = run.lock_turn(turn).await? else { return Ok(None) };
    log.append(vec![Event::AgentCalled { reconnected: false }]).await?;
    let result = a2a::converse(&call, &|messages| record(run.clone(), turn, messages).boxed()).await;

    let Some(log) = run.lock_turn(turn).await? else { return Ok(None) };
    let event = match result {
        Ok(()) if log.conversation.open_turn().is_some_and(|turn| turn.has_asked()) => {
            Event::AgentReturned { joining: None }
        }
        Ok(()) => return Ok(Some(Outcome::default())),
        Err(Failure { message, code, retryable }) => match log.conversation.retry(&message, None, now()) {
            Some(retry) if retryable => retry,
            _ => return Ok(Some(Outcome { code: code.0, ..Outcome::failed(Reason::AgentFailed, message) })),
        },
    };
    log.append(vec![event]).await?;
    Ok(None)
}

/// Tells the A2A agent of a turn that is cut short, if it has one, to stop too.
pub(super) async fn cancel(run: &Arc<Run>) -> Result<()> {
    let open = run.lock().await?.conversation.open_turn().map(|turn| (turn.seq, turn.agent.id().to_owned()));
    let (Some((turn, id)), config) = (open, run.server.config()) else { return Ok(()) };
    if let Some(agent) = config.agents.iter().find(|agent| agent.id == id && agent.protocol == Protocol::A2a)
        && let Ok(Ok(call)) = prepare(run, turn, agent.clone()).await
        && !matches!(tokio::time::timeout(CANCEL_PATIENCE, a2a::cancel(&call)).await, Ok(Ok(())))
    {
        tracing::warn!("agent {id:?} did not cancel the task of {}", run.name);
    }
    Ok(())
}

/// The inner error says which credential is missing.
async fn prepare(run: &Arc<Run>, turn: Seq, mut agent: RemoteAgent) -> Result<Result<Call, String>> {
    let secrets = match run.secrets(&Vec::from_iter(agent.access.variables())) {
        Ok(secrets) => secrets,
        Err(why) => return Ok(Err(format!("agent {:?} {why}", agent.id))),
    };
    let log = run.lock().await?;
    let (mut history, parent) = (log.conversation.history.seen_by(&agent.id), log.summary.parent.clone());
    agent.access.literal.extend(run.traceparent(&log).map(|context| ("traceparent".into(), context)));
    drop(log);
    let mut conversation = run.name.name.clone();
    if let Some(parent) = parent {
        add_from_parent(run, &parent, &agent, &mut history).await?;
        if parent.delegated {
            conversation = parent.conversation;
        }
    }
    Ok(Ok(Call { agent, secrets, conversation: outside_name(run, conversation), exec_id: exec_id(run, turn), history }))
}

async fn record(run: Arc<Run>, turn: Seq, messages: Vec<Message>) -> Result<(), Failure> {
    let failure = |code, why: String| Failure {
        message: format!("said what cannot be logged: {why}"),
        code,
        retryable: code == Code::UNAVAILABLE,
    };
    check_sizes(&messages).map_err(|refusal| failure(Code::RESOURCE_EXHAUSTED, refusal.to_string()))?;
    let logged = async {
        let Some(log) = run.lock_turn(turn).await? else { return Ok(None) };
        log.append(vec![Event::AgentOutput { messages, step: None }]).await.map(Some)
    };
    let logged: Result<_> = logged.await;
    let logged = logged.map_err(|error| failure(Code::UNAVAILABLE, error.to_string()))?;
    logged.map(drop).ok_or_else(|| failure(Code::CANCELLED, "the turn has ended".into()))
}
