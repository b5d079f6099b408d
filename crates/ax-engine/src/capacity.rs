//! This server's capacity for sandboxes, and who uses it. No host starts without a [`Permit`].
//!
//! A Task that does not fit waits in the store's queue. Any other sandbox has a client or a turn waiting for it, so it
//! waits here, and is admitted before queued Tasks.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use ax_config::Config;
use ax_core::id::{Atespace, RunId};
use ax_core::spec::Resources;
use ax_core::worker::Allocation;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

/// How many sandboxes work at once for each core, whatever they request.
const SLOTS_PER_CORE: usize = 32;
/// An idle sandbox lends its slot but keeps its memory, so there are at most this many sandboxes for each slot.
const IDLE_PER_SLOT: usize = 16;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Amount {
    pub cpu_millis: u64,
    pub memory_bytes: u64,
}

impl From<&Resources> for Amount {
    fn from(resources: &Resources) -> Self {
        let reserved = resources.reserved();
        Self {
            cpu_millis: reserved.cpu.map_or(0, |cpu| cpu.millis()),
            memory_bytes: reserved.memory.map_or(0, |memory| memory.whole()),
        }
    }
}

impl Amount {
    pub(crate) fn room(self, tasks: usize) -> Allocation {
        Allocation { tasks: tasks as u64, cpu_millis: self.cpu_millis, memory_bytes: self.memory_bytes }
    }

    pub(crate) fn is_zero(self) -> bool {
        self == Self::default()
    }

    pub(crate) fn at_most(self, most: Self) -> Self {
        Self {
            cpu_millis: self.cpu_millis.min(most.cpu_millis),
            memory_bytes: self.memory_bytes.min(most.memory_bytes),
        }
    }
}

/// How much of its reservation an idle sandbox has lent to others.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lent {
    Nothing,
    Cpu,
    CpuAndSlot,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    Task(RunId),
    Other(u64),
}

/// One sandbox's request for capacity.
pub(crate) struct Claim {
    pub(crate) atespace: Atespace,
    pub(crate) amount: Amount,
    /// The run that the sandbox works for. None for a copy of past files.
    pub(crate) run: Option<RunId>,
    /// The runs that wait for that run, from its parent up.
    pub(crate) above: Vec<RunId>,
    /// The atespace's quota does not allow the sandbox at the moment.
    pub(crate) is_over_quota: bool,
}

struct Admitted {
    claim: Claim,
    lent: Lent,
    /// The ancestor whose capacity this sandbox uses.
    stands_in_for: Option<RunId>,
}

pub struct Capacity {
    pub(crate) total: Amount,
    slots: usize,
    ledger: Mutex<Ledger>,
    /// Notified when capacity is freed or a Task is queued.
    pub(crate) queue_changed: Notify,
    granted: watch::Sender<()>,
}

#[derive(Default)]
struct Ledger {
    admitted: HashMap<Key, Admitted>,
    waiting: VecDeque<(Key, Claim)>,
    used: Amount,
    used_slots: usize,
    /// How many sandboxes each run has.
    by_run: HashMap<RunId, usize>,
    /// The runs whose capacity a descendant's sandbox is using.
    replaced: HashSet<RunId>,
    keys: u64,
    /// Counts the Tasks that were turned away. `cleared` is the count as of when the queue was last seen empty.
    turned_away: u64,
    cleared: Option<u64>,
}

impl Ledger {
    fn insert(&mut self, key: Key, admitted: Admitted) {
        self.used.memory_bytes += admitted.claim.amount.memory_bytes;
        self.used.cpu_millis += if admitted.lent < Lent::Cpu { admitted.claim.amount.cpu_millis } else { 0 };
        self.used_slots += usize::from(admitted.lent < Lent::CpuAndSlot);
        admitted.claim.run.iter().for_each(|run| *self.by_run.entry(*run).or_default() += 1);
        self.replaced.extend(admitted.stands_in_for);
        self.admitted.insert(key, admitted);
    }

