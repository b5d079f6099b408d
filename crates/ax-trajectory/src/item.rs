//! One message, in the form that all providers' formats are read into.

use std::hash::{DefaultHasher, Hash, Hasher};

use ax_core::message::ToolCall;
use serde_json::{Value, json};

#[derive(Debug, Clone, Default, PartialEq, Hash)]
pub enum Role {
    System,
    User,
    #[default]
    Agent,
    /// A tool's result. Gemini may give only the name of the call, and the others give only its id.
    Result {
        id: String,
        name: String,
    },
}

#[derive(Debug, Clone, PartialEq, Hash)]
pub enum Part {
    Text(String),
    /// `url` is a `data:` URL if the content was sent along. `mime_type` may be empty.
    Media {
        mime_type: String,
        url: String,
    },
}

impl Part {
    pub(crate) fn inline(mime_type: &str, base64: &str) -> Self {
        Self::Media { mime_type: mime_type.into(), url: format!("data:{mime_type};base64,{base64}") }
    }

    /// The text, or a short description of the media.
    pub fn describe(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Media { mime_type, url } => {
                let kind = if mime_type.is_empty() { "media" } else { mime_type };
                if url.starts_with("data:") { format!("[{kind}]") } else { format!("[{kind}: {url}]") }
            }
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Item {
    pub role: Role,
    pub parts: Vec<Part>,
    pub reasoning: String,
    pub calls: Vec<ToolCall>,
    /// Blocks of a reply that have no other place here, such as the work of a provider's own tools.
    pub(crate) other_blocks: Vec<Value>,
}

impl Item {
    pub(crate) fn new(role: Role, parts: Vec<Part>) -> Self {
        Self { role, parts, ..Self::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.parts.is_empty() && self.reasoning.is_empty() && self.calls.is_empty() && self.other_blocks.is_empty()
    }

    /// A model's text comes in pieces that are cut anywhere, so those are joined.
    pub(crate) fn add(&mut self, part: Part) {
        match (self.parts.last_mut(), &part) {
            (_, Part::Text(text)) if text.is_empty() => {}
            (Some(Part::Text(text)), Part::Text(more)) if self.role == Role::Agent => text.push_str(more),
            _ => self.parts.push(part),
        }
    }

    /// `arguments` is an object, or the text of one.
    pub(crate) fn call(&mut self, id: &str, name: &str, arguments: &Value) {
        let arguments = match arguments {
            Value::Null => json!({}),
            Value::String(text) if text.trim().is_empty() => json!({}),
            Value::String(text) => serde_json::from_str(text).ok().filter(Value::is_object).unwrap_or(json!(text)),
            other => other.clone(),
        };
        self.calls.push(ToolCall { id: id.into(), name: name.into(), arguments });
    }

    /// Identifies a message when an agent sends it again. Agents drop a reply's reasoning, and make up ids for calls.
    pub(crate) fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.role.hash(&mut hasher);
        for part in self.parts.iter().filter(|_| self.calls.is_empty()) {
            match part {
                Part::Text(text) => text.trim().hash(&mut hasher),
                media => media.hash(&mut hasher),
            }
        }
        self.calls.iter().for_each(|call| (&call.name, &call.arguments).hash(&mut hasher));
        hasher.finish()
    }
}
