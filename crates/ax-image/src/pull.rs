//! Runs one pull: checks the cache, resolves the reference, downloads, unpacks and records the image.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::future::try_join_all;
use oci_spec::distribution::Reference;
use tokio::sync::Semaphore;

use crate::archive::Part;
use crate::cache::{Cache, Claim, Record, Shelf, Vacancy};
use crate::digest::Digest;
use crate::error::Cause;
use crate::flights::Report;
use crate::layer::{Budget, Layer};
use crate::manifest::{self, Config, Descriptor, Step};
use crate::reference::{Local, Source};
use crate::registry::Registry;
use crate::transport::{self, Judge};
use crate::{Image, credentials, local, unpack};

const DOWNLOADS_AT_ONCE: usize = 4;

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) owner: (u32, u32),
    pub(crate) open_registries: Vec<String>,
    pub(crate) is_private: Judge,
    pub(crate) docker_config: Option<PathBuf>,
    pub(crate) remember_tag: Duration,
    pub(crate) stall: Duration,
    pub(crate) budget: Budget,
}

impl Settings {
    pub(crate) fn new(owner: (u32, u32)) -> Self {
        Self {
            owner,
            open_registries: Vec::new(),
            is_private: transport::is_private,
            docker_config: credentials::config_path(),
            remember_tag: Duration::from_secs(60),
            stall: Duration::from_secs(30),
            budget: Budget { bytes: 64 << 30, entries: 2_000_000, name_bytes: 512 << 20 },
        }
    }
}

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
    fn readable(&self) -> Shelf {
        Shelf::new(self.owner_scope.as_deref())
    }
}

#[derive(Clone)]
pub(crate) struct Puller {
    pub(crate) cache: Arc<Cache>,
    pub(crate) settings: Arc<Settings>,
}

