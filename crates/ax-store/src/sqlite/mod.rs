//! The store on SQLite: one writing thread that syncs each group of commits once, and a few readers.

mod history;
mod notices;
mod read;
mod resources;
mod states;
mod write;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use async_trait::async_trait;
use ax_core::event::Entry;
use ax_core::id::{Atespace, RunId, Seq, SnapshotId};
use ax_core::resource::{Kind, Name};
use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::{Semaphore, oneshot};

pub(crate) use self::read::LAST_SEQ;
use crate::{Error, Filter, Record, Resource, SavedState, Store, Write, storage};

/// The bytes "axax", which mark a file as ax's.
const APPLICATION_ID: u32 = 0x6178_6178;
/// One script for each format version, which upgrades the version before it.
const MIGRATIONS: &[&str] = &[include_str!("schema.sql"), include_str!("version-2.sql"), include_str!("version-3.sql")];
const READERS: usize = 4;
const MAX_GROUP: usize = 1024;

pub struct Sqlite {
    jobs: mpsc::Sender<Job>,
    writer: Arc<Mutex<Connection>>,
    readers: Arc<Readers>,
    reading: Semaphore,
}

enum Readers {
    File {
        path: PathBuf,
        idle: Mutex<Vec<Connection>>,
    },
    /// A database in memory has one connection, which the writer holds from the start of a group to its end.
    Memory(Arc<Mutex<Connection>>),
}

type Work = Box<dyn Fn(&Connection) -> Result<(), Error> + Send>;

struct Job {
    work: Work,
    done: oneshot::Sender<Result<(), Error>>,
}

impl Sqlite {
    /// Opens or creates the log at `path`. A file that belongs to another program, or to a newer ax, is left untouched.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let connection = Arc::new(Mutex::new(prepare(Connection::open(path)?)?));
        sync_recovered(path).map_err(storage)?;
        Self::start(connection, Readers::File { path: path.into(), idle: Mutex::default() })
    }

    pub fn in_memory() -> Result<Self, Error> {
        let connection = Arc::new(Mutex::new(prepare(Connection::open_in_memory()?)?));
        Self::start(connection.clone(), Readers::Memory(connection))
    }

    fn start(connection: Arc<Mutex<Connection>>, readers: Readers) -> Result<Self, Error> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let writer = connection.clone();
        let write = move || {
            while let Ok(first) = queue.recv() {
                let group = [first].into_iter().chain(queue.try_iter().take(MAX_GROUP)).collect();
                commit_group(&mut connection.lock(), group);
            }
        };
        std::thread::Builder::new().name("log".into()).spawn(write).map_err(storage)?;
        Ok(Self { jobs, writer, readers: Arc::new(readers), reading: Semaphore::new(READERS) })
    }

    async fn write(&self, work: Work) -> Result<(), Error> {
        let (done, result) = oneshot::channel();
        // If the writer is gone, so is `done`, which the line below reports.
        let _ = self.jobs.send(Job { work, done });
        result.await.map_err(|_| storage("its writer has stopped"))?
    }

    pub(crate) async fn reading<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Connection) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let _permit = self.reading.acquire().await.map_err(storage)?;
        let readers = self.readers.clone();
        let task = tokio::task::spawn_blocking(move || match &*readers {
            Readers::Memory(connection) => read(&connection.lock()),
            Readers::File { path, idle } => {
                let reused = idle.lock().pop();
                let mut connection = reused.map_or_else(|| Connection::open(path), Ok)?;
                let result = read(&*connection.transaction()?);
                idle.lock().push(connection);
                result
            }
        });
        task.await.map_err(storage)?
    }
}

/// Syncs the write-ahead log and its folder. A process that was killed between a write and its sync leaves a commit
/// that SQLite recovers, and that a power cut would still lose. A checkpoint would sync it too, but fails on a full
/// disk.
fn sync_recovered(path: &Path) -> std::io::Result<()> {
    let mut wal = path.canonicalize()?.into_os_string();
    wal.push("-wal");
    let (folder, wal) = (Path::new(&wal).with_file_name("."), PathBuf::from(wal));
    [wal, folder].iter().filter(|path| path.exists()).try_for_each(|path| File::open(path)?.sync_all())
}

