//! The keys that sign runs' tokens and certificates. They are kept beside the log, and not in it.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use anyhow::Context;
use ax_core::Timestamp;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse, ThumbprintHash};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SanType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::key_files::write_key;

/// A certificate is valid this much earlier than it was made, for a peer whose clock is behind.
const SKEW: Duration = Duration::from_secs(60);

pub(super) struct Signer {
    tokens: EncodingKey,
    /// The public half of `tokens`.
    pub(super) jwk: Jwk,
    authority: Issuer<'static, KeyPair>,
    /// The authority's certificate, in PEM.
    pub(super) bundle: String,
    /// The key for [`super::Identities::tag`], which is derived from the one for tokens.
    pub(super) tags: [u8; 32],
}

impl Signer {
    /// Reads the file that holds the token key, the CA's key and the CA's certificate. Creates the file if it is
    /// missing.
    pub(super) fn open(path: &Path) -> anyhow::Result<Self> {
        let text = match fs::read_to_string(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let text = new_keys()?;
                write_key(path, text.as_bytes())?;
                text
            }
            read => read?,
        };
        Self::parse(&text)
    }

    pub(super) fn parse(text: &str) -> anyhow::Result<Self> {
        let blocks = <[pem::Pem; 3]>::try_from(pem::parse_many(text)?);
        let [tokens, authority, certificate] = blocks.ok().context("it does not hold two keys and a certificate")?;
        let tags = blake3::derive_key("ax 2026 tags that a server checks itself", tokens.contents());
        let tokens = EncodingKey::from_ec_der(tokens.contents());
        let mut jwk =
            Jwk::from_encoding_key(&tokens, Algorithm::ES256).context("its first key is not one of the curve P-256")?;
        jwk.common.key_id = Some(jwk.thumbprint(ThumbprintHash::SHA256)?);
        jwk.common.public_key_use = Some(PublicKeyUse::Signature);
        let bundle = pem::encode_config(&certificate, pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF));
        let authority = Issuer::new(authority_params(), KeyPair::try_from(authority.contents())?);
        Ok(Self { tokens, jwk, authority, bundle, tags })
    }

    pub(super) fn sign(&self, claims: &impl Serialize) -> jsonwebtoken::errors::Result<String> {
        let header = Header { kid: self.jwk.common.key_id.clone(), ..Header::new(Algorithm::ES256) };
        jsonwebtoken::encode(&header, claims, &self.tokens)
    }

    /// Returns a token's claims if this key signed it. The expiry and the audience are not checked.
    pub(super) fn read<T: DeserializeOwned>(&self, token: &str) -> Option<T> {
        let any_claims = Validation { validate_exp: false, validate_aud: false, ..Validation::new(Algorithm::ES256) };
        Some(jsonwebtoken::decode(token, &DecodingKey::from_jwk(&self.jwk).ok()?, &any_claims).ok()?.claims)
    }

    /// Returns a new certificate followed by its private key, in PEM.
    pub(super) fn certify(&self, spiffe_id: &str, now: Timestamp, life: Duration) -> Result<String, rcgen::Error> {
        let now = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(now.as_second().unsigned_abs());
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, "ax");
        (params.not_before, params.not_after) = (now - SKEW, now + life);
        params.subject_alt_names = vec![SanType::URI(spiffe_id.try_into()?)];
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        Ok(params.signed_by(&key, &self.authority)?.pem() + &key.serialize_pem())
    }
}

/// Generates the contents of the file that [`Signer::open`] reads.
pub fn new_keys() -> Result<String, rcgen::Error> {
    let generate = || KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256);
    let (tokens, authority) = (generate()?, generate()?);
    let certificate = authority_params().self_signed(&authority)?;
    Ok([tokens.serialize_pem(), authority.serialize_pem(), certificate.pem()].concat())
}

/// Returns the CA's parameters. They must not change, because certificates name a stored CA by them.
fn authority_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "ax identity");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}
