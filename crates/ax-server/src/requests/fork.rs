//! Forking a conversation. It reads one event of the source and copies none.

use std::sync::Arc;

use ax_core::conversation::asked_again;
use ax_core::event::{self, Event};
use ax_core::id::Seq;
use ax_core::resource::Kind;
use ax_store::Record;

use crate::agents::{Choice, choose_in};
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::keys::Credentials;
use crate::run::{Change, new_id};
use crate::server::Server;

pub(crate) struct Fork {
    /// Zero for the latest.
    pub(crate) seq: Seq,
    /// Empty lets the server choose.
    pub(crate) name: String,
    pub(crate) choice: Choice,
    pub(crate) credentials: Arc<Credentials>,
    pub(crate) idempotency_key: String,
}

pub(crate) async fn fork(server: &'static Server, caller: Caller, source: Record, fork: Fork) -> Result<Record> {
    if source.name.kind != Kind::Conversation {
        return Err(Error::Invalid(format!("{} cannot be forked: only conversations can", source.name)));
    }
    let seq = if fork.seq == Seq(0) { source.last_seq } else { fork.seq };
    if seq > source.last_seq {
        return Err(Error::OutOfRange(format!(
            "seq {seq} not found: the log of {} ends at {}",
            source.name, source.last_seq
        )));
    }
    let name = super::new_name(source.name.atespace.clone(), Kind::Conversation, fork.name, &fork.idempotency_key)?;
    let replaces = !fork.choice.agent.is_empty() || !fork.choice.model.is_empty();
    let agent = match replaces {
        true => Some(choose_in(server, &name.atespace, caller, &fork.choice, None, &fork.credentials).await?),
        false => None,
    };
    let last = last_telling_event(server, &source, seq).await?;
    let mid_turn = match &last {
        Event::Forked(earlier) => earlier.mid_turn,
        Event::Created(_) | Event::TurnEnded(_) => false,
        _ => true,
    };
    // Another agent would not know what the question is about.
    let question =
        asked_again(&last).filter(|_| fork.choice.agent.is_empty() && (agent.is_none() || asks_for_tool(&last)));
    let (tags, key) = (source.summary.tags.clone(), fork.idempotency_key);
    let forked = event::Fork { source: source.name.name.clone(), mid_turn, tags, agent, idempotency_key: key.clone() };
    let events = [Event::Forked(Box::new(forked))].into_iter().chain(question).collect();
    let run = server.runs.open(server, new_id(), &name);
    super::create_once(server, &run, Change::Fork(run.clone(), source, seq, events), &key).await
}

fn asks_for_tool(event: &Event) -> bool {
    matches!(event, Event::ApprovalRequested(question) if question.asker == event::Asker::Tool)
}

/// The event at `seq`, or the nearest before it that says whether a turn is open and what it waits for.
async fn last_telling_event(server: &Server, source: &Record, mut seq: Seq) -> Result<Event> {
    loop {
        seq = Seq(seq.0.saturating_sub(1));
        match server.store.read(source.id, seq).await?.into_iter().next().ok_or(ax_store::Error::NotFound)?.event {
            Event::FilesChanged { .. }
            | Event::Egress { .. }
            | Event::AskedAgain { .. }
            | Event::DeleteRequested
            | Event::Prepared(_)
                if seq > Seq(0) => {}
            event => return Ok(event),
        }
    }
}
