//! Runs a step's Task or finds an earlier one, and removes those that are old.

use std::sync::Arc;
use std::time::Duration;

use ax_core::Timestamp;
use ax_core::egress::Verdict;
use ax_core::event::{Event, Reason};
use ax_core::id::{Atespace, Seq};
use ax_core::prepare::{BuildStep, Report, build_steps_of};
use ax_core::resource::Kind;
use ax_core::spec::Profile;
use ax_core::summary::Phase;
use ax_store::{Filter, Record};
use futures::TryStreamExt;

use super::{Build, Builder, Step, Stopped, Update};
use crate::clock::now;
use crate::error::{Result, unless_deleted};
use crate::output;
use crate::prepare::SharedStage;
use crate::run::{Follower, Seen};

const KEPT_FOR: Duration = Duration::from_hours(14 * 24);
const MOST_KEPT: usize = 10_000;
const QUOTED_DENIALS: usize = 5;
/// The annotation with a hash of the network rules that a step had.
const RULES: &str = "ax.io/rules";
const CACHE_PREFIX: &str = "ax.io/cache-";

/// The annotation under which a step's Task has the path of the cache mount `id`.
pub(super) fn cache_annotation(id: &str) -> String {
    format!("{CACHE_PREFIX}{}", &blake3::hash(id.as_bytes()).to_hex()[..16])
}

impl Builder {
    pub(super) async fn prune(&self, atespace: &Atespace) -> Result<()> {
        let since = now().checked_sub(KEPT_FOR).unwrap_or(Timestamp::MIN);
        self.preparations.stages.prune_before(build_steps_of(atespace), MOST_KEPT, since).await
    }
}

