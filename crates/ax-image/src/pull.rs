//! Runs one pull: finds an image's config, unpacks the layers that the cache lacks, and records the image.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use ax_core::id::SnapshotId;
use ax_snapshot::Space;
use futures::future::try_join_all;
use oci_spec::distribution::Reference;
use tokio::sync::Semaphore;

use crate::archive::FileRange;
use crate::blocking::blocking;
use crate::budget::{Budget, Limits};
use crate::cache::{Cache, Claim, DOWNLOADS, IMAGES, Reservation, children, entry_name, variant};
use crate::digest::Digest;
use crate::download::download;
use crate::error::Cause;
use crate::image::{Image, Record};
use crate::job::Job;
use crate::layer::{self, Packed};
use crate::lease::Lease;
use crate::manifest::{self, Config, Descriptor, ManifestNode};
use crate::reference::{Local, Source};
use crate::registry::Registry;
use crate::scope::{Audience, Scope};
use crate::settings::Settings;
use crate::shared_pulls::ProgressReporter;
use crate::{local, stored};

/// How many layers of one image are downloaded or unpacked at once.
const AT_ONCE: usize = 4;

#[derive(Clone)]
pub(crate) struct Puller {
    pub(crate) cache: Arc<Cache>,
    pub(crate) settings: Arc<Settings>,
}

/// Where a layer's archive is.
enum Origin<'a> {
    Registry(&'a Registry, &'a Descriptor),
    /// The function may block.
    Here(Box<dyn FnOnce() -> Result<Packed, Cause> + Send>),
}

/// An image that has been found, and is to be unpacked.
struct Found<'a> {
    digest: Digest,
    config: Config,
    /// In the order of the config's layers.
    origins: Vec<Origin<'a>>,
    audience: Audience,
}

impl Puller {
    /// Tries `work` on each mirror of the reference's registry, and then on that. Only the last of them is waited for,
    /// and none unless `is_patient`.
    pub(crate) async fn ask<T, F: Future<Output = Result<T, Cause>>>(
        &self,
        (job, reference): (&Job, &Reference),
        is_patient: bool,
        report: &ProgressReporter,
        work: impl Fn(Registry) -> F,
    ) -> Result<T, Cause> {
        let attempt = |mirror, is_patient| {
            let work = &work;
            async move {
                let mut registry = Registry::new(reference, mirror, job.client(), &self.settings, report).await?;
                report.publish(&format!("asking {} for {}", registry.name, reference.repository()));
                registry.is_patient = is_patient;
                work(registry).await
            }
        };
        let (mut busy, mut failures) = (None, String::new());
        for mirror in self.settings.mirrors.get(reference.registry()).into_iter().flatten() {
            match attempt(Some(mirror.as_str()), false).await {
                Ok(done) => return Ok(done),
                Err(cause) => {
                    busy = busy.or(matches!(cause, Cause::Busy { .. }).then_some(mirror));
                    failures += &format!("{}, and ", cause.to_string().split(';').next().unwrap_or_default());
                }
            }
        }
        match (attempt(None, is_patient && busy.is_none()).await, busy) {
            // The mirror may be the only one that this server can reach.
            (Err(cause), Some(mirror)) if cause.may_pass() && is_patient => attempt(Some(mirror.as_str()), true).await,
            (result, _) => result.map_err(|cause| cause.after(&failures)),
        }
    }

    pub(crate) async fn run(&self, job: Job, space: Option<Space>, report: ProgressReporter) -> Result<Image, Cause> {
        // Another pull may have ended since the caller looked.
        if let Some(image) = self.cached(&job, job.pinned) {
            return Ok(image);
        }
        let (job, report) = (&job, &report);
        let pulled = match (&job.source, job.pinned, job.stored.zip(space)) {
            (_, Some(digest), Some((snapshot, space))) => self.load_stored(job, space, snapshot, digest, report).await,
            (Source::Registry(reference), Some(digest), None) => {
                let fetch = |registry| async move { self.fetch(job, &registry, digest, report).await };
                self.ask((job, reference), true, report, fetch).await
            }
            (Source::Registry(_), None, _) => {
                Err(Cause::Refused("its tag was not resolved; report this as a bug".into()))
            }
            (Source::Local(local), ..) => self.load_local(job, local.clone(), report).await,
            (Source::Scratch, ..) => {
                let (digest, config) = Config::of_scratch()?;
                self.unpack(job, Found { digest, config, origins: Vec::new(), audience: Audience::Public }, report)
                    .await
            }
        };
        match (pulled, job.pinned) {
            (Err(cause), Some(digest)) => self.remap(job, digest, report).await.ok_or(cause),
            (pulled, _) => pulled,
        }
    }

    pub(crate) fn cached(&self, job: &Job, digest: Option<Digest>) -> Option<Image> {
        self.cache.find_image(&job.scope, &job.record_name(digest?))
    }

