//! Callers who bring a token from an OpenID Connect issuer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use ax_config::{Oidc, is_private_url};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use jsonwebtoken::{DecodingKey, Validation};
use parking_lot::Mutex;
use serde_json::{Map, Value};

use super::tls;
use crate::error::{Result, unauthenticated};

/// After this long the keys are fetched again, in the background. While that fails, the old ones serve.
const FRESH: Duration = Duration::from_secs(300);
/// Tokens with unknown keys cause at most one fetch in this time.
const PAUSE: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(10);
/// How far the issuer's clock may be from ours, in seconds.
const SKEW: u64 = 30;
const LARGEST_DOCUMENT: usize = 1 << 20;
const UNSIGNED: &str = "is not signed by a key of its issuer";

type Claims = Map<String, Value>;

pub(super) struct Issuer {
    pub(super) settings: Oidc,
    client: reqwest::Client,
    keys: Mutex<Arc<Vec<Jwk>>>,
    /// When the last fetch ended, and whether it succeeded. The lock is held during a fetch.
    fetched: tokio::sync::Mutex<Option<(Instant, bool)>>,
}

impl Issuer {
    pub(super) fn new(settings: Oidc) -> anyhow::Result<Self> {
        let mut client = ax_agents::web::builder().timeout(TIMEOUT);
        if let Some(path) = &settings.ca_file {
            let roots = tls::certificates(&tls::read(path)?, path)?;
            let roots: Result<Vec<_>, _> = roots.iter().map(|root| reqwest::Certificate::from_der(root)).collect();
            client = client.tls_certs_only(roots?);
        }
        Ok(Self { settings, client: client.build()?, keys: Mutex::default(), fetched: Default::default() })
    }

    /// Checks a token, and returns its user and their groups.
    pub(super) async fn subjects(self: &Arc<Self>, token: &str) -> Result<Vec<String>> {
        let refuse = |why: &str| unauthenticated(format!("the OIDC token {why}"));
        let mut claims = self.verify(token).map_err(|why| refuse(&why))?;
        if claims.is_none() {
            let has_current_keys = self.refresh().await;
            claims = self.verify(token).map_err(|why| refuse(&why))?;
            if claims.is_none() && !has_current_keys {
                return Err(refuse(
                    "cannot be checked, as the server cannot fetch its issuer's keys; see the server's messages",
                ));
            }
        } else if self.fetched.try_lock().is_ok_and(|last| last.is_none_or(|(time, _)| time.elapsed() > FRESH)) {
            let issuer = self.clone();
            tokio::spawn(async move { issuer.refresh().await });
        }
        subjects(&self.settings, &claims.ok_or_else(|| refuse(UNSIGNED))?).map_err(|why| refuse(&why))
    }

    /// Returns the token's claims, or None if no known key has signed it. The error says what else is wrong with it.
    fn verify(&self, token: &str) -> Result<Option<Claims>, String> {
        let (Oidc { issuer, audience, .. }, keys) = (&self.settings, self.keys.lock().clone());
        let header = jsonwebtoken::decode_header(token).map_err(|_| UNSIGNED)?;
        let mut validation =
            Validation { leeway: SKEW, validate_nbf: true, validate_aud: false, ..Validation::new(header.alg) };
        validation.set_required_spec_claims(&["exp", "iss"]);
        validation.set_issuer(&[issuer]);
        let fits = |Jwk { common, .. }: &&Jwk| {
            (header.kid.is_none() || common.key_id.is_none() || header.kid == common.key_id)
                && common.key_algorithm.is_none_or(|own| own == header.alg.into())
        };
        for key in keys.iter().filter(fits).filter_map(|key| DecodingKey::from_jwk(key).ok()) {
            let error = match jsonwebtoken::decode(token, &key, &validation) {
                Ok(verified) if is_for(audience, &verified.claims) => return Ok(Some(verified.claims)),
                Ok(_) => ErrorKind::InvalidAudience,
                Err(error) => error.into_kind(),
            };
            let claim = match &error {
                ErrorKind::MissingRequiredClaim(claim) | ErrorKind::InvalidClaimFormat(claim) => claim,
                ErrorKind::ExpiredSignature => "exp",
                ErrorKind::ImmatureSignature => "nbf",
                ErrorKind::InvalidIssuer => "iss",
                ErrorKind::InvalidAudience => "aud",
                _ => continue,
            };
            return Err(match claim {
                "exp" => "has expired; get a new one".into(),
                "nbf" => "is not valid yet".into(),
                "iss" => format!("is not from {issuer}"),
                _ => format!("is not for the audience {audience:?}"),
            });
        }
        Ok(None)
    }

