//! One call of a remote agent. Each output is logged on arrival, so that a later attempt can be sent it.

use std::sync::Arc;

use ax_agents::remote::{Call, Code, Failure, connect_over};
use ax_config::{Protocol, RemoteAgent};
use ax_core::conversation::{AfterCall, AgentFailure, ToldToWait, check_sizes};
use ax_core::event::ConversationEvent::{AgentCalled, AgentOutput};
use ax_core::event::{Agent, Event, Outcome, Parent, Reason};
use ax_core::id::Seq;
use ax_core::message::{Content, Message};
use ax_core::resource::{Kind, Name};
use ax_host::{Use, UseGuard};
use tokio::net::TcpStream;

use crate::caller::Caller;
use crate::clock::now;
use crate::error::{Error, Result};
use crate::hosts::METADATA_ADDRESS;
use crate::ingress::Ingress;
use crate::keys::Keys;
use crate::run::{Run, TurnLog};
use crate::settings::Settings;

pub(crate) struct RemoteAgents {
    pub(crate) settings: Arc<Settings>,
    pub(crate) keys: Arc<Keys>,
    pub(crate) ingress: Arc<Ingress>,
}

impl RemoteAgents {
    pub(super) async fn call(&self, run: &Arc<Run>, turn: Seq) -> Result<Option<Outcome>> {
        let Some(mut log) = run.lock_turn(turn).await? else { return Ok(None) };
        let Agent::Remote { id, config } = log.turn().agent.clone() else { return Ok(None) };
        let Some(agent) = self.settings.config().agents.iter().find(|agent| agent.id == id).cloned() else {
            return Ok(Some(Outcome::failed(Reason::AgentFailed, format!("no agent found with id {id:?} in ax.yaml"))));
        };
        let mut messages = match agent.protocol {
            Protocol::A2a => {
                drop(log);
                return self.call_a2a(run, turn, agent).await;
            }
            Protocol::Harness => log.turn().unanswered.clone(),
            Protocol::Axp => {
                log.0 = log.0.whole().await?;
                log.conversation().history.seen_by(&id)
            }
        };
        let parent = log.summary.parent.clone().filter(|_| agent.protocol == Protocol::Axp);
        let trace = run.traceparent(&log).map(|context| ("traceparent", context));
        log.append(vec![Event::Conversation(AgentCalled { reconnected: false })]).await?;

        let mut conversation = run.name.name.clone();
        if let Some(parent) = parent {
            add_from_parent(run, &parent, &agent, &mut messages).await?;
            if parent.delegated {
                conversation = parent.conversation;
            }
        }
        let conversation = self.outside_name(run, conversation);
        let token = run.session.lock().begin_call(run.id);
        let address = match self.settings.url() {
            _ if agent.task.is_some() => METADATA_ADDRESS.into(),
            Some(url) => url,
            None => format!("unix://{}", self.settings.home.socket().display()),
        };
        // Metadata is ASCII, and a path need not be.
        let metadata = [("ax-token", token), ("ax-server", address)]
            .into_iter()
            .chain(trace)
            .filter(|(_, value)| value.is_ascii())
            .collect();
        let result = self
            .listen(
                run,
                turn,
                Call { agent, conversation, exec_id: exec_id(run, turn), config: config.0, messages, metadata },
            )
            .await;
        let log = run.lock_turn(turn).await?;
        let told = run.session.lock().end_call();
        let Some(log) = log else { return Ok(None) };
        log_return(log, result?, told).await
    }

    /// Returns the conversation id to send to an agent. Tenants share agents, which may key state by this id, so with
    /// authentication it includes the atespace.
    pub(super) fn outside_name(&self, run: &Run, conversation: String) -> String {
        if self.settings.tenancy().has_auth { format!("{}.{conversation}", run.name.atespace) } else { conversation }
    }

