//! Tracks a host's outside users and its pending waits, so that a host in use is not treated as idle.

use std::time::Duration;

use ax_core::Timestamp;
use tokio::sync::watch;
use tokio::time::Instant;

#[derive(Clone)]
pub struct UseTracker(watch::Sender<Usage>);

#[derive(Clone, Copy)]
pub struct Usage {
    counts: [usize; 3],
    /// The host is about to stop, and admits nobody.
    closed: bool,
    /// When a use last began or ended, or the command last printed.
    pub last: Instant,
    /// The time that the Task has asked to sleep until.
    pub sleep: Option<Timestamp>,
}

#[derive(Clone, Copy)]
pub enum Use {
    /// A request that a suspension waits for.
    Request,
    /// A shell or a forwarded connection, which a suspension by command cuts off.
    Session,
    /// The sandbox is waiting for an answer from ax.
    Wait,
}

/// A use lasts until this is dropped.
pub struct UseGuard(UseTracker, Use);

impl Usage {
    pub fn is_visited(&self) -> bool {
        self.counts[Use::Request as usize] + self.counts[Use::Session as usize] > 0
    }

    pub fn is_waiting(&self) -> bool {
        self.counts[Use::Wait as usize] > 0
    }
}

impl UseTracker {
    pub(crate) fn new() -> Self {
        Self(watch::Sender::new(Usage { counts: [0; 3], closed: false, last: Instant::now(), sleep: None }))
    }

    pub fn get(&self) -> Usage {
        *self.0.borrow()
    }

    pub async fn until(&self, holds: impl FnMut(&Usage) -> bool) -> Usage {
        // The sender is `self`, so it is never gone.
        self.0.subscribe().wait_for(holds).await.map_or_else(|_| self.get(), |usage| *usage)
    }

    /// Begins a use, or returns None if the host is closed to new uses.
    pub fn enter(&self, kind: Use) -> Option<UseGuard> {
        let admitted = self.0.send_if_modified(|usage| {
            if !usage.closed {
                usage.counts[kind as usize] += 1;
                usage.last = Instant::now();
            }
            !usage.closed
        });
        admitted.then(|| UseGuard(self.clone(), kind))
    }

    pub fn touch(&self) {
        self.0.send_modify(|usage| usage.last = Instant::now());
    }

    /// Closes the host to new uses unless it was used after `time`, and returns whether it is closed. The check and the
    /// change are atomic, so no request can start between them.
    pub fn close_if_unused_since(&self, time: Instant) -> bool {
        self.0.send_if_modified(|usage| {
            usage.closed |= usage.last <= time && usage.counts == [0; 3];
            usage.closed
        })
    }

    /// Like [`Self::close_if_unused_since`], but false if somebody else has closed it.
    pub(crate) fn claim_if_unused_since(&self, time: Instant) -> bool {
        self.0.send_if_modified(|usage| {
            let is_free = !usage.closed && usage.last <= time && usage.counts == [0; 3];
            usage.closed |= is_free;
            is_free
        })
    }

    pub fn close(&self) {
        self.0.send_modify(|usage| usage.closed = true);
    }

    /// Closes the host to new uses, and waits at most `patience` for the open requests to end.
    pub async fn drain(&self, patience: Duration) {
        self.close();
        let _ = tokio::time::timeout(patience, self.until(|usage| usage.counts[Use::Request as usize] == 0)).await;
    }

    /// Calls off a suspension.
    pub fn reopen(&self) {
        self.0.send_modify(|usage| (usage.closed, usage.sleep, usage.last) = (false, None, Instant::now()));
    }

    /// Asks for a suspension until `time`. Returns true if the command's memory is about to be kept, and false if the suspension is called off.
    pub async fn sleep_until(&self, time: Timestamp) -> bool {
        self.0.send_modify(|usage| usage.sleep = Some(time));
        self.until(|usage| usage.sleep.is_none()).await.closed
    }

    /// Answers a command that has asked to sleep, and returns whether there was one.
    pub(crate) fn answer_sleeper(&self) -> bool {
        self.0.send_if_modified(|usage| usage.sleep.take().is_some())
    }
}

impl Drop for UseGuard {
    fn drop(&mut self) {
        (self.0).0.send_modify(|usage| {
            usage.counts[self.1 as usize] -= 1;
            usage.last = Instant::now();
        });
    }
}
