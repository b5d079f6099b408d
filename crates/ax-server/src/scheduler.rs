//! Admits queued Tasks as there is room. The queue is in the store; only those that were admitted are in memory.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use ax_core::id::{Atespace, RunId};
use ax_core::spec::Resources;
use ax_core::summary::Need;
use ax_core::worker::Room;
use ax_store::{Filter, Record};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::error::{Error, Result};
use crate::quota::{self, Running};
use crate::run::Run;
use crate::server::Server;

/// How many Tasks run at once for each core, whatever they request.
const SLOTS_PER_CORE: usize = 32;
/// Frozen Tasks lend their slots, but keep their memory, so there are at most this many Tasks for each slot.
const FROZEN_PER_SLOT: usize = 16;
/// How far past a Task that does not fit the queue is searched for one that does.
const LOOKAHEAD: usize = 64;
const PAGE: usize = 8;
/// How often a queue that a quota holds back is looked at. The quota may be raised, or freed on another server.
const RECOUNT: Duration = Duration::from_secs(1);

pub(crate) struct Scheduler {
    capacity: Amount,
    slots: usize,
    books: Mutex<Books>,
    changed: Notify,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Amount {
    pub(crate) cpu_millis: u64,
    pub(crate) memory_bytes: u64,
}

#[derive(Default)]
struct Books {
    admitted: HashMap<RunId, (Atespace, Amount)>,
    /// How many of those are frozen, and have lent their slots.
    lent_slots: usize,
    used: Amount,
    /// Counts the Tasks that were turned away, and the count as of when the queue was last seen empty.
    turned_away: u64,
    cleared: Option<u64>,
    /// When each atespace with a queue was last served, in admissions.
    served: HashMap<Atespace, u64>,
    admissions: u64,
}

/// A Task's room, which dropping gives back.
pub(crate) struct Permit {
    scheduler: &'static Scheduler,
    run: RunId,
    /// What it reserves. Nothing for a Task that runs in another's room.
    amount: Option<Amount>,
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut books = self.scheduler.books.lock();
        if let Some((_, amount)) = books.admitted.remove(&self.run) {
            books.used.cpu_millis -= amount.cpu_millis;
            books.used.memory_bytes -= amount.memory_bytes;
        }
        if books.has_queue() {
            self.scheduler.changed.notify_one();
        }
    }
}

/// The room of a frozen Task. Dropping takes it back at once, so the cores may be overbooked for a while.
pub(crate) struct Loan<'a> {
    permit: &'a Permit,
    cpu_millis: u64,
    slots: usize,
}

impl Permit {
    /// A queued Task's request can change after it was admitted: by an update, or by what a Workspace lends it.
    pub(crate) fn is_for(&self, resources: &Resources) -> bool {
        self.amount.is_none_or(|amount| amount == resources.into())
    }

    /// Hands the CPU reservation, and perhaps the slot, back to the queue.
    pub(crate) fn lend(&self, slot: bool) -> Loan<'_> {
        let mut books = self.scheduler.books.lock();
        let cpu_millis = books.admitted.get(&self.run).map_or(0, |(_, amount)| amount.cpu_millis);
        books.used.cpu_millis -= cpu_millis;
        books.lent_slots += usize::from(slot);
        if books.has_queue() {
            self.scheduler.changed.notify_one();
        }
        Loan { permit: self, cpu_millis, slots: slot.into() }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let mut books = self.permit.scheduler.books.lock();
        books.used.cpu_millis += self.cpu_millis;
        books.lent_slots -= self.slots;
    }
}

impl Books {
    fn is_full(&self, slots: usize) -> bool {
        self.admitted.len() >= (slots + self.lent_slots).min(slots * FROZEN_PER_SLOT)
    }

    fn has_queue(&self) -> bool {
        self.cleared != Some(self.turned_away)
    }

    fn admitted_in(&self, atespace: &Atespace) -> HashMap<RunId, Amount> {
        let own = self.admitted.iter().filter(|(_, (owner, _))| owner == atespace);
        own.map(|(run, (_, amount))| (*run, *amount)).collect()
    }

    /// Lowest goes first: the atespace with the fewest Tasks running, and among those the one served longest ago.
    fn rank(&self, atespace: &Atespace) -> (usize, u64) {
        let running = self.admitted.values().filter(|(owner, _)| owner == atespace).count();
        (running, self.served.get(atespace).copied().unwrap_or(0))
    }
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
    fn room(self, tasks: usize) -> Room {
        Room { tasks: tasks as u64, cpu_millis: self.cpu_millis, memory_bytes: self.memory_bytes }
    }
}

