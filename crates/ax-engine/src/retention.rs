//! Thins or archives the runs that `ax gc` or the policy selects.
//! An archive is synced before its run is deleted, so a crash loses no run.

mod archive;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ax_core::Timestamp;
use ax_core::id::{Atespace, RunId};
use ax_core::keep_history::KeepHistory;
use ax_core::resource::Kind;
use ax_core::selector::Selector;
use ax_core::summary::Need;
use ax_store::{Filter, Record};
use futures::TryStreamExt;
use futures::stream::BoxStream;

use self::archive::Archives;
use crate::caller::Caller;
use crate::clock::now;
use crate::control;
use crate::error::{Error, Result, blocking, unless_deleted};
use crate::run::Runs;
use crate::settings::Settings;
use crate::thinning::Thinner;
use crate::transfer::Transfers;

const PERIOD: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(3600));
/// How many runs are deleted concurrently, so that they share disk syncs.
const AT_ONCE: usize = 16;

pub struct Retention {
    pub(crate) runs: Arc<Runs>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) transfers: Arc<Transfers>,
    pub(crate) thinner: Arc<Thinner>,
}

/// Which runs to look at.
pub struct Sweep {
    pub caller: Caller,
    pub atespace: Option<Atespace>,
    pub selector: Selector,
    /// If there are any, only these.
    pub runs: Vec<RunId>,
    pub dry_run: bool,
}

/// What a sweep did. One run that is damaged does not stop it.
#[derive(Default)]
pub struct Swept {
    pub archived: Vec<Record>,
    /// Each with how many steps lost their files.
    pub thinned: Vec<(Record, u64)>,
    pub failures: Vec<String>,
}

/// What a sweep does with the runs that it archives.
struct Retirement<'a> {
    sweep: &'a Sweep,
    cutoff: Timestamp,
    archives: Archives,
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
                let sweep = Sweep { caller, atespace: None, selector, runs: Vec::new(), dry_run: false };
                let mut swept = Swept::default();
                let failed = self.archive(&sweep, older_than, !policy.drops_files, &mut swept).await.err();
                for failure in swept.failures.into_iter().chain(failed.map(|error| error.to_string())) {
                    tracing::error!("cannot archive old runs: {failure}");
                }
            }
            if let Err(error) = self.transfers.discard_abandoned().await {
                tracing::warn!("cannot remove what an import left when it was broken off: {error}");
            }
            tokio::time::sleep(max_age.map_or(PERIOD.1, |age| (age / 10).clamp(PERIOD.0, PERIOD.1))).await;
        }
    }

    fn candidates(&self, sweep: &Sweep, kind: Kind) -> BoxStream<'static, Result<Record>> {
        let (all, only) = (self.runs.records(Filter::Kind(kind, sweep.atespace.clone())), sweep.runs.clone());
        Box::pin(all.try_filter(move |record| std::future::ready(only.is_empty() || only.contains(&record.id))))
    }

    /// Thins the history of the runs that `sweep` selects, by `rule` or else by the rule that each has.
    pub async fn thin(&self, sweep: &Sweep, rule: Option<&KeepHistory>, swept: &mut Swept) -> Result<()> {
        let archived = HashSet::<_>::from_iter(swept.archived.iter().map(|record| record.id));
        for kind in Kind::RUNS {
            let mut records = self.candidates(sweep, kind);
            while let Some(record) = records.try_next().await? {
                let is_meant = sweep.selector.matches(&record.summary.tags.labels) && !archived.contains(&record.id);
                if !is_meant || sweep.caller.may_touch(&record).is_err() {
                    continue;
                }
                match unless_deleted(self.thinner.thin(&record, rule, sweep.dry_run).await) {
                    Ok(Some(steps @ 1..)) => swept.thinned.push((record, steps)),
                    Ok(_) => {}
                    Err(Error::Internal(why) | Error::Aborted(why)) => {
                        swept.failures.push(format!("{} was not thinned: {why}", record.name));
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }

    /// Frees the shared files that no archive in the atespace's folder needs, or in any atespace's. Returns the bytes.
    pub async fn prune_archives(&self, atespace: Option<Atespace>) -> Result<u64> {
        let folder = self.folder()?;
        blocking(move || archive::prune(&folder, atespace.as_ref())).await
    }

    /// Archives and deletes the runs that `sweep` selects, and that ended longer ago than `older_than`.
    pub async fn archive(&self, sweep: &Sweep, older_than: Duration, files: bool, swept: &mut Swept) -> Result<()> {
        if !self.runs.placement.keeps_folder() && self.settings.config().retention.archive.is_none() && !sweep.dry_run {
            let why = "a server of a cluster may lose its folder; set retention.archive to one that lasts";
            return Err(Error::Conflict(why.into()));
        }
        let cutoff = now().checked_sub(older_than).unwrap_or(Timestamp::MIN);
        let job = Retirement { sweep, cutoff, archives: Archives::new(self.folder()?, files) };
        for kind in Kind::RUNS {
            let retire = |record: Record| {
                let (name, retiring) = (record.name.clone(), self.retire(&job, record));
                async move { Ok((name, retiring.await)) }
            };
            let mut families = self.candidates(sweep, kind).map_ok(retire).try_buffered(AT_ONCE);
            while let Some((name, family)) = families.try_next().await? {
                match family {
                    Err(Error::Internal(why)) => swept.failures.push(format!("{name} was not archived: {why}")),
                    family => swept.archived.extend(family?),
                }
            }
        }
        Ok(())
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

    /// Whether a run is archived only together with its parent or its batch. A scheduled Task may never end, so the
    /// children of its earlier occurrences go by themselves.
    async fn goes_with_another(&self, run: &Record) -> Result<bool> {
        let Some(parent) = run.summary.parent.as_ref().filter(|parent| parent.occurrence > 0) else {
            return Ok(run.summary.parent.is_some() || run.summary.is_case());
        };
        let above = self.runs.store.get(parent.run).await?;
        Ok(above.is_none_or(|above| above.summary.status.may_use_child_from(run.summary.created)))
    }

    /// Archives and deletes a run with its descendants, if all of them have ended and are old enough.
    async fn retire(&self, job: &Retirement<'_>, root: Record) -> Result<Vec<Record>> {
        let (sweep, cutoff) = (job.sweep, job.cutoff);
        if self.goes_with_another(&root).await? || !self.selects(sweep, &root).await? {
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
        match self.archive_and_delete(&job.archives, &family).await {
            Ok(true) => Ok(family),
            Ok(false) | Err(Error::Deleted(_) | Error::Held(_)) => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }

    /// Returns false, and deletes nothing, if the run has new events since it was read. A later archive replaces this
    /// one.
    async fn archive_and_delete(&self, archives: &Archives, family: &[Record]) -> Result<bool> {
        for record in family {
            archives.write(&self.transfers, record).await?;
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
