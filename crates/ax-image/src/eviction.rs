//! Removes images from the cache, but none that is in use, and none that a stored run needs and could not get again.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ax_core::owner::IdMap;

use crate::blocking::blocking;
use crate::cache::Cache;
use crate::error::Cause;
use crate::inventory::{Cached, Entry, Inventory, is_readable};
use crate::job::{Job, Pull};
use crate::pull::Puller;
use crate::reference::Source;
use crate::registry::Registry;
use crate::shared_pulls::ProgressReporter;

/// An image that a stored run or a Snapshot names.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Need {
    pub reference: String,
    /// `None` if it is not known which image the reference stood for, or will.
    pub digest: Option<String>,
    /// These three are as in [`Pull`].
    pub scope: String,
    pub owner: bool,
    pub logins: Arc<[String]>,
    /// Whether the run has ended, so that only a fork or a look at its past would use the image.
    pub has_ended: bool,
}

/// Each need, and the name of one who has it.
pub type Needs = std::collections::HashMap<Need, String>;

/// One pass of removals. Only one may exist at a time.
pub(crate) struct Removal<'a> {
    puller: &'a Puller,
    pub(crate) inventory: Inventory,
    /// Each as the pull that it would make, with whether it has ended and who has it.
    needs: Vec<(Job, bool, String)>,
    /// The registries that did not answer, and are not asked again.
    silent: HashSet<String>,
}

impl<'a> Removal<'a> {
    pub(crate) async fn begin(puller: &'a Puller) -> Result<Self, Cause> {
        let cache = puller.cache.clone();
        cache.leases.begin_removal();
        let inventory = blocking(move || Ok(Inventory::read(&cache)?)).await?;
        Ok(Self { puller, inventory, needs: Vec::new(), silent: HashSet::new() })
    }

    /// `needs` must have been read after the removal began. A run that began since has leased its image.
    pub(crate) fn heed(&mut self, needs: Needs) {
        let job = |(Need { reference, digest, scope, owner, logins, has_ended }, who): (Need, String)| {
            let (digest, ids) = (digest.as_deref(), IdMap::single(0, 0));
            let request = Pull {
                reference: &reference,
                digest,
                scope: &scope,
                owner,
                logins: &logins,
                space: None,
                ids,
                is_legacy: false,
            };
            Job::new(request).ok().map(|job| (job, has_ended, who))
        };
        self.needs = needs.into_iter().filter_map(job).collect();
    }

    /// Removes the least recently used images until the cache takes at most `limit` bytes, or no more can go.
    pub(crate) async fn shrink_to(&mut self, limit: u64) -> Result<(), Cause> {
        self.remove_unused_layers().await?;
        for path in Vec::from_iter(self.inventory.entries.iter().map(|entry| entry.path.clone())) {
            if self.inventory.bytes() <= limit {
                break;
            } else if !self.puller.cache.leases.is_held(&path) && self.needed_by(&path).await.is_none() {
                self.remove_record(&path)?;
                self.remove_unused_layers().await?;
            }
        }
        self.remove_stale_tags()
    }

    /// Removes one name of an image, and the image with its last name.
    pub(crate) async fn delete(&mut self, image: &Cached) -> Result<(), Cause> {
        let records = if image.has_other_name { &[] } else { &image.records[..] };
        for path in records {
            if let Some(who) = self.needed_by(path).await {
                return Err(Cause::Refused(format!("{who} needs it, and could not get it again; delete that first")));
            }
        }
        for path in records {
            if !self.remove_record(path)? {
                return Err(Cause::Refused("a sandbox is using it; suspend or delete that run first".into()));
            }
        }
        image.tags.iter().try_for_each(|tag| remove_file(&self.puller.cache, tag))?;
        self.remove_unused_layers().await?;
        self.remove_stale_tags()
    }

    /// Returns who needs the image with this record and could not get it again, if anybody does.
    async fn needed_by(&mut self, record: &Path) -> Option<String> {
        let entry = self.inventory.entries.iter().find(|entry| entry.path == record)?;
        // A built image can always be had from its atespace's store.
        let digest = entry.pulled_digest()?;
        for (job, has_ended, who) in self.needs.iter().filter(|(job, ..)| means(job, entry)) {
            let is_elsewhere = match &job.source {
                Source::Scratch => true,
                // Files come and go, so a run that is still at work does not depend on one.
                Source::Local(local) => *has_ended && self.puller.find_local(local.clone(), Some(digest)).await.is_ok(),
                Source::Registry(reference) if self.silent.contains(reference.registry()) => false,
                Source::Registry(reference) => {
                    let head = |registry: Registry| async move { registry.digest_of(&digest.to_string()).await };
                    let asked = self.puller.ask((job, reference), false, &ProgressReporter::default(), head).await;
                    self.silent.extend(asked.as_ref().is_err_and(Cause::may_pass).then(|| reference.registry().into()));
                    asked.is_ok()
                }
            };
            if !is_elsewhere {
                return Some(who.clone());
            }
        }
        None
    }

    /// Returns false if the image is in use.
    fn remove_record(&mut self, path: &Path) -> Result<bool, Cause> {
        let cache = &self.puller.cache;
        let is_removed = cache.leases.remove(path, || remove_file(cache, path))?;
        self.inventory.entries.retain(|entry| !is_removed || entry.path != path);
        Ok(is_removed)
    }

    async fn remove_unused_layers(&mut self) -> Result<(), Cause> {
        let used: HashSet<_> = self.inventory.entries.iter().flat_map(|entry| entry.record.layers()).collect();
        let mut unused: Vec<PathBuf> = self.inventory.sizes.keys().filter(|it| !used.contains(it)).cloned().collect();
        let cache = self.puller.cache.clone();
        let removed = blocking(move || {
            let mut removed = Vec::new();
            for layer in unused.drain(..) {
                let path = cache.dir.join(&layer);
                // It is moved away first, so that no pull finds half a layer.
                let remove = |trash: &Path| cache.leases.remove(&path, || fs::rename(&path, trash.join("layer")));
                removed.extend((!path.exists() || cache.in_scratch(remove)?).then_some(layer));
            }
            Ok(removed)
        });
        for layer in removed.await? {
            self.inventory.sizes.remove(&layer);
        }
        Ok(())
    }

    fn remove_stale_tags(&self) -> Result<(), Cause> {
        Ok(self.inventory.stale_tags().try_for_each(|tag| remove_file(&self.puller.cache, tag))?)
    }
}

/// Whether a pull of `job` could give the image of `entry`.
fn means(job: &Job, entry: &Entry) -> bool {
    job.pinned.is_none_or(|digest| entry.pulled_digest() == Some(digest))
        && job.stored.is_none()
        && entry.is_from(&job.source)
        && is_readable(&entry.path, &job.scope)
}

fn remove_file(cache: &Cache, path: &Path) -> std::io::Result<()> {
    let removed = ax_snapshot::remove_tree(path);
    *cache.references.lock() = None;
    removed
}
