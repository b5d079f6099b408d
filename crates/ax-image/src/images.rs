//! What a server does with its images.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ax_core::manifest::ImageSpec;
use ax_snapshot::Space;
use oci_spec::distribution::Reference;
use tokio::sync::{Mutex, OnceCell};
use tokio::time::{Instant, timeout_at};

use crate::blocking::blocking;
use crate::cache::{Cache, Tag, entry_name};
use crate::digest::Digest;
use crate::error::{Cause, Error};
use crate::eviction::{Needs, Removal};
use crate::image::Image;
use crate::inventory::{Cached, Inventory};
use crate::job::{Job, Pull};
use crate::pull::Puller;
use crate::reference::Source;
use crate::registry::Registry;
use crate::scope::{Audience, Scope};
use crate::shared_pulls::{Remember, SharedPulls};
use crate::stored::{self, StoredLayer};
use crate::upgrade;

const REMEMBER_FAILURE: Duration = Duration::from_secs(3);
/// How long a deletion waits for the sandbox of a run that has just ended to be taken apart.
const TEARDOWN: Duration = Duration::from_secs(2);

/// The images of one server. Clones share the cache and the pulls under way.
#[derive(Clone)]
pub struct Images {
    pub(crate) puller: Puller,
    lookups: SharedPulls<Job, (Digest, Audience)>,
    pulls: SharedPulls<Job, Image>,
    upgraded: Arc<OnceCell<()>>,
    /// Held while images are removed.
    removing: Arc<Mutex<()>>,
    /// Held while a tag is written, so that the callers of one pull write it once.
    tagging: Arc<Mutex<()>>,
}

impl Images {
    /// Opens the cache in `dir`, and clears what a killed server left half done.
    pub fn open(dir: &Path) -> io::Result<Self> {
        let puller = Puller { cache: Arc::new(Cache::open(dir)?), settings: Arc::default() };
        let (lookups, pulls, upgraded, removing, tagging) = Default::default();
        Ok(Self { puller, lookups, pulls, upgraded, removing, tagging })
    }

    /// Lets everyone pull from the `open` registries (`HOST[:PORT]`, as references spell them), though they are on
    /// loopback or a private network. `mirrors` lists, for a registry, the places that are asked before it.
    #[must_use]
    pub fn with_registries(mut self, open: Vec<String>, mirrors: BTreeMap<String, Vec<String>>) -> Self {
        let settings = Arc::make_mut(&mut self.puller.settings);
        (settings.open_registries, settings.mirrors) = (open, mirrors);
        self
    }

    /// Returns the image, fetching what the cache lacks. Callers who ask for the same share one pull, which stops
    /// when the last of them has dropped this future.
    pub async fn pull(&self, request: Pull<'_>, progress: impl Fn(String) + Send + Sync) -> Result<Image, Error> {
        self.find_or_fetch(request, progress).await.map_err(|cause| Error::new(request.reference, &cause))
    }

    /// Returns the digest that a pull would give, without unpacking anything.
    pub async fn look_up(&self, request: Pull<'_>) -> Result<String, Error> {
        let digest = async {
            let job = Job::new(request)?;
            let digest = match (&job.source, job.pinned) {
                (_, Some(digest)) => digest,
                (Source::Registry(reference), None) => self.resolve(&job, reference, drop).await?.0,
                (Source::Local(local), None) => self.puller.find_local(local.clone(), None).await?.digest,
                (Source::Scratch, None) => crate::manifest::Config::of_scratch()?.0,
            };
            Ok(ax_core::manifest::pin(&digest.to_string(), job.stored))
        };
        digest.await.map_err(|cause| Error::new(request.reference, &cause))
    }

