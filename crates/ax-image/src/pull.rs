//! Runs one pull: checks the cache, resolves the reference, downloads, unpacks and records the image.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::future::try_join_all;
use oci_spec::distribution::Reference;
use tokio::sync::Semaphore;

use crate::archive::FileRange;
use crate::blocking::blocking;
use crate::budget::Budget;
use crate::cache::{Cache, CacheScope, Claim, Record, Reservation};
use crate::digest::Digest;
use crate::error::Cause;
use crate::layer::{self, Layer};
use crate::manifest::{self, Config, Descriptor, ManifestNode};
use crate::reference::{Local, Source};
use crate::registry::Registry;
use crate::settings::Settings;
use crate::shared_pulls::ProgressReporter;
use crate::{Image, local};

const MAX_DOWNLOADS: usize = 4;

/// Everything that decides the outcome of a pull, so that equal jobs can share one.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Job {
    pub(crate) source: Source,
    pub(crate) pinned: Option<Digest>,
    /// Whether the caller wants only the image's digest.
    pub(crate) only_digest: bool,
    /// The atespace if the caller is the owner, and otherwise `None`.
    pub(crate) owner_scope: Option<String>,
}

impl Job {
    fn cache_scope(&self) -> CacheScope {
        CacheScope::new(self.owner_scope.as_deref())
    }
}

#[derive(Clone)]
pub(crate) struct Puller {
    pub(crate) cache: Arc<Cache>,
    pub(crate) settings: Arc<Settings>,
}

impl Puller {
    pub(crate) async fn run(&self, job: Job, report: ProgressReporter) -> Result<Image, Cause> {
        let record = match &job.source {
            Source::Registry(reference) if job.only_digest => {
                let digest = match job.pinned.or(reference.digest().map(str::parse).transpose()?) {
                    Some(digest) => digest,
                    None => {
                        let registry = Registry::new(reference, job.owner_scope.is_some(), &self.settings).await?;
                        Digest::of(&registry.manifest(None).await?)
                    }
                };
                return Ok(Image { digest: digest.to_string(), ..Image::default() });
            }
            Source::Registry(reference) => self.pull_remote(&job, reference, &report).await?,
            Source::Local(_) if job.owner_scope.is_none() => {
                let message = "only the server's owner may name a host path; push the image to a registry";
                return Err(Cause::Refused(message.into()));
            }
            Source::Local(local) => self.load_local(&job, local.clone(), &report).await?,
        };
        Ok(self.cache.image(record))
    }

    fn find_record(&self, job: &Job, digest: Option<Digest>) -> Option<Record> {
        self.cache.find_record(&job.cache_scope(), &job.source.at(digest?))
    }

    async fn load_local(&self, job: &Job, local: Local, report: &ProgressReporter) -> Result<Record, Cause> {
        if let Some(record) = self.find_record(job, job.pinned) {
            return Ok(record);
        }
        let (work, free_bytes, pinned) = (self.cache.work(), self.budget()?.bytes, job.pinned);
        let local::Found { digest, config, layers } =
            blocking(move || local::find(&local, pinned, &work, free_bytes)).await?;
        if let Some(record) = self.find_record(job, Some(digest)) {
            return Ok(record);
        }
        let root = match self.cache.claim_root(&job.cache_scope(), &config.rootfs.diff_ids).await {
            Claim::Present(root) => root,
            Claim::Missing(reservation) => self.unpack(reservation, layers, report).await?,
        };
        self.save_record(job.cache_scope(), job.source.at(digest), self.cache.record(digest, &root, config.process))
            .await
    }

    async fn pull_remote(&self, job: &Job, reference: &Reference, report: &ProgressReporter) -> Result<Record, Cause> {
        let wanted = job.pinned.or(reference.digest().map(str::parse).transpose()?);
        if let Some(record) = self.find_record(job, wanted) {
            return Ok(record);
        }
        report.publish(&format!("asking {} for {}", reference.registry(), reference.repository()));
        let registry = Registry::new(reference, job.owner_scope.is_some(), &self.settings).await?;
        let cache_scope = CacheScope::new(job.owner_scope.as_deref().filter(|_| registry.privileged));
        let document = match registry.manifest(wanted).await {
            Err(cause @ Cause::Unavailable(_)) if wanted.is_none() => {
                return self.cache.find_record(&job.cache_scope(), &reference.whole()).ok_or(cause);
            }
            other => other?,
        };
        let digest = wanted.unwrap_or_else(|| Digest::of(&document));
        let record = match self.cache.find_record(&cache_scope, &job.source.at(digest)) {
            Some(record) => record,
            None => {
                let record = self.fetch(&registry, &cache_scope, document, digest, report).await?;
                self.save_record(cache_scope.clone(), job.source.at(digest), record).await?
            }
        };
        if wanted.is_some() {
            return Ok(record);
        }
        self.save_record(cache_scope, reference.whole(), record).await
    }

