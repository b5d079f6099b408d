//! Starting a turn.

use std::sync::Arc;

use ax_core::conversation::Conversation;
use ax_core::event::{Agent, Creation, Event, TurnStart};
use ax_core::id::Seq;
use ax_core::message::Message;
use ax_core::resource::{Kind, Name};
use ax_store::Record;

use super::Requests;
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::keys::Credentials;
use crate::models::Choice;
use crate::run::Change;

pub struct NewTurn {
    pub name: Name,
    /// If set, the conversation must be new.
    pub creation: Option<Creation>,
    pub choice: Choice,
    pub inputs: Vec<Message>,
    pub approve_all: bool,
    pub credentials: Arc<Credentials>,
    pub idempotency_key: String,
}

impl Requests {
    /// Returns the conversation, and the seq at which the turn starts. A request that is refused logs nothing.
    pub async fn start_turn(&self, caller: Caller, turn: NewTurn) -> Result<(Record, Seq)> {
        if self.runs.node.draining.is_cancelled() {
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
            let Some(record) = self.find(caller, name).await? else {
                let creation = turn
                    .creation
                    .clone()
                    .unwrap_or_else(|| Creation::new(Kind::Conversation, Default::default(), Default::default()));
                super::check_creation(caller, name, &creation)?;
                // A Task waits for a missing resource, but a turn fails at once, because a client is waiting for its
                // answer.
                let gateway = creation.spec.profile.gateway.iter().map(|gateway| (Kind::Gateway, gateway.name.clone()));
                let workspaces = creation.spec.workspaces.iter().map(|binding| (Kind::Workspace, binding.name.clone()));
                for (kind, own) in gateway.chain(workspaces).collect::<Vec<_>>() {
                    self.models.resources.get(caller, &Name { kind, name: own, ..name.clone() }).await?;
                }
                let agent =
                    self.models.choose_agent(&name.atespace, caller, &turn.choice, None, &turn.credentials).await?;
                crate::budget::check_priced(&creation.spec.profile.budget, &agent)?;
                let events =
                    [vec![Event::Created(Box::new(creation))], events_for(&Conversation::default(), agent)?].concat();
                let run = self.runs.open_new(name);
                run.set_credentials(Some(turn.credentials.clone()));
                match self.runs.commit(vec![Change::create(&run, events)]).await {
                    Err(Error::Exists(_)) => continue,
                    created => break created?.swap_remove(0),
                }
            };
            let run = self.runs.open(&record);
            let log = run.lock().await?;
            let conversation = log.conversation().ok_or_else(|| Error::Invalid(format!("{name} takes no turns")))?;
            if let Some(seq) = conversation.turn_with_key(&turn.idempotency_key) {
                return Ok((log.record(), seq));
            }
            if turn.creation.is_some() {
                return Err(Error::Exists(format!("{name} already exists, and its sandbox cannot change")));
            }
            log.check_alive().map_err(|refusal| Error::refused(name, refusal))?;
            let previous = conversation.agent();
            let agent =
                self.models.choose_agent(&name.atespace, caller, &turn.choice, previous, &turn.credentials).await?;
            crate::budget::check_priced(&log.summary.spec.profile.budget, &agent)?;
            let events = events_for(conversation, agent)?;
            run.set_credentials(Some(turn.credentials.clone()));
            break log.append(events).await?;
        };
        let seq = record.last_seq;
        Ok((record, seq))
    }
}
