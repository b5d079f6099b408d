//! Starting a turn.

use std::sync::Arc;

use ax_core::conversation::Conversation;
use ax_core::event::{Agent, Creation, Event, TurnStart};
use ax_core::id::Seq;
use ax_core::message::Message;
use ax_core::resource::{Kind, Name};
use ax_store::Record;

use crate::agents::{Choice, choose_in};
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::keys::Credentials;
use crate::run::{Change, commit, new_id};
use crate::server::Server;

pub(crate) struct NewTurn {
    pub(crate) name: Name,
    /// If set, the conversation must be new.
    pub(crate) creation: Option<Creation>,
    pub(crate) choice: Choice,
    pub(crate) inputs: Vec<Message>,
    pub(crate) approve_all: bool,
    pub(crate) credentials: Arc<Credentials>,
    pub(crate) idempotency_key: String,
}

/// Returns the conversation, and the seq at which the turn starts. A request that is refused logs nothing.
pub(crate) async fn start_turn(server: &'static Server, caller: Caller, turn: NewTurn) -> Result<(Record, Seq)> {
    if server.draining.is_cancelled() {
        return Err(Error::Stopping);
    }
    let name = &turn.name;
    let events_for = |conversation: &Conversation, agent: Agent| {
        let start = TurnStart {
            agent,
            inputs: turn.inputs.clone(),
            approve_all: turn.approve_all,
            idempotency_key: turn.idempotency_key.clone(),
        };
        conversation.start_turn(start).map_err(|refusal| Error::refused(name, refusal))
    };
    let record = loop {
        let Some(record) = super::find(server, caller, name).await? else {
            let creation = turn
                .creation
                .clone()
                .unwrap_or_else(|| Creation::new(Kind::Conversation, Default::default(), Default::default()));
            super::check_creation(caller, name, &creation)?;
            // A Task waits for what it names, but here somebody waits for an answer.
            let gateway = creation.spec.profile.gateway.iter().map(|gateway| (Kind::Gateway, gateway.name.clone()));
            let workspaces = creation.spec.workspaces.iter().map(|binding| (Kind::Workspace, binding.name.clone()));
            for (kind, own) in gateway.chain(workspaces).collect::<Vec<_>>() {
                crate::resources::get(server, caller, &Name { kind, name: own, ..name.clone() }).await?;
            }
            let agent = choose_in(server, &name.atespace, caller, &turn.choice, None, &turn.credentials).await?;
            crate::budget::check_priced(&creation.spec.profile.budget, &agent)?;
            let events =
                [vec![Event::Created(Box::new(creation))], events_for(&Conversation::default(), agent)?].concat();
            let run = server.runs.open(server, new_id(), name);
            *run.credentials.lock() = Some(turn.credentials.clone());
            match commit(server, vec![Change::create(&run, events)]).await {
                Err(Error::Exists(_)) => continue,
                created => break created?.swap_remove(0),
            }
        };
        let run = super::open(server, &record);
        let log = run.lock().await?;
        if let Some(seq) = log.conversation.turn_with_key(&turn.idempotency_key) {
            return Ok((log.record(), seq));
        }
        if turn.creation.is_some() {
            return Err(Error::Exists(format!("{name} already exists, and its sandbox cannot change")));
        }
        log.check_alive().map_err(|refusal| Error::refused(name, refusal))?;
        let previous = log.conversation.agent();
        let agent = choose_in(server, &name.atespace, caller, &turn.choice, previous, &turn.credentials).await?;
        crate::budget::check_priced(&log.summary.spec.profile.budget, &agent)?;
        let events = events_for(&log.conversation, agent)?;
        *run.credentials.lock() = Some(turn.credentials.clone());
        break log.append(events).await?;
    };
    let seq = record.last_seq;
    Ok((record, seq))
}
