//! TLS to PostgreSQL, which verifies what libpq would.
//!
//! The web's rules are tried first. PostgreSQL's manual makes certificates that those refuse: of X.509 version 1, or an
//! authority's own, and with the host only in their common name. They are accepted from the file in `sslrootcert`.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{
    CertificateDer, PrivateKeyDer, ServerName, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, UnixTime,
};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use x509_cert::der::oid::db::{rfc4519, rfc5280};
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::{BasicConstraints, KeyUsage, SubjectAltName};
use x509_cert::{Certificate, Version};

/// The most authorities between a server's certificate and a root.
const LONGEST_CHAIN: u8 = 6;

pub(super) struct Tls {
    mode: String,
    root: Option<String>,
    certificate: Option<String>,
    key: Option<String>,
    sends_name: bool,
    /// The oldest and the newest version of TLS to speak.
    versions: [Option<String>; 2],
}

impl Tls {
    /// `take` gives the value of a parameter of the DSN.
    pub(super) fn take(mode: String, mut take: impl FnMut(&str) -> Option<String>) -> Self {
        let [root, certificate, key, sni] = ["sslrootcert", "sslcert", "sslkey", "sslsni"].map(&mut take);
        let versions = ["ssl_min_protocol_version", "ssl_max_protocol_version"].map(take);
        Self { mode, root, certificate, key, sends_name: sni.as_deref() != Some("0"), versions }
    }

    pub(super) fn client(&self) -> Result<ClientConfig, String> {
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but it builds without cmake")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let (roots, is_file) = match self.root.as_deref() {
            _ if self.mode == "disable" => (None, false),
            None if !self.mode.starts_with("verify") => (None, false),
            None | Some("system") => (Some(rustls_native_certs::load_native_certs().certs), false),
            Some(path) => (Some(certificates("sslrootcert", path)?), true),
        };
        let named = roots.iter().flatten().filter(|_| is_file).filter_map(|root| Certificate::from_der(root).ok());
        let named_roots = named.collect();
        let web = roots.map(|roots| {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(roots);
            let built = WebPkiServerVerifier::builder_with_provider(store.into(), provider.clone()).build();
            built.map_err(|_| "there is no authority to verify the server with; name one with sslrootcert")
        });
        let verifier = Verifier {
            web: web.transpose()?,
            named_roots,
            checks_name: self.mode == "verify-full",
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&self.versions()?);
        let builder = builder.map_err(|error| error.to_string())?;
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match (&self.certificate, &self.key) {
            (None, None) => builder.with_no_client_auth(),
            (Some(certificate), Some(path)) => {
                let key =
                    PrivateKeyDer::from_pem_file(path).map_err(|why| format!("cannot read sslkey {path}: {why}"))?;
                let key = provider.key_provider.load_private_key(key);
                let key = key.map_err(|why| format!("cannot use sslkey {path}: {why}"))?;
                // `with_client_auth_cert` would refuse a certificate of version 1.
                let own = CertifiedKey::new(certificates("sslcert", certificate)?, key);
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own)))
            }
            _ => return Err("sslcert and sslkey go together; set both".into()),
        };
        (config.enable_sni, config.alpn_protocols) = (self.sends_name, vec![b"postgresql".into()]);
        Ok(config)
    }

    fn versions(&self) -> Result<Vec<&'static rustls::SupportedProtocolVersion>, String> {
        const NAMES: [&str; 4] = ["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];
        let rank = |given: &Option<String>, default: usize| match given {
            Some(given) => NAMES.iter().position(|name| name.eq_ignore_ascii_case(given)),
            None => Some(default),
        };
        let wanted = rank(&self.versions[0], 0).zip(rank(&self.versions[1], 3));
        let is_wanted = |own: usize| wanted.is_some_and(|(oldest, newest)| (oldest..=newest).contains(&own));
        let spoken = [(2, &TLS12), (3, &TLS13)].into_iter().filter(|(own, _)| is_wanted(*own));
        Some(Vec::from_iter(spoken.map(|(_, version)| version)))
            .filter(|versions| !versions.is_empty())
            .ok_or_else(|| "ssl_min_protocol_version and ssl_max_protocol_version must allow TLSv1.2 or TLSv1.3".into())
    }
}

fn certificates(key: &str, path: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    read.map_err(|error| format!("cannot read {key} {path}: {error}"))
}

/// Verifies as much as the `sslmode` asks for: nothing, the certificate chain, or the host name too.
#[derive(Debug)]
struct Verifier {
    web: Option<Arc<WebPkiServerVerifier>>,
    /// The certificates in the file that `sslrootcert` names.
    named_roots: Vec<Certificate>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// Whether a chain leads from `own` to a named root. `below` counts the authorities that it has passed.
    fn leads_to_root(&self, own: &Certificate, others: &[Certificate], now: UnixTime, below: u8) -> bool {
        let has_signed = |issuer: &&Certificate| {
            let (Ok(signed), Some(signature)) = (own.tbs_certificate.to_der(), own.signature.as_bytes()) else {
                return false;
            };
            issuer.tbs_certificate.subject == own.tbs_certificate.issuer
                && is_current(issuer, now)
                && is_signed_by(issuer, self.algorithms.all, &signed, signature)
        };
        let may_be_root = |root: &Certificate| is_version_1(root) || may_sign(root, below);
        if self.named_roots.iter().filter(has_signed).any(may_be_root) {
            return true;
        }
        let next = others.iter().filter(has_signed).find(|issuer| *issuer != own && may_sign(issuer, below));
        below < LONGEST_CHAIN && next.is_some_and(|issuer| self.leads_to_root(issuer, others, now, below + 1))
    }
}

