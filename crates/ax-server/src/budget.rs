//! Charges model calls to every budget that they draw on. What was spent is in the logs; only the reservations of the
//! calls under way are in memory.

mod chain;
mod forks;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ax_core::budget::{Account, Admission, Spend, unpriced};
use ax_core::event::{Agent, Event, Reason};
use ax_core::id::{RunId, Seq};
use ax_core::spec::Budget;
use ax_core::state::State;
use ax_store::{Filter, Record};
pub(crate) use forks::{Funding, check_may_leave, delete, for_export};
use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::requests::open;
use crate::run::{Change, Log, Run, commit, now};
use crate::server::Server;

#[derive(Default)]
pub(crate) struct Reservations {
    /// The calls under way, by their number.
    calls: Mutex<HashMap<u64, Reserved>>,
    count: AtomicU64,
    released: watch::Sender<()>,
}

struct Reserved {
    caller: RunId,
    /// The runs whose budgets it is on, the caller among them.
    budgets: Vec<RunId>,
    worst: Spend,
}

impl Reservations {
    fn on(&self, run: RunId) -> Option<Spend> {
        let add = |mut sum: Spend, worst| {
            sum += worst;
            sum
        };
        self.calls.lock().values().filter(|call| call.budgets.contains(&run)).map(|call| call.worst).reduce(add)
    }

    /// Puts the calls that are on the budget of `holder` on that of `heir` too.
    fn pass_on(&self, holder: RunId, heir: RunId) {
        for call in self.calls.lock().values_mut().filter(|call| call.budgets.contains(&holder)) {
            call.budgets.push(heir);
        }
    }
}

/// One call's claim on its budgets, which dropping gives up.
pub(crate) struct Reservation {
    caller: Arc<Run>,
    number: u64,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let reservations = &self.caller.server.reservations;
        reservations.calls.lock().remove(&self.number);
        reservations.released.send_replace(());
    }
}

pub(crate) enum Denial {
    /// The run has been told to stop, for this reason.
    Exhausted(String),
    Unpriced,
}

/// Waits until a call that costs at most `worst` may start. Where a budget is used up, `run` is stopped, with the runs
/// above it that wait for it. The caller holds no log.
pub(crate) async fn reserve(run: &Arc<Run>, worst: Spend) -> Result<Result<Reservation, Denial>> {
    let reservations = &run.server.reservations;
    let mut released = reservations.released.subscribe();
    loop {
        released.mark_unchanged();
        let logs = chain::lock(run).await?;
        let admit = |(run, log): &(Arc<Run>, Log)| {
            let (budget, spent) = (&log.summary.spec.profile.budget, log.summary.status.spend());
            let reserved = if budget.limits_calls() { reservations.on(run.id) } else { None };
            Account { budget, spent, reserved }.admit(worst.cost_usd.is_some())
        };
        let obstacle = logs.iter().map(admit).enumerate().find(|(_, admission)| *admission != Admission::Go);
        match obstacle {
            None => {
                let number = reservations.count.fetch_add(1, Ordering::Relaxed);
                let budgets = logs.iter().map(|(run, _)| run.id).collect();
                reservations.calls.lock().insert(number, Reserved { caller: run.id, budgets, worst });
                return Ok(Ok(Reservation { caller: run.clone(), number }));
            }
            Some((_, Admission::Unpriced)) => return Ok(Err(Denial::Unpriced)),
            Some((holder, Admission::Exhausted(what))) => {
                return stop(run.server, logs, holder, &what).await.map(|message| Err(Denial::Exhausted(message)));
            }
            Some(_) => drop(logs),
        }
        // The sender is part of the server, so it is never gone.
        let _ = released.changed().await;
    }
}

/// Stops the runs from `holder` down, and returns why. A source does not wait for its fork, so it is left to go on.
async fn stop(server: &'static Server, logs: Vec<(Arc<Run>, Log)>, holder: usize, what: &str) -> Result<String> {
    let resume = |index: usize| format!("`ax resume {} --budget KEY=VALUE`", chain::reference(&logs[index].0));
    let fork = logs.iter().rposition(|(_, log)| log.summary.status.shares_budget_with.is_some());
    let fork = fork.filter(|fork| *fork > holder);
    let own = fork.map(|fork| format!(", or give the fork its own with {}", resume(fork))).unwrap_or_default();
    let message = format!("{what}; raise it with {}{own}", resume(holder));
    let stops = logs.into_iter().skip(fork.unwrap_or(holder)).map(|(_, log)| (log.out_of_budget(&message), log));
    let changes: Vec<_> = stops.filter_map(|(event, log)| Some(Change::Append(log, vec![event?]))).collect();
    if !changes.is_empty() {
        commit(server, changes).await?;
    }
    Ok(message)
}

