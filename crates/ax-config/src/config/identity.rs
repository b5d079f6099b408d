//! The trust domain and the issuer of the identity tokens that a server gives its runs.

use super::planner::is_http;
use crate::yaml::Field;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Identity {
    pub trust_domain: Option<String>,
    /// The URL at which others reach the server's port.
    pub issuer: Option<String>,
}

impl Identity {
    pub(super) fn read(identity: &Field<'_>) -> Self {
        let [trust_domain, issuer] = identity.keys(["trust_domain", "issuer"]);
        let is_domain = |text: &str| {
            (1..=255).contains(&text.len())
                && text.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b".-_".contains(&b))
        };
        Self {
            trust_domain: trust_domain
                .parse("a name in lower case, such as agents.example.com", |text| is_domain(text).then(|| text.into())),
            issuer: issuer.parse("a URL that starts with https:// or http://, and has no query", |url| {
                (is_http(url) && !url.contains(['?', '#'])).then(|| url.into())
            }),
        }
    }
}
