//! The first bytes of a connection: a TLS hello, a request line or a CONNECT.
#![no_main]

#[path = "../../crates/ax-gateway/src/sniff.rs"]
mod sniff;

use sniff::Protocol;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // A verdict that the gateway acts on must stand when more bytes arrive.
    let start = &bytes[..bytes.len() * 3 / 4];
    let whole = sniff::protocol(bytes);
    if let Some(early @ (Protocol::Tls(Some(_)) | Protocol::Http)) = sniff::protocol(start) {
        assert_eq!(whole, Some(early));
    }
    let whole = sniff::proxy_request(bytes);
    if let Some(early) = sniff::proxy_request(start) {
        assert_eq!(whole, Some(early));
    }
});
