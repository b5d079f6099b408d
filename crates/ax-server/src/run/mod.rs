//! A run in memory. It is there only while somebody holds it: its driver, a request or an attached client.

mod commit;
mod console;
mod feed;
mod fold;
mod hold;
mod session;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use ax_core::event::Event;
use ax_core::id::{Epoch, RunId, Seq};
use ax_core::refusal::Refusal;
use ax_core::resource::Name;
use ax_core::state::State;
use ax_store::Record;
pub(crate) use commit::{Change, commit, commit_with, new_id, now};
pub(crate) use console::{Console, Input};
pub(crate) use feed::{Feeds, Follower, Notice, Seen};
pub(crate) use fold::fold;
use parking_lot::Mutex;
pub(crate) use session::{Session, Wait};
use tokio::sync::{OwnedMutexGuard, watch};

use crate::error::{Error, Result};
use crate::keys::Credentials;
use crate::sandbox::RunSandbox;
use crate::scheduler::Permit;
use crate::server::Server;

#[derive(Default)]
pub(crate) struct Runs {
    open: Mutex<HashMap<RunId, Weak<Run>>>,
    bookmarks: fold::Bookmarks,
}

impl Runs {
    /// The one `Run` with this id. Its log is not read until it is locked.
    pub(crate) fn open(&self, server: &'static Server, id: RunId, name: &Name) -> Arc<Run> {
        let mut runs = self.open.lock();
        runs.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let run = Arc::new(Run::new(server, id, name.clone()));
            runs.insert(id, Arc::downgrade(&run));
            run
        })
    }

    pub(crate) fn in_memory(&self, id: RunId) -> Option<Arc<Run>> {
        let weak = self.open.lock().get(&id).cloned();
        weak?.upgrade()
    }
}

pub(crate) type Run = crate::opaque::Opaque<Parts>;

pub(crate) struct Parts {
    pub(crate) server: &'static Server,
    pub(crate) id: RunId,
    pub(crate) name: Name,
    writer: Arc<tokio::sync::Mutex<Option<Writer>>>,
    /// The last seq. It is marked as changed by every kick, and not by events that come in floods.
    changed: watch::Sender<Seq>,
    /// Nothing while no driver runs, and otherwise whether it was kicked since it last looked.
    driver: Mutex<Option<bool>>,
    permit: Mutex<Option<Permit>>,
    /// Of the client that last set the run going.
    pub(crate) credentials: Mutex<Option<Arc<Credentials>>>,
    pub(crate) sandbox: Mutex<Option<Arc<RunSandbox>>>,
    /// Held by whoever changes the files and logs that: one at a time.
    pub(crate) workspace: tokio::sync::Mutex<()>,
    pub(crate) servers: crate::mcp::Servers,
    pub(crate) console: Console,
    pub(crate) session: Mutex<Session>,
    /// The runs whose budgets its last call drew on, so that they are not loaded again for each call.
    pub(crate) budget_holders: Mutex<Vec<Arc<Run>>>,
    hold: Mutex<hold::Hold>,
}

struct Writer {
    epoch: Epoch,
    last_seq: Seq,
    state: State,
}

/// A run's state, which stays as it is until this is dropped or appended to.
pub(crate) struct Log {
    run: Arc<Run>,
    writer: OwnedMutexGuard<Option<Writer>>,
}

impl Run {
    fn new(server: &'static Server, id: RunId, name: Name) -> Self {
        let (writer, changed, driver, permit, credentials, sandbox, workspace, console, session) = Default::default();
        let servers = Default::default();
        Self::from(Parts {
            server,
            id,
            name,
            servers,
            writer,
            changed,
            driver,
            permit,
            credentials,
            sandbox,
            workspace,
            console,
            session,
            budget_holders: Mutex::default(),
            hold: Mutex::default(),
        })
    }

    /// The first lock claims the run and folds its log.
    pub(crate) async fn lock(self: &Arc<Self>) -> Result<Log> {
        let log = Log { run: self.clone(), writer: self.writer.clone().lock_owned().await };
        match self.server.cluster {
            _ if log.writer.is_some() => Ok(log),
            // Boxed, or every future that locks a run would have room for a whole state.
            None => Box::pin(log.load()).await,
            // In a task of its own, since a claim that nobody knows of would never be released.
            Some(_) => tokio::spawn(log.load()).await?,
        }
    }

