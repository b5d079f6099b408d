//! Takes a certificate out of a JDK's `cacerts`.

use sha1::{Digest, Sha1};

const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
const TRUSTED_CERTIFICATE: [u8; 4] = [0, 0, 0, 2];
/// The store's password in UTF-16, and a phrase that the format fixes.
const DIGEST_START: &[u8] = b"\0c\0h\0a\0n\0g\0e\0i\0tMighty Aphrodite";

/// Returns `store` without the DER `certificate`, or None unless it is a JKS file of certificates with the usual password.
pub(super) fn without(store: &[u8], certificate: &[u8]) -> Option<Vec<u8>> {
    let (content, _) = store.split_last_chunk::<20>()?;
    let (mut rest, mut entries) = (content.strip_prefix(&MAGIC_AND_VERSION)?.get(4..)?, Vec::new());
    while !rest.is_empty() {
        let after_date = after_text(rest.strip_prefix(&TRUSTED_CERTIFICATE)?)?.get(8..)?;
        let (length, bytes) = after_text(after_date)?.split_first_chunk::<4>()?;
        let next = bytes.get(usize::try_from(u32::from_be_bytes(*length)).ok()?..)?;
        entries.push(&rest[..rest.len() - next.len()]);
        rest = next;
    }
    if store_of(&entries)? != store {
        return None;
    }
    entries.retain(|entry| !entry.ends_with(certificate));
    store_of(&entries)
}

fn after_text(bytes: &[u8]) -> Option<&[u8]> {
    let (length, rest) = bytes.split_first_chunk::<2>()?;
    rest.get(usize::from(u16::from_be_bytes(*length))..)
}

fn store_of(entries: &[&[u8]]) -> Option<Vec<u8>> {
    let mut store = MAGIC_AND_VERSION.to_vec();
    store.extend(u32::try_from(entries.len()).ok()?.to_be_bytes());
    store.extend(entries.concat());
    let digest = Sha1::new().chain_update(DIGEST_START).chain_update(&store).finalize();
    store.extend_from_slice(&digest);
    Some(store)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: &[u8] = b"\0\0\0\x02\0\x01a12345678\0\x05X.509\0\0\0\x04ours";
    const THEIRS: &[u8] = b"\0\0\0\x02\0\x02bc12345678\0\x05X.509\0\0\0\x06theirs";

    #[test]
    fn a_store_loses_one_certificate_and_a_damaged_one_is_not_rewritten() {
        let mut store = store_of(&[THEIRS, OURS, THEIRS]).unwrap();
        assert_eq!(without(&store, b"ours"), store_of(&[THEIRS, THEIRS]));
        assert!((0..store.len()).all(|length| without(&store[..length], b"ours").is_none()));
        *store.last_mut().unwrap() ^= 1;
        assert_eq!(without(&store, b"ours"), None);
    }
}