    async fn find_or_fetch(&self, request: Pull<'_>, progress: impl Fn(String)) -> Result<Image, Cause> {
        let mut job = Job::new(request)?;
        let tag_audience = match (&job.source, job.pinned) {
            (Source::Registry(reference), None) => {
                let (digest, audience) = self.resolve(&job, reference, &progress).await?;
                job.pinned = Some(digest);
                Some(audience)
            }
            (Source::Local(_), None) => Some(Audience::Owner),
            _ => None,
        };
        let mut found = self.puller.cached(&job, job.pinned);
        if let (None, Some(digest), true) = (&found, job.pinned, request.is_legacy) {
            self.upgrade().await?;
            found = self.puller.cache.find_image(&job.scope, &entry_name(job.key(digest), upgrade::FLAT));
        }
        let image = match found {
            Some(image) => image,
            None => {
                // Whoever has just mended a file of the host expects it to be read again.
                let is_local = matches!(job.source, Source::Local(_));
                let failure = if is_local { Duration::ZERO } else { self.remember().failure };
                let (puller, started, space) = (self.puller.clone(), job.clone(), request.space.cloned());
                let work = move |report| async move { puller.run(started, space, report).await };
                self.pulls.join(job.clone(), Remember { success: Duration::ZERO, failure }, work, progress).await?
            }
        };
        if let Some(audience) = tag_audience {
            self.note_tag(&job, audience, image.digest.parse()?).await?;
        }
        Ok(image)
    }

    fn remember(&self) -> Remember {
        let success = self.puller.settings.remember_tag;
        Remember { success, failure: success.min(REMEMBER_FAILURE) }
    }

    /// Returns the digest that a tag names, and who else could have asked.
    async fn resolve(
        &self,
        job: &Job,
        reference: &Reference,
        progress: impl Fn(String),
    ) -> Result<(Digest, Audience), Cause> {
        let (puller, asked, reference) = (self.puller.clone(), job.clone(), reference.clone());
        let work = move |report| async move {
            // With an image to fall back on, nobody has to wait for the registry.
            let last = puller.cache.find_tag(&asked.scope, &asked.source.whole());
            let last = last.filter(|digest| puller.cached(&asked, Some(*digest)).is_some());
            let tag = reference.tag().unwrap_or("latest");
            let head = |registry: Registry| async move { Ok((registry.digest_of(tag).await?, registry.audience)) };
            match (puller.ask((&asked, &reference), last.is_none(), &report, head).await, last) {
                (Err(cause), Some(digest)) if cause.may_pass() => Ok((digest, asked.scope.audience)),
                (resolved, _) => resolved,
            }
        };
        self.lookups.join(job.clone(), self.remember(), work, progress).await
    }

    async fn note_tag(&self, job: &Job, audience: Audience, digest: Digest) -> Result<(), Cause> {
        let (cache, name, scope) = (self.puller.cache.clone(), job.source.whole(), job.scope.with(audience));
        let _tagging = self.tagging.lock().await;
        if cache.find_tag(&scope, &name) == Some(digest) {
            return Ok(());
        }
        let tag = Tag { reference: job.reference.clone(), digest };
        blocking(move || Ok(cache.save_tag(&scope, &name, &tag)?)).await
    }

    async fn upgrade(&self) -> Result<(), Cause> {
        let (upgraded, cache) = (self.upgraded.clone(), self.puller.cache.clone());
        if upgraded.initialized() {
            return Ok(());
        }
        // This has its own task, so that a caller who leaves does not let a second upgrade begin beside the first.
        let once =
            async move { upgraded.get_or_try_init(|| blocking(move || Ok(upgrade::run(&cache)?))).await.copied() };
        tokio::spawn(once).await.map_err(io::Error::other)?
    }

    /// Returns the cached images that a caller may use in the atespace `scope`, oldest first.
    pub async fn list(&self, scope: &str, owner: bool) -> io::Result<Vec<Cached>> {
        let (cache, scope) = (self.puller.cache.clone(), Scope::of_caller(scope, owner));
        self.upgrade().await.map_err(io::Error::other)?;
        tokio::task::spawn_blocking(move || Ok(Inventory::read(&cache)?.list(&scope))).await?
    }

