//! A server's lease, and what ends with it.
//!
//! Each deadline counts from before the database was asked, so it comes no later than the database's own. At 80% of the
//! lease the server stops writing and forwarding, at 90% its sandboxes end themselves, and only at 100% may another
//! server take its runs. A server never regains a lost lease: it restarts as a new server.

use std::os::unix::process::CommandExt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ax_engine::node::Node;
use ax_host::Host;
use ax_store::{Member, Postgres};
use futures::future::join_all;
use parking_lot::Mutex;
use rustix::process::{WaitOptions, wait};
use rustix::time::{ClockId, clock_gettime};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

/// The variable that counts how often this process has restarted.
const REJOINS: &str = "AX_REJOINS";
/// A server that is not root enters one more user namespace with each start, and Linux nests only 32.
const MOST_REJOINS: u32 = 20;
/// The longest sleep between checks of the lease, because timers stop while the machine is suspended.
const LONGEST_SLEEP: Duration = Duration::from_millis(200);

pub(crate) struct Lease {
    pub(super) length: Duration,
    /// False for a server that was started on demand, which the next command starts again.
    may_restart: bool,
    /// When the server must stop writing, in microseconds of [`clock`].
    until: AtomicU64,
    sandboxes: Mutex<Sandboxes>,
    left: CancellationToken,
}

#[derive(Default)]
struct Sandboxes {
    all: Vec<Weak<Host>>,
    until: Duration,
}

/// Returns the time since boot, including time for which the machine was suspended.
pub(super) fn clock() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or(Duration::MAX)
}

fn rejoins() -> u32 {
    std::env::var(REJOINS).ok().and_then(|count| count.parse().ok()).unwrap_or(0)
}

/// Whether this process restarted after losing its lease. Its configuration has then worked before, so a store that is
/// unreachable is worth waiting for.
pub(crate) fn is_rejoining() -> bool {
    rejoins() > 0
}

/// Reaps the child processes from before a restart. Call this before the server starts any process.
pub(crate) fn reap_orphans() {
    if is_rejoining() {
        // The process was restarted as /proc/self/exe, so `ps` would show it as "exe".
        let _ = std::fs::write("/proc/self/comm", "ax");
    }
    while is_rejoining() && matches!(wait(WaitOptions::NOHANG), Ok(Some(_))) {}
}

impl Lease {
    pub(super) fn new(length: Duration, may_restart: bool) -> Self {
        let (until, sandboxes, left) = Default::default();
        Self { length, may_restart, until, sandboxes, left }
    }

    fn remaining(&self) -> Duration {
        Duration::from_micros(self.until.load(SeqCst)).saturating_sub(clock())
    }

    fn holds(&self) -> bool {
        !self.remaining().is_zero()
    }

    fn extend(&self, asked: Duration) {
        self.until.store((asked + self.length * 8 / 10).as_micros().try_into().unwrap_or(0), SeqCst);
    }

    /// Starts renewing a lease that was requested at the time `asked`. `member` gives the status to send with each
    /// renewal.
    pub(super) fn begin(
        self: Arc<Self>,
        database: Postgres,
        node: Arc<Node>,
        member: impl Fn() -> Member + Send + Sync + 'static,
        asked: Duration,
    ) {
        self.sandboxes.lock().until = asked + self.length * 9 / 10;
        self.extend(asked);
        let lease = self.clone();
        let holds = move || lease.holds();
        database.set_fence(Box::new(holds.clone()));
        ax_gateway::set_fence(holds);
        tokio::spawn(async move {
            let run_out = async {
                while self.holds() {
                    sleep(self.remaining().min(LONGEST_SLEEP)).await;
                }
            };
            tokio::select! {
                biased;
                () = self.left.cancelled() => return,
                () = run_out => {}
                () = self.renew_forever(&database, &node, member) => {}
            }
            start_again(self.may_restart && !node.draining.is_cancelled())
        });
    }

    /// Stops the renewals, before the server gives its lease back.
    pub(crate) fn stop_renewing(&self) {
        self.left.cancel();
    }

    /// Returns if the database has ended the lease.
    async fn renew_forever(&self, database: &Postgres, node: &Node, member: impl Fn() -> Member) {
        let period = (self.length / 10).min(Duration::from_secs(1));
        loop {
            let (asked, own) = (clock(), member());
            // A connection that has gone silent is given up in time to try another.
            match timeout(self.length / 3, database.renew(&own, self.length)).await {
                Ok(Ok(())) => self.renewed(asked, period).await,
                Ok(Err(ax_store::Error::LeaseEnded)) => return,
                Ok(Err(error)) => tracing::warn!("cannot renew the lease: {error}"),
                Err(_) => tracing::warn!("PostgreSQL does not answer; the lease lasts {:.1?} more", self.remaining()),
            }
            tokio::select! {
                () = sleep((asked + period).saturating_sub(clock())) => {}
                () = node.draining.cancelled(), if !own.worker.draining => {}
            }
        }
    }

    /// Extends the sandboxes' deadline and then the server's. In that order, no sandbox ends itself while the server
    /// could still log that as a failure.
    async fn renewed(&self, asked: Duration, patience: Duration) {
        let until = asked + self.length * 9 / 10;
        let all: Vec<_> = {
            let mut sandboxes = self.sandboxes.lock();
            sandboxes.until = until;
            sandboxes.all.retain(|sandbox| sandbox.strong_count() > 0);
            sandboxes.all.iter().filter_map(Weak::upgrade).collect()
        };
        // Errors are ignored, because a sandbox that has ended needs no heartbeat.
        let _ = timeout(patience, join_all(all.iter().map(|one| one.heartbeat(until.saturating_sub(clock()))))).await;
        if self.holds() {
            self.extend(asked);
        }
    }

    /// Makes a sandbox, in which no command runs yet, end with the lease.
    pub(super) async fn cover(&self, sandbox: &Arc<Host>) -> Result<(), ax_host::Error> {
        let until = {
            let mut sandboxes = self.sandboxes.lock();
            sandboxes.all.push(Arc::downgrade(sandbox));
            sandboxes.until
        };
        sandbox.heartbeat(until.saturating_sub(clock())).await
    }
}

/// Restarts the server under the same pid. As in a crash, all sandboxes, connections and state in memory are lost.
fn start_again(may_restart: bool) -> ! {
    if super::stop_signals::make_fatal() || !may_restart || rejoins() >= MOST_REJOINS {
        tracing::error!("the lease has ended, so this server exits; its runs go on from their logs");
        std::process::exit(1);
    }
    tracing::error!("the lease has ended, so this server starts again; its runs go on from their logs");
    let (mut arguments, mut command) = (std::env::args_os(), std::process::Command::new("/proc/self/exe"));
    command.arg0(arguments.next().unwrap_or_default()).args(arguments).env(REJOINS, (rejoins() + 1).to_string());
    tracing::error!("cannot start again: {}", command.exec());
    std::process::exit(1)
}
