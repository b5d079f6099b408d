//! A client of one repository in an OCI registry.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use oci_spec::distribution::Reference;
use parking_lot::Mutex;
use reqwest::header::WWW_AUTHENTICATE;
use reqwest::{Response, StatusCode, Url};
use serde::Deserialize;
use sha2::{Digest as _, Sha256};
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

use crate::blocking::blocking;
use crate::credentials::{self, Login};
use crate::digest::Digest;
use crate::error::Cause;
use crate::manifest::{Descriptor, MAX_DOCUMENT_BYTES};
use crate::settings::Settings;
use crate::transport::{self, Credential, Transport};

const RETRY_AFTER: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(2)];

pub(crate) struct Registry {
    transport: Transport,
    reference: Reference,
    /// The repository's URL, ending in a slash.
    url: Url,
    /// The login for the registry, or the reason why there is none.
    login: Result<Login, String>,
    owner: bool,
    /// The credential that answered the registry's latest challenge.
    credential: Mutex<Option<Credential>>,
    /// Whether only the owner could fetch from this registry, so that its content must be cached privately.
    pub(crate) privileged: bool,
}

impl Registry {
    /// Decides whether the caller may use the registry, and with which login. Nothing is sent to the registry yet.
    pub(crate) async fn new(reference: &Reference, owner: bool, settings: &Arc<Settings>) -> Result<Self, Cause> {
        let (name, site, stall_timeout) =
            (reference.registry().to_owned(), reference.resolve_registry(), settings.stall_timeout);
        let loopback = is_loopback(site.split(':').next().unwrap_or_default());
        let url = format!("{}://{site}/v2/{}/", if loopback { "http" } else { "https" }, reference.repository());
        let url: Url = url.parse().map_err(|why| Cause::Refused(format!("{name} is no registry's address: {why}")))?;
        let open = settings.open_registries.contains(&name);
        let closed = !open && transport::addresses(&url, stall_timeout).await.into_iter().any(settings.is_private);
        if closed && !owner {
            return Err(Cause::Refused(format!(
                "{name} is on a private network, which only the server's owner may name; ask the operator to open it"
            )));
        }
        let login = if owner {
            let config = settings.docker_config.clone();
            let lookup = blocking(move || Ok(credentials::find(config.as_deref(), &name)));
            timeout(stall_timeout, lookup).await.unwrap_or(Ok(Err("Docker's credential helper hangs".into())))?
        } else {
            Err("only the server's owner may use its Docker logins".into())
        };
        let privileged = closed || login.is_ok();
        // An unprivileged pull is cached for everybody, so it must not fetch anything from a private network.
        let private_check = (!open && !privileged).then_some(settings.is_private);
        let transport = blocking(move || Transport::new(!loopback, private_check, stall_timeout)).await?;
        Ok(Self {
            transport,
            reference: reference.clone(),
            url,
            login,
            owner,
            credential: Mutex::default(),
            privileged,
        })
    }

    /// Fetches the manifest or index with this digest, or else the one that the reference's tag names.
    pub(crate) async fn manifest(&self, digest: Option<Digest>) -> Result<Vec<u8>, Cause> {
        let name = digest.map_or_else(|| self.reference.tag().unwrap_or("latest").into(), String::from);
        let Some(response) = self.get(&format!("manifests/{name}")).await? else {
            let registry = self.reference.registry();
            return Err(Cause::Refused(format!(
                "{registry} has no such image; check the name and the tag, or push it"
            )));
        };
        self.document(response, "its manifest").await
    }

    /// Downloads a blob into `dir`, and verifies it. `received` is told how many bytes have arrived.
    pub(crate) async fn blob(
        &self,
        blob: &Descriptor,
        dir: &Path,
        received: impl Fn(u64),
    ) -> Result<NamedTempFile, Cause> {
        let mut pauses = RETRY_AFTER.into_iter();
        loop {
            match (self.try_blob(blob, dir, &received).await, pauses.next()) {
                (Err(Cause::Unavailable(_)), Some(pause)) => sleep(pause).await,
                (result, _) => return result,
            }
        }
    }

