//! Forks runs. No event and no file is copied.

use std::collections::BTreeMap;
use std::sync::Arc;

use ax_core::conversation::{Turn, asked_again};
use ax_core::event::ConversationEvent::{AgentReturned, AskedAgain, TurnEnded, TurnStarted};
use ax_core::event::{self, Agent, Event};
use ax_core::id::{RunId, Seq, SnapshotId};
use ax_core::quantity::Span;
use ax_core::resource::Kind;
use ax_core::selector::Labels;
use ax_core::spec::{Budget, HostCopy};
use ax_core::state::State;
use ax_store::Record;

use super::Requests;
use crate::budget::{Funding, check_priced};
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::keys::Credentials;
use crate::models::Choice;
use crate::run::Runs;
use crate::{sandboxes, snapshots};

/// How many events before the fork point each successive search for the turn's start covers.
const REACHES: [u64; 3] = [16, 128, 1024];
/// The most ancestors that a fork names, so that a long chain of forks does not make each larger than the last.
const LONGEST_LINEAGE: usize = 8;

pub struct Fork {
    /// The event to fork after, or zero for the latest.
    pub seq: Seq,
    /// For a Sandbox: the fork goes on from the memory that was saved at `seq`.
    pub live: bool,
    /// For a conversation: the tool calls that have not started at `seq` are never run.
    pub drop_pending: bool,
    /// If this is empty, the server chooses a name.
    pub name: String,
    pub choice: Choice,
    pub credentials: Arc<Credentials>,
    pub idempotency_key: String,
    /// A new command for a Task. If it is empty, the fork keeps the source's.
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// These are added to the source's labels.
    pub labels: Labels,
    /// These are laid over the fork's home folder.
    pub copies: Vec<HostCopy>,
    /// With a limit on calls, the fork has its own budget and does not draw on its source's.
    pub budget: Budget,
    /// For a Sandbox: a time to live in place of the source's.
    pub ttl: Option<Span>,
}

impl Requests {
    pub async fn fork(&self, caller: Caller, mut source: Record, mut fork: Fork) -> Result<Record> {
        if fork.drop_pending && source.name.kind.is_job() {
            return Err(Error::Invalid(format!("{} has no tool calls to drop; only a conversation has", source.name)));
        }
        if fork.live && fork.seq == Seq(0) {
            (source, fork.seq) = sandboxes::memory::save_memory(&self.runs.open(&source)).await?;
        } else if fork.live {
            sandboxes::memory::check_is_sandbox(&source.name)?;
        } else if fork.seq == Seq(0) {
            source = snapshots::save(&self.runs, &source).await?;
        }
        let seq = snapshots::seq_in(&source, fork.seq)?;
        if source.name.kind.is_job() {
            return self.fork_task(caller, source, seq, fork).await;
        } else if !fork.command.is_empty() {
            let way = format!("`ax ssh --at {seq}` runs one on its files");
            return Err(Error::Invalid(format!("{} has no command to replace; {way}", source.name)));
        }
        let name = super::new_name(source.name.atespace.clone(), Kind::Conversation, fork.name, &fork.idempotency_key)?;
        let replaces = !fork.choice.agent.is_empty() || !fork.choice.model.is_empty();
        let state = Box::pin(self.runs.fold(source.id, seq)).await?;
        let (_files, keeps) = (snapshots::pin_step(&self.runs, &source, seq, &state).await?, keeps(&state));
        let turn = state.open_turn().filter(|_| fork.drop_pending);
        let mut dropped = Vec::from_iter(turn.into_iter().flat_map(Turn::drop_pending_calls));
        drop(state);
        let previous = agent_at(&self.runs, &source, seq).await?;
        let (choice, credentials) = (&fork.choice, &fork.credentials);
        let agent = match replaces {
            true => {
                Some(self.models.choose_agent(&name.atespace, caller, choice, previous.as_ref(), credentials).await?)
            }
            false => None,
        };
        if let Some(previous) = &previous {
            Arc::make_mut(&mut source.summary).status.set_agent(previous);
        }
        let last = last_telling_event(&self.runs, &source, seq).await?;
        let mid_turn = match &last {
            Event::Forked(earlier) => earlier.mid_turn,
            Event::Created(_) | Event::Conversation(TurnEnded(_)) => false,
            _ => true,
        };
        // Another agent would not know what the question is about.
        let question =
            asked_again(&last).filter(|_| fork.choice.agent.is_empty() && (agent.is_none() || asks_for_tool(&last)));
        dropped.retain(|_| mid_turn);
        let question = question.filter(|_| dropped.is_empty());
        let (mut tags, key) = (source.summary.tags.clone(), fork.idempotency_key);
        tags.labels.extend(fork.labels);
        // The spec is always stated, because the source may have had another budget at `seq`.
        let mut spec = source.summary.spec.clone();
        spec.profile.set_variables(fork.env);
        spec.profile.add_copies(&fork.copies);
        let funding = Funding::of(&self.runs, caller, &source, &fork.budget).await?;
        agent.as_ref().or(previous.as_ref()).map(|agent| check_priced(&funding.limits, agent)).transpose()?;
        spec.profile.budget = funding.own();
        super::check_creation(caller, &name, &event::Creation::new(name.kind, tags.clone(), spec.clone()))?;
        let (from, spec, idempotency_key) = (source.name.name.clone(), Some(spec), key.clone());
        let mut forked = event::Fork {
            source: from,
            lineage: lineage(&source),
            mid_turn,
            tags,
            agent,
            spec,
            afresh: false,
            home: None,
            keeps,
            idempotency_key,
        };
        let _pin = self.copy_into_fork(&name, (&source, seq), &mut forked, &fork.copies).await?;
        let events = [Event::Forked(Box::new(forked))].into_iter().chain(question).chain(dropped).collect();
        let run = self.runs.open_new(&name);
        self.create_once(&run, funding.fork(&run, source, seq, events), &key).await
    }
}

