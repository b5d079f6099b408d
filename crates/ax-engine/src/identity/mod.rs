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
    /// The keys in `path` are read or created on first use.
    own: OnceCell<Arc<[Signer]>>,
    /// A cluster's keys, which take their place.
    shared: Mutex<Option<Arc<[Signer]>>>,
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
        Self { settings, path: folder.join(KEYS), own: OnceCell::new(), shared: Mutex::default() }
    }

    /// Signs with the first of a cluster's sets of keys, and accepts and publishes all. Each is a text of [`new_keys`].
    pub fn use_keys<'a>(&self, texts: impl Iterator<Item = &'a str>) -> Result<()> {
        let signers = texts.map(Signer::parse).collect::<anyhow::Result<_>>();
        let damaged = |why| Error::Internal(format!("the cluster's keys for identities are damaged: {why}"));
        *self.shared.lock() = Some(signers.map_err(damaged)?);
        Ok(())
    }

    /// The first one signs.
    async fn signers(&self) -> Result<Arc<[Signer]>> {
        if let Some(shared) = self.shared.lock().clone() {
            return Ok(shared);
        }
        let path = self.path.clone();
        let open = move || {
            Signer::open(&path).map(|signer| Arc::from([signer])).map_err(|why| {
                let (path, fix) = (path.display(), "restore it, or remove it to have new keys made");
                Error::Internal(format!("cannot use {path}, the keys for identities: {why}; {fix}"))
            })
        };
        self.own.get_or_try_init(|| blocking(open)).await.cloned()
    }

    pub async fn key_set(&self) -> Result<Value> {
        let signers = self.signers().await?;
        Ok(json!({"keys": Vec::from_iter(signers.iter().map(|signer| &signer.jwk))}))
    }

    pub async fn bundle(&self) -> Result<String> {
        Ok(self.signers().await?.iter().map(|signer| signer.bundle.as_str()).collect())
    }

    /// Returns a token's claims if this server signed it, even if it has expired.
    pub async fn recognise(&self, token: &str) -> Result<Option<Claims>> {
        Ok(self.signers().await?.iter().find_map(|signer| signer.read(token)))
    }

    /// A secret that stands for `subject` and one `purpose`. All servers of a cluster work out the same, and nobody else
    /// can. Comparing two of them takes constant time.
    pub async fn tag(&self, purpose: &str, subject: &[u8]) -> Result<blake3::Hash> {
        Ok(self.accepted_tags(purpose, subject).await?[0])
    }

    /// The same under each key, of which a cluster has two while its key is being rotated.
    pub async fn accepted_tags(&self, purpose: &str, subject: &[u8]) -> Result<Vec<blake3::Hash>> {
        let message = [purpose.as_bytes(), b"\0", subject].concat();
        Ok(self.signers().await?.iter().map(|signer| blake3::keyed_hash(&signer.tags, &message)).collect())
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
        self.signers().await?[0].sign(&claims).map_err(|error| Error::Internal(format!("cannot sign a token: {error}")))
    }

    pub async fn certificate(&self, run: &Run) -> Result<String> {
        let (signers, subject) = (self.signers().await?, self.subject(run).await?);
        let certified = signers[0].certify(&subject.spiffe_id, now(), CERTIFICATE_LIFE);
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
