//! Enforces each atespace's quota. Usage is read from the store, so it covers all servers that share the store.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use ax_config::Quota;
use ax_core::event::ConversationEvent::TurnStarted;
use ax_core::event::Event;
use ax_core::id::{Atespace, RunId};
use ax_core::quantity::Quantity;
use ax_core::resource::{Kind, Name};
use ax_core::spec::Resources;
use ax_core::summary::{Need, Phase, Summary};
use ax_host::FileStore;
use ax_store::{Filter, Record, Store};
use futures::TryStreamExt;
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::capacity::{Amount, Key};
use crate::error::{Error, Result};
use crate::paging::records;
use crate::settings::Settings;

pub struct Quotas {
    settings: Arc<Settings>,
    store: Arc<dyn Store>,
    files: Arc<FileStore>,
    /// Serializes the commits that add to an atespace with a quota, so that each is counted before the next is checked.
    locks: parking_lot::Mutex<HashMap<Atespace, Weak<Mutex<()>>>>,
}

fn exceeded(atespace: &Atespace, key: &str, limit: impl std::fmt::Display, way_out: &str) -> Error {
    Error::Exhausted(format!("the quota of atespace \"{atespace}\" has {key}: {limit}; {way_out}, or ask the operator"))
}

/// Says why a Task could not start even if nothing else ran in its atespace.
pub(crate) fn never_fits(quota: &Quota, task: &Summary) -> Option<String> {
    let reserved = task.resources().reserved();
    // The stages of a preparation are exempt, because ax writes their specs.
    let unstated = |key: &str, wanted: Option<Quantity>, limit: &Option<Quantity>| {
        let limit = limit.as_ref().filter(|_| wanted.is_none() && task.stage.is_none())?;
        Some(format!("its atespace has a quota of {key} {limit}, so it must state its own (--{key})"))
    };
    exceeds(quota, task.resources())
        .or_else(|| unstated("cpu", reserved.cpu, &quota.cpu))
        .or_else(|| unstated("memory", reserved.memory, &quota.memory))
}

/// Returns a message if a sandbox asks for more than the whole quota.
pub(crate) fn exceeds(quota: &Quota, resources: &Resources) -> Option<String> {
    let reserved = resources.reserved();
    let against = |key: &str, wanted: Option<Quantity>, limit: &Option<Quantity>| {
        let (wanted, limit) = wanted.zip(limit.as_ref()).filter(|(wanted, limit)| wanted.millis() > limit.millis())?;
        Some(format!("it asks for {key} {wanted}, and the quota of its atespace is {limit}"))
    };
    against("cpu", reserved.cpu, &quota.cpu).or_else(|| against("memory", reserved.memory, &quota.memory))
}

/// The sandboxes of an atespace that hold room, and how much.
pub(crate) struct InUse {
    quota: Quota,
    held: HashMap<Key, Amount>,
}

impl InUse {
    pub(crate) fn has_amount(&self, wanted: Amount) -> bool {
        let total =
            |part: fn(&Amount) -> u64| self.held.values().chain([&wanted]).map(part).fold(0, u64::saturating_add);
        self.quota.cpu.as_ref().is_none_or(|most| total(|amount| amount.cpu_millis) <= most.millis())
            && self.quota.memory.as_ref().is_none_or(|most| total(|amount| amount.memory_bytes) <= most.whole())
    }

    pub(crate) fn has_room_for_task(&self, wanted: Amount) -> bool {
        let tasks = self.held.keys().filter(|key| matches!(key, Key::Task(_))).count();
        self.quota.running_tasks.is_none_or(|most| tasks < most as usize) && self.has_amount(wanted)
    }

    pub(crate) fn add_task(&mut self, task: RunId, amount: Amount) {
        self.held.entry(Key::Task(task)).or_insert(amount);
    }
}

/// How many more bytes of files an atespace may store.
pub struct Storage(Option<(u64, Error)>);

