//! The access policy: tokens, roles, certificates and quotas, kept up to date with ax.yaml and the files that it names.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use ax_config::home::Home;
use ax_config::{Auth, Config, Quotas, Tls, Token};
use ax_core::access::Principal;
use ax_engine::settings::{Settings, Tenancy};
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use tokio::sync::watch;

use super::oidc::Issuer;
use super::tls::{Identity, read_secret};
use crate::error::{Result, unauthenticated};

/// How long an edit may go unnoticed.
const FRESH: Duration = Duration::from_secs(1);
const SHORTEST_TOKEN: usize = 16;

/// Holds the current policy, and follows the edits to it.
pub(crate) struct Gatekeeper {
    settings: Arc<Settings>,
    /// The ax.yaml to watch for edits. It is set only if the user named the file and the server has a port.
    path: Option<PathBuf>,
    current: Mutex<(Instant, Arc<Policy>)>,
    edits: watch::Sender<()>,
}

/// The credential that a caller has presented.
#[derive(PartialEq)]
pub(super) enum Proof {
    /// The token's SHA-256.
    Token(Vec<u8>),
    Oidc {
        issuer: String,
        subjects: Vec<String>,
    },
    Certificate(Arc<[String]>),
}

#[derive(Default)]
pub(crate) struct Policy {
    pub(crate) auth: Option<Auth>,
    quotas: Quotas,
    tls: Option<Tls>,
    pub(crate) identity: Option<Arc<Identity>>,
    /// The names of tokens, keyed by SHA-256 so that the time of a lookup reveals nothing about a token.
    tokens: HashMap<Vec<u8>, String>,
    issuer: Option<Arc<Issuer>>,
    problems: Vec<String>,
}

impl Policy {
    /// The policy of a server that starts. Any problem in it is an error.
    pub(crate) fn at_start(home: &Home, config: &Config, on_demand: bool) -> anyhow::Result<Self> {
        let (auth, tls) = (config.auth.clone(), config.tls.clone());
        if !on_demand && !home.confirmed && (auth.is_some() || tls.is_some()) {
            bail!("./ax.yaml says who may use this machine, so it must be named: run `ax serve --config ax.yaml`");
        }
        let policy = match on_demand {
            // An on-demand server has no port, but its logs name the owner as they do under `ax serve`.
            true => Policy { auth: auth.map(|_| Auth::default()), ..Policy::default() },
            false => Policy::default().followed_by(auth, tls),
        };
        ensure!(policy.problems.is_empty(), policy.problems.join("\n"));
        Ok(Self { quotas: config.quotas.clone(), ..policy })
    }
}

impl Gatekeeper {
    pub(crate) fn new(policy: Policy, settings: Arc<Settings>) -> Self {
        let path = settings.home.config.clone().filter(|_| settings.home.confirmed && !settings.on_demand);
        Self { settings, path, current: Mutex::new((Instant::now(), Arc::new(policy))), edits: watch::Sender::new(()) }
    }

    /// Subscribes to changes of tokens and roles.
    pub(super) fn edits(&self) -> watch::Receiver<()> {
        self.edits.subscribe()
    }

    /// Notices edits while no request comes, for the sake of open streams and of runs that a quota holds back.
    pub(crate) async fn look_for_edits(self: Arc<Self>) {
        while self.path.is_some() {
            tokio::time::sleep(FRESH).await;
            self.policy();
        }
    }

    pub(crate) fn policy(&self) -> Arc<Policy> {
        let (old, path) = match (&mut *self.current.lock(), &self.path) {
            ((read, policy), Some(path)) if read.elapsed() > FRESH => {
                *read = Instant::now();
                (policy.clone(), path)
            }
            ((_, policy), _) => return policy.clone(),
        };
        let new = Arc::new(old.read_again(path));
        new.problems.iter().filter(|problem| !old.problems.contains(problem)).for_each(|new| tracing::error!("{new}"));
        self.current.lock().1 = new.clone();
        self.settings.set_tenancy(Tenancy { has_auth: new.auth.is_some(), quotas: new.quotas.clone() });
        self.edits.send_if_modified(|()| new.auth != old.auth || new.tokens != old.tokens);
        new
    }
}

