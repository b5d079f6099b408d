//! The keys in `cluster.key_file`. There is one, or two while it is being rotated.

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};
use ax_engine::key_files::random;
use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

const SHORTEST: usize = 32;

#[derive(Clone, PartialEq)]
pub(crate) struct ClusterKey(Vec<u8>);

impl ClusterKey {
    /// Returns at least one key.
    pub(crate) fn read(path: &Path) -> anyhow::Result<Vec<Self>> {
        let (shown, fix) = (path.display(), "make one with `openssl rand -hex 32`, and give all servers the same");
        let bytes =
            fs::read(path).map_err(|error| anyhow::anyhow!("cannot read cluster.key_file {shown}: {error}; {fix}"))?;
        let keys = Self::split(&bytes);
        ensure!(
            !keys.is_empty() && keys.iter().all(|key| key.0.len() >= SHORTEST),
            "cluster.key_file {shown} has a key of fewer than {SHORTEST} bytes; {fix}"
        );
        Ok(keys)
    }

    /// A line of 64 hexadecimal digits or more is a key. So is all that lies between such lines, since a key may be any
    /// bytes.
    fn split(bytes: &[u8]) -> Vec<Self> {
        let is_key = |line: &[u8]| {
            line.trim_ascii().len() >= 2 * SHORTEST && line.trim_ascii().iter().all(u8::is_ascii_hexdigit)
        };
        let lines = Vec::from_iter(bytes.split_inclusive(|byte| *byte == b'\n'));
        let parts = lines.chunk_by(|one, next| !is_key(one) && !is_key(next));
        parts.map(|part| Self(part.concat().trim_ascii().into())).filter(|key| !key.0.is_empty()).collect()
    }

    /// A name for the key that gives nothing of it away.
    pub(super) fn name(&self) -> String {
        blake3::Hash::from(blake3::derive_key("ax 2026 the name of a cluster's key", &self.0)).to_hex()[..8].into()
    }

    pub(super) fn authority_seed(&self) -> [u8; 32] {
        blake3::derive_key("ax 2026 the authority of a cluster's servers", &self.0)
    }

    fn cipher(&self) -> anyhow::Result<LessSafeKey> {
        let key = UnboundKey::new(&CHACHA20_POLY1305, &blake3::derive_key("ax 2026 the keys in a database", &self.0));
        Ok(LessSafeKey::new(key.ok().context("cannot make a cipher")?))
    }

    pub(super) fn seal(&self, name: &str, mut bytes: Vec<u8>) -> anyhow::Result<String> {
        let nonce = random::<NONCE_LEN>()?;
        let sealed =
            self.cipher()?.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(name), &mut bytes);
        sealed.ok().context("cannot encrypt a key")?;
        Ok(BASE64.encode([&nonce, bytes.as_slice()].concat()))
    }

    pub(super) fn open(&self, name: &str, sealed: &str) -> anyhow::Result<Vec<u8>> {
        let (mut bytes, cipher) = (BASE64.decode(sealed)?, self.cipher()?);
        let opened = bytes.split_first_chunk_mut().and_then(|(nonce, rest)| {
            cipher.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(name), rest).ok()
        });
        Ok(opened
            .context("cluster.key_file is not the key of this database's cluster; give all servers the same")?
            .into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_of_hex_is_a_key_and_an_older_key_of_several_lines_stays_whole() {
        let (new, old) = ("a".repeat(64), format!("{0}\n{0}", "x".repeat(64)));
        let split = |text: String| Vec::from_iter(ClusterKey::split(text.as_bytes()).into_iter().map(|key| key.0));
        assert_eq!(split(format!("{new}\r\n\r\n{new}\r\n")), [new.as_bytes(); 2]);
        assert_eq!(split(format!("{new}\n{old}\n")), [new.as_bytes(), old.as_bytes()]);
        assert_eq!(split(format!("{old}\n")), [old.as_bytes()]);
    }
}
