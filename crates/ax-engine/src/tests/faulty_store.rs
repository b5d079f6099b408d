//! SQLite, with calls that fail when a test says so.

use async_trait::async_trait;
use ax_core::event::Entry;
use ax_core::id::{Atespace, RunId, Seq, SnapshotId};
use ax_core::resource::{Kind, Name};
use ax_store::{Error, Filter, Record, Resource, Sqlite, Store, Totals, Write};
use parking_lot::Mutex;

pub(super) struct FaultyStore {
    store: Sqlite,
    fault: Mutex<Option<(&'static str, usize, Error)>>,
}

impl FaultyStore {
    pub(super) fn new() -> Self {
        Self { store: Sqlite::in_memory().unwrap(), fault: Mutex::default() }
    }

    /// Fails the next `times` calls of the method `what`, or the next commits of an event of the type `what`.
    pub(super) fn fail(&self, what: &'static str, times: usize, error: Error) {
        *self.fault.lock() = Some((what, times, error));
    }

    pub(super) fn failures_left(&self) -> usize {
        self.fault.lock().as_ref().map_or(0, |(_, times, _)| *times)
    }

    fn check(&self, what: &str) -> Result<(), Error> {
        match &mut *self.fault.lock() {
            Some((failing, times @ 1.., error)) if *failing == what => {
                *times -= 1;
                Err(error.clone())
            }
            _ => Ok(()),
        }
    }

    /// Tokio moves a paused clock on whenever all tasks wait, unless one waits for a blocking task. SQLite answers from
    /// a thread of its own, so a blocking task stands in for that.
    async fn call<T>(&self, method: &str, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        self.check(method)?;
        let (_until_done, done) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || done.recv());
        work.await
    }
}

#[async_trait]
impl Store for FaultyStore {
    async fn commit(&self, writes: Vec<Write>) -> Result<(), Error> {
        for write in &writes {
            if let Write::Append { entries, .. } = write {
                entries.iter().try_for_each(|entry| self.check(serde_json::json!(entry)["type"].as_str().unwrap()))?;
            }
        }
        self.call("commit", self.store.commit(writes)).await
    }

    async fn claim(&self, run: RunId) -> Result<Record, Error> {
        self.call("claim", self.store.claim(run)).await
    }

    async fn get(&self, run: RunId) -> Result<Option<Record>, Error> {
        self.call("get", self.store.get(run)).await
    }

    async fn find(&self, name: &Name) -> Result<Option<Record>, Error> {
        self.call("find", self.store.find(name)).await
    }

    async fn list(&self, filter: Filter, after: Option<RunId>, limit: usize) -> Result<Vec<Record>, Error> {
        self.call("list", self.store.list(filter, after, limit)).await
    }

    async fn count(&self, atespace: &Atespace) -> Result<u64, Error> {
        self.call("count", self.store.count(atespace)).await
    }

    async fn queues(&self) -> Result<Vec<Atespace>, Error> {
        self.call("queues", self.store.queues()).await
    }

    async fn read(&self, run: RunId, after: Seq) -> Result<Vec<Entry>, Error> {
        self.call("read", self.store.read(run, after)).await
    }

    async fn save_state(&self, run: RunId, state: ax_store::SavedState) -> Result<(), Error> {
        self.call("save_state", self.store.save_state(run, state)).await
    }

    async fn saved_state(&self, run: RunId, until: Seq) -> Result<Option<ax_store::SavedState>, Error> {
        self.call("saved_state", self.store.saved_state(run, until)).await
    }

    async fn resource(&self, name: &Name) -> Result<Option<Resource>, Error> {
        self.call("resource", self.store.resource(name)).await
    }

    async fn resources(
        &self,
        kind: Kind,
        atespace: Option<&Atespace>,
        after: Option<RunId>,
        limit: usize,
    ) -> Result<Vec<Resource>, Error> {
        self.call("resources", self.store.resources(kind, atespace, after, limit)).await
    }

    async fn snapshots(&self, atespace: &Atespace) -> Result<Vec<SnapshotId>, Error> {
        self.call("snapshots", self.store.snapshots(atespace)).await
    }

    async fn history(&self, run: RunId) -> Result<ax_store::History, Error> {
        self.call("history", self.store.history(run)).await
    }

    async fn drop_history(&self, run: RunId, last_seq: Seq, snapshots: &[SnapshotId]) -> Result<bool, Error> {
        self.call("drop_history", self.store.drop_history(run, last_seq, snapshots)).await
    }

    async fn kept(&self, run: RunId, snapshots: &[SnapshotId]) -> Result<Vec<SnapshotId>, Error> {
        self.call("kept", self.store.kept(run, snapshots)).await
    }

    async fn copy_to(&self, path: &std::path::Path) -> Result<bool, Error> {
        self.call("copy_to", self.store.copy_to(path)).await
    }

    async fn notices(&self, limit: usize) -> Result<Vec<ax_store::PendingNotice>, Error> {
        self.call("notices", self.store.notices(limit)).await
    }

    async fn totals(&self) -> Result<Totals, Error> {
        self.call("totals", self.store.totals()).await
    }

    async fn close(&self) -> Result<(), Error> {
        self.call("close", self.store.close()).await
    }
}
