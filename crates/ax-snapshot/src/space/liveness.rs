//! Tells a collection which objects are in use although its roots do not reach them.
//!
//! A [`Lease`] keeps objects for as long as it lives. A [`Barrier`] records each object that is leased, looked up for
//! reuse, stored or opened as a snapshot while a collection runs. Both are in memory, and belong to one [`Snapshots`].
//!
//! [`Snapshots`]: crate::Snapshots

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use ax_core::id::ObjectId;

use crate::cache::lock;
use crate::error::Result;
use crate::{Space, empty};

/// What is in use in one atespace.
pub(crate) struct Liveness {
    state: Mutex<State>,
    changed: Condvar,
    /// Called when the last lease ends on something that a collection kept only for its leases.
    on_garbage: Box<dyn Fn() + Send + Sync>,
}

#[derive(Default)]
struct State {
    leased: HashMap<ObjectId, Leased>,
    /// The packs that are being written, and may not be in the index yet.
    unfinished_packs: HashSet<String>,
    phase: Phase,
    recorded: HashSet<ObjectId>,
}

#[derive(Default)]
struct Leased {
    count: usize,
    was_spared: bool,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum Phase {
    #[default]
    Idle,
    Recording,
    /// Dead objects are leaving the index, and lookups wait for that transaction.
    Sweeping,
    /// The record has gone to the collector of a shared store, which may remove any object that is not in it.
    Sealed,
}

impl State {
    fn record(&mut self, id: ObjectId) {
        if matches!(self.phase, Phase::Recording | Phase::Sweeping) {
            self.recorded.insert(id);
        }
    }

    fn is_doubtful(&self, id: ObjectId) -> bool {
        self.phase == Phase::Sealed && !self.recorded.contains(&id)
    }
}

impl Liveness {
    pub(crate) fn new(on_garbage: impl Fn() + Send + Sync + 'static) -> Self {
        Self { state: Mutex::default(), changed: Condvar::new(), on_garbage: Box::new(on_garbage) }
    }

    fn wait_while(&self, condition: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        self.changed.wait_while(lock(&self.state), |state| condition(state)).unwrap_or_else(PoisonError::into_inner)
    }

    fn enter(&self, phase: Phase) {
        lock(&self.state).phase = phase;
        self.changed.notify_all();
    }

    /// Asks the collection under way, if any, to keep `id`. If this returns true and a *later* lookup finds the object,
    /// that collection leaves it and all that it refers to.
    pub(crate) fn reserve(&self, id: ObjectId) -> bool {
        let mut state = self.wait_while(|state| state.phase == Phase::Sweeping);
        state.record(id);
        !state.is_doubtful(id)
    }

    /// Runs `write`, which stores and indexes the pack `name` with the objects `ids`. No collection takes the pack for
    /// the remains of a crash meanwhile.
    pub(crate) fn write_pack(
        &self,
        name: &str,
        ids: impl Iterator<Item = ObjectId>,
        write: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        lock(&self.state).unfinished_packs.insert(name.into());
        let written = write();
        let mut state = lock(&self.state);
        state.unfinished_packs.remove(name);
        if state.phase != Phase::Idle {
            // A write that failed may still have listed its pack, but nobody may rely on that.
            if written.is_ok() || state.phase != Phase::Sealed {
                state.recorded.extend(ids);
            }
            self.changed.notify_all();
        }
        written
    }

    pub(crate) fn is_writing(&self, pack: &str) -> bool {
        lock(&self.state).unfinished_packs.contains(pack)
    }

    /// Arranges for `on_garbage` to be called once any of `ids` is no longer leased, which may be now.
    pub(crate) fn watch_spared(&self, ids: &[ObjectId]) {
        let (mut state, mut is_due) = (lock(&self.state), false);
        for id in ids {
            match state.leased.get_mut(id) {
                Some(leased) => leased.was_spared = true,
                None => is_due = true,
            }
        }
        drop(state);
        if is_due {
            (self.on_garbage)();
        }
    }

