//! Where traces go.

use super::access::web_url;
use crate::yaml::Field;

const SWITCH: &[(&str, bool)] = &[("true", true), ("false", false)];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Otlp {
    /// A URL or `HOST:PORT`. Without it, OpenTelemetry's variables decide, as they do without `http`.
    pub endpoint: Option<String>,
    /// `http/protobuf`, in place of `grpc`.
    pub http: Option<bool>,
    /// Spans hold prompts, replies, and tools' arguments and results.
    pub capture_content: bool,
}

impl Otlp {
    /// Nothing unless it is enabled.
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
            capture_content: content.choice(SWITCH).unwrap_or(false),
        };
        enabled.choice(SWITCH)?.then_some(read)
    }
}
