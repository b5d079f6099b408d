//! Counts a batch's Tasks that run, and makes others wait for their turn.

use std::sync::Arc;

use ax_core::Timestamp;
use ax_core::batch::Window;
use tokio::sync::watch;

use crate::clock::{now, sleep_until};

pub(super) struct Seats {
    parallel: u32,
    taken: watch::Sender<(u32, Window)>,
}

/// One Task's place among those that run.
pub(super) struct Seat(Arc<Seats>);

impl Seats {
    pub(super) fn new(parallel: u32) -> Self {
        Self { parallel, taken: watch::Sender::new((0, Window::new(parallel))) }
    }

    /// For a Task that runs already.
    pub(super) fn take_at_once(self: &Arc<Self>) -> Seat {
        self.taken.send_modify(|(running, _)| *running += 1);
        Seat(self.clone())
    }

    /// A verifier calls no model, and so need not wait for a provider.
    pub(super) async fn take(self: &Arc<Self>, is_verifier: bool) -> Seat {
        let mut changes = self.taken.subscribe();
        loop {
            let (mut is_taken, mut paused_until) = (false, None);
            changes.mark_unchanged();
            self.taken.send_if_modified(|(running, window)| {
                let time = now();
                is_taken = if is_verifier { *running < self.parallel } else { window.has_room(*running, time) };
                *running += u32::from(is_taken);
                paused_until = Some(window.paused_until).filter(|until| *until > time);
                false
            });
            if is_taken {
                return Seat(self.clone());
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = sleep_until(paused_until) => {}
            }
        }
    }

    pub(super) fn throttle(&self, until: Timestamp) {
        self.taken.send_modify(|(_, window)| window.throttle(until, now()));
    }

    pub(super) fn grow(&self) {
        self.taken.send_modify(|(_, window)| window.grow(now()));
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.taken.send_modify(|(running, _)| *running -= 1);
    }
}
