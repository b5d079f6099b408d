//! Which lower folder shows which snapshot. Every folder here has its base here too, and no stack holds a snapshot twice.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ax_core::id::{Atespace, SnapshotId};

use super::record::{Family, Record};
use super::{Lower, Stack};
use crate::empty;
use crate::error::{At, Result};

/// How many folders may be kept that no overlay uses, however small they are.
const MOST_UNUSED: usize = 1024;

type Slots = HashMap<SnapshotId, Slot>;

#[derive(Default)]
pub(super) struct Index {
    families: HashMap<Family, Slots>,
    clock: u64,
    /// Folders that have left the index, and are removed once no stack holds them.
    retired: Vec<Arc<Lower>>,
    /// What an earlier process left that cannot be used.
    leftovers: Vec<PathBuf>,
}

struct Slot {
    lower: Arc<Lower>,
    /// The clock at the latest use of a stack that holds the folder.
    used_at: u64,
    /// Whether a merged folder holds its changes too.
    is_merged: bool,
    is_synced: bool,
}

impl Slot {
    fn is_unused(&self) -> bool {
        Arc::strong_count(&self.lower) == 1
    }
}

/// Returns the slots from `top` downwards, as far as they are there.
fn chain(slots: &Slots, top: SnapshotId) -> impl Iterator<Item = &Slot> {
    std::iter::successors(slots.get(&top), |slot| slots.get(&slot.lower.record.base)).take(slots.len())
}

fn is_grounded(slots: &Slots, top: SnapshotId) -> bool {
    top == empty() || chain(slots, top).last().is_some_and(|bottom| bottom.lower.record.base == empty())
}

impl Index {
    pub(super) fn load(folder: &Path) -> Result<Self> {
        let mut index = Self::default();
        let paths = fs::read_dir(folder).at(folder)?.map(|entry| Ok(entry.at(folder)?.path()));
        let mut paths: HashSet<PathBuf> = paths.collect::<Result<_>>()?;
        for folder in Vec::from_iter(paths.iter().filter(|path| path.extension().is_none()).cloned()) {
            let Some(record) = Record::read(&folder) else { continue };
            paths.remove(&folder);
            paths.remove(&Record::path(&folder));
            index.put(Arc::new(Lower { record, folder }), true);
        }
        index.leftovers.extend(paths);
        index.retire(|_| false);
        Ok(index)
    }

    fn put(&mut self, lower: Arc<Lower>, is_synced: bool) {
        let (slots, snapshot) = (self.families.entry(lower.record.family.clone()).or_default(), lower.record.snapshot);
        let replaced = slots.insert(snapshot, Slot { lower, used_at: self.clock, is_merged: false, is_synced });
        self.retired.extend(replaced.map(|slot| slot.lower));
    }

    pub(super) fn stack(&self, family: &Family, top: SnapshotId) -> Option<Stack> {
        let lowers = self.families.get(family).into_iter().flat_map(|slots| chain(slots, top));
        Some(Stack(lowers.map(|slot| slot.lower.clone()).collect())).filter(|stack| stack.snapshot() == top)
    }

    pub(super) fn use_stack(&mut self, family: &Family, top: SnapshotId) -> Option<Stack> {
        let stack = self.stack(family, top)?;
        self.clock += 1;
        for lower in &stack.0 {
            self.families.get_mut(family)?.get_mut(&lower.record.snapshot)?.used_at = self.clock;
        }
        Some(stack)
    }

    /// Returns the folders of a family, the most recently used first.
    pub(super) fn by_last_use(&self, family: &Family) -> Vec<Arc<Lower>> {
        let slots = self.families.get(family).into_iter().flat_map(|slots| {
            // All folders of a stack are used at once, and its top is the latest state.
            slots.values().map(|slot| ((slot.used_at, chain(slots, slot.lower.record.snapshot).count()), slot))
        });
        let mut slots = Vec::from_iter(slots);
        slots.sort_unstable_by_key(|(order, _)| std::cmp::Reverse(*order));
        slots.into_iter().map(|(_, slot)| slot.lower.clone()).collect()
    }

    /// Adds a folder, or retires it at once if its snapshot is here already or its base is not.
    pub(super) fn add(&mut self, lower: Arc<Lower>) {
        let Record { family, snapshot, base, .. } = &lower.record;
        self.clock += 1;
        match (self.stack(family, *snapshot), self.stack(family, *base)) {
            (None, Some(_)) => self.put(lower, false),
            _ => self.retired.push(lower),
        }
    }

