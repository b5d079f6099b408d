//! The host, the path and the headers of a request, as the gateway judges and forwards them.
#![no_main]

#[path = "../../crates/ax-gateway/src/headers.rs"]
mod headers;
#[path = "../../crates/ax-core/src/egress/path.rs"]
mod path;

use ax_core::egress::Target;
use http::{HeaderMap, HeaderName, HeaderValue};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut fields = [httparse::EMPTY_HEADER; 32];
    let mut request = httparse::Request::new(&mut fields);
    let Ok(httparse::Status::Complete(_)) = request.parse(bytes) else { return };
    if let Ok(normal) = path::normalise(request.path.unwrap_or_default()) {
        assert_eq!(path::normalise(&normal).as_ref(), Ok(&normal));
        assert!(!path::has_dot_segment(&normal));
        assert!(!path::matches("/open/*", &normal) || normal.starts_with("/open/"));
    }
    let header = |field: &httparse::Header| {
        HeaderName::from_bytes(field.name.as_bytes()).ok().zip(HeaderValue::from_bytes(field.value).ok())
    };
    let mut all: HeaderMap = request.headers.iter().filter_map(header).collect();
    let host = all.get("host").cloned();
    if let Some(Ok(target)) = host.as_ref().map(|host| Target::parse(&String::from_utf8_lossy(host.as_bytes()), 80)) {
        // What is judged must be what is dialled.
        assert_eq!(Target::parse(&target.to_string(), 1).ok(), Some(target));
    }
    headers::remove_hop_by_hop(&mut all, |_| true);
    assert_eq!(all.get("host"), host.as_ref());
    assert!(!(all.contains_key("transfer-encoding") && all.contains_key("content-length")));
});
