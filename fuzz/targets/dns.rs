//! Queries to the gateway's name server.
#![no_main]

#[path = "../../crates/ax-gateway/src/dns.rs"]
mod dns;

use simple_dns::Packet;

libfuzzer_sys::fuzz_target!(|query: &[u8]| {
    if let Some(reply) = dns::Names::default().answer(query) {
        assert_eq!(reply[..2], query[..2]);
        assert!(Packet::parse(&reply).expect("a reply that can be read").answers.len() <= 1);
    }
});