    async fn try_blob(&self, blob: &Descriptor, dir: &Path, received: impl Fn(u64)) -> Result<NamedTempFile, Cause> {
        let Descriptor { digest, size: promised, .. } = *blob;
        let lacking = || Cause::Damaged(format!("{} lacks a part of the image", self.reference.registry()));
        let mut response = self.get(&format!("blobs/{digest}")).await?.ok_or_else(lacking)?;
        let file = NamedTempFile::new_in(dir)?;
        let mut writer = tokio::io::BufWriter::with_capacity(1 << 20, tokio::fs::File::from_std(file.reopen()?));
        let (mut size, mut hasher) = (0, Sha256::new());
        while size <= promised
            && let Some(chunk) = self.transport.chunk(&mut response).await?
        {
            hasher.update(&chunk);
            writer.write_all(&chunk).await?;
            size += chunk.len() as u64;
            received(size);
        }
        if size != promised {
            return Err(Cause::Damaged(format!("{digest} does not have the {promised} bytes that the manifest says")));
        }
        if Digest::from(hasher) != digest {
            return Err(Cause::Damaged(format!("what the registry sent does not match the digest {digest}")));
        }
        writer.flush().await?;
        Ok(file)
    }

    /// Fetches `path` from the repository, and returns `None` on 404. Any request may get an authentication challenge,
    /// because a token can expire during a pull.
    async fn get(&self, path: &str) -> Result<Option<Response>, Cause> {
        let url = self.url.join(path).map_err(|why| Cause::Refused(format!("cannot ask for {path}: {why}")))?;
        let credential = self.credential.lock().clone();
        let mut response = self.transport.get(&url, credential.as_ref()).await?;
        if response.status() == StatusCode::UNAUTHORIZED
            && response.url().origin() == url.origin()
            && let Some(credential) = self.answer_challenge(&response).await?
        {
            response = self.transport.get(&url, Some(&credential)).await?;
            *self.credential.lock() = Some(credential);
        }
        if response.status() == StatusCode::NOT_FOUND { Ok(None) } else { self.accepted(response).map(Some) }
    }

    async fn answer_challenge(&self, refusal: &Response) -> Result<Option<Credential>, Cause> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }
        let login = self.login.clone().ok().map(Credential::Login);
        let Some(mut service) = token_service(refusal) else { return Ok(login) };
        service.query_pairs_mut().append_pair("scope", &format!("repository:{}:pull", self.reference.repository()));
        let answer = self.accepted(self.transport.get(&service, login.as_ref()).await?)?;
        let grant = serde_json::from_slice::<Grant>(&self.document(answer, "its token").await?).ok();
        let token = grant.and_then(|grant| grant.token.or(grant.access_token));
        token
            .map(|token| Some(Credential::Token(token)))
            .ok_or_else(|| self.protocol_error("its token service gave no token"))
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

    fn accepted(&self, response: Response) -> Result<Response, Cause> {
        let name = self.reference.registry();
        Err(match response.status().as_u16() {
            200 => return Ok(response),
            401 | 403 => {
                let (why, or) = match &self.login {
                    Ok(_) => ("the server's login was sent", format!("run `docker login {name}` again")),
                    Err(why) if self.owner => (why.as_str(), format!("run `docker login {name}`")),
                    Err(why) => (why.as_str(), "use a public image".into()),
                };
                Cause::Refused(format!("{name} denied access: {why}; check the image's name, or {or}"))
            }
            429 => Cause::Unavailable(format!("{name} limits the rate of pulls, less so after `docker login`")),
            code @ 500.. => Cause::Unavailable(format!("{name} answered with HTTP status {code}")),
            code => self.protocol_error(&format!("it answered with HTTP status {code}")),
        })
    }

    fn protocol_error(&self, why: &str) -> Cause {
        let name = self.reference.registry();
        Cause::Refused(format!("cannot understand {name}: {why}; check that it is an image registry"))
    }
}

/// Returns the URL of the token service that a `Bearer` challenge names.
fn token_service(refusal: &Response) -> Option<Url> {
    let headers = refusal.headers().get_all(WWW_AUTHENTICATE).into_iter();
    let mut challenges = headers.filter_map(|value| http_auth::parse_challenges(value.to_str().ok()?).ok()).flatten();
    let bearer = challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
    let parameter = |wanted: &str| {
        bearer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value.to_unescaped())
    };
    let mut url: Url = parameter("realm")?.parse().ok()?;
    url.query_pairs_mut().extend_pairs(parameter("service").map(|service| ("service", service)));
    Some(url)
}

pub(crate) fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
