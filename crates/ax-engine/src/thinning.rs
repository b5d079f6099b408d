//! Thins the history of runs, so that a run that lives for months takes a bounded amount of disk.
//!
//! Thinning only makes the store stop keeping snapshots for a run. The log stays as it is, and a collection frees the
//! space. A reader asks the store what is kept and pins it, and a fork names what it needs, so neither locks anything.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use ax_core::id::{Atespace, RunId, Seq, SnapshotId};
use ax_core::keep_history::KeepHistory;
use ax_core::resource::Kind;
use ax_core::thinning::{LATEST_OF_TIMER, Thinned, Thinning};
use ax_store::Record;
use futures::TryStreamExt;
use tokio::time::{Instant, sleep_until};

use crate::caller::Caller;
use crate::collection::Collector;
use crate::error::{Error, Result, unless_deleted};
use crate::paging;
use crate::resources::Resources;
use crate::run::Runs;
use crate::settings::Settings;

/// The pause after a pass is this many times as long as the pass took, so thinning takes a small part of a core.
const REST: u32 = 10;
const LONGEST_REST: Duration = Duration::from_secs(3600);
/// Snapshots come in bursts, and one pass serves a whole burst.
const SETTLE: Duration = Duration::from_secs(1);
/// How often a release is tried while another server appends to the log.
const TRIES: usize = 20;

pub struct Thinner {
    pub(crate) runs: Arc<Runs>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) resources: Arc<Resources>,
    pub(crate) collector: Arc<Collector>,
}

impl Thinner {
    /// Thins the runs that take snapshots on this server. A rule counts back from a run's latest step, so a run that
    /// rests has nothing more to give up.
    pub(crate) async fn thin_forever(self: Arc<Self>) {
        let mut rested = Instant::now();
        loop {
            self.runs.grown.added.notified().await;
            sleep_until(rested.max(Instant::now() + SETTLE)).await;
            let (began, mut has_garbage) = (Instant::now(), false);
            let has_rule = self.settings.config().retention.keep_history.is_some();
            for (run, _) in self.runs.grown.take().into_iter().filter(|(_, is_due)| *is_due || has_rule) {
                match unless_deleted(self.thin_by_id(run).await) {
                    Ok(steps) => has_garbage |= steps.is_some_and(|steps| steps > 0),
                    Err(error) if error.is_transient() => self.runs.grown.add(run, true),
                    Err(error) => tracing::warn!("cannot thin the history of run {run}: {error}"),
                }
            }
            if has_garbage && let Err(error) = self.collector.collect_if_local().await {
                tracing::error!("cannot free unused snapshots: {error}");
            }
            rested = Instant::now() + LONGEST_REST.min(began.elapsed() * REST);
        }
    }

    async fn thin_by_id(&self, run: RunId) -> Result<u64> {
        let record = self.runs.store.get(run).await?.ok_or(ax_store::Error::NotFound)?;
        self.thin(&record, None, false).await
    }

    /// Thins a run by `asked`, or else by its own rule or the server's. A run whose own rule is `all` is left alone.
    /// Returns how many steps lose their files.
    pub async fn thin(&self, record: &Record, asked: Option<&KeepHistory>, dry_run: bool) -> Result<u64> {
        let Thinned { mut snapshots, steps } = self.plan(record, asked).await?;
        if dry_run || snapshots.is_empty() {
            return Ok(steps);
        }
        let (runs, run, mut through) = (&self.runs, self.runs.in_memory(record.id), record.last_seq);
        for tried in 0..TRIES {
            // The first round catches up with the log, so that a run that is never quiet is held up only for a moment.
            let _paused = match run.as_ref().filter(|_| tried > 0) {
                Some(run) => Some(run.pause_appends().await),
                None => None,
            };
            let last = runs.reread(record).await?.last_seq;
            let mut later = paging::entries(&runs.store, record.id, through, last);
            while let Some(entry) = later.try_next().await? {
                for named_again in entry.event.snapshots() {
                    snapshots.remove(&named_again);
                }
            }
            through = last;
            let _hold = runs.files.hold();
            runs.files.marks.add(&record.name.atespace)?;
            if runs.store.drop_history(record.id, through, &Vec::from_iter(snapshots.iter().copied())).await? {
                return Ok(steps);
            }
        }
        Err(Error::Aborted(format!("{} was too busy to be thinned; try again", record.name)))
    }

    /// Returns what [`Self::thin`] would release of the log up to the record's last event.
    pub(crate) async fn plan(&self, record: &Record, asked: Option<&KeepHistory>) -> Result<Thinned> {
        let (config, own) = (self.settings.config(), record.summary.spec.profile.keep_history.as_ref());
        let rule = own.filter(|own| own.keeps_all()).or(asked).or(own).or(config.retention.keep_history.as_ref());
        // A stage's result is worked out from all of its snapshots.
        if record.summary.stage.is_some() || rule.is_some_and(KeepHistory::keeps_all) {
            return Ok(Thinned::default());
        }
        let history = self.runs.store.history(record.id).await?;
        if history.snapshots.len() <= if rule.is_some() { 1 } else { LATEST_OF_TIMER } {
            return Ok(Thinned::default());
        }
        let live_forks = record.summary.saved_memory.iter().map(|(seq, _)| *seq);
        let points = history.fork_points.into_iter().chain(live_forks).collect();
        let mut thinning = Thinning::new(history.snapshots.into_iter().collect(), points);
        let mut entries = paging::entries(&self.runs.store, record.id, Seq(0), record.last_seq);
        while let Some(entry) = entries.try_next().await? {
            thinning.apply(&entry);
        }
        Ok(thinning.finish(rule, self.named_snapshots(&record.name.atespace).await?))
    }

    /// A step that has a name can still be read by its number, which takes no more space.
    async fn named_snapshots(&self, atespace: &Atespace) -> Result<HashSet<SnapshotId>> {
        let named = self.resources.all(Caller::Owner, Kind::Snapshot, Some(atespace)).await?;
        Ok(named.iter().flat_map(|snapshot| snapshot.snapshots()).collect())
    }
}
