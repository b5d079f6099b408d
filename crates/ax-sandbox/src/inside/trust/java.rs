//! Adds trusted certificates to a JDK's `cacerts`: a JKS file or, from Java 18 on, PKCS #12 without a password.

use sha1::{Digest, Sha1};
use yasna::models::ObjectIdentifier;
use yasna::{DERWriter, Tag};

const JKS_VERSION_2: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
const JKS_TRUSTED_CERTIFICATE: u32 = 2;
const JKS_DIGEST_BYTES: usize = 20;
/// The digest is of the password of every `cacerts` in UTF-16, of a phrase that the format fixes, and of the content.
const JKS_DIGEST_START: &[u8] = b"\0c\0h\0a\0n\0g\0e\0i\0tMighty Aphrodite";

const DATA: &[u64] = &[1, 2, 840, 113549, 1, 7, 1];
const CERTIFICATE_BAG: &[u64] = &[1, 2, 840, 113549, 1, 12, 10, 1, 3];
const X509_CERTIFICATE: &[u64] = &[1, 2, 840, 113549, 1, 9, 22, 1];
/// Java trusts only the certificates that have this attribute.
const TRUSTED_KEY_USAGE: &[u64] = &[2, 16, 840, 1, 113894, 746875, 1, 1];
const ANY_USAGE: &[u64] = &[2, 5, 29, 37, 0];

/// Returns `store` with the DER `certificates` that it lacks, or `None` if it lacks none or has another format.
pub(super) fn extended(store: &[u8], certificates: &[Vec<u8>]) -> Option<Vec<u8>> {
    let missing: Vec<&[u8]> =
        certificates.iter().map(Vec::as_slice).filter(|one| memchr::memmem::find(store, one).is_none()).collect();
    match store.strip_prefix(&JKS_VERSION_2) {
        _ if missing.is_empty() => None,
        Some(rest) => extended_jks(rest, &missing),
        None => extended_pkcs12(store, &missing),
    }
}

fn extended_jks(after_version: &[u8], certificates: &[&[u8]]) -> Option<Vec<u8>> {
    let (count, rest) = after_version.split_first_chunk()?;
    let (entries, _) = rest.split_last_chunk::<JKS_DIGEST_BYTES>()?;
    let count = u32::from_be_bytes(*count).checked_add(certificates.len().try_into().ok()?)?;
    let mut store = [&JKS_VERSION_2[..], &count.to_be_bytes(), entries].concat();
    let text = |text: &str| Some([&u16::try_from(text.len()).ok()?.to_be_bytes(), text.as_bytes()].concat());
    for certificate in certificates {
        let (alias, created) = (format!("ax-{}", &blake3::hash(certificate).to_hex()[..16]), [0; 8]);
        let length = u32::try_from(certificate.len()).ok()?.to_be_bytes();
        let kind = JKS_TRUSTED_CERTIFICATE.to_be_bytes();
        store.extend([&kind[..], &text(&alias)?, &created, &text("X.509")?, &length, certificate].concat());
    }
    let digest = Sha1::new().chain_update(JKS_DIGEST_START).chain_update(&store).finalize();
    store.extend_from_slice(&digest);
    Some(store)
}

/// A store with a password has a third part, its MAC, and so is not read.
fn extended_pkcs12(store: &[u8], certificates: &[&[u8]]) -> Option<Vec<u8>> {
    let safes = yasna::parse_der(store, |file| {
        file.read_sequence(|file| {
            file.next().read_u8()?;
            file.next().read_sequence(|data| {
                data.next().read_oid()?;
                data.next().read_tagged(Tag::context(0), |content| content.read_bytes())
            })
        })
    });
    let safes = yasna::parse_der(&safes.ok()?, |safes| safes.collect_sequence_of(|safe| safe.read_der())).ok()?;
    let bags = yasna::construct_der(|bags| {
        bags.write_sequence(|bags| certificates.iter().for_each(|certificate| write_bag(bags.next(), certificate)));
    });
    let safes = yasna::construct_der(|all| {
        all.write_sequence(|all| {
            safes.iter().for_each(|safe| all.next().write_der(safe));
            write_typed(all.next(), DATA, &bags);
        });
    });
    Some(yasna::construct_der(|file| {
        file.write_sequence(|file| {
            file.next().write_u8(3);
            write_typed(file.next(), DATA, &safes);
        });
    }))
}

fn write_bag(bag: DERWriter<'_>, certificate: &[u8]) {
    bag.write_sequence(|bag| {
        bag.next().write_oid(&ObjectIdentifier::from_slice(CERTIFICATE_BAG));
        bag.next().write_tagged(Tag::context(0), |value| write_typed(value, X509_CERTIFICATE, certificate));
        bag.next().write_set(|attributes| {
            attributes.next().write_sequence(|attribute| {
                attribute.next().write_oid(&ObjectIdentifier::from_slice(TRUSTED_KEY_USAGE));
                attribute.next().write_set(|usages| usages.next().write_oid(&ObjectIdentifier::from_slice(ANY_USAGE)));
            });
        });
    });
}

/// Writes `bytes`, after the identifier of what they hold.
fn write_typed(writer: DERWriter<'_>, kind: &[u64], bytes: &[u8]) {
    writer.write_sequence(|pair| {
        pair.next().write_oid(&ObjectIdentifier::from_slice(kind));
        pair.next().write_tagged(Tag::context(0), |content| content.write_bytes(bytes));
    });
}