    fn remove(&mut self, key: Key) -> Option<Admitted> {
        let admitted = self.admitted.remove(&key)?;
        self.used.memory_bytes -= admitted.claim.amount.memory_bytes;
        self.used.cpu_millis -= if admitted.lent < Lent::Cpu { admitted.claim.amount.cpu_millis } else { 0 };
        self.used_slots -= usize::from(admitted.lent < Lent::CpuAndSlot);
        if let Some(run) = admitted.claim.run
            && let Some(count @ 2..) = self.by_run.remove(&run)
        {
            self.by_run.insert(run, count - 1);
        }
        admitted.stands_in_for.iter().for_each(|run| _ = self.replaced.remove(run));
        Some(admitted)
    }

    fn has_queue(&self) -> bool {
        self.cleared != Some(self.turned_away)
    }
}

impl Capacity {
    pub fn new(config: &Config) -> Self {
        let (cluster, system) = (config.cluster.as_ref(), rustix::system::sysinfo());
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let cpu = cluster.and_then(|cluster| Some(cluster.cpu.as_ref()?.millis()));
        let memory = cluster.and_then(|cluster| Some(cluster.memory.as_ref()?.whole()));
        let total = Amount {
            cpu_millis: cpu.unwrap_or(cores as u64 * 1000),
            memory_bytes: memory.unwrap_or(system.totalram * u64::from(system.mem_unit)),
        };
        let slots = config.sandbox.max_tasks.map_or(cores * SLOTS_PER_CORE, |tasks| tasks as usize);
        Self { total, slots, ledger: Mutex::default(), queue_changed: Notify::new(), granted: Default::default() }
    }

    pub fn total_and_load(&self) -> (Allocation, Allocation) {
        let ledger = self.ledger.lock();
        (self.total.room(self.slots), ledger.used.room(ledger.used_slots))
    }

    /// Has the scheduler read the queue again, because a Task has been added to it.
    pub fn note_queued(&self) {
        self.ledger.lock().turned_away += 1;
        self.queue_changed.notify_one();
    }

    /// Returns a mark for [`Capacity::note_queue_read`], to be taken before the queue is read.
    pub(crate) fn queue_mark(&self) -> u64 {
        self.ledger.lock().turned_away
    }

    /// Records the result of reading the queue: the mark at which it was empty, or None if Tasks are left.
    pub(crate) fn note_queue_read(&self, empty_at: Option<u64>) {
        self.ledger.lock().cleared = empty_at;
    }

    pub(crate) fn has_queue(&self) -> bool {
        self.ledger.lock().has_queue()
    }

    pub(crate) fn is_full(&self) -> bool {
        !self.fits(&self.ledger.lock(), Amount::default())
    }

    pub(crate) fn has_task(&self, task: RunId) -> bool {
        self.ledger.lock().admitted.contains_key(&Key::Task(task))
    }

    pub(crate) fn count_in(&self, atespace: &Atespace) -> usize {
        self.ledger.lock().admitted.values().filter(|admitted| admitted.claim.atespace == *atespace).count()
    }

    /// Returns what an atespace's sandboxes reserve, including those that wait only for the server's capacity.
    pub(crate) fn held_in(&self, atespace: &Atespace) -> HashMap<Key, Amount> {
        let ledger = self.ledger.lock();
        let waiting = ledger.waiting.iter().filter(|(_, claim)| !claim.is_over_quota).map(|(key, claim)| (key, claim));
        let all = ledger.admitted.iter().map(|(key, admitted)| (key, &admitted.claim)).chain(waiting);
        all.filter(|(_, claim)| claim.atespace == *atespace).map(|(key, claim)| (*key, claim.amount)).collect()
    }

    fn fits(&self, ledger: &Ledger, wanted: Amount) -> bool {
        ledger.used_slots < self.slots
            && ledger.admitted.len() < self.slots * IDLE_PER_SLOT
            && (wanted.cpu_millis == 0
                || ledger.used.cpu_millis.saturating_add(wanted.cpu_millis) <= self.total.cpu_millis)
            && (wanted.memory_bytes == 0
                || ledger.used.memory_bytes.saturating_add(wanted.memory_bytes) <= self.total.memory_bytes)
    }

