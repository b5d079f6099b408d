//! Detects a client's protocol from its first bytes. Each function returns `None` if it needs more bytes.

use ax_core::egress::Host;
use rustls::server::Acceptor;

const TLS_HANDSHAKE: u8 = 0x16;
const METHODS: [&str; 9] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT"];

#[derive(Debug, PartialEq)]
pub(crate) enum Protocol {
    /// TLS, with the server name if the hello has a valid one.
    Tls(Option<Host>),
    Http,
    Other,
}

pub(crate) fn protocol(bytes: &[u8]) -> Option<Protocol> {
    match bytes {
        [] | [TLS_HANDSHAKE] => None,
        [TLS_HANDSHAKE, 3, ..] => server_name(bytes).map(Protocol::Tls),
        _ => text(bytes.trim_ascii_start()),
    }
}

fn server_name(mut bytes: &[u8]) -> Option<Option<Host>> {
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        match acceptor.read_tls(&mut bytes).ok().and_then(|_| acceptor.accept().ok()) {
            Some(Some(hello)) => return Some(hello.client_hello().server_name().and_then(|name| name.parse().ok())),
            Some(None) => {}
            None => return Some(None),
        }
    }
    None
}

/// Tells HTTP/1 from other protocols. It asks for more bytes only while the input looks like HTTP, because a client of
/// another protocol may be waiting for a reply.
fn text(bytes: &[u8]) -> Option<Protocol> {
    if let Some(end) = memchr::memchr(b'\n', bytes) {
        let last_word = bytes[..end].trim_ascii_end().rsplit(u8::is_ascii_whitespace).next()?;
        return Some(if last_word.starts_with(b"HTTP/1") { Protocol::Http } else { Protocol::Other });
    }
    let may_be_http = METHODS.iter().any(|method| {
        let starts = [format!("{method} /"), format!("{method} http")];
        starts.iter().any(|start| start.bytes().zip(bytes).all(|(ours, theirs)| ours == *theirs))
    });
    (!may_be_http).then_some(Protocol::Other)
}

#[derive(Debug, PartialEq)]
pub(crate) enum ProxyRequest {
    /// A CONNECT request, whose head is `length` bytes long.
    Connect {
        authority: String,
        length: usize,
    },
    Other,
}

pub(crate) fn proxy_request(bytes: &[u8]) -> Option<ProxyRequest> {
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut request = httparse::Request::new(&mut headers);
    match (request.parse(bytes), request.method, request.path) {
        (Ok(httparse::Status::Partial), ..) => None,
        (Ok(httparse::Status::Complete(length)), Some("CONNECT"), Some(authority)) => {
            Some(ProxyRequest::Connect { authority: authority.into(), length })
        }
        _ => Some(ProxyRequest::Other),
    }
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use ax_scripted::fuzz::{mangled, seeded};

    use super::*;

    fn hello(fragment: Option<usize>) -> Vec<u8> {
        let mut config = ClientConfig::builder_with_provider(crate::authority::crypto_provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(RootCertStore::empty())
            .with_no_client_auth();
        config.max_fragment_size = fragment;
        let mut client = ClientConnection::new(config.into(), "A.test".try_into().unwrap()).unwrap();
        let mut bytes = Vec::new();
        while client.wants_write() {
            client.write_tls(&mut bytes).unwrap();
        }
        bytes
    }

    #[test]
    fn an_opening_that_comes_in_pieces_is_not_misjudged() {
        let named = || Protocol::Tls(Some(Host::Name("a.test".into())));
        let request = b"\r\nPOST /a HTTP/1.1\r\n".to_vec();
        for (bytes, expected) in [(hello(None), named()), (hello(Some(40)), named()), (request, Protocol::Http)] {
            assert!((0..bytes.len()).all(|length| protocol(&bytes[..length]).is_none()));
            assert_eq!(protocol(&bytes), Some(expected));
        }
    }

    #[test]
    fn other_protocols_are_not_kept_waiting() {
        for bytes in ["SSH-2.0-x\r\n", "PING", "GET key\r\n", "\0\0\0\x08", "PRI * HTTP/2.0\r\n"] {
            assert_eq!(protocol(bytes.as_bytes()), Some(Protocol::Other), "{bytes:?}");
        }
    }

    proptest::proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn fuzzed_openings_keep_their_verdict_as_more_arrives(
            bytes in mangled([hello(None), hello(Some(40)), b"CONNECT a.test:443 HTTP/1.1\r\nHost: a\r\n\r\nrest".into()]),
            cut: proptest::sample::Index,
        ) {
            let start = &bytes[..cut.index(bytes.len() + 1)];
            if let Some(early @ (Protocol::Tls(Some(_)) | Protocol::Http)) = protocol(start) {
                assert_eq!(protocol(&bytes), Some(early));
            }
            if let Some(early) = proxy_request(start) {
                assert!(!matches!(early, ProxyRequest::Connect { length, .. } if length > start.len()));
                assert_eq!(proxy_request(&bytes), Some(early));
            }
        }
    }
}
