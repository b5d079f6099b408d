//! The keys `auth` and `headers`, with which ax identifies itself to an HTTP server.

use http::{HeaderName, HeaderValue};

use crate::yaml::Field;

/// How ax authenticates to an HTTP server. It holds the names of variables, and never the secrets in them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Access {
    /// The scheme, and the variable that holds the credential.
    pub auth: Option<(Scheme, String)>,
    /// Headers and their values.
    pub literal: Vec<(String, String)>,
    /// Headers and the variables that hold their values.
    pub env: Vec<(String, String)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scheme {
    Bearer,
    /// The key goes in the header that the agent's card names.
    ApiKey,
}

impl Access {
    pub(super) fn read(auth: &Field<'_>, headers: &Field<'_>, schemes: &[(&str, Scheme)]) -> Self {
        let [kind, credential] = auth.keys(["type", "credential_env"]);
        let auth = (!auth.is_off()).then(|| kind.required().choice(schemes).zip(variable(credential.required())));
        let auth = auth.flatten();
        let mut taken = Vec::from_iter(matches!(auth, Some((Scheme::Bearer, _))).then(|| "authorization".to_owned()));
        let mut read = |section: Field<'_>, value: fn(&Field<'_>) -> Option<String>| {
            let header = |(name, field): (&str, Field<'_>)| {
                let name = name.to_ascii_lowercase();
                if name.parse::<HeaderName>().is_err() {
                    field.error("is not the name of a header");
                } else if taken.contains(&name) {
                    field.error("is set twice, by auth or by another header; keep one");
                }
                taken.push(name.clone());
                Some((name, value(field.required())?))
            };
            section.entries().into_iter().filter_map(header).collect()
        };
        let [literal, env] = headers.keys(["literal", "env"]);
        Self { literal: read(literal, header_value), env: read(env, variable), auth }
    }

    pub fn variables(&self) -> impl Iterator<Item = &str> {
        self.auth.iter().map(|(_, name)| name).chain(self.env.iter().map(|(_, name)| name)).map(String::as_str)
    }
}

fn header_value(field: &Field<'_>) -> Option<String> {
    field.parse("one line of text", |text| text.parse::<HeaderValue>().is_ok().then(|| text.into()))
}

/// Reads the name of an environment variable. The error does not quote the value, which may be the secret itself.
pub(super) fn variable(field: &Field<'_>) -> Option<String> {
    let name = field.string()?;
    if !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        field.error("must be the name of an environment variable, such as API_TOKEN");
    }
    Some(name)
}

/// Accepts an `http` or `https` URL. One with a password is refused, because URLs appear in messages.
pub(super) fn web_url(text: &str) -> Option<String> {
    let authority = text.split('/').nth(2)?;
    (super::planner::is_http(text) && !authority.contains('@')).then(|| text.into())
}
