//! Charges model calls to every budget that they draw on. What was spent is in the logs; only the reservations of the
//! calls under way are in memory.

mod batch;
mod chain;
mod forks;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ax_core::budget::{Account, Admission, Spend, unpriced};
use ax_core::event::{Agent, Event, Reason};
use ax_core::id::{RunId, Seq};
use ax_core::spec::Budget;
use ax_core::state::State;
use ax_store::{Filter, Record};
pub(crate) use batch::{close_account, close_accounts};
pub(crate) use chain::attempt_of;
pub use forks::fork_lender;
pub(crate) use forks::{Funding, check_may_leave, for_export};
use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::caller::Caller;
use crate::clock::now;
use crate::error::{Error, Result};
use crate::run::{Change, Log, Run, Runs};
use crate::settings::Settings;

/// How often a call that waits looks again. A batch's attempts end on other servers too, and wake no call here.
const RECHECK: Duration = Duration::from_secs(1);

pub struct Budgets {
    settings: Arc<Settings>,
    /// The calls under way, by their number.
    calls: Mutex<HashMap<u64, OpenCall>>,
    count: AtomicU64,
    released: watch::Sender<()>,
}

struct OpenCall {
    caller: RunId,
    /// The runs whose budgets the call draws on, including the caller.
    budgets: Vec<RunId>,
    worst: Spend,
    /// Whether the batch above those runs has reserved it.
    is_in_batch: bool,
}

impl Budgets {
    pub(crate) fn new(settings: Arc<Settings>) -> Self {
        let (calls, count, released) = Default::default();
        Self { settings, calls, count, released }
    }

    /// Whether a call of `run` is under way. If none is, a call that its log shows as open was cut off by a crash.
    pub(crate) fn is_calling(&self, run: &Run) -> bool {
        self.calls.lock().values().any(|call| call.caller == run.id)
    }

    /// Returns the most that the open calls can still cost a run's budget, or None if there are no such calls.
    fn reserved_on(&self, run: RunId) -> Option<Spend> {
        Spend::sum(self.calls.lock().values().filter(|call| call.budgets.contains(&run)).map(|call| call.worst))
    }

    /// Makes the open calls that draw on the budget of `holder` draw on that of `heir` too.
    fn pass_on(&self, holder: RunId, heir: RunId) {
        for call in self.calls.lock().values_mut().filter(|call| call.budgets.contains(&holder)) {
            call.budgets.push(heir);
        }
    }
}

/// One call's reservation on its budgets. Dropping it releases the reservation.
pub(crate) struct Reservation {
    budgets: Arc<Budgets>,
    caller: Arc<Run>,
    number: u64,
    /// The attempt that reports the call, and its batch.
    reports: Option<(Arc<Run>, RunId)>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budgets.calls.lock().remove(&self.number);
        if let Some((attempt, batch)) = self.reports.take() {
            self.budgets.report_later(attempt, batch);
        }
        self.budgets.released.send_replace(());
    }
}

pub(crate) enum Reserved {
    Granted(Reservation),
    /// The run has been told to stop, for this reason.
    Exhausted(String),
    /// A budget limits cost, and the model has no prices.
    Unpriced,
}

impl Budgets {
    /// Waits until a call that costs at most `worst` may start. If a budget is used up, this stops `run` and the
    /// ancestors that wait for it. The caller must not hold any log's lock.
    pub(crate) async fn reserve(self: &Arc<Self>, run: &Arc<Run>, worst: Spend) -> Result<Reserved> {
        let mut released = self.released.subscribe();
        loop {
            released.mark_unchanged();
            let logs = chain::lock(run).await?;
            let admit = |(run, log): &(Arc<Run>, Log)| {
                let (budget, spent) = (&log.summary.spec.profile.budget, log.summary.status.budgeted_spend());
                let of_attempts = || log.batch()?.accounts.reserved(None);
                let all = || Spend::sum(self.reserved_on(run.id).into_iter().chain(of_attempts()));
                let reserved = if budget.limits_calls() { all() } else { None };
                Account { budget, spent, reserved }.admit(worst.cost_usd.is_some())
            };
            let obstacle = logs.iter().map(admit).enumerate().find(|(_, admission)| *admission != Admission::Go);
            match obstacle {
                None => {
                    let number = self.count.fetch_add(1, Ordering::Relaxed);
                    let budgets = logs.iter().map(|(run, _)| run.id).collect();
                    self.calls.lock().insert(number, OpenCall { caller: run.id, budgets, worst, is_in_batch: false });
                    let reservation = Reservation { budgets: self.clone(), caller: run.clone(), number, reports: None };
                    let top = logs.first().and_then(|(top, log)| Some((top.clone(), log.summary.reports_to()?)));
                    drop(logs);
                    return match top {
                        Some((attempt, batch)) => self.reserve_in_batch(reservation, attempt, batch).await,
                        None => Ok(Reserved::Granted(reservation)),
                    };
                }
                Some((_, Admission::Unpriced)) => return Ok(Reserved::Unpriced),
                Some((holder, Admission::Exhausted(what))) => {
                    return stop(&run.runs, logs, holder, &what).await.map(Reserved::Exhausted);
                }
                Some(_) => drop(logs),
            }
            let _ = tokio::time::timeout(RECHECK, released.changed()).await;
        }
    }

