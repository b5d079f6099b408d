//! Watches a host for idleness: freezes it, thaws it, and says when it should be given up.
//!
//! The processes of a frozen host get no signal. They are all asleep, so stopping them would do nothing but keep their
//! timers from firing. Freezing only tells the caller that what the host has reserved can be lent to others.

use std::sync::Arc;
use std::time::Duration;

use ax_core::idle::{IdleState, Policy};
use ax_gateway::ActivityMeter;
use futures::future::OptionFuture;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::backend::{Sandbox, Waits};
use crate::usage::UseTracker;

/// How long a frozen host keeps its memory. Reclaiming it slows the next answer, so short pauses are exempt.
const KEEPS_MEMORY: Duration = Duration::from_secs(30);
/// How often a frozen host is checked for having woken by itself.
const WHILE_FROZEN: Duration = Duration::from_secs(1);

type OnFreeze<'a> = &'a (dyn Fn(Option<IdleState>) + Sync);

pub(crate) struct IdleWatcher<'a> {
    pub(crate) sandbox: &'a Arc<dyn Sandbox>,
    pub(crate) usage: &'a UseTracker,
    pub(crate) meter: Option<&'a ActivityMeter>,
    pub(crate) reclaims_memory: bool,
    pub(crate) on_freeze: OnFreeze<'a>,
}

/// The host is frozen until this is dropped.
struct Freeze<'a> {
    on_freeze: OnFreeze<'a>,
    _reclaiming: Option<AbortOnDropHandle<()>>,
}

impl Drop for Freeze<'_> {
    fn drop(&mut self) {
        (self.on_freeze)(None);
    }
}

impl IdleWatcher<'_> {
    pub(crate) async fn watch(&self, policy: &Policy) -> Option<Duration> {
        let (mut since, mut before) = (Instant::now(), self.sandbox.load().await.ok()?);
        let (mut now, mut freeze) = (IdleState::default(), None);
        loop {
            if freeze.is_none() {
                let _ = timeout(policy.period(now), self.usage.until(|usage| usage.is_waiting() != now.waiting)).await;
            } else if timeout(WHILE_FROZEN, self.until_used_after(since)).await.is_ok() {
                freeze = None;
            }
            let mut usage = self.usage.get();
            if usage.is_visited() {
                freeze = None;
                usage = self.usage.until(|usage| !usage.is_visited()).await;
            }
            let load = self.sandbox.load().await.ok()?;
            now = IdleState {
                waiting: usage.is_waiting(),
                unanswered: self.meter.is_some_and(|meter| meter.read().unanswered > 0),
                has_processes: load.processes > 0,
            };
            if usage.last > since || self.had_traffic(since) || !load.is_quiet_since(&before, since.elapsed()) {
                (since, before, freeze) = (Instant::now(), load, None);
                continue;
            }
            let is_due = |after: &Duration| since.elapsed() >= *after;
            if let Some(after) = policy.suspend_after(now).filter(is_due)
                && !self.has_work_ahead(policy).await?
                // The sandbox may have woken during the check above.
                && self.sandbox.load().await.ok()?.is_quiet_since(&before, since.elapsed())
                && !self.had_traffic(since)
                && self.usage.close_if_unused_since(since)
            {
                return Some(after);
            }
            if freeze.is_none() && policy.freeze_after(now).as_ref().is_some_and(is_due) {
                freeze = Some(self.freeze(now));
            }
        }
    }

    async fn has_work_ahead(&self, policy: &Policy) -> Option<bool> {
        let Waits { ports, has_timer } = self.sandbox.waits().await.ok()?;
        Some(policy.has_work_ahead(has_timer, &ports))
    }

    fn had_traffic(&self, since: Instant) -> bool {
        self.meter.is_some_and(|meter| meter.read().last_traffic > since.into_std())
    }

    async fn until_used_after(&self, since: Instant) {
        tokio::select! {
            _ = self.usage.until(|usage| usage.last > since) => {}
            Some(()) = OptionFuture::from(self.meter.map(|meter| meter.traffic_after(since.into_std()))) => {}
        }
    }

    fn freeze(&self, now: IdleState) -> Freeze<'_> {
        let sandbox = self.sandbox.clone();
        let reclaim = async move {
            sleep(KEEPS_MEMORY).await;
            sandbox.reclaim_memory().await;
        };
        (self.on_freeze)(Some(now));
        let _reclaiming = self.reclaims_memory.then(|| AbortOnDropHandle::new(tokio::spawn(reclaim)));
        Freeze { on_freeze: self.on_freeze, _reclaiming }
    }
}
