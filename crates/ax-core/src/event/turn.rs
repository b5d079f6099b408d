//! What a turn starts with: its agent, that agent's model, and those it may ask.

use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::endpoint::Api;
use crate::message::{Blob, Message, is_default};
use crate::model::ModelName;
use crate::price::Prices;
use crate::quantity::Span;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TurnStart {
    pub agent: Agent,
    pub inputs: Vec<Message>,
    /// Every approval that the turn and its sub-agents ask for is granted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub approve_all: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub idempotency_key: String,
}

/// Who takes a turn.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum Agent {
    /// A model that may call tools, and the agents in `delegates`.
    Planner {
        #[serde(flatten)]
        settings: ModelSettings,
        max_steps: u32,
        /// It is the `coding` agent, which has instructions of its own and no delegates.
        #[serde(default, skip_serializing_if = "is_default")]
        coding: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        delegates: Vec<Delegate>,
    },
    /// AX's built-in agent: one model call, with no tools but the provider's own.
    Gemini {
        #[serde(flatten)]
        settings: ModelSettings,
        #[serde(default, skip_serializing_if = "is_default")]
        tools: Vec<String>,
    },
    /// An agent from the registry, which ax calls.
    Remote {
        id: String,
        #[serde(default, skip_serializing_if = "is_default")]
        config: Blob,
    },
    /// A program that calls ax, and records durable steps.
    Client,
}

impl Agent {
    pub const PLANNER: &str = "__planner";
    pub const CODING: &str = "coding";
    pub const GEMINI: &str = "gemini";
    pub const CLIENT: &str = "__client";

    pub fn id(&self) -> &str {
        match self {
            Self::Planner { coding: true, .. } => Self::CODING,
            Self::Planner { .. } => Self::PLANNER,
            Self::Gemini { .. } => Self::GEMINI,
            Self::Remote { id, .. } => id,
            Self::Client => Self::CLIENT,
        }
    }

    pub fn settings(&self) -> Option<&ModelSettings> {
        match self {
            Self::Planner { settings, .. } | Self::Gemini { settings, .. } => Some(settings),
            Self::Remote { .. } | Self::Client => None,
        }
    }
}

/// Everything that a model call needs, except for the key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ModelSettings {
    pub model: ModelName,
    pub base_url: String,
    /// Which of OpenAI's APIs is used. Without it, the base URL decides.
    #[serde(default, skip_serializing_if = "is_default")]
    pub api: Option<Api>,
    /// Whether the turn began with a key or a Model's headers, and so cannot go on without them.
    pub keyed: bool,
    /// Whether the user named the model, which then holds for later turns too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pinned: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub system_prompt: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub temperature: Option<f64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_tokens: Option<u32>,
    /// The size of the model's context. Without it, what is usual for the provider.
    #[serde(default, skip_serializing_if = "is_default")]
    pub context_tokens: Option<u32>,
    /// The prices from the model catalog. Prices in `source` take precedence.
    #[serde(default, skip_serializing_if = "is_default")]
    pub listed_prices: Option<Box<Prices>>,
    pub timeout: Span,
    #[serde(default, skip_serializing_if = "is_default")]
    pub source: Option<ModelSource>,
}

impl ModelSettings {
    pub fn new(model: ModelName, base_url: String, keyed: bool, timeout: Span) -> Self {
        let (api, pinned, system_prompt, temperature, max_tokens, context_tokens, listed_prices, source) =
            Default::default();
        Self {
            model,
            base_url,
            api,
            keyed,
            pinned,
            system_prompt,
            temperature,
            max_tokens,
            context_tokens,
            listed_prices,
            timeout,
            source,
        }
    }

    pub fn prices(&self) -> Option<&Prices> {
        self.source.as_ref().and_then(|source| source.prices.as_deref()).or(self.listed_prices.as_deref())
    }
}

/// A part of the history that is hidden from the model. "New" means after the model's latest reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Omission {
    Reasoning,
    NewMedia,
    OldMedia,
    NewResults,
    Results,
    EarlierTurns,
}

impl Omission {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Reasoning => "the model's earlier reasoning",
            Self::NewMedia => "the latest attachments",
            Self::OldMedia => "the earlier attachments",
            Self::NewResults => "the latest tool results",
            Self::Results => "all tool results",
            Self::EarlierTurns => "the earlier turns",
        }
    }
}

/// The Model that a turn's settings came from. Its key is looked up for each call.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ModelSource {
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub parameters: serde_json::Map<String, serde_json::Value>,
    /// The owner started the turn.
    #[serde(skip_serializing_if = "is_default")]
    pub by_owner: bool,
    /// The Model has a base URL, or its key may come from the owner's environment.
    #[serde(skip_serializing_if = "is_default")]
    pub names_host: bool,
    /// The Model has a `secretKey`.
    #[serde(skip_serializing_if = "is_default")]
    pub has_secret: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub prices: Option<Box<Prices>>,
    /// A sandbox may call none of the provider's other models.
    #[serde(skip_serializing_if = "is_default")]
    pub pinned: bool,
}

/// A registered agent, as the planner is told of it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delegate {
    pub id: String,
    pub description: String,
}

impl Delegate {
    pub fn tool_name(&self) -> String {
        self.id.replace('-', "_")
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    pub id: String,
    pub question: String,
    #[serde(flatten)]
    pub asker: Asker,
}

/// Who waits for an approval.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "asker", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum Asker {
    /// The tool call with the question's id.
    Tool,
    /// A remote agent, whose last message is the question.
    Agent,
    /// A durable step.
    Step { name: String },
    /// The sub-agent of `call`, which asked at `asked_at`.
    Child { call: String, asked_at: Timestamp },
    /// The gateway, for the request with this digest of its method, URL, headers and body.
    Request { digest: String },
}
