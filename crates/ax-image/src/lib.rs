//! Pulls, verifies, unpacks and caches OCI images.

mod archive;
mod blocking;
mod budget;
mod cache;
mod credentials;
mod digest;
mod error;
mod layer;
mod local;
mod manifest;
mod pull;
mod reference;
mod registry;
mod settings;
mod shared_pulls;
mod staging;
#[cfg(test)]
mod tests;
mod transport;
mod tree;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::cache::Cache;
use crate::digest::Digest;
pub use crate::error::Error;
use crate::pull::{Job, Puller};
use crate::reference::Source;
pub use crate::reference::{check_reference, names_host_path};
use crate::settings::Settings;
use crate::shared_pulls::SharedPulls;

/// The images of one server. Clones share the cache and the pulls under way.
#[derive(Clone)]
pub struct Images {
    puller: Puller,
    shared_pulls: SharedPulls<Job>,
}

/// Which image is wanted, and by whom.
#[derive(Clone, Copy, Debug)]
pub struct Pull<'a> {
    pub reference: &'a str,
    /// The digest that an earlier pull resolved to. If it is set, exactly that image is returned, from the cache if
    /// possible.
    pub digest: Option<&'a str>,
    /// The atespace. An image that only the owner could fetch is served only to the owner, and only in the same
    /// atespace.
    pub scope: &'a str,
    /// Whether the caller is the server's owner, who alone may name host paths and private networks, or use the
    /// server's Docker credentials.
    pub owner: bool,
}

/// An unpacked image.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Image {
    pub digest: String,
    /// The folder with all layers flattened. It is shared, so it may only be used as the lower folder of an overlay.
    pub root: PathBuf,
    pub env: Vec<(String, String)>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub working_dir: Option<PathBuf>,
}

impl Images {
    /// Opens the cache in `dir`, and clears what a killed server left half done. Unpacked files will belong to the
    /// host's user and group `owner`.
    pub fn open(dir: &Path, owner: (u32, u32)) -> io::Result<Self> {
        let puller = Puller { cache: Arc::new(Cache::open(dir)?), settings: Arc::new(Settings::new(owner)) };
        Ok(Self { puller, shared_pulls: SharedPulls::default() })
    }

    /// Lets everyone pull from these registries (`HOST[:PORT]`, as references spell them), though they are on
    /// loopback or a private network.
    #[must_use]
    pub fn with_open_registries(mut self, registries: Vec<String>) -> Self {
        Arc::make_mut(&mut self.puller.settings).open_registries = registries;
        self
    }

    /// Returns the image, fetching what the cache lacks. Callers who ask for the same share one pull, which stops
    /// when the last of them has dropped this future.
    pub async fn pull(&self, request: Pull<'_>, progress: impl Fn(String) + Send + Sync) -> Result<Image, Error> {
        self.join(request, false, progress).await
    }

    /// Returns the digest that a pull would give, without downloading any layer from a registry.
    pub async fn look_up(&self, request: Pull<'_>) -> Result<String, Error> {
        self.join(request, true, drop).await.map(|image| image.digest)
    }

    async fn join(&self, request: Pull<'_>, only_digest: bool, progress: impl Fn(String)) -> Result<Image, Error> {
        let failed = |cause| Error::new(request.reference, &cause);
        let source = Source::parse(request.reference).map_err(failed)?;
        let pinned = request.digest.map(str::parse::<Digest>).transpose().map_err(failed)?;
        let remember = match source {
            Source::Registry(_) => self.puller.settings.remember_tag,
            // A local image is not remembered: reading it again is cheap, and whoever has just rebuilt it expects the
            // new one.
            Source::Local(_) => Duration::ZERO,
        };
        let job = Job { source, pinned, only_digest, owner_scope: request.owner.then(|| request.scope.to_owned()) };
        let (puller, started) = (self.puller.clone(), job.clone());
        let work = move |report| async move { puller.run(started, report).await };
        self.shared_pulls.join(job, remember, work, progress).await.map_err(failed)
    }
}
