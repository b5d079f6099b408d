//! One entry of an allowlist, as a manifest or `--allow` writes it.

use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use crate::id::ParseError;
use crate::message::is_default;
use crate::spec::SecretKeyRef;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HostRule {
    /// `*`, a name, `*.` and a name, an address or a CIDR block.
    pub host: String,
    /// Zero for any.
    #[serde(skip_serializing_if = "is_default")]
    pub port: u16,
    #[serde(skip_serializing_if = "is_default")]
    pub methods: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub paths: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub approval: Approval,
    #[serde(skip_serializing_if = "is_default")]
    pub headers: Vec<Header>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Approval {
    #[default]
    None,
    Required,
}

/// A header that the gateway adds outside the sandbox. A valid one has either `secret_key_ref` or `identity`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Header {
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub prefix: String,
    /// Makes the value HTTP's Basic credential, with the secret as this user's password.
    #[serde(skip_serializing_if = "is_default")]
    pub username: String,
    #[serde(skip_serializing_if = "is_default")]
    pub secret_key_ref: Option<SecretKeyRef>,
    #[serde(skip_serializing_if = "is_default")]
    pub identity: Option<Identity>,
}

impl Header {
    /// The header's value in two parts: a prefix that may be shown, and a rest that reveals the secret.
    pub fn value(&self, secret: &str) -> (&str, String) {
        match self.username.as_str() {
            "" => (&self.prefix, secret.into()),
            user => ("Basic ", BASE64_STANDARD.encode(format!("{user}:{secret}"))),
        }
    }
}

/// Makes a header carry the run's own identity token.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Identity {
    pub audience: String,
}

impl FromStr for HostRule {
    type Err = ParseError;

    /// `HOST[:PORT]`. An IPv6 address needs brackets to have a port.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !host.contains(':') || host.ends_with(']') => {
                let port = port.parse().ok().filter(|port| *port != 0);
                (host, port.ok_or_else(|| ParseError(format!("the port in {text:?} is not from 1 to 65535")))?)
            }
            _ => (text, 0),
        };
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        check_host(host).map(|()| Self { host: host.into(), port, ..Self::default() })
    }
}

pub(crate) fn check_host(host: &str) -> Result<(), ParseError> {
    let label = |label: &str| {
        (1..=63).contains(&label.len()) && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    };
    let valid = if let Some((address, bits)) = host.split_once('/') {
        let most = address.parse::<IpAddr>().map(|address| if address.is_ipv4() { 32 } else { 128 });
        most.is_ok_and(|most| bits.parse::<u8>().is_ok_and(|bits| bits <= most))
    } else if host.contains(':') {
        host.parse::<Ipv6Addr>().is_ok()
    } else if host.bytes().all(|b| b.is_ascii_digit() || b == b'.') {
        host.parse::<IpAddr>().is_ok()
    } else {
        host == "*" || (host.len() <= 253 && host.strip_prefix("*.").unwrap_or(host).split('.').all(label))
    };
    let forms = "example.com, *.example.com, *, an address or a block such as 10.0.0.0/8, with no scheme, port or path";
    if valid { Ok(()) } else { Err(ParseError(format!("{host:?} is not a host: use {forms}"))) }
}
