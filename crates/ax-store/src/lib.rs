//! The durable log, behind an interface that is narrow enough for any transactional database.
#![forbid(unsafe_code)]

mod history;
mod postgres;
mod sqlite;
#[cfg(test)]
mod suite;

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use ax_core::Timestamp;
use ax_core::event::Entry;
use ax_core::id::{Atespace, Epoch, RunId, Seq, SnapshotId};
use ax_core::manifest::{Body, Manifest, split_pin};
use ax_core::message::{Blob, is_default};
use ax_core::notice::Notice;
use ax_core::resource::{Kind, Name};
use ax_core::summary::{Need, Summary};
pub use history::History;
pub use postgres::{Collection, Fence, Member, Notification, PackPage, Postgres, RunLocation};
use serde::{Deserialize, Serialize};
pub use sqlite::Sqlite;

/// A page of events ends once it is this large. Each event counts for a little more than its text.
const PAGE_BYTES: usize = 256 << 10;
/// How many of a run's latest states are kept, beside the one that was saved last. Forks start from the earlier ones.
const KEPT_STATES: i64 = 3;

#[async_trait]
pub trait Store: Send + Sync {
    /// Makes all of `writes` durable, or none. Commits that arrive together share one sync.
    async fn commit(&self, writes: Vec<Write>) -> Result<(), Error>;

    /// Makes the caller the only writer of a run, by starting a new epoch. If servers share the store, this server then
    /// holds the run and its family until it releases them.
    async fn claim(&self, run: RunId) -> Result<Record, Error>;

    async fn get(&self, run: RunId) -> Result<Option<Record>, Error>;

    async fn find(&self, name: &Name) -> Result<Option<Record>, Error>;

    /// Returns up to `limit` runs after `after`, ordered by id, which is the order of their creation.
    async fn list(&self, filter: Filter, after: Option<RunId>, limit: usize) -> Result<Vec<Record>, Error>;

    /// Returns how many runs an atespace has.
    async fn count(&self, atespace: &Atespace) -> Result<u64, Error>;

    /// Returns the atespaces that have runs in the queue.
    async fn queues(&self) -> Result<Vec<Atespace>, Error>;

    /// Returns the next page of events after `after`, including those that a fork shares with its source. The page is
    /// empty only at the end of the log.
    async fn read(&self, run: RunId, after: Seq) -> Result<Vec<Entry>, Error>;

    /// Keeps a state for [`Store::saved_state`] to find, in place of older ones. It goes when its event does.
    async fn save_state(&self, run: RunId, state: SavedState) -> Result<(), Error>;

    /// Returns the latest state at or before `until` that this version of ax has saved, for the run or for a run that
    /// shares those events with it.
    async fn saved_state(&self, run: RunId, until: Seq) -> Result<Option<SavedState>, Error>;

    async fn resource(&self, name: &Name) -> Result<Option<Resource>, Error>;

    /// Returns up to `limit` resources after `after`, from one atespace or from all, in the order of their creation.
    async fn resources(
        &self,
        kind: Kind,
        atespace: Option<&Atespace>,
        after: Option<RunId>,
        limit: usize,
    ) -> Result<Vec<Resource>, Error>;

    /// Returns every snapshot that an event or a Workspace of the atespace names, and that no later event has released.
    async fn snapshots(&self, atespace: &Atespace) -> Result<Vec<SnapshotId>, Error>;

    /// Returns what thinning a run has to know. It is empty if the run does not exist.
    async fn history(&self, run: RunId) -> Result<History, Error>;

    /// Stops keeping `snapshots`, which are among those of the run's [`History`]. If the log has grown past `last_seq`, a
    /// new event may name one of them again, so this then changes nothing and returns false.
    async fn drop_history(&self, run: RunId, last_seq: Seq, snapshots: &[SnapshotId]) -> Result<bool, Error>;

    /// Returns those of `snapshots` that are still kept for the run, or for a run that it was forked from.
    async fn kept(&self, run: RunId, snapshots: &[SnapshotId]) -> Result<Vec<SnapshotId>, Error>;

    /// Writes the store as it is at one moment into a new file. Returns false if the store is not a file.
    async fn copy_to(&self, path: &Path) -> Result<bool, Error>;

    /// Returns up to `limit` of the notices that have yet to be posted, soonest first.
    async fn notices(&self, limit: usize) -> Result<Vec<PendingNotice>, Error>;

    async fn totals(&self) -> Result<Totals, Error>;

