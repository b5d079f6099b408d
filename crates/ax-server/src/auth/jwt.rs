//! Reads signed JSON Web Tokens, and checks their signatures against public keys.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey};
use serde::Deserialize;
use serde_json::{Map, Value};

pub(super) struct Jwt<'a> {
    header: Header,
    /// Worth nothing until [`Jwt::is_signed_by`] holds.
    pub(super) claims: Map<String, Value>,
    signed: &'a str,
    signature: Vec<u8>,
}

#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
    crit: Option<Value>,
}

/// A JSON Web Key.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Key {
    kty: String,
    kid: Option<String>,
    alg: Option<String>,
    r#use: Option<String>,
    crv: String,
    n: String,
    e: String,
    x: String,
    y: String,
}

fn decode(text: &str) -> Option<Vec<u8>> {
    BASE64_URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')).ok()
}

impl<'a> Jwt<'a> {
    pub(super) fn parse(token: &'a str) -> Option<Self> {
        let (signed, signature) = token.rsplit_once('.')?;
        let (header, claims) = signed.split_once('.')?;
        let header: Header = serde_json::from_slice(&decode(header)?).ok()?;
        let (claims, signature) = (serde_json::from_slice(&decode(claims)?).ok()?, decode(signature)?);
        // An extension that is marked as critical must be understood, and none is.
        header.crit.is_none().then_some(Self { header, claims, signed, signature })
    }

    pub(super) fn is_signed_by(&self, key: &Key) -> bool {
        let Header { alg, kid, .. } = &self.header;
        (kid.is_none() || key.kid.is_none() || *kid == key.kid)
            && key.alg.as_ref().is_none_or(|own| own == alg)
            && key.r#use.as_ref().is_none_or(|purpose| purpose == "sig")
            && self.verify(key).is_some()
    }

    /// The key's type limits the algorithm, so a token cannot choose `none` or a shared secret.
    fn verify(&self, key: &Key) -> Option<()> {
        let (message, signature) = (self.signed.as_bytes(), &self.signature[..]);
        let rsa = |parameters| {
            let number =
                |text| decode(text).map(|bytes| Vec::from_iter(bytes.into_iter().skip_while(|byte| *byte == 0)));
            RsaPublicKeyComponents { n: number(&key.n)?, e: number(&key.e)? }
                .verify(parameters, message, signature)
                .ok()
        };
        let curve = |algorithm: &'static signature::EcdsaVerificationAlgorithm| {
            let point = [vec![4], decode(&key.x)?, decode(&key.y)?].concat();
            UnparsedPublicKey::new(algorithm, point).verify(message, signature).ok()
        };
        match (key.kty.as_str(), key.crv.as_str(), self.header.alg.as_str()) {
            ("RSA", _, "RS256") => rsa(&signature::RSA_PKCS1_2048_8192_SHA256),
            ("RSA", _, "RS384") => rsa(&signature::RSA_PKCS1_2048_8192_SHA384),
            ("RSA", _, "RS512") => rsa(&signature::RSA_PKCS1_2048_8192_SHA512),
            ("RSA", _, "PS256") => rsa(&signature::RSA_PSS_2048_8192_SHA256),
            ("EC", "P-256", "ES256") => curve(&signature::ECDSA_P256_SHA256_FIXED),
            ("EC", "P-384", "ES384") => curve(&signature::ECDSA_P384_SHA384_FIXED),
            ("OKP", "Ed25519", "EdDSA") => {
                UnparsedPublicKey::new(&signature::ED25519, decode(&key.x)?).verify(message, signature).ok()
            }
            _ => None,
        }
    }
}
