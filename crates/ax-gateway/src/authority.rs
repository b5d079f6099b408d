//! The certificate authority that sandboxes trust. Its key exists only in the server's memory.

use std::error::Error;
use std::sync::Arc;

use ax_core::egress::Host;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// The name of HTTP/2 in a TLS handshake.
pub(crate) const HTTP2_ALPN: &[u8] = b"h2";

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it builds without cmake")]
pub(crate) fn crypto_provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub(crate) fn new() -> Result<Self, rcgen::Error> {
        let mut params = CertificateParams::default();
        // An image's trust store outlives the server, and some clients tell authorities apart only by name, so each
        // authority gets a unique name.
        params.distinguished_name.push(DnType::CommonName, format!("ax gateway {}", uuid::Uuid::new_v4().simple()));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        CertifiedIssuer::self_signed(params, KeyPair::generate()?).map(Self)
    }

    pub(crate) fn certificate(&self) -> &CertificateDer<'static> {
        self.0.der()
    }

    /// Returns TLS settings with a new certificate for `host`, signed by this authority.
    pub(crate) fn server_config_for(&self, host: &Host) -> Result<Arc<ServerConfig>, Box<dyn Error + Send + Sync>> {
        let mut params = CertificateParams::new([host.bare()])?;
        params.distinguished_name.push(DnType::CommonName, "ax gateway for one host");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 and later verify strictly, and reject a certificate without this extension.
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let chain = vec![params.signed_by(&key, &self.0)?.der().clone()];
        let mut config = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
        // rustls picks the first of these that the client offers. HTTP/2 comes last, because the upstream server may
        // not speak it.
        config.alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into(), HTTP2_ALPN.into()];
        config.send_tls13_tickets = 0;
        Ok(config.into())
    }
}
