//! Holds each atespace to its quota. What is in use is read from the store, so it covers all servers that share that.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use ax_config::Quota;
use ax_core::event::Event;
use ax_core::id::{Atespace, RunId};
use ax_core::quantity::Quantity;
use ax_core::resource::{Kind, Name};
use ax_core::summary::{Need, Phase, Summary};
use ax_store::{Filter, Record};
use futures::TryStreamExt;
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::error::{Error, Result};
use crate::scheduler::Amount;
use crate::server::Server;

pub(crate) fn of(server: &Server, atespace: &Atespace) -> Quota {
    server.gatekeeper.policy().quotas.of(atespace).clone()
}

fn exceeded(atespace: &Atespace, key: &str, limit: impl std::fmt::Display, way_out: &str) -> Error {
    Error::Exhausted(format!("the quota of atespace \"{atespace}\" has {key}: {limit}; {way_out}, or ask the operator"))
}

/// Says why a Task could not start even if nothing else ran in its atespace.
pub(crate) fn never_fits(quota: &Quota, task: &Summary) -> Option<String> {
    let reserved = task.resources().reserved();
    let against = |key: &str, wanted: Option<Quantity>, limit: &Option<Quantity>| match (wanted, limit.as_ref()?) {
        // ax itself writes the steps that prepare a Workspace.
        (None, _) if task.step.is_some() => None,
        (None, limit) => Some(format!("its atespace has a quota of {key} {limit}, so it must state its own (--{key})")),
        (Some(wanted), limit) => (wanted.millis() > limit.millis())
            .then(|| format!("it asks for {key} {wanted}, and the quota of its atespace is {limit}")),
    };
    against("cpu", reserved.cpu, &quota.cpu).or_else(|| against("memory", reserved.memory, &quota.memory))
}

/// The Tasks of an atespace that hold room, and how much.
pub(crate) struct Running {
    pub(crate) quota: Quota,
    tasks: HashMap<RunId, Amount>,
}

impl Running {
    /// `admitted` have room on this server, though their logs may not say so yet.
    pub(crate) async fn count(
        server: &'static Server,
        atespace: &Atespace,
        admitted: impl FnOnce() -> HashMap<RunId, Amount>,
    ) -> Result<Option<Self>> {
        let quota = of(server, atespace);
        if !quota.limits_tasks() {
            return Ok(None);
        }
        let mut running = Self { quota, tasks: admitted() };
        running.add_started(server, atespace).await.map(|()| Some(running))
    }

    pub(crate) async fn add_started(&mut self, server: &'static Server, atespace: &Atespace) -> Result<()> {
        let mut driven = at_work(server, atespace);
        while let Some(Record { id, summary, .. }) = driven.try_next().await? {
            // A batch holds no room, as each of its cases asks for its own.
            if summary.kind == Kind::Task && summary.status.phase == Phase::Running && summary.parallel.is_none() {
                self.tasks.entry(id).or_insert_with(|| summary.resources().into());
            }
        }
        Ok(())
    }

    pub(crate) fn has_room(&self, wanted: Amount) -> bool {
        let total =
            |part: fn(&Amount) -> u64| self.tasks.values().chain([&wanted]).map(part).fold(0, u64::saturating_add);
        self.quota.running_tasks.is_none_or(|most| self.tasks.len() < most as usize)
            && self.quota.cpu.as_ref().is_none_or(|most| total(|amount| amount.cpu_millis) <= most.millis())
            && self.quota.memory.as_ref().is_none_or(|most| total(|amount| amount.memory_bytes) <= most.whole())
    }

    pub(crate) fn add(&mut self, task: RunId, amount: Amount) {
        self.tasks.insert(task, amount);
    }
}

fn at_work(
    server: &'static Server,
    atespace: &Atespace,
) -> impl futures::Stream<Item = Result<Record>> + Unpin + use<> {
    server.records(Filter::Needing(Need::Driver, Some(atespace.clone())))
}

