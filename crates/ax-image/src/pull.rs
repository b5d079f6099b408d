//! Runs one pull: finds an image's config, and where its layers are.

use std::path::PathBuf;
use std::sync::Arc;

use ax_core::id::SnapshotId;
use ax_snapshot::Space;
use oci_spec::distribution::Reference;

use crate::blocking::blocking;
use crate::budget::Limits;
use crate::cache::{Cache, IMAGES, children};
use crate::digest::Digest;
use crate::error::Cause;
use crate::image::Image;
use crate::job::Job;
use crate::layer::{self, Packed};
use crate::manifest::{self, Config, ManifestNode};
use crate::reference::{Local, Source};
use crate::registry::Registry;
use crate::scope::Audience;
use crate::settings::Settings;
use crate::shared_pulls::ProgressReporter;
use crate::unpacking::{self, Found, Origin};
use crate::{local, stored};

#[derive(Clone)]
pub(crate) struct Puller {
    pub(crate) cache: Arc<Cache>,
    pub(crate) settings: Arc<Settings>,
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
        unpacking::unpack(&self.cache, self.limits()?, job, found, report).await
    }

    /// A tenth of the free space is left to the rest of the server.
    fn limits(&self) -> Result<Limits, Cause> {
        let limits = self.settings.limits;
        Ok(Limits { bytes: limits.bytes.min(self.cache.free_bytes()? / 10 * 9), ..limits })
    }
}
