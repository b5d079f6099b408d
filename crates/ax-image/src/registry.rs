//! A client of one repository, in an OCI registry or in a mirror of it.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ax_core::manifest::REGISTRY_SECRET;
use oci_spec::distribution::Reference;
use parking_lot::Mutex;
use reqwest::header::WWW_AUTHENTICATE;
use reqwest::{Response, StatusCode, Url};
use serde::Deserialize;
use tokio::time::{sleep, timeout};

use crate::blocking::blocking;
use crate::credentials::{self, Login};
use crate::digest::Digest;
use crate::error::Cause;
use crate::manifest::MAX_DOCUMENT_BYTES;
use crate::retry::{self, Failures};
use crate::scope::Audience;
use crate::settings::Settings;
use crate::shared_pulls::ProgressReporter;
use crate::transport::{self, Ask, Credential, Credentials, Transport};

/// How many challenges one request answers: the registry's, and those of the sites that it redirects to.
const MAX_CHALLENGES: usize = 3;

/// Who pulls.
#[derive(Clone, Copy)]
pub(crate) struct Client<'a> {
    pub(crate) is_owner: bool,
    /// The values of the atespace's Secret.
    pub(crate) logins: &'a [String],
}

pub(crate) struct Registry {
    pub(crate) transport: Transport,
    /// `HOST[:PORT]`, as references and logins spell it.
    pub(crate) name: String,
    repository: String,
    /// The repository's URL, ending in a slash.
    url: Url,
    /// The login for the registry, or the reason why there is none.
    login: Result<Login, String>,
    /// What to do about a denial.
    advice: String,
    /// The credentials that answered the latest challenge of each site.
    credentials: Mutex<Credentials>,
    /// Who else could fetch what this client does, and so may have it from the cache.
    pub(crate) audience: Audience,
    /// Whether a request that fails is made again.
    pub(crate) is_patient: bool,
    has_answered: AtomicBool,
    settings: Arc<Settings>,
    report: ProgressReporter,
}

impl Registry {
    /// Decides whether the client may use the registry, or else `mirror`, and with which login. Nothing is sent yet.
    pub(crate) async fn new(
        reference: &Reference,
        mirror: Option<&str>,
        client: Client<'_>,
        settings: &Arc<Settings>,
        report: &ProgressReporter,
    ) -> Result<Self, Cause> {
        let (scheme, place) = match mirror.map(|mirror| (mirror, mirror.split_once("://"))) {
            Some((_, Some((scheme, place)))) => (Some(scheme), place),
            Some((place, None)) => (None, place),
            None => (None, reference.resolve_registry()),
        };
        let (site, repository) = match place.trim_end_matches('/').split_once('/') {
            Some((site, prefix)) => (site, format!("{prefix}/{}", reference.repository())),
            None => (place.trim_end_matches('/'), reference.repository().into()),
        };
        let name = if mirror.is_some() { site } else { reference.registry() }.to_owned();
        let (loopback, stall_timeout) =
            (is_loopback(site.split(':').next().unwrap_or_default()), settings.stall_timeout);
        let url = format!("{}://{site}/v2/{repository}/", scheme.unwrap_or(if loopback { "http" } else { "https" }));
        let url: Url = url.parse().map_err(|why| Cause::Refused(format!("{name} is no registry's address: {why}")))?;
        let open = mirror.is_some() || settings.open_registries.contains(&name);
        let closed = !open && transport::addresses(&url, stall_timeout).await.into_iter().any(settings.is_private);
        if closed && !client.is_owner {
            return Err(Cause::Refused(format!(
                "{name} is on a private network, which only the server's owner may name; ask the operator to open it"
            )));
        }
        let (login, login_audience) = find_login(&name, client, settings).await?;
        let audience = if closed { Audience::Owner } else { login_audience };
        let advice = match login_audience {
            Audience::Owner => format!("run `docker login {name}` again"),
            Audience::Atespace => format!("renew the login in secret/{REGISTRY_SECRET}"),
            Audience::Public if client.is_owner => format!("run `docker login {name}`"),
            Audience::Public => format!("put a Docker config.json with a login into secret/{REGISTRY_SECRET}"),
        };
        // What others may have from the cache must not have been fetched from a private network.
        let private_check = (!open && audience != Audience::Owner).then_some(settings.is_private);
        Ok(Self {
            transport: blocking(move || Transport::new(!loopback, private_check, stall_timeout)).await?,
            name,
            repository,
            url,
            login,
            advice,
            credentials: Mutex::default(),
            audience,
            is_patient: true,
            has_answered: false.into(),
            settings: settings.clone(),
            report: report.clone(),
        })
    }

