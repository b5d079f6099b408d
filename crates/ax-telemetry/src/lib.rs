//! Prometheus metrics and OTLP traces. Both are derived from events once those are durable, so the code that drives
//! runs needs to know little of either.
#![forbid(unsafe_code)]

mod collector;
mod destination;
mod metrics;
mod otlp;
mod spans;

pub use collector::{Collector, Delivery};
pub use metrics::Metrics;
pub use otlp::Span;
pub use spans::Tracer;

/// Returns the JSON name of an enum's variant: the string itself, or the object's `type`.
fn label(json: serde_json::Result<serde_json::Value>) -> String {
    let json = json.unwrap_or_default();
    json.as_str().or(json["type"].as_str()).unwrap_or_default().into()
}
