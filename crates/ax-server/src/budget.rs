//! Charges model calls to every budget that they draw on. What was spent is in the logs; only the reservations of the
//! calls under way are in memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ax_core::budget::{Account, Admission, Spend, unpriced};
use ax_core::event::{Agent, Event, Reason};
use ax_core::id::{RunId, Seq};
use ax_core::spec::Budget;
use ax_core::state::State;
use ax_store::{Filter, Record};
use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::error::{Error, Result};
use crate::requests::open;
use crate::run::{Change, Log, Run, commit};
use crate::server::Server;

#[derive(Default)]
pub(crate) struct Reservations {
    /// By the run whose budget they are on, and then by their number.
    held: Mutex<HashMap<RunId, HashMap<u64, Spend>>>,
    count: AtomicU64,
    released: watch::Sender<()>,
}

impl Reservations {
    fn on(&self, run: RunId) -> Option<Spend> {
        let mut sum = Spend::default();
        self.held.lock().get(&run)?.values().for_each(|spend| sum += *spend);
        Some(sum)
    }

    fn set(&self, tab: &Tab, spend: Option<Spend>) {
        let mut held = self.held.lock();
        for run in &tab.runs {
            let calls = held.entry(run.id).or_default();
            match spend {
                Some(spend) => calls.insert(tab.number, spend),
                None => calls.remove(&tab.number),
            };
            if calls.is_empty() {
                held.remove(&run.id);
            }
        }
        self.released.send_replace(());
    }
}

/// One call's claim on its budgets, which dropping gives up.
pub(crate) struct Tab {
    /// The runs that the caller draws on, from the top, and then the caller. That is the order in which they lock.
    runs: Vec<Arc<Run>>,
    caller: Arc<Run>,
    number: u64,
    worst: Spend,
}

impl Drop for Tab {
    fn drop(&mut self) {
        self.caller.server.reservations.set(self, None);
    }
}

pub(crate) enum Denial {
    /// The run has been told to stop, for this reason.
    Exhausted(String),
    Unpriced,
}

async fn chain(run: &Arc<Run>) -> Result<Vec<Arc<Run>>> {
    let (mut runs, mut next) = (vec![run.clone()], run.lock().await?.summary.draws_on);
    while let Some(id) = next
        && let Some(record) = run.server.store.get(id).await?
    {
        next = record.summary.draws_on;
        runs.insert(0, open(run.server, &record));
    }
    Ok(runs)
}

/// The last is the caller's. A run above it that has been deleted is left out.
async fn lock_all(runs: &[Arc<Run>]) -> Result<Vec<(&Arc<Run>, Log)>> {
    let mut logs = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        match run.lock().await {
            Err(Error::NotFound(_)) if index + 1 < runs.len() => {}
            log => logs.push((run, log?)),
        }
    }
    Ok(logs)
}

/// Waits until a call that costs at most `worst` may start. Where a budget is used up, the runs from its holder down
/// to `run` are stopped. The caller holds no log.
pub(crate) async fn reserve(run: &Arc<Run>, worst: Spend) -> Result<Result<Tab, Denial>> {
    let (runs, reservations) = (chain(run).await?, &run.server.reservations);
    let mut released = reservations.released.subscribe();
    loop {
        released.mark_unchanged();
        let logs = lock_all(&runs).await?;
        let admit = |(run, log): &(&Arc<Run>, Log)| {
            let (budget, spent) = (&log.summary.spec.profile.budget, log.summary.status.spend());
            Account { budget, spent, reserved: reservations.on(run.id) }.admit(worst.cost_usd.is_some())
        };
        let obstacle = logs.iter().map(admit).enumerate().find(|(_, admission)| *admission != Admission::Go);
        match obstacle {
            None => {
                let number = reservations.count.fetch_add(1, Ordering::Relaxed);
                let tab = Tab { runs: runs.clone(), caller: run.clone(), number, worst };
                reservations.set(&tab, Some(worst));
                return Ok(Ok(tab));
            }
            Some((_, Admission::Unpriced)) => return Ok(Err(Denial::Unpriced)),
            Some((holder, Admission::Exhausted(what))) => {
                let name = &logs[holder].0.name;
                let kind = name.kind.to_string().to_lowercase();
                let message = format!("{what}; raise it with `ax resume {kind}/{} --budget KEY=VALUE`", name.name);
                let stops = logs.into_iter().skip(holder).map(|(_, log)| (log.out_of_budget(&message), log));
                let changes: Vec<_> =
                    stops.filter_map(|(event, log)| Some(Change::Append(log, vec![event?]))).collect();
                if !changes.is_empty() {
                    commit(run.server, changes).await?;
                }
                return Ok(Err(Denial::Exhausted(message)));
            }
            Some(_) => drop(logs),
        }
        // The sender is part of the server, so it is never gone.
        let _ = released.changed().await;
    }
}

impl Tab {
    /// Logs the call's intent or its result, if `event` makes one, in one commit with what it adds to other budgets.
    pub(crate) async fn log(&self, event: impl FnOnce(&State) -> Option<Event>) -> Result<Option<Seq>> {
        let mut logs = lock_all(&self.runs).await?;
        let Some((event, own)) = logs.pop().and_then(|(_, own)| Some((event(&own)?, own))) else { return Ok(None) };
        let spend = Spend::of(&event).filter(|spend| *spend != Spend::default());
        let charge = |log| Some(Change::Append(log, vec![Event::Charged { run: self.caller.id, spend: spend? }]));
        let mut changes = vec![Change::Append(own, vec![event])];
        changes.extend(logs.into_iter().filter_map(|(_, log)| charge(log)));
        let records = commit(self.caller.server, changes).await?;
        // The call itself is in the logs now.
        self.caller.server.reservations.set(self, Some(Spend { model_calls: 0, ..self.worst }));
        Ok(records.first().map(|record| record.last_seq))
    }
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

/// Changes the limits that `change` sets, and lets the run go on, with its children that waited for a budget.
pub(crate) async fn resume(run: &Arc<Run>, change: &Budget) -> Result<Record> {
    let record = run.decide(|state| state.resume_with(change)).await?;
    resume_children(run.server, run.id).await.map(|()| record)
}

pub(crate) async fn resume_children(server: &'static Server, top: RunId) -> Result<()> {
    let mut parents = vec![top];
    while let Some(parent) = parents.pop() {
        let mut children = server.records(Filter::ChildrenOf(parent));
        while let Some(child) = children.try_next().await? {
            if child.summary.status.reason == Some(Reason::BudgetExceeded) {
                open(server, &child).decide(|state| Ok(state.resume_for_shared_budget())).await?;
            }
            parents.extend((!child.summary.status.phase.is_ended()).then_some(child.id));
        }
    }
    Ok(())
}