fn prepare(mut connection: Connection) -> Result<Connection, Error> {
    let number = |query| connection.query_row(query, [], |row| row.get::<_, u32>(0));
    let (application, found) = (number("PRAGMA application_id")?, number("PRAGMA user_version")?);
    if application != APPLICATION_ID && number("SELECT count(*) FROM sqlite_schema")? > 0 {
        return Err(storage("the file is another program's database"));
    }
    let known = u32::try_from(MIGRATIONS.len()).map_err(storage)?;
    if found > known {
        return Err(Error::TooNew { found, known });
    }
    // A row can waste half a page. With SQLite's 4 KiB, a log of 2 KiB events would take twice their size.
    connection.execute_batch("PRAGMA page_size = 1024; PRAGMA wal_autocheckpoint = 4000")?;
    connection
        .execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 16777216")?;
    connection.set_prepared_statement_cache_capacity(64);
    if found < known {
        let transaction = connection.transaction()?;
        MIGRATIONS[found as usize..].iter().try_for_each(|script| transaction.execute_batch(script))?;
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", known)?;
        transaction.commit()?;
    }
    Ok(connection)
}

/// Commits the whole group at once. If a job fails, it is refused and the others are run again. Jobs seldom fail, so
/// that is cheaper than a savepoint for each.
fn commit_group(connection: &mut Connection, mut group: Vec<Job>) {
    let result = loop {
        let transaction = match connection.transaction_with_behavior(rusqlite::TransactionBehavior::Immediate) {
            Ok(transaction) => transaction,
            Err(error) => break Err(error),
        };
        let failed = group.iter().enumerate().find_map(|(index, job)| Some((index, (job.work)(&transaction).err()?)));
        let Some((index, error)) = failed else { break transaction.commit() };
        drop(transaction);
        // The refusal may depend on earlier jobs of the group, so those are made durable before it is reported.
        let rest = group.split_off(index + 1);
        let refused = group.pop();
        if !group.is_empty() {
            commit_group(connection, group);
        }
        refused.map(|job| job.done.send(Err(error)));
        group = rest;
    };
    let result = result.map_err(Error::from);
    for job in group {
        // A caller that has gone away needs no answer.
        let _ = job.done.send(result.clone());
    }
}

#[async_trait]
impl Store for Sqlite {
    async fn commit(&self, writes: Vec<Write>) -> Result<(), Error> {
        self.write(Box::new(move |connection| writes.iter().try_for_each(|one| write::apply(connection, one)))).await
    }

    async fn claim(&self, run: RunId) -> Result<Record, Error> {
        // The record is read in the same transaction, or two concurrent claims could both return the later epoch.
        let claimed = Arc::new(Mutex::new(None));
        let slot = claimed.clone();
        let claim = move |connection: &Connection| {
            write::start_epoch(connection, run)?;
            *slot.lock() = read::get(connection, run)?;
            Ok(())
        };
        self.write(Box::new(claim)).await?;
        claimed.lock().take().ok_or(Error::NotFound)
    }

    async fn get(&self, run: RunId) -> Result<Option<Record>, Error> {
        self.reading(move |connection| read::get(connection, run)).await
    }

    async fn find(&self, name: &Name) -> Result<Option<Record>, Error> {
        let name = name.clone();
        self.reading(move |connection| read::find(connection, &name)).await
    }

    async fn list(&self, filter: Filter, after: Option<RunId>, limit: usize) -> Result<Vec<Record>, Error> {
        self.reading(move |connection| read::list(connection, &filter, after, limit)).await
    }

    async fn count(&self, atespace: &Atespace) -> Result<u64, Error> {
        let atespace = atespace.clone();
        self.reading(move |connection| read::count(connection, &atespace)).await
    }

    async fn queues(&self) -> Result<Vec<Atespace>, Error> {
        self.reading(read::queues).await
    }

    async fn read(&self, run: RunId, after: Seq) -> Result<Vec<Entry>, Error> {
        self.reading(move |connection| read::events(connection, run, after)).await
    }

    async fn save_state(&self, run: RunId, state: SavedState) -> Result<(), Error> {
        self.write(Box::new(move |connection| states::save(connection, run, &state))).await
    }

    async fn saved_state(&self, run: RunId, until: Seq) -> Result<Option<SavedState>, Error> {
        self.reading(move |connection| states::find(connection, run, until)).await
    }

