//! Sends spans to an OTLP collector, over gRPC or HTTP.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ax_api::config::Otlp;
use http::header::{CONTENT_TYPE, TE};
use http::{HeaderMap, HeaderName, HeaderValue};
use http_body_util::{BodyExt, Limited};
use prost::Message;
use reqwest::{Client, ClientBuilder, Url};
use tonic::Code;

use crate::otlp::{Attribute, Export, Resource, ResourceSpans, Scope, ScopeSpans, Span};

const PATIENCE: Duration = Duration::from_secs(10);
const GRPC_PATH: &str = "opentelemetry.proto.collector.trace.v1.TraceService/Export";
const HTTP_PATH: &str = "/v1/traces";

pub struct Collector {
    client: Client,
    url: Url,
    http: bool,
    resource: Resource,
}

/// How a request ended that there is no use in repeating.
pub enum Delivery {
    Taken,
    Refused(String),
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The `KEY=VALUE,…` of one of OpenTelemetry's variables. An error does not quote it, since it may hold a key.
fn pairs(name: &str) -> Result<Vec<(String, String)>> {
    let pair = |text: &str| {
        let (key, value) = text.split_once('=')?;
        Some((key.trim().into(), percent_encoding::percent_decode_str(value.trim()).decode_utf8().ok()?.into()))
    };
    let text = variable(name).unwrap_or_default();
    let pairs: Option<_> = text.split(',').filter(|text| !text.trim().is_empty()).map(pair).collect();
    pairs.with_context(|| format!("{name} must be KEY=VALUE pairs, with commas between them"))
}

impl Collector {
    /// `confirmed` says that the user named the configuration, which may then send traces off this machine.
    pub fn new(config: &Otlp, confirmed: bool, client: ClientBuilder) -> Result<Self> {
        let usual = || format!("http://localhost:{}", if config.http { 4318 } else { 4317 });
        let base = config.endpoint.clone().or_else(|| variable("OTEL_EXPORTER_OTLP_ENDPOINT")).unwrap_or_else(usual);
        let base = base.trim_end_matches('/').trim_end_matches(HTTP_PATH);
        let url = if config.http { format!("{base}{HTTP_PATH}") } else { format!("{base}/{GRPC_PATH}") };
        let url = Url::parse(&url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url =
            url.with_context(|| format!("the OTLP endpoint {base:?} is not a URL such as http://localhost:4317"))?;
        let is_local = matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
        if !confirmed && !is_local {
            bail!(
                "ax.yaml would send traces to {base}, and you did not name that file; if it is yours, add --config ax.yaml"
            );
        }

        let mut headers = HeaderMap::new();
        for (name, value) in pairs("OTEL_EXPORTER_OTLP_HEADERS")?.into_iter().filter(|_| confirmed) {
            let header = name.parse::<HeaderName>().ok().zip(value.parse::<HeaderValue>().ok());
            headers.extend([header.context("OTEL_EXPORTER_OTLP_HEADERS holds what cannot be a header")?]);
        }
        let client = if config.http { client } else { client.http2_prior_knowledge() };
        let client = if is_local { client.no_proxy() } else { client };

        let mut attributes = std::collections::BTreeMap::from([
            ("service.name".to_owned(), "ax".to_owned()),
            ("service.version".into(), env!("CARGO_PKG_VERSION").into()),
        ]);
        attributes.extend(pairs("OTEL_RESOURCE_ATTRIBUTES")?);
        attributes.extend(variable("OTEL_SERVICE_NAME").map(|name| ("service.name".into(), name)));
        let attributes = attributes.iter().map(|(key, value)| Attribute::new(key, value.as_str())).collect();
        let client = client.default_headers(headers).timeout(PATIENCE).build()?;
        Ok(Self { client, url, http: config.http, resource: Resource { attributes } })
    }

    /// After an error, another try may succeed.
    pub async fn send(&self, spans: &[Span]) -> Result<Delivery> {
        let scope = Scope { name: "ax".into(), version: env!("CARGO_PKG_VERSION").into() };
        let scope_spans = vec![ScopeSpans { scope, spans: spans.into() }];
        let export = Export { resource_spans: vec![ResourceSpans { resource: self.resource.clone(), scope_spans }] };
        let (request, message) = (self.client.post(self.url.clone()), export.encode_to_vec());
        if self.http {
            let status = request.header(CONTENT_TYPE, "application/x-protobuf").body(message).send().await?.status();
            ensure!(!matches!(status.as_u16(), 429 | 502..=504), "it answered {status}");
            return Ok(if status.is_success() { Delivery::Taken } else { Delivery::Refused(status.to_string()) });
        }
        let frame = [&[0][..], &u32::try_from(message.len())?.to_be_bytes(), &message].concat();
        let request = request.header(CONTENT_TYPE, "application/grpc").header(TE, "trailers").body(frame);
        let (head, body) = http::Response::from(request.send().await?.error_for_status()?).into_parts();
        let body = Limited::new(body, 1 << 20).collect().await.map_err(anyhow::Error::from_boxed)?;
        let status = tonic::Status::from_header_map(body.trailers().unwrap_or(&head.headers));
        let status = status.context("it does not speak gRPC; set telemetry.otlp.protocol to http/protobuf")?;
        let answer = format!("{:?}: {}", status.code(), status.message());
        match status.code() {
            Code::Ok => Ok(Delivery::Taken),
            Code::Unavailable | Code::DeadlineExceeded | Code::Aborted | Code::Cancelled => {
                bail!("it answered {answer}")
            }
            _ => Ok(Delivery::Refused(answer)),
        }
    }
}
