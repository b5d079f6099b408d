//! The effects of a turn: a call of a model, of a tool or of a remote agent. Each logs its intent, does the work and
//! logs the result.

mod a2a;
mod bash;
mod cards;
mod file_tools;
mod model;
mod offer;
mod remote;
mod server_tool;
mod skill_tools;
mod tool;

use std::sync::Arc;

use ax_core::conversation::Effect;
use ax_core::event::Outcome;
use ax_core::id::Seq;
use tokio_util::sync::CancellationToken;

pub(crate) use self::cards::Cards;
pub(crate) use self::model::Planner;
pub(crate) use self::remote::RemoteAgents;
pub(crate) use self::tool::Tools;
use crate::error::{Error, Result};
use crate::mcp::Connections;
use crate::run::Run;

pub(crate) struct Effects {
    pub(crate) planner: Arc<Planner>,
    pub(crate) tools: Arc<Tools>,
    pub(crate) agents: Arc<RemoteAgents>,
}

impl Effects {
    /// Performs an effect, and returns an outcome if the turn must end. Cancelling `stop` interrupts the effect.
    pub(crate) async fn perform(
        self: Arc<Self>,
        run: Arc<Run>,
        servers: Arc<Connections>,
        turn: Seq,
        effect: Effect,
        stop: CancellationToken,
    ) -> Result<Option<Outcome>> {
        let performed = match effect {
            Effect::Model => self.planner.call(&run, &servers, turn, &stop).await,
            Effect::Agent => stop.run_until_cancelled(self.agents.call(&run, turn)).await.unwrap_or(Ok(None)),
            Effect::Tool { call, name, tool } => {
                self.tools.call(&run, &servers, turn, (call, name, tool), &stop).await.map(|()| None)
            }
        };
        match performed {
            Err(Error::Failed(outcome)) => Ok(Some(outcome)),
            other => other,
        }
    }
}