    /// Charges an estimate for one of the calls that a crash cut off. The caller must not hold any log's lock.
    pub(crate) async fn charge_lost_call(self: &Arc<Self>, run: &Arc<Run>) -> Result<()> {
        let config = self.settings.config();
        charge(run, |state| state.lost_call(&config.models, now()).filter(|_| !self.is_calling(run))).await?;
        // A batch with limits still has the call's reservation.
        if let Some(Record { id, name, summary, .. }) = attempt_of(run).await?
            && let Some(batch) = summary.reports_to()
        {
            self.report_later(run.runs.open_id(id, &name), batch);
        }
        Ok(())
    }
}

/// Stops the runs from `holder` down, and returns the reason. A fork's source does not wait for it, so it keeps
/// running.
async fn stop(runs: &Arc<Runs>, logs: Vec<(Arc<Run>, Log)>, holder: usize, what: &str) -> Result<String> {
    let resume = |index: usize| format!("`ax resume {} --budget KEY=VALUE`", chain::reference(&logs[index].0));
    let fork = logs.iter().rposition(|(_, log)| log.summary.status.shares_budget_with.is_some());
    let fork = fork.filter(|fork| *fork > holder);
    let own = fork.map(|fork| format!(", or give the fork its own with {}", resume(fork))).unwrap_or_default();
    let message = format!("{what}; raise it with {}{own}", resume(holder));
    stop_from(runs, logs, fork.unwrap_or(holder), message).await
}

async fn stop_from(runs: &Arc<Runs>, logs: Vec<(Arc<Run>, Log)>, first: usize, message: String) -> Result<String> {
    let stops = logs.into_iter().skip(first).map(|(_, log)| (log.out_of_budget(&message), log));
    let changes: Vec<_> = stops.filter_map(|(event, log)| Some(Change::Append(log, vec![event?]))).collect();
    if !changes.is_empty() {
        runs.commit(changes).await?;
    }
    Ok(message)
}

impl Reservation {
    /// Logs the call's intent or its result, if `event` makes one.
    pub(crate) async fn log(&self, event: impl FnOnce(&State) -> Option<Event>) -> Result<Option<Seq>> {
        let seq = charge(&self.caller, event).await?;
        // The logs now count this call, so the reservation must not count it again.
        self.budgets.calls.lock().entry(self.number).and_modify(|call| call.worst.model_calls = 0);
        self.budgets.released.send_replace(());
        Ok(seq)
    }
}

/// Logs the event that `event` returns, in one commit with the charges to the other budgets.
async fn charge(run: &Arc<Run>, event: impl FnOnce(&State) -> Option<Event>) -> Result<Option<Seq>> {
    let mut logs = chain::lock(run).await?;
    let Some((event, own)) = logs.pop().and_then(|(_, own)| Some((event(&own)?, own))) else { return Ok(None) };
    let spend = Spend::of(&event).filter(|spend| *spend != Spend::default());
    let charge = |log| Some(Change::Append(log, vec![Event::Charged { run: run.id, spend: spend? }]));
    let mut changes = vec![Change::Append(own, vec![event])];
    changes.extend(logs.into_iter().filter_map(|(_, log)| charge(log)));
    Ok(run.runs.commit(changes).await?.first().map(|record| record.last_seq))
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

/// Sets the limits in `change`, and resumes the run and the runs that waited for its budget.
pub async fn resume(run: &Arc<Run>, caller: Caller, change: &Budget) -> Result<Record> {
    let before = run.lock().await?.record();
    let change = check_may_leave(&run.runs, caller, &before, change).await?.changed(change);
    let record = run.decide(|state| state.resume_with(&change)).await?;
    resume_dependents(&run.runs, &record).await.map(|()| record)
}

/// Resumes the children and forks below `top` that a shared budget had stopped. A batch resumes its own attempts.
pub(crate) async fn resume_dependents(runs: &Arc<Runs>, top: &Record) -> Result<()> {
    let mut holders = vec![top.clone()];
    while let Some(holder) = holders.pop() {
        let mut below: Vec<Record> = match holder.summary.parallel {
            Some(_) => Vec::new(),
            None => runs.records(Filter::ChildrenOf(holder.id)).try_collect().await?,
        };
        if holder.summary.status.forks_on_budget > 0 {
            let ids = runs.open(&holder).lock().await?.budget_forks.clone();
            below.extend(forks::still_on(runs, holder.id, ids).await?);
        }
        for dependent in below {
            let status = &dependent.summary.status;
            if status.reason == Some(Reason::BudgetExceeded) {
                runs.open(&dependent).decide(|state| Ok(state.resume_for_shared_budget())).await?;
            }
            if !status.phase.is_ended() || status.children > 0 || status.forks_on_budget > 0 {
                holders.push(dependent);
            }
        }
    }
    Ok(())
}
