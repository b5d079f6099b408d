//! Starts, watches and cancels sub-agents.

use std::collections::HashMap;
use std::sync::Arc;

use ax_core::conversation::{Child, check_sizes};
use ax_core::event::ConversationEvent::{ChildStarted, ToolFinished, TurnEnded};
use ax_core::event::{CallOutcome, Event, Outcome};
use ax_core::id::{RunId, Seq};
use ax_core::message::{Message, USER};
use ax_core::resource::Name;
use ax_core::state::{State, SubAgent};
use ax_store::Record;

use crate::clock::new_id;
use crate::control;
use crate::error::{Error, Result, unless_deleted};
use crate::keys::Keys;
use crate::models::{Choice, choose};
use crate::run::{Change, Log, Run};
use crate::settings::Settings;

pub struct SubAgents {
    pub(crate) settings: Arc<Settings>,
    pub(crate) keys: Arc<Keys>,
}

pub(crate) struct Call {
    pub id: String,
    /// Its name as a durable step. The planner's calls have none.
    pub step: Option<String>,
    pub choice: Choice,
    pub inputs: Vec<Message>,
}

impl SubAgents {
    /// The child's conversation and the parent's event are one commit, so a crash leaves both or neither.
    pub(crate) async fn start(&self, run: &Arc<Run>, log: Log, call: Call) -> Result<()> {
        let config = self.settings.config();
        let (depth, limit) = (log.child_depth(), config.depth_limit());
        if depth > limit {
            return Err(Error::Conflict(format!(
                "sub-agents may nest to a depth of {limit}, which registry.max_depth in ax.yaml sets"
            )));
        }
        check_sizes(&call.inputs).map_err(|refusal| Error::refused(&run.name, refusal))?;
        if call.inputs.is_empty() {
            return Err(Error::Invalid("no inputs: a sub-agent is called with at least one message".into()));
        }
        let credentials = run.credentials();
        let agent = choose(&call.choice, None, &config, credentials.as_ref().unwrap_or(&self.keys.own))?;

        let id = new_id();
        let name = format!("{}-{}", agent.id().trim_start_matches('_'), &id.0.simple().to_string()[20..]);
        let child = run.runs.open_id(id, &Name { name: name.clone(), ..run.name.clone() });
        child.set_credentials(credentials);
        let delegated = call.step.is_none();
        let started = Event::Conversation(ChildStarted {
            call: call.id,
            agent: agent.id().into(),
            conversation: name,
            run: id,
            step: call.step,
        });
        let events = log.subagent_events(run.id, &run.name.name, SubAgent { agent, inputs: call.inputs, delegated });
        run.runs.commit(vec![Change::Append(log, vec![started]), Change::create(&child, events)]).await.map(drop)
    }

    /// Starts a sub-agent for the planner. A refusal goes to the planner's model as a failed tool call.
    pub(crate) async fn delegate(
        &self,
        run: &Arc<Run>,
        log: Log,
        id: String,
        agent: String,
        prompt: String,
    ) -> Result<()> {
        let (name, choice) = (agent.replace('-', "_"), Choice { agent, ..Choice::default() });
        let call = Call { id: id.clone(), step: None, choice, inputs: vec![Message::text(USER, prompt)] };
        match self.start(run, log, call).await {
            Err(Error::Conflict(output) | Error::Invalid(output) | Error::NotFound(output)) => {
                let finished = Event::Conversation(ToolFinished {
                    call: id,
                    name,
                    outcome: CallOutcome::Failed,
                    output,
                    exit_code: None,
                    files: None,
                });
                run.append(vec![finished]).await.map(drop)
            }
            other => other,
        }
    }
}

/// Ends a turn once no sub-agent of it runs any more.
pub(crate) async fn end_turn(run: &Arc<Run>, turn: Seq, outcome: Outcome) -> Result<()> {
    let mut cancelled = Vec::new();
    loop {
        let Some(log) = run.lock_turn(turn).await? else { return Ok(()) };
        let open: Vec<RunId> =
            open_children(&log).map(|child| child.run).filter(|child| !cancelled.contains(child)).collect();
        if open.is_empty() {
            run.session.lock().end_call();
            return log.append(vec![Event::Conversation(TurnEnded(outcome))]).await.map(drop);
        }
        drop(log);
        futures::future::try_join_all(open.iter().map(async |child| match own_child(run, *child).await? {
            Some(record) => unless_deleted(control::cancel(&run.runs, &record).await).map(drop),
            None => Ok(()),
        }))
        .await?;
        cancelled.extend(open);
    }
}

fn open_children(log: &State) -> impl Iterator<Item = &Child> {
    log.open_turn().into_iter().flat_map(|turn| turn.open_children())
}

/// Returns a child only if `run` is really its parent, since an imported log could name any run as its child.
async fn own_child(run: &Run, child: RunId) -> Result<Option<Record>> {
    Ok(run
        .runs
        .store
        .get(child)
        .await?
        .filter(|record| record.summary.parent.as_ref().is_some_and(|parent| parent.run == run.id)))
}

/// How far each sub-agent's log has been read, which may be past the last thing worth copying.
#[derive(Default)]
pub(crate) struct Watch(HashMap<RunId, Seq>);

impl Watch {
    /// Copies what is new in the open sub-agents, and passes decisions down to them.
    pub(crate) async fn look(&mut self, run: &Arc<Run>, turn: Seq) -> Result<()> {
        let open: Vec<_> =
            open_children(&*run.lock().await?).map(|child| (child.call.clone(), child.run, child.copied)).collect();
        self.0.retain(|known, _| open.iter().any(|(_, child, _)| child == known));
        for (call, child, copied) in open {
            unless_deleted(look_at(run, turn, &call, child, self.0.entry(child).or_insert(copied)).await)?;
        }
        Ok(())
    }
}

async fn look_at(run: &Arc<Run>, turn: Seq, call: &str, child: RunId, read: &mut Seq) -> Result<()> {
    let Some(record) = own_child(run, child).await? else {
        return run
            .decide(|state| Ok(state.open_turn().map(|turn| turn.lose(call)).unwrap_or_default()))
            .await
            .map(drop);
    };
    loop {
        let mut entries = if *read < record.last_seq { run.runs.store.read(child, *read).await? } else { Vec::new() };
        entries.retain(|entry| entry.seq <= record.last_seq);
        let reached = entries.last().map_or(record.last_seq, |entry| entry.seq);
        let asking = record.summary.status.pending_approval.as_ref().filter(|_| reached == record.last_seq);
        let Some(log) = run.lock_turn(turn).await? else { return Ok(()) };
        let observation = log.turn().observe(call, &entries, asking);
        log.append(observation.events).await?;
        *read = reached;
        if let Some((id, approved, comment)) = observation.decision {
            let child = run.runs.open(&record);
            child.set_credentials(run.credentials());
            // If the child's question was answered directly meanwhile, that answer stands.
            child
                .decide(|state| Ok(state.decide(&id, approved, &comment).map(|(_, events)| events).unwrap_or_default()))
                .await?;
        }
        if reached == record.last_seq {
            return Ok(());
        }
    }
}
