//! Admits sandboxes as the server's capacity and their atespaces' quotas allow. The queue of Tasks is in the store, and
//! only those that were admitted are in memory.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use ax_core::event::{Outcome, Reason};
use ax_core::id::{Atespace, RunId};
use ax_core::spec::Resources;
use ax_core::summary::{Need, Summary};
use ax_store::{Filter, Record};
use tokio::time::{sleep, timeout};

use crate::capacity::{Amount, Capacity, Claim, Permit};
use crate::error::{Error, Result, unless_deleted};
use crate::quota::{self, InUse, Quotas};
use crate::run::{DeltaKind, Run, Runs};

/// How far past a Task that does not fit the queue is searched for one that does.
const LOOKAHEAD: usize = 64;
const PAGE: usize = 8;
/// How often work that a quota blocks is rechecked. The quota may be raised, or freed on another server.
const RECOUNT: Duration = Duration::from_secs(1);

pub struct Scheduler {
    capacity: Arc<Capacity>,
    quotas: Arc<Quotas>,
    runs: Arc<Runs>,
    /// Held from counting an atespace's usage until the admissions based on that count are in the ledger.
    counting: tokio::sync::Mutex<()>,
}

/// What a sandbox other than a Task's own is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// A conversation's tools, or one of its MCP servers.
    Work,
    /// A copy of a run's past files.
    Look,
}

/// When each atespace with a queue was last served, counted in admissions.
#[derive(Default)]
struct Turns {
    served: HashMap<Atespace, u64>,
    admissions: u64,
}

impl Scheduler {
    pub(crate) fn new(capacity: Arc<Capacity>, quotas: Arc<Quotas>, runs: Arc<Runs>) -> Self {
        Self { capacity, quotas, runs, counting: Default::default() }
    }

    /// Returns why a Task could not start even if nothing else ran, or None if it could.
    pub(crate) fn never_fits(&self, atespace: &Atespace, task: &Summary) -> Option<String> {
        self.too_large(task.resources()).or_else(|| quota::never_fits(&self.quotas.of(atespace), task))
    }

    fn too_large(&self, resources: &Resources) -> Option<String> {
        let (wanted, reserved, total) = (Amount::from(resources), resources.reserved(), self.capacity.total);
        if self.is_for_others(wanted) {
            None
        } else if wanted.cpu_millis > total.cpu_millis {
            Some(format!("it asks for cpu {}, and this server has {}", reserved.cpu?, total.cpu_millis / 1000))
        } else if wanted.memory_bytes > total.memory_bytes {
            Some(format!("it asks for memory {}, and this server has {}Mi", reserved.memory?, total.memory_bytes >> 20))
        } else {
            None
        }
    }

    /// Whether a Task is too large for this server but fits on another.
    fn is_for_others(&self, wanted: Amount) -> bool {
        wanted.at_most(self.capacity.total) != wanted && self.runs.placement.fits_elsewhere(wanted.room(1))
    }

    /// Admits a Task at once if that delays no queued Task. Otherwise returns None, and the scheduler later kicks the
    /// Task with a permit.
    pub(crate) fn admit_task(&self, run: &Run, resources: &Resources) -> Option<Permit> {
        let (wanted, atespace) = (Amount::from(resources), &run.name.atespace);
        let must_queue = self.quotas.of(atespace).limits_tasks() || (!wanted.is_zero() && self.capacity.has_queue());
        let permit = if must_queue { None } else { self.capacity.admit_task(run.id, atespace, Some(wanted)) };
        if permit.is_none() {
            self.capacity.note_queued();
        }
        permit
    }

    /// Waits until there is room for a sandbox that is not a Task's own. One that asks for more than the server has gets
    /// all of it.
    pub(crate) async fn admit(&self, run: &Run, resources: &Resources, purpose: Purpose) -> Result<Permit> {
        let (amount, atespace) = (Amount::from(resources).at_most(self.capacity.total), &run.name.atespace);
        let worker = Some(run.id).filter(|_| purpose == Purpose::Work);
        let (above, mut has_told) = (self.ancestors(worker).await?, false);
        loop {
            let quota = self.quotas.of(atespace);
            if let Some(why) = quota::exceeds(&quota, resources) {
                return Err(Error::Failed(Outcome::failed(Reason::Unschedulable, why)));
            }
            let (mut counting, mut is_over_quota) = (None, false);
            if quota.limits_tasks() && !amount.is_zero() {
                counting = Some(self.counting.lock().await);
                is_over_quota = self.in_use(atespace).await?.is_some_and(|in_use| !in_use.has_amount(amount));
            }
            let claim = Claim { atespace: atespace.clone(), amount, run: worker, above: above.clone(), is_over_quota };
            let permit = self.capacity.request(claim);
            drop(counting);
            if !permit.is_granted() && !std::mem::replace(&mut has_told, true) {
                run.show(DeltaKind::Progress, b"waiting for room for a sandbox, on the server or under a quota");
            }
            if timeout(if is_over_quota { RECOUNT } else { Duration::MAX }, permit.granted()).await.is_ok() {
                return Ok(permit);
            }
        }
    }

