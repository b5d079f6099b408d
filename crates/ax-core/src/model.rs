//! Which model is called, where, and with which key.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::id::{ParseError, serde_as_text};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    Google,
    Anthropic,
    OpenAi,
}

impl Provider {
    /// In the order in which they are tried when no model is named.
    pub const ALL: [Self; 3] = [Self::Google, Self::Anthropic, Self::OpenAi];

    pub fn name(self) -> &'static str {
        match self {
            Self::Google => "google",
            Self::Anthropic => "anthropic",
            Self::OpenAi => "openai",
        }
    }

    /// The variables that may hold a key. The first that is set wins.
    pub fn key_variables(self) -> &'static [&'static str] {
        match self {
            Self::Google => &["GOOGLE_API_KEY", "GEMINI_API_KEY"],
            Self::Anthropic => &["ANTHROPIC_API_KEY"],
            Self::OpenAi => &["OPENAI_API_KEY"],
        }
    }

    pub fn base_url_variable(self) -> &'static str {
        match self {
            Self::Google => "GOOGLE_GEMINI_BASE_URL",
            Self::Anthropic => "ANTHROPIC_BASE_URL",
            Self::OpenAi => "OPENAI_BASE_URL",
        }
    }

    /// The provider's own URL, in the form that its SDK takes as a base URL.
    pub fn default_base_url(self) -> &'static str {
        match self {
            Self::Google => "https://generativelanguage.googleapis.com",
            Self::Anthropic => "https://api.anthropic.com",
            Self::OpenAi => "https://api.openai.com/v1",
        }
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name().fmt(f)
    }
}

impl FromStr for Provider {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::ALL
            .into_iter()
            .find(|provider| provider.name() == text)
            .ok_or_else(|| ParseError(format!("unknown provider {text:?}: use google, anthropic or openai")))
    }
}

/// `PROVIDER/NAME`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ModelName {
    pub provider: Provider,
    pub name: String,
}

impl fmt::Display for ModelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.provider, self.name)
    }
}

impl FromStr for ModelName {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.split_once('/') {
            Some((provider, name)) if !name.is_empty() => Ok(Self { provider: provider.parse()?, name: name.into() }),
            _ => Err(ParseError(format!("model {text:?} is not PROVIDER/NAME, such as google/gemini-3.5-flash"))),
        }
    }
}

serde_as_text!(ModelName);

/// A secret. It cannot be serialised or printed by accident.
#[derive(Clone, PartialEq, Eq)]
pub struct Key(String);

impl Key {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(…)")
    }
}

/// Tokens that a model counted. Cached input is part of the prompt, and reasoning is part of the completion.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.prompt_tokens = self.prompt_tokens.saturating_add(other.prompt_tokens);
        self.completion_tokens = self.completion_tokens.saturating_add(other.completion_tokens);
    }
}
