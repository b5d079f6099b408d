//! Archives old runs and deletes them. An archive is synced before its run is deleted, so a crash loses no run.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ax_core::Timestamp;
use ax_core::id::Atespace;
use ax_core::resource::Kind;
use ax_core::selector::Selector;
use ax_core::summary::Need;
use ax_store::{Filter, Record};
use futures::TryStreamExt;

use crate::caller::Caller;
use crate::clock::now;
use crate::control;
use crate::error::{Error, Result, blocking};
use crate::run::Runs;
use crate::settings::Settings;
use crate::transfer::Transfers;

const PERIOD: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(3600));
/// How many runs are deleted concurrently, so that they share disk syncs.
const AT_ONCE: usize = 16;

pub struct Retention {
    pub(crate) runs: Arc<Runs>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) transfers: Arc<Transfers>,
}

/// Which runs to archive and delete.
pub struct Sweep {
    pub caller: Caller,
    pub atespace: Option<Atespace>,
    pub selector: Selector,
    pub older_than: Duration,
    pub files: bool,
    pub dry_run: bool,
}

impl Retention {
    pub fn folder(&self) -> Result<PathBuf> {
        match self.settings.config().retention.archive.clone() {
        Some(_) if self.settings.on_demand && !self.settings.home.confirmed => Err(Error::Denied(
            "retention.archive is set in an ax.yaml that was only found; run `ax daemon stop`, and name the file with --config"
                .into(),
        )),
        chosen => Ok(chosen.unwrap_or_else(|| self.transfers.files.folder.join("archive"))),
    }
    }

    /// Applies `retention.max_age`, if there is one.
    pub(crate) async fn sweep_forever(self: Arc<Self>) {
        loop {
            let policy = self.settings.config().retention.clone();
            let max_age = policy.max_age.map(|age| age.duration());
            if let Some(older_than) = max_age.filter(|_| self.runs.placement.is_leader()) {
                let (caller, selector) = (Caller::Owner, Selector::default());
                let sweep =
                    Sweep { caller, atespace: None, selector, older_than, files: !policy.drops_files, dry_run: false };
                if let Err(error) = self.sweep(&sweep).await {
                    tracing::error!("cannot archive old runs: {error}");
                }
            }
            if let Err(error) = self.transfers.discard_abandoned().await {
                tracing::warn!("cannot remove what an import left when it was broken off: {error}");
            }
            tokio::time::sleep(max_age.map_or(PERIOD.1, |age| (age / 10).clamp(PERIOD.0, PERIOD.1))).await;
        }
    }

    /// Archives and deletes the runs that `sweep` selects, and returns them.
    pub async fn sweep(&self, sweep: &Sweep) -> Result<Vec<Record>> {
        if !self.runs.placement.keeps_folder() && self.settings.config().retention.archive.is_none() && !sweep.dry_run {
            let why = "a server of a cluster may lose its folder; set retention.archive to one that lasts";
            return Err(Error::Conflict(why.into()));
        }
        let (folder, mut gone) = (self.folder()?, Vec::new());
        let cutoff = now().checked_sub(sweep.older_than).unwrap_or(Timestamp::MIN);
        for kind in Kind::RUNS {
            let families = self
                .runs
                .records(Filter::Kind(kind, sweep.atespace.clone()))
                .map_ok(|record| self.retire(sweep, record, cutoff, &folder))
                .try_buffered(AT_ONCE);
            gone.extend(families.try_concat().await?);
        }
        Ok(gone)
    }

    /// Whether the sweep's selector matches a run. A batch has no labels, so those of its cases are used.
    async fn selects(&self, sweep: &Sweep, run: &Record) -> Result<bool> {
        let mut labels = run.summary.tags.labels.clone();
        if run.summary.parallel.is_some() {
            let cases = self.runs.records(Filter::ChildrenOf(run.id));
            let case = cases.try_filter(|case| std::future::ready(!case.summary.superseded)).try_next().await?;
            labels.extend(case.into_iter().flat_map(|case| case.summary.tags.labels.clone()));
            labels.insert(ax_core::batch::LABEL.into(), run.name.name.clone());
        }
        Ok(sweep.selector.matches(&labels))
    }

    /// Archives and deletes a run with its descendants, if all of them have ended and are old enough.
    async fn retire(&self, sweep: &Sweep, root: Record, cutoff: Timestamp, folder: &Path) -> Result<Vec<Record>> {
        if root.summary.parent.is_some() || root.summary.is_case() || !self.selects(sweep, &root).await? {
            return Ok(Vec::new());
        }
        let (mut family, mut index) = (vec![root], 0);
        while let Some(record) = family.get(index) {
            let (summary, id) = (&record.summary, record.id);
            let is_old = summary.status.finished_at.unwrap_or(summary.created) <= cutoff;
            let is_over = summary.status.phase.is_ended() && summary.need == Need::Nothing;
            if !is_old || !is_over || sweep.caller.may_touch(record).is_err() {
                return Ok(Vec::new());
            }
            family.extend(self.runs.records(Filter::ChildrenOf(id)).try_collect::<Vec<_>>().await?);
            index += 1;
        }
        if sweep.dry_run {
            return Ok(family);
        }
        match self.archive_and_delete(sweep, &family, folder).await {
            Ok(true) => Ok(family),
            Ok(false) | Err(Error::Deleted(_) | Error::Held(_)) => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }

    /// Returns false, and deletes nothing, if the run has new events since it was read. A later archive replaces this
    /// one.
    async fn archive_and_delete(&self, sweep: &Sweep, family: &[Record], folder: &Path) -> Result<bool> {
        for record in family {
            let place = folder.join(record.name.atespace.as_str());
            let kind = record.name.kind.to_string().to_lowercase();
            let name: String =
                record.name.name.replace(|c: char| !c.is_ascii_alphanumeric(), "-").chars().take(80).collect();
            let (path, (lines, receiver)) =
                (format!("{kind}-{name}-{}.ndjson", record.id), tokio::sync::mpsc::channel(4));
            let (exported, written) = tokio::join!(
                self.transfers.export(record.clone(), sweep.files, lines),
                blocking({
                    let place = place.clone();
                    move || write(&place, receiver)
                })
            );
            let file = written.and_then(|file| exported.map(|()| file))?;
            blocking(move || {
                file.persist(place.join(path)).map_err(|failed| failed.error)?;
                place.ancestors().take(3).try_for_each(|folder| File::open(folder)?.sync_all())
            })
            .await?;
        }
        let log = self.runs.open(&family[0]).lock().await?;
        if log.record().last_seq != family[0].last_seq {
            return Ok(false);
        }
        let events = log.delete();
        log.append(events).await?;
        control::delete(&self.runs, &family[0]).await.map(|()| true)
    }
}

fn write(place: &Path, mut lines: tokio::sync::mpsc::Receiver<Vec<u8>>) -> Result<tempfile::NamedTempFile> {
    let failed = |error: std::io::Error| Error::Io(format!("cannot archive to {}: {error}", place.display()));
    ax_config::home::create_private(place).map_err(|error| Error::Io(error.to_string()))?;
    let mut file = BufWriter::new(tempfile::Builder::new().prefix(".unfinished-").tempfile_in(place).map_err(failed)?);
    std::iter::from_fn(|| lines.blocking_recv()).try_for_each(|line| file.write_all(&line)).map_err(failed)?;
    let file = file.into_inner().map_err(|error| failed(error.into()))?;
    file.as_file().sync_all().map_err(failed)?;
    Ok(file)
}
