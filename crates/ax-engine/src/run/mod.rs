//! Runs in memory, and the only writer of their logs. A run is in memory only while somebody holds it: its driver, a
//! request or an attached client.

mod commands;
mod commit;
mod console;
mod feed;
mod fold;
mod full_disk;
mod grown;
mod host;
mod log;
mod outbox;
mod saving;
mod session;
mod unreadable;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use ax_core::event::{Event, Reason};
use ax_core::id::{Epoch, RunId, Seq};
use ax_core::refusal::Refusal;
use ax_core::resource::Name;
use ax_core::state::State;
use ax_host::FileStore;
use ax_store::{Filter, Record, Store};
use futures::stream::BoxStream;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};
use tokio_util::task::task_tracker::TaskTrackerToken;

pub(crate) use self::commands::{LiveCommand, LiveWatch};
pub use self::commit::Change;
pub use self::console::{Console, Input};
pub use self::feed::{Delta, DeltaKind, Feeds, Follower, Notice, Seen};
pub(crate) use self::full_disk::DiskWait;
pub use self::host::{RunHost, Working};
pub use self::log::{Log, TurnLog};
pub(crate) use self::saving::{changed, keep_saving, snapshot_events};
pub use self::session::Session;
use crate::capacity::Permit;
use crate::clock::new_id;
use crate::error::{Error, Result};
use crate::free_space::FreeSpace;
use crate::keys::{Credentials, Keys};
use crate::node::Node;
use crate::placement::Placement;
use crate::quota::Quotas;
use crate::telemetry::Telemetry;

/// A run that needs a driver. The token counts it among the server's drivers from the moment of its kick.
pub(crate) type Undriven = (Arc<Run>, TaskTrackerToken);

pub struct Runs {
    pub store: Arc<dyn Store>,
    pub feeds: Feeds,
    pub node: Arc<Node>,
    pub placement: Arc<dyn Placement>,
    pub telemetry: Arc<Telemetry>,
    /// Notified when a run begins to wait for a time.
    pub timer_set: Notify,
    pub(crate) grown: grown::Grown,
    pub(crate) files: Arc<FileStore>,
    pub free_space: Arc<FreeSpace>,
    pub(crate) outbox: outbox::Outbox,
    quotas: Arc<Quotas>,
    open: Mutex<HashMap<RunId, Weak<Run>>>,
    undriven: mpsc::UnboundedSender<Undriven>,
}

impl Runs {
    /// Also returns a channel of the runs that are kicked while they have no driver. Its receiver starts the drivers.
    pub(crate) fn new(
        store: Arc<dyn Store>,
        files: Arc<FileStore>,
        node: Arc<Node>,
        placement: Arc<dyn Placement>,
        quotas: Arc<Quotas>,
        telemetry: Arc<Telemetry>,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Undriven>) {
        let ((undriven, receiver), (feeds, timer_set, outbox, open)) = (mpsc::unbounded_channel(), Default::default());
        let free_space = Arc::new(FreeSpace::new(&files));
        let runs = Self {
            store,
            feeds,
            node,
            placement,
            telemetry,
            timer_set,
            grown: Default::default(),
            free_space,
            outbox,
            files,
            quotas,
            open,
            undriven,
        };
        (Arc::new(runs), receiver)
    }

    /// The one `Run` for a stored run. Its log is not read until it is locked.
    pub fn open(self: &Arc<Self>, record: &Record) -> Arc<Run> {
        self.open_id(record.id, &record.name)
    }

    /// A run that is yet to be created.
    pub(crate) fn open_new(self: &Arc<Self>, name: &Name) -> Arc<Run> {
        self.open_id(new_id(), name)
    }

    pub(crate) fn open_id(self: &Arc<Self>, id: RunId, name: &Name) -> Arc<Run> {
        let mut open = self.open.lock();
        open.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let run = Arc::new(Run::new(self.clone(), id, name.clone()));
            open.insert(id, Arc::downgrade(&run));
            run
        })
    }

    pub fn in_memory(&self, id: RunId) -> Option<Arc<Run>> {
        let weak = self.open.lock().get(&id).cloned();
        weak?.upgrade()
    }

    /// Every run that `filter` lets through.
    pub fn records(&self, filter: Filter) -> BoxStream<'static, Result<Record>> {
        crate::paging::records(&self.store, filter)
    }

    /// The run as it is now.
    pub(crate) async fn reread(&self, record: &Record) -> Result<Record> {
        self.store.get(record.id).await?.ok_or_else(|| Error::deleted(&record.name))
    }
}

pub struct Run {
    pub runs: Arc<Runs>,
    pub id: RunId,
    pub name: Name,
    writer: Arc<tokio::sync::Mutex<Option<log::Writer>>>,
    /// The last seq. Every kick notifies its receivers, but frequent events such as output do not.
    changed: watch::Sender<Seq>,
    driving: Mutex<Driving>,
    /// The keys of the client that last started or resumed the run.
    credentials: Mutex<Option<Arc<Credentials>>>,
    host: Mutex<Option<Arc<RunHost>>>,
    /// Held while the run's files are changed and the change is logged.
    pub workspace: Arc<tokio::sync::Mutex<()>>,
    pub console: Console,
    /// Held while chunks of output are stored, since several commands may print at once.
    pub(crate) storing_output: tokio::sync::Mutex<()>,
    pub(crate) session: Mutex<Session>,
    /// The runs whose budgets its last call drew on, kept so that they are not loaded again for each call.
    pub(crate) budget_holders: Mutex<Vec<Arc<Run>>>,
    /// Held while an attempt reports its spending to its batch.
    pub(crate) reporting: tokio::sync::Mutex<()>,
}