    /// Tidies up before the process exits. Nothing that was committed depends on it.
    async fn close(&self) -> Result<(), Error>;
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Totals {
    /// The store's size on disk.
    pub bytes: i64,
    /// The number of runs that wait for capacity.
    pub queued: i64,
    /// It has a row for each combination that any run has ever had. Reading it costs the same for any number of runs.
    pub runs: Vec<RunCount>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RunCount {
    pub kind: String,
    pub phase: String,
    /// Empty for none.
    pub reason: String,
    pub runs: i64,
}

/// A notice that has yet to be posted, about the commit that ended with the event `seq` of `run`.
#[derive(Debug, Clone, PartialEq)]
pub struct PendingNotice {
    pub run: RunId,
    pub seq: Seq,
    pub due_at: Timestamp,
    pub tries: u32,
    pub notice: Notice,
}

/// A run's state after the event `seq`, from [`State::save`](ax_core::state::State::save).
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SavedState {
    pub seq: Seq,
    pub bytes: Vec<u8>,
}

/// A run's row in the store, without its events.
#[derive(Debug, Clone, PartialEq)]
pub struct Record {
    pub id: RunId,
    pub name: Name,
    pub epoch: Epoch,
    pub last_seq: Seq,
    pub summary: Arc<Summary>,
}

/// A Workspace, Gateway, Model, Secret, Snapshot or built Image.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Resource {
    pub id: RunId,
    /// How many times the resource has been written. It starts at 1.
    pub version: u64,
    /// The resource's manifest. A Secret's manifest has its keys but not its values.
    pub manifest: Manifest,
    pub by_owner: bool,
    /// The snapshot of a Workspace's files.
    #[serde(default, skip_serializing_if = "is_default")]
    pub files: Option<SnapshotId>,
    /// A Secret's values, encrypted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sealed: Blob,
}

impl Resource {
    /// The stored files that it names, and that therefore have to be kept.
    pub fn snapshots(&self) -> impl Iterator<Item = SnapshotId> {
        let other = match &self.manifest.body {
            Body::Workspace(workspace) => workspace.local.as_ref().and_then(|local| local.snapshot),
            Body::Snapshot(snapshot) => split_pin(&snapshot.settings.image_digest).1,
            Body::Image(image) => image.snapshot,
            _ => None,
        };
        let named = if let Body::Snapshot(snapshot) = &self.manifest.body { Some(&snapshot.volumes) } else { None };
        self.files.into_iter().chain(other).chain(named.into_iter().flat_map(|volumes| volumes.values().copied()))
    }
}

#[derive(Debug, Clone)]
pub enum Write {
    /// Creates a run in [`FIRST_EPOCH`], with no events of its own. If `fork` is set, the run shares that run's events
    /// up to and including that seq.
    Create { run: RunId, name: Name, fork: Option<(RunId, Seq)>, summary: Arc<Summary> },
    /// Appends `entries`, which must follow the run's last event. `summary` is set if they change it.
    Append { run: RunId, epoch: Epoch, entries: Arc<[Entry]>, summary: Option<Arc<Summary>> },
    /// Gives a run another name, which must be free, in the same atespace.
    Rename { run: RunId, epoch: Epoch, name: Name },
    /// Deletes a run. This frees its name, and every event that no fork shares.
    Delete { run: RunId, epoch: Epoch },
    /// Writes a resource. Version 1 needs a free name, and any later version must replace the one before it.
    Put(Arc<Resource>),
    /// Deletes a resource that is still at `version`.
    Remove { id: RunId, version: u64 },
    /// Stores a notice, or replaces the one about the same event.
    Notice(Arc<PendingNotice>),
    /// Removes a notice, if it is still there.
    Noticed { run: RunId, seq: Seq },
}

pub const FIRST_EPOCH: Epoch = Epoch(1);

#[derive(Debug, Clone)]
pub enum Filter {
    /// The runs of one kind, in one atespace or in all.
    Kind(Kind, Option<Atespace>),
    /// The runs that belong to this run. See [`Summary::belongs_to`].
    ChildrenOf(RunId),
    /// The runs with this need, in one atespace or in all. The need must not be [`Need::Time`].
    Needing(Need, Option<Atespace>),
    /// The runs that need room, and that this server may take.
    Queued(Atespace),
    /// The runs that need a driver, and that this server may take. With one server, that is all of them.
    Undriven,
    /// The runs that need a driver, and that this server holds. With one server, that is all of them.
    Driven,
    /// The runs that wait for a time, and that this server may take, soonest first. `after` is not used.
    Timers,
    /// The Tasks that wait for a time after this one.
    TasksWakingAfter(Timestamp),
}

/// Identifies a server process. A server gets a new id each time it starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ServerId(pub uuid::Uuid);

impl std::fmt::Display for ServerId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// Returns the run whose family a new run joins: its parent, or the run whose budget it uses. Runs of a family lock one
/// another, so one server holds them all. Each attempt of a batch begins a family of its own.
fn family_parent(summary: &Summary) -> Option<RunId> {
    summary.parent.as_ref().map(|parent| parent.run).or(summary.locked_above())
}

/// Returns whether a new run must start on the worker that created it, and not on the first to take it from the queue.
/// One reason is that the model key of an owner's Task may exist only in that worker's memory.
pub fn starts_on_creator(summary: &Summary) -> bool {
    summary.need != Need::Admission
        || family_parent(summary).is_some()
        || (summary.by_owner && summary.status.model.is_some())
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("{0} already exists")]
    Exists(Name),
    #[error("the run does not exist")]
    NotFound,
    #[error("another writer has taken over the run")]
    Stale,
    #[error("server {0} holds the run")]
    Held(ServerId),
    #[error("the server has lost its lease")]
    LeaseEnded,
    #[error("PostgreSQL cannot be reached: {0}")]
    Unreachable(String),
    #[error("the log has format version {found}, and this ax knows only up to {known}; upgrade ax")]
    TooNew { found: u32, known: u32 },
    #[error("the log failed: {0}")]
    Storage(String),
    #[error("the log cannot grow")]
    Full,
    /// What is stored cannot be decoded, so trying again is of no use.
    #[error("a stored record cannot be read: {0}")]
    Corrupt(String),
}

/// Returns the value of the `need` column for a need. A time is in the column `wake_at`.
fn need_column(need: Need) -> u8 {
    match need {
        Need::Nothing | Need::Time(_) => 0,
        Need::Driver => 1,
        Need::Admission => 2,
        Need::Resource => 3,
        Need::Key => 4,
    }
}

fn storage(error: impl ToString) -> Error {
    Error::Storage(error.to_string())
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Corrupt(error.to_string())
    }
}