/// The lineage of a fork of `source`.
pub(super) fn lineage(source: &Record) -> Vec<RunId> {
    let mut lineage = [&source.summary.lineage[..], &[source.id]].concat();
    lineage.drain(1..=lineage.len().saturating_sub(LONGEST_LINEAGE));
    lineage
}

/// What a fork names of its source's `state`, so that thinning the source takes none of it.
pub(super) fn keeps(state: &State) -> Vec<SnapshotId> {
    state.needed_snapshots().into_iter().filter(|snapshot| *snapshot != ax_snapshot::empty()).collect()
}

fn asks_for_tool(event: &Event) -> bool {
    matches!(event, Event::ApprovalRequested(question) if question.asker == event::Asker::Tool)
}

/// Returns the agent of the turn that `seq` belongs to, or None if no turn began within [`REACHES`].
async fn agent_at(runs: &Runs, source: &Record, seq: Seq) -> Result<Option<Agent>> {
    for reach in REACHES {
        let (mut after, mut found) = (Seq(seq.0.saturating_sub(reach)), None);
        while after < seq {
            let page = runs.store.read(source.id, after).await?;
            after = page.last().ok_or(ax_store::Error::NotFound)?.seq;
            let agent_of = |event| match event {
                Event::Conversation(TurnStarted(start)) => Some(start.agent),
                Event::Forked(fork) => fork.agent,
                _ => None,
            };
            let latest_first = page.into_iter().rev().filter(|entry| entry.seq <= seq);
            found = latest_first.map(|entry| entry.event).find_map(agent_of).or(found);
        }
        if found.is_some() || reach >= seq.0 {
            return Ok(found);
        }
    }
    Ok(None)
}

/// Returns the last event up to `seq` that shows whether a turn is open and what it waits for. Fails if a snapshot
/// failed after that event and no later one succeeded.
async fn last_telling_event(runs: &Runs, source: &Record, mut seq: Seq) -> Result<Event> {
    let mut is_saved = false;
    loop {
        seq = Seq(seq.0.saturating_sub(1));
        match runs.store.read(source.id, seq).await?.into_iter().next().ok_or(ax_store::Error::NotFound)?.event {
            Event::FilesChanged { .. } | Event::SnapshotTaken { .. } => is_saved = true,
            Event::SnapshotFailed { message } if !is_saved => {
                return Err(Error::Conflict(format!("{}: {message}", source.name)));
            }
            Event::SnapshotFailed { .. }
            | Event::Synced { .. }
            | Event::Egress { .. }
            | Event::Charged { .. }
            | Event::BudgetShared { .. }
            | Event::BudgetLent { .. }
            | Event::BudgetInherited(_)
            | Event::RequestWaiting { .. }
            | Event::Updated { .. }
            | Event::Conversation(AskedAgain { .. } | AgentReturned { .. })
            | Event::DeleteRequested
            | Event::Prepared(_)
                if seq > Seq(0) => {}
            event => return Ok(event),
        }
    }
}
