//! What users, models and agents say to each other, in the form that the log stores.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The largest message that ax accepts, in bytes.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// The role of people, and of tool results.
pub const USER: &str = "user";
/// The role of the built-in agents.
pub const MODEL: &str = "model";

/// One piece of content and who it is from. A model's reply is several of these in a row.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Message {
    /// Free text. Models see every role but `user` as their own.
    pub role: String,
    #[serde(flatten)]
    pub content: Content,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signature: Option<Signature>,
    /// An agent's private state: handed back to that agent, and to nobody else.
    #[serde(default, skip_serializing_if = "is_default")]
    pub internal_only: bool,
}

impl Message {
    pub fn new(role: &str, content: Content) -> Self {
        Self { role: role.into(), content, signature: None, internal_only: false }
    }

    pub fn text(role: &str, text: impl Into<String>) -> Self {
        Self::new(role, Content::Text { text: text.into() })
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum Content {
    Text {
        text: String,
    },
    /// A model's reasoning. `redacted` reasoning has no summary, and is all in the message's signature.
    Thought {
        summary: Vec<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        redacted: bool,
    },
    ToolCall(ToolCall),
    ToolResult(ToolResult),
    /// A question that needs a yes or a no or, with `approved`, the answer to the question of the same `id`.
    Confirmation {
        id: String,
        #[serde(default, skip_serializing_if = "is_default")]
        question: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        approved: Option<bool>,
    },
    Media(Media),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// An object; or a string that holds what the model wrote, where that was not a JSON object.
    pub arguments: Value,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ToolResult {
    pub call_id: String,
    pub name: String,
    /// An object. Results made by ax hold one text, under `result` or, for a failure, under `error`.
    pub response: Value,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Media {
    pub kind: MediaKind,
    /// Empty where the sender did not say.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mime_type: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<Blob>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uri: Option<String>,
    /// `low`, `medium`, `high` or `ultra_high`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resolution: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub channels: i32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub sample_rate: i32,
}

impl Media {
    pub fn inline(mime_type: &str, data: Vec<u8>) -> Self {
        let kind = match mime_type.split('/').next() {
            Some("image") => MediaKind::Image,
            Some("audio") => MediaKind::Audio,
            Some("video") => MediaKind::Video,
            _ => MediaKind::Document,
        };
        let (uri, resolution, channels, sample_rate) = Default::default();
        Self { kind, mime_type: mime_type.into(), data: Some(Blob(data)), uri, resolution, channels, sample_rate }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MediaKind {
    Image,
    Audio,
    Document,
    Video,
}

/// Opaque proof that `issuer` produced a piece of content. It goes back, unchanged, to that issuer alone.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    /// A provider's name, or `agent` for the bytes that a remote agent sent, in base64.
    pub issuer: String,
    pub data: String,
    /// A digest of what the signature depends on, such as the server or the conversation before it. A request in
    /// which that has changed leaves the signature out. Empty if it depends on nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scope: String,
}

impl Signature {
    pub fn new(issuer: &str, data: impl Into<String>) -> Self {
        Self { issuer: issuer.into(), data: data.into(), scope: String::new() }
    }
}

/// Bytes, which JSON holds as base64.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Blob(pub Vec<u8>);

impl fmt::Display for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        base64::display::Base64Display::new(&self.0, &STANDARD).fmt(f)
    }
}

impl std::str::FromStr for Blob {
    type Err = base64::DecodeError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        STANDARD.decode(text).map(Self)
    }
}

crate::id::serde_as_text!(Blob);

/// For `skip_serializing_if`: stored and printed JSON leaves defaults out.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
