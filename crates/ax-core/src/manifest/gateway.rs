//! A sandbox's ways in and out.

use serde::{Deserialize, Serialize};

use crate::egress::HostRule;
use crate::message::is_default;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GatewaySpec {
    #[serde(skip_serializing_if = "is_default")]
    pub listeners: Vec<Listener>,
    #[serde(skip_serializing_if = "is_default")]
    pub egress: Egress,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Listener {
    #[serde(skip_serializing_if = "is_default")]
    pub name: String,
    pub port: u16,
    #[serde(skip_serializing_if = "is_default")]
    pub protocol: String,
}

impl Listener {
    pub fn speaks_http2(&self) -> bool {
        ["grpc", "h2", "h2c", "http2", "http/2"].iter().any(|name| self.protocol.eq_ignore_ascii_case(name))
    }
}

impl GatewaySpec {
    /// The listener with this name or port, or the first for the empty text.
    pub fn listener(&self, wanted: &str) -> Option<&Listener> {
        let is_it = |one: &&Listener| wanted.is_empty() || one.name == wanted || wanted.parse() == Ok(one.port);
        self.listeners.iter().find(is_it)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Egress {
    #[serde(skip_serializing_if = "is_default")]
    pub allowlist: Allowlist,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Allowlist {
    #[serde(skip_serializing_if = "is_default")]
    pub hosts: Vec<HostRule>,
}
