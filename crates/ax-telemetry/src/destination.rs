//! Works out where and how to send traces, from ax.yaml first and then from OpenTelemetry's environment variables.

use anyhow::{Context, Result, bail, ensure};
use ax_config::{Otlp, is_private_url};
use http::{HeaderMap, HeaderName, HeaderValue};
use reqwest::Url;

const GRPC_PATH: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
const HTTP_PATH: &str = "/v1/traces";
const TRACES_ENDPOINT: &str = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT";

pub(crate) struct Destination {
    pub(crate) url: Url,
    /// Whether the protocol is `http/protobuf` and not `grpc`.
    pub(crate) http: bool,
    pub(crate) headers: HeaderMap,
}

impl Destination {
    /// Resolves the destination. `confirmed` says that the user named the configuration file, which may then send
    /// traces off this machine.
    pub(crate) fn new(config: &Otlp, confirmed: bool, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        // The variable for traces wins over the one for all signals. Its name is returned too, for error messages.
        let setting = |key: &str| {
            let names = [format!("OTEL_EXPORTER_OTLP_TRACES_{key}"), format!("OTEL_EXPORTER_OTLP_{key}")];
            names.into_iter().find_map(|name| variable(&name).map(|value| (name, value)))
        };
        let http = match (config.http, setting("PROTOCOL")) {
            (Some(http), _) => http,
            (None, None) => false,
            (None, Some((name, protocol))) => match protocol.to_ascii_lowercase().as_str() {
                "grpc" => false,
                "http/protobuf" => true,
                _ => bail!("{name} is {protocol:?}, which ax does not send; use grpc or http/protobuf"),
            },
        };
        let configured = config.endpoint.clone().map(|endpoint| ("telemetry.otlp.endpoint".into(), endpoint));
        let usual = || (String::new(), format!("http://localhost:{}", if http { 4318 } else { 4317 }));
        let (source, endpoint) = configured.or_else(|| setting("ENDPOINT")).unwrap_or_else(usual);
        let has_scheme = endpoint.contains("://");
        let url = Url::parse(&if has_scheme { endpoint.clone() } else { format!("http://{endpoint}") }).ok();
        let mut url = url
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .with_context(|| format!("{source} is {endpoint:?}, and not a URL such as http://localhost:4317"))?;
        if !(http && source == TRACES_ENDPOINT) {
            let base = url.path().trim_end_matches('/').trim_end_matches(HTTP_PATH).to_owned();
            url.set_path(&format!("{base}{}", if http { HTTP_PATH } else { GRPC_PATH }));
        }

        let mut destination = Self { url, http, headers: HeaderMap::new() };
        ensure!(
            confirmed || destination.is_local(),
            "ax.yaml would send traces to {endpoint}, and you did not name that file; if it is yours, add --config ax.yaml"
        );
        if let Some((source, text)) = setting("HEADERS").filter(|_| confirmed) {
            for (name, value) in pairs(&source, &text)? {
                let header = name.parse::<HeaderName>().ok().zip(value.parse::<HeaderValue>().ok());
                destination
                    .headers
                    .extend([header.with_context(|| format!("{source} holds what cannot be a header"))?]);
            }
        }
        let is_confidential = config.capture_content || !destination.headers.is_empty();
        ensure!(
            has_scheme || !is_confidential || is_private_url(destination.url.as_str()),
            "{source} names no scheme, so headers or prompts would cross the network unencrypted; \
             write https://{endpoint}, or http://{endpoint} if that is meant"
        );
        Ok(destination)
    }

    pub(crate) fn is_local(&self) -> bool {
        matches!(self.url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))
    }
}

/// Parses the `KEY=VALUE,…` list in the variable `name`. An error does not quote the text, which may hold a key.
pub(crate) fn pairs(name: &str, text: &str) -> Result<Vec<(String, String)>> {
    let pair = |text: &str| {
        let (key, value) = text.split_once('=')?;
        Some((key.trim().into(), percent_encoding::percent_decode_str(value.trim()).decode_utf8().ok()?.into()))
    };
    let pairs: Option<_> = text.split(',').filter(|text| !text.trim().is_empty()).map(pair).collect();
    pairs.with_context(|| format!("{name} must be KEY=VALUE pairs, with commas between them"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the destination's URL. The names in `variables` leave out the prefix `OTEL_EXPORTER_OTLP_`.
    fn url(config: &Otlp, variables: &[(&str, &str)]) -> Result<String> {
        let variable = |name: &str| {
            let found = variables.iter().find(|(end, _)| name == format!("OTEL_EXPORTER_OTLP_{end}"));
            found.map(|(_, value)| value.to_string())
        };
        Destination::new(config, true, variable).map(|destination| destination.url.into())
    }

    #[test]
    fn the_file_wins_over_the_variables_for_traces_and_those_over_the_general_ones() {
        let (unset, http) = (Otlp::default(), ("PROTOCOL", "http/protobuf"));
        let (all, traces) = (("ENDPOINT", "https://a.test/otlp/"), ("TRACES_ENDPOINT", "https://b.test/spans?k=v"));
        assert_eq!(url(&unset, &[]).unwrap(), format!("http://localhost:4317{GRPC_PATH}"));
        assert_eq!(url(&unset, &[http]).unwrap(), "http://localhost:4318/v1/traces");
        assert_eq!(url(&unset, &[http, all]).unwrap(), "https://a.test/otlp/v1/traces");
        assert_eq!(url(&unset, &[http, all, traces]).unwrap(), traces.1);
        let grpc = [http, all, ("TRACES_PROTOCOL", "grpc"), ("TRACES_ENDPOINT", "b.test:4317")];
        assert_eq!(url(&unset, &grpc).unwrap(), format!("http://b.test:4317{GRPC_PATH}"));
        let file = Otlp { endpoint: Some("c.test:1".into()), http: Some(true), ..unset.clone() };
        assert_eq!(url(&file, &grpc).unwrap(), "http://c.test:1/v1/traces");
        assert!(url(&unset, &[("PROTOCOL", "http/json")]).unwrap_err().to_string().contains("use grpc or"));
    }

    #[test]
    fn headers_and_prompts_leave_the_machine_unencrypted_only_to_an_http_url() {
        let to =
            |endpoint: &str, capture_content| Otlp { endpoint: Some(endpoint.into()), http: None, capture_content };
        let key = [("HEADERS", "x-key=1")];
        assert!(url(&to("a.test:4317", false), &key).is_err() && url(&to("a.test:4317", true), &[]).is_err());
        assert!(url(&to("http://a.test:4317", true), &key).is_ok() && url(&to("localhost:4317", true), &key).is_ok());
    }
}