    /// Returns a sub-agent's ancestors, starting with its parent.
    async fn ancestors(&self, mut next: Option<RunId>) -> Result<Vec<RunId>> {
        let mut above = Vec::new();
        while let Some(run) = next {
            next = self.runs.store.get(run).await?.and_then(|record| Some(record.summary.parent.as_ref()?.run));
            above.extend(next);
        }
        Ok(above)
    }

    async fn in_use(&self, atespace: &Atespace) -> Result<Option<InUse>> {
        self.quotas.in_use(atespace, || self.capacity.held_in(atespace)).await
    }

    pub(crate) async fn admit_forever(self: Arc<Self>) {
        let (changed, mut turns) = (&self.capacity.queue_changed, Turns::default());
        while self.runs.node.wait_to_take_runs().await {
            match self.admit_queued(&mut turns).await {
                Ok(false) => changed.notified().await,
                Ok(true) => drop(timeout(RECOUNT, changed.notified()).await),
                Err(error) => {
                    tracing::error!("cannot read the queue: {error}");
                    sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    /// Admits the Tasks that fit, and returns whether a quota holds others back.
    async fn admit_queued(&self, turns: &mut Turns) -> Result<bool> {
        let (capacity, _counting) = (&self.capacity, self.counting.lock().await);
        let mark = capacity.queue_mark();
        if capacity.is_full() {
            return Ok(false);
        }
        let mut queues = Vec::new();
        for atespace in self.runs.store.queues().await? {
            let in_use = self.in_use(&atespace).await?;
            queues.push(Queue { atespace, page: VecDeque::new(), after: None, passed: 0, in_use });
        }
        turns.served.retain(|atespace, _| queues.iter().any(|queue| queue.atespace == *atespace));
        // Once a Task is skipped, only Tasks that request nothing may follow, or a large one would starve.
        let (mut is_blocked, mut is_held) = (false, false);
        while !capacity.is_full() {
            // The atespace with the fewest sandboxes goes first, and among those the one served longest ago.
            let rank = |queue: &Queue| (capacity.count_in(&queue.atespace), turns.served.get(&queue.atespace).copied());
            let Some(index) = (0..queues.len()).min_by_key(|index| rank(&queues[*index])) else {
                capacity.note_queue_read(Some(mark).filter(|_| !is_blocked && !is_held));
                break;
            };
            let queue = &mut queues[index];
            let Some(task) = queue.next(&self.runs, &self.quotas).await? else {
                queues.swap_remove(index);
                continue;
            };
            let wanted = Amount::from(task.summary.resources());
            if capacity.has_task(task.id) || self.is_for_others(wanted) {
                continue;
            }
            let has_quota = queue.in_use.as_ref().is_none_or(|in_use| in_use.has_room_for_task(wanted));
            let may_go = has_quota && (!is_blocked || wanted.is_zero());
            if let Some(permit) = may_go.then(|| capacity.admit_task(task.id, &queue.atespace, Some(wanted))).flatten()
            {
                turns.admissions += 1;
                turns.served.insert(queue.atespace.clone(), turns.admissions);
                queue.in_use.iter_mut().for_each(|in_use| in_use.add_task(task.id, wanted));
                self.runs.open(&task).admit(permit);
            } else if self.never_fits(&queue.atespace, &task.summary).is_some() {
                // The Task can never fit, so its driver is woken to log the failure.
                self.runs.open(&task).kick();
            } else if has_quota {
                is_blocked = true;
                queue.passed += 1;
            } else {
                is_held = true;
                queues.swap_remove(index);
            }
        }
        Ok(is_held)
    }
}

/// One atespace's queue, read as far as it is needed.
struct Queue {
    atespace: Atespace,
    page: VecDeque<Record>,
    after: Option<RunId>,
    /// How many of its Tasks did not fit.
    passed: usize,
    /// The atespace's usage, if a quota limits its Tasks.
    in_use: Option<InUse>,
}

impl Queue {
    /// Returns the next queued Task. Under a quota every server reads the whole queue and counts the Tasks that other
    /// servers hold, so that all agree on which Tasks the quota allows.
    async fn next(&mut self, runs: &Runs, quotas: &Quotas) -> Result<Option<Record>> {
        loop {
            if self.page.is_empty() && self.passed < LOOKAHEAD {
                let filter = match self.in_use {
                    Some(_) => Filter::Needing(Need::Admission, Some(self.atespace.clone())),
                    None => Filter::Queued(self.atespace.clone()),
                };
                self.page = runs.store.list(filter, self.after, PAGE + self.passed).await?.into();
                self.after = self.page.back().map(|record| record.id);
                if let Some(in_use) = self.in_use.as_mut().filter(|_| !self.page.is_empty()) {
                    quotas.add_started(in_use, &self.atespace).await?;
                }
            }
            let (Some(in_use), Some(task)) = (&mut self.in_use, self.page.front()) else {
                return Ok(self.page.pop_front());
            };
            match unless_deleted(runs.placement.holder(task.id).await)? {
                Some(None) => return Ok(self.page.pop_front()),
                Some(Some(_)) => in_use.add_task(task.id, task.summary.resources().into()),
                None => {}
            }
            self.page.pop_front();
        }
    }
}