    /// Returns the digest of the manifest that a tag or a digest names. It asks with HEAD, which Docker Hub does not
    /// count as a pull.
    pub(crate) async fn digest_of(&self, name: &str) -> Result<Digest, Cause> {
        let head = || async {
            let response = self.send(&format!("manifests/{name}"), Ask::Head).await?;
            if matches!(response.status(), StatusCode::METHOD_NOT_ALLOWED | StatusCode::NOT_IMPLEMENTED) {
                return Ok(None);
            }
            let response = self.accepted(response, || self.no_such_image())?;
            Ok(response.headers().get("docker-content-digest").and_then(|digest| digest.to_str().ok()?.parse().ok()))
        };
        match self.patiently(head).await? {
            Some(digest) => Ok(digest),
            None => self.manifest(name).await.map(Digest::of),
        }
    }

    /// Fetches the manifest or index that a tag or a digest names.
    pub(crate) async fn manifest(&self, name: &str) -> Result<Vec<u8>, Cause> {
        self.patiently(|| async {
            let response = self.send(&format!("manifests/{name}"), Ask::Get { from: 0 }).await?;
            self.document(self.accepted(response, || self.no_such_image())?, "its manifest").await
        })
        .await
    }

    pub(crate) async fn config(&self, digest: Digest) -> Result<Vec<u8>, Cause> {
        self.patiently(|| async { self.document(self.open_blob(digest, 0).await?, "its config").await }).await
    }

    /// Asks once for a blob's bytes from the offset `from`. The registry may send all of them.
    pub(crate) async fn open_blob(&self, digest: Digest, from: u64) -> Result<Response, Cause> {
        let response = self.send(&format!("blobs/{digest}"), Ask::Get { from }).await?;
        if from > 0 && matches!(response.status(), StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE) {
            return Ok(response);
        }
        self.accepted(response, || Cause::Damaged(format!("{} lacks a part of the image", self.name)))
    }

    async fn patiently<T, F: Future<Output = Result<T, Cause>>>(&self, request: impl Fn() -> F) -> Result<T, Cause> {
        let mut failures = Failures::default();
        loop {
            match request().await {
                Err(cause) => self.wait(&mut failures, cause).await?,
                done => return done,
            }
        }
    }

    /// Waits until a request that failed may be made again, or else returns its failure.
    pub(crate) async fn wait(&self, failures: &mut Failures, cause: Cause) -> Result<(), Cause> {
        let pause = failures.add(&cause, self.has_answered.load(Ordering::Relaxed), self.settings.patience);
        let (Some(pause), Cause::Busy { why, .. } | Cause::Unavailable(why)) =
            (pause.filter(|_| self.is_patient), &cause)
        else {
            return Err(cause);
        };
        self.report.publish(&format!("{why}; trying again in {}s", pause.as_secs_f64().ceil()));
        sleep(pause).await;
        Ok(())
    }

    /// Sends a request to the repository. Any request may get an authentication challenge, because a token can expire
    /// during a pull.
    async fn send(&self, path: &str, ask: Ask) -> Result<Response, Cause> {
        let url = self.url.join(path).map_err(|why| Cause::Refused(format!("cannot ask for {path}: {why}")))?;
        let mut answered = Vec::new();
        loop {
            let credentials = self.credentials.lock().clone();
            let response = self.transport.send(&url, &ask, &credentials).await?;
            self.has_answered.store(true, Ordering::Relaxed);
            let site = response.url().origin();
            if response.status() != StatusCode::UNAUTHORIZED
                || answered.contains(&site)
                || answered.len() == MAX_CHALLENGES
            {
                return Ok(response);
            }
            let Some(credential) = self.answer_challenge(&response).await? else { return Ok(response) };
            self.credentials.lock().insert(site.clone(), credential);
            answered.push(site);
        }
    }

