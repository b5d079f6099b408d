//! ax's own protocol, `ax.v1`.

use ax_core::id::ParseError;
use ax_core::message::Message as CoreMessage;
use ax_core::resource::Name;
use ax_core::summary::RunDocument;

pub use generated::*;

#[allow(unreachable_pub, clippy::all)]
mod generated {
    tonic::include_proto!("ax.v1");
}

/// The size limit of a gRPC frame. It fits the largest message in any encoding, with room for the fields around it.
pub const MAX_FRAME_BYTES: usize = 4 * ax_core::message::MAX_MESSAGE_BYTES;

/// How many pieces of a shell's input a client may send before the first is acknowledged.
pub const SHELL_WINDOW: usize = 8;

impl From<&Name> for Ref {
    fn from(name: &Name) -> Self {
        Self {
            atespace: name.atespace.to_string(),
            kind: name.kind.to_string(),
            name: name.name.clone(),
            uid: String::new(),
        }
    }
}

impl From<&RunDocument> for Ref {
    fn from(run: &RunDocument) -> Self {
        Self {
            atespace: run.metadata.atespace.to_string(),
            kind: run.kind.to_string(),
            name: run.metadata.name.clone(),
            uid: run.metadata.uid.map(|uid| uid.to_string()).unwrap_or_default(),
        }
    }
}

impl TryFrom<&Ref> for Name {
    type Error = ParseError;

    fn try_from(reference: &Ref) -> Result<Self, ParseError> {
        Ok(Self { atespace: reference.atespace.parse()?, kind: reference.kind.parse()?, name: reference.name.clone() })
    }
}

impl Message {
    pub fn text(text: impl Into<String>) -> Self {
        Self { content: Some(message::Content::Text(text.into())) }
    }

    /// Converts this to the core's message. Plain text gets the role `role`.
    pub fn parse(self, role: &str) -> Result<CoreMessage, ParseError> {
        match self.content {
            Some(message::Content::Text(text)) => Ok(CoreMessage::text(role, text)),
            Some(message::Content::Json(json)) => serde_json::from_str(&json)
                .map_err(|error| ParseError(format!("a message's json is not valid: {error}"))),
            None => Err(ParseError("a message has neither text nor json".into())),
        }
    }
}