impl Scheduler {
    pub(crate) fn new(config: &ax_config::Config) -> Self {
        let cluster = config.cluster.as_ref();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let system = rustix::system::sysinfo();
        let cpu = cluster.and_then(|cluster| Some(cluster.cpu.as_ref()?.millis()));
        let memory = cluster.and_then(|cluster| Some(cluster.memory.as_ref()?.whole()));
        let capacity = Amount {
            cpu_millis: cpu.unwrap_or(cores as u64 * 1000),
            memory_bytes: memory.unwrap_or(system.totalram * u64::from(system.mem_unit)),
        };
        let slots = config.sandbox.max_tasks.map_or(cores * SLOTS_PER_CORE, |tasks| tasks as usize);
        Self { capacity, slots, books: Mutex::default(), changed: Notify::new() }
    }

    pub(crate) fn capacity_and_load(&self) -> (Room, Room) {
        let books = self.books.lock();
        (self.capacity.room(self.slots), books.used.room(books.admitted.len().saturating_sub(books.lent_slots)))
    }

    /// For a queue that others add to.
    pub(crate) fn look_again(&self) {
        self.books.lock().turned_away += 1;
        self.changed.notify_one();
    }

    /// Whether a Task is too large for this server, and not for some other.
    fn is_for_others(&self, server: &Server, wanted: Amount) -> bool {
        (wanted.cpu_millis > self.capacity.cpu_millis || wanted.memory_bytes > self.capacity.memory_bytes)
            && server.peers().is_some_and(|cluster| cluster.any_other(|worker| worker.could_fit(wanted.room(1))))
    }

    /// Says why a Task would not fit even on an idle server.
    pub(crate) fn never_fits(&self, server: &Server, resources: &Resources) -> Option<String> {
        let (wanted, reserved) = (Amount::from(resources), resources.reserved());
        if self.is_for_others(server, wanted) {
            None
        } else if wanted.cpu_millis > self.capacity.cpu_millis {
            Some(format!("it asks for cpu {}, and this server has {}", reserved.cpu?, self.capacity.cpu_millis / 1000))
        } else if wanted.memory_bytes > self.capacity.memory_bytes {
            Some(format!(
                "it asks for memory {}, and this server has {}Mi",
                reserved.memory?,
                self.capacity.memory_bytes >> 20
            ))
        } else {
            None
        }
    }

    /// Admits a Task at once if that takes nothing from the queue. Otherwise it is kicked, with a permit, in its turn.
    pub(crate) fn request(&'static self, run: &Run, resources: &Resources) -> Option<Permit> {
        let has_quota = quota::of(run.server, &run.name.atespace).limits_tasks();
        let (wanted, mut books) = (Amount::from(resources), self.books.lock());
        let jumps = has_quota || (books.has_queue() && wanted != Amount::default());
        let permit = if jumps { None } else { self.admit(&mut books, run.id, &run.name.atespace, wanted) };
        if permit.is_none() {
            books.turned_away += 1;
            self.changed.notify_one();
        }
        permit
    }

    /// For a Task that runs in another's room. Nothing if it has been admitted already.
    pub(crate) fn admit_without_room(&'static self, run: &Run) -> Option<Permit> {
        let mut books = self.books.lock();
        (!books.admitted.contains_key(&run.id)).then(|| {
            books.admitted.insert(run.id, (run.name.atespace.clone(), Amount::default()));
            Permit { scheduler: self, run: run.id, amount: None }
        })
    }

    fn admit(&'static self, books: &mut Books, run: RunId, atespace: &Atespace, wanted: Amount) -> Option<Permit> {
        let used = Amount {
            cpu_millis: books.used.cpu_millis.saturating_add(wanted.cpu_millis),
            memory_bytes: books.used.memory_bytes.saturating_add(wanted.memory_bytes),
        };
        let has_cpu = wanted.cpu_millis == 0 || used.cpu_millis <= self.capacity.cpu_millis;
        let fits = has_cpu && used.memory_bytes <= self.capacity.memory_bytes;
        if !fits || books.is_full(self.slots) || books.admitted.contains_key(&run) {
            return None;
        }
        books.used = used;
        books.admitted.insert(run, (atespace.clone(), wanted));
        Some(Permit { scheduler: self, run, amount: Some(wanted) })
    }