/// How many more bytes of files an atespace may store.
pub(crate) struct Storage(Option<(u64, Error)>);

impl Storage {
    pub(crate) async fn left(server: &Server, atespace: &Atespace) -> Result<Self> {
        let Some(limit) = of(server, atespace).storage else { return Ok(Self(None)) };
        let stored = server.files.stored_bytes(std::slice::from_ref(atespace)).await?;
        let error = exceeded(atespace, "storage", &limit, "delete runs and run `ax gc`");
        Ok(Self(Some((limit.whole().saturating_sub(stored), error))))
    }

    pub(crate) fn take(&mut self, bytes: usize) -> Result<()> {
        if let Some((left, error)) = &mut self.0 {
            *left = left.checked_sub(bytes as u64).ok_or_else(|| error.clone())?;
        }
        Ok(())
    }
}

/// The runs and turns that one commit would add.
#[derive(Default)]
pub(crate) struct Growth(BTreeMap<Atespace, Added>);

#[derive(Default)]
struct Added {
    runs: Vec<Name>,
    turns: usize,
}

/// Commits that add to an atespace with a quota take turns, so that each is counted before the next is checked.
#[derive(Default)]
pub(crate) struct Locks(parking_lot::Mutex<HashMap<Atespace, Weak<Mutex<()>>>>);

impl Locks {
    fn of(&self, atespace: &Atespace) -> Arc<Mutex<()>> {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(atespace).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(atespace.clone(), Arc::downgrade(&lock));
        lock
    }
}

/// Sub-agents and the steps of a preparation are part of work that was already let in.
fn is_part_of_another(run: &Summary) -> bool {
    run.step.is_some() || (run.parent.is_some() && run.kind == Kind::Conversation)
}

impl Growth {
    /// `run` is as `events` leave it.
    pub(crate) fn note<'a>(&mut self, run: &Record, is_new: bool, mut events: impl Iterator<Item = &'a Event>) {
        let opens_turn = run.summary.need == Need::Driver && events.any(|event| matches!(event, Event::TurnStarted(_)));
        if (is_new || opens_turn) && !is_part_of_another(&run.summary) {
            let added = self.0.entry(run.name.atespace.clone()).or_default();
            added.runs.extend(is_new.then(|| run.name.clone()));
            added.turns += usize::from(opens_turn);
        }
    }

    /// What it returns is to be held until the commit has ended.
    pub(crate) async fn admit(self, server: &'static Server) -> Result<Vec<OwnedMutexGuard<()>>> {
        let mut held = Vec::new();
        for (atespace, added) in self.0 {
            let quota = of(server, &atespace);
            if quota.runs.is_none() && quota.open_turns.is_none() && quota.storage.is_none() {
                continue;
            }
            held.push(server.quota_locks.of(&atespace).lock_owned().await);
            if let Err(error) = added.check(server, &atespace, &quota).await {
                // The retry of a request that has succeeded must meet its run, and not the quota which that filled.
                match &added.runs[..] {
                    [only] if server.store.find(only).await?.is_some() => {}
                    _ => return Err(error),
                }
            }
        }
        Ok(held)
    }
}

impl Added {
    async fn check(&self, server: &'static Server, atespace: &Atespace, quota: &Quota) -> Result<()> {
        if let Some(most) = quota.runs.filter(|_| !self.runs.is_empty())
            && server.store.count(atespace).await? + self.runs.len() as u64 > most.into()
        {
            return Err(exceeded(atespace, "runs", most, "delete some"));
        }
        if let Some(most) = quota.open_turns.filter(|_| self.turns > 0) {
            let (mut open, mut driven) = (self.turns, at_work(server, atespace));
            while let Some(Record { summary, .. }) = driven.try_next().await? {
                open += usize::from(summary.kind == Kind::Conversation && !is_part_of_another(&summary));
            }
            if open > most as usize {
                return Err(exceeded(atespace, "open_turns", most, "wait for one to end"));
            }
        }
        Storage::left(server, atespace).await?.take(1)
    }
}
