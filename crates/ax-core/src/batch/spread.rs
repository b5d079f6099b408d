//! How many of a batch's Tasks run at once, and on which workers.

use std::cmp::Reverse;

use crate::Timestamp;

/// A worker that could take a batch's next Task.
#[derive(Debug, Clone, Copy)]
pub struct Candidate {
    /// How many sandboxes it runs at once.
    pub slots: u64,
    pub is_full: bool,
    /// How many of the batch's Tasks it has now, and how many it has had in all.
    pub running: u64,
    pub placed: u64,
    /// Whether it has the Task's image, or its files.
    pub is_warm: bool,
}

/// Returns the index of the best worker. One that is warm gets up to half as many again as its share of `parallel`,
/// but never all, so that a batch with one image still spreads.
pub fn choose_worker(workers: &[Candidate], parallel: u32) -> Option<usize> {
    let (parallel, slots) = (u64::from(parallel), workers.iter().map(|worker| worker.slots).sum::<u64>().max(1));
    let rank = |worker: &Candidate| {
        let most = (3 * parallel * worker.slots).div_ceil(2 * slots).min(parallel.saturating_sub(1)).max(1);
        let load = |count: u64| count * 1_000_000 / worker.slots.max(1);
        let is_full = worker.is_full || worker.running >= worker.slots;
        (is_full, Reverse(worker.is_warm && worker.running < most), load(worker.running), load(worker.placed))
    };
    (0..workers.len()).min_by_key(|index| rank(&workers[*index]))
}

/// How many agents may run. A provider's 429 halves the number, and each agent that ends in peace adds one again.
#[derive(Debug, Clone)]
pub struct Window {
    parallel: u32,
    size: u32,
    /// No agent starts before this time.
    pub paused_until: Timestamp,
}

impl Window {
    pub fn new(parallel: u32) -> Self {
        Self { parallel, size: parallel, paused_until: Timestamp::MIN }
    }

    pub fn has_room(&self, running: u32, now: Timestamp) -> bool {
        running < self.size && now >= self.paused_until
    }

    /// Notes that an attempt waits for its provider until `until`. Waits that overlap count as one.
    pub fn throttle(&mut self, until: Timestamp, now: Timestamp) {
        if now >= self.paused_until && until > now {
            self.size = self.size.div_ceil(2);
        }
        self.paused_until = self.paused_until.max(until);
    }

    pub fn grow(&mut self, now: Timestamp) {
        self.size = self.parallel.min(self.size.saturating_add((now >= self.paused_until).into()));
    }
}
