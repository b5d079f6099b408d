//! One call of a built-in agent's model.

use std::sync::Arc;

use ax_agents::model::{Delta, Request};
use ax_agents::planner;
use ax_api::v1::delta;
use ax_core::event::{Agent, Event, ModelSettings, Outcome, Reason};
use ax_core::id::Seq;

use crate::agents::key_variables;
use crate::error::Result;
use crate::keys::configured_url;
use crate::resources::models;
use crate::run::{Run, now};

pub(super) async fn call(run: &Arc<Run>, turn: Seq) -> Result<Option<Outcome>> {
    let Some(log) = run.lock_turn(turn).await? else { return Ok(None) };
    let Some(agent) = log.conversation.open_turn().map(|turn| turn.agent.clone()) else { return Ok(None) };
    let (settings, default_prompt, tools, builtin_tools) = match &agent {
        Agent::Planner { settings, delegates, .. } => {
            (settings, planner::SYSTEM_PROMPT, planner::tools(delegates), &[][..])
        }
        Agent::Gemini { settings, tools } => (settings, "", Vec::new(), tools.as_slice()),
        Agent::Remote { .. } | Agent::Client => return Ok(None),
    };
    let config = run.server.config();
    let find_key = || models::key_for(run.server, &run.name.atespace, settings, run.credentials.lock().clone());
    let key = find_key().await?.filter(|_| settings.keyed);
    if settings.keyed && key.is_none() {
        log.append(vec![Event::waiting(Reason::CredentialMissing, how_to_bring_key(settings))]).await?;
        // A client may have brought it before that event could be seen.
        if find_key().await?.is_some() {
            run.decide(|state| state.resume()).await?;
        }
        return Ok(None);
    }
    let messages = log.conversation.history.seen_by(agent.id());
    log.append(vec![Event::ModelCalled]).await?;

    let parameters = settings.source.as_ref().map(|source| source.parameters.clone()).unwrap_or_default();
    let request = Request {
        model: &settings.model,
        base_url: &settings.base_url,
        key: key.as_ref(),
        system: settings.system_prompt.as_deref().unwrap_or(default_prompt),
        messages: &messages,
        tools: &tools,
        builtin_tools,
        temperature: settings.temperature,
        max_tokens: settings.max_tokens,
        parameters: &parameters,
        timeout: settings.timeout.duration(),
    };
    let show = |delta: Delta<'_>| match delta {
        Delta::Text(text) => run.show(delta::Kind::Text, text.as_bytes()),
        Delta::Thought(text) => run.show(delta::Kind::Thought, text.as_bytes()),
    };
    let result = run.server.models.call(request, show).await;

    let Some(log) = run.lock_turn(turn).await? else { return Ok(None) };
    let event = match result {
        Ok(reply) => log.conversation.model_replied(reply.messages, reply.usage, reply.truncated),
        Err(failure) => {
            match log.conversation.retry(&failure.message, failure.retry_after, now()).filter(|_| failure.retryable) {
                Some(retry) => retry,
                None => {
                    let withheld = !settings.keyed
                        && configured_url(settings.model.provider, &config.planner) == Some(&settings.base_url);
                    let hint = if withheld {
                        " (a key is sent to the base URL in ax.yaml only with --config ax.yaml)"
                    } else {
                        ""
                    };
                    return Ok(Some(Outcome::failed(Reason::ModelFailed, format!("{}{hint}", failure.message))));
                }
            }
        }
    };
    log.append(vec![event]).await?;
    Ok(None)
}

fn how_to_bring_key(settings: &ModelSettings) -> String {
    if let Some(source) = &settings.source {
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