    fn release(&self, ids: impl IntoIterator<Item = ObjectId>) {
        let (mut state, mut is_due) = (lock(&self.state), false);
        for id in ids {
            let Some(leased) = state.leased.get_mut(&id) else { continue };
            leased.count -= 1;
            if leased.count == 0 {
                is_due |= leased.was_spared;
                state.leased.remove(&id);
            }
        }
        drop(state);
        if is_due {
            (self.on_garbage)();
        }
    }
}

/// Keeps objects, and all that they refer to, from being collected until its last clone is dropped. It delays nobody.
#[derive(Clone)]
pub struct Lease(Arc<LeasedSet>);

struct LeasedSet {
    liveness: Arc<Liveness>,
    ids: Mutex<HashSet<ObjectId>>,
}

impl Lease {
    /// Returns whether `id` is new to this lease.
    pub(crate) fn add(&self, id: ObjectId) -> bool {
        let is_new = lock(&self.0.ids).insert(id);
        if is_new {
            let mut state = lock(&self.0.liveness.state);
            state.leased.entry(id).or_default().count += 1;
            state.record(id);
        }
        is_new
    }

    pub(crate) fn remove(&self, id: ObjectId) {
        let was_leased = lock(&self.0.ids).remove(&id);
        self.0.liveness.release(was_leased.then_some(id));
    }
}

impl Drop for LeasedSet {
    fn drop(&mut self) {
        self.liveness.release(lock(&self.ids).drain());
    }
}

/// Records the objects that this process uses during one collection.
pub struct Barrier(Space);

impl Barrier {
    /// Returns what has been recorded since the last call.
    pub(crate) fn drain(&self) -> HashSet<ObjectId> {
        std::mem::take(&mut lock(&self.0.liveness.state).recorded)
    }

    /// Runs `sweep` on the rest of the record. Nobody can reserve an object until it returns.
    pub(crate) fn exclusively<T>(&self, sweep: impl FnOnce(HashSet<ObjectId>) -> T) -> T {
        self.0.liveness.enter(Phase::Sweeping);
        let result = sweep(self.drain());
        self.0.liveness.enter(Phase::Recording);
        result
    }

    /// Ends the record and returns it, for the collector of a shared store. Until the barrier is dropped, writers reuse
    /// only these objects and those that they store from now on. They store any other object again, and do not wait.
    ///
    /// The collector may delete a pack that is in the store and not on its list, so this first waits for the packs that
    /// are being written.
    pub fn seal(&self) -> Vec<ObjectId> {
        let earlier = lock(&self.0.liveness.state).unfinished_packs.clone();
        let mut state = self.0.liveness.wait_while(|state| !state.unfinished_packs.is_disjoint(&earlier));
        state.phase = Phase::Sealed;
        state.recorded.iter().copied().collect()
    }
}

impl Drop for Barrier {
    fn drop(&mut self) {
        let liveness = &self.0.liveness;
        // The index may name packs that the collector has removed. If it cannot be updated now, its next use does that.
        if lock(&liveness.state).phase == Phase::Sealed && self.0.catch_up().is_err() {
            self.0.forget_index();
        }
        let mut state = lock(&liveness.state);
        (state.phase, state.recorded) = (Phase::Idle, HashSet::new());
        liveness.changed.notify_all();
    }
}

impl Space {
    /// Leases `ids`, which the caller knows to be alive. It never blocks.
    pub fn lease(&self, ids: impl IntoIterator<Item = ObjectId>) -> Lease {
        let lease = Lease(Arc::new(LeasedSet { liveness: self.liveness.clone(), ids: Mutex::default() }));
        for id in ids {
            lease.add(id);
        }
        lease
    }

    /// Leases an object that may be garbage, or returns None if it is not stored. In a shared store, this may wait for
    /// the end of a collection, since only that tells whether the object stays.
    pub fn lease_if_stored(&self, id: ObjectId) -> Result<Option<Lease>> {
        let lease = self.lease([id]);
        while id != empty() && !self.liveness.reserve(id) {
            drop(self.liveness.wait_while(|state| state.is_doubtful(id)));
        }
        Ok(self.contains(id)?.then_some(lease))
    }

    /// Starts a record with all that is leased. An atespace has one barrier at a time, so this waits for an earlier one.
    pub fn barrier(&self) -> Barrier {
        let mut state = self.liveness.wait_while(|state| state.phase != Phase::Idle);
        (state.phase, state.recorded) = (Phase::Recording, state.leased.keys().copied().collect());
        Barrier(self.clone())
    }
}
