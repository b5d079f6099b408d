//! Keeps a batch's cases in a snapshot, as pages of JSON lines, so that only one page is ever in memory.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ax_core::batch::{Batch, Case, Slot, Template};
use ax_core::id::SnapshotId;
use ax_host::Pin;
use ax_snapshot::{Item, Space, empty};
use ax_store::Record;

use super::{Batches, find_task};
use crate::error::{Error, Result, blocking};
use crate::run::Runs;

const TEMPLATE: &str = "template.json";
/// A page ends once it has this many bytes. It is named by the position of its first case.
const PAGE_BYTES: usize = 256 << 10;
const LARGEST_FILE: usize = 128 << 20;
/// How many bytes of pages are stored with one sync.
const FLUSH_BYTES: usize = 8 << 20;

/// Reads the cases of a batch by their position in the file. Those of an earlier file that the latest one lacks come
/// after the last, and are kept so that they have their indexes again if they come back.
pub struct Cases {
    runs: Arc<Runs>,
    batch: Record,
    /// How many the latest file has.
    pub count: u64,
    space: Space,
    snapshot: SnapshotId,
    /// The position at which each page starts.
    starts: Vec<u64>,
    page: Option<(u64, Vec<Arc<Case>>)>,
    _pin: Pin,
}

impl Batches {
    pub(crate) async fn open_cases(&self, record: &Record, batch: &Batch) -> Result<Cases> {
        let (space, snapshot) =
            (self.files.space(&record.name.atespace), batch.plan.as_ref().map_or_else(empty, |plan| plan.snapshot));
        let (_pin, listed) = (space.lease([snapshot]), space.clone());
        let start = |item| if let Item::File { path, .. } = item { path.to_str()?.parse().ok() } else { None };
        let items = blocking(move || listed.list(snapshot, Path::new(""))).await?;
        let mut starts: Vec<u64> = items.into_iter().filter_map(start).collect();
        starts.sort_unstable();
        let (runs, count) = (self.runs.clone(), batch.cases);
        Ok(Cases { runs, batch: record.clone(), count, space, snapshot, starts, page: None, _pin })
    }

    /// The cases of the batch `record`, with its state.
    pub async fn cases(&self, record: &Record) -> Result<(Batch, Cases)> {
        let not_one = || Error::Invalid(format!("{} is not a batch; `ax run --each` makes one", record.name));
        record.summary.parallel.ok_or_else(not_one)?;
        let batch = self.runs.fold(record.id, record.last_seq).await?.batch().cloned().ok_or_else(not_one)?;
        self.open_cases(record, &batch).await.map(|cases| (batch, cases))
    }
}

impl Cases {
    async fn read(&self, name: String) -> Result<Vec<u8>> {
        let (space, snapshot) = (self.space.clone(), self.snapshot);
        let file = blocking(move || space.small_file(snapshot, Path::new(&name), LARGEST_FILE)).await?;
        file.ok_or_else(|| Error::Internal(format!("the cases of {} are incomplete", self.batch.name)))
    }

    pub(crate) async fn template(&self) -> Result<Template> {
        Ok(serde_json::from_slice(&self.read(TEMPLATE.into()).await?)?)
    }

    /// Returns None past the end.
    pub async fn get(&mut self, position: u64) -> Result<Option<Arc<Case>>> {
        let Some(&start) = self.starts[..self.starts.partition_point(|start| *start <= position)].last() else {
            return self.recover(position).await;
        };
        if self.page.as_ref().is_none_or(|page| page.0 != start) {
            let lines = self.read(start.to_string()).await?;
            let cases = serde_json::Deserializer::from_slice(&lines).into_iter().collect::<Result<_, _>>()?;
            self.page = Some((start, cases));
        }
        let offset = usize::try_from(position - start).unwrap_or(usize::MAX);
        Ok(self.page.as_ref().and_then(|page| page.1.get(offset).cloned()))
    }

    /// Like [`Cases::get`], for a position below [`Cases::count`].
    pub async fn at(&mut self, position: u64) -> Result<Arc<Case>> {
        self.get(position).await?.ok_or_else(|| Error::Internal(format!("{} lacks case {position}", self.batch.name)))
    }

    /// Reads a case from its Task, for a batch that an earlier version made or that was imported without its files.
    async fn recover(&self, index: u64) -> Result<Option<Arc<Case>>> {
        if index >= self.count {
            return Ok(None);
        }
        let mut case = Case { index, ..Case::default() };
        let name = Slot { batch: &self.batch.name.name, case: &case, number: 1 }.name();
        match find_task(&self.runs, &self.batch, name).await {
            Ok(Some(Record { summary, .. })) => {
                (case.id, case.input) = (summary.attempt.as_ref().and_then(|it| it.id.clone()), summary.input().into());
            }
            Ok(None) | Err(Error::Exists(_)) => {}
            Err(error) => return Err(error),
        }
        Ok(Some(case.into()))
    }
}

/// Stores cases in the order in which they come. The caller keeps a hold on the file store.
pub(crate) struct CaseWriter {
    space: Space,
    snapshot: SnapshotId,
    pub(crate) count: u64,
    /// The files that have yet to be stored.
    files: Vec<(PathBuf, Vec<u8>)>,
}

impl CaseWriter {
    pub(crate) fn new(space: Space) -> Self {
        Self { space, snapshot: empty(), count: 0, files: Vec::new() }
    }

    pub(crate) async fn push(&mut self, case: &Case) -> Result<()> {
        if self.files.last().is_none_or(|(_, page)| page.len() >= PAGE_BYTES) {
            if self.files.iter().map(|(_, page)| page.len()).sum::<usize>() >= FLUSH_BYTES {
                self.flush().await?;
            }
            self.files.push((self.count.to_string().into(), Vec::new()));
        }
        if let Some((_, page)) = self.files.last_mut() {
            serde_json::to_writer(&mut *page, case)?;
            page.push(b'\n');
        }
        self.count += 1;
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        let (space, base, files) = (self.space.clone(), self.snapshot, std::mem::take(&mut self.files));
        self.snapshot = blocking(move || space.from_files(base, &files)).await?;
        Ok(())
    }

    /// A batch that only grades needs no template.
    pub(crate) async fn finish(mut self, template: Option<&Template>) -> Result<SnapshotId> {
        self.files.extend(template.map(serde_json::to_vec).transpose()?.map(|json| (TEMPLATE.into(), json)));
        self.flush().await.map(|()| self.snapshot)
    }
}
