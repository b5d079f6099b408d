//! A model, and how to reach it.

use serde::{Deserialize, Serialize};

use super::SecretKeyRef;
use crate::endpoint::Api;
use crate::message::is_default;
use crate::model::Provider;
use crate::price::GivenPrices;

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
    pub api: Option<Api>,
    #[serde(skip_serializing_if = "is_default")]
    pub secret_key: Option<SecretKeyRef>,
    #[serde(skip_serializing_if = "is_default")]
    pub headers: Vec<ModelHeader>,
    /// Merged into a conversation's requests.
    #[serde(skip_serializing_if = "is_default")]
    pub parameters: serde_json::Map<String, serde_json::Value>,
    /// Forbids the provider's other models.
    #[serde(skip_serializing_if = "is_default")]
    pub pinned: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub prices: Option<Box<GivenPrices>>,
}

impl Default for ModelSpec {
    fn default() -> Self {
        Self {
            provider: Provider::Google,
            model: String::new(),
            base_url: String::new(),
            api: None,
            secret_key: None,
            headers: Vec::new(),
            parameters: serde_json::Map::new(),
            pinned: false,
            prices: None,
        }
    }
}

/// Added to every call. A valid one has either `value`, or `secret_key_ref` with any `prefix`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ModelHeader {
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub value: String,
    #[serde(skip_serializing_if = "is_default")]
    pub prefix: String,
    #[serde(skip_serializing_if = "is_default")]
    pub secret_key_ref: Option<SecretKeyRef>,
}