    /// Locks the run if the turn that started at `turn` is still open.
    pub(crate) async fn lock_turn(self: &Arc<Self>, turn: Seq) -> Result<Option<Log>> {
        Ok(Some(self.lock().await?).filter(|log| log.conversation.open_turn().is_some_and(|open| open.seq == turn)))
    }

    pub(crate) async fn append(self: &Arc<Self>, events: Vec<Event>) -> Result<Record> {
        self.lock().await?.append(events).await
    }

    /// Appends what `decide` makes of the state.
    pub(crate) async fn decide(
        self: &Arc<Self>,
        decide: impl FnOnce(&State) -> Result<Vec<Event>, Refusal>,
    ) -> Result<Record> {
        let log = self.lock().await?;
        let events = decide(&log).map_err(|refusal| Error::refused(&self.name, refusal))?;
        log.append(events).await
    }

    pub(crate) fn changes(&self) -> watch::Receiver<Seq> {
        self.changed.subscribe()
    }

    pub(crate) fn last_seq(&self) -> Seq {
        *self.changed.borrow()
    }

    /// Waits until the state is as `holds` wants it.
    pub(crate) async fn until(self: &Arc<Self>, holds: impl Fn(&State) -> bool) -> Result<()> {
        let mut changes = self.changes();
        while !holds(&*self.lock().await?) {
            // The sender is part of `self`, so it is never gone.
            let _ = changes.changed().await;
        }
        Ok(())
    }

    /// Has the driver look at the state again, and starts one if none runs.
    pub(crate) fn kick(self: &Arc<Self>) {
        self.set_idle(false);
        if self.driver.lock().replace(true).is_none() {
            self.server.drivers.spawn(crate::driver::drive(self.clone()));
        }
        self.changed.send_modify(|_| {});
    }

    /// For the driver, when it has nothing left to do: whether it may go, or was kicked meanwhile.
    pub(crate) fn dismiss_driver(&self) -> bool {
        let mut driver = self.driver.lock();
        *driver = (*driver == Some(true)).then_some(false);
        driver.is_none()
    }

    /// For the driver, just before it looks at the state: kicks so far are about to be served.
    pub(crate) fn forget_kicks(&self) {
        *self.driver.lock() = Some(false);
    }

    pub(crate) fn admit(self: &Arc<Self>, permit: Permit) {
        *self.permit.lock() = Some(permit);
        self.kick();
    }

    pub(crate) fn take_permit(&self) -> Option<Permit> {
        self.permit.lock().take()
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        self.release();
        let mut runs = self.server.runs.open.lock();
        if runs.get(&self.id).is_some_and(|run| run.strong_count() == 0) {
            runs.remove(&self.id);
        }
    }
}

impl Log {
    async fn load(mut self) -> Result<Self> {
        let Parts { server, id, changed, .. } = &**self.run;
        let record = server.store.claim(*id).await?;
        self.run.take_up(&record);
        let state = server.runs.bookmarks.fold(server, &record).await?;
        changed.send_if_modified(|seq| {
            *seq = record.last_seq;
            false
        });
        *self.writer = Some(Writer { epoch: record.epoch, last_seq: record.last_seq, state });
        Ok(self)
    }

    fn writer(&self) -> &Writer {
        self.writer.as_ref().expect("a Log is made only of a writer that is loaded")
    }

    pub(crate) fn record(&self) -> Record {
        let Writer { epoch, last_seq, state } = self.writer();
        let summary = Arc::new(state.summary.clone());
        Record { id: self.run.id, name: self.run.name.clone(), epoch: *epoch, last_seq: *last_seq, summary }
    }

    /// Returns the run as it is once the events are durable.
    pub(crate) async fn append(self, events: Vec<Event>) -> Result<Record> {
        if events.is_empty() {
            return Ok(self.record());
        }
        Ok(commit(self.run.server, vec![Change::Append(self, events)]).await?.swap_remove(0))
    }
}

impl std::ops::Deref for Log {
    type Target = State;

    fn deref(&self) -> &State {
        &self.writer().state
    }
}
