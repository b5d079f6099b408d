//! Talking to a registry.

use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{DigestError, OciDistributionError as Failure, OciErrorCode};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

use crate::credentials;
use crate::digest::Digest;
use crate::error::Cause;
use crate::manifest::{Descriptor, MEDIA_TYPES};
use crate::pull::{Settings, blocking};

const RETRY_AFTER: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(2)];

pub(crate) struct Registry {
    client: Client,
    reference: Reference,
    auth: RegistryAuth,
    /// What to say if the registry turns us away.
    on_denial: String,
    stall: Duration,
    /// Whether what comes from here is for the owner alone.
    pub(crate) privileged: bool,
}

impl Registry {
    /// Decides whether the caller may use the registry, and as whom. It sends nothing to it yet.
    pub(crate) async fn new(reference: &Reference, owner: bool, settings: &Arc<Settings>) -> Result<Self, Cause> {
        let name = reference.registry().to_owned();
        let host = reference.resolve_registry().split(':').next().unwrap_or_default();
        let closed = !settings.open_registries.contains(&name) && may_be_private(host, settings.stall).await;
        if closed && !owner {
            return Err(Cause::Refused(format!(
                "{name} is on a private network, which only the server's owner may name; ask the operator to open it"
            )));
        }
        let login = if owner {
            let (config, name) = (settings.docker_config.clone(), name.clone());
            let lookup = blocking(move || Ok(credentials::find(config.as_deref(), &name)));
            timeout(settings.stall, lookup).await.unwrap_or(Ok(Err("Docker's credential helper hangs".into())))?
        } else {
            Err("only the server's owner may use its Docker logins".into())
        };
        let on_denial = match &login {
            Ok(_) => format!("the server's login was sent; check the image's name, or run `docker login {name}` again"),
            Err(why) if owner => format!("{why}; check the image's name, or run `docker login {name}`"),
            Err(why) => format!("{why}; check the image's name, or use a public image"),
        };
        let (loopback, stall) = (is_loopback(host), settings.stall);
        // Making a client reads the host's certificates.
        let client = blocking(move || client(&name, loopback, stall)).await?;
        let privileged = closed || login.is_ok();
        let auth = login.unwrap_or(RegistryAuth::Anonymous);
        Ok(Self { client, reference: reference.clone(), auth, on_denial, stall, privileged })
    }

    /// Fetches the manifest or index with this digest, or else the one that the reference's tag names.
    pub(crate) async fn manifest(&self, digest: Option<Digest>) -> Result<Vec<u8>, Cause> {
        let reference = digest.map_or(self.reference.clone(), |digest| self.reference.clone_with_digest(digest.into()));
        let fetch = async {
            // Left to itself, the client would hide why it got no token.
            self.client.auth(&reference, &self.auth, RegistryOperation::Pull).await?;
            self.client.pull_manifest_raw(&reference, &self.auth, &MEDIA_TYPES).await
        };
        let (bytes, _) = timeout(self.stall, fetch).await.map_err(|_| self.stalled())?.map_err(|e| self.explain(e))?;
        Ok(bytes.into())
    }

