//! Who is using a sandbox from outside, and what it waits for, so that it is not taken for idle meanwhile.

use std::time::{Duration, Instant};

use ax_core::Timestamp;
use tokio::sync::watch;

#[derive(Clone)]
pub(crate) struct Presence(watch::Sender<Usage>);

#[derive(Clone, Copy)]
pub(crate) struct Usage {
    counts: [usize; 3],
    /// It is about to stop, and admits nobody.
    closed: bool,
    /// When a use last began or ended, or the command last printed.
    pub(crate) last: Instant,
    /// The time that the Task has asked to sleep until.
    pub(crate) sleep: Option<Timestamp>,
}

#[derive(Clone, Copy)]
pub(crate) enum Use {
    /// A suspension waits for it.
    Request,
    /// A shell or a forwarded connection, which a suspension by command cuts off.
    Session,
    /// The sandbox awaits an answer of ax's.
    Wait,
}

/// A use lasts until this is dropped.
pub(crate) struct Stay(Presence, Use);

impl Usage {
    pub(crate) fn is_visited(&self) -> bool {
        self.counts[Use::Request as usize] + self.counts[Use::Session as usize] > 0
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.counts[Use::Wait as usize] > 0
    }
}

impl Presence {
    pub(super) fn new() -> Self {
        Self(watch::Sender::new(Usage { counts: [0; 3], closed: false, last: Instant::now(), sleep: None }))
    }

    pub(crate) fn usage(&self) -> Usage {
        *self.0.borrow()
    }

    pub(crate) async fn until(&self, holds: impl FnMut(&Usage) -> bool) -> Usage {
        // The sender is `self`, so it is never gone.
        self.0.subscribe().wait_for(holds).await.map_or_else(|_| self.usage(), |usage| *usage)
    }

    /// Nothing once it is closed.
    pub(crate) fn enter(&self, kind: Use) -> Option<Stay> {
        let admitted = self.0.send_if_modified(|usage| {
            if !usage.closed {
                usage.counts[kind as usize] += 1;
                usage.last = Instant::now();
            }
            !usage.closed
        });
        admitted.then(|| Stay(self.clone(), kind))
    }

    pub(crate) fn touch(&self) {
        self.0.send_modify(|usage| usage.last = Instant::now());
    }

    /// Closes it unless it has been used after `time`, with no moment between in which a request could slip in.
    pub(crate) fn close_if_unused_since(&self, time: Instant) -> bool {
        self.0.send_if_modified(|usage| {
            usage.closed |= usage.last <= time && usage.counts == [0; 3];
            usage.closed
        })
    }

    pub(crate) fn close(&self) {
        self.0.send_modify(|usage| usage.closed = true);
    }

    /// Closes it, and gives the requests that are under way some time to end.
    pub(crate) async fn drain(&self, patience: Duration) {
        self.close();
        let _ = tokio::time::timeout(patience, self.until(|usage| usage.counts[Use::Request as usize] == 0)).await;
    }

    /// Calls off a suspension.
    pub(crate) fn reopen(&self) {
        self.0.send_modify(|usage| (usage.closed, usage.sleep, usage.last) = (false, None, Instant::now()));
    }

    /// Returns true if the command's memory is about to be kept, and false if the suspension is called off.
    pub(crate) async fn sleep_until(&self, time: Timestamp) -> bool {
        self.0.send_modify(|usage| usage.sleep = Some(time));
        self.until(|usage| usage.sleep.is_none()).await.closed
    }

    /// Returns whether there was one.
    pub(super) fn answer_sleeper(&self) -> bool {
        self.0.send_if_modified(|usage| usage.sleep.take().is_some())
    }
}

impl Drop for Stay {
    fn drop(&mut self) {
        (self.0).0.send_modify(|usage| {
            usage.counts[self.1 as usize] -= 1;
            usage.last = Instant::now();
        });
    }
}
