//! Masks credentials in what servers send back. A mask is as long as what it hides, so `Content-Length` stays correct.

use std::collections::VecDeque;
use std::sync::Arc;

use ax_core::egress::Host;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use memchr::memmem;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const MAX_REMEMBERED: usize = 64;
const ESCAPED_IN_URLS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The credentials that a gateway sent most recently. They are kept because a server may echo one in its response to a
/// later request.
#[derive(Default)]
pub(crate) struct SentSecrets(VecDeque<(Host, String)>);

impl SentSecrets {
    pub(crate) fn remember(&mut self, host: &Host, secret: &str) {
        self.0.retain(|known| known.0 != *host || known.1 != secret);
        self.0.truncate(MAX_REMEMBERED - 1);
        self.0.push_front((host.clone(), secret.into()));
    }

    pub(crate) fn redactor(&self, host: &Host) -> Redactor {
        Redactor::new(self.0.iter().filter(|known| known.0 == *host).map(|known| known.1.as_str()))
    }
}

/// Redacts a text that arrives in pieces, which may split a secret anywhere.
pub(crate) struct Redactor {
    spellings: Arc<[String]>,
    /// The tail of the input that may be the start of a secret: first as it arrived, and then with complete secrets
    /// masked.
    held: (Vec<u8>, Vec<u8>),
}

impl Redactor {
    pub(crate) fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let spell = |secret: &str| {
            let json = secret.replace('\\', "\\\\").replace('"', "\\\"");
            [secret.into(), utf8_percent_encode(secret, ESCAPED_IN_URLS).to_string(), json.replace('/', "\\/"), json]
        };
        let mut spellings: Vec<String> = secrets.into_iter().flat_map(spell).collect();
        spellings.sort();
        spellings.dedup();
        Self { spellings: spellings.into(), held: Default::default() }
    }

    /// Returns a redactor with the same secrets, for a new text.
    pub(crate) fn fresh(&self) -> Self {
        Self { spellings: self.spellings.clone(), held: Default::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.spellings.is_empty()
    }

    /// Takes the next piece, and returns the masked text that is safe to pass on. After the `last` piece nothing is
    /// held back.
    pub(crate) fn push(&mut self, piece: Bytes, last: bool) -> Bytes {
        if self.is_empty() {
            return piece;
        }
        let (mut text, mut masked) = std::mem::take(&mut self.held);
        text.extend_from_slice(&piece);
        masked.extend_from_slice(&piece);
        let mut safe = text.len();
        for secret in self.spellings.iter().map(String::as_bytes) {
            let mut from = 0;
            while let Some(start) = memmem::find(&text[from..], secret).map(|offset| from + offset) {
                masked[start..start + secret.len()].fill(b'*');
                from = start + 1;
            }
            let mut starts = text.len().saturating_sub(secret.len() - 1)..safe;
            safe = starts.find(|start| !last && secret.starts_with(&text[*start..])).unwrap_or(safe);
        }
        self.held = (text.split_off(safe), masked.split_off(safe));
        masked.into()
    }

    pub(crate) fn headers(&self, headers: &mut HeaderMap) {
        let reveals_secret = |name: &str| self.spellings.iter().any(|secret| name.contains(&secret.to_lowercase()));
        let revealing: Vec<_> = headers.keys().filter(|name| reveals_secret(name.as_str())).cloned().collect();
        revealing.into_iter().for_each(|name| drop(headers.remove(name)));
        for value in headers.values_mut().filter(|_| !self.is_empty()) {
            let masked = self.fresh().push(Bytes::copy_from_slice(value.as_bytes()), true);
            *value = HeaderValue::from_maybe_shared(masked).unwrap_or(HeaderValue::from_static("*"));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn pieces_are_masked_as_the_whole_text_is(
            secrets in prop::collection::vec("[ab]{1,4}", 1..3),
            pieces in prop::collection::vec("[abc]{0,5}", 0..10),
        ) {
            let mut redactor = Redactor::new(secrets.iter().map(String::as_str));
            let whole = redactor.fresh().push(pieces.concat().into(), true);
            let mut streamed: Vec<u8> = pieces.iter().flat_map(|piece| redactor.push(piece.clone().into(), false)).collect();
            streamed.extend(redactor.push(Bytes::new(), true));
            prop_assert_eq!(&streamed, &whole);
            prop_assert_eq!(whole.len(), pieces.concat().len());
            prop_assert!(secrets.iter().all(|secret| memmem::find(&whole, secret.as_bytes()).is_none()));
        }
    }

    #[test]
    fn a_secret_is_found_in_json_and_in_a_url() {
        assert_eq!(Redactor::new(["a/b"]).push(r#""a\/b" ?k=a%2Fb"#.into(), true), r#""****" ?k=*****"#);
    }
}
