//! Sends spans to an OTLP collector, over gRPC or HTTP.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ax_config::Otlp;
use http::header::{CONTENT_TYPE, TE};
use http_body_util::{BodyExt, Limited};
use prost::Message;
use reqwest::{Client, ClientBuilder, Url};
use tonic::Code;

use crate::destination::{Destination, pairs};
use crate::otlp::{Attribute, Export, ExportResponse, Resource, ResourceSpans, Scope, ScopeSpans, Span};

const TIMEOUT: Duration = Duration::from_secs(10);
const RESOURCE_ATTRIBUTES: &str = "OTEL_RESOURCE_ATTRIBUTES";
const MAX_RESPONSE_BYTES: usize = 1 << 20;

pub struct Collector {
    client: Client,
    url: Url,
    http: bool,
    resource: Resource,
}

/// The final result of an export, which a retry would not change.
pub enum Delivery {
    Accepted,
    /// How many of the spans the collector rejected, and why.
    Rejected(u64, String),
}

impl Delivery {
    /// Reads a successful response, in which a collector may still reject some spans.
    fn of(reply: &[u8]) -> Self {
        match ExportResponse::decode(reply).ok().and_then(|reply| reply.rejected) {
            Some(rejected) if rejected.spans > 0 => Self::Rejected(rejected.spans, rejected.message),
            _ => Self::Accepted,
        }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Collector {
    /// Creates the exporter. `confirmed` says that the user named the configuration file, which may then send traces
    /// off this machine.
    pub fn new(config: &Otlp, confirmed: bool, client: ClientBuilder) -> Result<Self> {
        let destination = Destination::new(config, confirmed, variable)?;
        let client = if destination.is_local() { client.no_proxy() } else { client };
        let Destination { url, http, headers } = destination;
        let client = if http { client } else { client.http2_prior_knowledge() };

        let mut attributes = std::collections::BTreeMap::from([
            ("service.name".to_owned(), "ax".to_owned()),
            ("service.version".into(), env!("CARGO_PKG_VERSION").into()),
        ]);
        attributes.extend(pairs(RESOURCE_ATTRIBUTES, &variable(RESOURCE_ATTRIBUTES).unwrap_or_default())?);
        attributes.extend(variable("OTEL_SERVICE_NAME").map(|name| ("service.name".into(), name)));
        let attributes = attributes.iter().map(|(key, value)| Attribute::new(key, value.as_str())).collect();
        let client = client.default_headers(headers).timeout(TIMEOUT).build()?;
        Ok(Self { client, url, http, resource: Resource { attributes } })
    }

    /// Sends `spans`. An error is transient, so the caller may retry.
    pub async fn send(&self, spans: &[Span]) -> Result<Delivery> {
        let scope = Scope { name: "ax".into(), version: env!("CARGO_PKG_VERSION").into() };
        let scope_spans = vec![ScopeSpans { scope, spans: spans.into() }];
        let export = Export { resource_spans: vec![ResourceSpans { resource: self.resource.clone(), scope_spans }] };
        let (request, message) = (self.client.post(self.url.clone()), export.encode_to_vec());
        if self.http {
            let response = request.header(CONTENT_TYPE, "application/x-protobuf").body(message).send().await?;
            let (status, body) = (response.status(), http::Response::from(response).into_body());
            ensure!(!matches!(status.as_u16(), 429 | 502..=504), "it answered {status}");
            if !status.is_success() {
                return Ok(Delivery::Rejected(spans.len() as u64, status.to_string()));
            }
            let reply = Limited::new(body, MAX_RESPONSE_BYTES).collect().await;
            return Ok(reply.map_or(Delivery::Accepted, |reply| Delivery::of(&reply.to_bytes())));
        }
        let frame = [&[0][..], &u32::try_from(message.len())?.to_be_bytes(), &message].concat();
        let request = request.header(CONTENT_TYPE, "application/grpc").header(TE, "trailers").body(frame);
        let (head, body) = http::Response::from(request.send().await?.error_for_status()?).into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await.map_err(anyhow::Error::from_boxed)?;
        let status = tonic::Status::from_header_map(body.trailers().unwrap_or(&head.headers));
        let status = status.context("it does not speak gRPC; set telemetry.otlp.protocol to http/protobuf")?;
        let answer = format!("{:?}: {}", status.code(), status.message());
        match status.code() {
            Code::Ok => Ok(Delivery::of(body.to_bytes().get(5..).unwrap_or_default())),
            Code::Unavailable | Code::DeadlineExceeded | Code::Aborted | Code::Cancelled => {
                bail!("it answered {answer}")
            }
            _ => Ok(Delivery::Rejected(spans.len() as u64, answer)),
        }
    }
}
