//! Child Tasks. Each is created once per name, gets no more access than its parent has, and ends with its parent.

mod waiting;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use ax_core::child::{ChildRequest, full_name};
use ax_core::event::TaskEvent::ChildCreated;
use ax_core::event::{Event, Files};
use ax_core::id::{RunId, check_label};
use ax_core::resource::Kind;
use ax_store::{Filter, Record};
use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::capacity::Capacity;
use crate::clock::now;
use crate::error::{Error, Result};
use crate::network::Networks;
use crate::run::{Change, Run, Runs};
use crate::settings::Settings;

/// The limit on a top-level Task's descendants, at all depths together.
const MOST_DESCENDANTS: usize = 1000;
/// The limit on one parent's concurrent file reads, each of which occupies a thread.
const READS_AT_ONCE: usize = 2;

pub struct Children {
    settings: Arc<Settings>,
    networks: Arc<Networks>,
    capacity: Arc<Capacity>,
    /// Has entries only for parents with a request under way.
    by_parent: Mutex<HashMap<RunId, Weak<Family>>>,
    /// Held from counting descendants until the next one is durable.
    growing: tokio::sync::Mutex<()>,
}

/// What one parent's requests share.
pub struct Family {
    /// Held for the child that runs in its parent's place.
    place: Arc<tokio::sync::Mutex<()>>,
    reads: Arc<Semaphore>,
}

impl Children {
    pub(crate) fn new(settings: Arc<Settings>, networks: Arc<Networks>, capacity: Arc<Capacity>) -> Self {
        Self { settings, networks, capacity, by_parent: Mutex::default(), growing: Default::default() }
    }

    pub fn family(&self, parent: RunId) -> Arc<Family> {
        let mut families = self.by_parent.lock();
        families.get(&parent).and_then(Weak::upgrade).unwrap_or_else(|| {
            let family = Arc::new(Family { place: Arc::default(), reads: Semaphore::new(READS_AT_ONCE).into() });
            families.retain(|_, family| family.strong_count() > 0);
            families.insert(parent, Arc::downgrade(&family));
            family
        })
    }
}

impl Family {
    /// Waits for a slot to read a file. The slot is held until the result is dropped.
    pub async fn turn_to_read(self: Arc<Self>) -> impl Send + 'static {
        (self.reads.clone().acquire_owned().await, self)
    }
}

fn check_task(run: &Run) -> Result<()> {
    match run.name.kind {
        Kind::Task => Ok(()),
        _ => Err(Error::Denied("only a Task has child Tasks".into())),
    }
}

/// This takes no lock, because a client can stall the task that asks.
async fn stored(run: &Run) -> Result<Record> {
    run.runs.store.get(run.id).await?.ok_or_else(|| Error::deleted(&run.name))
}

/// Returns a Task's children, without those of earlier occurrences.
pub async fn list(run: &Run) -> Result<Vec<Record>> {
    check_task(run)?;
    let (parent, mut all) =
        (stored(run).await?, run.runs.records(Filter::ChildrenOf(run.id)).try_collect::<Vec<_>>().await?);
    all.retain(|child| child.summary.is_current_child_of(&parent.summary));
    Ok(all)
}

async fn find(run: &Run, name: &str) -> Result<Option<Record>> {
    check_task(run)?;
    check_label("the child's name", name)?;
    let occurrence = stored(run).await?.summary.occurrence_number();
    let found = run.runs.store.find(&full_name(&run.name, run.id, occurrence, name)).await?;
    Ok(found.filter(|child| child.summary.parent_task().is_some_and(|parent| parent.run == run.id)))
}

pub async fn get(run: &Run, name: &str) -> Result<Record> {
    find(run, name).await?.ok_or_else(|| Error::NotFound(format!("{} has no child {name:?}", run.name)))
}

/// Returns the child that an identical earlier request created. Fails if the name is in use with another spec.
async fn earlier(run: &Run, request: &ChildRequest) -> Result<Option<Record>> {
    match find(run, &request.name).await? {
        Some(child) if child.summary.idempotency_key != request.digest() => Err(Error::Exists(format!(
            "the child {:?} exists with another spec; choose another name, or delete it",
            request.name
        ))),
        found => Ok(found),
    }
}

impl Children {
    /// Creates or finds a child, and also returns whether it is new. The child and its parent's event are one commit,
    /// so a crash leaves both or neither.
    pub async fn create(&self, run: &Arc<Run>, request: &ChildRequest) -> Result<(Record, bool)> {
        let runs = &run.runs;
        if let Some(child) = earlier(run, request).await? {
            return Ok((child, false));
        }
        let stopping = || Error::Conflict(format!("{} is being stopped, and starts no child", run.name));
        let (parent, host) = {
            let log = run.lock().await?;
            log.check_child(&request.spec, self.settings.config().depth_limit()).map_err(Error::Denied)?;
            (log.record(), run.host().ok_or_else(stopping)?)
        };
        if request.spec.command.is_empty() && host.image_command.is_empty() {
            return Err(Error::Invalid("spec.command: a child needs one".into()));
        }
        self.networks.check_within(&parent, &request.spec.profile).await?;

        let _hold = host.file_store().hold();
        let files = if request.copies_files { host.snapshot().await? } else { Files::new() };
        let _growing = self.growing.lock().await;
        if let Some(child) = earlier(run, request).await? {
            return Ok((child, false));
        }
        check_room(runs, parent).await?;
        let log = Some(run.lock().await?).filter(|log| log.is_at_work()).ok_or_else(stopping)?;
        let child = runs.open_new(&full_name(&run.name, run.id, log.summary.occurrence_number(), &request.name));
        child.set_credentials(run.credentials());
        let mut events = log.child_events(&run.name, run.id, request, files.clone(), now());
        if let Event::Created(creation) = &mut events[0] {
            files.into_keys().for_each(|path| _ = creation.files.entry(path).or_insert_with(ax_snapshot::empty));
        }
        let created =
            Event::Task(ChildCreated { name: request.name.clone(), task: child.name.name.clone(), run: child.id });
        let changes = vec![Change::create(&child, events), Change::Append(log, vec![created])];
        Ok((runs.commit(changes).await?.swap_remove(0), true))
    }
}

/// Returns a Task followed by its ancestors, up to the first that was deleted.
async fn with_ancestors(runs: &Runs, task: Record) -> Result<Vec<Record>> {
    let mut line = vec![task];
    while let Some(parent) = line.last().and_then(|last| last.summary.parent_task())
        && let Some(record) = runs.store.get(parent.run).await?
    {
        line.push(record);
    }
    Ok(line)
}

async fn check_room(runs: &Runs, parent: Record) -> Result<()> {
    let Some(root) = with_ancestors(runs, parent).await?.pop() else { return Ok(()) };
    let (mut parents, mut count) = (vec![root.id], 0);
    while let Some(parent) = parents.pop() {
        let mut children = runs.records(Filter::ChildrenOf(parent));
        while let Some(child) = children.try_next().await? {
            if parent == root.id && !child.summary.is_current_child_of(&root.summary) {
                continue;
            }
            count += 1;
            parents.extend((child.summary.status.children > 0).then_some(child.id));
        }
    }
    if count < MOST_DESCENDANTS {
        return Ok(());
    }
    Err(Error::Denied(format!("{} has {count} Tasks below it, which is the limit; delete some that ended", root.name)))
}