/// What passes between a run's driver and the rest of the server.
#[derive(Default)]
struct Driving {
    has_driver: bool,
    /// The run was kicked since its driver last looked.
    is_kicked: bool,
    /// Its driver found nothing to do, and nothing has happened since.
    is_idle: bool,
    /// The epoch of this server's claim, if servers share the store.
    claim: Option<Epoch>,
    /// Another server held the run, and left its preparation unfinished.
    has_orphaned_preparation: bool,
    /// What the scheduler has granted a Task that was in the queue.
    permit: Option<Permit>,
}

impl Run {
    fn new(runs: Arc<Runs>, id: RunId, name: Name) -> Self {
        let (writer, changed, driving, credentials, host, workspace, console, storing_output, session, budget_holders) =
            Default::default();
        Self {
            runs,
            id,
            name,
            writer,
            changed,
            driving,
            credentials,
            host,
            workspace,
            console,
            storing_output,
            session,
            budget_holders,
            reporting: Default::default(),
        }
    }

    pub async fn append(self: &Arc<Self>, events: Vec<Event>) -> Result<Record> {
        self.lock().await?.append(events).await
    }

    /// Appends the events that `decide` makes of the state.
    pub async fn decide(
        self: &Arc<Self>,
        decide: impl FnOnce(&State) -> Result<Vec<Event>, Refusal>,
    ) -> Result<Record> {
        let log = self.lock().await?;
        let events = decide(&log).map_err(|refusal| Error::refused(&self.name, refusal))?;
        log.append(events).await
    }

    /// Subscribes to the run's changes. The run owns the sender, so waiting cannot fail while the run is in memory.
    pub(crate) fn changes(&self) -> watch::Receiver<Seq> {
        self.changed.subscribe()
    }

    pub fn last_seq(&self) -> Seq {
        *self.changed.borrow()
    }

    fn set_last_seq(&self, last: Seq) {
        self.changed.send_if_modified(|seq| {
            *seq = last;
            false
        });
    }

    /// Waits until `holds` is true of the state.
    pub(crate) async fn until(self: &Arc<Self>, holds: impl Fn(&State) -> bool) -> Result<()> {
        let mut changes = self.changes();
        while !holds(&*self.lock().await?) {
            let _ = changes.changed().await;
        }
        Ok(())
    }

    /// Makes the driver look at the state again, and starts a driver if there is none.
    pub fn kick(self: &Arc<Self>) {
        let mut driving = self.driving.lock();
        (driving.is_idle, driving.is_kicked) = (false, true);
        let needs_driver = !std::mem::replace(&mut driving.has_driver, true);
        drop(driving);
        if needs_driver {
            // The send fails only when the runtime is shutting down.
            let _ = self.runs.undriven.send((self.clone(), self.runs.node.drivers.token()));
        }
        self.changed.send_modify(|_| {});
    }

    /// Clears the pending kicks. The driver calls this just before it reads the state.
    pub(crate) fn forget_kicks(&self) {
        self.driving.lock().is_kicked = false;
    }

    /// The driver calls this to leave. It returns false, and the driver stays, if the run was kicked meanwhile.
    pub(crate) fn dismiss_driver(&self, is_idle: bool) -> bool {
        let mut driving = self.driving.lock();
        driving.has_driver = std::mem::take(&mut driving.is_kicked);
        driving.is_idle = is_idle && !driving.has_driver;
        !driving.has_driver
    }

    /// Whether this server has claimed the run. It is always false if [`Placement::holds_runs`] is.
    pub fn is_claimed(&self) -> bool {
        self.driving.lock().claim.is_some()
    }

    pub(crate) fn take_orphaned_preparation(&self) -> bool {
        std::mem::take(&mut self.driving.lock().has_orphaned_preparation)
    }

    pub(crate) fn admit(self: &Arc<Self>, permit: Permit) {
        self.driving.lock().permit = Some(permit);
        self.kick();
    }

    pub(crate) fn take_permit(&self) -> Option<Permit> {
        self.driving.lock().permit.take()
    }

    pub(crate) fn credentials(&self) -> Option<Arc<Credentials>> {
        self.credentials.lock().clone()
    }

    pub(crate) fn set_credentials(&self, credentials: Option<Arc<Credentials>>) {
        *self.credentials.lock() = credentials;
    }

    /// Gives the run a client's keys, unless it has some.
    pub(crate) fn offer_credentials(&self, credentials: Arc<Credentials>) {
        self.credentials.lock().get_or_insert(credentials);
    }

    /// Makes a turn wait until a client sends the variables `names`.
    pub(crate) async fn wait_for_variables(
        self: &Arc<Self>,
        keys: &Keys,
        turn: Seq,
        why: String,
        names: &[&str],
    ) -> Result<()> {
        let Some(log) = self.lock_turn(turn).await? else { return Ok(()) };
        log.append(vec![Event::waiting(Reason::CredentialMissing, why)]).await?;
        // A client may have sent the variables before that event was visible.
        if keys.secrets(names, self.credentials()).is_ok() {
            self.decide(State::resume).await?;
        }
        Ok(())
    }

    /// Returns the `traceparent` with which an agent's spans join the run's trace, or None if tracing is off.
    pub(crate) fn traceparent(&self, state: &State) -> Option<String> {
        self.runs.telemetry.has_traces().then(|| state.trace_context(self.id).to_string())
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if let Driving { claim: Some(epoch), is_idle, .. } = self.driving.get_mut() {
            self.runs.placement.release(self.id, *epoch, *is_idle);
        }
        if let Some(writer) = self.writer.try_lock().ok().and_then(|mut writer| writer.take()) {
            self.runs.save_on_leaving(self.id, writer);
        }
        let mut open = self.runs.open.lock();
        if open.get(&self.id).is_some_and(|run| run.strong_count() == 0) {
            open.remove(&self.id);
        }
    }
}