    pub(crate) async fn find_local(&self, local: Local, pinned: Option<Digest>) -> Result<local::Found, Cause> {
        let (work, free_bytes) = (self.cache.work(), self.limits()?.bytes);
        blocking(move || local::find(&local, pinned, &work, free_bytes)).await
    }

    async fn load_local(&self, job: &Job, local: Local, report: &ProgressReporter) -> Result<Image, Cause> {
        let local::Found { digest, config, layers } = self.find_local(local, job.pinned).await?;
        if let Some(image) = self.cached(job, Some(digest)) {
            return Ok(image);
        }
        let origins = layers.into_iter().map(|layer| Origin::Here(Box::new(|| Ok(layer)))).collect();
        self.unpack(job, Found { digest, config, origins, audience: Audience::Owner }, report).await
    }

    async fn load_stored(
        &self,
        job: &Job,
        space: Space,
        snapshot: SnapshotId,
        digest: Digest,
        report: &ProgressReporter,
    ) -> Result<Image, Cause> {
        let reader = space.clone();
        let (config, audience) = blocking(move || stored::read(&reader, snapshot, digest)).await?;
        if audience > job.scope.audience {
            return Err(Cause::Refused("it was built on an image that only the server's owner may use".into()));
        }
        let origin = |&diff_id| {
            let (space, work) = (space.clone(), self.cache.work());
            Origin::Here(Box::new(move || stored::read_layer(&space, snapshot, diff_id, &work)))
        };
        let origins = config.rootfs.diff_ids.iter().map(origin).collect();
        self.unpack(job, Found { digest, config, origins, audience }, report).await
    }

    /// Unpacks an image whose source is gone from a copy with other owners, as a server has whose ids have changed.
    async fn remap(&self, job: &Job, digest: Digest, report: &ProgressReporter) -> Option<Image> {
        let key = job.key(digest).hex();
        let records = job.scope.readable().flat_map(|(_, folder)| children(&self.cache.path(&folder, IMAGES, "")));
        let names = records.flatten().filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()));
        let other = names
            .filter(|name| name.starts_with(&key))
            .find_map(|name| self.cache.find_image(&job.scope, &name).filter(|image| !image.unpacked.is_empty()))?;
        let config = Config::parse(other.config.as_bytes(), Digest::of(&other.config), other.unpacked.len()).ok()?;
        let origin = |dir: PathBuf| {
            Origin::Here(Box::new(move || Ok(Packed { content: Box::new(layer::repack(&dir)?), digest: None })))
        };
        let origins = other.unpacked.iter().cloned().map(origin).collect();
        self.unpack(job, Found { digest, config, origins, audience: other.audience }, report).await.ok()
    }

    async fn fetch(
        &self,
        job: &Job,
        registry: &Registry,
        digest: Digest,
        report: &ProgressReporter,
    ) -> Result<Image, Cause> {
        let (mut next, mut depth) = (digest, 0);
        let manifest = loop {
            match manifest::read_node(&registry.manifest(&next.to_string()).await?, next, depth)? {
                ManifestNode::Image(manifest) => break manifest,
                ManifestNode::Follow(inner) => (next, depth) = (inner, depth + 1),
            }
        };
        let config = registry.config(manifest.config.digest).await?;
        let config = Config::parse(&config, manifest.config.digest, manifest.layers.len())?;
        let origins = manifest.layers.iter().map(|blob| Origin::Registry(registry, blob)).collect();
        self.unpack(job, Found { digest, config, origins, audience: registry.audience }, report).await
    }

    async fn unpack(&self, job: &Job, found: Found<'_>, report: &ProgressReporter) -> Result<Image, Cause> {
        let Found { digest, config, origins, audience } = found;
        let (diff_ids, limits) = (&config.rootfs.diff_ids, self.limits()?);
        report.publish(&format!("waiting for {} layers", diff_ids.len()));
        let size = |origin: &Origin| if let Origin::Registry(_, blob) = origin { blob.size } else { 0 };
        let unpacking = Unpacking {
            cache: &self.cache,
            job,
            scope: job.scope.with(audience),
            lease: self.cache.leases.new_lease(),
            budget: Arc::new(limits.budget()),
            download_budget: limits.budget(),
            slots: Semaphore::new(AT_ONCE),
            received: origins.iter().map(|_| AtomicU64::new(0)).collect(),
            total: origins.iter().map(size).fold(0, u64::saturating_add),
            report,
        };
        let layers = origins.into_iter().zip(diff_ids.iter().copied()).enumerate();
        let layers: Vec<_> = layers.map(|(index, (origin, diff_id))| unpacking.layer(index, origin, diff_id)).collect();
        let unpacked = try_join_all(layers).await.inspect_err(|_| self.cache.grown.notify_one())?;

        let Unpacking { scope, lease, .. } = unpacking;
        let chain = Digest::of(diff_ids.iter().fold("correction".to_owned(), |chain, id| chain + &id.hex()));
        let claim = self.cache.claim_layer(&scope, &entry_name(chain, &variant(job.ids)), &lease).await;
        let (cache, ids, name) = (self.cache.clone(), job.ids, job.record_name(digest));
        let (reference, digest) = (job.reference.clone(), ax_core::manifest::pin(&digest.to_string(), job.stored));
        blocking(move || {
            let mounted = cache.in_scratch(|scratch| {
                let correction = scratch.join("correction");
                let budget = Limits { bytes: u64::MAX, ..limits }.budget();
                let below = layer::stack(&unpacked, &correction, ids, &budget)?;
                let top = match claim {
                    Claim::Present(path) => Some(path),
                    Claim::Missing(reservation) => {
                        correction.exists().then(|| reservation.fill(&correction)).transpose()?
                    }
                };
                Ok::<Vec<_>, Cause>(top.into_iter().chain(below).collect())
            })?;
            let [unpacked, mounted] =
                [unpacked, mounted].map(|all| all.iter().map(|dir| cache.relative(dir)).collect());
            let (atespace, created) = (scope.atespace.clone(), SystemTime::now());
            let record = Record { reference, atespace, digest, config: config.text, unpacked, mounted, created };
            Ok(cache.add_image(&scope, &name, record, lease)?)
        })
        .await
    }

    /// A tenth of the free space is left to the rest of the server.
    fn limits(&self) -> Result<Limits, Cause> {
        let limits = self.settings.limits;
        Ok(Limits { bytes: limits.bytes.min(self.cache.free_bytes()? / 10 * 9), ..limits })
    }
}