    async fn resource(&self, name: &Name) -> Result<Option<Resource>, Error> {
        let name = name.clone();
        self.reading(move |connection| resources::find(connection, &name)).await
    }

    async fn resources(
        &self,
        kind: Kind,
        atespace: Option<&Atespace>,
        after: Option<RunId>,
        limit: usize,
    ) -> Result<Vec<Resource>, Error> {
        let atespace = atespace.cloned();
        self.reading(move |connection| resources::list(connection, kind, atespace.as_ref(), after, limit)).await
    }

    async fn snapshots(&self, atespace: &Atespace) -> Result<Vec<SnapshotId>, Error> {
        let atespace = atespace.clone();
        self.reading(move |connection| {
            Ok([read::snapshots(connection, &atespace)?, resources::snapshots(connection, &atespace)?].concat())
        })
        .await
    }

    async fn history(&self, run: RunId) -> Result<crate::History, Error> {
        self.reading(move |connection| history::of(connection, run)).await
    }

    async fn drop_history(&self, run: RunId, last_seq: Seq, snapshots: &[SnapshotId]) -> Result<bool, Error> {
        let snapshots = snapshots.to_vec();
        match self.write(Box::new(move |connection| history::release(connection, run, last_seq, &snapshots))).await {
            Err(Error::Stale) => Ok(false),
            released => released.map(|()| true),
        }
    }

    async fn kept(&self, run: RunId, snapshots: &[SnapshotId]) -> Result<Vec<SnapshotId>, Error> {
        let snapshots = snapshots.to_vec();
        self.reading(move |connection| history::kept(connection, run, &snapshots)).await
    }

    async fn copy_to(&self, copy: &Path) -> Result<bool, Error> {
        let Readers::File { path, .. } = &*self.readers else { return Ok(false) };
        let (path, copy) = (path.clone(), copy.to_str().ok_or_else(|| storage("the path is not UTF-8"))?.to_owned());
        let copying = move || Connection::open(path)?.execute("VACUUM INTO ?", [copy]);
        tokio::task::spawn_blocking(copying).await.map_err(storage)??;
        Ok(true)
    }

    async fn notices(&self, limit: usize) -> Result<Vec<crate::PendingNotice>, Error> {
        self.reading(move |connection| notices::list(connection, limit)).await
    }

    async fn totals(&self) -> Result<crate::Totals, Error> {
        self.reading(read::totals).await
    }

    /// Moves the write-ahead log into the main file, so that a copy of that one file is a backup.
    async fn close(&self) -> Result<(), Error> {
        Ok(self.writer.lock().execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        // The second code is for the index of the write-ahead log, which cannot grow.
        match error.sqlite_error().map(|error| error.extended_code.get()) {
            Some(rusqlite::ffi::SQLITE_FULL | rusqlite::ffi::SQLITE_IOERR_SHMSIZE) => Self::Full,
            _ => storage(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    mod file {
        crate::suite::store_suite!(async {
            let folder = tempfile::tempdir().unwrap();
            (crate::Sqlite::open(&folder.path().join("log")).unwrap(), folder)
        });
    }

    mod memory {
        crate::suite::store_suite!(async { (crate::Sqlite::in_memory().unwrap(), ()) });
    }

    #[tokio::test]
    async fn what_was_committed_is_there_after_reopening() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        let run = crate::suite::create(&Sqlite::open(&path).unwrap(), "a", 3).await;
        assert_eq!(Sqlite::open(&path).unwrap().read(run, Seq(0)).await.unwrap().len(), 3);
    }

    #[test]
    fn a_newer_or_foreign_file_is_refused_untouched() {
        let newer = format!("PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = 99; CREATE TABLE t (x)");
        for (script, complaint) in [(newer.as_str(), "format version 99"), ("CREATE TABLE t (x)", "another program")] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("log");
            Connection::open(&path).unwrap().execute_batch(script).unwrap();
            let before = std::fs::read(&path).unwrap();
            let error = Sqlite::open(&path).err().unwrap().to_string();
            assert!(error.contains(complaint), "{error}");
            assert_eq!(std::fs::read(&path).unwrap(), before);
            assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
        }
    }
}
