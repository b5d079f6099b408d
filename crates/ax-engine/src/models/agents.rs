//! Chooses who takes a turn, and with which model, from the request, the conversation, ax.yaml and the keys at hand.

use std::sync::Arc;
use std::time::Duration;

use ax_config::{Config, Planner};
use ax_core::endpoint;
use ax_core::event::{Agent, Delegate, ModelSettings, ModelSource};
use ax_core::id::Atespace;
use ax_core::message::Blob;
use ax_core::model::{ModelName, Provider};
use serde::Deserialize;

use super::Models;
use crate::caller::Caller;
use crate::clock::now;
use crate::error::{Error, Result};
use crate::keys::Credentials;

const MAX_STEPS: u32 = 50;
const MAX_CODING_STEPS: u32 = 200;
/// The default for how long a model may send nothing.
const SILENCE: Duration = Duration::from_secs(300);

/// What a request says. Empty fields leave the choice to the conversation or to ax.yaml.
#[derive(Debug, Clone, Default)]
pub struct Choice {
    pub agent: String,
    pub config: Vec<u8>,
    pub model: String,
}

/// The `agent_config` of AX's `gemini` agent.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct GeminiConfig {
    model: String,
    system_prompt: String,
    max_tokens: u32,
    temperature: Option<f64>,
    /// In nanoseconds.
    timeout: u64,
    tools: Option<Vec<String>>,
}

impl Models {
    /// Like [`choose`], where the planner's model may also be one of the atespace's Models.
    pub(crate) async fn choose_agent(
        &self,
        atespace: &Atespace,
        caller: Caller,
        choice: &Choice,
        previous: Option<&Agent>,
        credentials: &Arc<Credentials>,
    ) -> Result<Agent> {
        let config = self.settings.reload_config()?;
        let pinned = previous.and_then(Agent::settings).filter(|last| last.pinned);
        let id = agent_id(choice, previous);
        let coding = is_coding(id, &config);
        let name = match (choice.model.as_str(), pinned) {
            _ if !(coding || id == Agent::PLANNER) || !choice.config.is_empty() => None,
            ("", Some(last)) => last.source.as_ref().map(|source| source.name.clone()),
            ("", None) if config.planner.provider.is_none() => self.default_model(atespace, caller).await?,
            (name, _) => Some(name.to_owned()).filter(|name| !name.is_empty() && !name.contains('/')),
        };
        let Some(name) = name else { return choose(choice, previous, &config, credentials) };
        let resolved = self.resolve(atespace, &name, caller, Some(credentials.clone())).await?;
        check_no_secret(resolved.model.provider, &resolved.base_url)?;
        let by_owner = caller == Caller::Owner;
        let listed = config.models.facts(&resolved.model, now()).prices;
        let source = ModelSource {
            name,
            parameters: resolved.spec.parameters,
            by_owner,
            names_host: resolved.names_host,
            has_secret: resolved.spec.secret_key.is_some(),
            prices: resolved.spec.prices.and_then(|given| given.complete(listed.as_ref())).map(Box::new),
            pinned: false,
        };
        let keyed = !resolved.access.map_err(Error::Conflict)?.is_empty();
        let timeout = config.planner.timeout.unwrap_or(SILENCE).into();
        let settings = ModelSettings {
            api: resolved.spec.api,
            pinned: pinned.is_some() || !choice.model.is_empty(),
            system_prompt: config.planner.system_prompt.clone(),
            source: Some(source),
            ..ModelSettings::new(resolved.model, resolved.base_url, keyed, timeout)
        };
        with_facts(planner_with(coding, settings, &config), &config)
    }
}