impl Puller {
    pub(crate) async fn run(&self, job: Job, report: Report) -> Result<Image, Cause> {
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

    fn recall(&self, job: &Job, digest: Option<Digest>) -> Option<Record> {
        self.cache.recall(&job.readable(), &job.source.at(digest?))
    }

    async fn load_local(&self, job: &Job, local: Local, report: &Report) -> Result<Record, Cause> {
        if let Some(record) = self.recall(job, job.pinned) {
            return Ok(record);
        }
        let (work, room, pinned) = (self.cache.work(), self.budget()?.bytes, job.pinned);
        let local::Found { digest, config, layers } =
            blocking(move || local::find(&local, pinned, &work, room)).await?;
        if let Some(record) = self.recall(job, Some(digest)) {
            return Ok(record);
        }
        let root = match self.cache.claim_root(&job.readable(), &config.rootfs.diff_ids).await {
            Claim::Present(root) => root,
            Claim::Missing(vacancy) => self.unpack(vacancy, layers, report).await?,
        };
        self.remember(job.readable(), job.source.at(digest), self.cache.record(digest, &root, config.process)).await
    }

    async fn pull_remote(&self, job: &Job, reference: &Reference, report: &Report) -> Result<Record, Cause> {
        let wanted = job.pinned.or(reference.digest().map(str::parse).transpose()?);
        if let Some(record) = self.recall(job, wanted) {
            return Ok(record);
        }
        report.say(&format!("asking {} for {}", reference.registry(), reference.repository()));
        let registry = Registry::new(reference, job.owner_scope.is_some(), &self.settings).await?;
        let shelf = Shelf::new(job.owner_scope.as_deref().filter(|_| registry.privileged));
        let document = match registry.manifest(wanted).await {
            Err(cause @ Cause::Unavailable(_)) if wanted.is_none() => {
                return self.cache.recall(&job.readable(), &reference.whole()).ok_or(cause);
            }
            other => other?,
        };
        let digest = wanted.unwrap_or_else(|| Digest::of(&document));
        let record = match self.cache.recall(&shelf, &job.source.at(digest)) {
            Some(record) => record,
            None => {
                let record = self.fetch(&registry, &shelf, document, digest, report).await?;
                self.remember(shelf.clone(), job.source.at(digest), record).await?
            }
        };
        if wanted.is_some() {
            return Ok(record);
        }
        self.remember(shelf, reference.whole(), record).await
    }

    async fn fetch(
        &self,
        registry: &Registry,
        shelf: &Shelf,
        document: Vec<u8>,
        digest: Digest,
        report: &Report,
    ) -> Result<Record, Cause> {
        let (mut step, mut depth) = (manifest::step(&document, digest, 0)?, 0);
        let manifest = loop {
            depth += 1;
            match step {
                Step::Image(manifest) => break manifest,
                Step::Follow(next) => step = manifest::step(&registry.manifest(Some(next)).await?, next, depth)?,
            }
        };
        let config = tokio::fs::read(self.blob(registry, shelf, &manifest.config, |_| ()).await?).await?;
        let config = Config::parse(&config, manifest.config.digest, manifest.layers.len())?;
        let diff_ids = &config.rootfs.diff_ids;
        report.say(&format!("waiting for {} layers", diff_ids.len()));
        let root = match self.cache.claim_root(shelf, diff_ids).await {
            Claim::Present(root) => root,
            Claim::Missing(vacancy) => {
                let files = self.download(registry, shelf, &manifest.layers, report).await?;
                let layers = files.iter().zip(&manifest.layers).zip(diff_ids).map(|((file, blob), &diff_id)| {
                    Ok(Layer { content: Part::whole(file)?, digest: Some(blob.digest), diff_id })
                });
                let layers = layers.collect::<Result<_, Cause>>()?;
                self.unpack(vacancy, layers, report).await?
            }
        };
        Ok(self.cache.record(digest, &root, config.process))
    }

    async fn download(
        &self,
        registry: &Registry,
        shelf: &Shelf,
        layers: &[Descriptor],
        report: &Report,
    ) -> Result<Vec<PathBuf>, Cause> {
        let total = layers.iter().fold(0, |sum: u64, layer| sum.saturating_add(layer.size));
        self.budget()?.spend_bytes(total)?;
        let counts: &Vec<_> = &layers.iter().map(|_| AtomicU64::new(0)).collect();
        let slots = &Semaphore::new(DOWNLOADS_AT_ONCE);
        let megabytes = |bytes: u64| format!("{}.{}", bytes / 1_000_000, bytes / 100_000 % 10);
        try_join_all(layers.iter().zip(counts).map(|(layer, count)| async move {
            let received = |bytes| {
                count.store(bytes, Ordering::Relaxed);
                let sum = counts.iter().map(|count| count.load(Ordering::Relaxed)).sum();
                report.say(&format!("downloading: {} of {} MB", megabytes(sum), megabytes(total)));
            };
            let _slot = slots.acquire().await;
            let file = self.blob(registry, shelf, layer, received).await?;
            received(layer.size);
            Ok(file)
        }))
        .await
    }

    async fn blob(
        &self,
        registry: &Registry,
        shelf: &Shelf,
        blob: &Descriptor,
        received: impl Fn(u64),
    ) -> Result<PathBuf, Cause> {
        match self.cache.claim_blob(shelf, blob.digest).await {
            Claim::Present(path) if path.metadata()?.len() == blob.size => Ok(path),
            Claim::Present(_) => Err(Cause::Damaged(format!("the manifest has the wrong size for {}", blob.digest))),
            Claim::Missing(vacancy) => {
                let file = registry.blob(blob, &self.cache.work(), received).await?;
                blocking(move || Ok(vacancy.fill_with_file(file)?)).await
            }
        }
    }

    async fn unpack(&self, vacancy: Vacancy, layers: Vec<Layer>, report: &Report) -> Result<PathBuf, Cause> {
        let (work, owner, budget, report) = (self.cache.work(), self.settings.owner, self.budget()?, report.clone());
        blocking(move || {
            let scratch = tempfile::tempdir_in(work)?.keep();
            let root = unpack::unpack(layers, &scratch, owner, budget, |line| report.say(line));
            let root = root.and_then(|root| Ok(vacancy.fill_with_tree(&root)?));
            ax_snapshot::remove_tree(&scratch)?;
            root
        })
        .await
    }

    async fn remember(&self, shelf: Shelf, name: String, record: Record) -> Result<Record, Cause> {
        let cache = self.cache.clone();
        blocking(move || Ok(cache.remember(&shelf, &name, &record).map(|()| record)?)).await
    }

    fn budget(&self) -> Result<Budget, Cause> {
        let budget = self.settings.budget;
        Ok(Budget { bytes: budget.bytes.min(self.cache.room()?), ..budget })
    }
}

/// Runs `work` on the blocking pool. It runs to its end, cleanup included, even if the pull is dropped.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Cause> + Send + 'static,
) -> Result<T, Cause> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Cause::Refused(format!("{error}; try again")))?
}