    /// Puts `merged` in the place of the top of its snapshot's stack, if its base is still in that stack.
    pub(super) fn replace(&mut self, merged: Arc<Lower>) {
        let Record { family, snapshot, base, .. } = &merged.record;
        let stack = self.stack(family, *snapshot).unwrap_or_default();
        let Some(last) = stack.0.iter().position(|lower| lower.record.base == *base) else {
            return self.retired.push(merged.clone());
        };
        for lower in &stack.0[..=last] {
            let slot = self.families.get_mut(family).and_then(|slots| slots.get_mut(&lower.record.snapshot));
            slot.into_iter().for_each(|slot| slot.is_merged = true);
        }
        self.put(merged.clone(), false);
        self.use_stack(family, *snapshot);
    }

    pub(super) fn atespaces(&self) -> HashSet<Atespace> {
        self.families.keys().map(|family| family.atespace.clone()).collect()
    }

    pub(super) fn snapshots(&self, atespace: &Atespace) -> Vec<SnapshotId> {
        let families = self.families.iter().filter(|(family, _)| family.atespace == *atespace);
        families.flat_map(|(_, slots)| slots.keys().copied()).collect()
    }

    /// Retires the folders that `is_unwanted` names, and all that lie on them.
    pub(super) fn retire(&mut self, is_unwanted: impl Fn(&Record) -> bool) {
        for slots in self.families.values_mut() {
            let unwanted = slots.extract_if(|_, slot| is_unwanted(&slot.lower.record));
            self.retired.extend(unwanted.map(|(_, slot)| slot.lower));
            let groundless = Vec::from_iter(slots.keys().copied().filter(|top| !is_grounded(slots, *top)));
            self.retired.extend(groundless.iter().filter_map(|top| slots.remove(top)).map(|slot| slot.lower));
        }
        self.families.retain(|_, slots| !slots.is_empty());
    }

    fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.families.values().flat_map(Slots::values)
    }

    pub(super) fn unused_bytes(&self) -> u64 {
        self.slots().filter(|slot| slot.is_unused()).map(|slot| slot.lower.record.bytes).sum()
    }

    /// Retires unused folders on which no other lies: those that were merged, and the least recently used while the
    /// unused take more than `most_bytes`.
    pub(super) fn evict(&mut self, most_bytes: u64) {
        let (mut bytes, mut count) = (self.unused_bytes(), self.slots().filter(|slot| slot.is_unused()).count());
        let mut unused = Vec::new();
        let mut dependents = HashMap::<_, usize>::new();
        for (family, slots) in &self.families {
            for (snapshot, slot) in slots {
                *dependents.entry((family, slot.lower.record.base)).or_default() += 1;
                if slot.is_unused() {
                    unused.push((slot.used_at, std::cmp::Reverse(chain(slots, *snapshot).count()), slot));
                }
            }
        }
        // A folder is used whenever one above it is, so this order has it after those.
        unused.sort_unstable_by_key(|(used_at, height, _)| (*used_at, *height));
        let mut evicted = Vec::new();
        for (_, _, slot) in unused {
            let record = &slot.lower.record;
            let is_top = dependents.get(&(&record.family, record.snapshot)).is_none_or(|count| *count == 0);
            if is_top && (slot.is_merged || bytes > most_bytes || count > MOST_UNUSED) {
                dependents.entry((&record.family, record.base)).and_modify(|count| *count -= 1);
                (bytes, count) = (bytes - record.bytes, count - 1);
                evicted.push(slot.lower.clone());
            }
        }
        for lower in &evicted {
            self.families.get_mut(&lower.record.family).and_then(|slots| slots.remove(&lower.record.snapshot));
        }
        self.families.retain(|_, slots| !slots.is_empty());
        self.retired.extend(evicted);
    }

    /// Returns the paths that nothing needs any more.
    pub(super) fn take_garbage(&mut self) -> Vec<PathBuf> {
        let unused = self.retired.extract_if(.., |lower| Arc::strong_count(lower) == 1);
        unused.map(|lower| lower.folder.clone()).chain(self.leftovers.drain(..)).collect()
    }

    /// The bytes of the folders that a restart would lose.
    pub(super) fn bytes_at_risk(&self) -> u64 {
        let at_risk = self.families.values().flat_map(|slots| {
            slots.iter().filter(|(top, _)| chain(slots, **top).any(|slot| !slot.is_synced)).map(|(_, slot)| slot)
        });
        at_risk.map(|slot| slot.lower.record.bytes).sum()
    }

    pub(super) fn unsynced(&self) -> Vec<Arc<Lower>> {
        self.slots().filter(|slot| !slot.is_synced).map(|slot| slot.lower.clone()).collect()
    }

    pub(super) fn mark_synced(&mut self, lower: &Arc<Lower>) {
        let slot = self.families.get_mut(&lower.record.family).and_then(|slots| slots.get_mut(&lower.record.snapshot));
        slot.into_iter().for_each(|slot| slot.is_synced |= Arc::ptr_eq(&slot.lower, lower));
    }
}
