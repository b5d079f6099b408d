//! A request that the gateway holds back until somebody approves it.

use serde::{Deserialize, Serialize};

use crate::data::Data;
use crate::message::is_default;

/// How the id of an approval for a held request starts.
pub(crate) const ID_PREFIX: &str = "request-";

/// A request as it would be sent, but for the values of the gateway's credentials.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldRequest {
    /// What the person who decides should know first, such as that it may have been sent before.
    #[serde(default, skip_serializing_if = "is_default")]
    pub warning: String,
    pub method: String,
    pub url: String,
    pub headers: Vec<(String, String)>,
    /// The names of the headers that the gateway adds.
    #[serde(default, skip_serializing_if = "is_default")]
    pub credentials: Vec<String>,
    #[serde(flatten)]
    pub body: Data,
}

/// Whether an approval's id, which a parent may have prefixed, is that of a held request.
pub fn is_for_request(id: &str) -> bool {
    id.rsplit('/').next().is_some_and(|id| id.starts_with(ID_PREFIX))
}
