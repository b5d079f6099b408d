//! An in-memory table with a small row for each run, so that counts and searches need not read the store. It is built
//! on first use, and dropped when it has not been used for a while.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use ax_core::budget::Spend;
use ax_core::event::Reason;
use ax_core::id::{Atespace, RunId, Seq};
use ax_core::resource::Kind;
use ax_core::selector::Labels;
use ax_core::summary::Phase;
use ax_store::{Filter, Record};
use futures::TryStreamExt;
use tokio::sync::broadcast::error::TryRecvError;
use tokio::sync::{Mutex, broadcast};
use tokio::time::Instant;

use crate::error::{Result, blocking};
use ax_engine::caller::Caller;
use ax_engine::run::{Notice, Runs};

const KEPT: Duration = Duration::from_secs(120);

pub(super) struct Census {
    pub(super) runs: Arc<Runs>,
    table: Arc<Mutex<Option<Table>>>,
}

pub(super) type Rows = BTreeMap<RunId, Row>;

pub(super) struct Row {
    pub(super) atespace: Atespace,
    pub(super) kind: Kind,
    pub(super) name: Box<str>,
    pub(super) labels: Arc<Labels>,
    pub(super) phase: Phase,
    pub(super) reason: Option<Reason>,
    pub(super) spend: Spend,
    pub(super) parent: Option<RunId>,
    /// The id of the pending approval.
    pub(super) asks: Option<Box<str>>,
    pub(super) forked_from: Option<Box<str>>,
    pub(super) lineage: Box<[RunId]>,
    /// Only the owner may see the run, because it was given access to the machine or to private networks.
    pub(super) owners_only: bool,
    last_seq: Seq,
}

struct Table {
    rows: Rows,
    /// The distinct label sets, which rows share to save memory.
    labels: HashSet<Arc<Labels>>,
    notices: broadcast::Receiver<Notice>,
    used: Instant,
}

impl Census {
    pub(super) fn start(runs: Arc<Runs>) -> Arc<Self> {
        let census = Arc::new(Self { runs, table: Arc::default() });
        tokio::spawn(census.clone().forget_when_unused());
        census
    }

    /// Calls `look` with the current rows of all runs, in order of creation.
    pub(super) async fn read<T: Send + 'static>(&self, look: impl FnOnce(&Rows) -> T + Send + 'static) -> Result<T> {
        let (mut slot, runs) = (self.table.clone().lock_owned().await, self.runs.clone());
        // This runs in its own task, so that the loaded table is kept even if the caller gives up.
        let reading = tokio::spawn(async move {
            let mut table = match slot.take().and_then(Table::caught_up) {
                Some(table) => table,
                None => Table::load(&runs).await?,
            };
            table.used = Instant::now();
            blocking(move || Ok(look(&slot.insert(table).rows))).await
        });
        reading.await?
    }

    async fn forget_when_unused(self: Arc<Self>) {
        loop {
            tokio::time::sleep(KEPT).await;
            self.table.lock().await.take_if(|table| table.used.elapsed() > KEPT);
        }
    }
}

impl Table {
    async fn load(runs: &Runs) -> Result<Self> {
        let notices = runs.feeds.notices();
        let mut table = Self { rows: Rows::new(), labels: HashSet::new(), notices, used: Instant::now() };
        for kind in Kind::RUNS {
            let mut records = runs.records(Filter::Kind(kind, None));
            while let Some(record) = records.try_next().await? {
                table.put(&record);
            }
        }
        Ok(table)
    }

    /// Returns None if the table has missed a change.
    fn caught_up(mut self) -> Option<Self> {
        loop {
            match self.notices.try_recv() {
                Ok(Notice { record, deleted: true }) => drop(self.rows.remove(&record.id)),
                Ok(Notice { record, .. }) => self.put(&record),
                Err(TryRecvError::Empty) => return Some(self),
                Err(_) => return None,
            }
        }
    }

    fn put(&mut self, record: &Record) {
        if self.rows.get(&record.id).is_some_and(|row| row.last_seq > record.last_seq) {
            return;
        }
        let (summary, status) = (&record.summary, &record.summary.status);
        let labels =
            self.labels.get(&summary.tags.labels).cloned().unwrap_or_else(|| summary.tags.labels.clone().into());
        self.labels.insert(labels.clone());
        let row = Row {
            atespace: record.name.atespace.clone(),
            kind: record.name.kind,
            name: record.name.name.as_str().into(),
            labels,
            phase: status.phase,
            reason: status.reason,
            spend: status.own_spend(),
            parent: summary.parent.as_ref().map(|parent| parent.run),
            asks: status.pending_approval.as_ref().map(|approval| approval.id.as_str().into()),
            forked_from: status.forked_from.as_ref().map(|source| source.name.as_str().into()),
            lineage: summary.lineage.as_slice().into(),
            owners_only: Caller::User.may_touch(record).is_err(),
            last_seq: record.last_seq,
        };
        self.rows.insert(record.id, row);
    }
}
