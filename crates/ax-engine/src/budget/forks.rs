//! Ties a fork to its source's budget, and keeps that budget in force when its holder is deleted.

use std::sync::Arc;

use ax_core::budget::{Balance, BudgetHolder};
use ax_core::event::Event;
use ax_core::id::{RunId, Seq};
use ax_core::spec::Budget;
use ax_store::Record;

use super::{Budgets, chain};
use crate::caller::Caller;
use crate::error::{Error, Result, unless_deleted};
use crate::run::{Change, Log, Run, Runs};

/// Where a new fork's budget comes from. The holder stays locked until the fork is made.
pub(crate) struct Funding {
    /// All the limits that the fork is under.
    pub limits: Budget,
    holder: Option<(Arc<Run>, Log)>,
}

impl Funding {
    /// Works out a fork's budget. If `own` limits calls, the fork gets its own budget, with the source's limits for the
    /// other keys. Otherwise it draws on the nearest run that has limits, from the source upwards.
    pub(crate) async fn of(runs: &Arc<Runs>, caller: Caller, source: &Record, own: &Budget) -> Result<Self> {
        let mut payers = chain::records(runs, source.summary.budget_above()).await?;
        payers.push(source.clone());
        let timeout = source.summary.spec.profile.budget.timeout.clone();
        let (shared, mut holder) = (Budget { timeout, ..limits_of(&payers) }, None);
        if own.limits_calls() {
            may_raise(caller, &payers)?;
        } else if shared.limits_calls() {
            let lender = fork_lender(runs, source).await?;
            holder = nearest_holder(chain::lock(&runs.open(lender.as_ref().unwrap_or(source))).await?);
        }
        Ok(Self { limits: shared.changed(own), holder })
    }

    /// The budget in the fork's spec.
    pub(crate) fn own(&self) -> Budget {
        match self.holder {
            Some(_) => Budget { timeout: self.limits.timeout.clone(), ..Budget::default() },
            None => self.limits.clone(),
        }
    }

    /// The changes that make the fork, whose `events` begin with `Forked`.
    pub(crate) fn fork(self, fork: &Arc<Run>, source: Record, seq: Seq, mut events: Vec<Event>) -> Vec<Change> {
        let lent = self.holder.map(|(holder, log)| {
            events.insert(1, shared_with(Some(&holder)));
            Change::Append(log, vec![Event::BudgetLent { run: fork.id }])
        });
        [Change::Fork(fork.clone(), source, seq, events)].into_iter().chain(lent).collect()
    }
}

/// Returns the batch whose budget a fork of `source` would share, if it is one that another server than the source's may
/// hold. The fork has to be made where that batch is.
pub async fn fork_lender(runs: &Runs, source: &Record) -> Result<Option<Record>> {
    let mut payers = chain::records(runs, source.summary.budget_above()).await?;
    payers.push(source.clone());
    let nearest = payers.iter().rposition(|payer| payer.summary.spec.profile.budget.limits_calls());
    let is_batch = |index: &usize| payers.get(index + 1).is_some_and(|below| below.summary.reports_to().is_some());
    Ok(nearest.filter(is_batch).map(|index| payers[index].clone()))
}

fn nearest_holder(logs: Vec<(Arc<Run>, Log)>) -> Option<(Arc<Run>, Log)> {
    logs.into_iter().rfind(|(_, log)| log.summary.spec.profile.budget.limits_calls())
}

fn shared_with(holder: Option<&Arc<Run>>) -> Event {
    Event::BudgetShared { holder: holder.map(|run| BudgetHolder { name: chain::reference(run), uid: run.id }) }
}

/// For each key, the limit of the last of `payers` that sets one.
fn limits_of(payers: &[Record]) -> Budget {
    let budgets = payers.iter().map(|payer| &payer.summary.spec.profile.budget);
    budgets.fold(Budget::default(), Budget::changed).without_timeout()
}

fn may_raise(caller: Caller, payers: &[Record]) -> Result<()> {
    payers.iter().filter(|payer| payer.summary.spec.profile.budget.limits_calls()).try_for_each(|payer| {
        caller.may_touch(payer).map_err(|why| {
            Error::Denied(format!("a fork gets its own budget only from who may raise that of {}: {why}", payer.name))
        })
    })
}

/// If `change` takes a fork off a shared budget, checks that the caller may raise that budget, and returns its limits.
pub(crate) async fn check_may_leave(runs: &Runs, caller: Caller, fork: &Record, change: &Budget) -> Result<Budget> {
    if !fork.summary.leaves_shared_budget(change) {
        return Ok(Budget::default());
    }
    let mut payers = chain::records(runs, fork.summary.budget_above()).await?;
    payers.push(fork.clone());
    may_raise(caller, &payers).map(|()| limits_of(&payers))
}

/// The event that gives a copy of `run` what is left of the budgets that `run` draws on, if it draws on any.
pub(crate) async fn for_export(runs: &Runs, run: &Record) -> Result<Option<Event>> {
    let above = chain::records(runs, run.summary.budget_above()).await?;
    let balances = Vec::from_iter(above.iter().chain([run]).map(|payer| payer.summary.balance()));
    let left = || Event::BudgetInherited(Balance::tightest(&balances, run.summary.status.spend()).into());
    Ok(limits_of(&above).limits_calls().then(left))
}

/// Returns those of `forks` that exist and draw on `holder`, oldest first.
pub(super) async fn still_on(runs: &Runs, holder: RunId, mut forks: Vec<RunId>) -> Result<Vec<Record>> {
    forks.sort();
    let mut found = Vec::new();
    for fork in forks {
        found.extend(runs.store.get(fork).await?.filter(|fork| fork.summary.budget_above() == Some(holder)));
    }
    Ok(found)
}

impl Budgets {
    /// Removes a run. In the same commit its oldest fork takes over its limits and what is spent of them, and the other
    /// forks draw on that one.
    pub async fn delete(&self, run: &Arc<Run>) -> Result<()> {
        let (runs, log) = (&run.runs, run.lock().await?);
        if log.budget_forks.is_empty() {
            return runs.commit(vec![Change::Delete(log)]).await.map(drop);
        }
        drop(log);
        let mut above = chain::lock(run).await?;
        let (_, log) = above.pop().ok_or_else(|| Error::deleted(&run.name))?;
        let mut forks = Vec::new();
        for record in still_on(runs, run.id, log.budget_forks.clone()).await? {
            let fork = runs.open(&record);
            let own = unless_deleted(fork.lock().await)?.filter(|own| own.summary.budget_above() == Some(run.id));
            forks.extend(own.map(|own| (fork, own)));
        }
        let (mut forks, mut changes) = (forks.into_iter(), Vec::new());
        if let Some((heir, own)) = forks.next() {
            let inherited =
                Balance::tightest(&[log.summary.balance(), own.summary.balance()], own.summary.status.spend());
            let next = nearest_holder(above);
            let mut events =
                vec![Event::BudgetInherited(inherited.into()), shared_with(next.as_ref().map(|next| &next.0))];
            changes.extend(next.map(|(_, next)| Change::Append(next, vec![Event::BudgetLent { run: heir.id }])));
            for (fork, theirs) in forks {
                events.push(Event::BudgetLent { run: fork.id });
                changes.push(Change::Append(theirs, vec![shared_with(Some(&heir))]));
            }
            changes.push(Change::Append(own, events));
            self.pass_on(run.id, heir.id);
        }
        changes.push(Change::Delete(log));
        runs.commit(changes).await.map(drop)
    }
}
