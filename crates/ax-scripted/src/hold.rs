//! A point in an answer where the server waits for the test.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use tokio::sync::watch;

/// Only a test that has already failed waits this long.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Pauses an answer until the test releases it. Clones share one hold, and a released hold never pauses an answer
/// again.
#[derive(Debug, Clone, Default)]
pub struct Hold {
    reached: Arc<(Mutex<bool>, Condvar)>,
    released: watch::Sender<bool>,
}

impl Hold {
    pub fn new() -> Self {
        Self::default()
    }

    /// Blocks the thread until an answer has come to this hold.
    pub fn wait_until_reached(&self) {
        let (reached, changed) = &*self.reached;
        let reached = reached.lock().expect("no holder of the lock panics");
        let timed_out = changed.wait_timeout_while(reached, TIMEOUT, |reached| !*reached).map(|(_, wait)| wait);
        assert!(timed_out.is_ok_and(|wait| !wait.timed_out()), "no request reached the hold in {TIMEOUT:?}");
    }

    /// Returns whether an answer waits here. An answer whose client has hung up does not count.
    pub fn is_holding(&self) -> bool {
        self.released.receiver_count() > 0
    }

    pub fn release(&self) {
        self.released.send_replace(true);
    }

    pub(crate) async fn pass(&self) {
        let (reached, changed) = &*self.reached;
        *reached.lock().expect("no holder of the lock panics") = true;
        changed.notify_all();
        self.released.subscribe().wait_for(|released| *released).await.expect("this hold is the sender");
    }
}
