//! Model keys. They are kept only in the server's memory, and each is sent only to the URL that it came with.

use std::collections::HashMap;
use std::sync::Arc;

use ax_agents::secrets::Secrets;
use ax_config::Planner;
use ax_core::event::ModelSettings;
use ax_core::model::{Key, Provider};
use parking_lot::Mutex;

/// How many different environments of the owner's are remembered.
const REMEMBERED: usize = 16;
pub(crate) const NOT_NAMED: &str = "which an ax.yaml that was only found does not get; name it with --config";

/// What one environment says about the providers.
#[derive(Debug, PartialEq)]
pub struct Credentials {
    keys: HashMap<Provider, Key>,
    base_urls: HashMap<Provider, String>,
    /// Every variable that is set, since Models and ax.yaml can name any of them.
    variables: HashMap<String, Key>,
    config_confirmed: bool,
}

impl Credentials {
    fn new(variables: impl IntoIterator<Item = (String, String)>, config_confirmed: bool) -> Self {
        let set = variables.into_iter().filter(|(_, value)| !value.is_empty());
        let variables: HashMap<_, _> = set.map(|(name, value)| (name, Key::new(value))).collect();
        let set = |name: &str| variables.get(name).map(|value| value.expose().to_owned());
        let key = |provider: Provider| {
            Some((provider, Key::new(provider.key_variables().iter().find_map(|name| set(name))?)))
        };
        let base_url = |provider: Provider| Some((provider, set(provider.base_url_variable())?));
        Self {
            keys: Provider::ALL.into_iter().filter_map(key).collect(),
            base_urls: Provider::ALL.into_iter().filter_map(base_url).collect(),
            variables,
            config_confirmed,
        }
    }

    /// The variables as the client sent them, and whether it had named the server's ax.yaml.
    pub fn as_sent(&self) -> (HashMap<String, String>, bool) {
        let variables = self.variables.iter().map(|(name, value)| (name.clone(), value.expose().to_owned()));
        (variables.collect(), self.config_confirmed)
    }

    pub(crate) fn variable(&self, name: &str) -> Option<Key> {
        self.variables.get(name).cloned()
    }

    /// Returns the values of variables that ax.yaml names. The error is a sentence without its subject, which the
    /// caller adds.
    pub(crate) fn secrets(&self, names: &[&str]) -> Result<Secrets, String> {
        let value = |name: &&str| match self.variables.get(*name) {
            _ if !self.config_confirmed => Err(format!("needs the variable {name}, {NOT_NAMED}")),
            Some(value) => Ok(((*name).to_owned(), value.clone())),
            None => Err(format!("needs the variable {name}, which is not set")),
        };
        names.iter().map(value).collect::<Result<_, _>>().map(Secrets)
    }

    /// The providers that have a key, and then those that have only a base URL.
    pub(crate) fn providers(&self) -> impl Iterator<Item = Provider> {
        let keyed = Provider::ALL.into_iter().filter(|provider| self.keys.contains_key(provider));
        keyed.chain(Provider::ALL.into_iter().filter(|provider| self.base_urls.contains_key(provider)))
    }

    pub(crate) fn base_url<'a>(&'a self, provider: Provider, planner: &'a Planner) -> &'a str {
        configured_url(provider, planner).unwrap_or_else(|| self.own_url(provider))
    }

    fn own_url(&self, provider: Provider) -> &str {
        self.base_urls.get(&provider).map_or(provider.default_base_url(), String::as_str)
    }

    /// Returns the key to send to `base_url`. The URL in ax.yaml gets a key only if the user named that file.
    pub fn key(&self, provider: Provider, base_url: &str, planner: &Planner) -> Option<Key> {
        let confirmed = self.config_confirmed && configured_url(provider, planner) == Some(base_url);
        self.keys.get(&provider).filter(|_| confirmed || base_url == self.own_url(provider)).cloned()
    }
}

pub(crate) fn configured_url(provider: Provider, planner: &Planner) -> Option<&str> {
    planner.base_url.as_deref().filter(|_| planner.provider == Some(provider))
}

pub struct Keys {
    /// The credentials in the server's own environment.
    pub own: Arc<Credentials>,
    /// The credentials that the owner's clients have sent, latest first.
    brought: Mutex<Vec<Arc<Credentials>>>,
}

impl Keys {
    pub(crate) fn from_environment(config_confirmed: bool) -> Self {
        let variables =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        Self { own: Arc::new(Credentials::new(variables, config_confirmed)), brought: Mutex::default() }
    }

    /// Keeps what a client of the owner's has sent, and also returns whether that is new.
    pub(crate) fn remember(
        &self,
        variables: HashMap<String, String>,
        config_confirmed: bool,
    ) -> (Arc<Credentials>, bool) {
        let credentials = Arc::new(Credentials::new(variables, config_confirmed));
        let mut brought = self.brought.lock();
        let before = brought.len();
        brought.retain(|known| *known != credentials);
        let new = brought.len() == before && (!credentials.variables.is_empty() || credentials.config_confirmed);
        brought.insert(0, credentials.clone());
        brought.truncate(REMEMBERED);
        (credentials, new)
    }

    /// As [`Credentials::secrets`], from the client that started the turn or else from any other.
    pub(crate) fn secrets(&self, names: &[&str], preferred: Option<Arc<Credentials>>) -> Result<Secrets, String> {
        let first = preferred.as_ref().unwrap_or(&self.own).secrets(names);
        let others = self.all(None).into_iter();
        first.or_else(|why| others.map(|other| other.secrets(names)).find(Result::is_ok).unwrap_or(Err(why)))
    }

    /// The key for a turn's model: that of the client which started it, or else any that is meant for the same URL.
    pub fn find(
        &self,
        settings: &ModelSettings,
        preferred: Option<Arc<Credentials>>,
        planner: &Planner,
    ) -> Option<Key> {
        self.all(preferred)
            .iter()
            .find_map(|credentials| credentials.key(settings.model.provider, &settings.base_url, planner))
    }

    /// The owner's environments, in the order in which they are tried.
    pub fn all(&self, preferred: Option<Arc<Credentials>>) -> Vec<Arc<Credentials>> {
        preferred.into_iter().chain(self.brought.lock().clone()).chain([self.own.clone()]).collect()
    }

    /// Whether the owner has named the server's ax.yaml, to the server or in any client.
    pub(crate) fn config_is_confirmed(&self, preferred: Option<Arc<Credentials>>) -> bool {
        self.all(preferred).iter().any(|known| known.config_confirmed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_goes_to_a_configured_url_only_once_the_file_is_confirmed() {
        let planner =
            Planner { provider: Some(Provider::OpenAi), base_url: Some("http://theirs".into()), ..Planner::default() };
        let key_for = |url, confirmed| {
            let credentials = Credentials::new([("OPENAI_API_KEY".into(), "k".into())], confirmed);
            credentials.key(Provider::OpenAi, url, &planner).is_some()
        };
        assert!(key_for("https://api.openai.com/v1", false) && key_for("http://theirs", true));
        assert!(!key_for("http://theirs", false) && !key_for("http://elsewhere", true));
    }
}