impl Build<'_> {
    /// Returns the report of a Task that has done `task`. It announces `step`, once it knows which Task that is.
    pub(super) async fn perform(
        &mut self,
        mut task: BuildStep,
        mut step: Option<Step>,
        afresh: bool,
    ) -> Result<Report, Stopped> {
        let (stages, atespace) = (&self.all.preparations.stages, &self.request.atespace);
        let mut since = if afresh { self.began } else { Timestamp::MIN };
        self.fill_caches(&mut task).await?;
        let rules = self.rules(&task.profile).await?;
        task.tags.annotations.insert(RULES.into(), rules.clone());
        let plan = task.plan(atespace);
        loop {
            let share = stages.join(atespace, &plan, since, || async { Ok(Vec::new()) }).await?;
            let (is_running, found) = (share.is_under_way(), &share.record.summary);
            let is_stale = share.was_abandoned || found.created < since;
            if is_running && !is_stale {
                self.has_run_steps = true;
                if let Some(step) = step.take() {
                    self.tell(Update::Step(Step { task: plan.name.clone(), ..step })).await;
                }
            }
            let Some(report) = unless_deleted(self.report(&share, is_running && !is_stale).await)? else {
                return Err(Stopped::because(format!("task/{} was deleted while it ran", plan.name)));
            };
            // A command may succeed without what it was denied, as `apt-get update` does. Other rules may allow that.
            let had_other_rules = found.tags.annotations.get(RULES) != Some(&rules);
            if is_stale || (had_other_rules && !report.refusals().is_empty()) || (report.has_failed() && !is_running) {
                since = now();
                continue;
            }
            if let Some(step) = step.take() {
                self.tell(Update::Step(Step { task: plan.name.clone(), is_cached: true, ..step })).await;
            }
            self.denials.extend(report.refusals().iter().cloned());
            if report.has_failed() {
                let ended = unless_deleted(self.all.runs.reread(&share.record).await)?;
                let exit_code = ended.and_then(|ended| ended.summary.status.exit_code);
                return Err(self.failure(&report, exit_code, plan.name));
            }
            self.pins.extend(report.snapshots().map(|snapshot| self.all.files.pin(atespace, snapshot)));
            return Ok(report);
        }
    }

    async fn rules(&self, profile: &Profile) -> Result<String> {
        let gateway = match &profile.gateway {
            Some(gateway) => self.all.resources.find(&self.request.atespace, Kind::Gateway, &gateway.name).await?,
            None => None,
        };
        let rules = serde_json::json!([profile.allow, gateway.map(|gateway| gateway.manifest)]);
        Ok(blake3::hash(rules.to_string().as_bytes()).to_hex()[..16].into())
    }

    /// Waits for a step's end, and passes on what it prints if it `is_shown`.
    async fn report(&self, share: &Arc<SharedStage>, is_shown: bool) -> Result<Report> {
        if is_shown {
            self.relay(&share.record).await?;
        }
        share.report().await.cloned()
    }

    async fn relay(&self, record: &Record) -> Result<()> {
        let mut follower = Follower::new(&self.all.runs, record.id, Seq(0)).await?;
        loop {
            let mut entry = match follower.next().await? {
                Seen::Entry(entry) => entry,
                Seen::CaughtUp(now) if now.summary.status.phase.is_ended() => return Ok(()),
                _ => continue,
            };
            output::fetch(&self.all.files, record, &mut entry).await?;
            let update = match entry.event {
                Event::Output { data, .. } => Update::Output(data.bytes().into()),
                Event::Egress { decision, repeats: 0 } if decision.verdict != Verdict::Allowed => {
                    Update::Note(decision.to_string())
                }
                Event::Waiting { message, .. } if !message.is_empty() => Update::Note(message),
                Event::Interrupted => Update::Note("the step was cut off, and starts again".into()),
                _ => continue,
            };
            self.tell(update).await;
        }
    }

    fn failure(&self, report: &Report, exit_code: Option<i32>, task: String) -> Stopped {
        let outcome = report.outcome();
        let mut lines = vec![match (outcome.reason, outcome.message.as_str()) {
            (Some(Reason::Cancelled), _) => "the step was cancelled".into(),
            (Some(Reason::DeadlineExceeded), why) => format!("the step failed: {why}; --timeout changes that"),
            (_, "") if let Some(code) = exit_code => format!("the step failed with the exit code {code}"),
            (_, "") => "the step failed".into(),
            (_, why) => format!("the step failed: {why}"),
        }];
        lines.extend(report.last_lines());
        // An earlier step may have gone on without what this one needed.
        for denial in self.denials.iter().rev().take(QUOTED_DENIALS).rev() {
            if !lines.contains(denial) {
                lines.push(denial.clone());
            }
        }
        Stopped::Failed { line: 0, message: lines.join("\n  "), task }
    }

    /// Gives each cache mount the files that the latest step with its id has left there.
    async fn fill_caches(&mut self, task: &mut BuildStep) -> Result<()> {
        if task.tags.annotations.is_empty() || !self.uses_cache {
            return Ok(());
        }
        let (runs, atespace) = (&self.all.runs, &self.request.atespace);
        let earlier: Vec<Record> = runs.records(Filter::ChildrenOf(build_steps_of(atespace))).try_collect().await?;
        for (cache, path) in &task.tags.annotations {
            let usable = earlier.iter().filter(|step| step.summary.by_owner == task.by_owner);
            let usable = usable.filter(|step| step.summary.status.phase == Phase::Completed);
            let latest = usable.filter_map(|step| Some((step, step.summary.tags.annotations.get(cache)?)));
            let Some((step, its_path)) = latest.max_by_key(|(step, _)| step.summary.status.finished_at) else {
                continue;
            };
            let _hold = self.all.files.hold();
            let state = unless_deleted(runs.fold(step.id, step.last_seq).await)?;
            if let Some(snapshot) = state.and_then(|state| state.files.get(its_path).copied()) {
                self.pins.push(self.all.files.pin(atespace, snapshot));
                task.files.insert(path.clone(), snapshot);
            }
        }
        Ok(())
    }
}
