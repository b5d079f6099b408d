//! Finds the stack in the cache from which a snapshot differs least.

use std::collections::{BTreeMap, BinaryHeap};

use ax_core::id::{ObjectId, SnapshotId};
use serde::{Deserialize, Serialize};

use super::record::{Family, Record};
use super::{HIGHEST, Lowers, Stack, Wanted};
use crate::cache::lock;
use crate::difference::{BLOCK, weight, weight_of};
use crate::error::{Error, Result};
use crate::folder::{Node, Part};
use crate::{Lease, Overlay, Space, empty, load};

/// How many objects a sketch is made from, and how many parts of each it has.
const READS: usize = 6;
const PARTS: usize = 12;
/// How many of the stacks with a like sketch are compared.
const CANDIDATES: usize = 3;

/// Hashes of a few heavy parts of a tree, each with its size. Trees that have much in common share some.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Sketch(BTreeMap<u64, u64>);

fn hash(id: ObjectId) -> u64 {
    id.0.first_chunk().copied().map_or(0, u64::from_le_bytes)
}

impl Sketch {
    pub(super) fn of(space: &Space, snapshot: SnapshotId) -> Result<Self> {
        let (mut parts, mut unread) = (BTreeMap::from([(hash(snapshot), BLOCK)]), BinaryHeap::from([(0, snapshot.0)]));
        for _ in 0..READS {
            let Some((bytes, id)) = unread.pop() else { break };
            let mut entries = match load::part(space, ObjectId(id))? {
                Part::Page(entries) => entries,
                Part::Index { rows, .. } => {
                    parts.extend(rows.iter().take(PARTS).map(|row| (hash(row.id), weight_of(&row.totals))));
                    unread.extend(rows.first().map(|row| (bytes, row.id.0)));
                    continue;
                }
            };
            entries.sort_by_key(|(_, entry)| std::cmp::Reverse(weight(entry)));
            for (name, entry) in entries.iter().take(PARTS) {
                let id = match &entry.node {
                    Node::Folder(folder) => {
                        unread.push((weight(entry), folder.id.0));
                        folder.id
                    }
                    _ => ObjectId(blake3::hash(format!("{name:?} {entry:?}").as_bytes()).into()),
                };
                parts.extend((id != empty()).then(|| (hash(id), weight(entry))));
            }
        }
        Ok(Self(parts))
    }

    fn shared_bytes(&self, other: &Self) -> u64 {
        self.0.iter().filter(|(part, _)| other.0.contains_key(part)).map(|(_, bytes)| bytes).sum()
    }

    /// Whether more than a stray file is the same.
    pub(super) fn is_much_like(&self, other: &Self) -> bool {
        self.0.keys().filter(|part| other.0.contains_key(part)).count() * 3 >= self.0.len()
    }
}

/// Leases a snapshot that may be garbage. Returns None if it is gone, or if only the end of a collection would tell.
pub(super) fn lease_at_once(space: &Space, snapshot: SnapshotId) -> Result<Option<Lease>> {
    let lease = space.lease([snapshot]);
    Ok((snapshot == empty() || (space.liveness.reserve(snapshot) && space.contains(snapshot)?)).then_some(lease))
}

/// A folder to write, and the stack that it is to lie on.
pub(super) struct Choice {
    pub(super) record: Record,
    pub(super) below: Stack,
    _base: Lease,
}

impl Lowers {
    /// Chooses what to lay a snapshot on, or returns None if it differs from everything by more than `most` bytes.
    pub(super) fn nearest(
        &self,
        overlay: &Overlay,
        family: &Family,
        wanted: Wanted,
        most: u64,
    ) -> Result<Option<Choice>> {
        let Wanted { snapshot, made_from, .. } = wanted;
        let choice = |(below, bytes, _base): (Stack, u64, Lease), sketch| {
            let record = Record { family: family.clone(), snapshot, base: below.snapshot(), bytes, sketch };
            Some(Choice { record, below, _base })
        };
        // The usual step changes little, and needs no search.
        if made_from != empty()
            && let Some(found) = self.compare(overlay, family, made_from, snapshot, most.min(self.small))?
            && let Some(sketch) = found.0.0.first().map(|top| top.record.sketch.clone())
        {
            return Ok(choice(found, sketch));
        }
        let sketch = Sketch::of(&overlay.space, snapshot)?;
        let mut bases = self.relatives(family, &sketch);
        for base in [made_from, empty()] {
            if !bases.contains(&base) {
                bases.push(base);
            }
        }
        // A comparison costs what differs, up to its limit. So a near base is found before a far one costs much.
        let mut limits = vec![most.min(self.small), most.min(self.large), most];
        limits.dedup();
        for mut limit in limits {
            let mut best = None;
            for base in &bases {
                if let Some(found) = self.compare(overlay, family, *base, snapshot, limit)? {
                    limit = found.1.saturating_sub(1);
                    best = Some(found);
                }
            }
            if let Some(best) = best {
                return Ok(choice(best, sketch));
            }
        }
        Ok(None)
    }

    /// Returns the snapshots in the cache that are likely to be near a sketch's.
    fn relatives(&self, family: &Family, sketch: &Sketch) -> Vec<SnapshotId> {
        let lowers = lock(&self.index).by_last_use(family);
        let scored =
            Vec::from_iter(lowers.iter().map(|it| (sketch.shared_bytes(&it.record.sketch), it.record.snapshot)));
        let Some(best) = scored.iter().rev().max_by_key(|(score, _)| score).filter(|(score, _)| *score > 0) else {
            return Vec::new();
        };
        let recent = scored.iter().filter(|other| other.0 * 2 >= best.0 && *other != best).take(CANDIDATES - 1);
        [best].into_iter().chain(recent).map(|(_, snapshot)| *snapshot).collect()
    }

    /// Returns the stack of `base` and the size of the difference, unless that is more than `most` or the base is gone.
    /// Of a stack that is too high, only the lower part is used.
    fn compare(
        &self,
        overlay: &Overlay,
        family: &Family,
        base: SnapshotId,
        snapshot: SnapshotId,
        most: u64,
    ) -> Result<Option<(Stack, u64, Lease)>> {
        let Some(mut below) = lock(&self.index).stack(family, base) else { return Ok(None) };
        if below.0.len() >= HIGHEST {
            below.0.drain(..below.0.len() - HIGHEST / 2);
        }
        let Some(lease) = lease_at_once(&overlay.space, below.snapshot())? else { return Ok(None) };
        match overlay.weigh_difference(below.snapshot(), snapshot, most) {
            // Damage to another run's snapshot must not keep this one from being laid out.
            Err(Error::Corrupt(_) | Error::Missing(_)) if base != empty() => Ok(None),
            weighed => Ok(weighed?.map(|bytes| (below, bytes, lease))),
        }
    }
}
