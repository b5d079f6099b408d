//! The credentials that ax gives to an agent or a tool server, and masks in everything that it sends back.

use std::collections::HashMap;

use ax_config::{Access, Scheme};
use ax_core::model::Key;
use serde_json::Value;

use crate::model::redact;

/// Secret values, by the name of the environment variable that held them.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Secrets(pub HashMap<String, Key>);

impl Secrets {
    pub(crate) fn value(&self, variable: &str) -> &str {
        self.0.get(variable).map_or("", |key| key.expose().trim())
    }

    /// Returns the headers that `access` asks for. An API key is left out, because only the agent's card names its
    /// header.
    pub(crate) fn headers(&self, access: &Access) -> Vec<(String, String)> {
        let bearer = access.auth.iter().filter(|(scheme, _)| *scheme == Scheme::Bearer);
        let bearer = bearer.map(|(_, variable)| ("authorization".into(), format!("Bearer {}", self.value(variable))));
        let secret = access.env.iter().map(|(name, variable)| (name.clone(), self.value(variable).into()));
        access.literal.iter().cloned().chain(bearer).chain(secret).collect()
    }

    /// Returns the values to mask. A value as short as `1` or `true` is a setting, and masking it would garble
    /// everything.
    fn hidden(&self) -> impl Iterator<Item = &str> {
        let values = self.0.values().map(|key| key.expose().trim());
        values.map(|value| value.strip_prefix("Bearer ").unwrap_or(value)).filter(|value| value.len() > 5)
    }

    pub fn redact(&self, text: &str) -> String {
        self.hidden().fold(text.into(), |text, secret| redact::text(&text, secret))
    }

    pub(crate) fn redact_json(&self, value: Value) -> Value {
        self.hidden().fold(value, redact::json)
    }

    /// Masks secrets in `bytes` if they are UTF-8. Binary data is left alone, because masking could corrupt it.
    pub(crate) fn redact_bytes(&self, bytes: Vec<u8>) -> Vec<u8> {
        String::from_utf8(bytes).map_or_else(|error| error.into_bytes(), |text| self.redact(&text).into())
    }
}
