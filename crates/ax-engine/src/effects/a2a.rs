//! One call of an A2A agent. The agent's task is logged, so that a later call can rejoin it.

use std::sync::Arc;
use std::time::Duration;

use ax_agents::a2a::{self, Call};
use ax_agents::remote::{Code, Failure};
use ax_config::{Protocol, RemoteAgent};
use ax_core::conversation::check_sizes;
use ax_core::event::ConversationEvent::{AgentCalled, AgentOutput};
use ax_core::event::{Event, Outcome};
use ax_core::id::Seq;
use ax_core::message::Message;
use futures::FutureExt;

use super::remote::{RemoteAgents, add_from_parent, exec_id, log_return};
use crate::error::{Error, Result};
use crate::run::Run;

const CANCEL_PATIENCE: Duration = Duration::from_secs(3);

impl RemoteAgents {
    pub(super) async fn call_a2a(&self, run: &Arc<Run>, turn: Seq, agent: RemoteAgent) -> Result<Option<Outcome>> {
        let call = match self.prepare(run, turn, agent.clone()).await {
            Ok(call) => call,
            Err(Error::KeyMissing(why)) => {
                let names = Vec::from_iter(agent.access.variables());
                return run.wait_for_variables(&self.keys, turn, why, &names).await.map(|()| None);
            }
            Err(error) => return Err(error),
        };
        let Some(log) = run.lock_turn(turn).await? else { return Ok(None) };
        log.append(vec![Event::Conversation(AgentCalled { reconnected: false })]).await?;
        let result = a2a::converse(&call, &|messages| record(run.clone(), turn, messages).boxed()).await;

        let Some(log) = run.lock_turn(turn).await? else { return Ok(None) };
        log_return(log, result.err(), None).await
    }

    /// Cancels the remote task of the open turn, if that turn's agent speaks A2A.
    pub(crate) async fn cancel(&self, run: &Arc<Run>) -> Result<()> {
        let open = run.lock().await?.open_turn().map(|turn| (turn.seq, turn.agent.id().to_owned()));
        let (Some((turn, id)), config) = (open, self.settings.config()) else { return Ok(()) };
        if let Some(agent) = config.agents.iter().find(|agent| agent.id == id && agent.protocol == Protocol::A2a)
            && let Ok(call) = self.prepare(run, turn, agent.clone()).await
            && !matches!(tokio::time::timeout(CANCEL_PATIENCE, a2a::cancel(&call)).await, Ok(Ok(())))
        {
            tracing::warn!("agent {id:?} did not cancel the task of {}", run.name);
        }
        Ok(())
    }

    async fn prepare(&self, run: &Arc<Run>, turn: Seq, mut agent: RemoteAgent) -> Result<Call> {
        let secrets = self.keys.secrets(&Vec::from_iter(agent.access.variables()), run.credentials());
        let secrets = secrets.map_err(|why| Error::KeyMissing(format!("agent {:?} {why}", agent.id)))?;
        let log = run.lock().await?.whole().await?;
        let mut history = log.conversation().map(|it| it.history.seen_by(&agent.id)).unwrap_or_default();
        let parent = log.summary.parent.clone();
        agent.access.literal.extend(run.traceparent(&log).map(|context| ("traceparent".into(), context)));
        drop(log);
        let mut conversation = run.name.name.clone();
        if let Some(parent) = parent {
            add_from_parent(run, &parent, &agent, &mut history).await?;
            if parent.delegated {
                conversation = parent.conversation;
            }
        }
        Ok(Call {
            agent,
            secrets,
            conversation: self.outside_name(run, conversation),
            exec_id: exec_id(run, turn),
            history,
        })
    }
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
        log.append(vec![Event::Conversation(AgentOutput { messages, step: None })]).await.map(Some)
    };
    let logged: Result<_> = logged.await;
    let logged = logged.map_err(|error| failure(Code::UNAVAILABLE, error.to_string()))?;
    logged.map(drop).ok_or_else(|| failure(Code::CANCELLED, "the turn has ended".into()))
}
