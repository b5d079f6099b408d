//! The server's side of TLS, and the names in a client's certificate.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use ax_config::Tls;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

const COMMON_NAME: [u64; 4] = [2, 5, 4, 3];
const ORGANIZATION: [u64; 4] = [2, 5, 4, 10];

pub(crate) struct Identity {
    pub(crate) acceptor: TlsAcceptor,
    /// The hashes of the certificate, key and client CA files.
    digests: [blake3::Hash; 3],
}

pub(super) fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Reads a key or a token. Fails if the file is in a part of the machine that sandboxes can see.
pub(super) fn read_secret(path: &Path) -> anyhow::Result<Vec<u8>> {
    let is_shown = |real: PathBuf| ["/usr", "/etc/ssl/certs"].iter().any(|folder| real.starts_with(folder));
    ensure!(!path.canonicalize().is_ok_and(is_shown), "sandboxes can see {}; move it to /etc/ax", path.display());
    read(path)
}

pub(super) fn certificates(pem: &[u8], path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem);
    let all: Vec<_> = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().unwrap_or_default();
    ensure!(!all.is_empty(), "{} holds no certificate in PEM", path.display());
    Ok(all)
}

impl Identity {
    /// Returns `old` if the files are as they were, which keeps clients' sessions.
    pub(super) fn read(tls: &Tls, clients: Option<&Path>, old: Option<&Arc<Self>>) -> anyhow::Result<Arc<Self>> {
        let (chain, key) = (read(&tls.cert_file)?, read_secret(&tls.key_file)?);
        let authorities = clients.map(read).transpose()?.unwrap_or_default();
        let digests = [&chain, &key, &authorities].map(|bytes| blake3::hash(bytes));
        if let Some(old) = old.filter(|old| old.digests == digests) {
            return Ok(old.clone());
        }
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but it builds without cmake")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let verifier = match clients {
            Some(path) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(certificates(&authorities, path)?);
                // A client without a certificate may still have a token.
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                    .allow_unauthenticated()
                    .build()
                    .with_context(|| format!("cannot use {}", path.display()))?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let (key_file, cert_file) = (tls.key_file.display(), tls.cert_file.display());
        let key = PrivateKeyDer::from_pem_slice(key.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&key)).ok();
        let key = key.with_context(|| format!("{key_file} holds no private key in PEM without a passphrase"))?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(certificates(&chain, &tls.cert_file)?, key)
            .with_context(|| format!("cannot use {key_file} with {cert_file}"))?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(Self { acceptor: Arc::new(config).into(), digests }))
    }
}

/// Returns a certificate's subjects: the common name, then URIs such as SPIFFE ids, then organisations as groups.
pub(crate) fn subjects(certificate: &CertificateDer<'_>) -> Vec<String> {
    let Ok(certificate) = webpki::EndEntityCert::try_from(certificate) else { return Vec::new() };
    let mut attributes = Vec::new();
    let name =
        yasna::construct_der(|writer| writer.write_sequence(|items| items.next().write_der(certificate.subject())));
    let read = yasna::parse_der(&name, |name| {
        name.read_sequence_of(|part| {
            part.read_set_of(|attribute| {
                let pair =
                    attribute.read_sequence(|pair| Ok((pair.next().read_oid()?, pair.next().read_tagged_der()?)));
                pair.map(|pair| attributes.push(pair))
            })
        })
    });
    let values = |kind: [u64; 4]| {
        let found = attributes.iter().filter(move |(id, _)| *id.components() == kind);
        found.filter_map(|(_, value)| value.as_str())
    };
    let names = values(COMMON_NAME).chain(certificate.valid_uri_names()).map(|name| format!("cert:{name}"));
    let names: Vec<_> = names.collect();
    // A certificate needs a name, so that the log can say who made a request.
    if read.is_err() || names.is_empty() {
        return Vec::new();
    }
    names.into_iter().chain(values(ORGANIZATION).map(|name| format!("group:{name}"))).collect()
}
