//! Keeps the cache's stacks low and its size bounded, and has it outlast a restart.

use std::collections::HashSet;
use std::fs::{self, File};
use std::sync::{Arc, TryLockError};

use ax_core::id::Atespace;

use super::nearest::{Sketch, lease_at_once};
use super::record::Record;
use super::{Lowers, SMALL, Stack};
use crate::cache::lock;
use crate::error::{At, Error, Result};
use crate::{Overlay, Space, remove_tree};

/// How many folders of about one size are merged at once.
const RUN: usize = 6;
/// A sync makes every writer of the file system wait. Less than this many large differences are written again after
/// a restart.
const WORTH_SYNCING: u64 = 8;

impl Stack {
    /// How many of the topmost folders are to be merged. A folder is rewritten only together with half its size of
    /// later changes, so each change is written a logarithmic number of times.
    fn to_merge(&self) -> usize {
        let mut above = 0;
        let run = self.0.iter().map(|lower| lower.record.bytes.max(SMALL)).take_while(|bytes| {
            let joins = above == 0 || *bytes <= 2 * above;
            above += bytes;
            joins
        });
        Some(run.count()).filter(|count| *count >= RUN).unwrap_or(0)
    }

    pub fn wants_merging(&self) -> bool {
        self.to_merge() > 0
    }
}

impl Lowers {
    /// Writes one folder in place of the topmost ones of `stack`, for the overlays to come. It does nothing while
    /// another merge is under way.
    pub fn merge(&self, overlay: &Overlay, stack: &Stack) -> Result<()> {
        let (turn, Some(top)) = (self.merging.try_lock(), stack.0.first()) else { return Ok(()) };
        let Record { family, snapshot, .. } = top.record.clone();
        let stack = lock(&self.index).stack(&family, snapshot).unwrap_or_default();
        let Some(lowest) =
            stack.0[..stack.to_merge()].last().filter(|_| !matches!(turn, Err(TryLockError::WouldBlock)))
        else {
            return Ok(());
        };
        let (space, base) = (&overlay.space, lowest.record.base);
        let Some(_leases) = lease_at_once(space, base)?.zip(lease_at_once(space, snapshot)?) else { return Ok(()) };
        let bytes = overlay.weigh_difference(base, snapshot, u64::MAX)?.unwrap_or(u64::MAX);
        let merged =
            self.fill(overlay, Record { family, snapshot, base, bytes, sketch: Sketch::of(space, snapshot)? })?;
        lock(&self.index).replace(Arc::new(merged));
        Ok(())
    }

    pub fn atespaces(&self) -> HashSet<Atespace> {
        lock(&self.index).atespaces()
    }

    /// Gives up the folders whose snapshots a collection has freed, and all that lie on them.
    pub fn forget_collected(&self, space: &Space) -> Result<()> {
        let snapshots = lock(&self.index).snapshots(space.atespace());
        let gone: HashSet<_> = space.missing(&snapshots)?.into_iter().collect();
        lock(&self.index)
            .retire(|record| record.family.atespace == *space.atespace() && gone.contains(&record.snapshot));
        Ok(())
    }

    /// Removes what was given up, and the least recently used folders while those that no overlay uses take more than
    /// `most_bytes`, or more than a third of what the disk has free.
    pub fn trim(&self, most_bytes: u64) -> Result<()> {
        let disk = rustix::fs::statvfs(&self.folder).at(&self.folder)?;
        let mut index = lock(&self.index);
        let room = disk.f_bavail.saturating_mul(disk.f_frsize).saturating_add(index.unused_bytes());
        index.evict(most_bytes.min(room / 4));
        let garbage = index.take_garbage();
        drop(index);
        // A record must not outlast any part of its folder, even in a power cut.
        let mut had_records = false;
        for record in garbage.iter().map(|folder| Record::path(folder)).filter(|record| record.exists()) {
            fs::remove_file(&record).at(&record)?;
            had_records = true;
        }
        if had_records {
            File::open(&self.folder).and_then(|folder| folder.sync_all()).at(&self.folder)?;
        }
        garbage.iter().map(|path| remove_tree(path).at(path)).fold(Ok::<_, Error>(()), Result::and)
    }

    /// Makes all folders durable and then records them for the next process, if a restart would lose much.
    pub fn sync_if_worthwhile(&self) -> Result<()> {
        if lock(&self.index).bytes_at_risk() <= WORTH_SYNCING * self.large {
            return Ok(());
        }
        let unsynced = lock(&self.index).unsynced();
        if let Err(error) = rustix::fs::syncfs(&self.opened) {
            // Data that could not be written may be gone from memory too, and the next sync would not say so.
            let mut index = lock(&self.index);
            let doubtful = HashSet::<_>::from_iter(index.unsynced().iter().map(|lower| lower.record.snapshot));
            index.retire(|record| doubtful.contains(&record.snapshot));
            return Err(error).at(&self.folder);
        }
        for lower in &unsynced {
            lower.record.write(&lower.folder)?;
            lock(&self.index).mark_synced(lower);
        }
        Ok(())
    }

    /// Syncs the folders if they are worth it, and removes those that the next process would not use.
    pub fn close(&self) -> Result<()> {
        let synced = self.sync_if_worthwhile();
        let mut index = lock(&self.index);
        let unsynced = HashSet::<_>::from_iter(index.unsynced().iter().map(|lower| lower.record.snapshot));
        index.retire(|record| unsynced.contains(&record.snapshot));
        drop(index);
        synced.and(self.trim(u64::MAX))
    }
}
