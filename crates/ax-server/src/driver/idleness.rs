//! Watches a running Task for idleness: freezes it, thaws it, and says when it should give up its sandbox.
//!
//! A frozen Task has handed back what it had reserved, but its processes get no signal. They are all asleep, so stopping
//! them would do nothing but keep their timers from firing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ax_core::event::Event;
use ax_core::idle::{self, Circumstances, Policy, Rest};
use ax_gateway::ActivityMeter;
use ax_sandbox::Waits;
use futures::future::OptionFuture;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::error::{Error, Result};
use crate::run::Run;
use crate::sandbox::RunSandbox;
use crate::scheduler::Permit;

/// A freeze for an answer is logged only if it lasts this long, since a slow stream makes many.
const WORTH_LOGGING: Duration = Duration::from_secs(1);
/// Memory that was taken back makes the next answer slow, so a Task keeps it through short pauses.
const KEEPS_MEMORY: Duration = Duration::from_secs(30);

/// How soon it is noticed that a frozen Task has woken by itself.
const WHILE_FROZEN: Duration = Duration::from_secs(1);

/// Dropping the future thaws the Task.
pub(super) async fn until_rest(
    run: &Arc<Run>,
    sandbox: &RunSandbox,
    permit: &Permit,
    has_command: bool,
) -> Result<Rest> {
    let (frozen, meter) = (watch::Sender::new(None), sandbox.network.as_ref().map(|network| network.meter.clone()));
    let has_memory_limit = run.lock().await?.summary.resources().limits.memory.is_some();
    let watcher = Watcher { sandbox, permit, meter, has_memory_limit, frozen: &frozen };
    let watching = async {
        loop {
            let idle = run.lock().await?.summary.spec.idle.clone();
            let policy = Policy::of(&idle, has_command);
            tokio::select! {
                Some(rest) = async { watcher.watch(policy.as_ref()?).await } => return Ok(rest),
                changed = run.until(|state| state.summary.spec.idle != idle) => changed?,
            }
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
    meter: Option<Arc<ActivityMeter>>,
    has_memory_limit: bool,
    frozen: &'a watch::Sender<Option<Circumstances>>,
}

impl Watcher<'_> {
    /// Nothing if the sandbox has ended.
    async fn watch(&self, policy: &Policy) -> Option<Rest> {
        let (presence, mut now) = (&self.sandbox.presence, Circumstances::default());
        let (mut since, mut before) = (Instant::now(), self.sandbox.sandbox.load().await.ok()?);
        let mut freeze = None;
        loop {
            if freeze.is_none() {
                let _ = timeout(policy.period(now), presence.until(|usage| usage.is_waiting() != now.waiting)).await;
            } else if timeout(WHILE_FROZEN, self.used_after(since)).await.is_ok() {
                freeze = None;
            }
            let mut usage = presence.usage();
            if usage.is_visited() {
                freeze = None;
                usage = presence.until(|usage| !usage.is_visited()).await;
            }
            let (load, activity) =
                (self.sandbox.sandbox.load().await.ok()?, self.meter.as_deref().map(ActivityMeter::read));
            now = Circumstances {
                waiting: usage.is_waiting(),
                unanswered: activity.is_some_and(|activity| activity.unanswered > 0),
                has_processes: load.processes > 0,
            };
            let was_used = usage.last > since || activity.is_some_and(|activity| activity.last_traffic > since);
            if was_used || !load.is_quiet_since(&before, since.elapsed()) {
                (since, before, freeze) = (Instant::now(), load, None);
                continue;
            }
            let is_due = |after: &Duration| since.elapsed() >= *after;
            if let Some(after) = policy.suspend_after(now).filter(is_due)
                && !self.has_work_ahead().await?
                // It may have woken while it was looked at.
                && self.sandbox.sandbox.load().await.ok()?.is_quiet_since(&before, since.elapsed())
                && !self.had_traffic(since)
                && presence.close_if_unused_since(since)
            {
                return Some(Rest::Idle(after));
            }
            if freeze.is_none() && policy.freeze_after(now).as_ref().is_some_and(is_due) {
                freeze = Some(self.freeze(now));
            }
        }
    }

    async fn has_work_ahead(&self) -> Option<bool> {
        let Waits { ports, has_timer } = self.sandbox.sandbox.waits().await.ok()?;
        Some(idle::has_work_ahead(has_timer, !ports.is_empty()))
    }

    fn had_traffic(&self, since: Instant) -> bool {
        self.meter.as_ref().is_some_and(|meter| meter.read().last_traffic > since)
    }

    async fn used_after(&self, since: Instant) {
        tokio::select! {
            _ = self.sandbox.presence.until(|usage| usage.last > since) => {}
            Some(()) = OptionFuture::from(self.meter.as_ref().map(|meter| meter.traffic_after(since))) => {}
        }
    }

    /// The Task is frozen until the result is dropped.
    fn freeze(&self, now: Circumstances) -> impl Sized {
        let sandbox = self.sandbox.sandbox.clone();
        let reclaim = async move {
            sleep(KEEPS_MEMORY).await;
            tokio::task::spawn_blocking(move || sandbox.reclaim_memory());
        };
        let reclaiming = self.has_memory_limit.then(|| AbortOnDropHandle::new(tokio::spawn(reclaim)));
        self.frozen.send_replace(Some(now));
        // One that waits for an answer will soon run again, and keeps its slot.
        (self.permit.lend(!now.waiting), reclaiming, Thaw(self.frozen))
    }
}

struct Thaw<'a>(&'a watch::Sender<Option<Circumstances>>);

impl Drop for Thaw<'_> {
    fn drop(&mut self) {
        self.0.send_replace(None);
    }
}