    /// Downloads a verified blob into `dir`, telling `received` how many bytes have come.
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
        // Given only the digest, the client verifies it and follows none of the URLs that a manifest may list.
        let digest = blob.digest.to_string();
        let request = timeout(self.stall, self.client.pull_blob_stream(&self.reference, digest.as_str()));
        let mut chunks = request.await.map_err(|_| self.stalled())?.map_err(|error| self.explain(error))?.stream;
        let file = NamedTempFile::new_in(dir)?;
        let mut writer = tokio::io::BufWriter::with_capacity(1 << 20, tokio::fs::File::from_std(file.reopen()?));
        let mut size = 0;
        while size <= blob.size
            && let Some(chunk) = timeout(self.stall, chunks.next()).await.map_err(|_| self.stalled())?
        {
            let chunk = chunk.map_err(|error| self.interrupted(blob, &error))?;
            writer.write_all(&chunk).await?;
            size += chunk.len() as u64;
            received(size);
        }
        if size != blob.size {
            return Err(Cause::Damaged(format!(
                "{digest} does not have the {} bytes that the manifest says",
                blob.size
            )));
        }
        writer.flush().await?;
        Ok(file)
    }

    fn stalled(&self) -> Cause {
        Cause::Unavailable(format!("{} stalled for {:?}", self.reference.registry(), self.stall))
    }

    fn interrupted(&self, blob: &Descriptor, error: &io::Error) -> Cause {
        if error.get_ref().is_some_and(|inner| inner.is::<DigestError>()) {
            return Cause::Damaged(format!("what the registry sent does not match the digest {}", blob.digest));
        }
        Cause::Unavailable(format!("the download from {} broke off: {}", self.reference.registry(), root_cause(error)))
    }

    fn explain(&self, failure: Failure) -> Cause {
        let name = self.reference.registry();
        let denied = || Cause::Refused(format!("{name} denied access: {}", self.on_denial));
        let missing = || Cause::Refused(format!("{name} has no such image; check the name and the tag, or push it"));
        let limited = || Cause::Unavailable(format!("{name} limits the rate of pulls, less so after `docker login`"));
        match failure {
            Failure::RequestError(error) => Cause::Unavailable(format!("cannot reach {name}: {}", root_cause(&error))),
            Failure::AuthenticationFailure(_)
            | Failure::UnauthorizedError { .. }
            | Failure::ServerError { code: 403, .. } => denied(),
            Failure::ServerError { code: 404, .. } => missing(),
            Failure::ServerError { code: 429, .. } => limited(),
            Failure::ServerError { code, .. } => Cause::Unavailable(format!("{name} answered with HTTP status {code}")),
            Failure::RegistryError { envelope, .. } => match envelope.errors.first().map(|error| &error.code) {
                Some(OciErrorCode::Unauthorized | OciErrorCode::Denied) => denied(),
                Some(OciErrorCode::ManifestUnknown | OciErrorCode::NameUnknown | OciErrorCode::NotFound) => missing(),
                Some(OciErrorCode::Toomanyrequests) => limited(),
                Some(OciErrorCode::BlobUnknown) => Cause::Damaged(format!("{name} lacks a part of the image")),
                _ => Cause::Refused(format!("{name} refused with {envelope}; check the image's name")),
            },
            Failure::DigestError(error) => Cause::Damaged(format!("the manifest does not match its digest: {error}")),
            other => Cause::Refused(format!("cannot understand {name}: {other}; check that it is an image registry")),
        }
    }
}

fn client(name: &str, loopback: bool, stall: Duration) -> Result<Client, Cause> {
    // This fails only if a provider is installed already.
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds without cmake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut config = ClientConfig {
        connect_timeout: Some(stall / 3),
        user_agent: concat!("ax/", env!("CARGO_PKG_VERSION")),
        ..ClientConfig::default()
    };
    if loopback {
        config.protocol = ClientProtocol::Http;
        // A proxy that applies to no host is the only way to make the client ignore HTTP_PROXY.
        config.http_proxy = Some(format!("http://{name}"));
        config.no_proxy = Some("*,0.0.0.0/0".into());
    }
    Client::try_from(config).map_err(|error| {
        Cause::Refused(format!("cannot set up TLS: {}; install the host's CA certificates", root_cause(&error)))
    })
}

/// The outer layers of a network error say only that a request failed, and its URL may be signed.
fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

pub(crate) fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// A name that does not resolve here counts as public, since a proxy may be the one to resolve it.
async fn may_be_private(host: &str, patience: Duration) -> bool {
    match timeout(patience, tokio::net::lookup_host((host, 0))).await {
        Ok(Ok(mut addresses)) => addresses.any(|address| is_private(address.ip())),
        Ok(Err(_)) | Err(_) => false,
    }
}

pub(crate) fn is_private(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(v4) => {
            let this_or_shared_network = matches!(v4.octets(), [0, ..] | [100, 64..128, ..]);
            v4.is_loopback() || v4.is_private() || v4.is_link_local() || this_or_shared_network
        }
        IpAddr::V6(v6) => v6.is_loopback() || v6.is_unspecified() || v6.is_unique_local() || v6.is_unicast_link_local(),
    }
}
