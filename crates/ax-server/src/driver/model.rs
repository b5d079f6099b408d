//! One call of a built-in agent's model.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ax_agents::model::{Delta, Failure, Request};
use ax_agents::planner;
use ax_core::bill::Bill;
use ax_core::budget::{LONGEST_ANSWER, unpriced};
use ax_core::catalog::CallPrices;
use ax_core::endpoint::models_in;
use ax_core::event::{Agent, Event, ModelSettings, Outcome, Reason};
use ax_core::id::Seq;
use ax_core::message::{Message, USER};
use ax_core::model::Usage;
use ax_core::state::State;
use ax_proto::v1::delta;
use tokio_util::sync::CancellationToken;

use super::offer::{self, Extras};
use crate::agents::key_variables;
use crate::budget::{self, Denial, Reservation};
use crate::error::Result;
use crate::keys::configured_url;
use crate::run::{Run, now};
use crate::task_model::access;

/// The tokens that are set aside for the system prompt and the tools.
const PREAMBLE: u64 = 32_000;

/// What is known of a call. It outlives the future that makes the call, which may be cancelled.
#[derive(Default)]
struct Progress {
    reservation: Option<Reservation>,
    /// The bytes of the reply so far.
    written: AtomicU64,
}

impl Progress {
    /// Charges `bill` and an estimate of what it lacks, unless the call has its result or never began.
    async fn cut_off(&self, run: &Run, bill: Bill) -> Result<()> {
        let Some(reservation) = &self.reservation else { return Ok(()) };
        let (written, config) = (self.written.load(Ordering::Relaxed), run.server.config());
        reservation.log(|state| state.planner_cut_off(bill, written, &config.models, now())).await.map(drop)
    }
}

pub(super) async fn call(run: &Arc<Run>, turn: Seq, stop: &CancellationToken) -> Result<Option<Outcome>> {
    let mut progress = Progress::default();
    match stop.run_until_cancelled(attempt(run, turn, &mut progress)).await {
        Some(ended) => ended,
        None => progress.cut_off(run, Bill::default()).await.map(|()| None),
    }
}

async fn attempt(run: &Arc<Run>, turn: Seq, progress: &mut Progress) -> Result<Option<Outcome>> {
    let Some(log) = run.lock_turn(turn).await? else { return Ok(None) };
    let Some(mut agent) = log.conversation.open_turn().map(|turn| turn.agent.clone()) else { return Ok(None) };
    drop(log);
    if let Agent::Planner { delegates, .. } = &mut agent {
        super::cards::describe(run, delegates).await;
    }
    let Some(extras) = Extras::gather(run, turn, &agent).await? else { return Ok(None) };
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
    let config = run.server.config();
    let Some(key_and_headers) = access(run, settings).await? else {
        log.append(vec![Event::waiting(Reason::CredentialMissing, how_to_bring_key(settings))]).await?;
        // A client may have brought it before that event could be seen.
        if access(run, settings).await?.is_some() {
            run.decide(|state| state.resume()).await?;
        }
        return Ok(None);
    };
    let compaction = log.conversation.compaction();
    let (messages, summary_prompt) = match &compaction {
        Some(due) => (vec![Message::text(USER, &due.transcript)], Some(planner::summary_prompt(due.longest))),
        None => (log.conversation.context(), None),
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
    let reservation = match budget::reserve(run, prices.worst(worst)).await? {
        Ok(reservation) => &*progress.reservation.insert(reservation),
        Err(Denial::Exhausted(_)) => return Ok(None),
        Err(Denial::Unpriced) => return Ok(Some(Outcome::failed(Reason::ModelFailed, unpriced(prices.unpriced())))),
    };
    let is_open = |state: &State| state.conversation.open_turn().is_some_and(|open| open.seq == turn);
    if reservation.log(|state| is_open(state).then_some(Event::ModelCalled)).await?.is_none() {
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
            Delta::Text(text) => (delta::Kind::Text, text),
            Delta::Thought(text) => (delta::Kind::Thought, text),
        };
        written.fetch_add(text.len() as u64, Ordering::Relaxed);
        if compaction.is_none() {
            run.show(kind, text.as_bytes());
        }
    };
    let reply = match run.server.models.call(request, show).await {
        Ok(reply) => reply,
        Err(failure) => {
            if failure.is_billed {
                progress.cut_off(run, failure.bill.clone()).await?;
            }
            return recover(run, turn, settings, &failure).await;
        }
    };
    let usage = reply.bill.usage();
    let cost = prices.cost(&config.models, &reply.bill, now());
    let replied = |state: &State| match compaction {
        _ if !is_open(state) => Some(Event::ModelCutOff { usage, cost_usd: cost }),
        Some(compaction) => Some(compaction.done(&reply.messages, usage, cost)),
        None => Some(state.conversation.model_replied(reply.messages, usage, cost, reply.truncated, reply.paused)),
    };
    reservation.log(replied).await.map(|_| None)
}

/// Logs how a failed call is to be made again, or returns the outcome of the turn.
async fn recover(run: &Arc<Run>, turn: Seq, settings: &ModelSettings, failure: &Failure) -> Result<Option<Outcome>> {
    let Some(log) = run.lock_turn(turn).await? else { return Ok(None) };
    let (conversation, error) = (&log.conversation, &failure.message);
    let compact = || conversation.context_exceeded(error).filter(|_| failure.is_too_long).map(|event| vec![event]);
    let events = compact()
        .or_else(|| offer::without_schemas(&log, failure))
        .or_else(|| conversation.recover(error, failure.diagnosis, now()).map(|event| vec![event]));
    if let Some(events) = events {
        return log.append(events).await.map(|_| None);
    }
    let config = run.server.config();
    let hint = if failure.is_too_long {
        "; a summary cannot mend that, so say less at once, or use a larger model"
    } else if !settings.keyed && configured_url(settings.model.provider, &config.planner) == Some(&settings.base_url) {
        " (a key is sent to the base URL in ax.yaml only with --config ax.yaml)"
    } else {
        ""
    };
    Ok(Some(Outcome::failed(Reason::ModelFailed, format!("{error}{hint}"))))
}

pub(crate) fn how_to_bring_key(settings: &ModelSettings) -> String {
    if let Some(source) = settings.source.as_ref().filter(|source| !source.name.contains('/')) {
        let fix = "apply the Model and its Secret again, or run `ax resume` with the variable that it names set";
        return format!("the key of model/{} for {} is gone; {fix}", source.name, settings.base_url);
    }
    let (provider, url) = (settings.model.provider, &settings.base_url);
    let with_url = if url == provider.default_base_url() {
        String::new()
    } else {
        format!(", and {}={url},", provider.base_url_variable())
    };
    format!("the key for {} is gone; run any ax command with {}{with_url} set", settings.model, key_variables(provider))
}
