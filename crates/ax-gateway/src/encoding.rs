//! Decompresses a body as it arrives, so that the gateway can read token usage and find echoed secrets in it.

use std::io::{self, Write};

use bytes::Bytes;
use flate2::write::{GzDecoder, ZlibDecoder};
use http::HeaderMap;
use http::header::CONTENT_ENCODING;

/// The largest size to which a body may decompress.
pub(crate) const MAX_DECODED: usize = 32 << 20;

pub(crate) enum Decoder {
    Plain,
    Gzip(Box<GzDecoder<Bounded>>),
    Deflate(Box<ZlibDecoder<Bounded>>),
    Zstd(Box<zstd::stream::write::Decoder<'static, Bounded>>),
}

#[derive(Default)]
pub(crate) struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if self.0.len() + data.len() > MAX_DECODED {
            return Err(io::Error::other("it expands to more than 32 MiB"));
        }
        self.0.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Decoder {
    /// Removes `Content-Encoding` from `headers`, and returns the decoder for that encoding.
    pub(crate) fn take(headers: &mut HeaderMap) -> io::Result<Self> {
        let names: Vec<_> =
            headers.get_all(CONTENT_ENCODING).iter().map(|name| name.as_bytes().to_ascii_lowercase()).collect();
        headers.remove(CONTENT_ENCODING);
        Ok(match names.join(&b',').as_slice() {
            b"" | b"identity" => Self::Plain,
            b"gzip" | b"x-gzip" => Self::Gzip(GzDecoder::new(Bounded::default()).into()),
            b"deflate" => Self::Deflate(ZlibDecoder::new(Bounded::default()).into()),
            b"zstd" => Self::Zstd(zstd::stream::write::Decoder::new(Bounded::default())?.into()),
            _ => return Err(io::Error::other("its Content-Encoding is none of gzip, deflate and zstd")),
        })
    }

    pub(crate) fn push(&mut self, data: Bytes) -> io::Result<Bytes> {
        let feed = |decoder: &mut dyn Write| decoder.write_all(&data).and_then(|()| decoder.flush());
        let plain = match self {
            Self::Plain => return Ok(data),
            Self::Gzip(decoder) => feed(decoder).map(|()| decoder.get_mut()),
            Self::Deflate(decoder) => feed(decoder).map(|()| decoder.get_mut()),
            Self::Zstd(decoder) => feed(decoder).map(|()| decoder.get_mut()),
        };
        Ok(std::mem::take(&mut plain?.0).into())
    }
}
