//! The rules for a Model.

use std::collections::HashSet;

use super::Check;
use crate::endpoint;
use crate::manifest::{ModelHeader, ModelSpec};
use crate::model::Provider;

/// These say where a request goes, and how it and its answer are encoded.
const RESERVED_HEADERS: [&str; 10] = [
    "accept-encoding",
    "connection",
    "content-encoding",
    "content-length",
    "content-type",
    "expect",
    "host",
    "te",
    "transfer-encoding",
    "upgrade",
];

impl Check {
    pub(super) fn model(&mut self, model: &ModelSpec) {
        let message = format_args!("{:?} is not a model's name", model.model);
        self.that(!model.model.contains(|c: char| c.is_whitespace() || c.is_control()), "spec.model", message);
        if !model.base_url.is_empty() {
            self.url("spec.baseUrl", &model.base_url);
            let message = "a URL goes into the log, so it cannot hold a password or a key; use secretKey or headers";
            self.that(!endpoint::holds_secret(&model.base_url), "spec.baseUrl", message);
        }
        let message = "only the provider openai has a choice of API";
        self.that(model.api.is_none() || model.provider == Provider::OpenAi, "spec.api", message);
        if let Some(secret) = &model.secret_key {
            self.secret_key_ref("spec.secretKey", secret);
        }
        let mut names = HashSet::new();
        for (index, header) in model.headers.iter().enumerate() {
            let at = format!("spec.headers[{index}]");
            let message = "an earlier header has this name; join the values with a comma";
            self.that(names.insert(header.name.to_ascii_lowercase()), format_args!("{at}.name"), message);
            self.model_header(&at, header);
        }
        self.free("spec.parameters", &model.parameters);
        if let Some((key, why)) = endpoint::reserved_parameter(&model.parameters) {
            self.that(false, format_args!("spec.parameters.{key}"), why);
        }
        self.that(
            model.prices.as_ref().is_none_or(|prices| prices.is_valid()),
            "spec.prices",
            "a price is zero or more",
        );
    }

    fn model_header(&mut self, at: &str, header: &ModelHeader) {
        let name = header.name.parse::<http::HeaderName>();
        let is_allowed = name.is_ok_and(|name| !RESERVED_HEADERS.contains(&name.as_str()));
        let message = format_args!("{:?} is not a header that a Model can set", header.name);
        self.that(is_allowed, format_args!("{at}.name"), message);
        let is_text = [&header.value, &header.prefix].iter().all(|text| text.parse::<http::HeaderValue>().is_ok());
        self.that(is_text, at, "a header cannot hold a line break or another control character");
        match &header.secret_key_ref {
            Some(secret) if header.value.is_empty() => self.secret_key_ref(&format!("{at}.secretKeyRef"), secret),
            secret => {
                let is_plain = secret.is_none() && !header.value.is_empty() && header.prefix.is_empty();
                self.that(is_plain, at, "give either value, or secretKeyRef with any prefix");
            }
        }
    }
}
