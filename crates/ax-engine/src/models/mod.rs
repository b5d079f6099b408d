//! Chooses models and agents, and finds their keys. A model is named as `PROVIDER/NAME`, or by the name of a Model.

mod agents;
mod task;

use std::sync::Arc;

use ax_config::Planner;
use ax_core::endpoint::{Access, ExtraHeader};
use ax_core::event::ModelSettings;
use ax_core::id::Atespace;
use ax_core::manifest::{Body, ModelSpec};
use ax_core::model::ModelName;
use ax_core::resource::{Kind, Name};

pub use self::agents::Choice;
pub(crate) use self::agents::choose;
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::keys::{Credentials, Keys};
use crate::resources::Resources;
use crate::settings::Settings;

/// The names that make a Model its atespace's default. The second is given to a lone manifest that has no name.
const DEFAULTS: [&str; 2] = ["default", "default-model"];

pub struct Models {
    pub(crate) resources: Arc<Resources>,
    pub(crate) keys: Arc<Keys>,
    pub(crate) settings: Arc<Settings>,
}

/// Everything that a call to a model needs.
pub(crate) struct Resolved {
    pub model: ModelName,
    pub base_url: String,
    /// The key and headers, which are empty if none are needed. The error says which key is missing, and how to supply
    /// it.
    pub access: Result<Access, String>,
    /// Has the parameters, the prices and `pinned`. For `PROVIDER/NAME` they are the defaults.
    pub spec: ModelSpec,
    /// Whether the model uses something reserved for the owner: its own base URL, or a key from a variable that it
    /// names.
    pub names_host: bool,
}

impl Models {
    /// Resolves a model reference. `asker` wrote the run, and `preferred` is what its client sent. Fails with
    /// `NotFound` if the Model is missing.
    pub(crate) async fn resolve(
        &self,
        atespace: &Atespace,
        reference: &str,
        asker: Caller,
        preferred: Option<Arc<Credentials>>,
    ) -> Result<Resolved> {
        let mut ways = self.ways(atespace, reference, asker, preferred).await?;
        Ok(ways.swap_remove(ways.iter().position(|way| way.access.is_ok()).unwrap_or(0)))
    }

    /// The key and the headers for a turn's model, or `None` if they are missing. They go to no other URL than the one
    /// that the turn began with.
    pub(crate) async fn access_for(
        &self,
        atespace: &Atespace,
        settings: &ModelSettings,
        preferred: Option<Arc<Credentials>>,
    ) -> Result<Option<Access>> {
        if !settings.keyed {
            return Ok(Some(Access::default()));
        }
        let Some(source) = &settings.source else {
            let key = self.keys.find(settings, preferred, &self.settings.config().planner);
            return Ok(key.map(|key| Access::with_key(Some(key))));
        };
        let ways = match self.ways(atespace, &source.name, Caller::owner_if(source.by_owner), preferred).await {
            Err(Error::NotFound(_) | Error::Denied(_)) => return Ok(None),
            ways => ways?,
        };
        let found = ways.into_iter().filter(|way| way.base_url == settings.base_url).filter_map(|way| way.access.ok());
        Ok(found.filter(|access| !access.is_empty()).min_by_key(|access| access.key.is_none()))
    }

    /// The Model for a conversation that names none: the one called `default`, or else the only one.
    pub(crate) async fn default_model(&self, atespace: &Atespace, asker: Caller) -> Result<Option<String>> {
        let mut models = self.resources.all(asker, Kind::Model, Some(atespace)).await?;
        // The owner's conversations ignore other users' Models, which could send them to any URL.
        models.retain(|model| model.by_owner || asker != Caller::Owner);
        let names: Vec<_> = models.into_iter().map(|model| model.manifest.metadata.name).collect();
        let named = DEFAULTS.into_iter().find(|name| names.iter().any(|known| known == name));
        Ok(named.map(Into::into).or_else(|| <[String; 1]>::try_from(names).ok().map(|[only]| only)))
    }