    async fn fetch(
        &self,
        registry: &Registry,
        cache_scope: &CacheScope,
        document: Vec<u8>,
        digest: Digest,
        report: &ProgressReporter,
    ) -> Result<Record, Cause> {
        let (mut node, mut depth) = (manifest::read_node(&document, digest, 0)?, 0);
        let manifest = loop {
            depth += 1;
            match node {
                ManifestNode::Image(manifest) => break manifest,
                ManifestNode::Follow(next) => {
                    node = manifest::read_node(&registry.manifest(Some(next)).await?, next, depth)?
                }
            }
        };
        let config = tokio::fs::read(self.blob(registry, cache_scope, &manifest.config, |_| ()).await?).await?;
        let config = Config::parse(&config, manifest.config.digest, manifest.layers.len())?;
        let diff_ids = &config.rootfs.diff_ids;
        report.publish(&format!("waiting for {} layers", diff_ids.len()));
        let root = match self.cache.claim_root(cache_scope, diff_ids).await {
            Claim::Present(root) => root,
            Claim::Missing(reservation) => {
                let files = self.download(registry, cache_scope, &manifest.layers, report).await?;
                let layers = files.iter().zip(&manifest.layers).zip(diff_ids).map(|((file, blob), &diff_id)| {
                    Ok(Layer { content: FileRange::whole(file)?, digest: Some(blob.digest), diff_id })
                });
                let layers = layers.collect::<Result<_, Cause>>()?;
                self.unpack(reservation, layers, report).await?
            }
        };
        Ok(self.cache.record(digest, &root, config.process))
    }

    async fn download(
        &self,
        registry: &Registry,
        cache_scope: &CacheScope,
        layers: &[Descriptor],
        report: &ProgressReporter,
    ) -> Result<Vec<PathBuf>, Cause> {
        let total = layers.iter().fold(0, |sum: u64, layer| sum.saturating_add(layer.size));
        self.budget()?.spend_bytes(total)?;
        let counts: &Vec<_> = &layers.iter().map(|_| AtomicU64::new(0)).collect();
        let slots = &Semaphore::new(MAX_DOWNLOADS);
        let megabytes = |bytes: u64| format!("{}.{}", bytes / 1_000_000, bytes / 100_000 % 10);
        try_join_all(layers.iter().zip(counts).map(|(layer, count)| async move {
            let received = |bytes| {
                count.store(bytes, Ordering::Relaxed);
                let sum = counts.iter().map(|count| count.load(Ordering::Relaxed)).sum();
                report.publish(&format!("downloading: {} of {} MB", megabytes(sum), megabytes(total)));
            };
            let _slot = slots.acquire().await;
            let file = self.blob(registry, cache_scope, layer, received).await?;
            received(layer.size);
            Ok(file)
        }))
        .await
    }

    async fn blob(
        &self,
        registry: &Registry,
        cache_scope: &CacheScope,
        blob: &Descriptor,
        received: impl Fn(u64),
    ) -> Result<PathBuf, Cause> {
        match self.cache.claim_blob(cache_scope, blob.digest).await {
            Claim::Present(path) if path.metadata()?.len() == blob.size => Ok(path),
            Claim::Present(_) => Err(Cause::Damaged(format!("the manifest has the wrong size for {}", blob.digest))),
            Claim::Missing(reservation) => {
                let file = registry.blob(blob, &self.cache.work(), received).await?;
                blocking(move || Ok(reservation.fill_with_file(file)?)).await
            }
        }
    }

    async fn unpack(
        &self,
        reservation: Reservation,
        layers: Vec<Layer>,
        report: &ProgressReporter,
    ) -> Result<PathBuf, Cause> {
        let (work, owner, budget, report) = (self.cache.work(), self.settings.owner, self.budget()?, report.clone());
        blocking(move || {
            let scratch = tempfile::tempdir_in(work)?.keep();
            let root = layer::unpack(layers, &scratch, owner, budget, |line| report.publish(line));
            let root = root.and_then(|root| Ok(reservation.fill_with_tree(&root)?));
            ax_snapshot::remove_tree(&scratch)?;
            root
        })
        .await
    }

    async fn save_record(&self, cache_scope: CacheScope, name: String, record: Record) -> Result<Record, Cause> {
        let cache = self.cache.clone();
        blocking(move || Ok(cache.save_record(&cache_scope, &name, &record).map(|()| record)?)).await
    }

    fn budget(&self) -> Result<Budget, Cause> {
        let budget = self.settings.budget;
        Ok(Budget { bytes: budget.bytes.min(self.cache.free_bytes()?), ..budget })
    }
}
