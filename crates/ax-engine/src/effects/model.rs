//! One call of a built-in agent's model.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ax_agents::model::{Delta, Failure, Request};
use ax_agents::planner;
use ax_config::Config;
use ax_core::bill::Bill;
use ax_core::budget::{LONGEST_ANSWER, unpriced};
use ax_core::catalog::CallPrices;
use ax_core::endpoint::models_in;
use ax_core::event::ConversationEvent::{ModelCalled, ModelCutOff};
use ax_core::event::{Agent, Event, ModelSettings, Outcome, Reason};
use ax_core::id::Seq;
use ax_core::message::{Message, USER};
use ax_core::model::Usage;
use ax_core::state::State;
use tokio_util::sync::CancellationToken;

use super::cards::Cards;
use super::offer;
use crate::budget::{Budgets, Reservation, Reserved};
use crate::clock::now;
use crate::error::Result;
use crate::keys::configured_url;
use crate::mcp::{Connections, McpServers};
use crate::models::{Models, how_to_bring_key};
use crate::run::{DeltaKind, Run};
use crate::settings::Settings;
use crate::skills::Skills;

/// The tokens that are set aside for the system prompt and the tools.
const PREAMBLE: u64 = 32_000;

pub(crate) struct Planner {
    pub(crate) providers: ax_agents::model::Models,
    pub(crate) models: Arc<Models>,
    pub(crate) budgets: Arc<Budgets>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) cards: Cards,
    pub(crate) skills: Arc<Skills>,
    pub(crate) mcp: Arc<McpServers>,
}

/// A call's progress. It is kept outside the call's future, so that a cancelled call can still be charged.
#[derive(Default)]
struct Progress {
    reservation: Option<Reservation>,
    /// The bytes of the reply so far.
    written: AtomicU64,
}

impl Progress {
    /// Charges an interrupted call: `bill`, plus an estimate for what it omits. Does nothing if the call has a result
    /// or never began.
    async fn cut_off(&self, config: &Config, bill: Bill) -> Result<()> {
        let Some(reservation) = &self.reservation else { return Ok(()) };
        let written = self.written.load(Ordering::Relaxed);
        reservation.log(|state| state.planner_cut_off(bill, written, &config.models, now())).await.map(drop)
    }
}

impl Planner {
    pub(super) async fn call(
        &self,
        run: &Arc<Run>,
        servers: &Connections,
        turn: Seq,
        stop: &CancellationToken,
    ) -> Result<Option<Outcome>> {
        let mut progress = Progress::default();
        match stop.run_until_cancelled(self.attempt(run, servers, turn, &mut progress)).await {
            Some(ended) => ended,
            None => progress.cut_off(&self.settings.config(), Bill::default()).await.map(|()| None),
        }
    }

