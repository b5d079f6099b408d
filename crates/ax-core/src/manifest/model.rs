//! A model, and how to reach it.

use serde::{Deserialize, Serialize};

use super::SecretKeyRef;
use crate::message::is_default;
use crate::model::Provider;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ModelSpec {
    pub provider: Provider,
    /// Empty for the provider's default.
    #[serde(skip_serializing_if = "is_default")]
    pub model: String,
    /// Empty for the provider's own.
    #[serde(skip_serializing_if = "is_default")]
    pub base_url: String,
    #[serde(skip_serializing_if = "is_default")]
    pub secret_key: Option<SecretKeyRef>,
    /// Handed to the provider unchanged.
    #[serde(skip_serializing_if = "is_default")]
    pub parameters: serde_json::Map<String, serde_json::Value>,
    /// Forbids the provider's other models.
    #[serde(skip_serializing_if = "is_default")]
    pub pinned: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub prices: Option<Prices>,
}

impl Default for ModelSpec {
    fn default() -> Self {
        Self {
            provider: Provider::Google,
            model: String::new(),
            base_url: String::new(),
            secret_key: None,
            parameters: serde_json::Map::new(),
            pinned: false,
            prices: None,
        }
    }
}

/// In US dollars for a million tokens.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Prices {
    pub input_per_million: f64,
    pub output_per_million: f64,
}