/// Adds what the table of models knows, and refuses a temperature that the model would refuse in every call.
fn with_facts(mut agent: Agent, config: &Config) -> Result<Agent> {
    let (Agent::Planner { settings, .. } | Agent::Gemini { settings, .. }) = &mut agent else { return Ok(agent) };
    let facts = config.models.facts(&settings.model, now());
    settings.context_tokens = config.planner.context_tokens.or(facts.context_tokens);
    settings.listed_prices = facts.prices.map(Box::new);
    let in_parameters = settings.source.as_ref().and_then(|source| {
        let holder = source.parameters.get("generationConfig").and_then(|config| config.as_object());
        holder.unwrap_or(&source.parameters).get("temperature")?.as_f64()
    });
    // Every provider's default is 1, which these models still take.
    let differs = |temperature: f64| (temperature - 1.0).abs() > f64::EPSILON;
    if facts.takes_temperature == Some(false) && in_parameters.or(settings.temperature).is_some_and(differs) {
        return Err(Error::Invalid(format!(
            "{} takes no temperature; remove it from ax.yaml, the Model's parameters or the agent's config, or choose \
             another model",
            settings.model
        )));
    }
    Ok(agent)
}

fn agent_id<'a>(choice: &'a Choice, previous: Option<&'a Agent>) -> &'a str {
    match (choice.agent.as_str(), previous) {
        ("", None | Some(Agent::Client)) => Agent::PLANNER,
        ("", Some(previous)) => previous.id(),
        (id, _) => id,
    }
}

pub(crate) fn choose(
    choice: &Choice,
    previous: Option<&Agent>,
    config: &Config,
    credentials: &Credentials,
) -> Result<Agent> {
    with_facts(pick(choice, previous, config, credentials)?, config)
}

fn pick(choice: &Choice, previous: Option<&Agent>, config: &Config, credentials: &Credentials) -> Result<Agent> {
    let id = agent_id(choice, previous);
    let named: Option<ModelName> = (!choice.model.is_empty()).then(|| choice.model.parse()).transpose()?;
    let last = previous.and_then(Agent::settings);
    let pinned = named.clone().or_else(|| last.filter(|last| last.pinned).map(|last| last.model.clone()));
    let coding = is_coding(id, config);
    match id {
        _ if (coding || id == Agent::PLANNER) && !choice.config.is_empty() => {
            Err(Error::Invalid("the planner takes no agent config; it reads ax.yaml".into()))
        }
        _ if coding || id == Agent::PLANNER => planner(coding, pinned, last, config, credentials),
        Agent::GEMINI => match previous {
            Some(Agent::Gemini { settings: last, tools }) if choice.agent.is_empty() && choice.config.is_empty() => {
                let model = named.unwrap_or_else(|| last.model.clone());
                let ModelSettings { model, base_url, keyed, .. } = settings(model, &config.planner, credentials)?;
                let settings = ModelSettings { model, base_url, keyed, ..last.clone() };
                Ok(Agent::Gemini { settings, tools: tools.clone() })
            }
            _ => gemini(named, &choice.config, &config.planner, credentials),
        },
        _ if named.is_some() => Err(Error::Invalid(format!("agent {id:?} chooses its own model; leave the model out"))),
        _ if let Some(agent) = config.agents.iter().find(|agent| agent.id == id) => {
            let secrets = credentials.secrets(&Vec::from_iter(agent.access.variables()));
            secrets.map_err(|why| Error::Conflict(format!("agent {id:?} {why}")))?;
            let config = match previous {
                Some(Agent::Remote { config, .. }) if choice.agent.is_empty() && choice.config.is_empty() => {
                    config.clone()
                }
                _ => Blob(choice.config.clone()),
            };
            Ok(Agent::Remote { id: id.into(), config })
        }
        _ => {
            let known: Vec<&str> = config
                .agents
                .iter()
                .map(|agent| agent.id.as_str())
                .chain([Agent::CODING, Agent::GEMINI, Agent::PLANNER])
                .collect();
            let known = known.join(", ");
            Err(Error::NotFound(format!(
                "no agent found with id {id:?}; there are {known}, and registry.remote_agents in ax.yaml adds more"
            )))
        }
    }
}