/// What the layers of one image share while they are unpacked.
struct Unpacking<'a> {
    cache: &'a Arc<Cache>,
    job: &'a Job,
    scope: Scope,
    lease: Lease,
    budget: Arc<Budget>,
    download_budget: Budget,
    slots: Semaphore,
    /// How many bytes of each layer's download are here.
    received: Vec<AtomicU64>,
    total: u64,
    report: &'a ProgressReporter,
}

impl Unpacking<'_> {
    async fn layer(&self, index: usize, origin: Origin<'_>, diff_id: Digest) -> Result<PathBuf, Cause> {
        let name = entry_name(diff_id, &variant(self.job.ids));
        let reservation = match self.cache.claim_layer(&self.scope, &name, &self.lease).await {
            Claim::Missing(reservation) => reservation,
            Claim::Present(path) => {
                if let Origin::Registry(_, blob) = origin {
                    self.received[index].store(blob.size, Ordering::Relaxed);
                }
                return Ok(path);
            }
        };
        let _slot = self.slots.acquire().await;
        let open: Box<dyn FnOnce() -> Result<Packed, Cause> + Send> = match origin {
            Origin::Here(open) => open,
            Origin::Registry(registry, blob) => {
                self.download_budget.spend_bytes(blob.size)?;
                let path = self.cache.path(&self.scope.folder(), DOWNLOADS, &format!("{name}-{}", blob.digest.hex()));
                self.lease.hold(&path);
                download(registry, blob, &path, |bytes| self.note_received(index, bytes)).await?;
                let content = Box::new(FileRange::whole(&path)?);
                fs::remove_file(path)?;
                Box::new(|| Ok(Packed { content, digest: None }))
            }
        };
        self.report.publish(&format!("unpacking layer {} of {}", index + 1, self.received.len()));
        self.write(reservation, open, diff_id).await
    }

    async fn write(
        &self,
        reservation: Reservation,
        open: Box<dyn FnOnce() -> Result<Packed, Cause> + Send>,
        diff_id: Digest,
    ) -> Result<PathBuf, Cause> {
        let (cache, ids, budget) = (self.cache.clone(), self.job.ids, self.budget.clone());
        blocking(move || {
            cache.in_scratch(|scratch| {
                let [dir, staged] = ["layer", "staged"].map(|name| scratch.join(name));
                fs::create_dir(&staged)?;
                layer::unpack(open()?, diff_id, [&dir, &staged], ids, &budget)?;
                Ok(reservation.fill(&dir)?)
            })
        })
        .await
    }

    fn note_received(&self, index: usize, bytes: u64) {
        self.received[index].store(bytes, Ordering::Relaxed);
        let sum = self.received.iter().map(|count| count.load(Ordering::Relaxed)).fold(0, u64::saturating_add);
        let megabytes = |bytes: u64| format!("{}.{}", bytes / 1_000_000, bytes / 100_000 % 10);
        self.report.publish(&format!("downloading: {} of {} MB", megabytes(sum), megabytes(self.total)));
    }
}