    /// Admits a Task if it fits and delays no waiting sandbox. If `wanted` is None, the Task uses its parent's capacity
    /// and always fits. Returns None for a Task that already has a permit.
    pub(crate) fn admit_task(
        self: &Arc<Self>,
        task: RunId,
        atespace: &Atespace,
        wanted: Option<Amount>,
    ) -> Option<Permit> {
        let (key, mut ledger) = (Key::Task(task), self.ledger.lock());
        let is_first = |wanted: Amount| wanted.is_zero() || ledger.waiting.iter().all(|(_, claim)| claim.is_over_quota);
        if ledger.admitted.contains_key(&key) || wanted.is_some_and(|it| !self.fits(&ledger, it) || !is_first(it)) {
            return None;
        }
        let (atespace, amount) = (atespace.clone(), wanted.unwrap_or_default());
        let claim = Claim { atespace, amount, run: Some(task), above: Vec::new(), is_over_quota: false };
        ledger.insert(key, Admitted { claim, lent: Lent::Nothing, stands_in_for: None });
        Some(Permit { capacity: self.clone(), key, amount: wanted })
    }

    /// Queues a claim. The permit is valid only once [`Permit::granted`] has returned.
    pub(crate) fn request(self: &Arc<Self>, claim: Claim) -> Permit {
        let (mut ledger, amount) = (self.ledger.lock(), Some(claim.amount));
        ledger.keys += 1;
        let key = Key::Other(ledger.keys);
        ledger.waiting.push_back((key, claim));
        self.serve_waiting(&mut ledger);
        Permit { capacity: self.clone(), key, amount }
    }

    /// Admits the waiting claims that fit. To avoid deadlock, it also admits two kinds beyond the capacity: a sandbox
    /// whose run already has one, and one sub-agent at a time in place of each of its ancestors.
    fn serve_waiting(&self, ledger: &mut Ledger) {
        let (before, mut is_blocked) = (ledger.waiting.len(), false);
        for (key, claim) in std::mem::take(&mut ledger.waiting) {
            // Once a claim is skipped, only claims for nothing may follow, or a large one would starve.
            let fits =
                !claim.is_over_quota && (!is_blocked || claim.amount.is_zero()) && self.fits(ledger, claim.amount);
            let goes = fits || claim.run.is_some_and(|run| ledger.by_run.contains_key(&run));
            let is_replaceable = |run: &RunId| ledger.by_run.contains_key(run) && !ledger.replaced.contains(run);
            let stands_in_for = claim.above.iter().copied().find(is_replaceable).filter(|_| !goes);
            if goes || stands_in_for.is_some() {
                ledger.insert(key, Admitted { claim, lent: Lent::Nothing, stands_in_for });
            } else {
                is_blocked |= !claim.is_over_quota;
                ledger.waiting.push_back((key, claim));
            }
        }
        if ledger.waiting.len() < before {
            self.granted.send_replace(());
        }
    }

    fn after_freeing(&self, ledger: &mut Ledger) {
        self.serve_waiting(ledger);
        if ledger.has_queue() {
            self.queue_changed.notify_one();
        }
    }
}

/// A sandbox's reserved capacity, or its place in the queue. Dropping the permit releases either.
pub struct Permit {
    capacity: Arc<Capacity>,
    key: Key,
    /// None for a Task that runs in its parent's place.
    amount: Option<Amount>,
}

impl Permit {
    pub(crate) async fn granted(&self) {
        let mut granted = self.capacity.granted.subscribe();
        while !self.is_granted() {
            // The sender is part of the capacity, so it is never gone.
            let _ = granted.changed().await;
        }
    }

    pub(crate) fn is_granted(&self) -> bool {
        self.capacity.ledger.lock().admitted.contains_key(&self.key)
    }

    /// Whether the permit matches `resources`. An update or a Workspace can change a Task's request after admission.
    pub(crate) fn is_for(&self, resources: &Resources) -> bool {
        self.amount.is_none_or(|amount| amount == resources.into())
    }

    /// Sets how much is lent to others. What was lent comes back at once, so the cores may be overbooked for a while.
    pub(crate) fn lend(&self, lent: Lent) {
        let mut ledger = self.capacity.ledger.lock();
        let Some(admitted) = ledger.remove(self.key) else { return };
        let frees = lent > admitted.lent;
        ledger.insert(self.key, Admitted { lent, ..admitted });
        if frees {
            self.capacity.after_freeing(&mut ledger);
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut ledger = self.capacity.ledger.lock();
        if ledger.remove(self.key).is_none() {
            ledger.waiting.retain(|(key, _)| *key != self.key);
        }
        self.capacity.after_freeing(&mut ledger);
    }
}
