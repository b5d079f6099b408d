//! Watches a running Task for idleness: freezes it, thaws it, and says when it should give up its sandbox.

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ax_core::event::Event;
use ax_core::idle::{Circumstances, Policy, Rest};
use ax_gateway::Meter;
use futures::future::OptionFuture;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::error::{Error, Result};
use crate::run::Run;
use crate::sandbox::RunSandbox;
use crate::scheduler::Permit;

/// A freeze for an answer is logged only if it lasts this long, since a slow stream makes many.
const WORTH_LOGGING: Duration = Duration::from_secs(1);
/// Memory that was taken back makes the next answer slow, so a Task keeps it through short pauses.
const KEEPS_MEMORY: Duration = Duration::from_secs(30);

/// Dropping the future thaws the Task.
pub(super) async fn until_rest(
    run: &Arc<Run>,
    sandbox: &RunSandbox,
    permit: &Permit,
    has_command: bool,
) -> Result<Rest> {
    let (frozen, meter) = (watch::Sender::new(None), sandbox.network.as_ref().map(|network| network.meter.clone()));
    let watcher = Watcher { sandbox, permit, meter, frozen: &frozen };
    let watching = async {
        loop {
            let idle = run.lock().await?.summary.spec.idle.clone();
            let policy = Policy::of(&idle, has_command);
            tokio::select! {
                Some(rest) = async { watcher.watch(policy.as_ref()?).await } => return Ok(rest),
                changed = run.until(|state| state.summary.spec.idle != idle) => changed?,
            }
            frozen.send_replace(None);
        }
    };
    tokio::select! {
        rest = watching => rest,
        Some(time) = async { sandbox.presence.until(|usage| usage.sleep.is_some()).await.sleep } => Ok(Rest::Until(time)),
        Err(error) = report(run, frozen.subscribe()) => Err(error),
    }
}

/// Has the log follow `frozen`, apart from the thaw, which waits for no sync.
async fn report(run: &Arc<Run>, mut frozen: watch::Receiver<Option<Circumstances>>) -> Result<()> {
    loop {
        let now = *frozen.borrow_and_update();
        if now.is_some_and(|now| now.waiting) && timeout(WORTH_LOGGING, frozen.changed()).await.is_ok() {
            continue;
        }
        let event = now.map_or(Event::Thawed, |now| Event::Frozen { waiting: now.waiting });
        run.decide(|state| Ok(Vec::from_iter((state.task.frozen != now.is_some()).then_some(event)))).await?;
        frozen.changed().await.map_err(|_| Error::Stopping)?;
    }
}

struct Watcher<'a> {
    sandbox: &'a RunSandbox,
    permit: &'a Permit,
    meter: Option<Arc<Meter>>,
    frozen: &'a watch::Sender<Option<Circumstances>>,
}

impl Watcher<'_> {
    /// Nothing if the sandbox has ended.
    async fn watch(&self, policy: &Policy) -> Option<Rest> {
        let (presence, mut now) = (&self.sandbox.presence, Circumstances::default());
        let (mut since, mut before) = (Instant::now(), self.sandbox.sandbox.load().await.ok()?);
        loop {
            let _ = timeout(policy.period(now), presence.until(|usage| usage.is_waiting() != now.waiting)).await;
            let usage = presence.until(|usage| !usage.is_visited()).await;
            let (load, activity) = (self.sandbox.sandbox.load().await.ok()?, self.meter.as_deref().map(Meter::read));
            now = Circumstances {
                waiting: usage.is_waiting(),
                unanswered: activity.is_some_and(|activity| activity.unanswered > 0),
                has_processes: load.processes > 0,
            };
            let was_used = usage.last > since || activity.is_some_and(|activity| activity.last_traffic > since);
            if was_used || !load.is_quiet_since(&before, since.elapsed()) {
                (since, before) = (Instant::now(), load);
                continue;
            }
            let suspend_after = policy.suspend_after(now);
            let is_due = |after: Option<Duration>| after.is_some_and(|after| since.elapsed() >= after);
            if !is_due(suspend_after) && is_due(policy.freeze_after(now)) {
                self.freeze(since, now, suspend_after).await;
            }
            if is_due(suspend_after) && !self.had_traffic(since) && presence.close_if_unused_since(since) {
                return suspend_after.map(Rest::Idle);
            }
        }
    }

    fn had_traffic(&self, since: Instant) -> bool {
        self.meter.as_ref().is_some_and(|meter| meter.read().last_traffic > since)
    }

    /// Returns, with the Task thawed, once anything has happened after `since`, or nothing for `at_most`.
    async fn freeze(&self, since: Instant, now: Circumstances, at_most: Option<Duration>) {
        let Ok(_pause) = self.sandbox.sandbox.pause().await else { return };
        // One that waits for an answer will soon run again, and keeps its slot.
        let _lent = self.permit.lend(!now.waiting);
        self.frozen.send_replace(Some(now));
        let reclaiming = async {
            sleep(KEEPS_MEMORY).await;
            let sandbox = self.sandbox.sandbox.clone();
            tokio::task::spawn_blocking(move || sandbox.reclaim_memory());
            pending().await
        };
        tokio::select! {
            _ = self.sandbox.presence.until(|usage| usage.last > since) => {}
            Some(()) = OptionFuture::from(self.meter.as_ref().map(|meter| meter.traffic_after(since))) => {}
            Some(()) = OptionFuture::from(at_most.map(|time| sleep(time.saturating_sub(since.elapsed())))) => {}
            () = reclaiming => {}
        }
        self.frozen.send_replace(None);
    }
}