fn planner(
    coding: bool,
    pinned: Option<ModelName>,
    last: Option<&ModelSettings>,
    config: &Config,
    credentials: &Credentials,
) -> Result<Agent> {
    let planner = &config.planner;
    let default = || {
        let same_as_last =
            || credentials.providers().find(|provider| Some(*provider) == last.map(|last| last.model.provider));
        let provider = planner.provider.or_else(same_as_last).or_else(|| credentials.providers().next())?;
        Some(ModelName { provider, name: planner.model.clone().unwrap_or_else(|| provider.default_model().into()) })
    };
    let model = pinned.clone().or_else(default).ok_or_else(|| {
        Error::Conflict(
            "no model credentials are configured: set GEMINI_API_KEY, ANTHROPIC_API_KEY or OPENAI_API_KEY, \
             or OPENAI_BASE_URL for a local model server"
                .into(),
        )
    })?;
    let mut settings = settings(model, planner, credentials)?;
    (settings.pinned, settings.system_prompt) = (pinned.is_some(), planner.system_prompt.clone());
    if planner.provider == Some(settings.model.provider) {
        (settings.temperature, settings.max_tokens) = (planner.temperature, planner.max_tokens);
        settings.timeout = planner.timeout.unwrap_or(SILENCE).into();
    }
    Ok(planner_with(coding, settings, config))
}

fn planner_with(coding: bool, mut settings: ModelSettings, config: &Config) -> Agent {
    let delegates = config.agents.iter().filter(|_| !coding).map(|agent| {
        let name = if agent.name.is_empty() { &agent.id } else { &agent.name };
        Delegate { id: agent.id.clone(), description: format!("{name}, {}", agent.description) }
    });
    settings.system_prompt.take_if(|_| coding);
    let max_steps = config.planner.max_steps.unwrap_or(if coding { MAX_CODING_STEPS } else { MAX_STEPS });
    Agent::Planner { settings, max_steps, coding, delegates: delegates.collect() }
}

/// Whether `id` is the built-in coding agent. An ax.yaml written for AX may have its own agent of that name.
fn is_coding(id: &str, config: &Config) -> bool {
    id == Agent::CODING && config.agents.iter().all(|agent| agent.id != id)
}

fn gemini(named: Option<ModelName>, config: &[u8], planner: &Planner, credentials: &Credentials) -> Result<Agent> {
    let config: GeminiConfig = match config {
        [] => GeminiConfig::default(),
        json => serde_json::from_slice(json)
            .map_err(|error| Error::Invalid(format!("the gemini agent's config is not valid: {error}")))?,
    };
    let name = if config.model.is_empty() { Provider::Google.default_model().into() } else { config.model };
    let mut settings = settings(named.unwrap_or(ModelName { provider: Provider::Google, name }), planner, credentials)?;
    settings.system_prompt = Some(config.system_prompt).filter(|prompt| !prompt.is_empty());
    (settings.temperature, settings.max_tokens) =
        (config.temperature, Some(config.max_tokens).filter(|tokens| *tokens > 0));
    if config.timeout > 0 {
        settings.timeout = Duration::from_nanos(config.timeout).into();
    }
    Ok(Agent::Gemini { settings, tools: config.tools.unwrap_or_default() })
}

/// Refuses a base URL that holds a secret, because the URL is written to the log.
pub(crate) fn check_no_secret(provider: Provider, base_url: &str) -> Result<()> {
    if endpoint::holds_secret(base_url) {
        return Err(Error::Invalid(format!(
            "the base URL of {provider} holds a password or a key; pass a key in its own variable or in a Secret"
        )));
    }
    Ok(())
}

fn settings(model: ModelName, planner: &Planner, credentials: &Credentials) -> Result<ModelSettings> {
    let provider = model.provider;
    let base_url = credentials.base_url(provider, planner).to_owned();
    check_no_secret(provider, &base_url)?;
    let keyed = credentials.key(provider, &base_url, planner).is_some();
    if !keyed && base_url == provider.default_base_url() {
        let name = if provider == Provider::Google { "Gemini" } else { provider.name() };
        return Err(Error::Conflict(format!(
            "no {name} credentials configured for {model}: set {}",
            key_variables(provider)
        )));
    }
    let api = planner.api.filter(|_| provider == Provider::OpenAi);
    Ok(ModelSettings { api, ..ModelSettings::new(model, base_url, keyed, SILENCE.into()) })
}

pub(crate) fn key_variables(provider: Provider) -> String {
    provider.key_variables().join(" or ")
}