    /// Resolves `reference` in each environment that `asker` may use. The result is never empty.
    async fn ways(
        &self,
        atespace: &Atespace,
        reference: &str,
        asker: Caller,
        preferred: Option<Arc<Credentials>>,
    ) -> Result<Vec<Resolved>> {
        let environments = match asker {
            Caller::Owner => self.keys.all(preferred),
            _ => vec![self.keys.own.clone()],
        };
        let config = self.settings.config();
        if reference.contains('/') {
            let ModelName { provider, name } = reference.parse()?;
            let spec = ModelSpec { provider, model: name, ..ModelSpec::default() };
            return Ok(environments.iter().map(|environment| reach(&spec, environment, &config.planner)).collect());
        }
        let name = Name { atespace: atespace.clone(), kind: Kind::Model, name: reference.into() };
        let stored = self.resources.get(asker, &name).await.map_err(|error| match error {
            Error::NotFound(why) => Error::NotFound(format!("{why}; apply it, or write PROVIDER/NAME")),
            other => other,
        })?;
        let Body::Model(spec) = &stored.manifest.body else { return Err(Error::not_found(&name)) };
        let secret = match &spec.secret_key {
            Some(key) => Some((&key.key, self.resources.secret(atespace, key).await)),
            None => None,
        };
        let headers = match self.headers(atespace, spec).await {
            Err(Error::NotFound(why) | Error::Conflict(why)) => Err(format!("{name}: {why}")),
            headers => Ok(headers?),
        };
        let way = |environment: &Arc<Credentials>| {
            let mut way = reach(spec, environment, &Planner::default());
            let key = match &secret {
                None => way.access.map(|access| access.key),
                Some((_, Ok(key))) => Ok(Some(key.clone())),
                Some((variable, Err(Error::NotFound(why)))) if stored.by_owner && asker == Caller::Owner => {
                    way.names_host = true;
                    environment
                        .variable(variable)
                        .map(Some)
                        .ok_or(format!("{name}: {why}; apply it, or set {variable}"))
                }
                Some((_, Err(why))) => Err(format!("{name}: {why}")),
            };
            way.access = key.and_then(|key| Ok(Access { key, headers: headers.clone()? }));
            way
        };
        Ok(environments.iter().map(way).collect())
    }

    async fn headers(&self, atespace: &Atespace, spec: &ModelSpec) -> Result<Vec<ExtraHeader>> {
        let mut headers = Vec::new();
        for header in &spec.headers {
            let secret = match &header.secret_key_ref {
                Some(key) => Some(self.resources.secret(atespace, key).await?),
                None => None,
            };
            let text = [header.value.as_str(), &header.prefix].concat();
            headers.push(ExtraHeader { name: header.name.clone(), text, secret });
        }
        Ok(headers)
    }
}

/// Resolves a model in one environment, using the provider's standard variables.
fn reach(spec: &ModelSpec, environment: &Credentials, planner: &Planner) -> Resolved {
    let provider = spec.provider;
    let name = if spec.model.is_empty() { provider.default_model() } else { &spec.model };
    let model = ModelName { provider, name: name.into() };
    let base_url = if spec.base_url.is_empty() { environment.base_url(provider, planner) } else { &spec.base_url };
    let access = match environment.key(provider, base_url, planner) {
        None if base_url == provider.default_base_url() => {
            Err(format!("there is no key for {model}: set {}", provider.key_variables().join(" or ")))
        }
        key => Ok(Access::with_key(key)),
    };
    Resolved { model, base_url: base_url.into(), access, spec: spec.clone(), names_host: !spec.base_url.is_empty() }
}

/// Returns the message that tells the user how to supply a model's missing key.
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
    format!(
        "the key for {} is gone; run any ax command with {}{with_url} set",
        settings.model,
        agents::key_variables(provider)
    )
}