impl Policy {
    /// Reloads the policy. An edit can neither turn authentication off nor turn TLS on or off.
    fn read_again(&self, path: &Path) -> Self {
        let config = Config::load(path);
        let quotas = config.as_ref().map_or(&self.quotas, |config| &config.quotas).clone();
        let (auth, tls, problem) = match config {
            Err(error) => (self.auth.clone(), self.tls.clone(), Some(format!("{error}; the earlier auth stays"))),
            Ok(Config { auth, tls, .. }) if tls.is_some() != self.tls.is_some() => {
                (auth, self.tls.clone(), Some("restart the server to turn server.tls on or off".into()))
            }
            Ok(Config { auth, tls, .. }) => (auth, tls, None),
        };
        let mut policy = self.followed_by(auth.or(self.auth.as_ref().map(|_| Auth::default())), tls);
        policy.problems.extend(problem);
        Self { quotas, ..policy }
    }

    /// Builds the next policy. An unreadable token or issuer admits nobody. If the certificate is unreadable, the
    /// previous one stays in use.
    fn followed_by(&self, auth: Option<Auth>, tls: Option<Tls>) -> Self {
        let mut policy = Self { problems: auth.iter().flat_map(Auth::unprovable).collect(), ..Self::default() };
        let mut problem = |error: anyhow::Error| policy.problems.push(format!("{error:#}"));
        for (name, token) in auth.iter().flat_map(|auth| &auth.tokens) {
            match fingerprint(token).with_context(|| format!("token {name:?} cannot be used")) {
                Ok(fingerprint) => match policy.tokens.insert(fingerprint, name.clone()) {
                    Some(other) if other != *name => {
                        problem(anyhow::anyhow!("tokens {other:?} and {name:?} are the same"))
                    }
                    _ => {}
                },
                Err(error) => problem(error),
            }
        }
        if let Some(oidc) = auth.as_ref().and_then(|auth| auth.oidc.as_ref()) {
            let known = self.issuer.clone().filter(|issuer| issuer.settings == *oidc);
            policy.issuer = known.or_else(|| Issuer::new(oidc.clone()).map(Arc::new).map_err(&mut problem).ok());
        }
        if let Some(tls) = &tls {
            let clients = auth.as_ref().and_then(|auth| auth.client_ca_file.as_deref());
            let read = Identity::read(tls, clients, self.identity.as_ref());
            policy.identity = read.map_err(&mut problem).ok().or_else(|| self.identity.clone());
        }
        Self { auth, tls, ..policy }
    }

    /// Checks a bearer token.
    pub(super) async fn proof(&self, token: &str) -> Result<Proof> {
        let fingerprint = digest(&SHA256, token.as_bytes()).as_ref().to_vec();
        match &self.issuer {
            _ if self.tokens.contains_key(&fingerprint) => Ok(Proof::Token(fingerprint)),
            Some(issuer) if token.split('.').count() == 3 => {
                Ok(Proof::Oidc { issuer: issuer.settings.issuer.clone(), subjects: issuer.subjects(token).await? })
            }
            _ => Err(unauthenticated("the server does not know this token; ask its operator for one")),
        }
    }

    /// Returns the principal for a proof, or None if the policy no longer accepts the proof.
    pub(super) fn principal(&self, proof: &Proof) -> Option<Principal> {
        let auth = self.auth.as_ref()?;
        let named = |subjects: &[String]| Principal::new(subjects, &auth.bindings);
        match proof {
            Proof::Token(fingerprint) => Some(named(&[format!("token:{}", self.tokens.get(fingerprint)?)])),
            Proof::Oidc { issuer, subjects } => (auth.oidc.as_ref()?.issuer == *issuer).then(|| named(subjects)),
            Proof::Certificate(subjects) => auth.client_ca_file.is_some().then(|| named(subjects)),
        }
    }
}

fn fingerprint(token: &Token) -> anyhow::Result<Vec<u8>> {
    let path = match token {
        Token::Sha256(digest) => return Ok(digest.to_vec()),
        Token::File(path) => path,
    };
    let text = String::from_utf8_lossy(&read_secret(path)?).into_owned();
    let token = text.trim_start_matches('\u{feff}').trim();
    ensure!(
        token.len() >= SHORTEST_TOKEN && token.bytes().all(|byte| byte.is_ascii_graphic()),
        "{} must hold one word of at least {SHORTEST_TOKEN} characters, as from `openssl rand -hex 32`",
        path.display()
    );
    Ok(digest(&SHA256, token.as_bytes()).as_ref().to_vec())
}
