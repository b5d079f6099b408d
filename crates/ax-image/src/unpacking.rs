//! Unpacks those layers of an image that the cache lacks, and records the image.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use futures::future::try_join_all;
use tokio::sync::Semaphore;

use crate::archive::FileRange;
use crate::blocking::blocking;
use crate::budget::{Budget, Limits};
use crate::cache::{Cache, Claim, DOWNLOADS, Reservation, entry_name, variant};
use crate::digest::Digest;
use crate::download::download;
use crate::error::Cause;
use crate::image::{Image, Record};
use crate::job::Job;
use crate::layer::{self, Packed};
use crate::lease::Lease;
use crate::manifest::{Config, Descriptor};
use crate::registry::Registry;
use crate::scope::{Audience, Scope};
use crate::shared_pulls::ProgressReporter;

/// How many layers of one image are downloaded or unpacked at once.
const AT_ONCE: usize = 4;
/// Stacking holds all of an image's names in memory, and the images of a batch get there together.
static STACKING: Semaphore = Semaphore::const_new(4);

/// Opens a layer's archive. It may block.
type Opener = Box<dyn FnOnce() -> Result<Packed, Cause> + Send>;

/// Where a layer's archive is.
pub(crate) enum Origin<'a> {
    Registry(&'a Registry, &'a Descriptor),
    Here(Opener),
}

/// An image that has been found, and is to be unpacked.
pub(crate) struct Found<'a> {
    pub(crate) digest: Digest,
    pub(crate) config: Config,
    /// In the order of the config's layers.
    pub(crate) origins: Vec<Origin<'a>>,
    pub(crate) audience: Audience,
}

pub(crate) async fn unpack(
    cache: &Arc<Cache>,
    limits: Limits,
    job: &Job,
    found: Found<'_>,
    report: &ProgressReporter,
) -> Result<Image, Cause> {
    let Found { digest, config, origins, audience } = found;
    let diff_ids = &config.rootfs.diff_ids;
    report.publish(&format!("waiting for {} layers", diff_ids.len()));
    let size = |origin: &Origin| if let Origin::Registry(_, blob) = origin { blob.size } else { 0 };
    let unpacking = Unpacking {
        cache,
        job,
        scope: job.scope.with(audience),
        lease: cache.leases.new_lease(),
        budget: Arc::new(limits.budget()),
        download_budget: limits.budget(),
        slots: Semaphore::new(AT_ONCE),
        received: origins.iter().map(|_| AtomicU64::new(0)).collect(),
        total: origins.iter().map(size).fold(0, u64::saturating_add),
        report,
    };
    let layers = origins.into_iter().zip(diff_ids.iter().copied()).enumerate();
    let layers: Vec<_> = layers.map(|(index, (origin, diff_id))| unpacking.layer(index, origin, diff_id)).collect();
    let unpacked = try_join_all(layers).await.inspect_err(|_| cache.grown.notify_one())?;

    let Unpacking { scope, lease, .. } = unpacking;
    let chain = Digest::of(diff_ids.iter().fold("correction".to_owned(), |chain, id| chain + &id.hex()));
    let claim = cache.claim_layer(&scope, &entry_name(chain, &variant(job.ids)), &lease).await;
    let turn = STACKING.acquire().await;
    let (cache, ids, name) = (cache.clone(), job.ids, job.record_name(digest));
    let (reference, digest) = (job.reference.clone(), ax_core::manifest::pin(&digest.to_string(), job.stored));
    blocking(move || {
        let _turn = turn;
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
        let [unpacked, mounted] = [unpacked, mounted].map(|all| all.iter().map(|dir| cache.relative(dir)).collect());
        let (atespace, created) = (scope.atespace.clone(), SystemTime::now());
        let record = Record { reference, atespace, digest, config: config.text, unpacked, mounted, created };
        Ok(cache.add_image(&scope, &name, record, lease)?)
    })
    .await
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
        let open: Opener = match origin {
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

    async fn write(&self, reservation: Reservation, open: Opener, diff_id: Digest) -> Result<PathBuf, Cause> {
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
