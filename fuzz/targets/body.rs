//! A body that is decompressed and searched for secrets as it passes.
#![no_main]

#[path = "../../crates/ax-gateway/src/encoding.rs"]
mod encoding;
#[path = "../../crates/ax-gateway/src/redact.rs"]
mod redact;

use bytes::Bytes;
use http::header::CONTENT_ENCODING;

const SECRET: &str = "s3c/s3cret";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [kind, size, body @ ..] = input else { return };
    let name = ["identity", "gzip", "deflate", "zstd"][usize::from(*kind) % 4];
    let mut headers = http::HeaderMap::from_iter([(CONTENT_ENCODING, name.parse().unwrap())]);
    let (mut decoder, mut redactor) = (encoding::Decoder::take(&mut headers).unwrap(), redact::Redactor::new([SECRET]));
    let (mut length, mut passed) = (0, Vec::new());
    for piece in body.chunks(usize::from(*size) + 1) {
        let Ok(plain) = decoder.push(Bytes::copy_from_slice(piece)) else { break };
        length += plain.len();
        passed.extend_from_slice(&redactor.push(plain, false));
    }
    passed.extend_from_slice(&redactor.push(Bytes::new(), true));
    assert_eq!((passed.len(), memchr::memmem::find(&passed, SECRET.as_bytes())), (length, None));
});