fn is_version_1(certificate: &Certificate) -> bool {
    certificate.tbs_certificate.version == Version::V1
}

fn is_current(certificate: &Certificate, now: UnixTime) -> bool {
    let validity = certificate.tbs_certificate.validity;
    let [first, last] = [validity.not_before, validity.not_after].map(|time| time.to_unix_duration().as_secs());
    (first..=last).contains(&now.as_secs())
}

/// Whether it is an authority with no limit that would have to be checked, but for the length of its chains.
fn may_sign(issuer: &Certificate, below: u8) -> bool {
    let fields = &issuer.tbs_certificate;
    let is_understood = fields.extensions.iter().flatten().all(|extension| match extension.extn_id {
        id if id == rfc5280::ID_CE_BASIC_CONSTRAINTS || id == rfc5280::ID_CE_KEY_USAGE => true,
        id => !extension.critical && id != rfc5280::ID_CE_NAME_CONSTRAINTS,
    });
    let is_authority = fields.get::<BasicConstraints>().ok().flatten().is_some_and(|(_, constraints)| {
        constraints.ca && constraints.path_len_constraint.is_none_or(|longest| below <= longest)
    });
    let has_usage = fields.get::<KeyUsage>().is_ok_and(|usage| usage.is_none_or(|(_, usage)| usage.key_cert_sign()));
    is_understood && is_authority && has_usage
}

fn is_signed_by(
    signer: &Certificate,
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> bool {
    let Ok(key) = signer.tbs_certificate.subject_public_key_info.to_der() else { return false };
    webpki::RawPublicKeyEntity::try_from(&SubjectPublicKeyInfoDer::from(key)).is_ok_and(|key| {
        algorithms.iter().any(|algorithm| key.verify_signature(*algorithm, message, signature).is_ok())
    })
}

/// The common name counts only in a certificate that has no alternative names.
fn is_for(der: &CertificateDer<'_>, own: &Certificate, name: &ServerName<'_>) -> bool {
    if !matches!(own.tbs_certificate.get::<SubjectAltName>(), Ok(None)) {
        return webpki::EndEntityCert::try_from(der)
            .is_ok_and(|own| own.verify_is_valid_for_subject_name(name).is_ok());
    }
    let host = name.to_str();
    let wildcard = host.split_once('.').filter(|_| matches!(name, ServerName::DnsName(_)));
    let wildcard = wildcard.map(|(_, domain)| format!("*.{domain}"));
    let mut fields = own.tbs_certificate.subject.0.iter().flat_map(|part| part.0.iter());
    fields.find(|field| field.oid == rfc4519::CN).is_some_and(|common| {
        let mut accepted = [Some(&*host), wildcard.as_deref()].into_iter().flatten();
        accepted.any(|accepted| common.value.value().eq_ignore_ascii_case(accepted.as_bytes()))
    })
}

impl Verifier {
    /// Checks the handshake's signature, or returns None unless the certificate is of version 1.
    fn verify_for_version_1(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Option<Result<HandshakeSignatureValid, rustls::Error>> {
        let own = Certificate::from_der(certificate).ok().filter(is_version_1)?;
        let of_scheme = self.algorithms.mapping.iter().find(|(scheme, _)| *scheme == signed.scheme);
        let is_valid =
            of_scheme.is_some_and(|(_, algorithms)| is_signed_by(&own, algorithms, message, signed.signature()));
        Some(is_valid.then(HandshakeSignatureValid::assertion).ok_or_else(|| CertificateError::BadSignature.into()))
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        let verified = self.web.as_ref().map(|web| web.verify_server_cert(der, others, name, ocsp, now));
        let Some(Err(refusal)) = verified else { return Ok(ServerCertVerified::assertion()) };
        // The name is checked last, so this error means that the chain is valid.
        let has_chain =
            matches!(refusal, rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }));
        if has_chain && !self.checks_name {
            return Ok(ServerCertVerified::assertion());
        }
        let Ok(own) = Certificate::from_der(der) else { return Err(refusal) };
        let others = Vec::from_iter(others.iter().filter_map(|other| Certificate::from_der(other).ok()));
        let is_trusted = (has_chain && !self.named_roots.is_empty())
            || self.named_roots.contains(&own)
            || (is_version_1(&own) && self.leads_to_root(&own, &others, now, 0));
        match is_trusted {
            false if is_version_1(&own) => Err(CertificateError::UnknownIssuer.into()),
            false => Err(refusal),
            true if !is_current(&own, now) => Err(CertificateError::Expired.into()),
            true if self.checks_name && !is_for(der, &own, name) => Err(NotValidForName.into()),
            true => Ok(ServerCertVerified::assertion()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verify_for_version_1(message, certificate, signature)
            .unwrap_or_else(|| verify_tls12_signature(message, certificate, signature, &self.algorithms))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verify_for_version_1(message, certificate, signature)
            .unwrap_or_else(|| verify_tls13_signature(message, certificate, signature, &self.algorithms))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
