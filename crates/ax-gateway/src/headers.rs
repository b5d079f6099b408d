//! The changes that the gateway makes to HTTP headers.

use http::header::{
    ACCEPT_ENCODING, CONNECTION, CONTENT_LENGTH, HOST, SEC_WEBSOCKET_EXTENSIONS, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderValue};

const HOP_BY_HOP: [&str; 6] = ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "upgrade"];
/// Some web frameworks let these headers override the method, the path or the host, which would get around a rule.
const OVERRIDES: [&str; 7] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
    "x-forwarded-host",
    "forwarded",
];

/// Removes the hop-by-hop headers. `Upgrade` is kept if `may_switch` accepts its protocol.
pub(crate) fn remove_hop_by_hop(headers: &mut HeaderMap, may_switch: impl Fn(&HeaderValue) -> bool) {
    let upgrade = headers.get(UPGRADE).filter(|protocol| may_switch(protocol)).cloned();
    let mut codings =
        headers.get_all(TE).iter().filter_map(|value| value.to_str().ok()).flat_map(|list| list.split(','));
    let takes_trailers = codings.any(|coding| coding.trim().eq_ignore_ascii_case("trailers"));
    let lists = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed: Vec<String> = lists.flat_map(|list| list.split(',')).map(|name| name.trim().to_lowercase()).collect();
    for name in listed.iter().map(String::as_str).chain(HOP_BY_HOP) {
        if name != HOST && name != CONTENT_LENGTH && name != TRANSFER_ENCODING {
            headers.remove(name);
        }
    }
    // A message with both headers is ambiguous, and could be used to smuggle a request.
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if let Some(protocol) = upgrade {
        headers.insert(UPGRADE, protocol);
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    }
}

pub(crate) fn remove_overrides(headers: &mut HeaderMap) {
    OVERRIDES.into_iter().for_each(|name| drop(headers.remove(name)));
}

/// Asks the server not to compress its response, because compression would hide an echoed credential.
pub(crate) fn ask_for_uncompressed(headers: &mut HeaderMap) {
    headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    headers.remove(SEC_WEBSOCKET_EXTENSIONS);
    if let Some(accepted) = headers.get_mut("grpc-accept-encoding") {
        *accepted = HeaderValue::from_static("identity");
    }
}

/// Returns whether a response has no compression other than its `Content-Encoding`, and so can be searched for a
/// credential.
pub(crate) fn is_uncompressed(headers: &HeaderMap) -> bool {
    let only = |name: &str, plain: &str| {
        headers.get_all(name).iter().all(|value| value.as_bytes().eq_ignore_ascii_case(plain.as_bytes()))
    };
    only("transfer-encoding", "chunked") && only("sec-websocket-extensions", "") && only("grpc-encoding", "identity")
}
