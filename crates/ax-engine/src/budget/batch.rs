//! Carries an attempt's reports to its batch, on whichever server that is. [`ax_core::batch::Accounts`] has the rules.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ax_core::batch::Draw;
use ax_core::budget::{Admission, Spend};
use ax_core::event::Stamp;
use ax_core::id::RunId;
use tokio::time::{sleep, timeout};

use super::{Budgets, Reservation, Reserved, chain, stop_from};
use crate::error::{Error, Result, unless_deleted};
use crate::placement::{Answer, Question};
use crate::run::{Run, Runs};

/// How often a batch is asked again while it has no room, or while its server does not answer.
const PAUSE: Duration = Duration::from_millis(200);

impl Budgets {
    /// Waits until the batch of `attempt` admits a call that the budgets below it have admitted.
    pub(super) async fn reserve_in_batch(
        self: &Arc<Self>,
        mut reservation: Reservation,
        attempt: Arc<Run>,
        batch: RunId,
    ) -> Result<Reserved> {
        // A batch with no limits learns what an attempt has spent when that ends.
        let record = attempt.runs.store.get(batch).await?;
        if record.is_none_or(|batch| !batch.summary.spec.profile.budget.limits_calls()) {
            return Ok(Reserved::Granted(reservation));
        }
        reservation.reports = Some((attempt.clone(), batch));
        let mut released = self.released.subscribe();
        loop {
            released.mark_unchanged();
            match self.report(&attempt, batch, Some(reservation.number)).await? {
                Admission::Go => return Ok(Reserved::Granted(reservation)),
                Admission::Unpriced => return Ok(Reserved::Unpriced),
                Admission::Exhausted(message) => {
                    let logs = chain::lock(&reservation.caller).await?;
                    let fork = logs.iter().rposition(|(_, log)| log.summary.status.shares_budget_with.is_some());
                    return stop_from(&attempt.runs, logs, fork.unwrap_or(0), message).await.map(Reserved::Exhausted);
                }
                Admission::Wait => drop(timeout(PAUSE, released.changed()).await),
            }
        }
    }

    /// Tells the batch of `attempt`, in the background, that a call has ended.
    pub(super) fn report_later(self: &Arc<Self>, attempt: Arc<Run>, batch: RunId) {
        let budgets = self.clone();
        // If the runtime has shut down, the attempt's next report or its end tells the batch.
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        runtime.spawn(async move {
            if let Err(error) = unless_deleted(budgets.report(&attempt, batch, None).await) {
                tracing::warn!("cannot tell the batch of {} what it has spent: {error}", attempt.name);
            }
        });
    }

    /// Reports until the batch answers. `wanted` is the number of a call that wants to start.
    async fn report(&self, attempt: &Arc<Run>, batch: RunId, wanted: Option<u64>) -> Result<Admission> {
        let (runs, _one_at_a_time) = (&attempt.runs, attempt.reporting.lock().await);
        loop {
            // The calls are read before the log, so one that ends in between is counted twice and never missed.
            let (reserved, worst) = {
                let calls = self.calls.lock();
                let admitted = calls.values().filter(|call| call.is_in_batch && call.budgets.contains(&attempt.id));
                (Spend::sum(admitted.map(|call| call.worst)), wanted.and_then(|number| Some(calls.get(&number)?.worst)))
            };
            let record = attempt.lock().await?.record();
            let stamp = Stamp(record.epoch.0, self.count.fetch_add(1, Ordering::Relaxed));
            let draw = Draw { run: attempt.id, stamp, spent: record.summary.status.spend(), reserved, wanted: worst };
            let answer = match self.answer_draw(runs, batch, &draw).await {
                Err(Error::Held(holder)) => match runs.placement.ask(holder, &Question::Draw { batch, draw }).await {
                    Ok(Answer::Drawn(admission)) => Ok(admission),
                    other => other.and(Err(Error::Internal("another server did not understand a report".into()))),
                },
                answer => answer,
            };
            match answer {
                Err(error) if error.is_transient() => {
                    runs.node.stopping.run_until_cancelled(sleep(PAUSE)).await.ok_or(Error::Stopping)?;
                }
                Ok(Admission::Go) => {
                    wanted.inspect(|number| {
                        _ = self.calls.lock().entry(*number).and_modify(|call| call.is_in_batch = true)
                    });
                    return Ok(Admission::Go);
                }
                answer => return answer,
            }
        }
    }

    /// Logs a report in its batch, and answers it. If the budget is used up, the batch is told to stop.
    pub(crate) async fn answer_draw(&self, runs: &Arc<Runs>, batch: RunId, draw: &Draw) -> Result<Admission> {
        let gone = || Error::Deleted("the batch was deleted".into());
        let run = match runs.in_memory(batch) {
            Some(run) => run,
            None => runs.open(&runs.store.get(batch).await?.ok_or_else(gone)?),
        };
        let log = run.lock().await?;
        let accounts = &log.batch().ok_or_else(gone)?.accounts;
        let (mut admission, event) = accounts.draw(&log.summary, draw, self.reserved_on(batch));
        let mut events = Vec::from_iter(event);
        if let Admission::Exhausted(what) = &mut admission {
            *what = format!("{what}; raise it with `ax resume {} --budget KEY=VALUE`", chain::reference(&run));
            events.extend(log.out_of_budget(what));
        }
        log.append(events).await?;
        if draw.wanted.is_none() {
            self.released.send_replace(());
        }
        Ok(admission)
    }
}

/// Settles the accounts of those of a batch's attempts that have ended or were deleted.
pub(crate) async fn close_accounts(batch: &Arc<Run>) -> Result<()> {
    let open = batch.lock().await?.batch().map(|batch| batch.accounts.runs()).unwrap_or_default();
    for run in open {
        match batch.runs.store.get(run).await? {
            Some(attempt) if !attempt.summary.is_over() => {}
            attempt => {
                close_account(batch, run, attempt.map(|it| it.summary.status.spend()).unwrap_or_default()).await?
            }
        }
    }
    Ok(())
}

pub(crate) async fn close_account(batch: &Arc<Run>, attempt: RunId, spent: Spend) -> Result<()> {
    let close = |batch: &ax_core::batch::Batch| batch.accounts.close(attempt, spent);
    batch.decide(|state| Ok(Vec::from_iter(state.batch().and_then(close)))).await.map(drop)
}