    async fn answer_challenge(&self, refusal: &Response) -> Result<Option<Credential>, Cause> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }
        // A site that the registry redirects to gets no login, and has its own name for the repository.
        let is_own = refusal.url().origin() == self.url.origin();
        let login = self.login.as_ref().ok().filter(|_| is_own);
        let password = match login {
            Some(Login::Password { user, password }) => Some(Credential::Password(user.clone(), password.clone())),
            _ => None,
        };
        let Some(Challenge { mut realm, service, scope }) = Challenge::of(refusal) else { return Ok(password) };
        let scope = scope.filter(|_| !is_own).unwrap_or_else(|| format!("repository:{}:pull", self.repository));
        let mut fields: Vec<_> = service.map(|service| ("service", service)).into_iter().collect();
        fields.push(("scope", scope));
        let ask = if let Some(Login::IdentityToken(token)) = login {
            let grant = [("grant_type", "refresh_token"), ("client_id", "ax"), ("refresh_token", token)];
            Ask::Post(
                url::form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).extend_pairs(grant).finish(),
            )
        } else {
            realm.query_pairs_mut().extend_pairs(fields);
            Ask::Get { from: 0 }
        };
        let password = password.map(|password| (realm.origin(), password)).into_iter().collect();
        let answer = self.transport.send(&realm, &ask, &password).await?;
        // OAuth 2 answers a token that has expired with 400.
        if matches!(ask, Ask::Post(_)) && answer.status() == StatusCode::BAD_REQUEST {
            return Err(self.denied());
        }
        let no_token = || self.protocol_error("its token service gave no token");
        let grant =
            serde_json::from_slice::<Grant>(&self.document(self.accepted(answer, no_token)?, "its token").await?);
        let token = grant.ok().and_then(|grant| grant.token.or(grant.access_token));
        token.map(|token| Some(Credential::Token(token))).ok_or_else(no_token)
    }

    async fn document(&self, mut response: Response, what: &str) -> Result<Vec<u8>, Cause> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.transport.chunk(&mut response).await? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() as u64 > MAX_DOCUMENT_BYTES {
                return Err(Cause::Damaged(format!("{what} is larger than {} MiB", MAX_DOCUMENT_BYTES >> 20)));
            }
        }
        Ok(bytes)
    }

    fn accepted(&self, response: Response, not_found: impl Fn() -> Cause) -> Result<Response, Cause> {
        let (name, retry_after) = (&self.name, retry::retry_after(&response));
        Err(match response.status().as_u16() {
            200 => return Ok(response),
            401 | 403 => self.denied(),
            404 => not_found(),
            429 => Cause::Busy { why: format!("{name} limits the rate of pulls, less so with a login"), retry_after },
            code @ (408 | 500..) => {
                Cause::Busy { why: format!("{name} answered with HTTP status {code}"), retry_after }
            }
            code => self.protocol_error(&format!("it answered with HTTP status {code}")),
        })
    }

    fn denied(&self) -> Cause {
        let why = self.login.as_ref().err().map_or("a login was sent", String::as_str);
        Cause::Refused(format!("{} denied access: {why}; check the image's name, or {}", self.name, self.advice))
    }

    fn no_such_image(&self) -> Cause {
        Cause::Refused(format!("{} has no such image; check the name and the tag, or push it", self.name))
    }

    fn protocol_error(&self, why: &str) -> Cause {
        Cause::Refused(format!("cannot understand {}: {why}; check that it is an image registry", self.name))
    }
}

/// Returns the login for a registry or the reason why there is none, and who else has the use of it.
async fn find_login(
    name: &str,
    client: Client<'_>,
    settings: &Settings,
) -> Result<(Result<Login, String>, Audience), Cause> {
    let of_atespace = match credentials::of_atespace(client.logins, name) {
        Ok(Some(login)) => return Ok((Ok(login), Audience::Atespace)),
        other => other,
    };
    let of_server = if client.is_owner {
        let (config, name) = (settings.docker_config.clone(), name.to_owned());
        let lookup = blocking(move || Ok(credentials::of_server(config.as_deref(), &name)));
        timeout(settings.stall_timeout, lookup).await.unwrap_or(Ok(Err("Docker's credential helper hangs".into())))?
    } else {
        Ok(None)
    };
    let why = match (of_server, of_atespace) {
        (Ok(Some(login)), _) => return Ok((Ok(login), Audience::Owner)),
        (_, Err(why)) | (Err(why), _) => why,
        _ if client.is_owner => format!("the server has no login for {name}"),
        _ => "only the server's owner may use its Docker logins".into(),
    };
    Ok((Err(why), Audience::Public))
}

/// A `Bearer` challenge, which names a token service.
struct Challenge {
    realm: Url,
    service: Option<String>,
    scope: Option<String>,
}

impl Challenge {
    fn of(refusal: &Response) -> Option<Self> {
        let headers = refusal.headers().get_all(WWW_AUTHENTICATE).into_iter();
        let mut all = headers.filter_map(|value| http_auth::parse_challenges(value.to_str().ok()?).ok()).flatten();
        let bearer = all.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
        let parameter = |wanted: &str| {
            let found = bearer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.to_unescaped())
        };
        Some(Self {
            realm: parameter("realm")?.parse().ok()?,
            service: parameter("service"),
            scope: parameter("scope"),
        })
    }
}

pub(crate) fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