impl Reservation {
    /// Logs the call's intent or its result, if `event` makes one.
    pub(crate) async fn log(&self, event: impl FnOnce(&State) -> Option<Event>) -> Result<Option<Seq>> {
        let (seq, reservations) = (charge(&self.caller, event).await?, &self.caller.server.reservations);
        // The call itself is in the logs now.
        reservations.calls.lock().entry(self.number).and_modify(|call| call.worst.model_calls = 0);
        reservations.released.send_replace(());
        Ok(seq)
    }
}

/// Logs what `event` makes of the run's state, in one commit with what it adds to other budgets.
async fn charge(run: &Arc<Run>, event: impl FnOnce(&State) -> Option<Event>) -> Result<Option<Seq>> {
    let mut logs = chain::lock(run).await?;
    let Some((event, own)) = logs.pop().and_then(|(_, own)| Some((event(&own)?, own))) else { return Ok(None) };
    let spend = Spend::of(&event).filter(|spend| *spend != Spend::default());
    let charge = |log| Some(Change::Append(log, vec![Event::Charged { run: run.id, spend: spend? }]));
    let mut changes = vec![Change::Append(own, vec![event])];
    changes.extend(logs.into_iter().filter_map(|(_, log)| charge(log)));
    Ok(commit(run.server, changes).await?.first().map(|record| record.last_seq))
}

/// Whether the log has calls that nothing is making any more, as after a crash.
pub(crate) fn has_lost_calls(run: &Run, state: &State) -> bool {
    state.has_open_calls() && run.server.reservations.calls.lock().values().all(|call| call.caller != run.id)
}

/// Charges one of those calls an estimate. The caller holds no log.
pub(crate) async fn charge_lost_call(run: &Arc<Run>) -> Result<()> {
    let config = run.server.config();
    charge(run, |state| state.lost_call(&config.models, now()).filter(|_| has_lost_calls(run, state))).await.map(drop)
}

/// Refuses a budget of cost for an agent whose model has no prices.
pub(crate) fn check_priced(budget: &Budget, agent: &Agent) -> Result<()> {
    match agent.settings() {
        Some(settings) if budget.cost_usd.is_some() && settings.prices().is_none() => {
            Err(Error::Invalid(unpriced(&settings.model)))
        }
        _ => Ok(()),
    }
}

/// Changes the limits that `change` sets, and lets the run go on, with those that waited for its budget.
pub(crate) async fn resume(run: &Arc<Run>, caller: Caller, change: &Budget) -> Result<Record> {
    let before = run.lock().await?.record();
    let change = check_may_leave(run.server, caller, &before, change).await?.changed(change);
    let record = run.decide(|state| state.resume_with(&change)).await?;
    resume_dependents(run.server, &record).await.map(|()| record)
}

/// Resumes the children, cases and forks below `top` that a shared budget had stopped.
pub(crate) async fn resume_dependents(server: &'static Server, top: &Record) -> Result<()> {
    let mut holders = vec![top.clone()];
    while let Some(holder) = holders.pop() {
        let mut below: Vec<Record> = server.records(Filter::ChildrenOf(holder.id)).try_collect().await?;
        if holder.summary.status.forks_on_budget > 0 {
            let ids = open(server, &holder).lock().await?.budget_forks.clone();
            below.extend(forks::still_on(server, holder.id, ids).await?);
        }
        for dependent in below {
            let status = &dependent.summary.status;
            if status.reason == Some(Reason::BudgetExceeded) {
                open(server, &dependent).decide(|state| Ok(state.resume_for_shared_budget())).await?;
            }
            if !status.phase.is_ended() || status.children > 0 || status.forks_on_budget > 0 {
                holders.push(dependent);
            }
        }
    }
    Ok(())
}