    /// Fetches the issuer's keys, unless that was just tried, and returns whether the keys are current.
    async fn refresh(&self) -> bool {
        let mut fetched = self.fetched.lock().await;
        if let Some((_, worked)) = fetched.filter(|(time, _)| time.elapsed() < PAUSE) {
            return worked;
        }
        let result = self.fetch_keys().await.map(|keys| *self.keys.lock() = Arc::new(keys));
        if let Err(error) = &result {
            tracing::error!("cannot fetch the keys of {}: {error:#}", self.settings.issuer);
        }
        fetched.insert((Instant::now(), result.is_ok())).1
    }

    async fn fetch_keys(&self) -> anyhow::Result<Vec<Jwk>> {
        let issuer = &self.settings.issuer;
        let discovery = self.get(&format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'))).await?;
        ensure!(discovery["issuer"] == **issuer, "it calls itself {}", discovery["issuer"]);
        let url =
            discovery["jwks_uri"].as_str().filter(|url| is_private_url(url)).context("it has no https jwks_uri")?;
        let Value::Array(keys) = self.get(url).await?["keys"].take() else { anyhow::bail!("{url} has no keys") };
        // Anybody could sign with a shared secret that is published.
        let can_verify = |key: &Jwk| {
            !matches!(key.algorithm, AlgorithmParameters::OctetKey(_))
                && key.common.public_key_use.as_ref().is_none_or(|purpose| *purpose == PublicKeyUse::Signature)
        };
        Ok(keys.into_iter().filter_map(|key| serde_json::from_value(key).ok()).filter(can_verify).collect())
    }

    async fn get(&self, url: &str) -> anyhow::Result<Value> {
        let (mut response, mut body) = (self.client.get(url).send().await?.error_for_status()?, Vec::new());
        while let Some(chunk) = response.chunk().await? {
            body.extend(chunk);
            ensure!(body.len() <= LARGEST_DOCUMENT, "{url} is over 1 MiB");
        }
        let object: Map<String, Value> = serde_json::from_slice(&body).with_context(|| format!("{url} is not JSON"))?;
        Ok(object.into())
    }
}

/// Amazon Cognito's access tokens have no `aud`, and name the client in `client_id`. That never overrules an `aud`.
fn is_for(audience: &str, claims: &Claims) -> bool {
    match claims.get("aud").or(claims.get("client_id")) {
        Some(Value::Array(all)) => all.iter().any(|one| one == audience),
        one => one.is_some_and(|one| one == audience),
    }
}

/// The user and their groups, or what is wrong with the token.
fn subjects(settings: &Oidc, claims: &Claims) -> Result<Vec<String>, String> {
    let claim = |name: &str| claims.get(name).unwrap_or(&Value::Null);
    let texts = |name: &str| match claim(name) {
        Value::Array(items) => items.iter().filter_map(Value::as_str).collect(),
        one => Vec::from_iter(one.as_str()),
    };
    // Some issuers, such as Cognito and Apple, write the flag as text.
    let verified = claim("email_verified");
    if settings.user_claim == "email" && !(verified.is_null() || verified == true || verified == "true") {
        return Err("has an email address that is not verified".into());
    }
    let user = claim(&settings.user_claim).as_str().filter(|user| !user.is_empty());
    let user = user.ok_or_else(|| format!("has no claim {:?}", settings.user_claim))?;
    let groups = texts(&settings.groups_claim).into_iter().map(|group| format!("group:{group}"));
    Ok([format!("oidc:{user}")].into_iter().chain(groups).collect())
}
