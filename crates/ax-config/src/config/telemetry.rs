//! The `telemetry` section, which says where traces are sent.

use super::access::web_url;
use crate::yaml::Field;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Otlp {
    /// A URL or `HOST:PORT`. If this or `http` is unset, OpenTelemetry's variables decide it.
    pub endpoint: Option<String>,
    /// Whether to use `http/protobuf` in place of `grpc`.
    pub http: Option<bool>,
    /// Whether spans hold prompts, replies, and the arguments and results of tools.
    pub capture_content: bool,
}

impl Otlp {
    /// Returns `None` unless tracing is enabled.
    pub(super) fn read(telemetry: &Field<'_>) -> Option<Self> {
        let [otlp] = telemetry.keys(["otlp"]);
        let [enabled, endpoint, protocol, content] = otlp.keys(["enabled", "endpoint", "protocol", "capture_content"]);
        if !enabled.is_set() && endpoint.is_set() {
            endpoint.error("has no effect by itself; add \"enabled: true\" beside it");
        }
        let url = |text: &str| web_url(text).or_else(|| super::split_address(text).map(|_| text.into()));
        let read = Self {
            endpoint: endpoint.parse("HOST:PORT or a URL, such as https://collector:4317", url),
            http: protocol.choice(&[("grpc", false), ("http/protobuf", true)]),
            capture_content: content.flag().unwrap_or(false),
        };
        enabled.flag()?.then_some(read)
    }
}