    /// Makes the call and logs what the agent says. It returns how the agent failed, if it did.
    async fn listen(&self, run: &Arc<Run>, turn: Seq, call: Call) -> Result<Option<Failure>> {
        let reached = match &call.agent.task {
            Some(task) => self.reach(run, task).await.map(Some),
            None => Ok(None),
        };
        let (stream, _in_use) = match reached {
            Ok(reached) => reached.unzip(),
            Err(Error::Stopping) => return Err(Error::Stopping),
            Err(error) => {
                let message = format!("agent {:?} cannot be reached: {error}", call.agent.id);
                let retryable = matches!(error, Error::Aborted(_) | Error::Io(_) | Error::DiskFull(_));
                return Ok(Some(Failure { message, code: Code::UNAVAILABLE, retryable }));
            }
        };
        let mut replies = match connect_over(call, stream).await {
            Ok(replies) => replies,
            Err(failure) => return Ok(Some(failure)),
        };
        loop {
            let messages = match replies.next().await {
                Ok(Some(messages)) => messages,
                ended => return Ok(ended.err()),
            };
            if let Err(refusal) = check_sizes(&messages) {
                return Ok(Some(Failure {
                    message: refusal.to_string(),
                    code: Code::RESOURCE_EXHAUSTED,
                    retryable: false,
                }));
            }
            let Some(log) = run.lock_turn(turn).await? else { return Ok(None) };
            log.append(vec![Event::Conversation(AgentOutput { messages, step: None })]).await?;
        }
    }

    /// Wakes the Task that serves an agent, and connects to its first listener.
    async fn reach(&self, run: &Run, task: &str) -> Result<(TcpStream, UseGuard)> {
        let name = Name { kind: Kind::Task, name: task.into(), ..run.name.clone() };
        let record = run.runs.store.find(&name).await?.ok_or_else(|| Error::not_found(&name))?;
        // This acts as the owner, because the operator named the Task in ax.yaml.
        self.ingress.port(Caller::Owner, &record, "", false).await?.connect(Use::Request).await
    }
}

/// Logs what follows a call that ended with `failure` or without one, or returns the outcome of the turn.
pub(super) async fn log_return(
    log: TurnLog,
    failure: Option<Failure>,
    told: Option<ToldToWait>,
) -> Result<Option<Outcome>> {
    let failure = failure.map(|Failure { message, code, retryable }| AgentFailure { message, code: code.0, retryable });
    match log.conversation().after_agent_call(failure.map_or(Ok(()), Err), told, now()) {
        AfterCall::Log(event) => log.append(vec![*event]).await.map(|_| None),
        AfterCall::EndTurn(outcome) => Ok(Some(outcome)),
    }
}

/// Adds a sub-agent's private state from earlier calls and, if the planner called it, the conversation so far. Both are
/// stored only in the parent's log, so that each sub-agent's log does not repeat the history.
pub(super) async fn add_from_parent(
    run: &Run,
    parent: &Parent,
    agent: &RemoteAgent,
    messages: &mut Vec<Message>,
) -> Result<()> {
    let name = Name { name: parent.conversation.clone(), ..run.name.clone() };
    let log = run.runs.open_id(parent.run, &name).lock().await?.whole().await?;
    let Some(history) = log.conversation().map(|conversation| &conversation.history) else { return Ok(()) };
    if let Some(first) = messages.first_mut().filter(|_| parent.delegated)
        && let Content::Text { text } = &first.content
    {
        *first = history.briefing(text);
    }
    messages.splice(..0, history.private_to(&agent.id));
    Ok(())
}

/// Returns an execution id, which is a UUID as in AX, and is the same for every attempt at a turn.
pub(super) fn exec_id(run: &Run, turn: Seq) -> String {
    let mut bytes = [0; 16];
    blake3::Hasher::new().update(run.id.0.as_bytes()).update(&turn.0.to_be_bytes()).finalize_xof().fill(&mut bytes);
    uuid::Builder::from_random_bytes(bytes).into_uuid().to_string()
}