    async fn attempt(
        &self,
        run: &Arc<Run>,
        servers: &Connections,
        turn: Seq,
        progress: &mut Progress,
    ) -> Result<Option<Outcome>> {
        let Some(mut agent) = run.lock_turn(turn).await?.map(|log| log.turn().agent.clone()) else { return Ok(None) };
        if let Agent::Planner { delegates, .. } = &mut agent {
            self.cards.describe(run, delegates).await;
        }
        let Some(extras) = self.extras(run, servers, turn, &agent).await? else { return Ok(None) };
        let Some(log) = run.lock_turn(turn).await? else { return Ok(None) };
        let (settings, default_prompt, tools, builtin_tools) = match &agent {
            Agent::Planner { settings, delegates, coding, .. } => (
                settings,
                planner::system_prompt(*coding),
                [planner::tools(delegates), extras.tools.clone()].concat(),
                &[][..],
            ),
            Agent::Gemini { settings, tools } => (settings, "", Vec::new(), tools.as_slice()),
            Agent::Remote { .. } | Agent::Client => return Ok(None),
        };
        let config = self.settings.config();
        let Some(key_and_headers) = self.models.access(run, settings).await? else {
            log.append(vec![Event::waiting(Reason::CredentialMissing, how_to_bring_key(settings))]).await?;
            // A client may have sent the key before that event was visible.
            if self.models.access(run, settings).await?.is_some() {
                run.decide(|state| state.resume()).await?;
            }
            return Ok(None);
        };
        let compaction = log.conversation().compaction();
        let (messages, summary_prompt) = match &compaction {
            Some(due) => (vec![Message::text(USER, &due.transcript)], Some(planner::summary_prompt(due.longest))),
            None => (log.conversation().context(), None),
        };
        // Without a budget, nothing reads the reservation.
        let prompt_tokens = if log.summary.budget_above().is_some() || log.summary.spec.profile.budget.limits_calls() {
            serde_json::to_vec(&messages)?.len() as u64 + PREAMBLE + extras.bytes()
        } else {
            0
        };
        drop(log);
        let worst = Usage { prompt_tokens, completion_tokens: settings.max_tokens.map_or(LONGEST_ANSWER, u64::from) };
        let parameters = settings.source.as_ref().map(|source| source.parameters.clone()).unwrap_or_default();
        let prices = CallPrices::new(&config.models, settings, &settings.model.name, &models_in(&parameters), now());
        let reservation = match self.budgets.reserve(run, prices.worst(worst)).await? {
            Reserved::Granted(reservation) => &*progress.reservation.insert(reservation),
            Reserved::Exhausted(_) => return Ok(None),
            Reserved::Unpriced => return Ok(Some(Outcome::failed(Reason::ModelFailed, unpriced(prices.unpriced())))),
        };
        let is_open = |state: &State| state.open_turn().is_some_and(|open| open.seq == turn);
        if reservation.log(|state| is_open(state).then_some(Event::Conversation(ModelCalled))).await?.is_none() {
            return Ok(None);
        }

        let request = Request {
            model: &settings.model,
            base_url: &settings.base_url,
            api: settings.api,
            source: settings.source.as_ref(),
            access: &key_and_headers,
            system: &[settings.system_prompt.as_deref().unwrap_or(default_prompt), &extras.prompt].concat(),
            messages: &messages,
            is_continued: compaction.is_none(),
            tools: &tools,
            builtin_tools,
            temperature: settings.temperature,
            max_tokens: settings.max_tokens,
            parameters: &parameters,
            timeout: settings.timeout.duration(),
        };
        let request = summary_prompt.as_deref().map_or(request, |system| Request { system, tools: &[], ..request });
        let written = &progress.written;
        let show = |delta: Delta<'_>| {
            let (kind, text) = match delta {
                Delta::Text(text) => (DeltaKind::Text, text),
                Delta::Thought(text) => (DeltaKind::Thought, text),
            };
            written.fetch_add(text.len() as u64, Ordering::Relaxed);
            if compaction.is_none() {
                run.show(kind, text.as_bytes());
            }
        };
        let reply = match self.providers.call(request, show).await {
            Ok(reply) => reply,
            Err(failure) => {
                if failure.is_billed {
                    progress.cut_off(&config, failure.bill.clone()).await?;
                }
                return self.recover(run, turn, settings, &failure).await;
            }
        };
        let usage = reply.bill.usage();
        let cost = prices.cost(&config.models, &reply.bill, now());
        let replied = |state: &State| match compaction {
            _ if !is_open(state) => Some(Event::Conversation(ModelCutOff { usage, cost_usd: cost })),
            Some(compaction) => Some(compaction.done(&reply.messages, usage, cost)),
            None => state
                .conversation()
                .map(|it| it.model_replied(reply.messages, usage, cost, reply.truncated, reply.paused)),
        };
        reservation.log(replied).await.map(|_| None)
    }

    /// Logs how to retry a failed call, or returns the turn's outcome if it cannot be retried.
    async fn recover(
        &self,
        run: &Arc<Run>,
        turn: Seq,
        settings: &ModelSettings,
        failure: &Failure,
    ) -> Result<Option<Outcome>> {
        let Some(log) = run.lock_turn(turn).await? else { return Ok(None) };
        let (conversation, error) = (log.conversation(), &failure.message);
        let compact = || conversation.context_exceeded(error).filter(|_| failure.is_too_long).map(|event| vec![event]);
        let events = compact()
            .or_else(|| offer::without_schemas(&log, failure))
            .or_else(|| conversation.recover(error, failure.diagnosis, now()).map(|event| vec![event]));
        if let Some(events) = events {
            return log.append(events).await.map(|_| None);
        }
        let config = self.settings.config();
        let hint = if failure.is_too_long {
            "; a summary cannot mend that, so say less at once, or use a larger model"
        } else if !settings.keyed
            && configured_url(settings.model.provider, &config.planner) == Some(&settings.base_url)
        {
            " (a key is sent to the base URL in ax.yaml only with --config ax.yaml)"
        } else {
            ""
        };
        Ok(Some(Outcome::failed(Reason::ModelFailed, format!("{error}{hint}"))))
    }
}
