//! The keys that sign runs' tokens and certificates. They are kept beside the log, and not in it.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use anyhow::Context;
use ax_core::Timestamp;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SanType,
};
use ring::digest::{SHA256, digest};
use ring::rand::SystemRandom;
use ring::signature::{
    ECDSA_P256_SHA256_FIXED, ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair as _, UnparsedPublicKey,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::storage::write_key;

/// A certificate is valid this much earlier than it was made, for a peer whose clock is behind.
const SKEW: Duration = Duration::from_secs(60);

pub(super) struct Signer {
    tokens: EcdsaKeyPair,
    /// The public half of `tokens`.
    pub(super) jwk: Value,
    authority: Issuer<'static, KeyPair>,
    /// The authority's certificate, in PEM.
    pub(super) bundle: String,
}

impl Signer {
    /// The file has the tokens' key, the authority's key and its certificate. It is made if it is missing.
    pub(super) fn open(path: &Path) -> anyhow::Result<Self> {
        let text = match fs::read_to_string(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let text = new_keys()?;
                write_key(path, text.as_bytes())?;
                text
            }
            read => read?,
        };
        let blocks = <[pem::Pem; 3]>::try_from(pem::parse_many(text)?);
        let [tokens, authority, certificate] = blocks.ok().context("it does not hold two keys and a certificate")?;
        let tokens =
            EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, tokens.contents(), &SystemRandom::new());
        let tokens = tokens.ok().context("its first key is not one of the curve P-256")?;
        let (x, y) = tokens.public_key().as_ref()[1..].split_at(32);
        // These members, in this order, are what RFC 7638 takes the thumbprint of.
        let mut jwk = json!({"crv": "P-256", "kty": "EC", "x": BASE64.encode(x), "y": BASE64.encode(y)});
        jwk["kid"] = BASE64.encode(digest(&SHA256, jwk.to_string().as_bytes())).into();
        (jwk["use"], jwk["alg"]) = ("sig".into(), "ES256".into());
        let bundle = pem::encode_config(&certificate, pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF));
        let authority = Issuer::new(authority_params(), KeyPair::try_from(authority.contents())?);
        Ok(Self { tokens, jwk, authority, bundle })
    }

    pub(super) fn sign(&self, claims: &Value) -> io::Result<String> {
        let header = json!({"alg": "ES256", "typ": "JWT", "kid": self.jwk["kid"]});
        let signed = [&header, claims].map(|part| BASE64.encode(part.to_string())).join(".");
        let signature = self.tokens.sign(&SystemRandom::new(), signed.as_bytes());
        let signature = signature.map_err(|_| io::Error::other("the system gave no random bytes"))?;
        Ok(format!("{signed}.{}", BASE64.encode(signature)))
    }

    /// The claims of a token that this key signed, whatever they say.
    pub(super) fn read<T: DeserializeOwned>(&self, token: &str) -> Option<T> {
        let (signed, signature) = token.rsplit_once('.')?;
        let key = UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, self.tokens.public_key());
        key.verify(signed.as_bytes(), &BASE64.decode(signature).ok()?).ok()?;
        serde_json::from_slice(&BASE64.decode(signed.split_once('.')?.1).ok()?).ok()
    }

    /// A certificate and then its new key, in PEM.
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

/// As [`Signer::open`] reads them.
pub(crate) fn new_keys() -> Result<String, rcgen::Error> {
    let generate = || KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256);
    let (tokens, authority) = (generate()?, generate()?);
    let certificate = authority_params().self_signed(&authority)?;
    Ok([tokens.serialize_pem(), authority.serialize_pem(), certificate.pem()].concat())
}

/// Certificates name their issuer by these, so they must stay what a stored authority was made with.
fn authority_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "ax identity");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}
