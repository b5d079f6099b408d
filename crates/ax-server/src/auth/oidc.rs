//! Callers who bring a token from an OpenID Connect issuer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use ax_config::{Oidc, is_private_url};
use ax_core::Timestamp;
use parking_lot::Mutex;
use serde_json::{Map, Value};

use super::jwt::{Jwt, Key};
use super::tls;
use crate::error::{Error, Result};

/// After this long the keys are fetched again, in the background. While that fails, the old ones serve.
const FRESH: Duration = Duration::from_secs(300);
/// Tokens with unknown keys cause at most one fetch in this time.
const PAUSE: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(10);
/// How far the issuer's clock may be from ours, in seconds.
const SKEW: f64 = 30.0;
const LARGEST_DOCUMENT: usize = 1 << 20;

pub(super) struct Issuer {
    pub(super) settings: Oidc,
    client: reqwest::Client,
    keys: Mutex<Arc<Vec<Key>>>,
    /// When the last fetch ended, and whether it worked. It is held for the length of one.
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

    pub(super) async fn subjects(self: &Arc<Self>, token: &str) -> Result<Vec<String>> {
        let refuse = |why: &str| Error::Unauthenticated(format!("the OIDC token {why}"));
        let token = Jwt::parse(token).ok_or_else(|| refuse("is not a signed JWT"))?;
        let now = Timestamp::now().as_duration().as_secs_f64();
        let subjects = subjects(&self.settings, &token.claims, now).map_err(|why| refuse(&why))?;
        let is_signed = || {
            let keys = self.keys.lock().clone();
            keys.iter().any(|key| token.is_signed_by(key))
        };
        if is_signed() {
            if self.fetched.try_lock().is_ok_and(|last| last.is_none_or(|(time, _)| time.elapsed() > FRESH)) {
                let issuer = self.clone();
                tokio::spawn(async move { issuer.refresh().await });
            }
            return Ok(subjects);
        }
        match self.refresh().await {
            _ if is_signed() => Ok(subjects),
            true => Err(refuse("is not signed by a key of its issuer")),
            false => Err(refuse(
                "cannot be checked, as the server cannot fetch its issuer's keys; see the server's messages",
            )),
        }
    }

    /// Says whether the keys are those that the issuer has now.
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

    async fn fetch_keys(&self) -> anyhow::Result<Vec<Key>> {
        let issuer = &self.settings.issuer;
        let discovery = self.get(&format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'))).await?;
        ensure!(discovery["issuer"] == **issuer, "it calls itself {}", discovery["issuer"]);
        let url =
            discovery["jwks_uri"].as_str().filter(|url| is_private_url(url)).context("it has no https jwks_uri")?;
        let Value::Array(keys) = self.get(url).await?["keys"].take() else { anyhow::bail!("{url} has no keys") };
        Ok(keys.into_iter().filter_map(|key| serde_json::from_value(key).ok()).collect())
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

/// The user and their groups, or what is wrong with the token.
fn subjects(settings: &Oidc, claims: &Map<String, Value>, now: f64) -> Result<Vec<String>, String> {
    let claim = |name: &str| claims.get(name).unwrap_or(&Value::Null);
    let texts = |name: &str| match claim(name) {
        Value::Array(items) => items.iter().filter_map(Value::as_str).collect(),
        one => Vec::from_iter(one.as_str()),
    };
    if *claim("iss") != *settings.issuer {
        return Err(format!("is not from {}", settings.issuer));
    } else if !texts("aud").contains(&settings.audience.as_str()) {
        return Err(format!("is not for the audience {:?}", settings.audience));
    } else if claim("exp").as_f64().is_none_or(|end| end + SKEW < now) {
        return Err("has expired; get a new one".into());
    } else if !claim("nbf").is_null() && claim("nbf").as_f64().is_none_or(|start| start - SKEW > now) {
        return Err("is not valid yet".into());
    } else if settings.user_claim == "email" && !matches!(claim("email_verified"), Value::Null | Value::Bool(true)) {
        return Err("has an email address that is not verified".into());
    }
    let user = claim(&settings.user_claim).as_str().filter(|user| !user.is_empty());
    let user = user.ok_or_else(|| format!("has no claim {:?}", settings.user_claim))?;
    let groups = texts(&settings.groups_claim).into_iter().map(|group| format!("group:{group}"));
    Ok([format!("oidc:{user}")].into_iter().chain(groups).collect())
}
