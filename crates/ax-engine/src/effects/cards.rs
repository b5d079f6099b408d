//! Fetches and caches the descriptions in A2A agents' cards, for the planner's model.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ax_config::{Protocol, RemoteAgent};
use ax_core::event::Delegate;
use futures::future::join_all;
use parking_lot::Mutex;

use crate::keys::Keys;
use crate::run::Run;
use crate::settings::Settings;

const PATIENCE: Duration = Duration::from_secs(2);
const FRESH: Duration = Duration::from_secs(60);

pub(crate) struct Cards {
    settings: Arc<Settings>,
    keys: Arc<Keys>,
    /// The cached descriptions, by agent id.
    known: Mutex<HashMap<String, Asked>>,
}

/// An agent's entry in ax.yaml, when it was asked, and its last answer.
type Asked = (RemoteAgent, Instant, Option<String>);

impl Cards {
    pub(crate) fn new(settings: Arc<Settings>, keys: Arc<Keys>) -> Self {
        Self { settings, keys, known: Mutex::default() }
    }

    /// Updates each delegate's description from its card. An agent that does not answer keeps its old description.
    pub(super) async fn describe(&self, run: &Run, delegates: &mut [Delegate]) {
        let config = self.settings.config();
        let described = delegates.iter_mut().filter_map(|delegate| {
            let agent =
                config.agents.iter().find(|agent| agent.id == delegate.id && agent.protocol == Protocol::A2a)?;
            Some(async move {
                if let Some(text) = self.description(run, agent).await {
                    delegate.description = text;
                }
            })
        });
        join_all(described.collect::<Vec<_>>()).await;
    }

    async fn description(&self, run: &Run, agent: &RemoteAgent) -> Option<String> {
        let cards = &self.known;
        let known = cards.lock().get(&agent.id).filter(|(entry, ..)| entry == agent).cloned();
        let last = match known {
            Some((_, asked, text)) if asked.elapsed() < FRESH => return text,
            known => known.and_then(|(_, _, text)| text),
        };
        let secrets = self.keys.secrets(&Vec::from_iter(agent.access.variables()), run.credentials()).ok()?;
        let answer = tokio::time::timeout(PATIENCE, ax_agents::a2a::describe(agent, &secrets)).await;
        let text = answer.ok().and_then(Result::ok).or(last);
        cards.lock().insert(agent.id.clone(), (agent.clone(), Instant::now(), text.clone()));
        text
    }
}
