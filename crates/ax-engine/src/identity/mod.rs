//! Issues runs' identities: their SPIFFE IDs, as short-lived tokens and certificates.

mod signer;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ax_core::identity::Subject;
use ax_core::{Timestamp, later};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use self::signer::Signer;
pub use self::signer::new_keys;
use crate::clock::now;
use crate::error::{Error, Result, blocking};
use crate::run::Run;
use crate::settings::Settings;

pub const KEYS: &str = "identity.pem";
const TRUST_DOMAIN: &str = "ax.local";
/// The issuer's address for a server that has no port. It is where `ax serve` listens by default.
const ADDRESS: &str = "127.0.0.1:8494";
const TOKEN_LIFE: Duration = Duration::from_secs(5 * 60);
const CERTIFICATE_LIFE: Duration = Duration::from_secs(60 * 60);

pub struct Identities {
    settings: Arc<Settings>,
    path: PathBuf,
    /// The keys are read or created on first use.
    signer: OnceCell<Signer>,
}

#[derive(Serialize, Deserialize)]
pub struct Claims {
    iss: String,
    #[serde(flatten)]
    pub subject: Subject,
    /// One text, or a list of several.
    aud: Value,
    iat: i64,
    exp: i64,
    jti: uuid::Uuid,
}

impl Claims {
    pub fn is_good_for(&self, audience: &str) -> bool {
        let listed = self.aud.as_array().is_some_and(|all| all.iter().any(|one| one == audience));
        (self.aud == audience || listed) && now().as_second() < self.exp
    }
}

impl Identities {
    pub(crate) fn new(settings: Arc<Settings>, folder: &Path) -> Self {
        Self { settings, path: folder.join(KEYS), signer: OnceCell::new() }
    }

    async fn signer(&self) -> Result<&Signer> {
        let path = self.path.clone();
        let open = move || {
            Signer::open(&path).map_err(|why| {
                let (path, fix) = (path.display(), "restore it, or remove it to have new keys made");
                Error::Internal(format!("cannot use {path}, the keys for identities: {why}; {fix}"))
            })
        };
        self.signer.get_or_try_init(|| blocking(open)).await
    }

    pub async fn key_set(&self) -> Result<Value> {
        Ok(json!({"keys": [self.signer().await?.jwk]}))
    }

    pub async fn bundle(&self) -> Result<String> {
        Ok(self.signer().await?.bundle.clone())
    }

    /// Returns a token's claims if this server signed it, even if it has expired.
    pub async fn recognise(&self, token: &str) -> Result<Option<Claims>> {
        Ok(self.signer().await?.read(token))
    }

    /// A secret that stands for `subject` and one `purpose`. All servers of a cluster work out the same, and nobody else
    /// can. Comparing two of them takes constant time.
    pub async fn tag(&self, purpose: &str, subject: &[u8]) -> Result<blake3::Hash> {
        Ok(blake3::keyed_hash(&self.signer().await?.tags, &[purpose.as_bytes(), b"\0", subject].concat()))
    }

    pub fn issuer(&self) -> String {
        let config = self.settings.config();
        let configured =
            config.identity.issuer.clone().or_else(|| self.settings.url().filter(|url| url.contains("://")));
        configured.unwrap_or_else(|| format!("http://{}", self.settings.address.as_deref().unwrap_or(ADDRESS)))
    }

    /// Returns a run's identity. This takes no lock, so a stalled client blocks nothing.
    pub async fn subject(&self, run: &Run) -> Result<Subject> {
        let record = run.runs.store.get(run.id).await?.ok_or_else(|| Error::deleted(&run.name))?;
        let config = self.settings.config();
        let trust_domain = config.identity.trust_domain.as_deref().unwrap_or(TRUST_DOMAIN);
        Ok(Subject::of(trust_domain, &run.name, run.id, &record.summary))
    }

    pub async fn token(&self, run: &Run, audiences: &[String]) -> Result<String> {
        let claims = Claims {
            iss: self.issuer(),
            subject: self.subject(run).await?,
            aud: if let [only] = audiences { json!(only) } else { json!(audiences) },
            iat: now().as_second(),
            exp: later(now(), TOKEN_LIFE).as_second(),
            jti: uuid::Uuid::new_v4(),
        };
        self.signer().await?.sign(&claims).map_err(|error| Error::Internal(format!("cannot sign a token: {error}")))
    }

    pub async fn certificate(&self, run: &Run) -> Result<String> {
        let (signer, subject) = (self.signer().await?, self.subject(run).await?);
        let certified = signer.certify(&subject.spiffe_id, now(), CERTIFICATE_LIFE);
        certified.map_err(|error| Error::Internal(format!("cannot make a certificate: {error}")))
    }
}

/// The tokens that one gateway adds to requests. Each is used for half its life, because the gateway can mask only so
/// many different credentials.
#[derive(Default)]
pub(crate) struct Tokens(Mutex<HashMap<String, (Timestamp, String)>>);

impl Tokens {
    pub(crate) async fn get(&self, identities: &Identities, run: &Run, audience: &str) -> Result<String> {
        let known = self.0.lock().get(audience).cloned();
        if let Some((_, token)) = known.filter(|(until, _)| now() < *until) {
            return Ok(token);
        }
        let token = identities.token(run, &[audience.into()]).await?;
        self.0.lock().insert(audience.into(), (later(now(), TOKEN_LIFE / 2), token.clone()));
        Ok(token)
    }
}