    pub(crate) async fn admit_forever(&'static self, server: &'static Server) {
        while !server.draining.is_cancelled() {
            match self.admit_queued(server).await {
                Ok(false) => self.changed.notified().await,
                Ok(true) => drop(tokio::time::timeout(RECOUNT, self.changed.notified()).await),
                Err(error) => {
                    tracing::error!("cannot read the queue: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    /// Says whether a quota holds Tasks back.
    async fn admit_queued(&'static self, server: &'static Server) -> Result<bool> {
        let turned_away = self.books.lock().turned_away;
        let full = || self.books.lock().is_full(self.slots);
        if full() {
            return Ok(false);
        }
        let mut queues = Vec::new();
        for atespace in server.store.queues().await? {
            let running = Running::count(server, &atespace, || self.books.lock().admitted_in(&atespace)).await?;
            queues.push(Queue::new(atespace, running));
        }
        self.books.lock().served.retain(|atespace, _| queues.iter().any(|queue| queue.atespace == *atespace));
        // Once a Task is passed over, only those that request nothing may go, or a large one would wait for ever.
        let (mut blocked, mut held) = (false, false);
        while !full() {
            let first = (0..queues.len()).min_by_key(|index| self.books.lock().rank(&queues[*index].atespace));
            let Some(index) = first else {
                self.books.lock().cleared = Some(turned_away).filter(|_| !blocked && !held);
                break;
            };
            let Some(record) = queues[index].next(server).await? else {
                queues.swap_remove(index);
                continue;
            };
            let resources = record.summary.resources();
            let (wanted, mut books) = (Amount::from(resources), self.books.lock());
            if books.admitted.contains_key(&record.id) || self.is_for_others(server, wanted) {
                continue;
            }
            let run = || server.runs.open(server, record.id, &record.name);
            if let Some(running) = queues[index].running.as_ref().filter(|running| !running.has_room(wanted)) {
                if quota::never_fits(&running.quota, &record.summary).is_some() {
                    run().kick();
                } else {
                    held = true;
                    queues.swap_remove(index);
                }
                continue;
            }
            let may_go = !blocked || wanted == Amount::default();
            if let Some(permit) =
                may_go.then(|| self.admit(&mut books, record.id, &record.name.atespace, wanted)).flatten()
            {
                books.admissions += 1;
                let admissions = books.admissions;
                books.served.insert(record.name.atespace.clone(), admissions);
                drop(books);
                queues[index].running.iter_mut().for_each(|running| running.add(record.id, wanted));
                run().admit(permit);
            } else if self.never_fits(server, resources).is_some() {
                run().kick();
            } else {
                blocked = true;
                queues[index].passed += 1;
            }
        }
        Ok(held)
    }
}

/// One atespace's queue, read as far as it is needed.
struct Queue {
    atespace: Atespace,
    page: VecDeque<Record>,
    after: Option<RunId>,
    passed: usize,
    /// Set where a quota limits its Tasks.
    running: Option<Running>,
}

impl Queue {
    fn new(atespace: Atespace, running: Option<Running>) -> Self {
        Self { atespace, page: VecDeque::new(), after: None, passed: 0, running }
    }

    async fn next(&mut self, server: &'static Server) -> Result<Option<Record>> {
        let Some(cluster) = server.peers().filter(|_| self.running.is_some()) else {
            self.fill(server, Filter::Queued(self.atespace.clone())).await?;
            return Ok(self.page.pop_front());
        };
        // Under a quota all workers go through the whole queue, and count what the others have taken of it, so that
        // they agree on where it ends.
        loop {
            let is_new = self.fill(server, Filter::Needing(Need::Room, Some(self.atespace.clone()))).await?;
            let (Some(running), Some(record)) = (&mut self.running, self.page.pop_front()) else { return Ok(None) };
            if is_new {
                running.add_started(server, &self.atespace).await?;
            }
            match cluster.holder(record.id).await {
                Ok(None) => return Ok(Some(record)),
                Ok(Some(_)) => running.add(record.id, record.summary.resources().into()),
                Err(Error::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Says whether it read a page.
    async fn fill(&mut self, server: &Server, filter: Filter) -> Result<bool> {
        let is_due = self.page.is_empty() && self.passed < LOOKAHEAD;
        if is_due {
            self.page = server.store.list(filter, self.after, PAGE + self.passed).await?.into();
            self.after = self.page.back().map(|record| record.id);
        }
        Ok(is_due)
    }
}
