//! Works out what takes the disk, for `ax df`.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ax_core::disk_usage::{DiskUsage, Item, ServerUsage};
use ax_core::id::{Atespace, RunId, SnapshotId};
use ax_core::keep_history::KeepHistory;
use ax_core::resource::{Kind, Name};
use ax_snapshot::{Attribution, disk_usage};
use ax_store::{Filter, Record};
use futures::TryStreamExt;

use crate::caller::Caller;
use crate::collection::kept_snapshots;
use crate::error::{Error, Result, blocking};
use crate::retention::Retention;
use crate::thinning::Thinner;

/// How many runs' snapshots are asked for concurrently.
const AT_ONCE: usize = 4;

/// Something that can be deleted, with the snapshots of all that would go with it.
#[derive(Default)]
struct Holder {
    /// None if the caller may not see it, or if it is an atespace's build steps.
    name: Option<Name>,
    run: Option<Record>,
    snapshots: Vec<SnapshotId>,
}

pub struct DiskReporter {
    pub(crate) thinner: Arc<Thinner>,
    pub(crate) retention: Arc<Retention>,
}

impl DiskReporter {
    /// Reports on one atespace or on all, with the `top` largest runs and resources.
    pub async fn report(&self, caller: Caller, atespace: Option<Atespace>, top: usize) -> Result<DiskUsage> {
        let mut usage = DiskUsage::default();
        let atespaces = match atespace {
            Some(one) => vec![one],
            None => self.thinner.collector.atespaces().await?,
        };
        for atespace in &atespaces {
            self.add_atespace(caller, atespace, top, &mut usage).await?;
        }
        usage.items.sort_by_key(|item| std::cmp::Reverse(item.bytes));
        usage.items.truncate(top);
        if caller == Caller::Owner {
            usage.server = Some(self.server().await?);
        }
        Ok(usage)
    }

    async fn server(&self) -> Result<ServerUsage> {
        let Thinner { runs, settings, .. } = &*self.thinner;
        let (files, home, archive) = (runs.files.clone(), settings.home.folder.clone(), self.retention.folder()?);
        let log_bytes = runs.store.totals().await?.bytes.unsigned_abs();
        blocking(move || {
            let (volume, bucket_cache_bytes) = (rustix::fs::statvfs(&home)?, disk_usage(&files.remote_cache()));
            Ok::<_, std::io::Error>(ServerUsage {
                folder: home.display().to_string(),
                size_bytes: volume.f_blocks.saturating_mul(volume.f_frsize),
                free_bytes: volume.f_bavail.saturating_mul(volume.f_frsize),
                log_bytes,
                archive_folder: archive.display().to_string(),
                archive_bytes: archive.canonicalize().map_or(0, |folder| disk_usage(&folder)),
                image_cache_bytes: disk_usage(&home.join("images")),
                layer_cache_bytes: disk_usage(&files.layers),
                bucket_cache_bytes,
                sandbox_bytes: disk_usage(files.scratch_folder()).saturating_sub(bucket_cache_bytes),
            })
        })
        .await
    }

    async fn add_atespace(&self, caller: Caller, atespace: &Atespace, top: usize, usage: &mut DiskUsage) -> Result<()> {
        let runs = &self.thinner.runs;
        let (space, hold) = (runs.files.space(atespace), runs.files.hold());
        let holders = Arc::new(self.holders(caller, atespace).await?);
        let mut others = HashSet::<_>::from_iter(kept_snapshots(&runs.store, atespace, space.clone()).await?);
        let held = || holders.iter().flat_map(|holder| &holder.snapshots).copied();
        let _pin = space.lease(others.iter().copied().chain(held()));
        drop(hold);
        for snapshot in held() {
            others.remove(&snapshot);
        }
        let claimants = holders.clone();
        let (attribution, stored) = blocking(move || {
            let (stored, mut attribution) = (space.stored_bytes()?, Attribution::new(space)?);
            (0..).zip(claimants.iter()).try_for_each(|(index, holder)| attribution.claim(index, &holder.snapshots))?;
            // These are of deleted runs whose events several forks share.
            attribution.claim(Attribution::SHARED, &Vec::from_iter(others))?;
            Ok::<_, Error>((Arc::new(attribution), stored))
        })
        .await?;

        let (mut sizes, totals) = (attribution.bytes_by_holder(), &mut usage.snapshots);
        totals.bytes += stored;
        totals.unused_bytes += stored.saturating_sub(sizes.values().sum());
        totals.shared_bytes += sizes.remove(&Attribution::SHARED).unwrap_or(0);
        let mut sizes = Vec::from_iter(sizes);
        sizes.sort_by_key(|&(index, bytes)| (std::cmp::Reverse(bytes), index));
        let mut left = top;
        for (index, bytes) in sizes {
            let Holder { name, run, snapshots } = &holders[index as usize];
            let phase = run.as_ref().map(|run| run.summary.status.phase);
            usage.snapshots.ended_bytes += if phase.is_some_and(|phase| phase.is_ended()) { bytes } else { 0 };
            let Some(Name { atespace, kind, name }) = name.clone().filter(|_| left > 0) else { continue };
            left -= 1;
            let mut history_bytes = 0;
            // A run that is damaged, or has just been deleted, has no history to give up.
            if let Some(run) = run
                && let Ok(thinned) = self.thinner.plan(run, Some(&KeepHistory::last(1))).await
                && !thinned.snapshots.is_empty()
            {
                let kept = Vec::from_iter(snapshots.iter().copied().filter(|id| !thinned.snapshots.contains(id)));
                let attribution = attribution.clone();
                history_bytes = bytes.saturating_sub(blocking(move || attribution.bytes_reached(index, &kept)).await?);
            }
            usage.items.push(Item { atespace, kind, name, phase, bytes, history_bytes });
        }
        Ok(())
    }

    /// A run that belongs to another, or to a Workspace, counts as a part of that.
    async fn holders(&self, caller: Caller, atespace: &Atespace) -> Result<Vec<Holder>> {
        let Thinner { runs, resources, .. } = &*self.thinner;
        let (mut holders, mut parts) = (HashMap::<RunId, Holder>::new(), HashMap::new());
        for kind in [Kind::Workspace, Kind::Snapshot, Kind::Image] {
            for resource in resources.all(Caller::Owner, kind, Some(atespace)).await? {
                let name = caller.may_use(&resource).is_ok().then(|| resource.manifest.name());
                holders.insert(resource.id, Holder { name, run: None, snapshots: resource.snapshots().collect() });
            }
        }
        for kind in Kind::RUNS {
            let with_history = |record: Record| async move { Ok((runs.store.history(record.id).await?, record)) };
            let mut records =
                runs.records(Filter::Kind(kind, Some(atespace.clone()))).map_ok(with_history).try_buffered(AT_ONCE);
            while let Some((ax_store::History { mut snapshots, .. }, record)) = records.try_next().await? {
                snapshots.extend(
                    record.summary.needed_memory(crate::clock::now()).into_iter().flat_map(|it| it.snapshots()),
                );
                if let Some(owner) = record.summary.belongs_to() {
                    parts.insert(record.id, (owner, snapshots));
                } else {
                    let name = caller.may_touch(&record).is_ok().then(|| record.name.clone());
                    holders.insert(record.id, Holder { name, run: Some(record), snapshots });
                }
            }
        }
        for (owner, snapshots) in parts.values() {
            let top = std::iter::successors(Some(*owner), |id| parts.get(id).map(|(above, _)| *above)).last();
            holders.entry(top.unwrap_or(*owner)).or_default().snapshots.extend(snapshots);
        }
        Ok(holders.into_values().collect())
    }
}