    /// Returns the atespaces that have brought images into the cache.
    pub async fn scopes(&self) -> io::Result<BTreeSet<String>> {
        let cache = self.puller.cache.clone();
        let inventory = tokio::task::spawn_blocking(move || Inventory::read(&cache)).await??;
        Ok(inventory.entries.into_iter().map(|entry| entry.record.atespace).collect())
    }

    /// Returns the [`familiar`](crate::familiar) references of all cached images, whoever may use them. It reads the
    /// disk only after an image has come or gone.
    pub fn references(&self) -> Arc<[String]> {
        let cache = &self.puller.cache;
        let read = || Inventory::read(cache).map(|all| all.references()).unwrap_or_default().into_iter().collect();
        cache.references.lock().get_or_insert_with(read).clone()
    }

    /// Evicts images until the cache takes at most `limit` bytes, and returns whether it does. Without a limit, the cache
    /// may take as much as its file system has free. `needs` is awaited only if something has to go.
    pub async fn shrink<E: From<io::Error>>(
        &self,
        limit: Option<u64>,
        needs: impl Future<Output = Result<Needs, E>>,
    ) -> Result<bool, E> {
        self.upgrade().await.map_err(io::Error::other)?;
        let _removing = self.removing.lock().await;
        let mut removal = Removal::begin(&self.puller).await.map_err(io::Error::other)?;
        let limit = limit.unwrap_or(self.puller.cache.free_bytes()?.midpoint(removal.inventory.bytes()));
        if removal.inventory.bytes() > limit {
            removal.heed(needs.await?);
            removal.shrink_to(limit).await.map_err(io::Error::other)?;
        }
        Ok(removal.inventory.bytes() <= limit)
    }

    /// Waits until the cache has grown or, if `or_released`, until some image is no longer used.
    pub async fn until_grown(&self, or_released: bool) {
        let cache = &self.puller.cache;
        tokio::select! {
            () = cache.grown.notified() => {}
            () = cache.leases.has_ended.notified(), if or_released => {}
        }
    }

    /// Removes one name of an image, and the image with its last name. The inner error says why it has to stay.
    pub async fn delete<E: From<io::Error>>(
        &self,
        image: &Cached,
        needs: impl Future<Output = Result<Needs, E>>,
    ) -> Result<Result<(), Error>, E> {
        let (leases, deadline) = (&self.puller.cache.leases, Instant::now() + TEARDOWN);
        loop {
            let ended = leases.ended.notified();
            if !image.records.iter().any(|path| leases.is_held(path)) || timeout_at(deadline, ended).await.is_err() {
                break;
            }
        }
        let _removing = self.removing.lock().await;
        let mut removal = Removal::begin(&self.puller).await.map_err(io::Error::other)?;
        removal.heed(needs.await?);
        Ok(removal.delete(image).await.map_err(|cause| Error::new(&image.name, &cause)))
    }

    /// Stores the plain tar archive that `write` gives as a layer, which `lease` then keeps. This blocks.
    pub fn store_layer(
        &self,
        space: &Space,
        lease: &ax_snapshot::Lease,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<StoredLayer> {
        stored::write_layer(&self.puller.cache, (space, lease), write).map_err(io::Error::other)
    }

    /// Stores an image that has the layers of `base` and then `layers`, and which `lease` then keeps. `rootfs` is filled
    /// into its config. This blocks.
    pub fn store_image(
        &self,
        (space, lease): (&Space, &ax_snapshot::Lease),
        name: &str,
        base: Option<&Image>,
        layers: &[StoredLayer],
        config: serde_json::Value,
    ) -> Result<ImageSpec, Error> {
        let stored = stored::write_image(&self.puller.cache, (space, lease), base, layers, config);
        stored.map_err(|cause| Error::new(name, &cause))
    }

    /// Writes a built image as an OCI archive. This blocks.
    pub fn save(space: &Space, name: &str, image: &ImageSpec, out: &mut dyn Write) -> Result<(), Error> {
        let saved = Source::parse(name).and_then(|source| stored::save(space, image, [name, &source.whole()], out));
        saved.map_err(|cause| Error::new(name, &cause))
    }
}
