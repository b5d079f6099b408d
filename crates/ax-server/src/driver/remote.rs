//! One call of a remote agent. Each output is logged as it comes, so that a later attempt gets it back.

use std::sync::Arc;

use ax_agents::remote::{Call, Code, Failure, connect_over};
use ax_config::{Protocol, RemoteAgent};
use ax_core::conversation::check_sizes;
use ax_core::event::{Agent, Event, Outcome, Parent, Reason};
use ax_core::id::Seq;
use ax_core::message::{Content, Message};
use ax_core::resource::{Kind, Name};
use tokio::net::TcpStream;

use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::ingress::Door;
use crate::run::{Run, now};
use crate::sandbox::{Stay, Use};

pub(super) async fn call(run: &Arc<Run>, turn: Seq) -> Result<Option<Outcome>> {
    let Some(log) = run.lock_turn(turn).await? else { return Ok(None) };
    let Some((Agent::Remote { id, config }, open)) =
        log.conversation.open_turn().map(|open| (open.agent.clone(), open))
    else {
        return Ok(None);
    };
    let Some(agent) = run.server.config().agents.iter().find(|agent| agent.id == id).cloned() else {
        return Ok(Some(Outcome::failed(Reason::AgentFailed, format!("no agent found with id {id:?} in ax.yaml"))));
    };
    let mut messages = match agent.protocol {
        Protocol::A2a => {
            drop(log);
            return super::a2a::call(run, turn, agent).await;
        }
        Protocol::Harness => open.unanswered.clone(),
        Protocol::Axp => log.conversation.history.seen_by(&id),
    };
    let parent = log.summary.parent.clone().filter(|_| agent.protocol == Protocol::Axp);
    let trace = run.traceparent(&log).map(|context| ("traceparent", context));
    log.append(vec![Event::AgentCalled { reconnected: false }]).await?;

    let mut conversation = run.name.name.clone();
    if let Some(parent) = parent {
        add_from_parent(run, &parent, &agent, &mut messages).await?;
        if parent.delegated {
            conversation = parent.conversation;
        }
    }
    let conversation = outside_name(run, conversation);
    let token = run.session.lock().begin_call(run.id);
    let address = match run.server.url() {
        _ if agent.task.is_some() => crate::metadata::Endpoint::address(),
        Some(url) => url,
        None => format!("unix://{}", run.server.home.socket().display()),
    };
    // Metadata is ASCII, and a path need not be.
    let metadata = [("ax-token", token), ("ax-server", address)]
        .into_iter()
        .chain(trace)
        .filter(|(_, value)| value.is_ascii())
        .collect();
    let result = listen(
        run,
        turn,
        Call { agent, conversation, exec_id: exec_id(run, turn), config: config.0, messages, metadata },
    )
    .await;

    let log = run.lock_turn(turn).await?;
    let told_to_wait = run.session.lock().end_call();
    let Some(log) = log else { return Ok(None) };
    let asked = log.conversation.open_turn().is_some_and(|turn| turn.has_asked());
    let event = match (result?, told_to_wait) {
        // However it exits, an agent that was told to wait has not finished.
        (_, Some(wait)) => Event::AgentReturned { joining: wait.joining },
        (Ok(()), None) if asked => Event::AgentReturned { joining: None },
        (Ok(()), None) => return Ok(Some(Outcome::default())),
        (Err(failure), None) => {
            match log.conversation.retry(&failure.message, None, now()).filter(|_| failure.retryable) {
                Some(retry) => retry,
                None => {
                    return Ok(Some(Outcome {
                        code: failure.code.0,
                        ..Outcome::failed(Reason::AgentFailed, failure.message)
                    }));
                }
            }
        }
    };
    log.append(vec![event]).await?;
    Ok(None)
}

/// All tenants share an agent, which may remember a conversation by its id. So theirs must not be able to meet.
pub(super) fn outside_name(run: &Run, conversation: String) -> String {
    match run.server.gatekeeper.policy().auth {
        Some(_) => format!("{}.{conversation}", run.name.atespace),
        None => conversation,
    }
}

async fn listen(run: &Arc<Run>, turn: Seq, call: Call) -> Result<Result<(), Failure>> {
    let reached = match &call.agent.task {
        Some(task) => reach(run, task).await.map(Some),
        None => Ok(None),
    };
    let (stream, _stay) = match reached {
        Ok(reached) => reached.unzip(),
        Err(Error::Stopping) => return Err(Error::Stopping),
        Err(error) => {
            let message = format!("agent {:?} cannot be reached: {error}", call.agent.id);
            let retryable = matches!(error, Error::Aborted(_) | Error::Internal(_));
            return Ok(Err(Failure { message, code: Code::UNAVAILABLE, retryable }));
        }
    };
    let mut replies = match connect_over(call, stream).await {
        Ok(replies) => replies,
        Err(failure) => return Ok(Err(failure)),
    };
    loop {
        let messages = match replies.next().await {
            Ok(Some(messages)) => messages,
            ended => return Ok(ended.map(drop)),
        };
        if let Err(refusal) = check_sizes(&messages) {
            return Ok(Err(Failure { message: refusal.to_string(), code: Code::RESOURCE_EXHAUSTED, retryable: false }));
        }
        let Some(log) = run.lock_turn(turn).await? else { return Ok(Ok(())) };
        log.append(vec![Event::AgentOutput { messages, step: None }]).await?;
    }
}

/// Wakes the Task that serves an agent, and connects to its first listener.
async fn reach(run: &Run, task: &str) -> Result<(TcpStream, Stay)> {
    let name = Name { kind: Kind::Task, name: task.into(), ..run.name.clone() };
    let record = run.server.store.find(&name).await?.ok_or_else(|| Error::not_found(&name))?;
    // The operator has named it in ax.yaml.
    Door::find(run.server, Caller::Owner, &record, "", false).await?.connect(Use::Request).await
}

/// A sub-agent is told its own private state from earlier calls and, by the planner, what was said so far. Both stay
/// in the parent's log alone, so that a log does not grow with its history.
pub(super) async fn add_from_parent(
    run: &Run,
    parent: &Parent,
    agent: &RemoteAgent,
    messages: &mut Vec<Message>,
) -> Result<()> {
    let name = Name { name: parent.conversation.clone(), ..run.name.clone() };
    let log = run.server.runs.open(run.server, parent.run, &name).lock().await?;
    let history = &log.conversation.history;
    if let Some(first) = messages.first_mut().filter(|_| parent.delegated)
        && let Content::Text { text } = &first.content
    {
        *first = history.briefing(text);
    }
    messages.splice(..0, history.private_to(&agent.id));
    Ok(())
}

/// The same for every attempt at a turn, and shaped as AX's are.
pub(super) fn exec_id(run: &Run, turn: Seq) -> String {
    let mut bytes = [0; 16];
    blake3::Hasher::new().update(run.id.0.as_bytes()).update(&turn.0.to_be_bytes()).finalize_xof().fill(&mut bytes);
    uuid::Builder::from_random_bytes(bytes).into_uuid().to_string()
}
