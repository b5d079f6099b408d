//! Starts, watches and cancels sub-agents.

use std::collections::HashMap;
use std::sync::Arc;

use ax_core::conversation::{Child, check_sizes};
use ax_core::event::{CallOutcome, Creation, Event, Outcome, Parent, TurnStart};
use ax_core::id::{RunId, Seq};
use ax_core::message::Message;
use ax_core::resource::{Kind, Name};
use ax_core::spec::{Budget, HOME, WORKSPACE};
use ax_store::Record;

use crate::agents::{Choice, choose};
use crate::error::{Error, Result};
use crate::requests;
use crate::run::{Change, Log, Run, commit, new_id};

pub(crate) struct Call {
    pub(crate) id: String,
    /// Its name as a durable step. The planner's calls have none.
    pub(crate) step: Option<String>,
    pub(crate) choice: Choice,
    pub(crate) inputs: Vec<Message>,
}

/// The child's conversation and the parent's event are one commit, so a crash leaves both or neither.
pub(crate) async fn start_child(run: &Arc<Run>, log: Log, call: Call) -> Result<()> {
    let (server, config) = (run.server, run.server.config());
    let (depth, limit) = (log.summary.parent.as_ref().map_or(0, |parent| parent.depth) + 1, config.depth_limit());
    if depth > limit {
        return Err(Error::Conflict(format!(
            "sub-agents may nest to a depth of {limit}, which registry.max_depth in ax.yaml sets"
        )));
    }
    check_sizes(&call.inputs).map_err(|refusal| Error::refused(&run.name, refusal))?;
    if call.inputs.is_empty() {
        return Err(Error::Invalid("no inputs: a sub-agent is called with at least one message".into()));
    }
    let credentials = run.credentials.lock().clone();
    let agent = choose(&call.choice, None, &config, credentials.as_ref().unwrap_or(&server.keys.own))?;

    let id = new_id();
    let name = format!("{}-{}", agent.id().trim_start_matches('_'), &id.0.simple().to_string()[20..]);
    let child = server.runs.open(server, id, &Name { name: name.clone(), ..run.name.clone() });
    *child.credentials.lock() = credentials;
    let mut creation = Creation::new(Kind::Conversation, log.summary.tags.clone(), log.summary.spec.clone());
    creation.files = log.files.clone().into_iter().filter(|(path, _)| path == WORKSPACE).collect();
    let seeded = log.first_files.get(HOME).filter(|_| !creation.spec.profile.copies.is_empty());
    creation.files.extend(seeded.map(|home| (HOME.into(), *home)));
    creation.folder = log.folders.given().into();
    creation.private_network = log.summary.private_network;
    // It has no limits of its own to raise, but for the time of its turn.
    creation.spec.profile.budget = Budget { timeout: creation.spec.profile.budget.timeout.take(), ..Budget::default() };
    creation.draws_on = Some(run.id);
    let parent = Parent::conversation(run.id, run.name.name.clone(), depth, call.step.is_none());
    creation.parent = Some(Parent { trace: Some(ax_core::trace::Context::of(run.id, &log)), ..parent });
    let started =
        Event::ChildStarted { call: call.id, agent: agent.id().into(), conversation: name, run: id, step: call.step };
    let approve_all = log.conversation.open_turn().is_some_and(|turn| turn.approve_all);
    let turn = TurnStart { agent, inputs: call.inputs, approve_all, idempotency_key: String::new() };
    let bound = log.bind_child(&mut creation);
    let events = [vec![Event::Created(Box::new(creation))], bound, vec![Event::TurnStarted(Box::new(turn))]].concat();
    commit(server, vec![Change::Append(log, vec![started]), Change::create(&child, events)]).await.map(drop)
}

/// Starts a sub-agent for the planner, whose model is told if that is refused.
pub(super) async fn delegate(run: &Arc<Run>, log: Log, call: Call) -> Result<()> {
    let (id, name) = (call.id.clone(), call.choice.agent.replace('-', "_"));
    match start_child(run, log, call).await {
        Err(Error::Conflict(output) | Error::Invalid(output) | Error::NotFound(output)) => {
            let finished = Event::ToolFinished {
                call: id,
                name,
                outcome: CallOutcome::Failed,
                output,
                exit_code: None,
                files: None,
            };
            run.append(vec![finished]).await.map(drop)
        }
        other => other,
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
            return log.append(vec![Event::TurnEnded(outcome)]).await.map(drop);
        }
        drop(log);
        futures::future::try_join_all(open.iter().map(async |child| match own_child(run, *child).await? {
            Some(record) => ignore_deleted(requests::cancel(run.server, &record).await),
            None => Ok(()),
        }))
        .await?;
        cancelled.extend(open);
    }
}

fn open_children(log: &Log) -> impl Iterator<Item = &Child> {
    log.conversation.open_turn().into_iter().flat_map(|turn| turn.open_children())
}

/// An imported log could name any run as its child.
async fn own_child(run: &Run, child: RunId) -> Result<Option<Record>> {
    Ok(run
        .server
        .store
        .get(child)
        .await?
        .filter(|record| record.summary.parent.as_ref().is_some_and(|parent| parent.run == run.id)))
}

fn ignore_deleted<T>(result: Result<T>) -> Result<()> {
    match result {
        Err(Error::NotFound(_)) => Ok(()),
        other => other.map(drop),
    }
}

/// How far each sub-agent's log has been read, which may be past the last thing worth copying.
#[derive(Default)]
pub(super) struct Watch(HashMap<RunId, Seq>);

impl Watch {
    /// Copies what is new in the open sub-agents, and passes decisions down to them.
    pub(super) async fn look(&mut self, run: &Arc<Run>, turn: Seq) -> Result<()> {
        let open: Vec<_> =
            open_children(&run.lock().await?).map(|child| (child.call.clone(), child.run, child.copied)).collect();
        self.0.retain(|known, _| open.iter().any(|(_, child, _)| child == known));
        for (call, child, copied) in open {
            ignore_deleted(look_at(run, turn, &call, child, self.0.entry(child).or_insert(copied)).await)?;
        }
        Ok(())
    }
}

async fn look_at(run: &Arc<Run>, turn: Seq, call: &str, child: RunId, read: &mut Seq) -> Result<()> {
    let Some(record) = own_child(run, child).await? else {
        return run
            .decide(|state| Ok(state.conversation.open_turn().map(|turn| turn.lose(call)).unwrap_or_default()))
            .await
            .map(drop);
    };
    loop {
        let mut entries = if *read < record.last_seq { run.server.store.read(child, *read).await? } else { Vec::new() };
        entries.retain(|entry| entry.seq <= record.last_seq);
        let reached = entries.last().map_or(record.last_seq, |entry| entry.seq);
        let asking = record.summary.status.pending_approval.as_ref().filter(|_| reached == record.last_seq);
        let Some(log) = run.lock_turn(turn).await? else { return Ok(()) };
        let observation =
            log.conversation.open_turn().map(|turn| turn.observe(call, &entries, asking)).unwrap_or_default();
        log.append(observation.events).await?;
        *read = reached;
        if let Some((id, approved, comment)) = observation.decision {
            let child = run.server.runs.open(run.server, child, &record.name);
            child.credentials.lock().clone_from(&run.credentials.lock().clone());
            // Where the child was answered directly meanwhile, that answer stands.
            child
                .decide(|state| {
                    Ok(state.conversation.decide(&id, approved, &comment).map(|(_, events)| events).unwrap_or_default())
                })
                .await?;
        }
        if reached == record.last_seq {
            return Ok(());
        }
    }
}