impl Storage {
    pub fn take(&mut self, bytes: usize) -> Result<()> {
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

/// Whether a run is a sub-agent or a stage of a preparation, and so part of work that was already admitted.
fn is_part_of_another(run: &Summary) -> bool {
    run.stage.is_some() || (run.parent.is_some() && run.kind == Kind::Conversation)
}

impl Growth {
    /// Counts one run's part in the commit. `run` is its record after `events`.
    pub(crate) fn note<'a>(&mut self, run: &Record, is_new: bool, mut events: impl Iterator<Item = &'a Event>) {
        let opens_turn = run.summary.need == Need::Driver
            && events.any(|event| matches!(event, Event::Conversation(TurnStarted(_))));
        if (is_new || opens_turn) && !is_part_of_another(&run.summary) {
            let added = self.0.entry(run.name.atespace.clone()).or_default();
            added.runs.extend(is_new.then(|| run.name.clone()));
            added.turns += usize::from(opens_turn);
        }
    }
}

impl Quotas {
    pub(crate) fn new(settings: Arc<Settings>, store: Arc<dyn Store>, files: Arc<FileStore>) -> Self {
        Self { settings, store, files, locks: Default::default() }
    }

    pub(crate) fn of(&self, atespace: &Atespace) -> Quota {
        self.settings.tenancy().quotas.of(atespace).clone()
    }

    /// Counts what an atespace's sandboxes hold, or returns None if its quota does not limit that. `here` is what they
    /// hold on this server, which their logs may not say yet.
    pub(crate) async fn in_use(
        &self,
        atespace: &Atespace,
        here: impl FnOnce() -> HashMap<Key, Amount>,
    ) -> Result<Option<InUse>> {
        let quota = self.of(atespace);
        if !quota.limits_tasks() {
            return Ok(None);
        }
        let mut in_use = InUse { quota, held: here() };
        self.add_started(&mut in_use, atespace).await.map(|()| Some(in_use))
    }

    /// Adds the Tasks that run on any server.
    pub(crate) async fn add_started(&self, in_use: &mut InUse, atespace: &Atespace) -> Result<()> {
        let mut driven = records(&self.store, Filter::Needing(Need::Driver, Some(atespace.clone())));
        while let Some(Record { id, summary, .. }) = driven.try_next().await? {
            // A batch holds no room, as each of its cases asks for its own.
            if summary.kind.is_job() && summary.status.phase == Phase::Running && summary.parallel.is_none() {
                in_use.add_task(id, summary.resources().into());
            }
        }
        Ok(())
    }

    pub async fn storage_left(&self, atespace: &Atespace) -> Result<Storage> {
        let Some(limit) = self.of(atespace).storage else { return Ok(Storage(None)) };
        let stored = self.files.stored_bytes(std::slice::from_ref(atespace)).await?;
        let error = exceeded(atespace, "storage", &limit, "delete runs and run `ax gc`");
        Ok(Storage(Some((limit.whole().saturating_sub(stored), error))))
    }

    /// Refuses a commit that would exceed a quota. The caller holds the returned guards until the commit has ended.
    pub(crate) async fn admit(&self, growth: Growth) -> Result<Vec<OwnedMutexGuard<()>>> {
        let mut held = Vec::new();
        for (atespace, added) in growth.0 {
            let quota = self.of(&atespace);
            if quota.runs.is_none() && quota.open_turns.is_none() && quota.storage.is_none() {
                continue;
            }
            held.push(self.lock_of(&atespace).lock_owned().await);
            if let Err(error) = self.check(&added, &atespace, &quota).await {
                // A retried request must find the run that it created, even if that run filled the quota.
                match &added.runs[..] {
                    [only] if self.store.find(only).await?.is_some() => {}
                    _ => return Err(error),
                }
            }
        }
        Ok(held)
    }

    fn lock_of(&self, atespace: &Atespace) -> Arc<Mutex<()>> {
        let mut locks = self.locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(atespace).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(atespace.clone(), Arc::downgrade(&lock));
        lock
    }

    async fn check(&self, added: &Added, atespace: &Atespace, quota: &Quota) -> Result<()> {
        if let Some(most) = quota.runs.filter(|_| !added.runs.is_empty())
            && self.store.count(atespace).await? + added.runs.len() as u64 > most.into()
        {
            return Err(exceeded(atespace, "runs", most, "delete some"));
        }
        if let Some(most) = quota.open_turns.filter(|_| added.turns > 0) {
            let mut driven = records(&self.store, Filter::Needing(Need::Driver, Some(atespace.clone())));
            let mut open = added.turns;
            while let Some(Record { summary, .. }) = driven.try_next().await? {
                open += usize::from(summary.kind == Kind::Conversation && !is_part_of_another(&summary));
            }
            if open > most as usize {
                return Err(exceeded(atespace, "open_turns", most, "wait for one to end"));
            }
        }
        self.storage_left(atespace).await?.take(1)
    }
}
