//! A request to a model, as it is metered, fingerprinted for a replay, and stored.
#![no_main]

#[path = "../../crates/ax-gateway/src/model/endpoint.rs"]
mod endpoint;

use ax_core::id::Seq;
use ax_core::model::Provider;
use ax_core::replay::{Chunks, Request, Stored, restore};
use http::{Method, StatusCode};
use serde_json::Value;

/// Stands for the model proxy's.
struct Rejection {
    status: StatusCode,
    message: String,
}

impl Rejection {
    fn new(status: StatusCode, message: String) -> Self {
        Self { status, message }
    }
}

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let path = "/chat/completions";
    if let Ok(inspected) = endpoint::inspect(Provider::OpenAi, &Method::POST, path, body)
        && let Ok(sent @ Value::Object(_)) =
            serde_json::from_slice(inspected.asking_for_usage.as_deref().unwrap_or(body))
    {
        assert_eq!(sent["model"], inspected.model);
        assert!(inspected.worst.completion_tokens >= sent["max_tokens"].as_u64().unwrap_or(1));
        assert!(sent["stream"] != true || sent["stream_options"]["include_usage"] == true);
    }
    let request = Request::to_model("POST", path, "", "m", body);
    request.difference(body, &request, &body[..body.len() / 2]);

    let (mut stored, mut log) = (Stored::default(), std::collections::HashMap::new());
    for (seq, body) in [(Seq(1), &body[..body.len() / 2]), (Seq(2), body)] {
        let chunks = Chunks::of(body);
        log.insert(seq, stored.pieces(body, &chunks));
        stored.learn(seq, &chunks);
        assert_eq!(restore(&log, seq).as_deref(), Some(body));
    }
});
